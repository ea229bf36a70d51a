"""How sure a share of few cases is."""

from __future__ import annotations

import math

MIN_CASES = 5
"""A share of fewer says nothing: even with all four alike, its interval reaches past a half."""
_Z = 1.96


def share_interval(share: float, cases: float) -> tuple[float, float]:
    """Wilson's 95% interval, which stays wide at 0 and at 1."""
    pull = _Z**2 / cases
    reach = math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return max((share + pull / 2 - reach) / (1 + pull), 0), min((share + pull / 2 + reach) / (1 + pull), 1)
