"""Versions of a kernel for when a run-time size is 1, so that the loop which filled the lanes is gone."""

from __future__ import annotations

from collections.abc import Iterator

from kernelgen.cpu.loops.schedule import schedule
from kernelgen.cpu.matmul.schedule import Plan, plan_contractions
from kernelgen.lower.group import can_lower, lower
from opgraph.fusion.group import Group
from opgraph.ops.dims import Dim, product, symbol
from opgraph.ops.layout import ShapeError

_MOST_VERSIONS = 2


def thin_versions(group: Group, plan: Plan, lanes: int) -> Iterator[tuple[str, Group]]:
    """Each such size, with the group in which it is 1. All versions take their weights packed alike."""
    if not group.symbols or group.family == "attention":
        return
    extents = list(_wanted_long(plan, lanes))
    for name in [name for name in group.symbols if symbol(name) in extents][:_MOST_VERSIONS]:
        shapes = [[1 if dim == symbol(name) else dim for dim in group.types[x].shape] for x in group.inputs]
        try:
            thin = group.with_shapes(shapes)
        except ShapeError:
            continue
        if can_lower(thin) and plan_contractions(lower(thin), lanes).packings == plan.packings:
            yield name, thin


def _wanted_long(plan: Plan, lanes: int) -> Iterator[Dim]:
    for siblings in plan.siblings:
        yield from (member.columns for member in siblings.members)
        if not plan.packings:
            yield product(cut.loop.extent for cut in siblings.rows.cuts)
    for stage in plan.stages:
        if len(stage.rows) > 1 and not any(load.guards for one in stage.passes for load in one.loads):
            chosen = schedule(stage, lanes)
            turned = chosen.rows[-1:] if chosen.tiles else ()
            yield from (var.extent for var in (*chosen.vectors.values(), *turned) if var in stage.rows)
