"""Which models are variants of one another, so that a split never puts them on both of its sides."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from opgraph.graph import Graph

METADATA_KEY = "fusemine.architecture"
ALIKE = 0.6
"""Two graphs that share this much of their wiring are taken for one architecture."""

_GENERIC_WORDS = frozenset(
    {"model", "models", "onnx", "light", "net", "export", "tiny", "small", "base", "large"}
)


@dataclass(frozen=True)
class Traits:
    declared: str
    """The architecture that the model's metadata gives, or ""."""
    word: str
    wiring: frozenset[tuple[str, str]]


def traits_of(path: Path, graph: Graph, declared: str) -> Traits:
    wiring = {
        (graph.nodes[graph.producer[value]].op, graph.nodes[reader].op)
        for value, readers in graph.readers.items()
        if value in graph.producer
        for reader in readers
    }
    return Traits(declared, _leading_word(path), frozenset(wiring))


def architectures_of(models: Sequence[Traits]) -> list[str]:
    """A declared architecture stands. Other models join those with the same leading word or like wiring.

    Joining too much only makes a split coarser, while joining too little would flatter its figures.
    """
    names = [model.declared or model.word for model in models]
    declared = {model.declared for model in models}
    for at, model in enumerate(models):
        for other_at, other in enumerate(models[:at]):
            if names[at] != names[other_at] and _alike(model.wiring, other.wiring):
                kept, dropped = sorted((names[at], names[other_at]), key=lambda n: (n not in declared, n))
                if dropped not in declared:
                    names = [kept if name == dropped else name for name in names]
    return names


def _leading_word(path: Path) -> str:
    """`bert-base-fp16.onnx` and `bert/onnx/model.onnx` both give `bert`."""
    places = (path.stem, *(folder.name for folder in path.absolute().parents))
    words = (word for place in places for word in re.findall(r"[^\W\d_]+", place.lower()))
    return next((word for word in words if word not in _GENERIC_WORDS), "model")


def _alike(a: frozenset[tuple[str, str]], b: frozenset[tuple[str, str]]) -> bool:
    return len(a & b) >= ALIKE * len(a | b)
