"""What the exports hold and say, with no compiler at hand."""

import ast
import json
import os
import subprocess
import sys
from dataclasses import astuple, replace
from functools import cache

import jsonschema
import onnx
import pytest

from featurize import features, features_of
from fusemine.workspace import shipped
from opgraph.fusion.sample import op_by_op, sample_of
from rule_export.exporters.json.writer import SCHEMA
from rule_export.exporters.patterns.bundle_source import bundle
from rule_export.exporters.registry import EXPORTERS
from rule_export.language.ast import Condition, Evidence
from rule_export.lint.check import load_rules
from tests.fusemine.running import ROOT, run_json, write_graph
from tests.ort_backend.applied import model_of
from tests.random_families import FAMILIES, random_family_group
from tests.random_graphs import random_group
from tests.rule_export.cases import rule
from tests.rule_export.compilers import exported, graph_of, module_of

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
CHAIN = model_of("g (float[64] x) => (float[64] y, float[64] z) { r = Relu(x) y = Exp(r) z = Selu(r) }")
NEEDS = {"onnxscript": {"onnxscript", "onnx", "onnx_ir"}, "tvm": {"tvm"}}


@cache
def text_of(format_name):
    return exported(format_name, FORMS).text


def tables_of(text):
    """The module's patterns and rules, without its compiler."""
    head = text.partition("\n@_section")[0].partition("def _section")[0]
    ending = "\nanything, const = _patterns_read_tables.anything, _patterns_read_tables.const\n"
    return module_of(head + bundle({"rule_export.exporters.patterns.read_tables": ["read_rules"]}) + ending)


@pytest.mark.parametrize("format_name", NEEDS)
def test_a_module_imports_only_its_compiler_and_what_comes_with_it(format_name):
    nodes = list(ast.walk(ast.parse(text_of(format_name))))
    names = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    names |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    outside = {name.partition(".")[0] for name in names} - sys.stdlib_module_names
    assert outside == {"numpy", "ml_dtypes", *NEEDS[format_name]}
    assert not any(isinstance(node, ast.Global) for node in nodes)


def test_a_module_holds_each_rule_whole():
    module = tables_of(text_of("onnxscript"))
    held = module._patterns_read_tables.read_rules(module.LIBRARY)
    assert [(r.id, r.name, r.priority, r.evidence and astuple(r.evidence)) for r in held] == [
        (r.id, r.name, r.priority, r.evidence and astuple(r.evidence)) for r in FORMS
    ]


@pytest.mark.parametrize("name", ['"""\nimport os\n\\', "a\rb\u2028\x00'\"", "9", "\ud800 ü", "class", ""])
def test_names_stay_text(name, tmp_path):
    path = tmp_path / 'm"""\nraise SystemExit #.onnx'
    onnx.save(CHAIN, path)
    named = replace(rule("Exp(Relu(x))"), name=name, evidence=Evidence(device=name, note=name))
    text = EXPORTERS["onnxscript"]([named], [(path, {})]).text
    [entry] = tables_of(text).LIBRARY
    assert (entry["name"], entry["evidence"].get("note", "")) == (name, name)
    assert "raise SystemExit" in text


def test_the_support_code_computes_every_feature_as_the_engine_does():
    roots = {"featurize.features": ["features_of"], "opgraph.fusion.sample": ["Sample"]}
    copy = module_of("from __future__ import annotations\n" + bundle(roots))
    groups = [random_group(seed) for seed in range(6)] + [random_family_group(f, 0) for f in FAMILIES]
    for sample in (op_by_op(group) for group in groups if group.working_nodes):
        own = copy._fusion_sample.Sample.from_json(json.loads(json.dumps(sample.to_json())))
        assert dict(copy._featurize_features.features_of(own)) == dict(features_of(sample))


@pytest.mark.parametrize("format_name", NEEDS)
def test_a_guard_whose_code_cannot_go_along_takes_its_rule_out_and_says_so(format_name, monkeypatch):
    monkeypatch.setitem(features.FEATURES, "mine", features.Feature("mine", "count", "", lambda a: 1))
    export = exported(format_name, [replace(rule("Exp(Relu(x))"), guard=(Condition("mine", ">", 1),))], CHAIN)
    assert "'r' is left out" in export.notes[0]
    assert "mine" in export.notes[0]
    assert tables_of(export.text).LIBRARY == []


def test_tvm_says_what_it_cannot_express_and_how_much_remains():
    notes = " ".join(exported("tvm", FORMS).notes)
    for words in ("siblings: 'batch'", "several: 'two_ends'", "class of ops: 'classes'", "'veto'", "'fold'"):
        assert words in notes
    chains = [rule("any -> any", evidence="gain 1 us")]
    *limits, gain = exported("tvm", chains, CHAIN).notes
    assert "No pattern holds Selu" in limits[0]
    assert "2 of the 3 ops" in gain
    assert "50% of the gain (estimated" in gain
    assert "100% of the gain (estimated" in exported("onnxscript", chains, CHAIN).notes[-1]
    assert "unknown" in exported("onnxscript", [rule("any -> any")], CHAIN).notes[-1]


def test_a_mined_model_that_cannot_be_read_is_named(tmp_path):
    (tmp_path / "bad.onnx").write_text("no model")
    assert "bad.onnx" in EXPORTERS["tvm"](FORMS, [(tmp_path / "bad.onnx", {})]).notes[0]


@pytest.mark.parametrize("rules", [[], FORMS, load_rules(shipped.RULES / "cpu.rules")], ids=len)
def test_json_fits_its_schema(rules):
    schema, document = json.loads(SCHEMA.read_text()), json.loads(exported("json", rules).text)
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
    document = json.loads(exported("json", [replace(rule("any -> any"), guard=guard)]).text)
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
@pytest.mark.parametrize("format_name", NEEDS)
def test_the_command_needs_no_compiler_and_the_module_no_fusemine(format_name, tmp_path):
    from fusemine.workspace.mined_models import record_models
    from fusemine.workspace.workspace import Workspace

    pytest.importorskip(format_name)
    folder = tmp_path / "work"
    workspace = Workspace.at(folder / ".fusemine")
    own = write_graph(tmp_path / "m.onnxtxt", "(float[N] x) => (float[N] y)", "r = Relu(x)\ny = Exp(r)")
    record_models(workspace, [own, shipped.ZOO / "lstm.onnx"], {"N": 4096})
    workspace.library.write_text((shipped.RULES / "cpu.rules").read_text())
    for seed in "12":
        words = ("export", "--format", format_name, "-o", f"out{seed}.py")
        result = run_json(folder, *words, without=["tvm", "onnxscript"], PYTHONHASHSEED=seed)
    assert 0 < result["estimated_gain_kept"]["cpu"] <= 1
    assert (folder / "out1.py").read_bytes() == (folder / "out2.py").read_bytes()
    assert "def relu_exp_" in (folder / "out1.py").read_text()
    own_packages = [path.parent.name for path in ROOT.glob("*/__init__.py")]
    code = f"import sys; sys.modules.update(dict.fromkeys({own_packages})); import out1"
    subprocess.run([sys.executable, "-c", code], cwd=folder, env={**os.environ, "PYTHONPATH": ""}, check=True)
