import random

import networkx as nx
import pytest

from opgraph.fusion import partition
from opgraph.fusion.legality import why_illegal
from opgraph.fusion.partition import Planner
from opgraph.targets import TARGETS, Limits
from tests.graphs import Builder


def random_dag(rng):
    b = Builder()
    values = [b.input(4)]
    for _ in range(rng.randint(4, 24)):
        op = rng.choice(("Add", "Relu", "Identity"))
        values.append(b.op(op, *rng.choices(values, k=2 if op == "Add" else 1)))
    return b.graph()


def edges_between(graph, groups):
    owner = {at: group for group in groups for at in group}
    made = ((graph.producer.get(graph.storage(x)), at) for at in owner for x in graph.nodes[at].inputs)
    return [(owner[a], owner[b]) for a, b in made if a is not None and owner[a] != owner[b]]


@pytest.mark.parametrize("long_search", [1, 2, 128])
def test_cycles_and_run_order_agree_with_brute_force(monkeypatch, long_search):
    """With short limits, small graphs take the paths that are meant for large ones."""
    monkeypatch.setattr(partition, "_LONG_SEARCH", long_search)
    monkeypatch.setattr(partition, "_SHORT_SEARCH", long_search - 1)
    rng, verdicts = random.Random(0), set()
    for _ in range(120):
        graph = random_dag(rng)
        planner = Planner(graph)
        for _ in range(len(graph.working_nodes)):
            chosen = rng.choices(graph.working_nodes, k=rng.randint(2, 3))
            merged = planner.nodes_with(chosen)
            groups = [merged, *(group for group in planner.groups() if group[0] not in merged)]
            cyclic = not nx.is_directed_acyclic_graph(nx.DiGraph(edges_between(graph, groups)))
            assert planner.would_cycle(chosen) == cyclic
            verdicts.add(cyclic)
            if not cyclic:
                planner.merge(chosen)
                if (at := rng.randrange(2 * len(merged))) in range(1, len(merged)):
                    planner.split([merged[:at], merged[at:]])
                    merged, groups = merged[:at], [merged[:at], merged[at:], *groups[1:]]
                order, edges = planner.groups(), edges_between(graph, groups)
                assert planner.producers(merged[0]) == sorted({a for a, b in edges if b == merged})
                assert all(order.index(a) < order.index(b) for a, b in edges)
                assert planner.consumers(merged[0]) == sorted({b for a, b in edges if a == merged})
    assert verdicts == {True, False}


def test_an_opaque_op_joins_no_group_and_may_not_lie_inside_one():
    b = Builder()
    first = b.op("Relu", b.input(4))
    b.op("Add", first, b.opaque("CumSum", first, like=first))
    planner = Planner(b.graph())
    assert "opaque" in why_illegal(planner, [0, 1], TARGETS["cpu"].limits)
    assert "cycle" in why_illegal(planner, [0, 2], TARGETS["cpu"].limits)


def test_reductions_share_a_kernel_only_over_the_same_rows():
    b = Builder()
    x = b.op("Neg", b.input(4, 4))
    for op, axis in (("ReduceSum", 1), ("Softmax", 1), ("ReduceMax", 0)):
        b.op(op, x, axes=(axis,))
    planner = Planner(b.graph())
    assert why_illegal(planner, [0, 1, 2], TARGETS["cpu"].limits) == ""
    assert "different rows" in why_illegal(planner, [0, 1, 3], TARGETS["cpu"].limits)
    assert why_illegal(planner, [1, 3], TARGETS["cpu"].limits) == "", (
        "parts with no edge have rows of their own"
    )


def test_a_very_wide_op_is_refused_unless_its_tensors_are_inner():
    b = Builder()
    pieces = b.op("Split", b.input(200, 4), axis=0, sizes=(1,) * 200)
    b.op("Neg", b.op("Concat", *reversed(pieces), axis=0))
    planner = Planner(b.graph())
    assert "its Concat has 201 tensors" in why_illegal(planner, [1, 2], TARGETS["cpu"].limits)
    assert why_illegal(planner, [0, 1, 2], TARGETS["cpu"].limits) == ""


def test_limits_hold():
    b = Builder()
    b.op("Relu", b.op("Add", b.input(4), b.input(4)))
    planner = Planner(b.graph())
    assert why_illegal(planner, [0, 1], Limits(max_ops=2, max_buffers=3)) == ""
    assert "2 ops" in why_illegal(planner, [0, 1], Limits(max_ops=1, max_buffers=3))
    assert "3 tensors" in why_illegal(planner, [0, 1], Limits(max_ops=2, max_buffers=2))
