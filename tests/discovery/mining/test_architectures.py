import random
from itertools import combinations

import networkx as nx

from discovery.mining.architectures import ALIKE, Traits, architectures_of


def test_it_joins_what_comparing_every_pair_would():
    draw = random.Random(0)
    for _ in range(100):
        wirings = [set(draw.sample("abcdefghijkl", draw.randint(0, 8))) for _ in range(20)]
        alike = nx.Graph(
            (a, b)
            for a, b in combinations(range(20), 2)
            if len(wirings[a] & wirings[b]) >= ALIKE * len(wirings[a] | wirings[b])
        )
        alike.add_nodes_from(range(20))
        names = architectures_of([Traits("", f"m{at:02}", tuple(sorted(w))) for at, w in enumerate(wirings)])
        assert names == [f"m{min(nx.node_connected_component(alike, at)):02}" for at in range(20)]


def test_declared_architectures_stay_apart_and_take_in_their_like():
    wiring = ("Add Mul", "Mul Exp")
    models = [Traits("", "alpha", wiring), Traits("vit", "b", wiring), Traits("bert", "c", wiring)]
    assert architectures_of(models) == ["vit", "vit", "bert"]
