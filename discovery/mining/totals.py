"""Adds up the models' extracts as they go by."""

from __future__ import annotations

import os
import sys
from array import array
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from discovery.mining.architectures import Traits, architectures_of, traits_of
from discovery.mining.graph_samples import KINDS, Unpacker
from discovery.mining.mine_files import Extracted
from discovery.mining.mined_model import Model
from gpu_profiler.labels.label import Origin
from opgraph.fusion.sample import Sample
from opgraph.graph import Graph
from opgraph.onnx_io.importer import load


@dataclass(frozen=True)
class Mined:
    sample: Sample
    origins: tuple[Origin, ...]
    applied: bool = True
    """False if it is only in graphs as they are written, and not in those that `apply` would fuse."""

    @property
    def frequency(self) -> int:
        return sum(origin.count for origin in self.origins)


@dataclass(frozen=True)
class _Entry:
    path: Path
    traits: Traits
    defaulted: Mapping[str, int]
    problem: str


class Census:
    """It holds a key for each distinct group, and a name and some traits for each model."""

    def __init__(self) -> None:
        self.entries: list[_Entry] = []
        self.cached = 0
        self.dims: set[str] = set()
        self.families: dict[str, str] = {}
        self.unknown_ops: Counter[str] = Counter()
        self.unknown_shapes = 0

    def add(self, extracted: Extracted) -> None:
        path, written = extracted.path, extracted.written
        assert written
        traits = traits_of(path, map(sys.intern, written.wiring), written.architecture)
        self.entries.append(_Entry(path, traits, written.defaulted, extracted.problem))
        self.cached += extracted.is_cached
        self.dims.update(written.dims)
        self.unknown_ops.update(written.unknown_ops)
        self.unknown_shapes += written.unknown_shapes
        for extract in filter(None, (written, extracted.optimised)):
            self.families.update(
                zip(extract.families, map(sys.intern, extract.families.values()), strict=True)
            )

    def models(self, dims: Mapping[str, int], optimised_in: Path | None) -> tuple[Model, ...]:
        """Each is named by its file's stem, or by its path where stems repeat."""
        stems = Counter(entry.path.stem for entry in self.entries)
        architectures = architectures_of([entry.traits for entry in self.entries])
        return tuple(
            Model(
                storable(entry.path.stem if stems[entry.path.stem] == 1 else entry.path),
                entry.path,
                architecture,
                partial(_written, entry.path.absolute(), dims),
                partial(_optimised, entry.path.absolute(), dims, optimised_in)
                if optimised_in and not entry.problem
                else None,
                entry.defaulted,
            )
            for entry, architecture in zip(self.entries, architectures, strict=True)
        )


class Totals:
    """It holds each distinct sample once, and for each model two numbers for each of its samples."""

    def __init__(self) -> None:
        self._unpacker = Unpacker()
        self._numbers: dict[str, dict[str, int]] = {kind: {} for kind in KINDS}
        self._samples: dict[str, list[Sample]] = {kind: [] for kind in KINDS}
        self._applied: dict[str, set[int]] = {kind: set() for kind in KINDS}
        self._counts: dict[str, list[tuple[array[int], array[int]]]] = {kind: [] for kind in KINDS}

    def add(self, extracted: Extracted) -> None:
        """A place that optimising left alone is in both of a model's graphs, and counts once."""
        counts: dict[str, dict[int, int]] = {kind: {} for kind in KINDS}
        for extract in filter(None, (extracted.written, extracted.optimised)):
            for kind, sample, count in self._unpacker.samples(extract):
                number = self._numbers[kind].setdefault(sample.key, len(self._samples[kind]))
                if number == len(self._samples[kind]):
                    self._samples[kind].append(sample)
                counts[kind][number] = max(count, counts[kind].get(number, 0))
                if extract is (extracted.optimised or extracted.written):
                    self._applied[kind].add(number)
        for kind, own in counts.items():
            self._counts[kind].append((array("I", own), array("I", own.values())))

    def mined(self, kind: str, models: Sequence[Model]) -> tuple[Mined, ...]:
        origins: list[list[Origin]] = [[] for _ in self._samples[kind]]
        for model, (numbers, counts) in zip(models, self._counts[kind], strict=True):
            shared = {n: Origin(model.name, model.architecture, n, own_shapes=True) for n in set(counts)}
            for number, count in zip(numbers, counts, strict=True):
                origins[number].append(shared[count])
        return tuple(
            Mined(sample, tuple(origins[number]), number in self._applied[kind])
            for number, sample in enumerate(self._samples[kind])
        )


def storable(name: str | Path) -> str:
    """A file's name need not be text, and a model's name goes into SQLite and Parquet."""
    return os.fsencode(name).decode(errors="backslashreplace")


def _written(path: Path, dims: Mapping[str, int]) -> Graph:
    return load(path, dims).graph


def _optimised(path: Path, dims: Mapping[str, int], cache_dir: Path) -> Graph:
    from ort_backend.load.optimize_cache import optimised_graph

    return optimised_graph(path, dims, cache_dir)
