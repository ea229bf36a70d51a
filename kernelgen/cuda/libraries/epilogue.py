"""Reads what follows a matrix product as an epilogue that cuBLAS has, if it is exactly one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from kernelgen.cuda.launch_types import Activation
from kernelgen.ir.loop_nest import Expr, operands_first
from kernelgen.ir.op_formula import Formula, Place
from opgraph.ops.table import OPS

_ACTIVATIONS: dict[Activation, Formula] = {
    "relu": Formula(OPS["Relu"].formula, {}, "float"),
    "tanh_gelu": Formula(OPS["Gelu"].formula, {"approximate": "tanh"}, "float"),
}


@dataclass(frozen=True)
class Epilogue:
    """`activation(alpha * total + addend)`."""

    alpha: float
    addend: Expr | None
    activation: Activation


def epilogue_of(value: Expr, total: Expr) -> Epilogue | None:
    activation, scaled = _activated(value)
    addends = [x for x in scaled.args if total not in operands_first([x])]
    addend = addends[0] if scaled.op == "add" and len(addends) == 1 else None
    if addend:
        [scaled] = [x for x in scaled.args if x is not addend]
    if scaled is total:
        return Epilogue(1.0, addend, activation)
    numbers = [arg.value for arg in scaled.args if arg.op == "const"]
    is_scaled = scaled.op == "mul" and total in scaled.args and any(numbers)
    return Epilogue(numbers[0], addend, activation) if is_scaled else None


def _activated(value: Expr) -> tuple[Activation, Expr]:
    """Equal expressions are one object, so an activation is known by making it again from its operand."""
    for operand in operands_first([value]):
        for activation, formula in _ACTIVATIONS.items():
            if operand.kind == "float" and formula.result(0, _Only(operand)) is value:
                return activation, operand
    return "", value


@dataclass(frozen=True)
class _Only:
    """The place of a pointwise op with one operand."""

    value: Expr

    def operand(self, name: str) -> list[Expr]:
        return [self.value]

    def total(self, op: str, body: Callable[[Place], Expr]) -> Expr:
        raise TypeError("an activation reduces nothing")

    def row_length(self) -> Expr:
        raise TypeError("an activation has no rows")
