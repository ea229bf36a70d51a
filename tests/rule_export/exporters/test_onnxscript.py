"""The onnxscript export, in real onnxscript and stock ONNX Runtime."""

from functools import cache

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from fusemine.workspace import shipped
from opgraph.onnx_io.exporter import to_onnx
from rule_export.exporters.registry import EXPORTERS
from rule_export.lint.check import load_rules
from tests.ort_backend.applied import model_of, normal, session_of
from tests.ort_backend.test_cases import CASES, runs
from tests.random_families import random_family_graph
from tests.random_graphs import random_feeds, random_graph
from tests.rule_export.cases import rule
from tests.rule_export.compilers import (
    engine_matches,
    exported,
    module_of,
    onnxscript_matches,
    with_weights,
)
from tests.rule_export.export_cases import EITHER, EVERYTHING, MATCHES, RULES, SWIGLU, model, sets

rewriter = pytest.importorskip("onnxscript.rewriter")


@cache
def module():
    return module_of(exported("onnxscript", RULES).text)


def assert_unchanged(before, after, *feeds):
    onnx.checker.check_model(after, full_check=True)
    least = 8 if after.functions else 0
    assert (before.graph.input, max(before.ir_version, least)) == (after.graph.input, after.ir_version)
    stock, rewritten = session_of(before), session_of(after)
    assert [v.name for v in before.graph.output] == [v.name for v in after.graph.output]
    for each in feeds:
        for got, wanted in zip(rewritten.run(None, each), stock.run(None, each), strict=True):
            np.testing.assert_array_equal(got, wanted, strict=True)


def matches(before, shape=(32, 32), **options):
    after = module().rewrite(before, **options)
    assert_unchanged(before, after, {"x": normal(*shape), "z": normal(*shape, seed=1)})
    return onnxscript_matches(before, after)


@pytest.mark.parametrize(("body", "outputs", "wanted"), MATCHES)
def test_it_matches_as_the_engine_does(body, outputs, wanted):
    before = model(body, outputs=outputs)
    assert matches(before) == sets(wanted) == engine_matches(before, RULES)


def test_a_guard_sees_the_shapes_and_dims_sizes_the_symbolic_ones():
    assert matches(model(SWIGLU, "205"), (205,)) == sets("s g y")
    assert matches(model(SWIGLU, "204"), (204,)) == set()
    assert matches(model(SWIGLU, "N"), (7,), dims={"N": 205}) == sets("s g y")
    assert matches(model(SWIGLU, "N"), (7,), dims={"N": 204}) == set()
    assert matches(model("c = Cos(x) y = Sin(c)", "64"), (64,)) == sets("c y")


def test_two_matches_make_no_cycle_together():
    assert len(matches(model(EITHER, outputs="y w"))) == 1


def test_omitted_results_stay_omitted_and_onnx_runtimes_own_norm_runs_in_a_function():
    before = model_of(
        """g (float[4,8] x) => (float[4,8] y, float[4,8] t) {
            r = SimplifiedLayerNormalization(x, s)
            y, "", "", t = com.microsoft.SkipLayerNormalization(r, x, s)
        }""",
        s=normal(8),
    )
    after = module_of(exported("onnxscript", EVERYTHING, before).text).rewrite(before)
    assert after.functions[0].node[1].output[1:3] == ["", ""]
    np.testing.assert_array_equal(*(session_of(m).run(None, {"x": normal(4, 8)}) for m in (before, after)))


def test_each_target_has_its_own_rules():
    before = model("s = Sqrt(x) y = Relu(s)")
    assert (matches(before), matches(before, target="cuda")) == (set(), sets("s y"))
    with pytest.raises(ValueError, match="'cpu' or 'cuda'"):
        module().rewrite(before, target="tpu")


def test_it_returns_what_it_was_given_and_equal_matches_share_a_function():
    before = model("n = Neg(x) e = Exp(n) m = Neg(e) y = Exp(m)", opsets='["" : 9]', ir_version=4)
    kept = before.SerializeToString()
    assert matches(before) == sets("n e, m y")
    assert before.SerializeToString() == kept
    editable = ir.from_proto(before)
    assert module().rewrite(editable) is editable
    [function] = editable.functions.values()
    assert [node.op_identifier() for node in editable.graph] == [function.identifier()] * 2
    assert module().rewrite(ir.to_proto(editable)) == ir.to_proto(editable)


