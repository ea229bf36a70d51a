"""Rule text becomes rules. Every unknown name, wrong type and wrong unit is reported at once."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable
from fractions import Fraction
from string import ascii_letters
from typing import TYPE_CHECKING

from featurize.features import FEATURES
from opgraph.limits import MAX_CONDITIONS, MAX_RULES
from opgraph.targets import TARGETS
from rule_export.language.ast import DEFAULT_PRIORITY, REWRITES, Condition, Evidence, Range, Rule
from rule_export.language.diagnostics import RuleError, Source, advice, position_of, spellings
from rule_export.language.pattern_parser import read_pattern
from rule_export.language.syntax import syntax_tree
from rule_export.language.units import UNITS

if TYPE_CHECKING:
    from lark import Token

    from rule_export.language.syntax import Syntax


def parse_rules(text: str, source: str = "<rules>") -> list[Rule]:
    """Raises `RuleError`, whose messages call the text `source`. For a file, use `check.load_rules`."""
    return read_rules(Source(text, source))


def read_rules(source: Source) -> list[Rule]:
    _, *trees = syntax_tree(source).children
    if len(trees) > MAX_RULES:
        source.report(trees[MAX_RULES].children[0], f"a file holds at most {MAX_RULES:,} rules; split it")
        raise RuleError(source.problems)
    rules = [_rule(source, tree) for tree in trees]
    if source.problems:
        raise RuleError(source.problems)
    return [rule for rule in rules if rule]


def _rule(source: Source, tree: Syntax) -> Rule | None:
    name, target, *rest = tree.children
    target = source.spelled(target, "target", TARGETS)
    clauses = _once_each(source, rest)
    if missing := [word for word in ("pattern", "rewrite") if word not in clauses]:
        source.report(name, f"the rule has no '{missing[0]}' line; add one")
        return None
    rewrite = source.spelled(clauses["rewrite"].children[1], "rewrite", REWRITES)
    conditions = clauses["guard"].children[1:] if "guard" in clauses else []
    if len(conditions) > MAX_CONDITIONS:
        source.report(name, f"its guard has more than {MAX_CONDITIONS} conditions, which is the limit")
        return None
    return Rule(
        json.loads(name) if name.type == "STRING" else str(name),
        str(target),
        read_pattern(source, clauses["pattern"]),
        tuple(_condition(source, condition) for condition in conditions),
        str(rewrite),
        _whole(source, clauses["priority"], most=100) if "priority" in clauses else DEFAULT_PRIORITY,
        _evidence(source, clauses["evidence"]) if "evidence" in clauses else None,
        position_of(name),
    )


def _once_each(source: Source, clauses: Iterable[Syntax]) -> dict[str, Syntax]:
    found: dict[str, Syntax] = {}
    for clause in clauses:
        keyword = clause.children[0]
        if found.setdefault(keyword.lower(), clause) is not clause:
            source.report(keyword, f"'{keyword}' is given twice; keep one")
    return found


def _whole(source: Source, clause: Syntax, most: int) -> int:
    keyword, token = clause.children
    if (number := float(token)).is_integer() and 0 <= number <= most:
        return int(number)
    source.report(token, f"{keyword} takes a whole number from 0 to {most:,}")
    return 0


def _condition(source: Source, tree: Syntax) -> Condition:
    name, comparison, value = tree.children
    number = 0.0
    name = source.spelled(name, "feature", FEATURES)
    if feature := FEATURES.get(name):
        if feature.choices:
            value = source.spelled(value, name, feature.choices)
            if comparison not in ("==", "!="):
                source.report(comparison, f"'{name}' has no order; use == or !=")
            return Condition(str(name), str(comparison), str(value), position_of(name))
        if value.type == "NAME":
            source.report(value, f"'{name}' is a number, and '{value}' is not; compare it with a number")
        else:
            number = _quantity(source, value, name, feature.unit)
    return Condition(str(name), str(comparison), number, position_of(name))


def _quantity(source: Source, token: Token, what: str, unit: str) -> float:
    digits = token.rstrip(f"{ascii_letters}%")
    spelling, sizes = token[len(digits) :], UNITS.get(unit, {})
    spelling = next(iter(spellings(spelling, sizes)), spelling)
    if spelling and spelling not in sizes:
        source.report(token, f"'{spelling}' is not a unit of {what}; {advice(spelling, sizes)}")
        return 0.0
    size = sizes.get(spelling, Fraction(1))
    if not math.isfinite(float(digits) * size):
        source.report(token, "the number is too large; write a smaller one")
        return 0.0
    # In decimal, so that 7% and 0.07 are one number, and give one id.
    return float(Fraction(repr(float(digits))) * size)


def _evidence(source: Source, tree: Syntax) -> Evidence:
    lines = tree.children[1:]
    clauses = _once_each(source, (line for line in lines if line.data != "range"))
    gain_us, scales_with, measured_at = _gain(source, clauses["gain"]) if "gain" in clauses else (0, "", 1)
    unfused_peak, fused_peak = _peaks(source, clauses["peak"]) if "peak" in clauses else (0, 0)
    return Evidence(
        json.loads(clauses["device"].children[1]) if "device" in clauses else "",
        _whole(source, clauses["labels"], most=10**12) if "labels" in clauses else 0,
        gain_us,
        scales_with,
        measured_at,
        tuple(_range(source, line) for line in lines if line.data == "range"),
        unfused_peak,
        fused_peak,
        json.loads(clauses["note"].children[1]) if "note" in clauses else "",
        _types(source, clauses["types"]) if "types" in clauses else (),
    )


def _types(source: Source, tree: Syntax) -> tuple[str, ...]:
    return tuple(str(source.spelled(name, "dtype", FEATURES["dtype"].choices)) for name in tree.children[1:])


def _peaks(source: Source, tree: Syntax) -> list[int]:
    sizes = []
    for token in tree.children[1:]:
        sizes.append(round(_quantity(source, token, "peak", "bytes")))
        if sizes[-1] < 0:
            source.report(token, "peak memory is never negative")
    return sizes


def _gain(source: Source, tree: Syntax) -> tuple[float, str, float]:
    _, time, *scale = tree.children
    gain_us = _quantity(source, time, "gain", "time")
    if not scale:
        return gain_us, "", 1
    name, size = source.spelled(scale[0], "feature", FEATURES), scale[1]
    if (measured_at := _measured(source, name, size)) == 0:
        source.report(size, "a gain cannot be scaled from 0; give the size that it was measured at")
    return gain_us, str(name), measured_at


def _range(source: Source, tree: Syntax) -> Range:
    _, name, low, high, *weight = tree.children
    name = source.spelled(name, "feature", FEATURES)
    importance = float(weight[0]) if weight else 1
    if not 0 <= importance < math.inf:
        source.report(weight[0], "a weight is a finite number, 0 or more")
    if not _is_numeric(source, name):
        return Range(str(name), 0, 0)
    measured = Range(str(name), _measured(source, name, low), _measured(source, name, high), importance)
    if measured.low > measured.high:
        source.report(low, "the range is empty; put its lower end first")
    return measured


def _measured(source: Source, name: Token, token: Token) -> float:
    if not _is_numeric(source, name):
        return math.nan
    if (number := _quantity(source, token, name, FEATURES[name].unit)) < 0:
        source.report(token, f"'{name}' is never negative")
    return number


def _is_numeric(source: Source, name: Token) -> bool:
    if name not in FEATURES:
        return False
    if FEATURES[name].choices:
        source.report(name, f"'{name}' is not a number; put it in the guard")
    return not FEATURES[name].choices
