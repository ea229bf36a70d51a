"""The one renderer of expressions and indices. A target is a `Dialect`; a schedule renders loads."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count

import numpy as np

from kernelgen.ir.indices import Atom, Index, Lookup, Var
from kernelgen.ir.loop_nest import Expr, operands_first
from opgraph.fusion.group import Group
from opgraph.ops.dims import Dim


@dataclass(frozen=True)
class Dialect:
    types: Mapping[str, str]
    """The source type of each kind."""
    forms: Mapping[str, str]
    """A format string for "op.kind" (the kind of its last arg) or else "op". Any other is `fm_op(args)`.

    "const.kind" and "size" take the number as text, and "bits" the bits of an infinity or a NaN.
    """

    def call(self, op: str, kind: str, *args: str) -> str:
        form = self.forms.get(f"{op}.{kind}", self.forms.get(op))
        return form.format(*args) if form else f"fm_{op}({', '.join(args)})"

    def variant(self, expr: Expr) -> str:
        """A target may have a quicker form, "op.number", for when the last arg is a finite float."""
        last = expr.args[-1]
        is_number = (last.op, last.kind) == ("const", "float") and math.isfinite(last.value)
        return "number" if is_number and f"{expr.op}.number" in self.forms else last.kind

    def constant(self, expr: Expr) -> str:
        if expr.kind != "float":
            # The least int64 has no literal of its own.
            text = str(expr.detail) if abs(expr.detail) < 2**31 else f"(long long){expr.detail % 2**64:#x}ull"
        elif math.isfinite(expr.value):
            text = f"{np.float32(expr.value)!s}f"  # the shortest decimal that gives the same bits back
        else:
            text = self.call("bits", "float", f"{expr.detail:#x}u")
        return self.call("const", expr.kind, text)


def render_dim(dim: Dim) -> str:
    """Safe as a factor."""
    return f"({dim})" if "+" in str(dim) else str(dim)


def render_index(index: Index, names: Mapping[Var, str] | None = None) -> str:
    """`names` gives other text, safe as a factor, for some variables.

    A clamp needs `fm_clamp(i, extent)`, and a lookup `fm_lookup(i, extent)`: `i` if it lies in
    `range(extent)`, `i + extent` if that does, and otherwise 0. Both give 64 bits.
    """

    def atom_text(atom: Atom) -> str:
        if isinstance(atom, Var):
            return (names or {}).get(atom, atom.name)
        inner = render_index(atom.index, names)
        if isinstance(atom, Lookup):
            return f"fm_lookup({atom.buffer}[{inner}], {atom.extent})"
        if atom.op == "clamp":
            return f"fm_clamp({inner}, {atom.bound})"
        return f"(({inner}) {'/' if atom.op == 'div' else '%'} ({atom.bound}))"

    terms = [atom_text(atom) + ("" if n == 1 else f" * {render_dim(n)}") for atom, n in index.terms]
    offset = [str(index.offset)] if index.offset != 0 or not terms else []
    return " + ".join(terms + offset).replace("+ -", "- ")


def render_guards(guards: Iterable[Index], names: Mapping[Var, str] | None = None) -> str:
    """The condition under which a guarded load may read."""
    return " && ".join(f"{render_index(guard, names)} < 0" for guard in guards)


def describe(group: Group) -> list[str]:
    """Comment lines that say what a kernel computes. They hold no text from the model."""
    literals = {name: str(value.reshape(())[()]) for name, value in group.literals.items()}
    lines = [f"{name}: {group.types[name]}" for name in group.inputs]
    for node in group.nodes:
        operands = ", ".join(literals.get(name, name or "_") for name in node.inputs)
        lines.append(f"{', '.join(node.outputs)} = {node.op}({operands}): {group.types[node.outputs[0]]}")
    return [f"// {line}" for line in [*lines, f"gives {', '.join(group.outputs)}"]]


class Writer:
    """Indented source, in which each expression is computed once in the scope that first needs it."""

    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect
        self.lines: list[str] = []
        self.names: ChainMap[Expr, str] = ChainMap()
        """The text for each expression in scope. A schedule enters totals here as it finishes them."""
        self._numbers = count()

    def line(self, text: str) -> None:
        self.lines.append("    " * (len(self.names.maps) - 1) + text)

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    @contextmanager
    def block(self, head: str = "") -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self.names = self.names.new_child()
        yield
        self.names = self.names.parents
        self.line("}")

    def bind(self, expr: Expr, text: str) -> None:
        self.names[expr] = self.fresh("t")
        self.line(f"const {self.dialect.types[expr.kind]} {self.names[expr]} = {text};")

    def compute(
        self,
        roots: Iterable[Expr],
        read: Callable[[Expr], str | None],
        ready: Callable[[Expr], bool] = lambda _: True,
    ) -> None:
        """Give a name to each expression under `roots` that is `ready` and whose totals are finished.

        `read` renders `load`, `below`, `index` and any expression that the schedule keeps; else None.
        """
        for expr in operands_first(roots, lambda e: e.is_total or e in self.names or read(e) is not None):
            if expr in self.names or not ready(expr):
                continue
            if (text := read(expr)) is not None:
                self.bind(expr, text)
            elif expr.op == "const":
                self.names[expr] = self.dialect.constant(expr)
            elif expr.op == "size":
                self.bind(expr, self.dialect.call("size", "float", f"(float)({expr.detail})"))
            elif not expr.is_total and all(arg in self.names for arg in expr.args):
                args = (self.names[arg] for arg in expr.args)
                self.bind(expr, self.dialect.call(expr.op, self.dialect.variant(expr), *args))
