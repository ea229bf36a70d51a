"""Which models are variants of one another, so that a split never puts them on both of its sides."""

from __future__ import annotations

import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from opgraph.graph import Graph

METADATA_KEY = "fusemine.architecture"
ALIKE = 0.6
"""Two graphs that share this much of their wiring are taken for one architecture."""
_MOST_COMPARED = 32
"""Of the different wirings that hold one pair of ops, the latest. So time follows the number of models."""

_GENERIC_WORDS = frozenset(
    {"model", "models", "onnx", "light", "net", "export", "tiny", "small", "base", "large"}
)


@dataclass(frozen=True)
class Traits:
    declared: str
    """The architecture that the model's metadata gives, or ""."""
    word: str
    wiring: tuple[str, ...]


def wiring_of(graph: Graph) -> list[str]:
    """Each pair of ops that occurs as producer and consumer."""
    nodes = graph.nodes
    pairs = {(nodes[a].op, nodes[b].op) for b in graph.working_nodes for a in graph.predecessors[b]}
    return sorted(f"{producer} {consumer}" for producer, consumer in pairs)


def traits_of(path: Path, wiring: Iterable[str], declared: str) -> Traits:
    return Traits(declared, _leading_word(path), tuple(wiring))


def architectures_of(models: Sequence[Traits]) -> list[str]:
    """A declared architecture stands. Other models join those with the same leading word or like wiring.

    Joining too much only makes a split coarser, while joining too little would flatter its figures.
    """
    names = [model.declared or model.word for model in models]
    declared = {model.declared for model in models}
    joined: dict[str, str] = {}

    def current(name: str) -> str:
        passed = []
        while name in joined:
            passed.append(name)
            name = joined[name]
        joined.update(dict.fromkeys(passed, name))
        return name

    for pair in _alike_pairs([model.wiring for model in models]):
        kept, dropped = sorted((current(names[at]) for at in pair), key=lambda n: (n not in declared, n))
        if kept != dropped and dropped not in declared:
            joined[dropped] = kept
    return list(map(current, names))


def _alike_pairs(wirings: Sequence[tuple[str, ...]]) -> Iterator[tuple[int, int]]:
    """Each model with earlier ones that are wired like it.

    Two that are alike share one of the rarest pairs of each, so only the holders of those are compared.
    """
    first = {wiring: at for at, wiring in reversed(list(enumerate(wirings)))}
    frequency = Counter(pair for wiring in first for pair in wiring)
    holders: defaultdict[str, deque[int]] = defaultdict(lambda: deque(maxlen=_MOST_COMPARED))
    for at, wiring in enumerate(wirings):
        by_rarity = sorted(wiring, key=lambda pair: (frequency[pair], pair))
        rarest = by_rarity[: len(wiring) - int(ALIKE * len(wiring)) + 1]
        own = set(wiring)
        for other in sorted({first[wiring], *(other for pair in rarest for other in holders[pair])} - {at}):
            shared = len(own.intersection(wirings[other]))
            if shared >= ALIKE * (len(wiring) + len(wirings[other]) - shared):
                yield at, other
        for pair in rarest if first[wiring] == at else ():
            holders[pair].append(at)


def _leading_word(path: Path) -> str:
    """`bert-base-fp16.onnx` and `bert/onnx/model.onnx` both give `bert`."""
    places = (path.stem, *(folder.name for folder in path.absolute().parents))
    words = (word for place in places for word in re.findall(r"[^\W\d_]+", place.lower()))
    return next((word for word in words if word not in _GENERIC_WORDS), "model")
