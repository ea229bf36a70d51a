"""Random graphs tie together the writer, the importer, the reference and ONNX Runtime."""

import json

import numpy as np
import pytest

from opgraph.fusion.group import Group, cut
from opgraph.numpy_interpreter import evaluate
from opgraph.onnx_io.exporter import to_onnx
from opgraph.ops.dims import size_of
from opgraph.ops.table import OPS
from tests.graphs import Builder
from tests.opgraph.onnx_runs import graph_of, nchwc_block, session
from tests.random_families import FAMILIES, random_family_graph, random_family_group
from tests.random_graphs import MAX_OPS, random_feeds, random_graph, random_group, tolerance

QUICK_AND_LONG = [range(120), pytest.param(range(120, 1500), marks=pytest.mark.slow)]
FAMILY_SEEDS = [range(25), pytest.param(range(25, 300), marks=pytest.mark.slow)]


def input_sizes(graph):
    return {str(dim): size_of(dim, graph.sizes) for x in graph.inputs for dim in graph.types[x].shape}


def assert_agrees(graph, seed, block):
    proto, feeds, slack = to_onnx(graph), random_feeds(graph, seed), tolerance(graph)
    static = graph_of(proto, input_sizes(graph), nchwc_block=block)
    for got, wanted in zip(evaluate(static, feeds), session(proto).run(None, feeds), strict=True):
        assert got.shape == wanted.shape, seed
        if wanted.dtype.kind == "i" and any(node.op == "DequantizeLinear" for node in graph.nodes):
            # A multiple of the scale can be whole in float32, and just short of that in float64.
            got = np.where(np.abs(got - wanted) == 1, wanted, got) if np.mean(got != wanted) < 0.01 else got
        np.testing.assert_allclose(
            got * 1.0, wanted * 1.0, slack, slack, equal_nan=False, err_msg=f"seed {seed}"
        )


@pytest.mark.parametrize("seeds", QUICK_AND_LONG)
def test_the_reference_agrees_with_onnx_runtime(seeds):
    block = nchwc_block()
    for seed in seeds:
        graph = random_graph(seed, dynamic=seed % 3 == 0, nchwc_block=block)
        assert_agrees(graph, seed, block)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("seeds", FAMILY_SEEDS)
def test_the_reference_of_each_family_agrees_with_onnx_runtime(family, seeds):
    block = nchwc_block()
    for seed in seeds:
        assert_agrees(random_family_group(family, seed, seed % 3 == 0, block), seed, block)


@pytest.mark.parametrize("seeds", FAMILY_SEEDS)
def test_the_reference_of_mixed_families_agrees_with_onnx_runtime(seeds):
    block = nchwc_block()
    for seed in seeds:
        assert_agrees(random_family_graph(seed, seed % 3 == 0, block), seed, block)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("seeds", FAMILY_SEEDS)
def test_a_group_of_each_family_keeps_its_key_through_json_and_onnx(family, seeds):
    for seed in seeds:
        group = random_family_group(family, seed, dynamic=seed % 3 == 0, nchwc_block=8)
        if any(str(each.expected) not in group.symbols for each in group.observed):
            group = group.sized()
        assert Group.from_json(json.loads(json.dumps(group.to_json()))).key == group.key, seed
        feeds = random_feeds(group, seed)
        # A constant of one element would come back as a literal, and an op on constants alone is folded.
        is_folded = any({*node.inputs} <= {*group.constants, *group.literals} for node in group.nodes)
        is_split = any("Softmax" in node.op and len(node.attrs["axes"]) > 1 for node in group.nodes)
        if not is_folded and not is_split and all(feeds[x].size > 1 for x in group.constants):
            graph = graph_of(
                to_onnx(group, {x: feeds[x] for x in group.constants}), symbolic=True, nchwc_block=8
            )
            assert cut(graph, graph.working_nodes).group.key == group.key, seed


@pytest.mark.parametrize("seeds", QUICK_AND_LONG)
def test_a_group_keeps_its_key_through_onnx(seeds):
    for seed in seeds:
        group = random_group(seed, dynamic=seed % 3 == 0, nchwc_block=8)
        # Today's ONNX needs three ops for a Softmax over several axes.
        if not any("Softmax" in node.op and len(node.attrs["axes"]) > 1 for node in group.nodes):
            graph = graph_of(to_onnx(group), input_sizes(group), symbolic=True, nchwc_block=8)
            assert cut(graph, graph.working_nodes).group.key == group.key, seed


def test_random_graphs_cover_the_op_table_and_repeat():
    graphs = [random_graph(seed, nchwc_block=8) for seed in range(500)]
    groups = [random_family_group(family, seed, nchwc_block=8) for family in FAMILIES for seed in range(120)]
    assert {node.op for graph in graphs + groups for node in graph.nodes} == OPS.keys()
    assert all(2 <= len(graph.nodes) <= MAX_OPS for graph in graphs)
    assert random_graph(7, nchwc_block=8).nodes == graphs[7].nodes


def test_an_opaque_node_cannot_be_written():
    b = Builder()
    x = b.input(4)
    b.opaque("Mystery", x, like=x)
    with pytest.raises(ValueError, match="Mystery is opaque"):
        to_onnx(b.graph())