def test_its_rules_serve_onnxscripts_own_rewrite_again_and_again():
    assert all(isinstance(each, rewriter.RewriteRule) for each in module().RULES)
    for body, wanted in ((SWIGLU, "s g y"), ("n = Neg(x) y = Exp(n)", "n y")):
        before = model(body)
        assert onnxscript_matches(before, rewriter.rewrite(before, module().RULES)) == sets(wanted)


def test_merge_rules_go_out_as_the_patterns_that_they_formed():
    rules = [rule("pointwise -> pointwise", "bytes_saved >= 1 KiB")]
    formed = module_of(exported("onnxscript", rules, model("r = Relu(x) y = Add(r, z)")).text)
    for body, shape, wanted in (
        ("r = Relu(z) y = Add(x, r)", "9,40", "r y"),
        ("r = Relu(z) y = Add(x, r)", "9,4", ""),
        ("r = Relu(x) a = Add(r, z) y = Tanh(a)", "9,40", "r a"),
        ("r = Tanh(x) y = Add(r, z)", "9,40", ""),
    ):
        assert onnxscript_matches(model(body, shape), formed.rewrite(model(body, shape))) == sets(wanted)


def test_an_empty_library_leaves_a_model_alone():
    assert module_of(exported("onnxscript", []).text).rewrite(model(SWIGLU)) == model(SWIGLU)


@pytest.mark.slow
def test_hard_cases_keep_their_outputs():
    texts = [case.read_text(encoding="utf-8") for case in CASES]
    models = list(map(onnx.parser.parse_model, texts))
    formed = module_of(exported("onnxscript", EVERYTHING, *models).text)
    for text, before in zip(texts, models, strict=True):
        after = formed.rewrite(before)
        assert after.functions or "# must fuse" not in text
        if after is not before:
            assert_unchanged(before, after, *runs(before, text))


@pytest.mark.slow
@pytest.mark.parametrize("draw", [random_graph, random_family_graph])
def test_random_graphs_keep_their_outputs_whether_or_not_they_were_mined(draw):
    graphs = [draw(seed, dynamic=seed % 3 == 0) for seed in range(36)]
    models = list(map(to_onnx, graphs))
    formed, unseen_matches = module_of(exported("onnxscript", EVERYTHING, *models[:18]).text), 0
    for at, (graph, before) in enumerate(zip(graphs, models, strict=True)):
        after = formed.rewrite(before)
        found, groups = onnxscript_matches(before, after), engine_matches(before, EVERYTHING)
        assert found == groups if at < 18 else all(any(m <= group for group in groups) for m in found)
        unseen_matches += len(found) * (at >= 18)
        feeds = random_feeds(graph, at)
        for got, wanted in zip(*(session_of(m).run(None, feeds) for m in (after, before)), strict=True):
            np.testing.assert_array_equal(got, wanted, strict=True)
    assert unseen_matches


@pytest.mark.slow
def test_the_zoo_gets_the_engines_groups_and_keeps_its_outputs():
    rules, paths = load_rules(shipped.RULES / "cpu.rules"), shipped.ZOO_CORE
    formed = module_of(EXPORTERS["onnxscript"](rules, [(path, {}) for path in paths]).text)
    for path in paths:
        before = onnx.load(path, load_external_data=False)
        assert onnxscript_matches(before, formed.rewrite(before)) == engine_matches(before, rules), path.name
        if path.stem in ("vit_torchscript", "bert_dynamic", "mobilenet_v2", "swin", "lstm", "dlrm", "adamw"):
            before, feeds = with_weights(path)
            assert_unchanged(before, formed.rewrite(before), feeds)


@pytest.mark.parametrize("ir_version", [3, 7, 10])
def test_functions_come_with_an_ir_version_that_has_them_and_constants_stay_constant(ir_version):
    listed = ", float[8] w" * (ir_version == 3)
    text = f"g (float[8] x{listed}) => (float[8] y) {{ a = Add(x, w) y = Tanh(a) }}"
    before = model_of(text, '["" : 9]', ir_version, w=normal(8))
    rules = [rule("Tanh(Add(x, w))")]
    after = module_of(exported("onnxscript", rules).text).rewrite(before)
    assert (len(after.functions), after.ir_version) == (1, max(ir_version, 8))
    assert [value.name for value in after.graph.input] == ["x"]
    onnx.checker.check_model(after, full_check=True)
    np.testing.assert_array_equal(*(session_of(each).run(None, {"x": normal(8)}) for each in (before, after)))
