"""What a change does to the time of its ops, and who can tell."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Protocol

from discovery.gates.plan_diff import Change, Model


@dataclass(frozen=True)
class Effect:
    before_us: float = 0
    saved_us: float = 0
    """Negative for a loss, and 0 for a difference inside the noise."""
    wrong: str = ""
    """How the results differ from the reference's."""
    unchecked: str = ""
    """Why nothing is known."""


class Timer(Protocol):
    @property
    def method(self) -> str:
        """In words, how a match that is not `unchecked` was checked."""

    def effects(self, changes: Collection[Change], confirmed: bool = False) -> Mapping[Change, Effect]:
        """`confirmed` asks for more timings of whatever did not win, if there is a device to take them."""

    def model_us(self, model: Model) -> float:
        """The model's time without any rule, or as much of it as is known."""
