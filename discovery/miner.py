"""Models become samples: each distinct decision once, with where and how often it occurs."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from discovery.architectures import METADATA_KEY, architectures_of, traits_of
from discovery.merges import Place, fusable_nodes, walk
from discovery.progress import Progress, silent
from gpu_profiler.labels import Origin
from opgraph.errors import FusemineError
from opgraph.graph import Graph, Node
from opgraph.group import Group, digest
from opgraph.legality import LIMITS, why_illegal
from opgraph.model_files import find_models
from opgraph.onnx_in import Imported, load
from opgraph.plan import Planner
from opgraph.sample import Sample, sample_of
from rule_export.decisions import decisions_in


@dataclass(frozen=True)
class Skipped:
    path: Path
    reason: str
    """Names the file and the cause."""


@dataclass(frozen=True)
class Model:
    name: str
    path: Path
    architecture: str
    graph: Graph
    optimised: Graph | None
    """As ONNX Runtime leaves it, if that was asked for and worked."""
    defaulted: Mapping[str, int]
    """The size that each symbolic dimension without a `--dim` was given."""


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
class Mining:
    models: tuple[Model, ...]
    skipped: tuple[Skipped, ...]
    notes: tuple[str, ...]
    """A sentence for each unused `--dim`, and for each model that ONNX Runtime could not optimise."""
    target: str
    dims: Mapping[str, int]
    cache_dir: Path | None
    merges: tuple[Mined, ...]
    patterns: tuple[Mined, ...]
    """The largest legal groups of plain ops, against one kernel for each op."""
    takeovers: tuple[Mined, ...]
    """The single ops that ONNX Runtime leaves."""

    @cached_property
    def families(self) -> dict[str, int]:
        """How many distinct groups of two ops or more each family has."""
        return dict(Counter(g.family for g in {mined.sample.group for mined in self.merges}).most_common())

    @property
    def groups(self) -> int:
        return sum(self.families.values())

    @property
    def unknown_ops(self) -> dict[str, int]:
        """How many nodes there are of each op that the op table lacks."""
        return dict(Counter(node.op for node in self._opaque_nodes("unknown op")).most_common())

    @property
    def unknown_shapes(self) -> int:
        """How many nodes would be fusable if their shapes could be resolved."""
        return len(self._opaque_nodes("unknown shape"))

    @property
    def defaulted(self) -> dict[str, int]:
        return {name: size for model in self.models for name, size in model.defaulted.items()}

    def _opaque_nodes(self, reason: str) -> list[Node]:
        return [node for model in self.models for node in model.graph.nodes if node.opaque.startswith(reason)]


def mine(
    paths: Sequence[Path],
    dims: Mapping[str, int] | None = None,
    *,
    target: str = "cpu",
    cache_dir: Path | None = None,
    progress: Progress = silent,
) -> Mining:
    """Mines files and folders. Given a `cache_dir`, the CPU's graphs as ONNX Runtime optimises them too."""
    dims = dict(dims or {})
    imported, skipped = _import_all(paths, dims, progress)
    traits = [traits_of(path, i.graph, i.metadata.get(METADATA_KEY, "")) for path, i in imported.items()]
    models: list[Model] = []
    used = {name for each in imported.values() for name in each.dims}
    notes = [
        f"No model has the dimension {name!r}, so its --dim did nothing." for name in dims if name not in used
    ]
    tallies = _Tally(), _Tally(), _Tally()
    for path, name, architecture in zip(
        imported, _names(list(imported)), architectures_of(traits), strict=True
    ):
        progress("mining", len(models), len(imported), name)
        optimised = None
        if cache_dir and target == "cpu":
            try:
                optimised = _optimised(path, dims, cache_dir)
            except FusemineError as error:
                notes.append(f"{name} was mined only as written: {error}")
        models.append(
            Model(name, path, architecture, imported[path].graph, optimised, imported[path].defaulted)
        )
        _mine_model(models[-1], target, *tallies)
    progress("mining", len(models), len(models), "")
    return Mining(
        tuple(models),
        tuple(skipped),
        tuple(notes),
        target,
        dims,
        cache_dir,
        *(tally.mined() for tally in tallies),
    )


def structure_of(group: Group) -> str:
    """What a group shares with all its sweeps: the ops and their wiring."""
    return digest([[(node.op, node.inputs) for node in group.nodes], group.outputs])


class _Tally:
    def __init__(self) -> None:
        self._samples: dict[str, Sample] = {}
        self._origins: defaultdict[str, list[Origin]] = defaultdict(list)
        self._applied: set[str] = set()

    def add(self, model: Model, places_by_graph: Iterable[tuple[Graph, Iterable[Place]]]) -> None:
        """A place that optimising left alone is in both of a model's graphs, and counts once."""
        counts: Counter[str] = Counter()
        for graph, places in places_by_graph:
            samples = [sample_of(graph, place) for place in places]
            for sample in samples:
                self._samples.setdefault(sample.key, sample)
            counts |= Counter(sample.key for sample in samples)
            if graph is (model.optimised or model.graph):
                self._applied.update(sample.key for sample in samples)
        for key, count in counts.items():
            self._origins[key].append(Origin(model.name, model.architecture, count, own_shapes=True))

    def mined(self) -> tuple[Mined, ...]:
        return tuple(
            Mined(self._samples[key], tuple(origins), key in self._applied)
            for key, origins in self._origins.items()
        )


def _mine_model(model: Model, target: str, merges: _Tally, patterns: _Tally, takeovers: _Tally) -> None:
    limits = LIMITS[target]
    walks = {graph: walk(graph, limits) for graph in (model.graph, model.optimised) if graph}
    merges.add(
        model, ((graph, [*places, *decisions_in(graph, target)]) for graph, (places, _) in walks.items())
    )
    patterns.add(
        model, ((graph, [tuple((at,) for at in g) for g in groups]) for graph, (_, groups) in walks.items())
    )
    if model.optimised:
        planner = Planner(model.optimised)
        alone = [((at,),) for at in fusable_nodes(model.optimised) if not why_illegal(planner, (at,), limits)]
        takeovers.add(model, [(model.optimised, alone)])


def _import_all(
    paths: Sequence[Path], dims: Mapping[str, int], progress: Progress
) -> tuple[dict[Path, Imported], list[Skipped]]:
    files = find_models(paths)
    imported, skipped = {}, []
    for at, path in enumerate(files):
        progress("reading", at, len(files), path.name)
        try:
            imported[path] = load(path, dims)
        except FusemineError as error:
            skipped.append(Skipped(path, str(error)))
    if not imported:
        causes = [bad.reason for bad in skipped] or [f"{path}: holds no model" for path in paths]
        raise FusemineError("\n  ".join(["no usable model; give .onnx or .onnxtxt files", *causes]))
    progress("reading", len(files), len(files), "")
    return imported, skipped


def _names(paths: Sequence[Path]) -> list[str]:
    """Each file's stem, or its path where stems repeat."""
    stems = Counter(path.stem for path in paths)
    return [path.stem if stems[path.stem] == 1 else str(path) for path in paths]


def _optimised(path: Path, dims: Mapping[str, int], cache_dir: Path) -> Graph:
    from ort_backend.optimised import optimised_graph  # Loads ONNX Runtime.

    return optimised_graph(path, dims, cache_dir)
