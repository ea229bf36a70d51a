"""Reads a whole dataflow block, so that overlapping matches are settled as in the engine."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress

from tvm import relax

from rule_export.exporters.patterns.choose_matches import Decider
from rule_export.exporters.tvm.relax_importer import UNREADABLE, Bindings, Expr, Lifter, op_name
from rule_export.exporters.tvm.relax_ops import VIEWS, Site, ops_ending_in, spellings_of
from rule_export.language.ast import ANYTHING, Call

_MOST_OPERANDS = 5


def planned_groups(
    bindings: Bindings, one_op: Mapping[Expr, frozenset[Expr]], decider: Decider, dims: Mapping[str, int]
) -> dict[Expr, int]:
    """The number of its group, for each call that the rules fuse. `bindings` reach to the block's end."""
    lifter, ops = Lifter(bindings, dims), _ops(bindings, one_op)
    for var, spelled in ops.items():
        bindings.matched = set(spelled)
        if not any(_is_added(lifter, step, var) for step in _steps(bindings.values[var])):
            lifter.add_opaque(var, spelled)
    graph, ends = lifter.whole_graph()
    groups = enumerate(decider.plan(graph))
    return {var: number for number, group in groups for at in group.nodes for var in ops[ends[at]]}


def _ops(bindings: Bindings, one_op: Mapping[Expr, frozenset[Expr]]) -> dict[Expr, list[Expr]]:
    """For the last call of each op, in order, all its calls. Views and what is constant are left out."""
    ops: dict[Expr, list[Expr]] = {}
    inner: set[Expr] = set()
    for var, value in reversed(bindings.values.items()):
        is_op = isinstance(value, relax.Call) and op_name(value) not in VIEWS and bindings.is_in_block(var)
        if is_op and var not in inner and not bindings.is_constant(var):
            ops[var] = _longest_spelling(bindings, var, one_op)
            inner.update(ops[var])
    return dict(reversed(ops.items()))


def _longest_spelling(bindings: Bindings, var: Expr, one_op: Mapping[Expr, frozenset[Expr]]) -> list[Expr]:
    for step in _steps(bindings.values[var]):
        for spelling in spellings_of(step):
            calls = bindings.fit(spelling.tree, var, Site(bindings.content), {})
            if calls and (step.op != "Gemm" or frozenset(calls) == one_op.get(var)):
                users = {user for call in calls[:-1] for user in bindings.users(call)}
                if users <= set(calls):
                    return calls
    return [var]


def _steps(call: Expr) -> list[Call]:
    if (name := op_name(call)) == "concat":
        return [Call("Concat", (ANYTHING,) * len(call.args[0].ty.fields))]
    return [Call(op, (ANYTHING,) * _MOST_OPERANDS) for op in ops_ending_in(name)]


def _is_added(lifter: Lifter, step: Call, var: Expr) -> bool:
    with suppress(*UNREADABLE):
        lifter.add_step(step, var)
        return True
    return False
