"""Reads a match in Relax back into the ops, shapes and types that guards speak of."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import tvm
from tvm import relax

from opgraph.graph import Graph, Node
from opgraph.onnx_io.input_sizes import DEFAULT_BATCH_SIZE
from opgraph.onnx_io.symbolic_extents import DEFAULT_SIZE
from opgraph.ops.table import OPS
from opgraph.ops.tensors import DTYPES, Array, TensorType
from opgraph.type_inference import result_types
from rule_export.exporters.tvm.relax_ops import DTYPE_NAMES, VIEWS, Site, Spelling, Tree, spellings_of
from rule_export.language.ast import Call

Expr = Any

UNREADABLE = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError)
"""What `Lifter.graph` raises for a match that is not the pattern's ops, or whose shapes are unknown."""


class Bindings:
    """What a check function can see: the bindings up to its match, and every use of each variable."""

    def __init__(self, context: Any, is_constant: dict[Expr, bool]) -> None:
        """`is_constant` is filled as it is needed, and serves later checks too."""
        self.values: Any = {var: value for value, var in context.value_to_bound_var.items()}
        self.matched = set(context.matched_bindings.keys())
        self._context, self._is_constant = context, is_constant
        self.root = self.var_of(context.matched_expr)

    def var_of(self, value: Expr) -> Expr:
        return self._context.value_to_bound_var[value]

    def users(self, var: Expr) -> list[Expr]:
        """Without those that nothing reads: the importer unpacks each result of an op, used or not."""
        usages = self._context.var_usages
        return [u for u in usages.get(var, ()) if not isinstance(u, relax.DataflowVar) or usages.get(u)]

    def is_in_block(self, var: Expr) -> bool:
        return var in self._context.var_usages

    def escapes(self, var: Expr) -> bool:
        return not isinstance(var, relax.DataflowVar) or not self.matched.issuperset(self.users(var))

    def unaliased(self, expr: Expr) -> Expr:
        while isinstance(value := self.values.get(expr), relax.Var | tvm.ir.GenericConst):
            expr = value
        return expr

    def content(self, expr: Expr) -> Array | None:
        """The importer wraps a constant bound or index in a `where`, against NaN and negative indices."""
        expr = self.unaliased(expr)
        if op_name(value := self.values.get(expr)) == "where" and self.is_constant(expr):
            return self.content(value.args[2])
        return expr.value.numpy() if isinstance(expr, tvm.ir.GenericConst) else None

    def is_constant(self, expr: Expr) -> bool:
        if not isinstance(expr, relax.Var):
            return True
        known, stack = self._is_constant, [expr]
        while stack:
            value = self.values.get(var := stack[-1])
            reads = [] if var in known or op_name(value) == "shape_of" else _vars_read(value)
            if unknown := [each for each in reads if each not in known]:
                stack += unknown
            else:
                known.setdefault(stack.pop(), value is not None and all(known[each] for each in reads))
        return known[expr]

    def fit(self, tree: Tree, expr: Expr, site: Site, operands: dict[int, Expr]) -> list[Expr] | None:
        """The variables that spell `tree`, which ends in `expr`. Fills in the site's calls and `operands`."""
        head, *branches = tree
        var = self.unaliased(expr)
        value = self.values.get(var, expr)
        if head == "tuple":
            orders = [list(value.fields)] if isinstance(value, relax.Tuple) else []
        elif head == "tir":
            name = branches.pop(0)
            is_it = op_name(value) == "call_tir" and re.fullmatch(rf"{name}\d*", value.args[0].name_hint)
            orders = [list(value.args[1].fields)] if is_it else []
        else:
            orders = [list(value.args)] if op_name(value) == head else []
            orders += [order[::-1] for order in orders if head in ("add", "multiply")]
        for order in orders:
            trial, calls = dict(operands), dict(site.calls)
            found = [self._fit_branch(b, arg, site, trial) for b, arg in zip(branches, order, strict=False)]
            if len(order) >= len(branches) and None not in found:
                operands.update(trial)
                inner = [each for branch in found for each in branch or ()]
                if head == "tuple":
                    return inner
                site.calls.setdefault(head, value)
                return [*inner, var]
            site.calls = calls
        return None

    def _fit_branch(self, branch: Any, arg: Expr, site: Site, operands: dict[int, Expr]) -> list[Expr] | None:
        if isinstance(branch, tuple):
            return self.fit(branch, arg, site, operands)
        known: Expr = operands.setdefault(branch, self.unaliased(arg)) if branch is not None else None
        return [] if known is None or known.same_as(self.unaliased(arg)) else None


