import pytest

from discovery.evaluation.regions import pieces_of, regions_in
from discovery.mining.mine import Model
from opgraph.fusion.partition import Planner
from opgraph.onnx_io.importer import load
from tests.discovery.made_up import ZOO
from tests.graphs import Builder


def ops_of(graph, dense):
    return sorted(" ".join(graph.nodes[at].op for at in nodes) for nodes in pieces_of(graph, dense))


def residual_layers(count):
    b = Builder()
    x = b.input(8, 16)
    for _ in range(count):
        x = b.op("Relu", b.op("Add", b.op("MatMul", x, b.weight(16, 16)), x))
    return b.graph()


def test_a_residual_does_not_join_the_two_sides_of_a_matmul():
    assert ops_of(residual_layers(2), dense=False) == ["Add Relu", "Add Relu", "MatMul", "MatMul"]
    assert ops_of(residual_layers(2), dense=True) == ["MatMul Add Relu"] * 2


def test_equal_regions_are_one_with_a_count_and_a_lone_op_is_none():
    [region] = regions_in([Model("m", ZOO, "m", residual_layers(3), None, {})])
    assert region.count == 3 and len(region.group.working_nodes) == 2


def test_readers_of_one_tensor_share_a_region_and_an_opaque_op_ends_it():
    b = Builder()
    x = b.input(8, 16)
    b.op("Tanh", x)
    b.op("Neg", b.opaque("Mystery", b.op("Exp", x), like=x))
    assert ops_of(b.graph(), dense=False) == ["Mystery", "Neg", "Tanh Exp"]


def test_attention_lies_in_one_region_with_its_projections_but_not_with_the_next_layer():
    b = Builder()
    x = b.input(8, 16)
    q, k, v = (b.op("Neg", b.op("MatMul", x, b.weight(16, 16))) for _ in range(3))
    scores = b.op("MatMul", q, b.op("Transpose", k, perm=(1, 0)))
    mixed = b.op("MatMul", b.op("Softmax", scores, axes=(1,)), v)
    b.op("Relu", b.op("MatMul", mixed, b.weight(16, 16)))
    assert sorted(map(len, pieces_of(b.graph(), dense=True))) == [2, 10]


@pytest.mark.parametrize("name", ["lstm", "llama_decode", "unet_block"])
def test_each_op_is_in_one_region_and_all_could_run_as_one_step_each(name):
    graph = load(ZOO / f"{name}.onnx", {}).graph
    plain, dense = pieces_of(graph, False), pieces_of(graph, True)
    assert all(any({*small} <= {*large} for large in dense) for small in plain)
    for pieces in (plain, dense):
        assert sorted(at for nodes in pieces for at in nodes) == list(graph.working_nodes)
        planner = Planner(graph)
        for nodes in pieces:
            assert not planner.would_cycle(nodes)
            planner.merge(nodes)
