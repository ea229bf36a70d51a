"""Samples: one decision, between a group as one kernel and the kernels that it would replace."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from opgraph.fusion.group import Cut, Group, cut, digest
from opgraph.graph import Graph


@dataclass(frozen=True)
class Sample:
    group: Group
    parts: tuple[tuple[int, ...], ...]
    """The unfused side's kernels, in an order that they can run in, as nodes of the group.

    Views are in no part. A single part is a single-op replacement: the unfused side is the runtime's op.
    """

    @cached_property
    def key(self) -> str:
        return digest([self.group.key, sorted(self.parts)])

    @property
    def is_single_op(self) -> bool:
        return len(self.parts) == 1

    @cached_property
    def part_cuts(self) -> tuple[Cut, ...]:
        """Each part as a group. `group.storage` tells which buffer one of its values lies in."""
        return tuple(cut(self.group, part) for part in self.parts)

    def to_json(self) -> dict[str, Any]:
        return {"group": self.group.to_json(), "parts": self.parts}

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> Sample:
        """Raises `ValueError`, `LookupError` or `TypeError` for anything but a well-formed sample."""
        sample = Sample(Group.from_json(data["group"]), tuple(map(tuple, data["parts"])))
        if {at for part in sample.parts for at in part} != set(sample.group.working_nodes):
            raise ValueError("its parts do not cover its group")
        return sample


def sample_of(graph: Graph, parts: Iterable[Iterable[int]]) -> Sample:
    """The decision to run `parts`, given in run order, as one kernel, at the sizes to decide for."""
    working = [[at for at in part if graph.nodes[at].kind != "view"] for part in parts]
    whole = cut(graph, (at for part in working for at in part))
    position = {at: own for own, at in enumerate(whole.nodes)}
    return Sample(
        whole.group.as_sampled(), tuple(tuple(sorted(position[at] for at in p)) for p in working if p)
    )


def op_by_op(group: Group) -> Sample:
    return Sample(group.as_sampled(), tuple((at,) for at in group.working_nodes))
