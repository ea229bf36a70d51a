"""What the exports hold and say, with no compiler at hand."""

import ast
import json
import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import jsonschema
import onnx
import pytest

from featurize import features, features_of
from fusemine.workspace import shipped
from opgraph.fusion.sample import sample_of
from rule_export.exporters.json.writer import SCHEMA
from rule_export.exporters.module.compilers import MISSING_FEATURES
from rule_export.exporters.module.load import module_of
from rule_export.exporters.registry import EXPORTERS
from rule_export.language.ast import Condition, Evidence
from rule_export.language.parser import parse_rules
from rule_export.language.printer import format_rules
from rule_export.lint.check import load_rules
from tests.fusemine.running import ROOT, error_of, run_json
from tests.rule_export.cases import rule
from tests.rule_export.export_cases import graph_of

FORMS = [
    rule("a, b = Split(x, axis=-1); Mul(a, Sigmoid(b))", name="gate"),
    rule("Clip(Cast(Pow(x, const), to=f16), -inf, _)", "dtype == f16", name="clip"),
    rule("Clip(Softmax(Mul(x, 1e-30), axes=[-1]), none, 2)", name="scaled"),
    rule("s = Add(x, y); Neg(s); Abs(s)", name="two_ends", target="cuda"),
    rule("reduce(pointwise(x))", name="classes"),
    rule("Tanh(pointwise(x))", name="veto", rewrite="keep"),
    rule("matmul || matmul", name="batch", rewrite="batch"),
    rule("conv -> pointwise", name="fold", rewrite="fold"),
    rule("attention", evidence='device "a" labels 3 gain 1 us at ops = 3 range flops 1 .. 9 weight 0.5'),
]
NEEDS = {"onnxscript": {"onnxscript", "onnx", "onnx_ir"}, "tvm": {"tvm"}}
each_module = pytest.mark.parametrize("format_name", NEEDS)


def rules_of(text):
    """The part that a reviewer reads first, which needs no compiler."""
    head = text.partition("\n# ---- The features")[0].splitlines()
    compilers = tuple(f"{word} {name}" for word in ("import", "from") for name in ("onnx", "tvm"))
    return module_of("\n".join(line for line in head if not line.startswith(compilers)))


def assert_clean(text):
    command = [sys.executable, "-m", "ruff", "check", "--stdin-filename", "module.py"]
    done = subprocess.run(command, input=text, text=True, capture_output=True, cwd=ROOT)
    assert done.returncode == 0, done.stdout


@each_module
def test_a_module_imports_only_its_compiler_and_what_comes_with_it(format_name):
    nodes = list(ast.walk(ast.parse(EXPORTERS[format_name](FORMS, ()).text)))
    names = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    names |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert {name.partition(".")[0] for name in names} - sys.stdlib_module_names == {
        "numpy",
        *NEEDS[format_name],
    }


@each_module
def test_each_rule_alone_and_each_feature_bring_all_that_they_need(format_name):
    guard = tuple(Condition(name, "!=", 0) for name in features.FEATURES if name not in MISSING_FEATURES)
    for rules in ([], FORMS, *([each] for each in FORMS), [replace(rule("any -> any"), guard=guard)]):
        assert_clean(EXPORTERS[format_name](rules, ()).text)


@each_module
def test_a_module_holds_only_the_features_and_phases_of_its_rules(format_name):
    text = EXPORTERS[format_name]([rule("pointwise -> reduce", "reduce_extent > 4")], ()).text
    assert '"reduce_extent": lambda' in text and '"reductions": lambda' in text
    assert not any(name in text for name in ('"bytes_saved"', "class Work", "def batch_matmuls"))
    assert text.index("m.reduce_extent > 4") < text.index("def ")


