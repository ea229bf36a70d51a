"""What is wrong with a rule file, and where."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hostutil.errors import FusemineError
from opgraph.targets import TARGETS
from rule_export.language.ast import Position

if TYPE_CHECKING:
    from lark import Token

_MAX_LISTED = 8
_CONTEXT_COLUMNS = 100
_MAX_ERRORS = 100
_LONGEST_WORD = 60


@dataclass(frozen=True)
class Problem:
    severity: str
    """`error`, which makes the file unusable, or `warning`."""
    message: str
    source: str
    line: int
    column: int
    excerpt: str
    """The line, with carets under it."""

    def __str__(self) -> str:
        label = "warning: " if self.severity == "warning" else ""
        return f"{self.source}:{self.line}:{self.column}: {label}{self.message}\n{self.excerpt}"


class RuleError(FusemineError):
    def __init__(self, problems: Sequence[Problem]) -> None:
        super().__init__("\n".join(map(str, problems)))
        self.problems = tuple(problems)


class Source:
    """A rule file's text, and the problems found in it so far."""

    def __init__(self, text: str, name: str) -> None:
        self.text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
        self.name = name
        self._lines = self.text.split("\n")
        self._problems: list[Problem] = []
        self._errors = 0

    @property
    def problems(self) -> list[Problem]:
        return sorted(self._problems, key=lambda problem: (problem.line, problem.column))

    def report(self, where: Position | Token, message: str, severity: str = "error") -> None:
        if severity == "error":
            self._errors += 1
            if self._errors > _MAX_ERRORS:
                return
            if self._errors == _MAX_ERRORS:
                message += f" (only the first {_MAX_ERRORS} errors are shown)"
        at = where if isinstance(where, Position) else position_of(where)
        start = max(at.column - 1 - _CONTEXT_COLUMNS, 0)
        line = self._lines[at.line - 1][start : at.column + _CONTEXT_COLUMNS]
        # One space for a tab or a control character keeps the carets in line, and the terminal safe.
        shown = "".join(char if char.isprintable() else " " for char in line).rstrip()
        carets = " " * (at.column - 1 - start) + "^" * min(at.length, _CONTEXT_COLUMNS)
        self._problems.append(
            Problem(severity, message, self.name, at.line, at.column, f"  {shown}\n  {carets}")
        )

    def spelled(self, word: Token, what: str, known: Collection[str]) -> Token:
        """`word` in the letter case of `known`. If it is none of them, that is reported."""
        if len(found := spellings(word, known)) == 1:
            return word.update(value=found[0])
        if found:
            self.report(
                word, f"{str(word)!r} could be {one_of(list(map(repr, found)))}; write it as one of them"
            )
        elif self._errors < _MAX_ERRORS:
            self.report(word, f"unknown {what} {word[:_LONGEST_WORD]!r}; {advice(word, known)}")
        return word


def spellings(word: str, known: Collection[str]) -> list[str]:
    """`word` if it is known, or else the known words that differ from it only in letter case."""
    return [str(word)] if word in known else [name for name in known if name.lower() == word.lower()]


def position_of(token: Token) -> Position:
    return Position(token.line or 1, token.column or 1, len(token))


def closest(word: str, known: Collection[str]) -> str | None:
    by_lower_case = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word[:_LONGEST_WORD].lower(), by_lower_case, n=1)
    return by_lower_case[close[0]] if close else None


def advice(word: str, known: Collection[str]) -> str:
    # Among targets the closest may be the wrong one: 'gpu' is nearer to 'cpu' than to 'cuda'.
    if len(known) != 2 and set(known) != set(TARGETS) and (suggestion := closest(word, known)):
        return f"did you mean {suggestion!r}?"
    if not known:
        return "leave it out"
    return f"use {one_of(list(known))}" if len(known) <= _MAX_LISTED else "see docs/rules.md for the list"


def one_of(words: Sequence[str]) -> str:
    return " or ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
