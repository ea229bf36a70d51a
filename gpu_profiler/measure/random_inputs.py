"""Seeded random inputs on which a group's values stay finite and normal, and the reference on them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from gpu_profiler.measure.flop_estimate import terms_of
from opgraph.gather_bounds import index_limits
from opgraph.graph import Graph, Node
from opgraph.numpy_interpreter import evaluate
from opgraph.ops.dims import size_of
from opgraph.ops.kinds import CONTRACTIONS
from opgraph.ops.tensors import DTYPES, FLOATS, Array, TensorType
from opgraph.type_inference import operand_names

FLOAT_LIMITS: dict[str, Any] = {name: ml_dtypes.finfo(DTYPES[name]) for name in FLOATS}  # type: ignore[no-untyped-call]

_Draw = Callable[[Array], Array]

_DRAWS: tuple[tuple[_Draw, _Draw], ...] = (
    (lambda z: z, lambda z: np.rint(4 * z)),
    (lambda z: 0.5 + np.abs(z) / 2, lambda z: 1 + np.rint(np.abs(z))),
    (lambda z: 1 + z / 256, lambda z: z > -1),
    (lambda z: (1 + np.abs(z)) / 32, lambda z: z > -1),
    (lambda z: 4 + np.abs(z), np.ones_like),
    (lambda z: -0.5 - np.abs(z) / 2, np.zeros_like),
)
"""Floats and integers from normal values, in the order tried: both signs, positive, near 1, small, ..."""

_POOL_SIZE = 1_000_003
"""A prime, so that no wrong stride lands on the right value."""
_GLANCE = 2048


class _UnfitInputs(Exception):
    def __init__(self, values: Iterable[str]) -> None:
        self.values = list(values)


def draw_inputs(graph: Graph, seed: int = 0) -> tuple[dict[str, Array], list[Array]]:
    """Inputs for a static graph, and its outputs by the reference.

    Where a value comes out NaN, too large or denormal, or an index outside its table, the inputs behind it
    take the next kind of draw. If no draw helps, the one that got furthest is used.
    """
    variances = {
        value
        for node in graph.nodes
        for value, operand in zip(node.inputs, operand_names(node), strict=False)
        if operand == "variance"
    }
    draws = {name: int(name in variances) for name in graph.inputs}
    furthest, best = -2, draws
    while max(draws.values(), default=0) < len(_DRAWS):
        feeds = _feeds(graph, draws, seed)
        try:
            return feeds, _evaluate_if_fit(graph, feeds)
        except _UnfitInputs as unfit:
            if (reached := graph.producer.get(unfit.values[0], -1)) > furthest:
                furthest, best = reached, draws
            if not (behind := _inputs_behind(graph, unfit.values)):
                break
            draws = {name: draw + (name in behind) for name, draw in draws.items()}
    feeds = _feeds(graph, best, seed)
    return feeds, evaluate(graph, feeds)


def normal_values(shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """float32 from one pool, at a random start: drawing each afresh would cost more than the timing."""
    pool, count = _pool(), int(np.prod(shape))
    start = int(rng.integers(_POOL_SIZE))
    return np.resize(pool[start : start + min(count, _POOL_SIZE)], shape)


def glance(array: Array) -> Array:
    """A few thousand elements, spread over the array."""
    return np.asarray(array.flat[:: array.size // _GLANCE | 1])


@cache
def _pool() -> Array:
    return np.tile(np.random.default_rng(0).standard_normal(_POOL_SIZE, np.float32), 2)


def _feeds(graph: Graph, draws: Mapping[str, int], seed: int) -> dict[str, Array]:
    rng = np.random.default_rng(seed)
    limits, scales = index_limits(graph), _dot_scales(graph)
    return {
        name: _indices(graph.types[name], limits[name], rng)
        if name in limits
        else _drawn(graph.types[name], draw, rng, scales.get(name, 1))
        for name, draw in draws.items()
    }


def _dot_scales(graph: Graph) -> dict[str, float]:
    """One operand of each matmul or convolution is small, as weights are, so that its results are near 1.

    Otherwise a softmax or a gate after it would saturate, and hide all but the largest errors.
    """
    scales: dict[str, float] = {}
    for node in graph.nodes:
        if node.kind in CONTRACTIONS:
            sources = (_moved_from(graph, node.inputs[at]) for at in (1, 0))
            if source := next((name for name in sources if name in graph.inputs), None):
                scales.setdefault(source, size_of(terms_of(graph, node), {}) ** -0.5)
    return scales


def _moved_from(graph: Graph, value: str) -> str:
    while value in graph.producer and graph.nodes[graph.producer[value]].kind in ("layout", "view"):
        value = graph.nodes[graph.producer[value]].inputs[0]
    return value


def _indices(tensor: TensorType, extent: int, rng: np.random.Generator) -> Array:
    """Spread over the table. A few count from its end, and both ends are among them."""
    limit = min(extent, np.iinfo(DTYPES[tensor.dtype]).max)
    indices = rng.integers(limit, size=tensor.elements)
    if DTYPES[tensor.dtype].kind == "i":
        indices[3::64] -= limit
    indices[1:3] = (0, limit - 1)[: indices[1:3].size]
    return indices.astype(DTYPES[tensor.dtype]).reshape(tensor.extents)


def _drawn(tensor: TensorType, draw: int, rng: np.random.Generator, scale: float) -> Array:
    z = normal_values(tensor.extents, rng)
    as_float, as_integer = _DRAWS[draw]
    if tensor.dtype in FLOATS:
        values = as_float(z) if scale == 1 else as_float(z) * np.float32(scale)
    elif tensor.dtype == "bool":
        values = z > -0.25
    elif DTYPES[tensor.dtype].itemsize == 1 and draw == 0:
        values = (z * 1024).astype(np.int32)
    else:
        values = as_integer(z).astype(np.int32)
    return np.asarray(values).astype(DTYPES[tensor.dtype], copy=False)


def _evaluate_if_fit(graph: Graph, feeds: Mapping[str, Array]) -> list[Array]:
    # A mask brings its infinities with it, and no input can help that.
    constants = [*graph.literals.values(), *(node.attrs.get("value", 0) for node in graph.nodes)]
    masks = any(np.isinf(np.asarray(constant, np.float64)).any() for constant in constants)

    def check(names: tuple[str, ...], array: Array) -> None:
        values = glance(array).astype(np.float64)
        values = values[~np.isinf(values)] if masks else values
        low, high = _allowed_range(graph, names)
        denormal = (values != 0) & (np.abs(values) < np.finfo(np.float32).tiny)
        if not ((low <= values) & (values <= high)).all() or denormal.any():
            raise _UnfitInputs(names)

    def watch(node: Node, _: object, result: Array) -> Array:
        check(node.outputs, result)
        return result

    for name, array in feeds.items():
        if graph.types[name].dtype in FLOATS:
            check((name,), array)
    try:
        return evaluate(graph, feeds, watch)
    except IndexError:
        raise _UnfitInputs(node.inputs[1] for node in graph.nodes if node.kind == "gather") from None


def _allowed_range(graph: Graph, names: tuple[str, ...]) -> tuple[float, float]:
    """What the values' type holds, and each integer type that they are cast to: beyond, C is undefined."""
    readers = (graph.nodes[at] for name in names for at in graph.consumers.get(name, []))
    casts = {node.attrs["to"] for node in readers if node.op == "Cast"} - FLOATS - {"bool"}
    limits = [FLOAT_LIMITS[graph.types[names[0]].dtype], *(np.iinfo(DTYPES[to]) for to in casts)]
    return max(float(limit.min) for limit in limits), min(float(limit.max) for limit in limits)


def _inputs_behind(graph: Graph, values: Iterable[str]) -> set[str]:
    behind = set(values)
    for node in reversed(graph.nodes):
        if behind.intersection(node.outputs):
            behind.update(node.inputs)
    return behind.intersection(graph.inputs)
