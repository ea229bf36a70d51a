"""The plan that `apply` builds, and that `explain` shows."""

from __future__ import annotations

from collections.abc import Sequence

from fusemine.approval.rules_in_use import RulesInUse
from kernelgen.lower.group import lowers_to_strides
from opgraph.graph import Graph
from ort_backend.emit.emit_model import buildable
from rule_export.planner import plan_graph
from rule_export.planner.plan import Plan

TARGET = "cpu"


def plan_for(graph: Graph, rules: RulesInUse | None) -> Plan:
    if rules is None:
        return plan_graph.fuse_all(graph, TARGET, buildable=buildable)
    return plan_graph.plan_graph(
        graph,
        rules.rules,
        TARGET,
        starter=rules.starter,
        buildable=lambda group: buildable(group) and lowers_to_strides(group),
    )


def describe(graph: Graph, nodes: Sequence[int]) -> str:
    """The ops, and the value that places them in the model."""
    return f"{' '.join(graph.nodes[at].op for at in nodes)} at {graph.nodes[nodes[-1]].outputs[0]}"
