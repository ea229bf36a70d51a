"""A rule's priority: alpha * specificity + beta * frequency + gamma * benefit, from 0 to 100."""

from __future__ import annotations

import math
from collections.abc import Sequence

from rule_export.rules import AttentionPattern, Condition, MergePattern, Pattern

# Chosen by judgement, not fitted. The measured benefit weighs most; together they make 100.
ALPHA, BETA, GAMMA = 30, 20, 50
_HALF_SPECIFIC_TERMS = 4
_ATTENTION_OPS = 3


def priority(pattern: Pattern, guard: Sequence[Condition], frequency: float, speedup: float) -> int:
    """`frequency` is the share of the mined merges that the rule matches; `speedup` is its median."""
    if isinstance(pattern, MergePattern):
        named = sum(word != "any" for word in (pattern.first, pattern.second)) / 2
    elif isinstance(pattern, AttentionPattern):
        named = _ATTENTION_OPS
    else:
        named = len(pattern.steps)
    terms = named + len(guard)
    specificity = terms / (terms + _HALF_SPECIFIC_TERMS)
    benefit = math.log2(min(max(speedup, 1), 2))
    # Most rules match a few percent of the merges, and the root spreads those out.
    return round(ALPHA * specificity + BETA * math.sqrt(min(max(frequency, 0), 1)) + GAMMA * benefit)