class Lifter:
    def __init__(self, bindings: Bindings, dims: Mapping[str, int]) -> None:
        self._bindings, self._dims = bindings, dims
        self._nodes: dict[Expr, Node] = {}
        self._names: dict[Expr, str] = {}
        self._results: dict[Expr, list[str]] = {}
        self._types: dict[str, TensorType] = {}
        self._literals: dict[str, Array] = {}
        self._constants: set[str] = set()

    def graph(self, steps: Sequence[Call], ends: Sequence[Expr]) -> Graph:
        """`ends` holds the last call of each step."""
        bindings = self._bindings
        for step, end in zip(steps, ends, strict=True):
            self.add_step(step, bindings.var_of(end))
        outputs = list(self._results[bindings.root])
        for var in bindings.matched:
            if not var.same_as(bindings.root) and bindings.escapes(var):
                # What is half of an op, or all results of one, has no name and cannot be an output.
                outputs.append(self._names[var])
        return self._graph(outputs)

    def whole_graph(self) -> tuple[Graph, list[Expr]]:
        """Of all that was added, with each node's last call. What is read out of sight is an output."""
        bindings, outputs = self._bindings, []
        for var in filter(bindings.is_in_block, bindings.values):
            readers = (bindings.values.get(user) for user in bindings.users(var))
            is_inner = all(isinstance(reader, relax.Call | relax.TupleGetItem) for reader in readers)
            if not (is_inner and isinstance(var, relax.DataflowVar)):
                outputs += self._results.get(var) or self._tensors([bindings.unaliased(var)])
        return self._graph(outputs), [var for var in bindings.values if var in self._nodes]

    def add_opaque(self, var: Expr, calls: Sequence[Expr]) -> None:
        values = self._bindings.values
        read = [each for call in calls for each in _vars_read(values[call]) if each not in set(calls)]
        inputs = self._tensors(list(map(self._bindings.unaliased, read)))
        self._nodes[var] = Node("", tuple(inputs), tuple(self._tensors([var])), opaque="unknown op")

    def _tensors(self, exprs: Sequence[Expr]) -> list[str]:
        names = []
        for expr in exprs:
            with suppress(*UNREADABLE):
                names.append(self._name(expr))
        return names

    def _graph(self, outputs: Sequence[str]) -> Graph:
        """In the order of the bindings, since that settles ties between merges."""
        nodes = tuple(self._nodes[var] for var in self._bindings.values if var in self._nodes)
        return Graph(nodes, (), tuple(outputs), self._types, self._literals, {}, frozenset(self._constants))

    def add_step(self, step: Call, var: Expr) -> None:
        spelling, site, operands = self._spelled(step, var)
        inputs = tuple(self._name(operands[at]) if at in operands else "" for at in range(max(operands) + 1))
        if var in self._results or all(map(self._bindings.is_constant, operands.values())):
            raise ValueError("it is another step's op, or reads only constants")
        is_tuple = isinstance(var.ty, tvm.ir.TupleType)
        types = list(var.ty.fields if is_tuple else [var.ty])[: None if step.op == "Split" else 1]
        results = [self._new_value(ty) for ty in types]
        site.shape = self._types[inputs[0]].extents
        site.results = [self._types[name].extents for name in results]
        if (attrs := spelling.attrs(site)) is None:
            raise ValueError("its attributes are another op's")
        node = Node(
            step.op, inputs, tuple(results), {k: attrs.get(k, v) for k, v in OPS[step.op].attrs.items()}
        )
        if result_types(node, self._types) != [self._types[name] for name in results]:
            raise ValueError("its result is another op's")
        self._nodes[var] = node
        self._results[var] = results
        if not is_tuple:
            self._names[var] = results[0]

    def _spelled(self, step: Call, var: Expr) -> tuple[Spelling, Site, dict[int, Expr]]:
        bindings = self._bindings
        for spelling in spellings_of(step):
            site, operands = Site(bindings.content), dict[int, Expr]()
            spelled = bindings.fit(spelling.tree, var, site, operands)
            if spelled and bindings.matched.issuperset(spelled):
                return spelling, site, operands
        raise ValueError("no spelling fits")

    def _name(self, expr: Expr) -> str:
        bindings = self._bindings
        if expr in self._names:
            return self._names[expr]
        value = bindings.values.get(expr)
        if isinstance(value, relax.TupleGetItem) and value.tuple_value in self._results:
            return self._names.setdefault(expr, self._results[value.tuple_value][value.index])
        name = self._names[expr] = self._new_value(expr.ty)
        tensor = self._types[name]
        if bindings.is_constant(expr) and tensor.elements == 1:
            content = bindings.content(expr)
            # One that is still to be computed equals no number that a pattern would name.
            unknown = np.full(tensor.extents, np.nan if "f" in tensor.dtype else -(2**31) + 77)
            self._literals[name] = (unknown if content is None else content).astype(DTYPES[tensor.dtype])
        elif bindings.is_constant(expr):
            self._constants.add(name)
        elif op_name(value) in VIEWS and _has_shape(value.args[0].ty):
            source = self._name(bindings.unaliased(value.args[0]))
            self._nodes[expr] = Node("Reshape", (source,), (name,), {"shape": tensor.extents})
        return name

    def _new_value(self, ty: Any) -> str:
        name = f"v{len(self._types)}"
        self._types[name] = TensorType(DTYPE_NAMES[str(ty.dtype)], self._extents(ty))
        return name

    def _extents(self, ty: Any) -> tuple[int, ...]:
        """With the sizes to decide for in place of symbols."""
        dims = list(ty.shape.values)
        if not all(isinstance(dim, tvm.tirx.IntImm) for dim in dims):
            analyzer = tvm.sym.Analyzer()
            for symbol in relax.analysis.tir_vars_in_type(ty):
                is_batch = "batch" in symbol.name.lower() or (len(dims) > 1 and symbol.same_as(dims[0]))
                size = self._dims.get(symbol.name, DEFAULT_BATCH_SIZE if is_batch else DEFAULT_SIZE)
                analyzer.bind(symbol, tvm.tirx.IntImm("int64", size))
            dims = [analyzer.simplify(dim) for dim in dims]
        return tuple(int(dim.value) for dim in dims)


def op_name(value: Expr) -> str:
    is_op = isinstance(value, relax.Call) and isinstance(value.op, tvm.ir.Op)
    return str(value.op.name).removeprefix("relax.") if is_op else ""


def _has_shape(ty: Any) -> bool:
    return isinstance(getattr(ty, "shape", None), relax.ShapeExpr)


def _vars_read(value: Expr) -> list[Expr]:
    if isinstance(value, relax.Var):
        return [value]
    if isinstance(value, relax.TupleGetItem):
        return _vars_read(value.tuple_value)
    if isinstance(value, relax.Call | relax.Tuple):
        parts = value.args if isinstance(value, relax.Call) else value.fields
        return [var for part in parts for var in _vars_read(part)]
    return [value.cond] if isinstance(value, relax.If) else []
