"""Times two sides in alternating rounds, until the verdict is settled or the time is up."""

from __future__ import annotations

import math
import statistics
import time

from gpu_profiler.labels.label import TIE_MARGIN, Timing
from gpu_profiler.measure.device import Side

ROUNDS_VERSION = 4
"""Part of each label's timer version. Raise it when a change to rounds or layout can move a time."""

_BURST_US = 80.0
_BURSTS = 3
"""A round is the best of these, and so misses the system's clock tick, which takes some 10 us."""
_LONG_PASS_US = 1000.0
"""No burst of a longer pass misses the tick, so one makes a round."""
_SHORTEST_PASS_US = 0.004
_MIN_ROUNDS = 7
_FEWER_ROUNDS = {5: 0.12, 3: 0.4}
"""So many rounds are enough once they have taken so many seconds."""
_BRIEF_ROUNDS = {9: 0.0, 7: 0.06, **_FEWER_ROUNDS}
_MAX_ROUNDS = 99
_SETTLED_NOISE = 0.02
_CLEARANCE = 0.02
"""A repeat, on other pages and at another time, moves a speedup by about this much beyond its noise."""
_SHARPEN_S = 0.02
"""How long a clear verdict may go on, to bring its noise down."""
_DECIDE_S = {_BURSTS: 0.15, 1: 0.4}
"""How long an unclear one may, by the bursts in a round. Single passes take longer, and vary more."""
_EMPTY_ROUNDS = 5


def time_sides(fused: Side, unfused: Side, empty_call: Side | None = None, brief: bool = False) -> Timing:
    """`empty_call` is timed in the first rounds, and taken off the unfused side.

    A `brief` timing ends after a few rounds, however close it is. Its caller takes more where it matters.
    """
    sides = [fused, unfused, *filter(None, [empty_call])]
    looks = [_first_look(side) for side in sides]
    repeats = [_repeats(us) for us, _ in looks]
    bursts = 1 if any(is_long for _, is_long in looks) else _BURSTS
    rounds_us: list[list[float]] = [[] for _ in sides]
    started_at = time.monotonic()
    while True:
        done, spent_s = len(rounds_us[0]), time.monotonic() - started_at
        if brief and spent_s >= _BRIEF_ROUNDS.get(done, math.inf):
            return _timing(*rounds_us)
        if not brief and done % 2 and (done >= _MIN_ROUNDS or spent_s > _FEWER_ROUNDS.get(done, math.inf)):
            timing = _timing(*rounds_us)
            if done >= _MAX_ROUNDS or spent_s >= _time_deserved_s(timing, bursts):
                return timing
        for side, count, times_us in zip(sides, repeats, rounds_us, strict=True):
            if side is not empty_call or done < _EMPTY_ROUNDS:
                times_us.append(min(side.time_us(count) for _ in range(bursts)))


def _first_look(side: Side) -> tuple[float, bool]:
    """The time of a pass, and whether it is long, or takes twice as long to get ready for.

    One short pass is mostly the clock's own cost, so it is taken again in a burst.
    """
    started_at = time.monotonic()
    once_us = side.time_us(1)
    if once_us >= _LONG_PASS_US or (time.monotonic() - started_at) * 1e6 >= 2 * _LONG_PASS_US:
        return once_us, True
    return side.time_us(_repeats(once_us)), False


def _repeats(pass_us: float) -> int:
    return math.ceil(_BURST_US / max(pass_us, _SHORTEST_PASS_US))


def _timing(fused_us: list[float], unfused_us: list[float], empty_us: list[float] | None = None) -> Timing:
    subtracted_us = statistics.median(empty_us) if empty_us else 0.0
    # An op too quick to stand out from the empty call must still have a positive time.
    net_us = [max(us - subtracted_us, us / 100) for us in unfused_us]
    return Timing(tuple(map(_rounded, fused_us)), tuple(map(_rounded, net_us)), _rounded(subtracted_us))


def _rounded(us: float) -> float:
    """More digits would be noise, and would double the size of a label."""
    return float(f"{us:.4g}")


def _time_deserved_s(timing: Timing, bursts: int) -> float:
    if abs(timing.difference - TIE_MARGIN) < timing.noise + _CLEARANCE:
        return _DECIDE_S[bursts]
    return _SHARPEN_S if timing.noise > _SETTLED_NOISE else 0.0
