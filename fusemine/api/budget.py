"""The seconds that a command may spend on measuring."""

from __future__ import annotations

import math

from hostutil.errors import FusemineError


def checked_budget_s(given_s: float | None, default_s: float) -> float:
    budget_s = default_s if given_s is None else given_s
    if not 0 <= budget_s < math.inf:
        raise FusemineError(f"budget {budget_s}: give a finite number of seconds, 0 or more")
    return budget_s
