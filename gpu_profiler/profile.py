"""Labels samples on a device."""

from __future__ import annotations

import math
import operator
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, field
from itertools import chain
from typing import Any, Literal

from gpu_profiler.labels.label import Failure, Label, Timing
from gpu_profiler.labels.store import LabelStore
from gpu_profiler.measure.baselines import Baselines
from gpu_profiler.measure.batches import LABELLING, BatchRunner, Budget, Caps
from gpu_profiler.measure.device import Device, KernelFault
from gpu_profiler.measure.failures import FailureStreak
from gpu_profiler.measure.measure import Measurement, Outcome, Refusal
from gpu_profiler.measure.remeasure import Remeasurements, Repeats
from gpu_profiler.measure.staleness import KnownResults, generator_hash, versions_of
from gpu_profiler.measure.timing_process import TimingProcess
from gpu_profiler.measure.trial import Trial, trial_of
from hostutil.errors import FusemineError
from opgraph.fusion.group import Group
from opgraph.fusion.sample import Sample, op_by_op
from opgraph.limits import memory_bytes


@dataclass(frozen=True)
class Counts:
    """What became of the samples that were reached. Each is counted once."""

    measured: int = 0
    reused: int = 0
    failures: int = 0
    """`LabelStore.failures` tells why."""
    unsupported: int = 0
    """No kernel can be generated for the group or for one of its parts."""
    too_large: int = 0
    elapsed_s: float = 0.0
    remeasured: int = field(default=0, compare=False)
    """Of the measured and the reused, those that were timed once more because their label was noisy."""

    def __add__(self, other: Counts) -> Counts:
        return Counts(*map(operator.add, astuple(self), astuple(other)))


def profile(
    samples: Iterable[Sample],
    device: Device[Any],
    store: LabelStore,
    budget_s: float = math.inf,
    progress: Callable[[Counts], None] | None = None,
) -> Counts:
    """Labels the samples that lack a fresh label, in order, until they or the budget run out.

    Each label is stored as it is made, so an interrupt loses none. Samples are taken a batch ahead.
    One whose label is noisy is measured again, and the calmer label stays. A close one is timed again
    too, and keeps all its rounds.

    A lone matmul, conv, window or gather of the unfused side runs as our kernel if its own label shows that
    to be quicker than the library's. So give such samples before the merges that hold them.

    Raises `FusemineError`, with the first failure whole, if several samples fail in a row.
    """
    budget = Budget(budget_s)
    known, noisy = KnownResults(store, device), store.noisy_keys(device.info)
    remeasurements, repeats, baselines = Remeasurements(), Repeats(), Baselines(store, device.info)
    streak = FailureStreak(device, known.has_worked, known.failed_before)
    totals: Counter[str] = Counter()

    def count(what: str) -> None:
        totals[what] += 1
        if progress:
            progress(Counts(**totals, elapsed_s=budget.spent_s))

    def missing() -> Iterator[tuple[Sample, Trial]]:
        seen = set()
        for sample in samples:
            if budget.left_s <= 0:
                return
            if sample.key in seen:
                continue
            seen.add(sample.key)
            if known.has_fresh_label(sample):
                count("reused")
                if sample.key in noisy:
                    remeasurements.ask(sample)
            elif known.will_fail_again(sample):
                count("failures")
            else:
                baselines.ask(sample)
            yield from again()

    def again() -> Iterator[tuple[Sample, Trial]]:
        due = chain(baselines.due(), repeats.due(), remeasurements.due())
        return ((each, trial_of(each, brief=True, replaced=baselines.replaced(each))) for each in due)

    def keep_calmer(label: Label) -> None:
        earlier = store.label(device.info, label.sample.key)
        if not earlier or (label.disturbance or 0) < (earlier.disturbance or 0):
            store.add(repeats.pooled(label))
        remeasurements.note(label)
        totals["remeasured"] += 1

    def keep(sample: Sample, outcome: Outcome) -> None:
        baselines.settle(sample)
        if sample in repeats:
            if isinstance(outcome, Measurement):
                store.add(repeats.pooled(_label(sample, outcome, device)))
        elif sample in remeasurements:
            if isinstance(outcome, Measurement):
                keep_calmer(_label(sample, outcome, device))
        elif isinstance(outcome, Measurement):
            store.add(label := repeats.pooled(_label(sample, outcome, device)))
            remeasurements.note(label)
            streak.end()
            count("measured")
        elif isinstance(outcome, KernelFault):
            tools = (versions_of(device), generator_hash())
            store.add_failure(failure := Failure(sample, device.info, outcome.kind, outcome.message, *tools))
            count("failures")
            streak.add(failure)
        else:
            count("too_large" if outcome.too_large else "unsupported")

    with TimingProcess(device) as process:
        runner = BatchRunner(device, budget, keep, process=process)
        runner.run(missing())
        remeasurements.use_spare_time()
        while (baselines.are_due or repeats.are_due or remeasurements.are_due) and budget.left_s > 0:
            runner.run(again())
    return Counts(**totals, elapsed_s=budget.spent_s)


