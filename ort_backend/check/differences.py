"""How far apart two runs of a model are."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto

from gpu_profiler.measure.random_inputs import glance
from opgraph.files.protos import nested_nodes
from opgraph.graph import Graph
from opgraph.ops.tensors import Array
from ort_backend.check.seeded_ops import is_random
from ort_backend.load.node_order import names_read

_TOLERANCE = {"float16": (4e-3, 1e-4), "float32": (1e-4, 1e-6), "float64": (1e-4, 1e-6)}
"""Relative to an element plus its tensor's usual size, and absolute. Other types must be equal."""
_AS_MUCH = 1.5
"""Two draws of the same rounding noise differ in size by up to about this."""
_SCRAMBLED = 100
"""A median gap, in tolerances."""
_WILDEST_DRAW = 10

Outputs = Mapping[str, Any]


def apart(got: Array, wanted: Array, is_half: bool = False) -> Array:
    """Which elements of two arrays of one shape and type differ by more than rounding."""
    if wanted.dtype.name not in _TOLERANCE:
        return np.asarray(got != wanted)
    with np.errstate(all="ignore"):
        return ~np.isclose(got, wanted, *_tolerances(wanted, is_half), equal_nan=True)


def distance(got: Any, wanted: Any, is_half: bool = False) -> float:
    """Between two values of one output: the root of the squares of the gaps that are beyond rounding.

    A gap counts in tolerances, so that a mask's huge values hide nothing, and an unequal integer counts 1.
    `is_half` says that the output has only float16's digits, whatever its type.
    """
    have, want = _arrays(got), _arrays(wanted)
    if [(a.dtype, a.shape) for a in have] != [(a.dtype, a.shape) for a in want]:
        return math.inf
    total = 0.0
    for a, b in zip(have, want, strict=True):
        if (mask := apart(a, b, is_half)).any() and b.dtype.name in _TOLERANCE:
            (relative, absolute), exact = _tolerances(b, is_half), b[mask].astype(np.float64)
            with np.errstate(all="ignore"):
                total += float(np.square((a[mask] - exact) / (absolute + relative * np.abs(exact))).sum())
        else:
            total += int(mask.sum())
    return math.inf if math.isnan(total) else math.sqrt(total)


def is_noise(
    got: Sequence[Any], control: Sequence[Any], wanted: Sequence[Any], is_half: bool = False
) -> bool:
    """Whether runs of one output are as near to `wanted` as those of `control`, which only rounds otherwise.

    Where rounding moves most of an output far, as it does a waveform's phase, a few elements decide the
    distance. The median gap then stands in for it.
    """
    ours, its_own = (distance(list(side), list(wanted), is_half) for side in (got, control))
    if its_own == math.inf or ours > _WILDEST_DRAW * its_own:
        return False
    if ours <= _AS_MUCH * its_own:
        return True
    usual = _median_gap(control, wanted)
    return usual >= _SCRAMBLED and _median_gap(got, wanted) <= _AS_MUCH * usual


def _median_gap(got: Sequence[Any], wanted: Sequence[Any]) -> float:
    """In tolerances, over the floats of several values of one output, whose shapes agree."""
    gaps = [np.zeros(1)]
    for a, b in zip(_arrays(list(got)), _arrays(list(wanted)), strict=True):
        if b.dtype.name in _TOLERANCE:
            relative, absolute = _tolerances(b, is_half=False)
            with np.errstate(all="ignore"):
                gaps.append(np.ravel(np.abs(a - b) / (absolute + relative * np.abs(b))))
    return float(np.nanmedian(np.concatenate(gaps)))


def _tolerances(wanted: Array, is_half: bool) -> tuple[float, float]:
    relative, absolute = _TOLERANCE["float16" if is_half else wanted.dtype.name]
    sizes = np.abs(glance(wanted).astype(np.float64))
    sizes = sizes[(sizes > 0) & (sizes < 1e4)]  # Neither a mask's huge values nor a Relu's zeros are usual.
    return relative, absolute + relative * (float(np.median(sizes)) if sizes.size else 0)


def largest_error(got: Outputs, wanted: Outputs, names: list[str]) -> float:
    """Absolute. Infinite if shapes differ, or if only one side is NaN."""
    largest = 0.0
    for name in names:
        have, want = _arrays(got[name]), _arrays(wanted[name])
        if [a.shape for a in have] != [a.shape for a in want]:
            return np.inf
        for a, b in zip(have, want, strict=True):
            unequal = (a != b) & ((a == a) | (b == b))
            if unequal.any():
                gaps = np.abs(a[unequal].astype(float) - b[unequal]) if a.dtype.kind in "fiub" else np.inf
                largest = max(largest, float(np.max(np.where(np.isnan(gaps), np.inf, gaps))))
    return largest


def repeatable_outputs(model: ModelProto) -> list[str]:
    """The outputs that no random op reaches, in a sorted model."""
    bodies = [inner for function in model.functions for inner in function.node]
    local_domains = {function.domain for function in model.functions}

    def draws(node: NodeProto) -> bool:
        return any(map(is_random, nested_nodes([node, *bodies] if node.domain in local_domains else [node])))

    random = _downstream(model, draws)
    return [value.name for value in model.graph.output if value.name not in random]


def half_precision_values(model: ModelProto, graph: Graph) -> set[str]:
    """Those that follow from a result in float16, in a sorted model."""
    halves = {name for name, tensor in graph.types.items() if tensor.dtype == "f16"}
    return _downstream(model, lambda node: any(not halves.isdisjoint(n.output) for n in nested_nodes([node])))


def _downstream(model: ModelProto, is_source: Callable[[NodeProto], bool]) -> set[str]:
    reached: set[str] = set()
    for node in model.graph.node:
        if is_source(node) or reached.intersection(names_read(node)):
            reached.update(node.output)
    return reached


def _arrays(result: Any) -> list[Array]:
    """An output is a tensor, a sequence, a map or an absent optional."""
    if isinstance(result, dict):
        return [np.asarray(list(result)), np.asarray(list(result.values()))]
    if isinstance(result, list):
        return [array for item in result for array in _arrays(item)]
    return [] if result is None else [np.asarray(result)]
