"""Rule text becomes a syntax tree. Only this module loads lark, and only when it has text to read."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING, Any, Protocol

from opgraph.targets import TARGETS
from rule_export.language.ast import FORMAT_VERSION, Position
from rule_export.language.diagnostics import RuleError, Source, closest, one_of

if TYPE_CHECKING:
    from lark import Lark

MAX_PATTERN_OPS = max(target.limits.max_ops for target in TARGETS.values())

_HEADER = re.compile(r"(?:\s|(?:#|//)[^\n]*)*+format\s+([-+.0-9]{1,60})", re.IGNORECASE)
_WORD = re.compile(r"\w{1,60}|[=!<>|&-]{1,60}|\S")
_PARENTHESIS = re.compile(r'"(?:[^"\\\n]|\\.)*+"?|(?:#|//)[^\n]*|([()])')
_DESCRIPTIONS = {
    "NAME": "a name",
    "RULE_NAME": "a name",
    "NUMBER": "a number",
    "QUANTITY": "a number",
    "STRING": "quoted text",
    "COMPARISON": "a comparison (==, !=, <, <=, >, >=)",
    "LINK": "'->', '||'",
    "$END": "the end of the file",
}


class Syntax(Protocol):
    """A node of the tree. The grammar fixes which of its children are tokens and which are nodes."""

    data: str
    children: list[Any]

    def iter_subtrees(self) -> Iterator[Syntax]: ...


def syntax_tree(source: Source) -> Syntax:
    """Raises `RuleError` at the first syntax error."""
    from lark import UnexpectedCharacters, UnexpectedToken

    # Before parsing, since a newer format may not parse at all.
    if (header := _HEADER.match(source.text)) and header[1] != str(FORMAT_VERSION):
        source.report(
            _position(source.text, header.start(1), len(header[1])),
            f"the file is in format {header[1]}, and this fusemine reads format {FORMAT_VERSION}; "
            "upgrade fusemine",
        )
        raise RuleError(source.problems)
    _check_nesting(source)
    parser: Any = _parser().parse_interactive(source.text)
    try:
        tree: Syntax = parser.resume_parse()
    except (UnexpectedCharacters, UnexpectedToken) as error:
        ended = isinstance(error, UnexpectedToken) and error.token.type == "$END"
        _report_unexpected(source, None if ended else error.pos_in_stream, parser.accepts())
        raise RuleError(source.problems) from None
    return tree


def _check_nesting(source: Source) -> None:
    depth = 0
    for found in _PARENTHESIS.finditer(source.text):
        depth += {"(": 1, ")": -1}.get(found[1], 0)
        if depth > MAX_PATTERN_OPS:
            source.report(
                _position(source.text, found.start(), 1),
                f"parentheses are nested more than {MAX_PATTERN_OPS} deep, and a kernel holds no more ops; "
                "close them, or split the pattern",
            )
            raise RuleError(source.problems)


@cache
def _parser() -> Lark:
    from lark import Lark

    return Lark((files("rule_export.language") / "grammar.lark").read_text(encoding="utf-8"), parser="lalr")


def _report_unexpected(source: Source, offset: int | None, terminals: Collection[str]) -> None:
    expected = sorted({_describe(terminal) for terminal in terminals})
    word = None if offset is None else _WORD.search(source.text, offset)
    if word is None:
        at = _position(source.text, len(source.text.rstrip()), 1)
        source.report(at, f"the file ends too soon; expected {one_of(expected)}")
        return
    if word[0].lower() in ("or", "||") and "'and'" in expected:
        remedy = "a guard joins conditions with 'and' only, so write a rule for each case"
    elif keyword := closest(word[0], [text.strip("'") for text in expected if text.strip("'").isalpha()]):
        remedy = f"did you mean {keyword!r}?"
    else:
        remedy = f"expected {one_of(expected)}"
    source.report(_position(source.text, word.start(), len(word[0])), f"unexpected {word[0]!r}; {remedy}")


def _describe(terminal: str) -> str:
    if terminal in _DESCRIPTIONS:
        return _DESCRIPTIONS[terminal]
    return repr(_parser().get_terminal(terminal).pattern.value.removesuffix(r"\b"))


def _position(text: str, offset: int, length: int) -> Position:
    return Position(text.count("\n", 0, offset) + 1, offset - text.rfind("\n", 0, offset), length)
