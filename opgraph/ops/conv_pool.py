"""The geometry of convolutions and pools.

With a `block`, an image has ONNX Runtime's NCHWc layout: declared as [N, C, H, W], and stored as
[N, C / block, H, W, block]. An omitted operand's shape is None.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from opgraph.ops.dims import Dim, Shape, exact_quotient, floor_quotient, never_negative, product
from opgraph.ops.geometry import Affine, Axis, Geometry, along
from opgraph.ops.layout import Ints, ShapeError, Unequal, number, require_equal, whole
from opgraph.ops.tensors import LARGEST

FINITE_MAX = f"max(row_max(x), {-LARGEST['f32']})"
"""ONNX Runtime starts most max pools from the lowest float32, so they never give -inf."""


@dataclass(frozen=True)
class Slide:
    """A window's way along one axis of an image."""

    extent: Dim
    taps: int
    stride: int
    dilation: int
    before: int
    after: int
    count: Dim
    """How many places it stops at."""
    overrun: int
    """How far the last window reaches beyond the image. For a run-time extent, the most that it can."""

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def room(self) -> Dim:
        """By how much the padded image is larger than a window."""
        return self.extent + self.before + self.after - self.span

    def axis(self, place_loop: int, tap_loop: int) -> Axis:
        at = Affine(((place_loop, self.stride), (tap_loop, self.dilation)), -self.before)
        return Axis(self.extent, at, "pad" if self.before or self.overrun > 0 else "never")


def slides(
    image: Shape, kernel: Shape, strides: Ints, dilations: Ints, pads: Ints, ceil_mode: int = 0
) -> list[Slide]:
    rank = len(image)
    if not rank or not rank == len(kernel) == len(strides) == len(dilations) == len(pads) / 2:
        raise ShapeError(f"its window does not fit an image of {rank} axes")
    if min(*map(number, kernel), *strides, *dilations) < 1 or min(pads) < 0:
        raise ShapeError("a window, stride, dilation or pad is out of range")
    found = []
    for extent, taps, stride, dilation, before, after in zip(
        image, map(number, kernel), strides, dilations, pads[:rank], pads[rank:], strict=True
    ):
        span = (taps - 1) * dilation + 1
        # The last place at which a window may start, counted from the end of the image.
        reach = before + after - span
        if isinstance(extent, int) and extent + reach < 0:
            raise ShapeError("its window is larger than its image")
        if ceil_mode:
            reach = min(reach + stride - 1, before - 1)
        count = floor_quotient(extent + reach, stride) + 1
        last_start = (count - 1) * stride - extent
        overrun = (last_start if isinstance(last_start, int) else reach) + span - before
        found.append(Slide(extent, taps, stride, dilation, before, after, count, overrun))
    return found


def conv(
    image: Shape,
    w: Shape,
    bias: Shape | None,
    residual: Shape | None = None,
    *,
    group: int,
    strides: Ints,
    dilations: Ints,
    pads: Ints,
    block: int = 1,
) -> Geometry:
    """The loops are batch, group, filter block, pixel and filter lane; then channel block, tap and lane.

    A blocked convolution has three forms. Dense: its filter is stored as [M / block, C / block,
    *taps, channel lane, filter lane]. Depthwise: each lane reads its own channel. With fewer channels
    than a block, its image is not blocked. The filter of those two is [M / block, C, *taps, lane].
    """
    ways = slides(image[2:], w[2:], strides, dilations, pads)
    filters, depth = number(w[0]), number(w[1])
    if group < 1 or image[1] != depth * group:
        raise Unequal(f"{image[1]} channels are not {group} groups of {depth}", image[1], depth * group)
    shape = (image[0], filters, *(way.count for way in ways))
    for given, wanted in ((bias, (filters,)), (residual, shape)):
        if given is not None:
            require_equal(given, wanted, "its bias or its residual does not fit its result")
    depthwise = block > 1 and depth == 1 and filters == group
    groups = whole(group, block) if depthwise else group
    lanes = block if depth >= block else 1
    kept = (image[0], groups, whole(filters, groups * block), *shape[2:], block)
    loops = (*kept, whole(depth, lanes), *w[2:], lanes)
    filter_lane, channel, channel_lane = len(kept) - 1, len(kept), len(loops) - 1
    reads = {
        "image": (
            *along(loops, 0, 1, channel),
            *(way.axis(3 + at, channel + 1 + at) for at, way in enumerate(ways)),
            *along(loops, filter_lane if depthwise else channel_lane),
        ),
        "w": along(loops, 1, 2, *range(channel, len(loops)), filter_lane),
    }
    if bias is not None:
        reads["bias"] = along(loops, 1, 2, filter_lane)
    if residual is not None:
        reads["residual"] = along(loops, *range(len(kept)))
    return Geometry(shape, kept, loops[channel:], reads, " + ".join(["dot(image, w)", *list(reads)[2:]]))