def measure(sample: Sample, device: Device[Any]) -> Label:
    """A fresh label, which is not stored. Raises `FusemineError` if the sample cannot be labelled."""
    [outcome] = run_trials([trial_of(sample)], device)
    return _label(sample, _succeeded(outcome, device), device)


def time_groups(
    groups: Iterable[Group],
    device: Device[Any],
    against: Literal["stock", "ops"] = "stock",
    compile_only: bool = False,
) -> list[Measurement]:
    """Verifies and times each group as one kernel, however large, with call costs on neither side.

    `stock` is the whole group in ONNX Runtime with all its optimisations, and `ops` is op by op, as
    for a label. `compile_only` fills the kernel cache and gives nothing. Raises `FusemineError`.
    """
    trials = [
        Trial(each.group, (each.group.working_nodes,), each.parts if against == "ops" else (), free=each.free)
        for each in map(op_by_op, groups)
    ]
    if compile_only:
        steps = (step for trial in trials for step in (*trial.fused_steps, *trial.unfused_steps))
        device.compile(
            [device.kernel(step.shipped) for step in steps if not step.is_vendors(device)], math.inf
        )
        return []
    outcomes = run_trials(trials, device, caps=Caps(memory_bytes() // 2, math.inf))
    return [_succeeded(outcome, device) for outcome in outcomes]


def compare_plans(
    trials: Sequence[Trial], device: Device[Any], budget_s: float = math.inf
) -> list[Timing | None]:
    """Verifies and times each trial's two plans. None stands for one that failed or was not reached."""
    return [o.timing if isinstance(o, Measurement) else None for o in run_trials(trials, device, budget_s)]


def run_trials(
    trials: Sequence[Trial], device: Device[Any], budget_s: float = math.inf, caps: Caps = LABELLING
) -> list[Outcome | None]:
    """None stands for a trial that the budget did not reach."""
    outcomes: dict[int, Outcome] = {}
    BatchRunner[int](device, Budget(budget_s), outcomes.__setitem__, caps).run(enumerate(trials))
    return [outcomes.get(at) for at in range(len(trials))]


def _succeeded(outcome: Outcome | None, device: Device[Any]) -> Measurement:
    if isinstance(outcome, KernelFault):
        raise outcome
    if isinstance(outcome, Refusal):
        raise FusemineError(f"the group cannot be timed on {device.info}: {outcome.reason}")
    assert outcome
    return outcome


def _label(sample: Sample, measurement: Measurement, device: Device[Any]) -> Label:
    timing = measurement.timing
    return Label(
        timing.fused_rounds_us,
        timing.unfused_rounds_us,
        timing.subtracted_us,
        sample=sample,
        device=device.info,
        fused_kernel=measurement.fused_kernels[0],
        unfused_kernels=measurement.unfused_kernels,
        versions=versions_of(device),
        generator=generator_hash(),
        measured_at=time.time(),
        fused_peak_bytes=measurement.fused_peak_bytes,
        unfused_peak_bytes=measurement.unfused_peak_bytes,
        disturbance=measurement.disturbance,
    )
