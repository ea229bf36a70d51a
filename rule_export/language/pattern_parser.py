"""A pattern's syntax tree becomes a pattern, checked against the op table."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from opgraph.ops.resize import ROUNDINGS, SOURCES
from opgraph.ops.table import ACTIVATIONS, OPS
from opgraph.ops.tensors import ANY_DTYPE, DTYPES
from opgraph.targets import TARGETS
from opgraph.type_inference import OWN_DTYPES
from rule_export.language.ast import (
    ANYTHING,
    CLASSES,
    OP_CLASSES,
    PLACEHOLDERS,
    AttentionPattern,
    Attribute,
    Call,
    MergePattern,
    OpPattern,
    Pattern,
    connected_steps,
)
from rule_export.language.diagnostics import RuleError, Source, spellings
from rule_export.language.syntax import MAX_PATTERN_OPS

if TYPE_CHECKING:
    from lark import Token

    from rule_export.language.syntax import Syntax

_MAX_OPERANDS = max(target.limits.max_buffers for target in TARGETS.values())
_WORD_ATTRIBUTES = {
    "to": tuple(DTYPES),
    "approximate": ("none", "tanh"),
    "activation": ("", *ACTIVATIONS),
    "mode": ("nearest", "linear"),
    "coordinates": tuple(SOURCES),
    "rounding": tuple(ROUNDINGS),
}


def read_pattern(source: Source, clause: Syntax) -> Pattern:
    keyword, *statements = clause.children
    if statements[0].data == "merge":
        first, link, second = statements[0].children
        first, second = (source.spelled(word, "class", CLASSES) for word in (first, second))
        return MergePattern(str(first), str(second), siblings=link == "||")
    if statements[0].data == "whole":
        [word] = statements[0].children
        if word.lower() != "attention":
            example = f"{word}(x)" if word in (*OPS, *OP_CLASSES) else "Exp(x)"
            source.report(word, f"only 'attention' is a pattern by itself; write A -> B, A || B or {example}")
        return AttentionPattern()
    if (count := sum(tree.data == "call" for tree in clause.iter_subtrees())) > MAX_PATTERN_OPS:
        source.report(keyword, f"the pattern has {count} ops, and a kernel holds {MAX_PATTERN_OPS}; split it")
        raise RuleError(source.problems)
    reader = _CallReader(source)
    pattern = OpPattern(tuple(map(reader.statement, statements)))
    if reader.well_named and len(connected_steps(pattern)) < len(pattern.steps):
        source.report(keyword, "the pattern's ops are not connected; let them share a named value")
    return pattern


class _CallReader:
    def __init__(self, source: Source) -> None:
        self.well_named = True
        self._source = source
        self._dtypes: dict[str, frozenset[str]] = {}
        """What each value that is named so far may be."""

    def statement(self, tree: Syntax) -> Call:
        *names, body = tree.children
        call = self._call(body, tuple(map(str, names)))
        for name in (name for name in names if name != ANYTHING):
            if name in self._dtypes or name.lower() in PLACEHOLDERS:
                self._source.report(
                    name, f"'{name}' is in use already; name a result once, before it is read"
                )
                self.well_named = False
            self._dtypes[name] = _result_dtypes(call)
        op = OPS.get(call.op)
        most = 2 if op and "skip" in op.operands else 1
        if op and call.op != "Split" and len(names) > most:
            self._source.report(names[most], f"{call.op} gives {_counted(most, 'result')}, not {len(names)}")
        return call

    def _call(self, tree: Syntax, results: tuple[str, ...] = ()) -> Call:
        op, *arguments = tree.children
        given: list[Any] = [a for a in arguments if isinstance(a, str) or a.data == "call"]
        settings = [a for a in arguments if not isinstance(a, str) and a.data == "attribute"]
        operands = tuple(map(self._operand, given))
        if op.lower() == "attention":
            self._source.report(
                op, "attention is several ops; write it alone, or as a class: attention -> layout"
            )
            return Call(str(op), operands, (), results)
        op = self._source.spelled(op, "op", _meant(op, len(operands), bool(settings)))
        if len(operands) > _MAX_OPERANDS:
            self._source.report(op, f"it has {len(operands)} operands, and a kernel takes {_MAX_OPERANDS}")
            raise RuleError(self._source.problems)
        if op not in OPS and op not in OP_CLASSES:
            return Call(str(op), operands, (), results)
        if op in OPS:
            self._check_operands(op, operands)
        return Call(str(op), operands, self._attributes(op, settings), results)

    def _operand(self, argument: Syntax | Token) -> Call | str | float:
        if not isinstance(argument, str):
            return self._call(argument)
        if argument.type == "NUMBER":
            return float(argument)
        name = argument.lower() if argument.lower() in PLACEHOLDERS else str(argument)
        self._dtypes.setdefault(name, ANY_DTYPE)
        return name

    def _check_operands(self, word: Token, operands: Sequence[Call | str | float]) -> None:
        op = OPS[word]
        if op.kind == "view":
            self._source.report(word, f"{word} is a view, and patterns see through views; leave it out")
        names = ("xs",) * max(len(operands), 1) if op.operands == ("*xs",) else op.operands
        if not len(names) - len(op.omitted) <= len(operands) <= len(names):
            signature = ", ".join(f"[{name}]" if name in op.omitted else name for name in op.operands)
            found = _counted(len(operands), "operand")
            self._source.report(word, f"{word} takes ({signature}), and is given {found}")
        for name, operand in zip(names, operands, strict=False):
            allowed = OWN_DTYPES.get(name, op.dtypes)
            if allowed.isdisjoint(dtypes := self._operand_dtypes(operand)):
                wanted, found = ("/".join(sorted(side)) for side in (allowed, dtypes))
                self._source.report(word, f"{word}'s operand '{name}' must be {wanted}, and is {found}")

    def _operand_dtypes(self, operand: Call | str | float) -> frozenset[str]:
        if isinstance(operand, Call):
            return _result_dtypes(operand)
        return self._dtypes[operand] if isinstance(operand, str) else ANY_DTYPE

    def _attributes(self, op: Token, settings: Sequence[Syntax]) -> tuple[tuple[str, Attribute], ...]:
        attrs: dict[str, Attribute] = {}
        known = OPS[op].attrs if op in OPS else {}
        for key, value in (setting.children for setting in settings):
            key = self._source.spelled(key, f"{op} attribute", known)
            if key in attrs:
                self._source.report(key, f"'{key}' is given twice; keep one")
            elif key in known:
                attrs[str(key)] = self._attribute(key, value)
        return tuple(attrs.items())

    def _attribute(self, key: Token, value: Syntax | Token) -> Attribute:
        if isinstance(value, str) and value.type != "NUMBER":
            word = value.update(value=json.loads(value)) if value.type == "STRING" else value
            if key in _WORD_ATTRIBUTES:
                word = self._source.spelled(word, f"value of {key}", _WORD_ATTRIBUTES[key])
            else:
                self._source.report(value, f"'{key}' takes numbers, not a word")
            return str(word)
        if key in _WORD_ATTRIBUTES:
            self._source.report(
                key, f"'{key}' takes a word: {', '.join(filter(None, _WORD_ATTRIBUTES[key]))}"
            )
        return float(value) if isinstance(value, str) else tuple(map(float, value.children))


def _meant(word: str, operands: int, has_attributes: bool) -> list[str]:
    """The words to look for `word` among. `CONV` may be the op `Conv` or the class `conv`."""
    known = [*OPS, *OP_CLASSES]
    if len(found := spellings(word, known)) == 2:
        op = OPS[found[0]]
        if has_attributes:
            return found[:1]
        if operands < len(op.operands) - len(op.omitted):
            return found[1:]
    return known


def _result_dtypes(call: Call) -> frozenset[str]:
    if call.op not in OPS:
        return ANY_DTYPE
    if OPS[call.op].gives_bool:
        return frozenset({"bool"})
    unnamed = ANY_DTYPE if "to" in OPS[call.op].attrs else OPS[call.op].dtypes
    return ANY_DTYPE.intersection([dict(call.attrs).get("to")]) or unnamed


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
