"""The stage of `apply` that times its result: groups that lose go, and the whole model confirms the rest."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import onnx

from gpu_profiler.labels.label import TIE_MARGIN
from gpu_profiler.measure.timer_lock import HOST, timer_lock
from hostutil.cores import usable_cores
from hostutil.garbage_collection import release_memory
from hostutil.scratch import scratch_folder
from opgraph.fusion.group import Group
from ort_backend.bench.bench import Side
from ort_backend.check.kv_cache import decoder_of
from ort_backend.check.reference_runs import Original
from ort_backend.check.seeded_ops import seeded
from ort_backend.emit.emit_model import Emitted, Nodes, with_only
from ort_backend.emit.replace_groups import Fusion, without_fallbacks
from ort_backend.load.optimize_model import Optimised
from ort_backend.load.sample_inputs import Sizes
from ort_backend.measure.group_times import Profile, numbered, profile_pairs
from ort_backend.measure.model_times import SizeTiming, time_models
from ort_backend.measure.select_groups import losers, making_up, sure_saving_us
from ort_backend.measure.workloads import LONG_RUN_S, Workload, sizes_to_time
from ort_backend.sessions import Level, RuntimeRefusal, run

_GROUPS_S, _ONE_THREAD_S, _THREADS_S = 5.0, 7.0, 4.0
"""For the rounds of each pass. A slow model takes longer, since it gets three rounds whatever they cost."""
_PROBE_LIMIT_S = 50 * LONG_RUN_S
_MOST_THREADS = 4
_CLEAR_GAIN = 1.15

_Alike = tuple[Nodes, ...]
"""Groups with the same ops and shapes, as in a model's layers. They are judged together."""


@dataclass(frozen=True)
class GroupTiming:
    """Of some equal groups together, on one workload."""

    sizes: Sizes
    stock_us: float
    fused_us: float
    share: float
    """Of the whole model's time, what they surely save. A loss is negative."""
    symbols: Sizes
    """The group's own run-time sizes, as far as they were seen."""

    @property
    def speedup(self) -> float:
        return max(self.stock_us, 1) / max(self.fused_us, 1)


@dataclass(frozen=True)
class Drop:
    reason: str
    speedup: float | None = None
    """The one that decided: the group's own, or the model's."""
    sizes: Sizes | None = None
    threads: int = 1
    """Where that was timed."""


@dataclass(frozen=True)
class Measured:
    timings: Sequence[SizeTiming] = ()
    """Of the model without the `dropped` groups. Empty if no group is left."""
    dropped: Mapping[Nodes, Drop] = field(default_factory=dict)
    groups: Mapping[_Alike, Sequence[GroupTiming | None]] = field(default_factory=dict)
    """On one thread, for each workload that runs them."""
    notes: Sequence[str] = ()

    @property
    def speedup(self) -> float | None:
        """The geometric mean of the sizes, on one thread."""
        own = [timing.speedup for timing in self.timings if timing.threads == 1]
        return statistics.geometric_mean(own) if own else None


def measure_result(
    original: Original,
    optimised: Optimised,
    emitted: Emitted,
    is_hinted: bool,
    may_drop: bool,
    is_chosen: bool = False,
) -> Measured:
    """For the child that verified `emitted`. Once its groups are chosen, they stay or go together."""
    with timer_lock(HOST), scratch_folder(optimised.data.parent) as folder:
        timer = _Timer(original, optimised, emitted, is_hinted, folder)
        try:
            if may_drop and not is_chosen:
                return _selected(timer)
            timings = [each for threads in timer.thread_counts for each in timer.whole(None, threads) if each]
            lost = next((timing for timing in timings if timing.is_loss), None)
            if not (may_drop and lost):
                return Measured(timings, {}, {} if is_chosen else timer.groups(1), timer.notes)
            fault = _slower(lost)
        except RuntimeRefusal as error:
            fault = Drop(f"the result could not be timed: {error}")
    if may_drop:
        return Measured(dropped=dict.fromkeys(emitted.rewrites.groups, fault))
    return Measured(notes=[f"There is no speedup, because {fault.reason}"])


def _slower(timing: SizeTiming) -> Drop:
    return Drop("the model was slower with it", timing.speedup, timing.sizes, timing.threads)


