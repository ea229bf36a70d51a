"""Rules as text that the parser reads back unchanged."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable

from featurize.features import FEATURES, Value
from rule_export.language.ast import (
    FORMAT_VERSION,
    AttentionPattern,
    Attribute,
    Call,
    Condition,
    Evidence,
    MergePattern,
    Pattern,
    Rule,
)
from rule_export.language.units import format_number, format_quantity


def format_rules(rules: Iterable[Rule]) -> str:
    """A whole rule file."""
    return "\n\n".join([f"format {FORMAT_VERSION}", *map(format_rule, rules)]) + "\n"


def format_rule(rule: Rule) -> str:
    lines = [f"pattern  {format_pattern(rule.pattern)}"]
    if rule.guard:
        lines.append(f"guard    {format_guard(rule.guard)}")
    lines += [f"rewrite  {rule.rewrite}", f"priority {rule.priority}"]
    if rule.evidence:
        lines += _block("evidence", _evidence_lines(rule.evidence))
    return "\n".join(_block(f"rule {_word(rule.name)} for {rule.target}", lines))


def format_pattern(pattern: Pattern) -> str:
    if isinstance(pattern, MergePattern):
        return f"{pattern.first} {'||' if pattern.siblings else '->'} {pattern.second}"
    if isinstance(pattern, AttentionPattern):
        return pattern.key
    return "; ".join(map(_call, pattern.calls))


def format_guard(guard: Iterable[Condition]) -> str:
    return " and ".join(f"{c.feature} {c.comparison} {format_value(c.feature, c.value)}" for c in guard)


def format_value(feature: str, value: Value) -> str:
    return value if isinstance(value, str) else format_quantity(value, FEATURES[feature].unit)


def _block(head: str, lines: list[str]) -> list[str]:
    return [f"{head} {{", *(f"  {line}" for line in lines), "}"]


def _call(call: Call) -> str:
    arguments = [*map(_operand, call.operands), *(f"{key}={_attribute(value)}" for key, value in call.attrs)]
    results = f"{', '.join(call.results)} = " if call.results else ""
    return f"{results}{call.op}({', '.join(arguments)})"


def _operand(operand: Call | str | float) -> str:
    if isinstance(operand, Call):
        return _call(operand)
    return operand if isinstance(operand, str) else format_number(operand)


def _attribute(value: Attribute) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(format_number, value))}]"
    return _word(value) if isinstance(value, str) else format_number(value)


def _word(text: str) -> str:
    return text if re.fullmatch(r"(?!inf$)[A-Za-z_][A-Za-z0-9_]*", text) else json.dumps(text)


def _evidence_lines(evidence: Evidence) -> list[str]:
    gain = f"gain   {format_number(evidence.gain_us)} us"
    if evidence.scales_with:
        gain += f" at {evidence.scales_with} = {format_value(evidence.scales_with, evidence.measured_at)}"
    ranges = [
        f"range  {r.feature} {format_value(r.feature, r.low)} .. {format_value(r.feature, r.high)}"
        f" weight {format_number(r.weight)}"
        for r in evidence.ranges
    ]
    lines = [f"device {json.dumps(evidence.device)}", f"labels {evidence.labels}"]
    lines += [f"types  {', '.join(evidence.types)}", gain] if evidence.types else [gain]
    if any(peaks := (evidence.unfused_peak_bytes, evidence.fused_peak_bytes)):
        lines.append(f"peak   {' to '.join(format_quantity(size, 'bytes') for size in peaks)}")
    return [*lines, *ranges, *([f"note   {json.dumps(evidence.note)}"] if evidence.note else [])]
