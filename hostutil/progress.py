"""How a long stage tells its caller where it stands. Nothing in this package prints."""

from __future__ import annotations

from collections.abc import Callable

Progress = Callable[[str, float, float, str], None]
"""Takes the stage's name, the work done, the work in all, and a short remark that may be empty."""


def silent(stage: str, done: float, total: float, remark: str) -> None:
    """The `Progress` of a caller that shows none."""
