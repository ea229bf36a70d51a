"""`bench` and `evaluate` for Inductor: whole programs under `torch.compile`, with and without the rules."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fusemine.api.budget import checked_budget_s
from fusemine.approval.rules_in_use import RulesInUse
from fusemine.workspace import shipped
from fusemine.workspace.workspace import Workspace
from gpu_profiler.backends.registry import open_device
from gpu_profiler.labels.parquet import read_labels
from gpu_profiler.labels.store import LabelStore
from hostutil.errors import FusemineError
from hostutil.progress import Progress
from hostutil.scratch import scratch_folder
from inductor_backend.backend import require_program
from inductor_backend.compare import DEFAULT, Comparison, compare, hand_written, ruled
from inductor_backend.workload import Options, Workload
from opgraph.files.find_models import find_models
from ort_backend.bench.paired_timing import Estimate, Timing
from ort_backend.load.sample_inputs import read_arrays
from rule_export.exporters.registry import EXPORTERS

RULES, HAND_WRITTEN, CONTROL = "rules", "hand-written", "control"

_SECONDS_A_MODEL = 10
_RESAMPLES = 4000


@dataclass(frozen=True)
class Evaluated:
    device: str
    models: Mapping[str, Comparison]
    skipped: tuple[str, ...]
    seen: tuple[str, ...]
    """The models whose names some label at hand bears."""

    def mean(self, side: str, over: str = DEFAULT, in_kernels: bool = False) -> Estimate:
        return mean_speedup([each.timing(side, over, in_kernels) for each in self.models.values()])


def bench_in_inductor(
    workload: Workload, rules: RulesInUse, inputs: Path | None, seconds: float, warn: Callable[[str], None]
) -> tuple[str, Comparison]:
    """The device's name, and the timings. Each side is compiled and run in a process of its own."""
    require_program(workload.path)
    with scratch_folder() as folder:
        device = open_device("inductor_cpu", workload.threads, 0, folder).info
    workload = replace(workload, feeds=read_arrays(inputs)) if inputs else workload
    return device.name, compare(workload, {RULES: _options(rules, device.target, warn)}, seconds, apart=True)


def evaluate_in_inductor(
    workspace: Workspace,
    models: Sequence[Path] | None,
    dims: Mapping[str, int],
    rules: RulesInUse,
    *,
    target: str,
    budget_s: float | None,
    threads: int,
    gpu: int,
    seed: int,
    progress: Progress,
    warn: Callable[[str], None],
) -> Evaluated:
    """The control is the default once more, compiled through a module without rules."""
    if not (paths := find_models(models or [shipped.HELD_OUT_PROGRAMS])):
        raise FusemineError("no model was found; give .pt2 files, or folders that hold some")
    seconds = checked_budget_s(budget_s, _SECONDS_A_MODEL * len(paths)) / len(paths)
    with scratch_folder() as folder:
        device = open_device(target, threads, gpu, folder)
    sides = {CONTROL: ruled(()), HAND_WRITTEN: hand_written, RULES: _options(rules, target, warn)}
    where = "cpu" if target == "inductor_cpu" else f"cuda:{gpu}"
    compared, skipped = {}, []
    for done, path in enumerate(paths):
        progress("compiling and timing", done, len(paths), path.name)
        try:
            require_program(path)
            found = compare(Workload(path, dims, where, threads, seed), sides, seconds, lock=device.lock_name)
            compared[path.stem if sum(p.stem == path.stem for p in paths) == 1 else str(path)] = found
        except FusemineError as error:
            skipped.append(str(error))
    if not compared:
        raise FusemineError("\n  ".join(["no usable model", *skipped]))
    seen = _labelled_models(workspace, target)
    return Evaluated(
        str(device.info), compared, tuple(skipped), tuple(name for name in compared if name in seen)
    )


def mean_speedup(timings: Sequence[Timing]) -> Estimate:
    """The geometric mean. Its interval comes from drawing the models, and the noise of each, again."""
    value, low, high = np.log([[t.speedup.value, t.speedup.low, t.speedup.high] for t in timings]).T
    random = np.random.default_rng(0)
    drawn = random.integers(len(timings), size=(_RESAMPLES, len(timings)))
    means = random.normal(value[drawn], (high - low)[drawn] / (2 * 1.96)).mean(axis=1)
    return Estimate(*np.exp([value.mean(), *np.percentile(means, [2.5, 97.5])]).tolist())


def _options(rules: RulesInUse, target: str, warn: Callable[[str], None]) -> Options:
    layers = [[rule for rule in own if rule.target == target] for own in (rules.rules, rules.starter)]
    if not any(layers):
        warn(f"No rule in use is for {target}, so the rules' side is the default too.")
    for note in EXPORTERS["inductor"](*layers).notes:
        warn(note)
    return ruled(*layers)


def _labelled_models(workspace: Workspace, target: str) -> set[str]:
    sources = [read_labels(file) for file in shipped.label_files(target)]
    with LabelStore(workspace.labels if workspace.labels.exists() else None) as store:
        sources += [(store.labels(device), store.origins()) for device in store.devices(target)]
    found = (origins.get(label.sample.key, ()) for labels, origins in sources for label in labels)
    return {origin.model for each in found for origin in each}
