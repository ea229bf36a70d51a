"""Times whole models against each other, in alternating rounds."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np

from opgraph.ops.tensors import Array

Runner = Callable[[], object]
Clock = Callable[[], float]
Rounds = list[Array]
"""For each load of the models, the log of each side's milliseconds, as rounds by sides."""

_TURN_S = 0.02
_MIN_ROUNDS = 2
_RESAMPLES = 2000


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float
    """The ends of its 95% confidence interval."""


@dataclass(frozen=True)
class Timing:
    baseline_ms: Estimate
    other_ms: Estimate
    speedup: Estimate
    rounds: int


def time_sides(
    sides: Mapping[str, Callable[[], Runner]],
    seconds: float,
    loads: int = 4,
    clock: Clock = time.perf_counter,
) -> dict[str, Timing]:
    """Each side against the first. A side is a function that loads a model and returns what runs it once.

    Where a session's weights land in memory can move it by a few percent for as long as it lives.
    So the sides are loaded several times, in changing order, and the intervals allow for that.
    """
    names = list(sides)
    rounds = []
    for load in range(loads):
        runners = {name: sides[name]() for name in (names[::-1] if load % 2 else names)}
        rounds.append(_rounds([runners[name] for name in names], seconds / loads, clock))
        del runners
    return {name: summary([load[:, [0, at]] for load in rounds]) for at, name in enumerate(names) if at}


def summary(rounds: Rounds) -> Timing:
    """Of two sides. The intervals are a bootstrap over the loads, and over the rounds within each."""
    random = np.random.default_rng(0)
    resampled = []
    for _ in range(_RESAMPLES):
        loads = (rounds[at] for at in random.integers(len(rounds), size=len(rounds)))
        resampled.append(_centre(np.concatenate([random.choice(load, len(load)) for load in loads])))
    low, high = np.percentile(resampled, [2.5, 97.5], axis=0)
    pooled = np.concatenate(rounds)
    baseline, other, speedup = (
        Estimate(value, min(start, value), max(end, value))
        for value, start, end in np.exp([_centre(pooled), low, high]).T.tolist()
    )
    return Timing(baseline, other, speedup, len(pooled))


def _centre(pairs: Array) -> tuple[float, float, float]:
    """Means over the middle half of the rounds by speedup: a disturbance seldom hits both sides alike."""
    quarter = len(pairs) // 4
    middle = np.argsort(pairs[:, 0] - pairs[:, 1])[quarter : len(pairs) - quarter]
    baseline, other = pairs[middle].mean(axis=0)
    return baseline, other, baseline - other


def _rounds(runners: list[Runner], seconds: float, clock: Clock) -> Array:
    for runner in runners * 2:  # The first two runs plan and allocate memory.
        runner()
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + seconds
    while len(rounds) < _MIN_ROUNDS or time.perf_counter() < deadline:
        step = -1 if len(rounds) % 2 else 1
        rounds.append([math.log(turn_ms(runner, _TURN_S, clock)) for runner in runners[::step]][::step])
    return np.array(rounds)


def turn_ms(runner: Runner, seconds: float, clock: Clock) -> float:
    """The first run finds the caches as the other side left them, so it counts only if it is long."""
    times_s: list[float] = []
    while sum(times_s) < seconds:
        started = clock()
        runner()
        times_s.append(clock() - started)
    return 1e3 * statistics.median(times_s[1:] or times_s)


@cache
def clock_for(threads: int) -> Clock:
    """A session of one thread runs in its caller's, whose own time leaves out other work on the machine.

    Some sandboxes count that time only in ticks.
    """
    is_fine = threads == 1 and len({time.thread_time_ns() for _ in range(100)}) > 50
    return time.thread_time if is_fine else time.perf_counter
