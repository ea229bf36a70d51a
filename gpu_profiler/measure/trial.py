"""A trial: two ways to run one group, and where their buffers lie in one arena."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Protocol, runtime_checkable

from gpu_profiler.measure.device import Device
from opgraph.fusion.conv_fold import Fold, fold_of
from opgraph.fusion.group import Cut, Group, cut
from opgraph.fusion.sample import Parts, Sample
from opgraph.graph import Graph
from opgraph.ops.layout import ShapeError
from opgraph.ops.tensors import Array, TensorType

Runner = Literal["kernel", "vendor", "either"]

GUARD_BYTES = 256
_PAGE_BYTES = 4096
_STAGGER_BYTES = 256
_REFERENCE_COPIES = 8
"""How many float64 arrays of the largest result's size the reference and its comparison hold at once."""
_INPUT_COPIES = 4
"""Likewise for each input: as drawn, widened and disturbed, and a weight as each side packs it."""


@dataclass(frozen=True)
class Step:
    """One kernel of a side."""

    group: Group
    buffers: tuple[str, ...]
    """The trial's values that hold this group's inputs, then its outputs."""
    runner: Runner = "either"
    """`either` is the vendor's op if the device has one for the group, and else our kernel."""
    free: Group | None = None
    """As `Sample.free`."""

    @staticmethod
    def of(piece: Cut, whole: Graph, runner: Runner = "either") -> Step:
        """`piece` was cut from `whole`, and may have run-time sizes."""
        group = piece.group.as_sampled()
        buffers = tuple(whole.storage(piece.values[name]) for name in (*group.inputs, *group.outputs))
        return Step(group, buffers, runner, piece.group if piece.group.symbols else None)

    @property
    def shipped(self) -> Group:
        """What its kernel is compiled for."""
        return self.free or self.group

    def is_vendors(self, device: Device[Any]) -> bool:
        return self.runner == "vendor" or (self.runner == "either" and device.has_vendor_op(self.group))


@dataclass(frozen=True)
class _Folded:
    """A part that runs as one convolution with new weights."""

    fold: Fold
    sources: Mapping[str, str]
    """The trial's value for each of the part's inputs."""
    weights: Mapping[str, str]
    """The name in the trial of each of the convolution's constants."""


@dataclass(frozen=True)
class Slot:
    """A buffer, with `GUARD_BYTES` that are nobody's on each side."""

    offset: int
    nbytes: int


