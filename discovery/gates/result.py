"""What a gate says of a rule."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

APPROVAL, REGRESSION, COVERAGE = "approval", "regression", "coverage"


@dataclass(frozen=True)
class GateResult:
    name: str
    passed: bool | None
    """None if the gate could not run. `reason` then says what it needs."""
    reason: str
    """What was checked, or why it failed. Plain text, which may hold names from models."""

    @property
    def word(self) -> str:
        return "not run" if self.passed is None else "passed" if self.passed else "failed"

    def __str__(self) -> str:
        return f"{self.name} {self.word}: {self.reason}"


Results = dict[str, tuple[GateResult, ...]]
"""By rule id."""


def all_passed(results: Iterable[GateResult]) -> bool:
    return all(result.passed for result in results)
