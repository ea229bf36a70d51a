"""Which compilers would make a fusion by themselves."""

import pytest

from discovery.evaluation.policies.compilers import Compilers
from discovery.review.page.text import already_in
from opgraph.fusion.group import cut
from opgraph.onnx_io.importer import load
from tests.fusemine.running import write_graph

SQUARES = "(float[64,64] x, float[64,64] w, float[64] b) => (float[64,64] y)"


@pytest.mark.parametrize(
    ("body", "who"),
    [
        ("t = Sigmoid(x) y = Mul(x, t)", "~TVM, ~XLA, ~Inductor, ORT"),
        ("t = Sin(x) y = Neg(t)", "~TVM, ~XLA, ~Inductor"),
        ("t = MatMul(x, w) y = Sin(t)", "~TVM"),
        ("t = Transpose(x) y = MatMul(t, w)", "~XLA, ~Inductor, ORT"),
        ("t = Sin(x) y = MatMul(t, w)", "★ discovery"),
    ],
)
def test_each_compiler_answers_for_itself(tmp_path, body, who):
    graph = load(write_graph(tmp_path / "m.onnxtxt", SQUARES, body)).graph
    group = cut(graph, graph.working_nodes).group
    assert already_in(Compilers(group, "cpu", is_optimised=False).would_fuse(((0,), (1,)))) == who
    assert not Compilers(group, "cpu", is_optimised=True).would_fuse(((0,), (1,)))["ORT"]
