"""Which noisy labels are measured again: all of them once the machine is calm, and few while it is not."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

from gpu_profiler.labels.label import Label
from opgraph.fusion.sample import Sample

_SPARE_TURNS, _MOST_TURNS = 8.0, 64.0
_EARNED_BY_NEW, _EARNED_BY_SECOND = 0.5, 2.0
"""Turns, by a label that came out calm. A re-measurement costs one."""


class Remeasurements:
    """A sample gets one in a run. It comes a batch later at least, since noise comes in spells."""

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
