"""A trial: two ways to run one group, and where their buffers lie in one arena."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from opgraph.group import Group, cut
from opgraph.sample import Sample

Parts = tuple[tuple[int, ...], ...]

GUARD_BYTES = 256
_PAGE_BYTES = 4096
_STAGGER_BYTES = 256
_REFERENCE_COPIES = 8
"""How many float64 arrays of the largest value's size the reference and its comparison hold at once."""


@dataclass(frozen=True)
class Step:
    """One kernel of a side."""

    group: Group
    buffers: tuple[str, ...]
    """The trial's values that hold this group's inputs, then its outputs."""


@dataclass(frozen=True)
class Slot:
    """A buffer, with `GUARD_BYTES` that are nobody's on each side."""

    offset: int
    nbytes: int


@dataclass(frozen=True)
class Layout:
    slots: tuple[Slot, ...]
    """The group's inputs, its outputs, and then room for intermediates."""
    fused: tuple[tuple[int, ...], ...]
    unfused: tuple[tuple[int, ...], ...]
    """For each step, the offsets of its buffers."""

    @property
    def nbytes(self) -> int:
        return self.slots[-1].offset + self.slots[-1].nbytes + GUARD_BYTES


@dataclass(frozen=True)
class Trial:
    group: Group
    """Static."""
    fused: Parts
    unfused: Parts
    """Each side's kernels in run order, as nodes of the group. No parts means the runtime's own op."""

    @cached_property
    def fused_steps(self) -> tuple[Step, ...]:
        return tuple(map(self._step, self.fused))

    @cached_property
    def unfused_steps(self) -> tuple[Step, ...]:
        return tuple(map(self._step, self.unfused))

    @cached_property
    def layout(self) -> Layout:
        """Both sides use the same input and output buffers, and the same room for intermediates."""
        sizes = [self.group.types[name].nbytes for name in (*self.group.inputs, *self.group.outputs)]
        sides = (self.fused_steps, self.unfused_steps)
        homes = [_assign_slots(self.group, steps, sizes) for steps in sides]
        slots = staggered_slots(sizes)
        fused, unfused = (
            tuple(tuple(slots[home[name]].offset for name in step.buffers) for step in steps)
            for steps, home in zip(sides, homes, strict=True)
        )
        return Layout(slots, fused, unfused)

    @property
    def reference_bytes(self) -> int:
        """An estimate, on the high side, of the host memory that verifying takes."""
        elements = {name: tensor.elements for name, tensor in self.group.types.items()}
        edge = [elements[name] for name in (*self.group.inputs, *self.group.outputs)]
        intermediates = len(self.layout.slots) - len(edge)
        return 8 * (3 * sum(edge) + (_REFERENCE_COPIES + intermediates) * max(elements.values()))

    def _step(self, part: Sequence[int]) -> Step:
        group = self.group
        if set(part) >= set(group.working_nodes):
            return Step(group, (*group.inputs, *group.outputs))
        piece = cut(group, part)
        return Step(piece.group, tuple(map(group.storage, (*piece.inputs, *piece.outputs))))


def trial_of(sample: Sample) -> Trial:
    return Trial(sample.group, (sample.group.working_nodes,), () if sample.is_takeover else sample.parts)


def staggered_slots(sizes: Sequence[int]) -> tuple[Slot, ...]:
    """Each buffer starts a little earlier in its page than the one before.

    A CPU holds up a load that follows a store to the same place in another page (4K aliasing).
    Results lie after operands, so this way the stores trail the loads and are never in their way.
    """
    slots, end = [], 0
    for at, nbytes in enumerate(sizes):
        start = end + 2 * GUARD_BYTES
        start += (-at * _STAGGER_BYTES - start) % _PAGE_BYTES
        slots.append(Slot(start, nbytes))
        end = start + nbytes
    return tuple(slots)


def _assign_slots(group: Group, steps: Sequence[Step], sizes: list[int]) -> Mapping[str, int]:
    """Each value's slot; new ones join `sizes`. As in a runtime, an intermediate takes any that is idle."""
    first: dict[str, int] = {}
    last: dict[str, int] = {}
    for at, step in enumerate(steps):
        for name in step.buffers:
            first.setdefault(name, at)
            last[name] = at
    homes = {name: at for at, name in enumerate((*group.inputs, *group.outputs))}
    needed_from = {homes[name]: first.get(name, 0) for name in group.outputs}
    busy_until = dict.fromkeys(range(len(group.inputs), len(sizes)), -1)
    for name in first:
        if name not in homes:
            nbytes = group.types[name].nbytes
            idle = [
                slot
                for slot, until in busy_until.items()
                if until < first[name]
                and last[name] < needed_from.get(slot, math.inf)
                and sizes[slot] >= nbytes
            ]
            homes[name] = min(idle, key=sizes.__getitem__, default=len(sizes))
            busy_until[homes[name]] = last[name]
            if not idle:
                sizes.append(nbytes)
    return homes
