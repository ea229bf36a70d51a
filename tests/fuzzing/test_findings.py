"""Faults that damaged and extreme models have shown."""

import tracemalloc

import onnx
import pytest

from hostutil.errors import FusemineError
from opgraph.onnx_io.importer import load
from tests.ort_backend.applied import fuse_all, model_of, saved

BRANCHING = """g (bool c, float x) => (float y) {
    y = If<then_branch = a () => (float t) { t = Constant<value = float {1}>() },
           else_branch = b () => (float e) { e = Neg(x) }>(c)
}"""


@pytest.mark.parametrize("code", [0, -1, 99])
def test_a_constant_of_no_known_type_is_opaque_and_is_not_run(tmp_path, code):
    model = model_of("g (float x) => (float y) { k = Constant<value = float {1}>() y = Add(x, k) }")
    model.graph.node[0].attribute[0].t.data_type = code
    path = saved(model, tmp_path / "m.onnx")
    assert load(path).graph.nodes[-1].opaque
    with pytest.raises(FusemineError, match=r"m\.onnx: it(s graph)? is (corrupt|malformed)"):
        fuse_all(path)


def test_a_reference_to_an_attribute_outside_any_function_is_refused(tmp_path):
    model = model_of(BRANCHING)
    model.graph.node[0].attribute[0].ref_attr_name = "body"
    with pytest.raises(FusemineError, match="refers to no function's"):
        load(saved(model, tmp_path / "m.onnx"))


@pytest.mark.parametrize("raw", [False, True])
def test_a_model_that_onnx_runtime_would_load_for_ever_is_refused(tmp_path, monkeypatch, raw):
    monkeypatch.setattr("ort_backend.load.resource_limits._BASE_CPU_S", 0.3)
    model = model_of("g (float x) => (float y) { y = Identity(x) }")
    model.graph.node[0].CopyFrom(onnx.helper.make_node("Einsum", ["x"], ["y"], equation=b"\xfe"))
    with pytest.raises(FusemineError, match=r"m\.onnx: ONNX Runtime .* cannot load it"):
        fuse_all(saved(model, tmp_path / "m.onnx"), raw=raw)


@pytest.mark.parametrize(
    "body",
    [
        "y = Slice(x, long, long)",
        "none = Tile(c, often) y = ReduceSum(none)",
        "y = Resize(x, , far)",
    ],
)
def test_import_allocates_nothing_by_a_declared_size(tmp_path, body):
    constants = "float[1,1] c = {1}, int64[2] often = {50000000, 0}, float[2] far = {1, 2000000}"
    model = model_of(f"g (float[1,2] x, int64[5000000] long) => (y) <{constants}> {{ {body} }}")
    tracemalloc.start()
    load(saved(model, tmp_path / "m.onnx"))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 10 << 20


def test_a_node_with_thousands_of_operands_is_opaque(tmp_path):
    model = model_of(f"g (float[2] x) => (y) {{ y = Concat<axis = 0>({', '.join('x' * 2000)}) }}")
    graph = load(saved(model, tmp_path / "m.onnx")).graph
    assert ("1,024 operands" in graph.nodes[0].opaque, graph.types["y"].shape) == (True, (4000,))
