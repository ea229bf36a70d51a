"""The groups that gpu-check runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opgraph.fusion.group import Group
from opgraph.ops.table import OPS

_WIDTH = 4096

NodeRow = tuple[str, list[str], Mapping[str, Any]]
Formula = Callable[..., Any]
"""Takes a library, then the group's inputs as its arrays."""


@dataclass(frozen=True)
class BaselineCase:
    group: Group
    in_cupy: Formula
    in_torch: Formula


def node(op: str, operands: str, **attrs: Any) -> NodeRow:
    return op, operands.split(" "), {**OPS[op].attrs, **attrs}


def chain(
    dtypes: str | Sequence[str], shapes: Sequence[Sequence[int]], *nodes: NodeRow, weights: str = ""
) -> Group:
    """Inputs are x0.., of one type or one each. Results are v0.., and the unread ones are outputs."""
    dtypes = [dtypes] * len(shapes) if isinstance(dtypes, str) else dtypes
    read = {name for _, operands, _ in nodes for name in operands}
    return Group.from_json(
        {
            "inputs": list(zip(dtypes, shapes, strict=True)),
            "constants": weights.split(),
            "literals": [],
            "nodes": [[op, operands, [f"v{at}"], attrs] for at, (op, operands, attrs) in enumerate(nodes)],
            "outputs": [f"v{at}" for at in range(len(nodes)) if f"v{at}" not in read],
        }
    )


def swiglu(dtype: str, *shape: int) -> Group:
    return chain(dtype, [shape, shape], node("Sigmoid", "x0"), node("Mul", "x0 v0"), node("Mul", "v1 x1"))


def bias_relu(dtype: str, *shape: int) -> Group:
    return chain(dtype, [shape, shape[-1:]], node("Add", "x0 x1"), node("Relu", "v0"))


def softmax(dtype: str, *shape: int, axis: int = 1) -> Group:
    return chain(dtype, [shape], node("Softmax", "x0", axes=(axis,)))


def layer_norm(dtype: str, *shape: int) -> Group:
    return chain(dtype, [shape, shape[1:], shape[1:]], node("LayerNormalization", "x0 x1 x2", axes=(1,)))


def scaled_sum(dtype: str, *shape: int, axis: int = 0) -> Group:
    return chain(
        dtype, [shape, (1,)], node("Mul", "x0 x1"), node("ReduceSum", "v0", axes=(axis,), keepdims=0)
    )


def transposed_add(dtype: str, rows: int, columns: int) -> Group:
    shapes = [(columns, rows), (rows, columns)]
    return chain(dtype, shapes, node("Transpose", "x0", perm=(1, 0)), node("Add", "v0 x1"))


def padded_concat(dtype: str, rows: int, columns: int) -> Group:
    joined = node("Concat", "x0 x1", axis=1)
    return chain(dtype, [(rows, columns), (rows, 8)], joined, node("Pad", "v0", pads=(1, 0, 0, 4), value=0.5))


def schedule_cases() -> dict[str, Group]:
    """Between them they take every schedule, with and without vectors and tails."""
    return {
        "pointwise": swiglu("f32", 12, 516),
        "pointwise with a tail": swiglu("f32", 1025),
        "pointwise, float16": swiglu("f16", 3, 1032),
        "broadcast, bfloat16": bias_relu("bf16", 33, 72),
        "concat and pad": padded_concat("f32", 5, 36),
        "transpose": transposed_add("f32", 65, 100),
        "transpose, float16": transposed_add("f16", 72, 136),
        "several rows to a warp": softmax("f32", 33, 13),
        "a warp to a row, float16": layer_norm("f16", 9, 768),
        "a block to a row": layer_norm("f32", 3, 4096),
        "one-pass softmax": softmax("f32", 2, 16_388),
        "one-pass variance": layer_norm("f32", 2, 16_385),
        "columns": softmax("f32", 70, 132, axis=0),
        "columns in partials": scaled_sum("f32", 2049, 12),
        "whole tensor": scaled_sum("f32", 25_003),
    }


def baseline_cases(l2_bytes: int) -> dict[str, BaselineCase]:
    """Each large tensor is twice the size of the L2 cache, so that memory sets the pace."""
    rows = max(1, 2 * l2_bytes // (4 * _WIDTH))
    gated = (lambda cp, x, y: x / (1 + cp.exp(-x)) * y, lambda t, x, y: t.nn.functional.silu(x) * y)
    return {
        "bias and ReLU": BaselineCase(
            bias_relu("f32", rows, _WIDTH),
            lambda cp, x, b: cp.maximum(x + b, 0),
            lambda t, x, b: t.relu(x + b),
        ),
        "SwiGLU": BaselineCase(swiglu("f32", rows, _WIDTH), *gated),
        "SwiGLU, float16": BaselineCase(swiglu("f16", 2 * rows, _WIDTH), *gated),
        "scaled row sum": BaselineCase(
            scaled_sum("f32", rows, _WIDTH, axis=1),
            lambda cp, x, s: cp.sum(x * s, axis=1),
            lambda t, x, s: t.sum(x * s, 1),
        ),
        "softmax": BaselineCase(
            softmax("f32", 4 * rows, _WIDTH // 4), _cupy_softmax, lambda t, x: t.softmax(x, 1)
        ),
        "layer norm": BaselineCase(
            layer_norm("f32", rows, _WIDTH),
            _cupy_layer_norm,
            lambda t, x, scale, bias: t.nn.functional.layer_norm(x, (_WIDTH,), scale, bias),
        ),
        "transpose and add": BaselineCase(
            transposed_add("f32", rows, _WIDTH), lambda cp, x, y: y + x.T, lambda t, x, y: y + x.T
        ),
    }


def _cupy_softmax(cp: Any, x: Any) -> Any:
    weights = cp.exp(x - cp.amax(x, axis=1)[:, None])
    return weights / cp.sum(weights, axis=1)[:, None]


def _cupy_layer_norm(cp: Any, x: Any, scale: Any, bias: Any) -> Any:
    centred = x - cp.sum(x, axis=1)[:, None] / _WIDTH
    return centred / cp.sqrt(cp.sum(centred * centred, axis=1)[:, None] / _WIDTH + 1e-5) * scale + bias
