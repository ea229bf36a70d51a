"""The sweeps of a device that is unlike a CPU: over far more sizes, and over the float types.

They take the CPU's samples as their start, and so keep the variety of those in all else.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import cycle

import numpy as np

from discovery.sampling.shape_sweeps import Resize, Sweep, largest_bytes
from gpu_profiler.backends.backend import Backend
from gpu_profiler.measure.flop_estimate import work_of
from gpu_profiler.measure.tied_axes import common_extent, tied_axes, with_extent
from opgraph.fusion.group import Group
from opgraph.fusion.sample import Sample
from opgraph.ops.dims import size_of
from opgraph.ops.kinds import VENDORED
from opgraph.ops.layout import ShapeError
from opgraph.ops.tensors import DTYPES, FLOATS, LARGEST, TensorType

_MOST_WORK = 2e11
"""About a millisecond on Tensor Cores."""
_BLOCK = 8
"""Long axes stay multiples of this, so that growing does not cost a sample its alignment."""


@dataclass(frozen=True)
class Rescale:
    dtype: str
    largest_bytes: int
    """0 leaves the shapes as they are."""

    def __call__(self, sample: Sample) -> Sample:
        group = sample.group
        with suppress(ShapeError):
            group = retyped(group, self.dtype)
        if self.largest_bytes > largest_bytes(group):
            with suppress(ShapeError):
                return Sample(_grown(group, self.largest_bytes), sample.parts)
        # Resizing any other axis would give a matmul or a conv sizes that no model has.
        if self.largest_bytes and not any(node.kind in VENDORED for node in group.nodes):
            return Resize(self.largest_bytes)(Sample(group, sample.parts))
        return Sample(group, sample.parts)


def device_sweeps(backend: Backend) -> Iterator[Sweep]:
    """Without end. Every size meets every type, provided that their numbers have no common factor."""
    return map(Rescale, cycle(backend.swept_dtypes), cycle(backend.swept_bytes))


def retyped(group: Group, dtype: str) -> Group:
    """With `dtype` for its one float type. Raises `ShapeError` if it has none or several."""
    old, *others = {tensor.dtype for tensor in group.types.values()} & FLOATS or [""]
    if others or not old:
        raise ShapeError("it has no single float type")
    types = {x: TensorType(dtype, t.shape) if t.dtype == old else t for x, t in group.types.items()}
    literals = dict(group.literals)
    for name, value in literals.items():
        if group.types[name].dtype == old:
            # A mask's lowest number stays finite, as converters keep it.
            wide = value.astype(np.float32)
            within = np.where(np.isinf(wide), wide, wide.clip(-LARGEST[dtype], LARGEST[dtype]))
            literals[name] = within.astype(DTYPES[dtype])
    nodes = [
        replace(n, attrs={**n.attrs, "to": dtype}) if n.attrs.get("to") == old else n for n in group.nodes
    ]
    changed = replace(group, types=types, literals=literals)
    return changed.with_shapes([types[x].shape for x in group.inputs], nodes)


def _grown(group: Group, nbytes: int) -> Group:
    """Along the outermost axis of its largest output, as with a larger batch."""
    if any(node.kind == "conv" for node in group.nodes):
        group = _batched(group)
    output, tied = max(group.outputs, key=lambda value: group.types[value].nbytes), tied_axes(group)
    if not (axes := next((axes for (value, _), axes in tied.items() if value == output), None)):
        raise ShapeError("its result is one element")
    values = [value for value, _ in axes]
    largest = max(values, key=lambda value: group.types[value].nbytes)
    growth = min(nbytes / group.types[largest].nbytes, _MOST_WORK / size_of(work_of(group), {}))
    extent = max(2, round(common_extent(group, axes) * growth ** (1 / max(map(values.count, values)))))
    return with_extent(group, axes, extent - extent % _BLOCK * (extent > _BLOCK**2))


def _batched(group: Group) -> Group:
    """With two images where it has one, since an axis of 1 is tied to nothing. Raises `ShapeError`."""
    image = next(group.types[node.inputs[0]].extents for node in group.nodes if node.kind == "conv")
    if image[0] > 1:
        return group

    def doubled(shape: Iterable[int]) -> tuple[int, ...]:
        first, *rest = shape
        return 2 * first, *rest

    images = {x for x in group.inputs if x not in group.constants and len(group.types[x].shape) > 2}
    shapes = [doubled(group.types[x].extents) if x in images else group.types[x].shape for x in group.inputs]
    nodes = [
        replace(n, attrs={"shape": doubled(n.attrs["shape"])}) if "shape" in n.attrs else n
        for n in group.nodes
    ]
    return group.with_shapes(shapes, nodes)
