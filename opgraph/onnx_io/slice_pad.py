"""The parameters of Slice and Pad, read the same way for fusable nodes and for opaque ones."""

from __future__ import annotations

from opgraph.onnx_io.node_view import Call
from opgraph.ops.dims import Dim


def sliced_axes(call: Call) -> tuple[int, ...]:
    count = len(call.attrs["starts"]) if "starts" in call.attrs else call.types[call.inputs[1]].elements
    if count > call.rank:
        raise ValueError("it has more bounds than axes")
    return call.axes(call.ints("axes", 3) or tuple(range(count)))


def slice_bounds(call: Call) -> dict[int, tuple[Dim, Dim, int]]:
    """Start, end and step for each axis that is cut, as the file has them."""
    axes = sliced_axes(call)
    steps = call.ints("steps", 4) or (1,) * len(axes)
    bounds = zip(call.dims("starts", 1) or (), call.dims("ends", 2) or (), steps, strict=True)
    return dict(sorted(zip(axes, bounds, strict=True)))


def clamped(start: int, end: int, step: int, extent: int) -> range:
    """The positions that a Slice keeps."""
    start, end = (bound + extent if bound < 0 else bound for bound in (start, end))
    # A longer step keeps the same single element, and could overflow a stride.
    step = max(-extent - 1, min(step, extent + 1))
    if step > 0:
        return range(max(0, min(start, extent)), max(0, min(end, extent)), step)
    return range(min(max(0, start), extent - 1), max(-1, min(end, extent - 1)), step)


def pad_widths(call: Call) -> tuple[Dim, ...]:
    """The widths before every axis, then those after."""
    axes = call.axes(call.ints("axes", 3) or tuple(range(call.rank)))
    places = (*axes, *(axis + call.rank for axis in axes))
    widths = dict(zip(places, call.dims("pads", 1) or (), strict=True))
    return tuple(widths.get(place, 0) for place in range(2 * call.rank))
