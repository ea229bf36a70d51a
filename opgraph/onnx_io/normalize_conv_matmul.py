"""The attributes of matmul, conv and window ops, from an ONNX node. Each reader may raise `Opaque`."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from opgraph.onnx_io.node_view import Call, Opaque
from opgraph.ops.conv_pool import slides
from opgraph.ops.dims import Dim, Shape, size_of
from opgraph.ops.layout import Ints
from opgraph.ops.resize import ROUNDINGS, SOURCES, is_exact_scale
from opgraph.ops.table import ACTIVATIONS, OPS, activation_parameters

Attrs = dict[str, Any]

_FIRST_OPSET_TO_CLIP_WINDOWS = 19
_FIRST_OPSET_WITH_COORDINATE_MODES = 11


def block(call: Call, row: str) -> Attrs:
    if "block" not in OPS[row].attrs:
        return {}
    if call.nchwc_block is None:
        raise Opaque("unknown op: its block size is that of the CPU that saved the model")
    return {"block": call.nchwc_block}


def _activation(call: Call, row: str) -> Attrs:
    if "activation" not in OPS[row].attrs:
        return {}
    name = call.require("activation", "", *ACTIVATIONS)
    wanted = activation_parameters(name)
    if OPS[row].kind == "matmul":
        given = [call.attrs.get(f"activation_{each}", OPS[name].attrs[each]) for each in wanted]
    else:
        given = list(call.attrs.get("activation_params", ()))[: len(wanted)]
    if len(given) != len(wanted):
        raise Opaque(f"unknown attribute value: {name} without its parameters")
    alpha, beta, *_ = (float(np.float32(each + 0.0)) for each in (*given, 0, 0))
    return {"activation": name, "activation_alpha": alpha, "activation_beta": beta}


def product(call: Call, row: str) -> Attrs:
    flags = {name: call.require(name, 0, 1) for name in OPS[row].attrs if name.startswith("trans")}
    return flags | _activation(call, row)


def _ints(call: Call, name: str, default: Ints) -> Ints:
    values = tuple(call.attrs.get(name) or default)
    if not all(isinstance(value, int) for value in values):
        raise TypeError(name)
    return values


def _window(call: Call, kernel: Shape) -> Attrs:
    ones = (1,) * len(kernel)
    strides, dilations = _ints(call, "strides", ones), _ints(call, "dilations", ones)
    pads = _ints(call, "pads", (0, 0) * len(kernel))
    auto_pad = call.require("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    if auto_pad != "NOTSET" and (any(pads) or call.attrs.get("ceil_mode")):
        raise Opaque("runtimes disagree on auto_pad beside pads or ceil_mode")
    if auto_pad.startswith("SAME"):
        needed = list(map(_same_padding, call.shape()[2:], kernel, strides))
        if dilations != ones or min(needed) < 0:
            raise Opaque("runtimes disagree on how it is padded")
        less, more = [each // 2 for each in needed], [each - each // 2 for each in needed]
        pads = (*less, *more) if auto_pad == "SAME_UPPER" else (*more, *less)
    return {"strides": strides, "dilations": dilations, "pads": pads}


def _same_padding(extent: Any, taps: Any, stride: int) -> int:
    if not isinstance(taps, int) or (stride != 1 and not isinstance(extent, int)):
        raise Opaque("its padding is known only at run time")
    return taps - 1 if stride == 1 else int(taps - (extent % stride or stride))


def conv(call: Call, row: str) -> Attrs:
    call.require("kernel_shape", call.shape(1)[2:])
    group = {"group": operator.index(call.attrs.get("group", 1))}
    return group | _window(call, call.shape(1)[2:]) | _activation(call, row) | block(call, row)


def conv_transpose(call: Call, row: str) -> Attrs:
    kernel = call.require("kernel_shape", call.shape(1)[2:])
    call.require("auto_pad", "NOTSET")
    call.require("dilations", (1,) * len(kernel))
    return {
        "group": operator.index(call.attrs.get("group", 1)),
        "strides": _ints(call, "strides", (1,) * len(kernel)),
        "pads": _ints(call, "pads", (0, 0) * len(kernel)),
        "output_padding": _ints(call, "output_padding", (0,) * len(kernel)),
    }


def pool(call: Call, row: str) -> Attrs:
    kernel = _ints(call, "kernel_shape", ())
    window = _window(call, kernel) | {"ceil_mode": call.require("ceil_mode", 0, 1)}
    attrs = {"kernel_shape": kernel} | window | block(call, row)
    if "count_include_pad" not in OPS[row].attrs:
        return attrs
    counts_pads = call.require("count_include_pad", 0, 1)
    # Where there is no padding, ONNX's reference counts the overhang in every opset.
    clips = "block" not in attrs and call.opset >= _FIRST_OPSET_TO_CLIP_WINDOWS and any(window["pads"])
    may_count_more = counts_pads and not clips
    if may_count_more and any(way.overrun > way.after for way in slides(call.shape()[2:], kernel, **window)):
        raise Opaque("runtimes disagree on the size of a window that ends beyond its padding")
    return attrs | {"count_include_pad": counts_pads}


def resize(call: Call, row: str) -> Attrs:
    """Resize, and both Upsample ops."""
    mode = call.require("mode", "nearest", "linear")
    call.require("antialias", 0)
    call.require("keep_aspect_ratio_policy", "stretch")
    has_modes = call.op == "Resize" and call.opset >= _FIRST_OPSET_WITH_COORDINATE_MODES
    ratios = _ratios(call, has_modes)
    if has_modes:
        coordinates = call.require("coordinate_transformation_mode", *SOURCES)
        rounding = call.require("nearest_mode", *ROUNDINGS)
    else:
        coordinates = call.require("coordinate_transformation_mode", "asymmetric", *SOURCES)
        rounding = "floor"
        if mode == "nearest" and (min(ratios) < 1 or coordinates != "asymmetric"):
            raise Opaque("runtimes disagree on the pixel that it reads")
    return block(call, row) | {
        "mode": mode,
        "coordinates": coordinates,
        "rounding": rounding if mode == "nearest" else "floor",
        "up": tuple(ratio.numerator for ratio in ratios),
        "down": tuple(ratio.denominator for ratio in ratios),
    }


def _ratio(size: Dim, extent: Dim, sizes: Mapping[str, int]) -> Fraction | None:
    """Of two run-time extents, the whole ratio that they have at `sizes`. A kernel checks it."""
    if isinstance(size, int) != isinstance(extent, int):
        return None
    ratio = Fraction(size_of(size, sizes), size_of(extent, sizes))
    return ratio if isinstance(size, int) or ratio.denominator == 1 else None


def _ratios(call: Call, has_modes: bool) -> list[Fraction]:
    axes = call.axes(_ints(call, "axes", tuple(range(call.rank))))
    if has_modes and call.has(3):
        if "axes" in call.attrs and call.content(3).dtype == object:
            raise Opaque("run-time parameter")
        sized = zip(call.dims("", 3) or (), (call.shape()[axis] for axis in axes), strict=True)
        given = [_ratio(size, extent, call.sizes) for size, extent in sized]
    else:
        scales = call.attrs.get("scales") or call.content(2 if has_modes else 1).tolist()
        given = [Fraction(scale) for scale in scales]
        if not all(ratio is not None and is_exact_scale(ratio.denominator) for ratio in given):
            raise Opaque("its extents depend on rounding")
    ratios = dict(zip(axes, given, strict=True))
    found = [ratio for axis in range(call.rank) if (ratio := ratios.get(axis, Fraction(1))) is not None]
    if len(found) != call.rank:
        raise Opaque("its scale is known only at run time")
    return found