@each_module
def test_forty_rules_fit_in_1200_lines(format_name):
    guards = ["bytes_saved > 4 KiB", "recompute_per_byte <= 2", "contiguous_run >= 32", "matmul_k > 512"]
    guards += ["strided_reads < 0.5", "buffers <= 8", "producer_intensity > 5", "dtype == f32"]
    evidence = "labels 200 gain 9 us at bytes_moved = 512 KiB range bytes_moved 768 B .. 20 MiB weight 0.05"
    merges = [
        rule(f"{name} -> any", f"{guard} and ops > 1", name=f"{name}_takes_epilogue_{at}", evidence=evidence)
        for name in ("pointwise", "reduce", "conv", "matmul")
        for at, guard in enumerate(guards)
    ]
    rules = [*FORMS, rule("any || any"), *merges][:40]
    assert len(EXPORTERS[format_name](rules, ()).text.splitlines()) <= 1200


@pytest.mark.parametrize(
    ("types", "rewrite", "held"),
    [("f32, f16", "fuse", [1, 1, 0]), ("f16", "fuse", [0, 1, 0]), ("f16", "keep", [1, 1, 1])],
)
def test_a_module_s_rule_speaks_for_its_measured_types(types, rewrite, held):
    own = rule("any -> reduce", rewrite=rewrite, evidence=f"types {types}")
    [exported] = rules_of(EXPORTERS["tvm"]([own], ()).text).LIBRARY
    assert [exported.guard(SimpleNamespace(dtype=dtype)) for dtype in ("f32", "f16", "bf16")] == held


def test_a_rule_goes_out_with_its_guard_and_evidence():
    evidence = 'device "a CPU" labels 3 gain 2 us at bytes_saved = 1.5 KiB range flops 1 .. 9 weight 0.5'
    own = rule("any -> reduce", "dtype != u8 and bytes_saved >= 4 KiB", priority=7, evidence=evidence)
    module = rules_of(text := EXPORTERS["tvm"]([own], ()).text)
    [held] = module.LIBRARY
    assert held[:6] == ("r", "any -> reduce", "fuse", 7, own.id, module.TARGET) and "a CPU" in text
    merges = (
        SimpleNamespace(dtype=d, bytes_saved=n) for d, n in (("f32", 4096), ("u8", 4096), ("f32", 4095))
    )
    assert list(map(held.guard, merges)) == [True, False, False]
    assert (held.labels, held.measured) == (3, {"flops": (1, 9, 0.5)})
    assert held.gain == (2, "bytes_saved", 1536)


@pytest.mark.parametrize(
    "name", ['"""\nraise SystemExit\n\\', "a\rb\u2028\x00'\"", "\ud800 ü", "", "long " * 60, "Rule(", "a,"]
)
def test_names_stay_text(name):
    named = replace(rule("in = Relu(x); Exp(in)"), name=name, evidence=Evidence(device=name, note=name))
    text = EXPORTERS["tvm"]([named, replace(rule("Selu(x)"), name=name)], ()).text
    [held] = rules_of(text).LIBRARY
    assert held.name == name and ast.parse(held.pattern)
    assert_clean(text)


@each_module
def test_what_cannot_go_out_is_named_with_the_reason(format_name, monkeypatch):
    monkeypatch.setitem(features.FEATURES, "mine", features.Feature("mine", "count", "", lambda a: 1))
    guard = (Condition("mine", ">", 1), Condition("ops", ">", 1))
    rules = [
        replace(rule("Exp(Relu(x))", name="foreign"), guard=guard),
        rule("Relu(FusedConv(x, w))", name="runtime"),
        rule("Relu(Slice(x, steps=[2]))", name="attribute"),
        replace(rule("Tanh(Slice(x, steps=[2]))", name="veto", rewrite="keep"), guard=guard),
    ]
    export = EXPORTERS[format_name](rules, ())
    words = [
        ("'foreign' is left", "mine"),
        ("'runtime' is left", "FusedConv"),
        ("'attribute' is left", "steps"),
    ]
    for note, own in zip(export.notes, [*words, ("'veto' holds more widely", "mine")], strict=True):
        assert all(word in note for word in own)
    [veto] = rules_of(export.text).LIBRARY
    assert (export.left_out, veto.id, veto.guard(SimpleNamespace(ops=2))) == (3, rules[-1].id, True)


