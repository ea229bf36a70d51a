"""Turns an op's formula into expressions over the primitives."""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any, Protocol

from kernelgen.ir.indices import Var
from kernelgen.ir.loop_nest import KINDS, TOTALS, Expr, constant, make
from opgraph.ops.dims import Dim

PRIMITIVE_COSTS = {
    "add": 1, "sub": 1, "mul": 1, "div": 6, "fma": 1, "neg": 1, "abs": 1, "min": 2, "max": 2, "peak": 1,
    "sqrt": 8, "floor": 1, "ceil": 1, "rint": 1, "pow": 200,
    "exp": 16, "exp_negative": 12, "log": 24, "log1p": 32, "sin": 20, "cos": 20,
    "erf": 20, "tanh": 18, "sigmoid": 18,
    "lt": 1, "le": 1, "eq": 1, "ne": 1, "and": 1, "or": 1, "not": 1, "where": 1,
    "to_float": 1, "to_int": 1, "to_long": 2, "to_bool": 1,
    "round_f16": 2, "round_bf16": 5, "round_i8": 2, "round_u8": 1,
}  # fmt: skip
"""What each target must render, with a rough count of vector instructions.

`min` and `max` pass NaN on. `exp_negative` is exp for arguments up to 0, and may flush a denormal
result. `to_K` converts from any other kind, and `round_T` keeps what the element type T would.
Formulas may also call `sum`, `count`, `cast`, `row_mean` and the keys of `TOTALS`.
"""

_OPERATORS: dict[type, str] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.BitAnd: "and", ast.BitOr: "or",
    ast.USub: "neg", ast.Invert: "not",
    ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne",
}  # fmt: skip
_LARGEST_UNROLLED_POWER = 8


class Place(Protocol):
    """One element of a node's loops."""

    def operand(self, name: str) -> list[Expr]:
        """That operand's element here; for `xs`, every operand's."""

    def total(self, op: str, body: Callable[[Place], Expr]) -> Expr:
        """`body`, reduced over this element's row."""

    def row_length(self) -> Expr: ...


@cache
def _parse(formula: str) -> tuple[dict[str, ast.expr], list[ast.expr]]:
    *steps, last = ast.parse(formula).body
    assert isinstance(last, ast.Expr)
    named = {ast.unparse(step.targets[0]): step.value for step in steps if isinstance(step, ast.Assign)}
    return named, last.value.elts if isinstance(last.value, ast.Tuple) else [last.value]


@dataclass(frozen=True)
class Formula:
    text: str
    attrs: Mapping[str, Any]
    kind: str
    """What the formula's own numbers are."""

    def result(self, slot: int, place: Place) -> Expr:
        return self._one(_parse(self.text)[1][slot], place)

    def _one(self, tree: ast.expr, place: Place) -> Expr:
        [expr] = self._all([tree], place)
        return expr

    def _all(self, trees: list[ast.expr], place: Place) -> list[Expr]:
        return [expr for tree in trees for expr in self._read(tree, place)]

    def _read(self, tree: ast.expr, place: Place) -> list[Expr]:
        match tree:
            case ast.Constant(int(number) | float(number)):
                return [constant(number, self.kind)]
            case ast.Name(name) | ast.Starred(ast.Name(name)):
                if step := _parse(self.text)[0].get(name):
                    return self._read(step, place)
                return [constant(self.attrs[name], self.kind)] if name in self.attrs else place.operand(name)
            case ast.IfExp(ast.Compare(ast.Name(name), [ast.Eq()], [ast.Constant(choice)]), chosen, other):
                return self._read(chosen if self.attrs[name] == choice else other, place)
            case ast.UnaryOp(operator, operand):
                return [primitive(_OPERATORS[type(operator)], self._one(operand, place))]
            case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
                return [primitive(_OPERATORS[type(operator)], *self._all([left, right], place))]
            case ast.Call(ast.Name(name), args):
                return [self._call(name, args, place)]
        raise SyntaxError(f"a formula cannot hold {ast.unparse(tree)}")

    def _call(self, name: str, trees: list[ast.expr], place: Place) -> Expr:
        if name == "row_mean":
            return primitive("div", self._call("row_sum", trees, place), place.row_length())
        if name == "dot":
            # Not `primitive`, which would drop a factor of 1.
            return place.total(name, lambda element: make("mul", "float", *self._all(trees, element)))
        if name in TOTALS:
            return place.total(name, lambda element: self._one(trees[0], element))
        if name == "cast":
            dtype = ast.unparse(trees[1])
            return cast(self._one(trees[0], place), self.attrs.get(dtype, dtype.strip("'")))
        args = self._all(trees, place)
        if name == "count":
            return constant(len(args), self.kind)
        if name in ("sum", "min", "max"):
            return reduce(lambda a, b: primitive("add" if name == "sum" else name, a, b), args)
        return primitive(name, *args)


def primitive(op: str, *args: Expr) -> Expr:
    """Simplifies only where no bit of the result changes, apart from small constant powers."""
    first, last = args[0], args[-1]
    number = last.value if last.op == "const" else math.nan
    if op in ("gt", "ge"):
        return primitive("l" + op[1], last, first)
    if op in ("lt", "le", "eq", "ne"):
        return make(op, "bool", *args)
    if op == "pow":
        return _power(first, cast(last, "f32"), number)
    if op == "neg" and last.op == "const" and last.kind == "float":
        return constant(-number, "float")
    if (op, repr(number)) in (("add", "-0.0"), ("max", "-inf"), ("min", "inf"), ("mul", "1.0")):
        return first
    if op == "div" and math.frexp(abs(number))[0] == 0.5 and 2.0**-126 <= abs(number) <= 2.0**126:
        return primitive("mul", first, constant(1 / number, "float"))
    return make(op, last.kind, *args)


def total_of_pieces(op: str, pieces: Iterable[tuple[tuple[Var, ...], Expr]]) -> Expr:
    """The total `op` over a row that is cut into pieces, each given as its loops and its body."""
    totals = [make(op, "float", body, detail=loops) if loops else body for loops, body in pieces]
    return reduce(lambda a, b: make(TOTALS[op][0], "float", a, b), totals)


def length_of(extent: Dim) -> Expr:
    return constant(extent, "float") if isinstance(extent, int) else make("size", "float", detail=extent)


def cast(x: Expr, dtype: str) -> Expr:
    kind = KINDS[dtype]
    converted = x if x.kind == kind else make(f"to_{kind}", kind, x)
    return make(f"round_{dtype}", kind, converted) if f"round_{dtype}" in PRIMITIVE_COSTS else converted


def _power(x: Expr, exponent: Expr, number: float) -> Expr:
    if abs(number) == 0.5:
        # Unlike a root, a power makes +inf of -inf, and +0 of -0.
        is_lowest = primitive("eq", x, constant(-math.inf, "float"))
        result = primitive(
            "abs", primitive("sqrt", primitive("where", is_lowest, constant(math.inf, "float"), x))
        )
    elif abs(number) in range(1, _LARGEST_UNROLLED_POWER + 1):
        result = x
        for bit in f"{int(abs(number)):b}"[1:]:
            result = primitive("mul", result, result)
            result = primitive("mul", result, x) if bit == "1" else result
    else:
        return make("pow", "float", x, exponent)
    return result if number > 0 else primitive("div", constant(1, "float"), result)
