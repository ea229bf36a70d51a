"""The formats that rules are exported in."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from featurize.registry import FEATURES
from opgraph.errors import FusemineError
from rule_export.library import write_atomically
from rule_export.matching import MAX_MATCH_COST
from rule_export.printer import format_rule, format_rules
from rule_export.rules import PLACEHOLDERS, AttentionPattern, Attribute, Call, MergePattern, Pattern, Rule
from rule_export.units import format_number

JSON_VERSION = 1


def format_json(rules: Sequence[Rule]) -> str:
    used = {name for rule in rules for name in _features_used(rule)}
    document = {
        "format": "fusemine-rules",
        "version": JSON_VERSION,
        "max_match_cost": MAX_MATCH_COST,
        "features": {
            name: {"unit": f.unit, "meaning": f.meaning, **({"choices": f.choices} if f.choices else {})}
            for name, f in FEATURES.items()
            if name in used
        },
        "rules": [_rule(rule) for rule in rules],
    }
    return json.dumps(document, indent=2, allow_nan=False) + "\n"


EXPORTERS: Mapping[str, Callable[[Sequence[Rule]], str]] = {"rules": format_rules, "json": format_json}


def export(rules: Sequence[Rule], format_name: str, path: Path) -> None:
    if format_name not in EXPORTERS:
        raise FusemineError(f"unknown export format {format_name!r}; use {' or '.join(EXPORTERS)}")
    if path.is_dir():
        raise FusemineError(f"{path}: is a folder; give the name of a file to write")
    try:
        write_atomically(path, EXPORTERS[format_name](rules))
    except OSError as error:
        raise FusemineError(f"{path}: cannot write it: {error.strerror}; choose another path") from error


def _features_used(rule: Rule) -> list[str]:
    measured = (
        [rule.evidence.scales_with, *(r.feature for r in rule.evidence.ranges)] if rule.evidence else []
    )
    return [*(condition.feature for condition in rule.guard), *measured]


def _rule(rule: Rule) -> dict[str, Any]:
    return {
        "id": rule.id,
        "name": rule.name,
        "target": rule.target,
        "pattern": _pattern(rule.pattern),
        "guard": [{"feature": c.feature, "comparison": c.comparison, "value": c.value} for c in rule.guard],
        "rewrite": rule.rewrite,
        "priority": rule.priority,
        "evidence": asdict(rule.evidence) if rule.evidence else None,
        "text": format_rule(rule),
    }


def _pattern(pattern: Pattern) -> dict[str, Any]:
    if isinstance(pattern, MergePattern):
        return {
            "kind": "siblings" if pattern.siblings else "merge",
            "classes": [pattern.first, pattern.second],
        }
    if isinstance(pattern, AttentionPattern):
        return {"kind": "attention"}
    steps = [
        {
            "op": step.op,
            "operands": [_operand(operand) for operand in step.operands],
            "attributes": {key: _spelled(value) for key, value in step.attrs},
            "results": step.results,
        }
        for step in pattern.steps
    ]
    return {"kind": "ops", "ops": steps}


def _operand(operand: Call | str | float) -> dict[str, Any]:
    if isinstance(operand, float):
        return {"constant": _spelled(operand)}
    return {"placeholder" if operand in PLACEHOLDERS else "value": operand}


def _spelled(value: Attribute) -> Any:
    """JSON has no infinity, so that goes as the text "inf" or "-inf"."""
    if isinstance(value, tuple):
        return [_spelled(item) for item in value]
    return format_number(value) if isinstance(value, float) and math.isinf(value) else value