def _selected(timer: _Timer) -> Measured:
    groups, dropped = timer.groups(1), dict[_Alike, Drop]()
    for alike, at in losers(_shares(groups, timer.alike)).items():
        own = groups[alike][at]
        assert own
        dropped[alike] = Drop("it is slower than the ops that it replaces", own.speedup, own.sizes)
    timings: list[SizeTiming] = []
    repairs = 0
    while kept := [alike for alike in timer.alike if alike not in dropped]:
        timings, lost = _confirmed(timer, kept)
        if not lost and (speedup := Measured(timings).speedup or 1) <= 1:
            dropped |= dict.fromkeys(kept, Drop("the model gained nothing with it", speedup))
        elif not lost:
            break
        for at, timing in lost.items():
            dropped = dict.fromkeys(_suspects(timer, kept, at, timing, repairs), _slower(timing)) | dropped
        repairs += 1
    each_dropped = {nodes: drop for alike, drop in dropped.items() for nodes in alike}
    return Measured(timings if kept else (), each_dropped, groups, timer.notes if kept else ())


def _suspects(timer: _Timer, kept: list[_Alike], at: int, lost: SizeTiming, repairs: int) -> list[_Alike]:
    """Where the whole model loses: the groups that lose there, then those that gain little, and then all."""
    found = timer.groups(lost.threads)
    ran = {alike: own for alike in kept if (own := found[alike][at])}
    choices = [
        making_up(_shares(found, kept), at, 2 * (1 / lost.speedup - 1)),
        [alike for alike, own in ran.items() if own.share <= 0 or own.speedup < _CLEAR_GAIN],
    ]
    return next(filter(None, choices[repairs:]), kept)


def _confirmed(timer: _Timer, kept: Sequence[_Alike]) -> tuple[list[SizeTiming], dict[int, SizeTiming]]:
    """The whole model's timings, and those that are losses by workload. A loss ends the timing."""
    timings: list[SizeTiming] = []
    for threads in timer.thread_counts:
        found = timer.whole(kept, threads)
        timings += filter(None, found)
        if lost := {at: timing for at, timing in enumerate(found) if timing and timing.is_loss}:
            return timings, lost
    return timings, {}


def _shares(
    groups: Mapping[_Alike, Sequence[GroupTiming | None]], chosen: Sequence[_Alike]
) -> dict[_Alike, list[float]]:
    return {alike: [timing.share if timing else 0 for timing in groups[alike]] for alike in chosen}


