"""A rule as an entry of a module's `LIBRARY`."""

from __future__ import annotations

import json
import keyword
import math
from collections.abc import Sequence
from dataclasses import replace

from featurize.features import FEATURES, Value
from rule_export.exporters.module.layout import comment, enclosed, filled, literal_words
from rule_export.language.ast import Call, Condition, Evidence, OpPattern, Pattern, Rule
from rule_export.language.printer import format_pattern
from rule_export.language.units import format_number, format_quantity
from rule_export.match.rule_match import measured_types

_INDENT, _HANGING = 4, 9


def format_entry(rule: Rule, rule_id: str, default_target: str, note: str) -> list[str]:
    """`rule_id` is that of the rule as approved, of which `rule` may be a wider form."""
    head = [
        *literal_words(rule.name, "Rule(", ","),
        *literal_words(_pattern(rule.pattern), after=","),
        f'"{rule.rewrite}",',
    ]
    tags = [f"priority={rule.priority},", f'id="{rule_id}",']
    tags += [f'target="{rule.target}",'] * (rule.target != default_target)
    # The guard starts a line, so that the eye finds it. The tags that fit go before it.
    while tags and len(filled([*head, tags[0]], _INDENT, _HANGING)) == len(filled(head, _INDENT, _HANGING)):
        head.append(tags.pop(0))
    rest = [
        *_guard(rule.guard, measured_types(rule)),
        *tags,
        *(_evidence(rule.evidence) if rule.evidence else ()),
    ]
    first, second = (head, enclosed(rest, "", "),")) if rest else (enclosed(head, "", "),"), [])
    return [*comment(note, _INDENT), *filled(first, _INDENT, _HANGING), *filled(second, _HANGING, _HANGING)]


def _guard(guard: Sequence[Condition], types: Sequence[str]) -> list[str]:
    words = [f"and m.{c.feature} {c.comparison} {_value(c.feature, c.value)}" for c in guard]
    if types and not any(Condition("dtype", "==", dtype) in guard for dtype in types):
        listed = ", ".join(map(json.dumps, types))
        words.append(f"and m.dtype in ({listed})" if types[1:] else f"and m.dtype == {listed}")
    return words and enclosed([words[0].removeprefix("and "), *words[1:]], "guard=lambda m: ", ",")


def _evidence(evidence: Evidence) -> list[str]:
    feature = evidence.scales_with
    size = _value(feature, evidence.measured_at) if feature else 1
    gain = f'gain=({_number(evidence.gain_us)}, "{feature}", {size})'
    ranges = [
        f'"{r.feature}": ({_value(r.feature, r.low)}, {_value(r.feature, r.high)}, {_number(r.weight)}),'
        for r in evidence.ranges
    ]
    return [f"labels={evidence.labels},", f"{gain},", *(ranges and enclosed(ranges, "measured={", "},"))]


def _value(feature: str, value: Value) -> str:
    if isinstance(value, str):
        return json.dumps(value)
    number, _, unit = format_quantity(
        value, FEATURES[feature].unit if math.isfinite(value) else ""
    ).partition(" ")
    return f"{number} * {unit}" if unit not in ("", "B") else _number(value)


def _number(number: float) -> str:
    return format_number(number).replace("inf", "1e999")


def _pattern(pattern: Pattern) -> str:
    """As in a rule file, but for what Python would not parse."""
    return "; ".join(map(_call, pattern.calls)) if isinstance(pattern, OpPattern) else format_pattern(pattern)


def _call(call: Call | str | float) -> str:
    if isinstance(call, str):
        return call + "_" * keyword.iskeyword(call.rstrip("_"))
    if not isinstance(call, Call):
        return _number(call)
    if call.results:
        return f"{', '.join(map(_call, call.results))} = {_call(replace(call, results=()))}"
    attrs = (f"{key}={_attribute(value)}" for key, value in call.attrs)
    return f"{call.op}({', '.join([*map(_call, call.operands), *attrs])})"


def _attribute(value: float | str | tuple[float, ...]) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_number, value))}]"
    return ascii(value) if isinstance(value, str) else _number(value)