def test_starter_rules_are_marked_and_one_that_was_approved_goes_out_once():
    approved, starter = FORMS[3:4], FORMS[2:4]
    module = rules_of(EXPORTERS["tvm"](approved, starter).text)
    assert [[r.name for r in own] for own in (module.LIBRARY, module.UNREVIEWED)] == [
        ["two_ends"],
        ["scaled"],
    ]
    assert module.TARGET == "cuda"
    first, second = parse_rules(EXPORTERS["rules"](approved, starter).text)
    assert (first, second.id) == (approved[0], starter[0].id) and "unreviewed" in second.evidence.note
    assert EXPORTERS["json"](approved, starter).text.count('"note": "A starter rule, unreviewed."') == 1


@pytest.mark.parametrize("rules", [[], FORMS, load_rules(shipped.RULES / "cpu.rules")], ids=len)
def test_json_fits_its_schema(rules):
    schema, document = json.loads(SCHEMA.read_text()), json.loads(EXPORTERS["json"](rules, ()).text)
    jsonschema.Draft202012Validator.check_schema(schema)
    validator = jsonschema.Draft202012Validator(schema)
    validator.validate(document)
    for entry in document["rules"][:1]:
        for key, wrong in (
            ("priority", 101),
            ("pattern", {"kind": "merge"}),
            ("guard", [{"feature": "ops"}]),
        ):
            assert not validator.is_valid(document | {"rules": [entry | {key: wrong}]})


def test_json_gives_the_formula_of_every_feature_and_examples_of_it():
    guard = tuple(Condition(name, "!=", 0) for name in features.FEATURES)
    document = json.loads(EXPORTERS["json"]([replace(rule("any -> any"), guard=guard)], ()).text)
    assert all(feature["formula"] for feature in document["features"].values())
    assert document["features"]["bytes_saved"]["formula"] == "lambda a: a.bytes_saved"
    assert "position" not in document["features"]["consumer_ops"]["formula"]
    assert "parts[-1]" in document["features"]["consumer_ops"]["formula"]
    assert {"analysis.Analysis.bytes_saved", "op_counts.work_of", "kinds.VENDORED"} <= document[
        "terms"
    ].keys()
    for example in document["examples"]:
        graph = graph_of(onnx.parser.parse_model("\n".join(example["model"])))
        parts = [[graph.producer[value] for value in part] for part in example["parts"]]
        assert example["features"] == dict(features_of(sample_of(graph, parts)))
    assert len({example["features"]["family"] for example in document["examples"]}) >= 8


@pytest.mark.slow
@each_module
def test_the_command_needs_no_compiler_and_the_module_no_fusemine(format_name, tmp_path):
    pytest.importorskip(format_name)
    starter = load_rules(shipped.RULES / "cpu.rules")
    assert "--starter" in error_of(tmp_path, "export", "--format", format_name)
    (tmp_path / ".fusemine").mkdir()
    (tmp_path / ".fusemine" / "library.rules").write_text(format_rules(FORMS[:2]))
    for seed in "12":
        words = ("export", "--format", format_name, "--starter", "-o", f"out{seed}.py")
        result = run_json(tmp_path, *words, without=["tvm", "onnxscript"], PYTHONHASHSEED=seed)
    assert (result["rules"], result["starter_rules"]) == (len(starter) + 2, len(starter))
    assert (tmp_path / "out1.py").read_bytes() == (tmp_path / "out2.py").read_bytes()
    own_packages = [path.parent.name for path in ROOT.glob("*/__init__.py")]
    code = f"import sys; sys.modules.update(dict.fromkeys({own_packages})); import out1"
    subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, env={**os.environ, "PYTHONPATH": ""}, check=True
    )
