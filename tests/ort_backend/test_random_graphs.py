import re

import numpy as np
import onnx
import pytest

from opgraph.files.protos import refill
from opgraph.onnx_io.exporter import to_onnx
from ort_backend.sessions import nchwc_block
from tests.ort_backend.applied import fuse_all, kernels_only, saved, session_of
from tests.random_families import random_family_graph
from tests.random_graphs import SIZES, random_feeds, random_graph, tolerance

pytestmark = pytest.mark.usefixtures("comparing_in_this_process")

BOOL, INT64 = onnx.TensorProto.BOOL, onnx.TensorProto.INT64
GRAPHS_A_MODEL = 25
OTHER_SIZES = ({"N": 1, "M": 1}, {"N": 3, "M": 70})


def side_by_side(models):
    """Graphs share a model, and so a compile. Each keeps its own inputs and outputs."""
    joined = onnx.ModelProto(ir_version=max(model.ir_version for model in models.values()))
    joined.graph.name = "joined"
    for seed, model in models.items():
        joined.graph.MergeFrom(onnx.compose.add_prefix_graph(model.graph, f"{seed}/"))
    opsets = sorted(
        (opset.domain, opset.version) for model in models.values() for opset in model.opset_import
    )
    joined.opset_import.extend(onnx.helper.make_opsetid(*opset) for opset in dict(opsets).items())
    return joined


def nested(model, ops):
    """Its nodes and weights go inside `ops`, the innermost first. Both branches of an If hold a copy of them.

    The inputs `flag` and `trips` have defaults. Each Loop adds an axis to the outputs.
    """
    graph, value = model.graph, onnx.helper.make_tensor_value_info
    outputs = [(output.name, output.type.tensor_type.elem_type) for output in graph.output]
    for depth, op in enumerate(ops):
        body = onnx.helper.make_graph(graph.node, op, [], [], graph.initializer)
        for name, dtype in outputs:
            body.node.append(onnx.helper.make_node("Identity", [name + "'" * depth], [f"{name}@{depth}"]))
            body.output.append(value(f"{name}@{depth}", dtype, None))
        results = [name + "'" * (depth + 1) for name, _ in outputs]
        if op == "If":
            node = onnx.helper.make_node(op, ["flag"], results, then_branch=body, else_branch=body)
        else:
            body.input.extend([value(f"i{depth}", INT64, []), value(f"c{depth}", BOOL, [])])
            body.node.append(onnx.helper.make_node("Identity", [f"c{depth}"], [f"d{depth}"]))
            body.output.insert(0, value(f"d{depth}", BOOL, []))
            node = onnx.helper.make_node(op, ["trips", ""], results, body=body)
        refill(graph.node, [node])
        refill(graph.output, (value(name, t, None) for name, (_, t) in zip(results, outputs, strict=True)))
        graph.ClearField("initializer")
    graph.ClearField("value_info")
    graph.input.extend([value("flag", BOOL, []), value("trips", INT64, [])])
    graph.initializer.extend(map(onnx.numpy_helper.from_array, map(np.array, (True, 2)), ("flag", "trips")))


def plain_graphs(seeds):
    return {seed: random_graph(seed, dynamic=seed % 3 == 0) for seed in seeds}


def family_graphs(seeds):
    """Every other one may hold ops in ONNX Runtime's blocked layout."""
    return {
        seed: random_family_graph(seed, seed % 3 == 0, nchwc_block() if seed % 2 else None) for seed in seeds
    }


def check(graphs, folder, raw=True, inside=()):
    def weights_of(seed):
        feeds = random_feeds(graphs[seed], seed, SIZES)
        return {name: feeds[name] for name in sorted(graphs[seed].constants)}

    def feeds_at(sizes):
        return ({"flag": np.array(sizes == SIZES)} if inside else {}) | {
            f"{seed}/{name}": array
            for seed, graph in graphs.items()
            for name, array in random_feeds(graph, seed, sizes).items()
            if name not in graph.constants
        }

    model = side_by_side({seed: to_onnx(graph, weights_of(seed)) for seed, graph in graphs.items()})
    if inside:
        nested(model, inside)
    applied = fuse_all(saved(model, folder / "random.onnx"), raw=raw, dims=SIZES)
    assert applied.groups >= len(graphs) / 2
    # An output that cancels to nearly 0 may lose its group over a gap of millionths.
    left = [note for note in applied.notes if note.startswith("Left unfused")]
    assert not [note for note in left if not re.search(r"the output .* by [\d.]+e-06$", note)]
    stock, fused, fallback = session_of(model), kernels_only(applied, threads=2), session_of(applied.model)
    for sizes in (SIZES, *OTHER_SIZES):
        results = (session.run(None, feeds_at(sizes)) for session in (stock, fused, fallback))
        for output, wanted, *others in zip(model.graph.output, *results, strict=True):
            allowed = tolerance(graphs[int(output.name.partition("/")[0])])
            for got in others:
                message = f"{output.name} at {sizes}"
                np.testing.assert_allclose(got, wanted, allowed, allowed, strict=True, err_msg=message)


def test_a_few_random_graphs(tmp_path):
    check(plain_graphs(range(1000, 1006)), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 1000, GRAPHS_A_MODEL))
def test_a_thousand_random_graphs(first, tmp_path):
    check(plain_graphs(range(first, first + GRAPHS_A_MODEL)), tmp_path)


def test_a_few_random_graphs_of_the_other_families(tmp_path):
    check(family_graphs(range(1000, 1003)), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 100, 10))
def test_a_hundred_random_graphs_of_the_other_families(first, tmp_path):
    check(family_graphs(range(first, first + 10)), tmp_path, raw=first % 20 == 0)


@pytest.mark.slow
@pytest.mark.parametrize(("first", "inside"), [(0, ("If", "Loop", "If")), (6, ("Loop", "If"))])
def test_random_graphs_inside_control_flow(first, inside, tmp_path):
    graphs = plain_graphs(range(first, first + 6)) | family_graphs(range(100 + first, 104 + first))
    check(graphs, tmp_path, raw=first == 0, inside=inside)
