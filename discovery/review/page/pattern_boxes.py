"""A rule's pattern as boxes that read each other, for its picture and its text drawing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from discovery.review.page.model import Case
from rule_export.language.ast import ANYTHING, OMITTED, AttentionPattern, MergePattern, Rule
from rule_export.language.units import format_number


@dataclass(frozen=True)
class Box:
    title: str
    reads: tuple[int | str, ...]
    """Earlier boxes, and names of values from outside."""
    example: str = ""


def boxes_of(rule: Rule, example: Case | None) -> list[Box]:
    pattern = rule.pattern
    parts = [_ops(part) for part in example.parts] if example else []
    if isinstance(pattern, AttentionPattern):
        titles: Sequence[str] = ("matmul", "softmax", "matmul")
    elif isinstance(pattern, MergePattern):
        titles = (pattern.first, pattern.second)
    else:
        makers = {name: at for at, step in enumerate(pattern.steps) for name in step.results}
        inputs: dict[str, str] = {}

        def source(operand: object) -> int | str:
            if not isinstance(operand, str):
                return format_number(float(str(operand)))
            if operand in makers:
                return makers[operand]
            return inputs.setdefault(operand, f"x{len(inputs)}") if operand[1:].isdecimal() else operand

        return [
            Box(
                step.op,
                tuple(source(operand) for operand in step.operands if operand not in (ANYTHING, OMITTED)),
                parts[0] if len(pattern.steps) == 1 and parts and parts[0] != step.op else "",
            )
            for step in pattern.steps
        ]
    siblings = isinstance(pattern, MergePattern) and pattern.siblings
    # Siblings come in any order, so an example of two classes could stand under the wrong one.
    examples = parts if len(parts) >= len(titles) and not (siblings and titles[0] != titles[1]) else []
    return [
        Box(title, (at - 1,) if at and not siblings else (), examples[at] if examples else "")
        for at, title in enumerate(titles)
    ]


def _ops(part: Sequence[str]) -> str:
    return ", ".join(op if n == 1 else f"{n} {op}" for op, n in Counter(part).items())