class _Timer:
    def __init__(
        self, original: Original, optimised: Optimised, emitted: Emitted, is_hinted: bool, folder: Path
    ) -> None:
        self._original, self._optimised, self._emitted = original, optimised, emitted
        self._is_hinted, self._folder = is_hinted, folder
        self._fusions = {fusion.nodes: fusion for fusion in emitted.fusions}
        self._groups: dict[int, dict[_Alike, list[GroupTiming | None]]] = {}
        self._was_busy = False
        alike: defaultdict[Group, list[Nodes]] = defaultdict(list)
        for fusion in emitted.fusions:
            alike[fusion.cut.group.sized()].append(fusion.nodes)
        self.alike = list(map(tuple, alike.values()))
        self.thread_counts = sorted({1, min(usable_cores(), _MOST_THREADS)})

    @property
    def notes(self) -> list[str]:
        unseen = sum(len(alike) for alike, own in self._groups.get(1, {}).items() if not any(own))
        notes = {
            "Timings on several threads were left out, since other work took the cores.": self._was_busy,
            f"No timed run reached {unseen:,} of the groups, so the rules alone decided on those.": unseen,
        }
        return [note for note, applies in notes.items() if applies]

    def whole(self, kept: Sequence[_Alike] | None, threads: int) -> list[SizeTiming | None]:
        """The model with those groups, or as it is, against the user's own. Both load as a user's would."""
        chosen = self._emitted
        if kept is not None:
            chosen = with_only({nodes for alike in kept for nodes in alike}, self._optimised, chosen)
        stock = Side(self._original.file, None, {}, threads)
        applied = self._side(chosen.with_twin or chosen.model, "applied", chosen, threads, "all")
        workloads = self._workloads
        with self._original.attempts.at(f"timing {kept} with {applied.library} on {threads}"):
            timings = time_models(stock, applied, workloads, _ONE_THREAD_S if threads == 1 else _THREADS_S)
        self._was_busy = None in timings
        return timings

    def groups(self, threads: int) -> dict[_Alike, list[GroupTiming | None]]:
        """None stands for a workload that does not run them."""
        if threads not in self._groups:
            # Optimising again would rename nodes.
            sides, workloads = [], self._workloads
            for name, model in {"unfused": self._optimised.model, "fused": self._emitted.model}.items():
                copy, results = numbered(without_fallbacks(model))
                sides.append((self._side(copy, name, self._emitted, threads, "none"), results))
            with self._original.attempts.at(f"profiling on {threads}"):
                (stock, fused), disturbance = profile_pairs(sides, workloads, _GROUPS_S, self._folder)
            release_memory()
            margin = TIE_MARGIN + min(disturbance, 1) / 4
            runs = list(zip(workloads, stock, fused, strict=True))
            self._groups[threads] = {
                alike: [self._timing(alike, margin, *each) for each in runs] for alike in self.alike
            }
        return self._groups[threads]

    def _timing(
        self,
        alike: _Alike,
        margin: float,
        workload: Workload,
        stock: Profile | None,
        fused: Profile | None,
    ) -> GroupTiming | None:
        if not (stock and fused):
            return None
        ran, nodes = fused.rounds_us[0], self._optimised.graph.nodes
        fusions = [own for own in map(self._fusions.__getitem__, alike) if own.cut.outputs[0] in ran]
        ours = {fusion.cut.outputs[0] for fusion in fusions}
        theirs = {nodes[at].outputs[0] for fusion in fusions for at in fusion.cut.nodes}
        if not fusions:
            return None
        stock_us, fused_us = stock.times_us(theirs - (ran.keys() - ours)), fused.times_us(ours)
        share = sure_saving_us(stock_us, fused_us, margin) / stock.total_us
        return GroupTiming(workload.sizes, min(stock_us), min(fused_us), share, _symbols(fusions[0], fused))

    def _side(self, model: onnx.ModelProto, name: str, emitted: Emitted, threads: int, level: Level) -> Side:
        """Random ops are seeded on both sides, since what they draw may decide how long a speech is."""
        data = self._optimised.data
        path = data.with_name(f"{data.name}.{name}")
        onnx.save(seeded(model), path, format="protobuf")
        return Side(path, emitted.library.path if emitted.library else None, {}, threads, level)

    @cached_property
    def _workloads(self) -> list[Workload]:
        original, optimised = self._original, self._optimised
        inputs = original.inputs
        session = Side(original.file, None, {}).session() if original.sizes else None

        def probe(sizes: Sizes) -> float | None:
            feeds = inputs.feeds(sizes)
            try:
                with original.attempts.at(f"probe at {sorted(sizes.items())}"):
                    started_s = time.process_time()
                    run(session, feeds, _PROBE_LIMIT_S)
            except RuntimeRefusal:
                return None
            return max(time.process_time() - started_s, 1e-5)

        decoder = decoder_of(optimised.model.graph, inputs)
        chosen = sizes_to_time(inputs, original.sizes, decoder, self._is_hinted, probe)
        session = None
        release_memory()
        return [*(Workload(sizes, inputs.feeds(sizes)) for sizes in chosen), *_other_branches(original)]


def _other_branches(original: Original) -> Iterator[Workload]:
    """The verified runs in which a switch among the inputs, such as a sample rate, has another value."""
    switches = [each.name for each in original.inputs.inputs if each.settings]
    usual = original.trials[0].feeds
    for trial in original.trials:
        if changed := {
            name: int(n) for name in switches if (n := trial.feeds[name].item()) != usual[name].item()
        }:
            yield Workload({**trial.sizes, **changed}, trial.feeds)


def _symbols(fusion: Fusion, profile: Profile) -> Sizes:
    group = fusion.cut.group
    shapes = dict(zip(fusion.inputs, profile.input_shapes.get(fusion.cut.outputs[0], ()), strict=False))
    return {
        str(dim): extent
        for own in group.inputs
        for dim, extent in zip(group.types[own].shape, shapes.get(fusion.cut.values[own], ()), strict=False)
        if not isinstance(dim, int)
    }
