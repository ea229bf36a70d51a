"""Verifies and times changes on this device."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from discovery.evaluation.timing_store import PlanStore, Timed
from discovery.gates.plan_diff import Change, Model, Side
from discovery.gates.timer import Effect
from gpu_profiler.backends.registry import compiler_backend
from gpu_profiler.labels.label import TIE_MARGIN, Timing
from gpu_profiler.measure.batches import LABELLING, BatchRunner, Budget, Caps
from gpu_profiler.measure.device import Device, KernelFault
from gpu_profiler.measure.measure import Measurement, Outcome, Refusal
from gpu_profiler.measure.staleness import generator_hash, versions_of
from gpu_profiler.measure.timer_lock import timer_lock
from gpu_profiler.measure.trial import Trial
from hostutil.errors import FusemineError
from hostutil.progress import Progress, silent
from opgraph.fusion.group import digest

ATTEMPTS = 3
"""Each is in a process of its own, since a repeat moves a time by more than one timing's rounds show."""

_CAPS = Caps(LABELLING.host_bytes, 4 * LABELLING.work)
_WRONG = ("mismatch", "crash", "hang")
"""After any other fault `apply` leaves the group unfused."""


class DeviceTimer:
    """`store` keeps the timings that were no loss, for as long as the kernels and the tools stay the same."""

    def __init__(
        self, device: Device[Any], store: PlanStore, cache_dir: Path, progress: Progress = silent
    ) -> None:
        self._device, self._store, self._cache_dir, self._progress = device, store, cache_dir, progress
        self._tools = digest(dict(versions_of(device))), generator_hash()
        self._attempts: dict[Change, list[Timing | KernelFault | Refusal]] = {}
        self._model_us: dict[Model, float] = {}

    @property
    def method(self) -> str:
        return f"verified and timed on {self._device.info}"

    def effects(self, changes: Collection[Change], confirmed: bool = False) -> Mapping[Change, Effect]:
        for change in changes:
            if change not in self._attempts:
                self._attempts[change] = list(self._stored(change))
        for attempt in range(ATTEMPTS):
            due = (c for c in dict.fromkeys(changes) if len(self._attempts[c]) == attempt)
            self._measure([c for c in due if not attempt or self._is_in_doubt(c, confirmed)], attempt)
        return {change: self._effect(change) for change in changes}

    def model_us(self, model: Model) -> float:
        if model not in self._model_us:
            try:
                self._model_us[model] = self._timed_us(model)
            except FusemineError:
                self._model_us[model] = 0
        return self._model_us[model]

    def _timed_us(self, model: Model) -> float:
        from ort_backend.bench.bench import node_times_us  # Loads ONNX Runtime.

        info = self._device.info
        with timer_lock(self._device.lock_name):
            if compiler := compiler_backend(info.target):
                return compiler.model_us(model.path, model.dims, info.threads)
            return sum(node_times_us(model.path, model.dims, self._cache_dir, info.threads).values())

    def _is_in_doubt(self, change: Change, confirmed: bool) -> bool:
        *earlier, last = self._attempts[change]
        if isinstance(last, KernelFault):
            # A busy machine can cause these.
            return last.kind in ("crash", "hang", "out_of_memory") and not earlier
        return confirmed and isinstance(last, Timing) and last.verdict != "win"

    def _effect(self, change: Change) -> Effect:
        attempts = self._attempts[change]
        faults = [each for each in attempts if isinstance(each, KernelFault)]
        timings = [each for each in attempts if isinstance(each, Timing)]
        others = "the fused side" if _is_reversed(change) else "the unfused side"
        for fault in faults:
            is_sure = fault.kind == "mismatch" or not timings
            if fault.kind in _WRONG and is_sure and not fault.message.startswith(others):
                return Effect(wrong=str(fault).partition("\n")[0])
        if not timings:
            last = attempts[-1]
            return Effect(
                unchecked=(last.reason if isinstance(last, Refusal) else str(last)).partition("\n")[0]
            )
        return effect_of(timings)

    def _measure(self, changes: Sequence[Change], attempt: int) -> None:
        left = set(changes)
        matches = f"{len(changes):,} match{'es' * (len(changes) != 1)}"
        stage = f"gates, timing {matches} again" if attempt else f"gates, verifying and timing {matches}"

        def keep(change: Change, outcome: Outcome) -> None:
            left.remove(change)
            self._progress(stage, len(changes) - len(left), len(changes), "")
            if not isinstance(outcome, Measurement):
                self._attempts[change].append(outcome)
                return
            timing = outcome.timing.swapped() if _is_reversed(change) else outcome.timing
            self._attempts[change].append(timing)
            if not _is_slower(timing):
                self._store.add(self._device.info, _key(change), Timed((), 0, timing, "", *self._tools))

        if changes:
            self._progress(stage, 0, len(changes), "")
            runner = BatchRunner(self._device, Budget(float("inf")), keep, _CAPS)
            runner.run((change, _trial(change)) for change in changes)

    def _stored(self, change: Change) -> Iterable[Timing]:
        found = self._store.timings(self._device.info, _key(change))
        return (timed.timing for timed in found if (timed.versions, timed.generator) == self._tools)


def effect_of(timings: Sequence[Timing]) -> Effect:
    """The best timing counts. It is a loss only if all are slower, and most of them beyond their noise.

    One slower timing alone is a loss however noisy, so that it is taken again.
    """
    best = max(timings, key=lambda timing: timing.speedup)
    losses = sum(timing.verdict == "loss" for timing in timings)
    is_loss = _is_slower(best) and (len(timings) == 1 or 2 * losses > len(timings))
    counts = is_loss or best.speedup > 1 + TIE_MARGIN
    return Effect(best.unfused_us, best.unfused_us - best.fused_us if counts else 0)


def _is_slower(timing: Timing) -> bool:
    return timing.speedup < 1 / (1 + TIE_MARGIN)


def _is_reversed(change: Change) -> bool:
    """A trial's fused side is the one with fewer of the vendor's calls, which after a veto is `before`."""

    def vendor_calls(side: Side) -> int:
        return sum(len(part) == 1 for part in side.parts) - len(side.single_ops)

    return vendor_calls(change.after) > vendor_calls(change.before)


def _trial(change: Change) -> Trial:
    fused, unfused = (change.before, change.after) if _is_reversed(change) else (change.after, change.before)
    if len(change.group.working_nodes) == 1:
        return Trial(change.group, fused.parts, (), free=change.free)
    return Trial(
        change.group, fused.parts, unfused.parts, fused.single_ops, unfused.single_ops, free=change.free
    )


def _key(change: Change) -> str:
    sides = [[side.parts, sorted(side.single_ops)] for side in (change.before, change.after)]
    return digest([change.group.key, sides, *([change.free.key] if change.free else [])])
