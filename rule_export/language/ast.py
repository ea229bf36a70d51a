"""Rules as plain values. Numbers are in their feature's base unit, so sizes are in bytes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import Any

from featurize.features import Value
from featurize.group_class import GROUP_CLASSES, KINDS
from opgraph.fusion.group import digest
from opgraph.targets import TARGETS

FORMAT_VERSION = 1
CLASSES = (*GROUP_CLASSES, "any")
OP_CLASSES = (*KINDS, "any")
"""The classes that one op can have."""
REWRITES = ("fuse", "keep", "batch", "fold")
DEFAULT_PRIORITY = 50
COMPARISONS: Mapping[str, Callable[[Any, Any], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}

ANYTHING, CONSTANT, OMITTED = "_", "const", "none"
PLACEHOLDERS = (ANYTHING, CONSTANT, OMITTED)
"""Operands that name no value: any operand, any one-element constant, and an omitted operand."""

Attribute = float | str | tuple[float, ...]


@dataclass(frozen=True)
class Position:
    """Where a piece of a rule was written. Lines and columns count from 1; line 0 is nowhere."""

    line: int = 0
    column: int = 0
    length: int = 1


@dataclass(frozen=True)
class Call:
    """One op of a pattern."""

    op: str
    """A key of `OPS`, or one of `OP_CLASSES`."""
    operands: tuple[Call | str | float, ...]
    """Nested calls, names of values, `PLACEHOLDERS` and constants."""
    attrs: tuple[tuple[str, Attribute], ...] = ()
    results: tuple[str, ...] = ()
    """Names for its first results. A nested call has none."""


@dataclass(frozen=True)
class OpPattern:
    calls: tuple[Call, ...]
    """A name is given before it is used."""

    @cached_property
    def steps(self) -> tuple[Call, ...]:
        """The same pattern without nesting, producers first, and with its values renamed in order of use."""
        makers = {name: call for call in self.calls for name in call.results if name != ANYTHING}
        fresh = (f"v{number}" for number in count())
        names: dict[str, str] = {}
        steps: list[Call] = []

        def name_of(operand: Call | str | float) -> str | float:
            if isinstance(operand, Call):
                return add(operand)
            if not isinstance(operand, str):
                return float(operand)
            if operand in PLACEHOLDERS:
                return operand
            if operand not in names and operand in makers:
                add(makers[operand])
            elif operand not in names:
                names[operand] = next(fresh)
            return names[operand]

        def add(call: Call) -> str:
            operands = tuple(map(name_of, call.operands))
            results = tuple(next(fresh) for _ in call.results or (ANYTHING,))
            names.update(zip(call.results, results, strict=False))
            steps.append(Call(call.op, operands, tuple(sorted(call.attrs)), results))
            return results[0]

        read = {name for call in self.calls for name in _names_read(call)} - {ANYTHING}
        for call in self.calls:
            if read.isdisjoint(call.results):
                add(call)
        return tuple(steps)

    @cached_property
    def key(self) -> str:
        """The same however the pattern's values are named, and whether or not its calls are nested."""
        return digest([[s.op, s.operands, _as_floats(s.attrs), s.results] for s in self.steps])


@dataclass(frozen=True)
class MergePattern:
    first: str
    second: str
    """Both are of `CLASSES`."""
    siblings: bool = False
    """`first || second`, any number of independent groups of those classes; otherwise `first -> second`."""

    @property
    def key(self) -> str:
        if self.siblings:
            return "||".join(sorted((self.first, self.second)))
        return f"{self.first}->{self.second}"


@dataclass(frozen=True)
class AttentionPattern:
    """Two matmuls and the softmax between them. It pays as a whole, and no step on the way is legal."""

    @property
    def key(self) -> str:
        return "attention"


ClassPattern = MergePattern | AttentionPattern
Pattern = OpPattern | ClassPattern