def conv_transpose(
    image: Shape, w: Shape, bias: Shape | None, *, group: int, strides: Ints, pads: Ints, output_padding: Ints
) -> Geometry:
    """The loops are batch, group, filter and, for each axis, pixel, half and phase; then channel and tap.

    Each of an axis's `stride` phases is a convolution with every `stride`-th tap. If the padding is half a
    stride, the later half of the phases reads one pixel further on. No other form avoids idle taps.
    """
    rank = len(image) - 2
    if rank < 1 or not rank == len(w) - 2 == len(strides) == len(output_padding) == len(pads) / 2:
        raise ShapeError(f"its window does not fit an image of {rank} axes")
    if min(group, *strides) < 1 or min(*pads, *output_padding) < 0:
        raise ShapeError("a group, stride or pad is out of range")
    require_equal(image[1:2], w[:1], f"{image[1]} channels do not fit its weights")
    kept: list[Dim] = [image[0], group, number(w[1])]
    reduced, channel = [whole(w[0], group)], 3 + 3 * rank
    counts, pixels, taps = [], [], []
    for at, (extent, width, stride) in enumerate(zip(image[2:], w[2:], strides, strict=True)):
        counts.append((extent - 1) * stride + width + output_padding[at] - sum(pads[at::rank]))
        skipped, shift = divmod(pads[at], stride)
        if 2 * shift % stride or number(width) % stride or exact_quotient(counts[-1], stride) is None:
            raise ShapeError("its window, padding or result is no whole number of strides")
        if isinstance(counts[-1], int) and counts[-1] < 1:
            raise ShapeError("its padding is larger than its result")
        pixel, tap = len(kept), channel + 1 + at
        kept += [whole(counts[-1], stride), 2 if shift else 1, stride - shift]
        reduced.append(whole(width, stride))
        is_inside = counts[-1] == extent * stride and width == stride and not pads[at]
        at_pixel = Affine(((pixel, 1), (pixel + 1, 1), (tap, -1)), skipped)
        pixels.append(Axis(extent, at_pixel, "never" if is_inside else "pad"))
        taps.append(Axis(width, Affine(((pixel + 1, -shift), (pixel + 2, 1), (tap, stride)), shift)))
    loops, shape = (*kept, *reduced), (image[0], group * w[1], *counts)
    reads = {"image": (*along(loops, 0, 1, channel), *pixels), "w": (*along(loops, 1, channel, 2), *taps)}
    if bias is not None:
        require_equal(bias, shape[1:2], "its bias does not fit its result")
        reads["bias"] = along(loops, 1, 2)
    return Geometry(
        shape, tuple(kept), tuple(reduced), reads, " + ".join(["dot(image, w)", *list(reads)[2:]])
    )


def _pool(x: Shape, ways: list[Slide], block: int, formula: str) -> Geometry:
    """The loops are batch, channel block, pixel and lane; then tap."""
    if any(max(way.before, way.after) >= way.taps or not _meets_image(way) for way in ways):
        raise ShapeError("a window may hold nothing but padding")
    counts = tuple(way.count for way in ways)
    kept = (x[0], whole(x[1], block), *counts, block)
    pixels = (way.axis(2 + at, len(kept) + at) for at, way in enumerate(ways))
    reads = {"x": (*along(kept, 0, 1), *pixels, *along(kept, len(kept) - 1))}
    taps, needs = tuple(way.taps for way in ways), tuple(way.room for way in ways)
    return Geometry((*x[:2], *counts), kept, taps, reads, formula, needs=needs)


def _meets_image(way: Slide) -> bool:
    """A dilated window that starts in the padding could step over the whole image."""
    return way.dilation == 1 or not way.before or never_negative(way.extent - way.dilation)


def starts_finite(strides: Ints, dilations: Ints, block: int) -> bool:
    """ONNX Runtime's plain max pools start from a pixel if they are dilated, or 2-D with a short stride."""
    return block > 1 or not (max(dilations) > 1 or (len(strides) == 2 and strides[-1] <= 2))


def max_pool(
    x: Shape, kernel_shape: Ints, strides: Ints, dilations: Ints, pads: Ints, ceil_mode: int, block: int = 1
) -> Geometry:
    ways = slides(x[2:], kernel_shape, strides, dilations, pads, ceil_mode)
    formula = FINITE_MAX if starts_finite(strides, dilations, block) else "row_max(x)"
    return replace(_pool(x, ways, block, formula), fill=-math.inf)


def average_pool(
    x: Shape,
    kernel_shape: Ints,
    strides: Ints,
    dilations: Ints,
    pads: Ints,
    ceil_mode: int,
    count_include_pad: int,
    block: int = 1,
) -> Geometry:
    """It divides by the taps that fall on the image, or on the image and its declared padding."""
    ways = slides(x[2:], kernel_shape, strides, dilations, pads, ceil_mode)
    counters: dict[str, Affine] = {}
    counts = []
    for at, way in enumerate(ways):
        beyond = {}
        if way.before and not count_include_pad:
            beyond[f"before{at}"] = Affine(((2 + at, -way.stride),), way.before)
        if way.overrun > (counted := way.after * count_include_pad):
            beyond[f"after{at}"] = Affine(
                ((2 + at, way.stride),), way.span - way.before - way.extent - counted
            )
        missed = (name if way.dilation == 1 else f"ceil({name} / {way.dilation})" for name in beyond)
        counts.append(" - ".join([str(way.taps), *(f"max({taps}, 0)" for taps in missed)]))
        counters |= beyond
    count = " * ".join(f"({count})" for count in counts) if counters else str(math.prod(kernel_shape))
    return replace(_pool(x, ways, block, f"row_sum(x) / ({count})"), counters=counters)


def global_pool(x: Shape, block: int, average: bool) -> Geometry:
    """The loops are batch, channel block and lane; then pixel."""
    if len(x) < 3:
        raise ShapeError("it has no image")
    loops = (x[0], whole(x[1], block), block, product(x[2:]))
    shape, reads = (*x[:2], *(1,) * len(x[2:])), {"x": along(loops, 0, 1, 3, 2)}
    if not average:
        return Geometry(shape, loops[:3], loops[3:], reads, FINITE_MAX)
    if isinstance(loops[3], int):
        return Geometry(shape, loops[:3], loops[3:], reads, f"row_sum(x) / {loops[3]}")
    return Geometry(
        shape, loops[:3], loops[3:], reads, "row_sum(x) / pixels", {}, {"pixels": Affine((), loops[3])}
    )
