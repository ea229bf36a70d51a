"""The TVM export, in real TVM."""

import re
import subprocess
import sys
from functools import cache

import numpy as np
import onnx
import pytest

from fusemine.workspace import shipped
from opgraph.onnx_io.exporter import to_onnx
from opgraph.onnx_io.importer import load
from opgraph.ops.table import OPS
from rule_export.exporters.patterns.choose_matches import excerpt, whole_pattern
from rule_export.exporters.registry import EXPORTERS
from rule_export.exporters.tvm.form_patterns import rules_for_tvm
from rule_export.exporters.tvm.relax_ops import spellings_of
from rule_export.language.ast import Call, OpPattern, Rule
from rule_export.lint.check import load_rules
from rule_export.planner.plan_graph import plan_by_rules
from tests.fusemine.running import ROOT
from tests.graphs import Builder
from tests.ort_backend.applied import model_of, normal, session_of
from tests.rule_export.cases import rule
from tests.rule_export.compilers import (
    composites,
    engine_matches,
    exported,
    graph_of,
    module_of,
    named,
    run_in_tvm,
    tvm_matches,
    with_weights,
)
from tests.rule_export.export_cases import EITHER, MATCHES, RULES, SWIGLU, model, sets

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def tvm():
    return pytest.importorskip("tvm")


@cache
def module():
    return module_of(exported("tvm", RULES).text)


def assert_same_outputs(before, fused, feeds):
    for got, wanted in zip(run_in_tvm(fused, feeds), session_of(before).run(None, feeds), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-3, atol=1e-3, strict=True)


@pytest.mark.parametrize(("body", "outputs", "wanted"), MATCHES)
def test_it_matches_as_the_engine_does(body, outputs, wanted):
    before = model(body, outputs=outputs)
    found, fused = tvm_matches(before, module().PATTERNS)
    assert found == sets(wanted)
    if found:
        assert_same_outputs(before, fused, {"x": normal(32, 32), "z": normal(32, 32, seed=1)})


def test_a_guard_sees_the_shapes_and_dims_sizes_the_symbolic_ones():
    for shape, dims, wanted in (
        ("205", {}, "s g y"),
        ("204", {}, ""),
        ("N,2", {"N": 103}, "s g y"),
        ("N,2", {}, ""),
    ):
        assert tvm_matches(model(SWIGLU, shape), module().patterns(dims=dims))[0] == sets(wanted)


def test_two_matches_make_no_cycle_together():
    assert len(tvm_matches(model(EITHER, outputs="y w"), module().PATTERNS)[0]) == 1


def test_one_table_serves_one_module_twice_and_two_matches_share_no_op(tvm):
    from tvm.relax.frontend.onnx import from_onnx

    imported = from_onnx(model("a = Abs(x) y = Add(a, z) w = Add(a, x)", outputs="y w"))
    first, second = (tvm.relax.transform.FuseOpsByPattern(module().PATTERNS)(imported) for _ in range(2))
    tvm.ir.assert_structural_equal(first, second)
    [function] = composites(first)
    assert function.attrs["Composite"].startswith("fusemine.may_cycle_")


def test_no_pattern_takes_half_of_an_op():
    before = model_of(
        "g (float[1,4,8,8] x) => (float[1,4,8,8] y) { c = Conv(x, w, b) y = Relu(c) }",
        '["" : 18]',
        w=normal(4, 4, 1, 1),
        b=normal(4),
    )
    halves = [rule("Relu(Add(x, y))"), rule("Conv(x, w)"), rule("Add(x, y)")]
    assert tvm_matches(before, module_of(exported("tvm", halves).text).PATTERNS)[0] == set()


