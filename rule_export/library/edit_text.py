"""Changes the library's text as a person would: rule by rule, leaving all other lines as they are."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import pairwise

from rule_export.language.ast import Rule
from rule_export.language.diagnostics import RuleError
from rule_export.language.printer import format_rule, format_rules
from rule_export.lint.check import require_valid

_MARK = "# revoked starter rule: "
_MARK_LINE = re.compile(rf"^{_MARK}([0-9a-f]+)[ \t]*(?:\n|\Z)", re.MULTILINE)


def revoked_starters(text: str) -> set[str]:
    """The ids of the starter rules that the library switches off."""
    return set(_MARK_LINE.findall(text))


def edited(
    text: str, name: str, add: Iterable[Rule], remove: Collection[str], revoke_starters: Collection[str] = ()
) -> str:
    """New rules go in by target and name, so that two branches seldom change the same lines."""
    bare = _MARK_LINE.sub("", text)
    require_valid(text, name)
    before = require_valid(bare, name)
    after = [rule for rule in before if rule.id not in remove]
    new = _named_apart(add, after)
    marks = (revoked_starters(text) | {*revoke_starters}) - {rule.id for rule in new}
    if (after, new, marks) == (before, [], revoked_starters(text)):
        return text
    for rule in new:
        after.insert(next((at for at, r in enumerate(after) if _place(r) > _place(rule)), len(after)), rule)
    head, *pieces = _pieces(bare, before)
    written = dict(zip(map(_place, before), pieces, strict=True)) | {_place(r): format_rule(r) for r in new}
    marked = "\n".join(f"{_MARK}{rule_id}" for rule_id in sorted(marks))
    kept = _joined(head.strip() or format_rules([]), marked, *(written[_place(rule)] for rule in after))
    try:
        if require_valid(kept, name) == after:
            return kept
    except RuleError:
        pass
    # Rules share lines, so no line belongs to just one of them.
    plain = _joined(format_rules([]), marked, *map(format_rule, after))
    require_valid(plain, name)
    return plain


def _place(rule: Rule) -> tuple[str, str]:
    return rule.target, rule.name


def _named_apart(added: Iterable[Rule], present: Sequence[Rule]) -> list[Rule]:
    """Two discoveries may give different rules one name. The later then carries its id as well."""
    ids, taken = {rule.id for rule in present}, set(map(_place, present))
    named = []
    for rule in sorted({rule.id: rule for rule in added if rule.id not in ids}.values(), key=lambda r: r.id):
        named.append(replace(rule, name=f"{rule.name}_{rule.id}") if _place(rule) in taken else rule)
        taken.add(_place(named[-1]))
    return named


def _pieces(text: str, rules: Sequence[Rule]) -> list[str]:
    """What comes before the first rule, and then each rule with the comment that stands right above it."""
    lines = text.split("\n")
    starts = []
    for rule in rules:
        start = rule.at.line - 1
        while start > 0 and lines[start - 1].lstrip().startswith(("#", "//")):
            start -= 1
        starts.append(start)
    return ["\n".join(lines[start:end]) for start, end in pairwise([0, *starts, len(lines)])]


def _joined(*pieces: str) -> str:
    return "\n\n".join(piece.strip("\n") for piece in pieces if piece.strip()) + "\n"
