"""The pattern table for `FuseOpsByPattern`: a Relax pattern and a check function for each pattern."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import tvm
from tvm import relax
from tvm.relax import dpl

from opgraph.graph import Graph
from opgraph.targets import TARGETS
from rule_export.exporters.patterns.choose_matches import Decider
from rule_export.exporters.patterns.read_tables import PatternFunction, for_target, read_patterns, read_rules
from rule_export.exporters.tvm.read_block import planned_groups
from rule_export.exporters.tvm.relax_importer import UNREADABLE, Bindings, Expr, Lifter, op_name
from rule_export.exporters.tvm.relax_ops import (
    GIVE_TUPLES,
    PLAIN_GEMM,
    UNMISTAKABLE,
    VIEWS,
    spellings_of,
    why_not_in_relax,
)
from rule_export.language.ast import OpPattern, Rule
from rule_export.match.pattern_search import Search
from rule_export.planner.facts import Facts
from rule_export.planner.rule_policy import RulePolicy

_MAX_VIEWS = 4
"""Between two ops of a pattern."""


def pattern_table(
    library: Sequence[Mapping[str, Any]],
    patterns: Mapping[str, Sequence[PatternFunction]],
    target: str,
    dims: Mapping[str, int] | None,
    prefix: str,
) -> list[Any]:
    """The first entries fuse nothing. They note what a later check could not see from its own match."""
    checks = _Checks(Decider(read_rules(library), target), dims or {})
    fixed_patterns = read_patterns(for_target(patterns, target))
    spelled = [_built(tree, [dpl.wildcard() for _ in range(3)]) for tree in UNMISTAKABLE]
    if any("Gemm" in fixed.ops for fixed in fixed_patterns):
        spelled.append(_built(PLAIN_GEMM, [dpl.wildcard(), dpl.wildcard(), dpl.is_const()]))
    one_op = reduce(operator.or_, spelled)
    table = [relax.transform.FusionPattern(f"{prefix}.one_op", one_op, {}, checks.mark_one_op)]
    table.append(relax.transform.FusionPattern(f"{prefix}.survey", dpl.wildcard(), {}, checks.note_block))
    table += [
        _entry(f"{prefix}.keep_{rule.id}", rule.pattern, partial(checks.mark_kept, rule))
        for rule in checks.decider.rules
        if rule.rewrite == "keep"
        and isinstance(rule.pattern, OpPattern)
        and not why_not_in_relax(rule.pattern)
    ]
    for fixed in fixed_patterns:
        table.append(
            _entry(f"{prefix}.{fixed.name}", fixed.pattern, partial(checks.accepts, fixed.pattern, {}))
        )
    return table


def _entry(name: str, pattern: OpPattern, check: Callable[[Any], bool]) -> Any:
    """Inputs are wildcards here. That one name is one value, and the constants, are for the check."""
    made: dict[Any, Any] = {}
    annotations = {}
    for at, step in enumerate(pattern.steps):
        operands = [_through_views(made[x]) if x in made else dpl.wildcard() for x in step.operands]
        call = reduce(operator.or_, (_built(each.tree, operands) for each in spellings_of(step)))
        annotations[f"op{at}"] = call
        for index, result in enumerate(step.results):
            made[result] = dpl.is_tuple_get_item(call, index) if step.op in GIVE_TUPLES else call
    return relax.transform.FusionPattern(name, call, annotations, check)


def _built(tree: Any, operands: Sequence[Any]) -> Any:
    if not isinstance(tree, tuple):
        return dpl.wildcard() if tree is None else operands[tree]
    if tree[0] == "tir":
        return dpl.is_call_tir(tree[1], [_built(branch, operands) for branch in tree[2:]])
    branches = [_built(branch, operands) for branch in tree[1:]]
    if tree[0] == "tuple":
        return dpl.is_tuple(branches)
    return dpl.is_op(f"relax.{tree[0]}")(*branches, varg_default_wildcard=True, add_constraint=False)


def _through_views(source: Any) -> Any:
    seen = source
    for _ in range(_MAX_VIEWS):
        view = reduce(operator.or_, (dpl.is_op(f"relax.{name}") for name in VIEWS))
        seen = source | view(seen, varg_default_wildcard=True, add_constraint=False)
    return seen


class _Checks:
    def __init__(self, decider: Decider, dims: Mapping[str, int]) -> None:
        self.decider, self._dims = decider, dims
        self._is_constant: dict[Expr, bool] = {}
        self._kept: set[Expr] = set()
        self._one_op: dict[Expr, frozenset[Expr]] = {}
        self._blocks: dict[int, Any] = {}
        self._group_of: dict[Expr, int] = {}

    def note_block(self, context: Any) -> bool:
        """Asked about every call, it keeps each block's last: from there the whole block is in sight."""
        self._blocks[context.var_usages.__chandle__()] = context
        return False

    def _crosses_groups(self, context: Any) -> bool:
        """Whether the engine, with the whole block before it, would keep some of the match's ops apart."""
        if self._blocks:
            self._group_of = {}
            for last in self._blocks.values():
                bindings = Bindings(last, self._is_constant)
                self._group_of |= planned_groups(bindings, self._one_op, self.decider, self._dims)
            self._blocks = {}
        ends = (context.value_to_bound_var[end] for end in context.annotated_expr.values())
        return len({self._group_of.get(var) for var in ends}) > 1

    def mark_one_op(self, context: Any) -> bool:
        """So that no pattern takes the `add` of a conv's bias, say, for an Add."""
        calls = dict(context.matched_bindings.items())
        turned = [call.args[0] for call in calls.values() if op_name(call) == "permute_dims"]
        products = [var for var, call in calls.items() if op_name(call) == "matmul"]
        is_gemm = all(var.ty.ndim == 2 and len(context.var_usages.get(var, ())) <= 1 for var in products)
        if is_gemm and all(isinstance(operand, tvm.ir.GenericConst) for operand in turned):
            self._one_op.update(dict.fromkeys(calls, frozenset(calls)))
        return False

    def mark_kept(self, veto: Rule, context: Any) -> bool:
        assert isinstance(veto.pattern, OpPattern)
        bindings = Bindings(context, self._is_constant)
        graph = self._lifted(veto.pattern, context, bindings)
        facts = graph and Facts(graph, TARGETS[veto.target].limits)
        if facts and RulePolicy([veto], veto.target).veto(
            facts, tuple((at,) for at in facts.graph.working_nodes)
        ):
            self._kept.update(bindings.var_of(end) for end in context.annotated_expr.values())
        return False

    def accepts(self, pattern: OpPattern, taken: dict[Expr, set[Expr]], context: Any) -> bool:
        """`taken` holds the pattern's earlier matches: TVM rewrites them only once it has found all."""
        members = set(context.matched_bindings.keys())
        if not all(members.issuperset(self._one_op.get(var, ())) for var in members):
            return False
        if not self._kept.isdisjoint(members) or any(taken.get(var, members) != members for var in members):
            return False
        if self._crosses_groups(context):
            return False
        bindings = Bindings(context, self._is_constant)
        graph = self._lifted(pattern, context, bindings)
        if not graph or _would_cycle(bindings, taken) or not self.decider.fused(graph, graph.working_nodes):
            return False
        taken.update(dict.fromkeys(members, members))
        return True

    def _lifted(self, pattern: OpPattern, context: Any, bindings: Bindings) -> Graph | None:
        try:
            ends = [context.annotated_expr[f"op{at}"] for at in range(len(pattern.steps))]
            graph = Lifter(bindings, self._dims).graph(pattern.steps, ends)
        except UNREADABLE:
            return None
        return graph if any(Search(graph).matches(pattern)) else None


def _would_cycle(bindings: Bindings, taken: Mapping[Expr, set[Expr]]) -> bool:
    """Whether an inner value leaves the match and comes back. No path does through what follows it."""
    members = bindings.matched
    stack = [user for var in members for user in bindings.users(var) if user not in members]
    seen = set()
    while stack:
        if (var := stack.pop()) in members:
            return True
        if var not in seen and var in bindings.values:
            seen.add(var)
            stack += [*bindings.users(var), *taken.get(var, ())]
    return False