def _one_of_each_op():
    image, axes, window = (2, 4, 6, 6), {"axes": (3,)}, {"kernel_shape": (2, 3), "pads": (0, 1, 1, 0)}
    special = {
        "Clip": ([image, 0.0, 6.0], {}),
        "Cast": ([image], {"to": "f16"}),
        "LeakyRelu": ([image], {"alpha": 0.25}),
        "HardSigmoid": ([image], {"alpha": 0.25}),
        "Gelu": ([image], {"approximate": "tanh"}),
        "BatchNormalization": ([image, *[(4,)] * 4], {"epsilon": 0.25}),
        "InstanceNormalization": ([image, (4,), (4,)], {"axes": (2, 3), "epsilon": 0.25}),
        "LayerNormalization": ([image, (6,)], {**axes, "epsilon": 0.25}),
        "RMSNormalization": ([image, (6,)], axes),
        "GlobalAveragePool": ([image], {"axes": (2, 3)}),
        "GlobalMaxPool": ([image], {"axes": (2, 3)}),
        "Transpose": ([image], {"perm": (0, 2, 3, 1)}),
        "Slice": ([image], {"axes": (2,), "starts": (1,), "ends": (6,), "steps": (2,)}),
        "Split": ([image], {"axis": 1, "sizes": (1, 3)}),
        "GatherAt": ([image], {"axis": 1, "index": 2}),
        "Expand": ([(4, 1, 6)], {"shape": image}),
        "Tile": ([image], {"repeats": (1, 2, 1, 3)}),
        "Concat": ([image, image], {"axis": 2}),
        "Pad": ([image], {"pads": (0, 0, 0, 0, 0, 0, 1, 2), "value": 0}),
        "Gemm": ([(3, 4), (5, 4), (5,)], {"transB": 1}),
        "Conv": ([image, (6, 2, 3, 3), (6,)], {"group": 2, "strides": (1, 2), "pads": (0, 1, 2, 1)}),
        "MaxPool": ([image], window),
        "AveragePool": ([image], {**window, "count_include_pad": 1}),
        "Resize": ([image], {"up": (1, 1, 2, 3)}),
        "Gather": ([image, (5,)], {"axis": 2}),
    }
    for name, op in OPS.items():
        count = 2 if op.operands == ("*xs",) else len(op.operands)
        shapes, attrs = special.get(name, ([image] * count, axes if "axes" in op.attrs else {}))
        if spellings_of(Call(name, ("x",) * len(shapes))):
            b, names = Builder(), (*op.operands, "")
            kinds = ({"condition": "bool", "indices": "i64"}.get(n, "f32") for n in names)
            kinds = ["bool"] * 2 if op.dtypes == {"bool"} else kinds
            pairs = zip(shapes, kinds, strict=False)
            b.op(name, *(s if isinstance(s, float) else b.input(*s, dtype=k) for s, k in pairs), **attrs)
            yield to_onnx(b.graph())


def test_each_spelling_is_the_importers_and_gives_the_ops_attributes_back():
    models, rules = list(_one_of_each_op()), []
    for node in (graph_of(each).nodes[0] for each in models):
        operands = tuple(f"x{at}" for at in range(len(node.inputs)))
        attrs = () if node.op == "Pad" else tuple(node.attrs.items())
        rules.append(Rule(node.op, "cpu", OpPattern((Call(node.op, operands, attrs),))))
    table = module_of(exported("tvm", rules).text).PATTERNS
    unmatched = [
        each.name
        for each, before, entry in zip(rules, models, table[2:], strict=True)
        if tvm_matches(before, [entry])[0] != engine_matches(before, [each])
    ]
    assert len(rules) > 60
    assert unmatched == []


def test_an_empty_library_fuses_nothing():
    assert tvm_matches(model(SWIGLU), module_of(exported("tvm", []).text).PATTERNS)[0] == set()


def test_the_zoo_gets_the_engines_groups_and_keeps_its_outputs():
    rules, paths = load_rules(shipped.RULES / "cpu.rules"), shipped.ZOO_CORE
    export = EXPORTERS["tvm"](rules, [(path, {}) for path in paths])
    table, formed = module_of(export.text).PATTERNS, export.formed["cpu"]
    # TVM's importer fails on bert_dynamic.
    for path in (path for path in paths if path.stem != "bert_dynamic"):
        graph, is_run = load(path).graph, path.stem in ("lstm", "dlrm", "preprocessing", "gpt2")
        before, feeds = with_weights(path, drawn=is_run)
        found, fused = tvm_matches(before, table)
        groups = plan_by_rules(graph, rules_for_tvm(rules), "cpu").groups
        whole = [g for g in groups if whole_pattern(excerpt(graph, g.nodes)[0], g, formed.patterns)]
        assert named(graph, whole) <= found, path.name
        assert all(any(match <= group for group in named(graph, groups)) for match in found), path.name
        assert found == named(graph, [match.group for match in formed.matches[path.stem]]), path.name
        if is_run:
            assert_same_outputs(before, fused, feeds)


def test_the_lines_in_the_docs_run(tmp_path):
    onnx.save(model(SWIGLU), tmp_path / "model.onnx")
    for name, file in (
        ("onnxscript", "fusion_rules.py"),
        ("tvm", "fusion_patterns.py"),
        ("json", "rules.json"),
    ):
        (tmp_path / file).write_text(exported(name, RULES).text, encoding="utf-8")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "using-rules.md").read_text(), re.S)
    done = subprocess.run(
        [sys.executable, "-c", "".join(blocks)], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "fusemine.swiglu_" in done.stdout
    assert [node.domain for node in onnx.load(tmp_path / "fused.onnx").graph.node] == ["fusemine"]
