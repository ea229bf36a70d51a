"""Rules as JSON, with what it takes to compute their guards. `rules.schema.json` describes it."""

from __future__ import annotations

import json
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from featurize.features import FEATURES, features_of
from opgraph.fusion.sample import sample_of
from opgraph.onnx_io.importer import load
from opgraph.ops.table import OPS
from rule_export.exporters.json.feature_source import definitions_of
from rule_export.language.ast import (
    NEEDS,
    PLACEHOLDERS,
    AttentionPattern,
    Attribute,
    Call,
    Condition,
    MergePattern,
    Pattern,
    Rule,
)
from rule_export.language.printer import format_rule
from rule_export.language.units import format_number
from rule_export.match.rule_match import MAX_MATCH_COST, measured_types

JSON_VERSION = 1
SCHEMA = Path(__file__).parents[2] / "rules.schema.json"
_EXAMPLES = Path(__file__).with_name("examples")


def format_json(rules: Sequence[Rule]) -> str:
    used = {name for rule in rules for name in features_used(rule)}
    names = [name for name in FEATURES if name in used]
    formulas, terms = definitions_of(names)
    document = {
        "format": "fusemine-rules",
        "version": JSON_VERSION,
        "max_match_cost": MAX_MATCH_COST,
        "rules": [_rule(rule) for rule in rules],
        "features": {name: _feature(name, formulas.get(name)) for name in names},
        "terms": terms,
        "ops": {
            name: {"class": op.kind, "cost": op.cost, "operands": op.operands, "commutative": op.commutative}
            for name, op in OPS.items()
            if rules
        },
        "examples": list(_examples(names)) if names else [],
    }
    return json.dumps(document, indent=2, allow_nan=False) + "\n"


def features_used(rule: Rule) -> list[str]:
    evidence = rule.evidence
    measured = [evidence.scales_with, *(r.feature for r in evidence.ranges)] if evidence else []
    measured += ["dtype"] * bool(measured_types(rule))
    return [*(condition.feature for condition in (*rule.guard, *_needs(rule))), *filter(None, measured)]


def _needs(rule: Rule) -> list[Condition]:
    return [NEEDS[rule.rewrite][0]] if rule.rewrite in NEEDS else []


def _feature(name: str, formula: str | None) -> dict[str, Any]:
    feature = FEATURES[name]
    choices = {"choices": feature.choices} if feature.choices else {}
    return {"unit": feature.unit, "meaning": feature.meaning, **choices, "formula": formula}


def _examples(names: Collection[str]) -> Iterator[dict[str, Any]]:
    """A file's first line lists its parts, each by the first results of its ops."""
    for path in sorted(_EXAMPLES.glob("*.onnxtxt")):
        first, *model = path.read_text(encoding="utf-8").splitlines()
        graph, parts = load(path).graph, json.loads(first.removeprefix("# parts"))
        features = features_of(
            sample_of(graph, [[graph.producer[value] for value in part] for part in parts])
        )
        yield {
            "name": path.stem,
            "model": model,
            "parts": parts,
            "features": {name: features[name] for name in names},
        }


def _rule(rule: Rule) -> dict[str, Any]:
    return {
        "id": rule.id,
        "name": rule.name,
        "target": rule.target,
        "pattern": _pattern(rule.pattern),
        "guard": list(map(_condition, rule.guard)),
        "rewrite": rule.rewrite,
        "needs": list(map(_condition, _needs(rule))),
        "priority": rule.priority,
        "evidence": asdict(rule.evidence) if rule.evidence else None,
        "text": format_rule(rule),
    }


def _condition(condition: Condition) -> dict[str, Any]:
    return {"feature": condition.feature, "comparison": condition.comparison, "value": condition.value}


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
