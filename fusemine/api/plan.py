"""The plan that `apply` builds, and that `explain` shows."""

from __future__ import annotations

from collections.abc import Sequence

from fusemine.approval.rules_in_use import RulesInUse
from gpu_profiler.backends.cpu.backend import has_kernel
from gpu_profiler.backends.registry import backend_of
from kernelgen.lower.group import can_lower
from opgraph.graph import Graph
from opgraph.targets import DEFAULT_TARGET
from rule_export.planner.plan import Plan
from rule_export.planner.plan_graph import fuse_all, plan_by_rules

TARGET = DEFAULT_TARGET


def plan_for(graph: Graph, rules: RulesInUse | None, explained: bool = True, target: str = TARGET) -> Plan:
    if rules is None:
        return fuse_all(graph, target, buildable=has_kernel if target == TARGET else can_lower)
    return plan_by_rules(
        graph,
        rules.rules,
        target,
        starter=rules.starter,
        buildable=backend_of(target).can_build,
        explained=explained,
    )


def describe(graph: Graph, nodes: Sequence[int]) -> str:
    """The ops, and the value that places them in the model."""
    return f"{' '.join(graph.nodes[at].op for at in nodes)} at {graph.nodes[nodes[-1]].outputs[0]}"
