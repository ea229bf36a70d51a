"""An explanation for `--json`, with every group and every refusal."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fusemine.explain.explanation import Explanation, Row, share_of
from opgraph.fusion.families import family_of
from opgraph.graph import Graph
from rule_export.language.printer import format_pattern
from rule_export.planner.plan import Plan, PlannedGroup, Refusal

_Entry = dict[str, Any]


def as_json(explanation: Explanation, plan: Plan) -> _Entry:
    graph, times = explanation.graph, explanation.times
    return {
        "target": explanation.target,
        "measured": times.is_measured,
        "time_basis": times.basis,
        "total_ms": explanation.time_ms(1),
        "fused_share": share_of(explanation.fused),
        "replaced_share": share_of(explanation.replaced),
        "unfused": [_unfused(explanation, row) for row in explanation.unfused],
        "groups": [_group(graph, group) | {"share": times.share(group.nodes)} for group in plan.groups],
        "refused": [_refusal(graph, each) for each in plan.refusals if each.kind != "uncovered"],
        "uncovered": [_refusal(graph, each) for each in plan.refusals if each.kind == "uncovered"],
        "opaque": [
            {"op": node.op, "at": next(filter(None, node.outputs), ""), "reason": node.opaque}
            for node in graph.nodes
            if node.opaque
        ],
    }


def _unfused(explanation: Explanation, row: Row) -> _Entry:
    reason = row.first.reason
    assert reason
    return _place(explanation.graph, row.first.nodes) | {
        "ops": row.ops.split(),
        "replaced": row.first.group is not None,
        "count": len(row.kernels),
        "share": row.share,
        "kind": reason.kind,
        "reason": reason.text,
        "next": explanation.command(reason.step),
    }


def _group(graph: Graph, group: PlannedGroup) -> _Entry:
    return _place(graph, group.nodes) | {
        "family": family_of(graph, group.nodes),
        "rewrite": group.rewrite,
        "ops": [graph.nodes[at].op for at in group.nodes],
        "rules": [rule.name for rule in group.rules],
        "gain_us": group.gain_us if any(rule.evidence for rule in group.rules) else None,
    }


def _refusal(graph: Graph, refusal: Refusal) -> _Entry:
    return _place(graph, refusal.parts[-1]) | {
        "pattern": format_pattern(refusal.pattern) if refusal.pattern else None,
        "parts": [[graph.nodes[at].op for at in part] for part in refusal.parts],
        "kind": refusal.kind,
        "rule": refusal.rule.name if refusal.rule else None,
        "reason": refusal.reason,
        "bytes_saved": refusal.bytes_saved,
    }


def _place(graph: Graph, nodes: Sequence[int]) -> _Entry:
    value = next(filter(None, graph.nodes[nodes[-1]].outputs), "")
    return {"at": value, "body": graph.nodes[nodes[-1]].body or None, "type": str(graph.types.get(value, ""))}