SIBLING_MATMULS = MergePattern("matmul", "matmul", siblings=True)
CLASS_PATTERNS: tuple[ClassPattern, ...] = (
    AttentionPattern(),
    *(
        MergePattern(a, b, siblings)
        for a in GROUP_CLASSES
        for b in GROUP_CLASSES
        for siblings in (False, True)
    ),
)
"""Each one that names no `any`."""


@dataclass(frozen=True)
class Condition:
    feature: str
    comparison: str
    """A key of `COMPARISONS`."""
    value: Value
    at: Position = field(default=Position(), compare=False, repr=False)

    def holds(self, features: Mapping[str, Value]) -> bool:
        return COMPARISONS[self.comparison](features[self.feature], self.value)


NEEDS: Mapping[str, tuple[Condition, str]] = {
    "batch": (Condition("family", "==", "batched_matmul"), "matmuls that do not depend on each other"),
    "fold": (
        Condition("foldable", "==", 1),
        "a conv with constant weights, followed only by constant scales and shifts of its channels",
    ),
}
"""What a group must be to take a rewrite, as a condition and in words."""


@dataclass(frozen=True)
class Range:
    """The values of a numeric feature that a rule was measured over."""

    feature: str
    low: float
    high: float
    weight: float = 1
    """The feature's importance. Only its ratio to the other weights counts."""


@dataclass(frozen=True)
class Evidence:
    device: str = ""
    labels: int = 0
    gain_us: float = 0
    """The median measured saving of one match."""
    scales_with: str = ""
    """The feature that the saving is in proportion to, or "" if it is the same at every size."""
    measured_at: float = 1
    """That feature's value at which the saving is `gain_us`."""
    ranges: tuple[Range, ...] = ()
    unfused_peak_bytes: int = 0
    fused_peak_bytes: int = 0
    """The most memory that each side of a typical match held. Both are 0 if that is not known."""
    note: str = ""
    """What a reader must know about how it was measured."""
    types: tuple[str, ...] = ()
    """The values of `dtype` that it has labels of. It abstains on any other, unless none is given."""


@dataclass(frozen=True)
class Rule:
    name: str
    target: str
    pattern: Pattern
    guard: tuple[Condition, ...] = ()
    """All must hold."""
    rewrite: str = "fuse"
    priority: int = DEFAULT_PRIORITY
    evidence: Evidence | None = None
    at: Position = field(default=Position(), compare=False, repr=False)

    @cached_property
    def id(self) -> str:
        """Hashes what the rule does, and not how it is spelled. Approval binds to it."""
        guard = sorted({repr(_as_floats((c.feature, c.comparison, c.value))) for c in self.guard})
        return digest([self.target, self.pattern.key, guard, self.rewrite])[:12]

    @property
    def overrules(self) -> bool:
        """Whether it is a veto for another compiler. It is then the change, and wins where fusing loses."""
        return self.rewrite == "keep" and self.target in TARGETS and bool(TARGETS[self.target].compiler)


def _names_read(call: Call) -> list[str]:
    nested = (name for operand in call.operands if isinstance(operand, Call) for name in _names_read(operand))
    return [*(operand for operand in call.operands if isinstance(operand, str)), *nested]


def _as_floats(value: Any) -> Any:
    """So that 1, 1.0 and NumPy's 1 hash alike."""
    if isinstance(value, tuple):
        return [_as_floats(item) for item in value]
    return str(value) if isinstance(value, str) else float(value) + 0.0


def connected_steps(pattern: OpPattern) -> list[Call]:
    """The last step, then each step that shares a value with one before it. Any others are left out."""
    *left, last = pattern.steps
    order, known = [last], names_in(last)
    while linked := [step for step in left if not known.isdisjoint(names_in(step))]:
        # A known result has one producer, but a known operand may have many readers.
        step = max(reversed(linked), key=lambda step: not known.isdisjoint(step.results))
        left.remove(step)
        order.append(step)
        known |= names_in(step)
    return order


def names_in(step: Call) -> set[str]:
    return {name for name in (*step.operands, *step.results) if isinstance(name, str)} - set(PLACEHOLDERS)