@dataclass(frozen=True)
class Layout:
    slots: tuple[Slot, ...]
    """The trial's inputs, its outputs, and then room for intermediates."""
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
    """Each side's kernels in run order, as nodes of the group. No parts means the group in the stock runtime.

    A part that is one matmul, conv, window or gather op runs as the vendor's, unless it is the whole
    fused side. One that can be folded into a convolution's weights runs as that convolution.
    """
    single_ops: frozenset[int] = frozenset()
    unfused_single_ops: frozenset[int] = frozenset()
    """Further nodes that each side runs as our kernels although they are alone."""
    free: Group | None = field(default=None, kw_only=True)
    """As `Sample.free`."""
    brief: bool = field(default=False, kw_only=True)
    """As `time_sides` takes it."""

    @cached_property
    def fused_steps(self) -> tuple[Step, ...]:
        return tuple(
            self._step(part, len(self.fused) == 1 or not self.single_ops.isdisjoint(part))
            for part in self.fused
        )

    @cached_property
    def unfused_steps(self) -> tuple[Step, ...]:
        stock = Step(self.group, (*self.group.inputs, *self.group.outputs), "vendor")
        steps = (self._step(part, not self.unfused_single_ops.isdisjoint(part)) for part in self.unfused)
        return tuple(steps) or (stock,)

    @cached_property
    def types(self) -> Mapping[str, TensorType]:
        """Of the group's values, and of the folded weights."""
        folded = {
            name: each.fold.conv.types[own]
            for each in self._folded.values()
            for own, name in each.weights.items()
        }
        return {**self.group.types, **folded}

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        """The group's, and then the folded weights."""
        return (*self.group.inputs, *(name for name in self.types if name not in self.group.types))

    def input_arrays(self, feeds: Mapping[str, Array]) -> list[Array]:
        arrays = dict(feeds)
        for each in self._folded.values():
            made = each.fold.operands(
                {own: feeds[name] for own, name in each.sources.items() if name in feeds}
            )
            arrays |= {name: made[own] for own, name in each.weights.items()}
        return [arrays[name] for name in self.inputs]

    @cached_property
    def layout(self) -> Layout:
        """Both sides use the same input and output buffers, and the same room for intermediates."""
        sizes = [self.types[name].nbytes for name in (*self.inputs, *self.group.outputs)]
        sides = (self.fused_steps, self.unfused_steps)
        homes = [_assign_slots(self, steps, sizes) for steps in sides]
        slots = staggered_slots(sizes)
        fused, unfused = (
            tuple(tuple(slots[home[name]].offset for name in step.buffers) for step in steps)
            for steps, home in zip(sides, homes, strict=True)
        )
        return Layout(slots, fused, unfused)

    @property
    def reference_bytes(self) -> int:
        """An estimate, on the high side, of the host memory that verifying takes."""
        group = self.group
        inputs, outputs = (
            sum(group.types[v].elements for v in side) for side in (group.inputs, group.outputs)
        )
        largest = max(group.types[name].elements for name in group.producer)
        intermediates = len(self.layout.slots) - len(self.inputs) - len(group.outputs)
        return 8 * (_INPUT_COPIES * inputs + 3 * outputs + (_REFERENCE_COPIES + intermediates) * largest)

    def peak_bytes(self, steps: Sequence[Step], scratch_bytes: Sequence[int]) -> int:
        """The most that a side holds in any step: its inputs, the live results, and that step's scratch.

        A result is alive from the step that makes it to the last that reads it, and an output to the end.
        It is counted from sizes, not read from an allocator. So it leaves out the padding of packed weights,
        the workspace of ONNX Runtime's own ops, stacks, registers and shared memory.
        """
        if steps[0].runner == "vendor":
            steps = [self._step((at,)) for at in self.group.working_nodes]
            scratch_bytes = [0] * len(steps)
        first, last = _lifetimes(steps)
        first |= dict.fromkeys(first.keys() & self.inputs, 0)
        last |= dict.fromkeys((*self.inputs, *self.group.outputs), len(steps))
        return max(
            scratch + sum(self.types[name].nbytes for name in first if first[name] <= at <= last[name])
            for at, scratch in enumerate(scratch_bytes)
        )

    @cached_property
    def _folded(self) -> Mapping[tuple[int, ...], _Folded]:
        folded = {}
        for part in (*self.fused, *self.unfused):
            if len(part) > 1 and any(self.group.nodes[at].kind == "conv" for at in part):
                step = self._piece(part, "either")
                if fold := fold_of(step.group):
                    weights = {x: f"{x} of {part}" for x in sorted(fold.conv.constants)}
                    sources = dict(zip(step.group.inputs, step.buffers, strict=False))
                    folded[part] = _Folded(fold, sources, weights)
        return folded

    def _step(self, part: tuple[int, ...], is_ours: bool = False) -> Step:
        step = self._piece(part, "kernel" if is_ours else "either")
        if folded := self._folded.get(part):
            conv = folded.fold.conv
            operands = (folded.weights.get(x) or folded.sources[folded.fold.image] for x in conv.inputs)
            return Step(conv, (*operands, *step.buffers[len(step.group.inputs) :]))
        return step

    def _piece(self, part: Sequence[int], runner: Runner) -> Step:
        group = self.group
        if set(part) >= set(group.working_nodes):
            return Step(group, (*group.inputs, *group.outputs), runner, self.free)
        # A lone op whose free sizes no kernel could follow stands in at fixed ones, which is no weaker.
        with suppress(ShapeError):
            return Step.of(cut(self.free or group, part), group, runner)
        return Step.of(cut(group, part), group, runner)


def trial_of(sample: Sample, brief: bool = False, replaced: frozenset[int] = frozenset()) -> Trial:
    """The unfused side runs the lone ops that are `replaced` as our kernels, and not the library's."""
    fused, unfused = (sample.group.working_nodes,), () if sample.is_single_op else sample.parts
    return Trial(sample.group, fused, unfused, unfused_single_ops=replaced, free=sample.free, brief=brief)


@runtime_checkable
class _Restating(Protocol):
    """A `Device` whose compiler takes a whole side at once, and not a kernel at a time."""

    def restated(self, trial: Trial) -> Trial: ...


def as_run_by(device: Device[Any], trial: Trial) -> Trial:
    return device.restated(trial) if isinstance(device, _Restating) else trial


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


def _lifetimes(steps: Sequence[Step]) -> tuple[dict[str, int], dict[str, int]]:
    """The first step that uses each value, and the last."""
    first: dict[str, int] = {}
    last: dict[str, int] = {}
    for at, step in enumerate(steps):
        for name in step.buffers:
            first.setdefault(name, at)
            last[name] = at
    return first, last


def _assign_slots(trial: Trial, steps: Sequence[Step], sizes: list[int]) -> Mapping[str, int]:
    """Each value's slot; new ones join `sizes`. As in a runtime, an intermediate takes any that is idle."""
    group, (first, last) = trial.group, _lifetimes(steps)
    homes = {name: at for at, name in enumerate((*trial.inputs, *group.outputs))}
    needed_from = {homes[name]: first.get(name, 0) for name in group.outputs}
    busy_until = dict.fromkeys(range(len(trial.inputs), len(sizes)), -1)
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
