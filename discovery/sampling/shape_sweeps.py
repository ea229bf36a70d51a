"""A sample at other shapes, so that the labels lie on both sides of every guard."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from discovery.sampling.free_sizes import with_free_sizes_of
from gpu_profiler.measure.tied_axes import Axis, Extents, common_extent, tied_axes, with_extent
from opgraph.fusion.group import Group
from opgraph.fusion.legality import why_illegal
from opgraph.fusion.partition import Planner
from opgraph.fusion.sample import Sample, sample_of
from opgraph.ops.layout import ShapeError
from opgraph.targets import Limits

KIB, MIB = 2**10, 2**20

Sweep = Callable[[Sample], Sample]
"""Raises `ShapeError` if the sample's ops do not allow it."""


@dataclass(frozen=True)
class Resize:
    largest_bytes: int
    """The size that the group's largest tensor is brought near to."""
    inner_extent: int = 0
    """If not 0, that tensor's last extent."""
    broadcast: Callable[[Extents], Extents] | None = None
    """Shrinks the inputs that only the producer reads, so that the consumer broadcasts its result."""

    def __call__(self, sample: Sample) -> Sample:
        resized = Sample(_resized(sample.group, self), sample.parts)
        return Sample(_broadcast(resized, self.broadcast), sample.parts) if self.broadcast else resized


def _one_row(shape: Extents) -> Extents:
    return (1,) * (len(shape) - 1) + shape[-1:]


def _one_column(shape: Extents) -> Extents:
    return shape[:-1] + (1,) * bool(shape)


def _one_slab(shape: Extents) -> Extents:
    outermost = next((axis for axis, extent in enumerate(shape) if extent > 1), None)
    return tuple(1 if axis == outermost else extent for axis, extent in enumerate(shape))


SWEEPS = (
    Resize(4 * KIB),
    Resize(256 * KIB, broadcast=_one_row),
    Resize(2 * MIB),
    Resize(128 * KIB, inner_extent=3),
    Resize(32 * KIB),
    Resize(1 * MIB, broadcast=_one_slab),
    Resize(512 * KIB, inner_extent=16384),
    Resize(256),
    Resize(512 * KIB, inner_extent=8),
    Resize(256 * KIB, broadcast=_one_column),
    Resize(256 * KIB),
    Resize(16 * KIB, broadcast=_one_row),
    Resize(256 * KIB, inner_extent=49),
    Resize(64 * KIB, inner_extent=20),
)
"""Neighbours differ widely, so that any few in a row already say something."""

BROADCAST_SWEEPS = tuple(sweep for sweep in SWEEPS if sweep.broadcast)

SINGLE_OP_SWEEPS = (
    Resize(2 * MIB),
    Resize(1 * MIB, inner_extent=49),
    Resize(512 * KIB),
    Resize(4 * KIB),
    Resize(1 * MIB, broadcast=_one_row),
    Resize(512 * KIB, inner_extent=3),
    Resize(4 * MIB),
    Resize(1 * MIB, inner_extent=16384),
    Resize(64 * KIB),
    Resize(1 * MIB, inner_extent=8),
    Resize(1 * MIB),
    Resize(2 * MIB, inner_extent=256),
)
"""Larger on the whole, because the cost of calling the runtime hides the time of a small op."""


def swept(sample: Sample, sweep: Sweep, limits: Limits) -> Sample | None:
    """None if the sample's ops do not allow the sweep. Its free sizes stay free wherever they can."""
    try:
        changed = sweep(sample)
    except ShapeError:
        return None
    if why_illegal(Planner(changed.group), changed.group.working_nodes, limits):
        return None
    with contextlib.suppress(ShapeError):
        return sample_of(with_free_sizes_of(sample, changed.group), changed.parts)
    return sample_of(changed.group, changed.parts)


def largest_bytes(group: Group) -> int:
    return max(tensor.nbytes for tensor in group.types.values())


def _resized(group: Group, sweep: Resize) -> Group:
    """Changes the outer axes first, as a batch or a sequence would."""
    largest = max(group.types, key=lambda value: group.types[value].nbytes)
    tied = tied_axes(group)
    free: list[frozenset[Axis]] = [axes for (value, _), axes in tied.items() if value == largest]
    if sweep.inner_extent and free:
        inner = free.pop()
        group = with_extent(group, inner, sweep.inner_extent)
        free = [axes for axes in free if axes != inner]
    for axes in dict.fromkeys(free):
        growth = sweep.largest_bytes / largest_bytes(group)
        if 0.7 < growth < 1.4:
            break
        # Attention scores have the sequence on two axes, and grow with its square.
        extent = common_extent(group, axes) * growth ** (1 / free.count(axes))
        with contextlib.suppress(ShapeError):
            group = with_extent(group, axes, max(2, round(extent)))
    return group


def _broadcast(sample: Sample, shrink: Callable[[Extents], Extents]) -> Group:
    """In a single-op replacement, the op's last operand stands for the producer."""
    group = sample.group
    if sample.is_single_op:
        shrunk = set(group.inputs[-1:])
    else:
        shrunk = {value for value in group.inputs if group.readers[value] <= set(sample.parts[0])}
    shapes = [group.types[value].extents for value in group.inputs]
    changed = group.with_shapes(
        [shrink(s) if x in shrunk else s for x, s in zip(group.inputs, shapes, strict=True)]
    )
    if changed == group or largest_bytes(changed) != largest_bytes(group):
        raise ShapeError("nothing would be broadcast")
    return changed
