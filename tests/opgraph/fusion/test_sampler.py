import pytest

from discovery.mining.enumerate_merges import walk
from opgraph.fusion.group import Group, cut
from opgraph.fusion.legality import _buffers
from opgraph.fusion.sample import sample_of
from opgraph.fusion.sampler import Sampler
from opgraph.targets import TARGETS
from rule_export.planner.enumerate_decisions import decisions_in
from tests.graphs import Builder
from tests.random_graphs import random_graph


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_short_cuts_agree_with_cutting_and_inferring(dynamic):
    for graph in (random_graph(seed, dynamic) for seed in range(12)):
        sampler = Sampler(graph)
        for place in (*walk(graph, TARGETS["cpu"].limits)[0], *decisions_in(graph, TARGETS["cpu"].limits)):
            sample = sampler.sample(place)
            assert sample == sample_of(graph, place)
            assert Group.from_json(sample.group.to_json()).types == sample.group.types
            whole = cut(graph, nodes := tuple(at for part in place for at in part))
            assert _buffers(graph, nodes) == (set(whole.inputs), set(whole.outputs))


def test_only_places_that_are_alike_in_every_way_share_a_sample():
    b = Builder()
    outputs = []

    def layer(size=8, scale=2.0, alpha=0.0, twice=False, escapes=False, given=False, weight=b.weight):
        x = b.input(size, size)
        product = b.op("MatMul", x, x if twice else weight(size, size))
        outputs.append(b.op("LeakyRelu", b.op("Mul", product, scale), alpha=alpha))
        outputs.extend([product] * given)
        first = len(b.nodes) - 3
        if escapes:
            outputs.append(b.op("Neg", product))
        return (first,), (first + 1, first + 2)

    same = [layer(), layer()]
    others = [layer(size=4), layer(scale=3.0), layer(alpha=-0.0), layer(weight=b.input)]
    others += [layer(twice=True, weight=b.input), layer(escapes=True), layer(given=True)]
    graph = b.graph(*outputs)
    sampler = Sampler(graph)
    first = sampler.sample(same[0])
    assert sampler.sample(same[1]) is first
    for place in others:
        assert sampler.sample(place).key == sample_of(graph, place).key != first.key
