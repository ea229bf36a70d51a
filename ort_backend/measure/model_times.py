"""Times the applied model against the original, in paired rounds that stop once the answer is clear."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from gpu_profiler.labels.label import NOISY
from gpu_profiler.measure.noise import CoreWatch
from hostutil.garbage_collection import release_memory
from ort_backend.bench.bench import Side
from ort_backend.bench.paired_timing import Runner, clock_for, turn_ms
from ort_backend.load.sample_inputs import Sizes
from ort_backend.measure.workloads import Workload
from ort_backend.sessions import run

SLOWER = 0.98
"""A lower speedup is a loss. Two sessions of one model can differ by this much."""

_TURN_S = 0.004
_LEAST_ROUNDS, _ENOUGH_ROUNDS, _MOST_ROUNDS = 3, 7, 45
_SETTLED = 0.04
"""The width of an interval that needs no more rounds."""
_OVERTIME = 2
"""How many times its share of the time a workload gets while it may be a loss."""

_Pairs = list[tuple[float, float]]


@dataclass(frozen=True)
class SizeTiming:
    sizes: Sizes
    threads: int
    baseline_ms: float
    speedup: float
    """The median over the rounds."""
    speedup_interval: tuple[float, float]
    """From ranks: a 95% interval, or with under six rounds their range."""
    rounds: int

    @property
    def is_loss(self) -> bool:
        """Threads make times erratic, so there a loss must be beyond the noise."""
        return self.speedup < SLOWER and (self.threads == 1 or self.speedup_interval[1] < SLOWER)


def time_models(
    stock: Side, applied: Side, workloads: Sequence[Workload], seconds: float
) -> list[SizeTiming | None]:
    """None stands for a workload on several threads during which the cores had other work.

    Where a session's weights land in memory moves it by a few percent, so a slight loss is timed again
    with new sessions.
    """
    share_s, pairs = seconds / len(workloads), dict[int, _Pairs]()

    def timing(at: int) -> SizeTiming | None:
        return summary(workloads[at].sizes, stock.threads, pairs[at]) if pairs[at] else None

    due: Sequence[int] = range(len(workloads))
    for _ in range(2):
        sessions = [_session(side) for side in (stock, applied) if due]
        for at in due:
            runners = [partial(run, session, workloads[at].feeds) for session in sessions]
            pairs[at] = pairs.get(at, []) + _rounds(runners, stock.threads, share_s)
            del runners
        del sessions
        release_memory()
        due = [at for at in due if (own := timing(at)) and own.is_loss and own.speedup_interval[1] > 0.9]
    return [timing(at) for at in range(len(workloads))]


def summary(sizes: Sizes, threads: int, pairs_ms: _Pairs) -> SizeTiming:
    ratios = sorted(stock / applied for stock, applied in pairs_ms)
    rank = max(0, round(len(ratios) / 2 - 0.98 * math.sqrt(len(ratios))) - 1)
    baseline_ms = statistics.median(stock for stock, _ in pairs_ms)
    interval = ratios[rank], ratios[-1 - rank]
    return SizeTiming(sizes, threads, baseline_ms, statistics.median(ratios), interval, len(ratios))


def _session(side: Side) -> Any:
    """Loading leaves a third of the weights' size free in the heap."""
    session = side.session()
    release_memory()
    return session


def _rounds(runners: Sequence[Runner], threads: int, seconds: float) -> _Pairs:
    """There are none if the threads had to share their cores."""
    clock = clock_for(threads)
    started_at, watch = time.monotonic(), CoreWatch()
    for runner in runners:  # The first run plans the memory.
        runner()
    pairs: _Pairs = []
    while len(pairs) < _LEAST_ROUNDS or not _is_done(pairs, (time.monotonic() - started_at) / seconds):
        step = -1 if len(pairs) % 2 else 1
        stock_ms, applied_ms = [turn_ms(runner, _TURN_S, clock) for runner in runners[::step]][::step]
        pairs.append((stock_ms, applied_ms))
    return [] if threads > 1 and watch.disturbance() > NOISY else pairs


def _is_done(pairs: _Pairs, spent_share: float) -> bool:
    low, high = summary({}, 1, pairs).speedup_interval
    if len(pairs) >= _MOST_ROUNDS or spent_share >= (_OVERTIME if low < SLOWER < high else 1):
        return True
    allowed = _SETTLED if low < SLOWER < high else max(_SETTLED, abs(math.log(low * high)) / 8)
    return len(pairs) >= _ENOUGH_ROUNDS and math.log(high / low) <= allowed
