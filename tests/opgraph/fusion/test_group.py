import json
import random
from dataclasses import replace

import numpy as np
import pytest

from opgraph.fusion.group import Group, cut
from opgraph.fusion.sample import Sample, op_by_op
from opgraph.graph import Graph
from opgraph.numpy_interpreter import evaluate
from tests.graphs import Builder
from tests.random_graphs import random_feeds, random_graph, random_group


def disguised(graph, rng):
    """The same graph, with other names and in another run order."""
    names = dict(zip(graph.types, map(str, rng.sample(range(10**6), len(graph.types))), strict=True)) | {
        "": ""
    }
    pending, nodes = list(graph.nodes), []
    while pending:
        unmade = {value for node in pending for value in node.outputs}
        nodes.append(rng.choice([node for node in pending if unmade.isdisjoint(node.inputs)]))
        pending.remove(nodes[-1])

    def renamed(values):
        return tuple(names[value] for value in values)

    return Graph(
        tuple(replace(node, inputs=renamed(node.inputs), outputs=renamed(node.outputs)) for node in nodes),
        renamed(graph.inputs[::-1]),
        renamed(graph.outputs[::-1]),
        {names[value]: tensor for value, tensor in graph.types.items()},
        {names[value]: literal for value, literal in graph.literals.items()},
        graph.sizes,
    )


def test_a_key_ignores_names_and_node_order():
    for seed in range(100):
        group = random_group(seed, dynamic=seed % 2)
        other = disguised(group, random.Random(seed))
        assert cut(other, other.working_nodes).group.key == group.key, seed


def test_a_key_keeps_all_that_a_kernel_depends_on():
    def key(swap=False, alpha=0.5, literal=0.0, width=4, dtype="f32", inner_is_output=False):
        b = Builder()
        inner = b.op("Elu", b.input(width, dtype=dtype), alpha=alpha)
        last = b.op("Sub", *((literal, inner) if swap else (inner, literal)))
        return b.group(last, *[inner] * inner_is_output).key

    changes = {
        "swap": True,
        "alpha": 0.25,
        "literal": -0.0,
        "width": 5,
        "dtype": "f16",
        "inner_is_output": True,
    }
    assert len({key(), *(key(**{name: value}) for name, value in changes.items())}) == len(changes) + 1


def test_a_view_between_members_joins_as_a_copy():
    b = Builder()
    first = b.op("Relu", b.op("Identity", b.input(2, 3)))
    view = b.op("Reshape", first, shape=(6,))
    last = b.op("Exp", view)
    inside = cut(b.graph(last), [1, 3])
    assert ([node.op for node in inside.group.nodes], inside.outputs) == (["Relu", "Reshape", "Exp"], [last])
    assert cut(b.graph(last, view), [1, 3]).outputs == [first, last]


def test_a_cut_computes_what_its_graph_does():
    for seed in range(60):
        graph = random_graph(seed)
        whole, feeds = cut(graph, graph.working_nodes), random_feeds(graph, seed)
        names = (*whole.inputs, *whole.outputs)
        values = dict(zip(names, evaluate(replace(graph, outputs=names), feeds), strict=True))
        results = evaluate(whole.group, {x: values[whole.values[x]] for x in whole.group.inputs})
        for name, result in zip(whole.outputs, results, strict=True):
            np.testing.assert_array_equal(result, values[name])


def test_groups_and_samples_survive_json():
    for seed in range(60):
        group = random_group(seed, dynamic=seed % 2)
        again = Group.from_json(json.loads(json.dumps(group.to_json())))
        assert (again.key, again.nodes, again.types) == (group.key, group.nodes, group.types)
        sample = op_by_op(group)
        assert Sample.from_json(json.loads(json.dumps(sample.to_json()))).key == sample.key


@pytest.mark.parametrize(
    "damage",
    [{"inputs": [["f32", ["n0; evil"]]]}, {"outputs": ["v9"]}, {"nodes": [["Mystery", ["x0"], ["v0"], {}]]}],
)
def test_damaged_json_is_refused(damage):
    b = Builder()
    b.op("Relu", b.input(4))
    with pytest.raises((ValueError, LookupError, TypeError)):
        Group.from_json(b.group().to_json() | damage)
