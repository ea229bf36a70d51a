"""A rule's priority: alpha * specificity + beta * frequency + gamma * benefit, from 0 to 100."""

from __future__ import annotations

import math
from collections.abc import Sequence

from rule_export.language.ast import OP_CLASSES, AttentionPattern, Condition, MergePattern, Pattern

Weights = tuple[int, int, int]
"""Alpha, beta and gamma, which together make 100."""

WEIGHTS: Weights = (60, 20, 20)
"""Of five weightings that were timed, none gave less regret: the stages settle most overlaps."""
_HALF_SPECIFIC_TERMS = 4
_ATTENTION_OPS = 3


def priority(
    pattern: Pattern, guard: Sequence[Condition], frequency: float, speedup: float, weights: Weights = WEIGHTS
) -> int:
    """`frequency` is the share of the mined merges that the rule matches; `speedup` is its mean."""
    if isinstance(pattern, MergePattern):
        named = sum(word != "any" for word in (pattern.first, pattern.second)) / 2
    elif isinstance(pattern, AttentionPattern):
        named = _ATTENTION_OPS
    else:
        named = sum(0.5 if step.op in OP_CLASSES else 1 for step in pattern.steps)
    terms = named + len(guard)
    specificity = terms / (terms + _HALF_SPECIFIC_TERMS)
    benefit = math.log2(min(max(speedup, 1), 2))
    alpha, beta, gamma = weights
    # Most rules match a few percent of the merges, and the root spreads those out.
    return round(alpha * specificity + beta * math.sqrt(min(max(frequency, 0), 1)) + gamma * benefit)
