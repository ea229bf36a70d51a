"""Reads rule files, and checks what parsing cannot: whether each rule can fire, alone and among the rest."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hostutil.text_files import read_text
from opgraph.limits import MAX_RULE_FILE_BYTES
from rule_export.language.ast import CLASS_PATTERNS, NEEDS, Condition, OpPattern, Rule
from rule_export.language.diagnostics import Problem, RuleError, Source
from rule_export.language.guard_logic import can_hold, facts_of
from rule_export.language.parser import read_rules
from rule_export.language.printer import format_guard
from rule_export.lint.overlap import overlaps
from rule_export.match.rule_match import speaks_for


@dataclass(frozen=True)
class Report:
    rules: tuple[Rule, ...]
    """Empty if the text does not parse."""
    problems: tuple[Problem, ...]
    """In the order of the text."""

    @property
    def errors(self) -> tuple[Problem, ...]:
        return tuple(problem for problem in self.problems if problem.severity == "error")


def check_file(path: Path) -> Report:
    return check_text(_read(path), str(path))


def check_text(text: str, name: str = "<rules>") -> Report:
    source = Source(text, name)
    try:
        rules = read_rules(source)
    except RuleError as error:
        return Report((), error.problems)
    _report_errors(source, rules)
    for rule, message in overlaps(rules):
        source.report(rule.at, message, "warning")
    return Report(tuple(rules), tuple(source.problems))


def load_rules(path: Path) -> list[Rule]:
    """The rules of a file. Raises `RuleError` if it has errors; warnings are `check_file`'s to give."""
    return require_valid(_read(path), str(path))


def require_valid(text: str, name: str) -> list[Rule]:
    source = Source(text, name)
    rules = read_rules(source)
    _report_errors(source, rules)
    if source.problems:
        raise RuleError(source.problems)
    return rules


def _read(path: Path) -> str:
    return read_text(path, "a rule file", MAX_RULE_FILE_BYTES)


def _report_errors(source: Source, rules: Sequence[Rule]) -> None:
    named: dict[tuple[str, str], Rule] = {}
    for rule in rules:
        if (first := named.setdefault((rule.target, rule.name), rule)) is not rule:
            source.report(rule.at, f"line {first.at.line} has a rule named {rule.name!r} too; rename one")
        if why := _why_no_rewrite(rule):
            source.report(rule.at, why)
        else:
            _report_impossible(source, facts_of(rule.pattern, rule.rewrite), rule.guard)


def _why_no_rewrite(rule: Rule) -> str:
    """Why no match of the pattern can take the rewrite, or "" if some can."""
    matches = isinstance(rule.pattern, OpPattern) or any(speaks_for(rule, each) for each in CLASS_PATTERNS)
    if matches and can_hold(facts_of(rule.pattern, rule.rewrite)):
        return ""
    if rule.rewrite in NEEDS:
        example = "matmul || matmul" if rule.rewrite == "batch" else "conv -> pointwise"
        return f"'{rule.rewrite}' needs {NEEDS[rule.rewrite][1]}; use 'fuse', or a pattern like {example}"
    return "sibling matmuls are not fused but batched; use 'batch'"


def _report_impossible(source: Source, facts: Sequence[Condition], guard: Sequence[Condition]) -> None:
    for at, condition in enumerate(guard):
        stated = [c for c in guard[: at + 1] if c.feature == condition.feature]
        known = [fact for fact in facts if fact.feature == condition.feature]
        if not can_hold(stated):
            cause = f"no sample has {format_guard(stated)}"
        elif not can_hold([*known, *stated]):
            cause = f"every match of the pattern has {format_guard(known)}"
        else:
            continue
        source.report(condition.at, f"the guard can never hold: {cause}; change or drop the condition")
        return
