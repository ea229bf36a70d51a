"""A plan with its times: every kernel that would run, and those of repeated layers folded into rows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from fusemine.explain.node_times import Times, at_sizes
from fusemine.explain.reasons import UNKNOWN_OP, Reason, Reasons, Step, counted
from opgraph.graph import Graph
from rule_export.planner.plan import Nodes, Plan, PlannedGroup


@dataclass(frozen=True)
class Kernel:
    """A group of the plan, or an op that stays with the runtime."""

    nodes: Nodes
    ops: str
    type: str
    """Of its last result, at the sizes that were decided for."""
    at: str
    share: float
    """Of the model's time before fusing."""
    group: PlannedGroup | None
    reason: Reason | None
    """Why it is a single op, whether or not a kernel of ours replaces it."""


@dataclass(frozen=True)
class Row:
    kernels: Sequence[Kernel]
    """With the same ops and reason, as in the layers of a model. Costliest first."""

    @property
    def first(self) -> Kernel:
        return self.kernels[0]

    @cached_property
    def share(self) -> float:
        return sum(kernel.share for kernel in self.kernels)

    @property
    def ops(self) -> str:
        return self.first.ops if self.first.group else " ".join(dict.fromkeys(k.ops for k in self.kernels))

    @property
    def type(self) -> str:
        """The first's, and how many others there are."""
        others = len({kernel.type for kernel in self.kernels}) - 1
        return self.first.type + f" +{others}" * bool(others)

    @property
    def rules(self) -> list[str]:
        """The one that completed a group comes first."""
        groups = (kernel.group for kernel in self.kernels if kernel.group)
        return list(dict.fromkeys(rule.name for group in groups for rule in reversed(group.rules)))


class Explanation:
    def __init__(
        self,
        graph: Graph,
        plan: Plan,
        times: Times,
        reasons: Reasons,
        target: str,
        command: Callable[[Step], str],
    ) -> None:
        self.graph, self.times, self.target, self.command = graph, times, target, command
        groups = {group.nodes: group for group in plan.groups}
        self.kernels = [self._kernel(nodes, groups.get(nodes), reasons) for nodes in plan.order]
        self.fused = _rows([kernel for kernel in self.kernels if not kernel.reason])
        self.unfused = _rows([kernel for kernel in self.kernels if kernel.reason])
        self.replaced = [row for row in self.unfused if row.first.group]

    @property
    def tables(self) -> dict[str, list[Row]]:
        return {"Not fused": self.unfused, "Fused": self.fused}

    def time_ms(self, share: float) -> float | None:
        return share * self.times.total_us / 1000 if self.times.is_measured else None

    def _kernel(self, nodes: Nodes, group: PlannedGroup | None, reasons: Reasons) -> Kernel:
        graph = self.graph
        value = next(filter(None, graph.nodes[nodes[-1]].outputs), "")
        return Kernel(
            nodes,
            counted(graph.nodes[at].op for at in nodes)
            + ", folded" * bool(group and group.rewrite == "fold"),
            str(at_sizes(graph.types[value], graph.sizes)) if value in graph.types else "?",
            value,
            self.times.share(nodes),
            group,
            reasons.of(nodes[0], is_replaced=bool(group)) if len(nodes) == 1 else None,
        )


def share_of(rows: Sequence[Row]) -> float:
    return sum(row.share for row in rows)


def count_of(rows: Sequence[Row]) -> int:
    return sum(len(row.kernels) for row in rows)


def _rows(kernels: Sequence[Kernel]) -> list[Row]:
    """Costliest first."""
    alike: defaultdict[object, list[Kernel]] = defaultdict(list)
    for kernel in sorted(kernels, key=lambda kernel: -kernel.share):
        ops = () if kernel.reason and kernel.reason.kind == UNKNOWN_OP else sorted(kernel.ops.split())
        alike[tuple(ops), kernel.reason, kernel.group is None].append(kernel)
    return sorted(map(Row, alike.values()), key=lambda row: -row.share)
