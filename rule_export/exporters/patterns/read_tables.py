"""Reads the tables at the top of an exported module: its rules, and its patterns."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from inspect import signature
from typing import Any

from opgraph.ops.table import OPS
from rule_export.language.ast import (
    ANYTHING,
    CONSTANT,
    OMITTED,
    AttentionPattern,
    Call,
    Condition,
    Evidence,
    MergePattern,
    OpPattern,
    Pattern,
    Range,
    Rule,
    connected_steps,
)

PatternFunction = Callable[..., Any]
"""Takes a builder of ops and the pattern's inputs, and gives its results."""


def anything(context: object, value: object) -> bool:
    """In a pattern: any operand, omitted or not."""
    return True


def const(context: object, value: Any) -> bool:
    """In a pattern: any constant of one element."""
    return value.const_value is not None and value.const_value.size == 1


@dataclass(frozen=True)
class Fixed:
    """A pattern of ops. The rules decide which of its matches are fused."""

    name: str
    pattern: OpPattern

    @cached_property
    def size(self) -> int:
        return len(self.pattern.steps)

    @cached_property
    def ops(self) -> Counter[str]:
        """Those that it names, classes apart."""
        return Counter(step.op for step in self.pattern.steps if step.op in OPS)

    @cached_property
    def pieces(self) -> list[OpPattern]:
        """The parts that share no value, largest first. Only siblings have several."""
        left, pieces = list(self.pattern.steps), []
        while left:
            rest = OpPattern(tuple(left))
            left = list(rest.steps)
            linked = connected_steps(rest)
            pieces.append(OpPattern(tuple(step for step in left if step in linked)))
            left = [step for step in left if step not in linked]
        return sorted(pieces, key=lambda piece: -len(piece.steps))


def read_patterns(functions: Iterable[PatternFunction]) -> list[Fixed]:
    return [Fixed(function.__name__.removesuffix("_pattern"), recorded(function)) for function in functions]


def read_rules(entries: Iterable[Mapping[str, Any]]) -> list[Rule]:
    return [
        Rule(
            entry["name"],
            entry["target"],
            _pattern(entry["pattern"]),
            tuple(Condition(*condition) for condition in entry["guard"]),
            entry["rewrite"],
            entry["priority"],
            _evidence(**entry["evidence"]) if "evidence" in entry else None,
        )
        for entry in entries
    ]


def for_target(patterns: Mapping[str, Sequence[PatternFunction]], target: str) -> Sequence[PatternFunction]:
    if target not in patterns:
        raise ValueError(f"no rule here is for the target {target!r}; use {' or '.join(map(repr, patterns))}")
    return patterns[target]


def recorded(function: PatternFunction) -> OpPattern:
    recorder = _Recorder()
    function(recorder, *list(signature(function).parameters)[1:])
    return OpPattern(tuple(recorder.calls))


class _Recorder:
    def __init__(self) -> None:
        self.calls: list[Call] = []

    def __getattr__(self, op: str) -> Callable[..., Any]:
        return partial(self._record, op)

    def _record(self, op: str, /, *operands: Any, _outputs: int = 1, **attrs: Any) -> str | tuple[str, ...]:
        words = {None: OMITTED, anything: ANYTHING, const: CONSTANT}
        results = tuple(f"{len(self.calls)}.{slot}" for slot in range(_outputs))
        self.calls.append(Call(op, tuple(words.get(x, x) for x in operands), tuple(attrs.items()), results))
        return results if _outputs > 1 else results[0]


def _pattern(written: str | PatternFunction) -> Pattern:
    if not isinstance(written, str):
        return recorded(written)
    if written == "attention":
        return AttentionPattern()
    first, link, second = written.split()
    return MergePattern(first, second, siblings=link == "||")


def _evidence(ranges: Iterable[tuple[Any, ...]] = (), **rest: Any) -> Evidence:
    return Evidence(ranges=tuple(Range(*each) for each in ranges), **rest)
