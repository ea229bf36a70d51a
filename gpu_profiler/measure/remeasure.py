"""Which labels are measured again: those that other work disturbed, and those whose verdict is close."""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import replace

from gpu_profiler.labels.label import TIE_MARGIN, Label
from opgraph.fusion.sample import Sample

_SPARE_TURNS, _MOST_TURNS = 8.0, 64.0
_EARNED_BY_NEW, _EARNED_BY_SECOND = 0.5, 2.0
"""Turns, by a label that came out calm. A re-measurement costs one."""
_MOST_TIMINGS = 8
_DRIFT = 0.03
"""How far one timing's speedup may lie from the next one's, however little noise each shows."""


class Remeasurements:
    """Of noisy labels: all of them once the machine is calm, and few while it is not.

    A sample gets one in a run. It comes a batch later at least, since noise comes in spells.
    """

    def __init__(self) -> None:
        self._waiting: deque[Sample] = deque()
        self._asked: set[str] = set()
        self._turns = 0.0

    def __contains__(self, sample: Sample) -> bool:
        return sample.key in self._asked

    @property
    def are_due(self) -> bool:
        return bool(self._waiting) and self._turns >= 1

    def ask(self, sample: Sample) -> None:
        self._asked.add(sample.key)
        self._waiting.append(sample)

    def use_spare_time(self) -> None:
        """No new sample is left to show that the machine is calm, so a few second looks find that out."""
        self._turns = max(self._turns, _SPARE_TURNS)

    def due(self) -> Iterator[Sample]:
        while self.are_due:
            self._turns -= 1
            yield self._waiting.popleft()

    def note(self, label: Label) -> None:
        """Every label that is made, whether or not it is kept."""
        is_second = label.sample in self
        if not label.is_noisy:
            self._turns = min(self._turns + (_EARNED_BY_SECOND if is_second else _EARNED_BY_NEW), _MOST_TURNS)
        elif not is_second:
            self.ask(label.sample)


class Repeats:
    """A close label pools the rounds of several brief timings, each in a later batch.

    What moves a speedup most stays the same within one timing: the pages that the weights got, and what the
    host runs on the core's other thread. More rounds do not average that out, and more timings do.
    """

    def __init__(self) -> None:
        self._waiting: deque[Sample] = deque()
        self._earlier: dict[str, Label] = {}
        self._timings: Counter[str] = Counter()

    def __contains__(self, sample: Sample) -> bool:
        return sample.key in self._earlier

    @property
    def are_due(self) -> bool:
        return bool(self._waiting)

    def due(self) -> Iterator[Sample]:
        while self._waiting:
            yield self._waiting.popleft()

    def pooled(self, label: Label) -> Label:
        """With the sample's earlier timings. It asks for another if the verdict could still turn."""
        key = label.sample.key
        if earlier := self._earlier.pop(key, None):
            label = earlier if label.is_noisy else _joined(earlier, label)
        self._timings[key] += 1
        reach = _DRIFT / math.sqrt(self._timings[key])
        is_close = TIE_MARGIN - reach < label.difference < max(TIE_MARGIN, label.noise) + reach
        if is_close and not label.is_noisy and self._timings[key] < _MOST_TIMINGS:
            self._earlier[key] = label
            self._waiting.append(label.sample)
        return label


def _joined(earlier: Label, later: Label) -> Label:
    return replace(
        later,
        fused_rounds_us=earlier.fused_rounds_us + later.fused_rounds_us,
        unfused_rounds_us=earlier.unfused_rounds_us + later.unfused_rounds_us,
        subtracted_us=min(earlier.subtracted_us, later.subtracted_us),
        disturbance=max(earlier.disturbance or 0, later.disturbance or 0),
    )
