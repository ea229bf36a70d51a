"""Attention, rotary embeddings and other composites in simpler ops, as ONNX Runtime computes them.

Each function gives the node's results, and raises one of `MALFORMED` for a form that it does not know.
The parts stay in the model, so they may rely on ranks and fixed extents, but never on run-time ones.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from opgraph.onnx_io.node_view import MICROSOFT, NCHWC
from opgraph.ops.layout import number, whole
from opgraph.ops.tensors import LARGEST, TensorType

_FIRST_OPSET_WITH_AXES_OPERANDS = 13
_FIRST_OPSET_WITH_CHANNEL_SCALES = 21
_MAX_GROUPS = 1 << 16
_SWAPPED = (0, 2, 1, 3)


@dataclass
class Parts:
    """The nodes that take the place of `origin`."""

    origin: ir.Node
    types: Mapping[str, TensorType]
    opset: int
    nchwc_block: int | None
    names: Iterator[str]
    shared: dict[Hashable, Value]
    """What earlier layers have made of their masks and positions."""
    nodes: list[ir.Node] = field(default_factory=list)

    def read(self, operands: int, **defaults: Any) -> tuple[list[Any], dict[str, Any]]:
        """The first `operands`, which must be all, and the attributes, which must be among `defaults`."""
        attrs = {name: attr.value for name, attr in self.origin.attributes.items()}
        given: list[Any] = [*self.origin.inputs, *[None] * operands]
        if attrs.keys() - defaults.keys() or any(value is not None for value in given[operands:]):
            raise ValueError("an unknown form")
        _require(self.type(given[0]).dtype == "f32")
        return given[:operands], defaults | attrs

    def type(self, value: Value) -> TensorType:
        return self.types[str(value.name)]

    def rank(self, value: Value) -> int:
        return len(self.type(value).shape)

    def extent(self, value: Value, axis: int) -> int:
        return number(self.type(value).shape[axis])

    def ops(self, op: str, results: int, *operands: Any, **attrs: Any) -> list[Value]:
        """A Python float among `operands` becomes a float32, and an int or a tuple an int64."""
        inputs = [each if isinstance(each, Value) else self._constant(each) for each in operands]
        outputs = [Value(name=next(self.names)) for _ in range(results)]
        domain, _, op = op.rpartition(":")
        self.nodes.append(ir.node(op, inputs, attrs, domain=domain, outputs=outputs, name=next(self.names)))
        return outputs

    def op(self, op: str, *operands: Any, **attrs: Any) -> Value:
        return self.ops(op, 1, *operands, **attrs)[0]

    def once(self, op: str, *operands: Any, **attrs: Any) -> Value:
        key = (op, *(each if isinstance(each, Value) else repr(each) for each in operands), *attrs.items())
        if key not in self.shared:
            self.shared[key] = self.op(op, *operands, **attrs)
        return self.shared[key]

    def unsqueezed(self, x: Value, *axes: int) -> Value:
        if self.opset < _FIRST_OPSET_WITH_AXES_OPERANDS:
            return self.once("Unsqueeze", x, axes=axes)
        return self.once("Unsqueeze", x, axes)

    def split(self, x: Value, *sizes: int) -> list[Value]:
        """Along the last axis."""
        if self.opset < _FIRST_OPSET_WITH_AXES_OPERANDS:
            return self.ops("Split", len(sizes), x, axis=-1, split=sizes)
        return self.ops("Split", len(sizes), x, sizes, axis=-1)

    def length(self, x: Value, axis: int) -> Value:
        return self.once("Gather", self.once("Shape", x), axis)

    def discard(self) -> None:
        for node in self.nodes:
            for at in range(len(node.inputs)):
                node.replace_input_with(at, None)

    def _constant(self, content: Any) -> Value:
        is_float = np.asarray(content).dtype.kind == "f"
        return self.op("Constant", value=ir.tensor(np.asarray(content, np.float32 if is_float else np.int64)))


def _require(condition: object) -> None:
    if not condition:
        raise ValueError("an unknown form")


def _share(width: int, count: int) -> int:
    return number(whole(width, count))


def _heads(p: Parts, x: Value, width: int, count: int) -> Value:
    return p.op("Transpose", p.op("Reshape", x, (0, 0, count, _share(width, count))), perm=_SWAPPED)


def _joined(p: Parts, y: Value, width: int) -> Value:
    return p.op("Reshape", p.op("Transpose", y, perm=_SWAPPED), (0, 0, width))


def _scores(p: Parts, q: Value, k: Value, scale: float) -> Value:
    return p.op("Mul", p.op("MatMul", q, p.op("Transpose", k, perm=(0, 1, 3, 2))), scale)


def _attention(p: Parts) -> list[Value]:
    (q, k, v, mask, *past), attrs = p.read(
        6, is_causal=0, q_num_heads=0, kv_num_heads=0, scale=None, softcap=0.0, softmax_precision=1,
        qk_matmul_output_mode=0, left_window_size=-1, right_window_size=-1,
    )  # fmt: skip
    _require(
        (attrs["softmax_precision"], attrs["left_window_size"], attrs["right_window_size"]) == (1, -1, -1)
    )
    _require(p.rank(q) == p.rank(k) == p.rank(v) in (3, 4) and p.type(v).dtype == "f32")
    _require(past.count(None) != 1 and attrs["softcap"] >= 0 and attrs["scale"] != 0)
    is_flat, widths = p.rank(q) == 3, [p.extent(each, -1) for each in (q, k, v)]
    if attrs["is_causal"]:
        queries, keys = (p.length(each, p.rank(q) - 2) for each in (q, k))
    if is_flat:
        counts = [attrs["q_num_heads"], *[attrs["kv_num_heads"]] * 2]
        q, k, v = (_heads(p, *each) for each in zip((q, k, v), widths, counts, strict=True))
        widths = list(map(_share, widths, counts))
    else:
        counts = [p.extent(each, 1) for each in (q, k, v)]
    present = []
    if past[0] is not None:
        present = k, v = [p.op("Concat", old, new, axis=2) for old, new in zip(past, (k, v), strict=True)]
    if (repeats := _share(counts[0], counts[1])) > 1:
        k, v = (
            p.op("Reshape", p.op("Expand", p.unsqueezed(x, 2), (repeats, 1, 1)), (0, counts[0], -1, width))
            for x, width in ((k, widths[1]), (v, widths[2]))
        )
    scores = _scores(p, q, k, attrs["scale"] or 1 / math.sqrt(widths[0]))
    if cap := attrs["softcap"]:
        scores = p.op("Mul", p.op("Tanh", p.op("Div", scores, cap)), cap)
    causal = None
    if attrs["is_causal"]:
        causal = _causal(p, queries, keys, p.length(past[0], 2) if present else None)
    y = p.op("MatMul", _weights(p, scores, mask, causal), v)
    return [_joined(p, y, counts[0] * widths[2]) if is_flat else y, *present]


def _causal(p: Parts, queries: Value, keys: Value, past: Value | None) -> Value:
    rows = p.once("Range", 0, queries, 1)
    if past is not None:
        rows, keys = p.once("Add", rows, past), p.once("Add", keys, past)
    return p.once("LessOrEqual", p.once("Range", 0, keys, 1), p.unsqueezed(rows, 1))


def _weights(p: Parts, scores: Value, mask: Value | None, causal: Value | None) -> Value:
    """The lowest float masks a key as -inf does, and a query that sees no key gets zeros."""
    lowest, seen, added = -LARGEST["f32"], causal, None
    if mask is not None:
        _require(p.type(mask).dtype in ("bool", "f32") and p.rank(mask) > 1)
        if p.type(mask).dtype == "f32":
            mask, added = p.once("Not", p.once("LessOrEqual", mask, lowest)), mask
        seen = mask if causal is None else p.once("And", mask, causal)
    if seen is not None:
        scores = p.op("Add", scores, p.once("Where", seen, 0.0 if added is None else added, lowest))
    weights = p.op("Softmax", scores, axis=3)
    if mask is None:
        return weights
    return p.op("Mul", weights, p.once("ReduceMax", p.once("Cast", seen, to=ir.DataType.FLOAT), (-1,)))


def _padded_attention(
    p: Parts,
    x: Value,
    qkv: list[Value],
    widths: list[int],
    mask: Value | None,
    bias: Value | None,
    attrs: Any,
) -> list[Value]:
    """What ONNX Runtime's own attention ops share. `x` has a row for each key."""
    _require(not attrs["unidirectional"])
    count = attrs["num_heads"]
    q, k, v = (_heads(p, each, width, count) for each, width in zip(qkv, widths, strict=True))
    scores = _scores(p, q, k, attrs["scale"] or 1 / math.sqrt(_share(widths[0], count)))
    if mask is not None:
        if p.rank(mask) == 1:
            # Lengths. Twice as many numbers would also hold the starts.
            _require(p.type(mask).shape == p.type(x).shape[:1])
            lengths = p.unsqueezed(p.once("Cast", mask, to=ir.DataType.INT64), 1)
            seen = p.once("Less", p.once("Range", 0, p.length(x, 1), 1), lengths)
        else:
            seen = p.once("Greater", p.once("Cast", mask, to=ir.DataType.FLOAT), 0.0)
        _require(p.rank(mask) < 4)
        added = p.once("Where", seen, 0.0, attrs["mask_filter_value"])
        added = p.unsqueezed(added, 1) if p.rank(mask) == 3 else p.unsqueezed(added, 1, 2)
        bias = added if bias is None else p.once("Add", bias, added)
    if bias is not None:
        scores = p.op("Add", scores, bias)
    return [_joined(p, p.op("MatMul", p.op("Softmax", scores, axis=3), v), widths[2])]


_PADDED = {"num_heads": None, "scale": 0.0, "unidirectional": 0, "mask_filter_value": -10000.0}


def _projected_attention(p: Parts) -> list[Value]:
    (x, weights, shift, mask, past, bias), attrs = p.read(6, **_PADDED, qkv_hidden_sizes=())
    _require(past is None and p.rank(x) == 3)
    widths = list(attrs["qkv_hidden_sizes"]) or [_share(p.extent(weights, 1), 3)] * 3
    projected = p.op("MatMul", x, weights)
    qkv = p.split(projected if shift is None else p.op("Add", projected, shift), *widths)
    return _padded_attention(p, x, qkv, widths, mask, bias, attrs)


def _multi_head_attention(p: Parts) -> list[Value]:
    (*qkv, shift, mask, bias), attrs = p.read(6, **_PADDED)
    _require(all(p.rank(each) == 3 for each in qkv))
    keys, widths = qkv[1], [p.extent(each, 2) for each in qkv]
    if shift is not None:
        qkv = [p.op("Add", *pair) for pair in zip(qkv, p.split(shift, *widths), strict=True)]
    return _padded_attention(p, keys, qkv, widths, mask, bias, attrs)


def _rotated(p: Parts, x: Value, tables: list[Value], positions: Value | None, attrs: Any) -> list[Value]:
    """`x` is [batch, heads, length, width], or [batch, length, heads * width]."""
    _require(p.rank(x) in (3, 4) and all(p.rank(each) == 2 + (positions is None) for each in tables))
    is_flat, half, width = p.rank(x) == 3, p.extent(tables[0], -1), p.extent(x, -1)
    if positions is not None:
        _require(p.rank(positions) == 2)
        tables = [p.once("Gather", each, positions) for each in tables]
    count = (attrs["num_heads"] or _share(width, 2 * half)) if is_flat else 1
    depth = _share(width, count)
    _require(2 * half == (attrs["rotary_embedding_dim"] or depth) <= depth)
    heads = p.op("Reshape", x, (0, 0, count, depth)) if is_flat else x
    axes, rest = [2 if is_flat else 1], [depth - 2 * half] * (depth > 2 * half)
    if attrs["interleaved"]:
        pairs, *kept = p.split(heads, 2 * half, *rest) if rest else [heads]
        first, second = p.split(p.op("Reshape", pairs, (0, 0, 0, half, 2)), 1, 1)
        axes.append(4)
    else:
        first, second, *kept = p.split(heads, half, half, *rest)
    cos, sin = (p.unsqueezed(each, *axes) for each in tables)
    turned = [
        p.op("Sub", p.op("Mul", first, cos), p.op("Mul", second, sin)),
        p.op("Add", p.op("Mul", second, cos), p.op("Mul", first, sin)),
    ]
    if attrs["interleaved"]:
        turned = [p.op("Reshape", p.op("Concat", *turned, axis=4), (0, 0, 0, 2 * half))]
    y, *more = turned + kept
    y = p.op("Concat", y, *more, axis=3) if more else y
    return [p.op("Reshape", y, (0, 0, width)) if is_flat else y]


_ROTARY = {"interleaved": 0, "num_heads": 0, "rotary_embedding_dim": 0}


def _rotary_embedding(p: Parts) -> list[Value]:
    (x, *tables, positions), attrs = p.read(4, **_ROTARY)
    return _rotated(p, x, tables, positions, attrs)


def _contrib_rotary_embedding(p: Parts) -> list[Value]:
    (x, positions, *tables), attrs = p.read(4, **_ROTARY, scale=1.0, is_packed_batching=0)
    _require(attrs["scale"] == 1 and not attrs["is_packed_batching"])
    return _rotated(p, x, tables, positions, attrs)


def _group_norm(p: Parts) -> list[Value]:
    (x, *affine), attrs = p.read(3, num_groups=None, epsilon=1e-5, stash_type=1)
    _require(attrs["stash_type"] == 1 and p.rank(x) > 2)
    count, is_per_channel = attrs["num_groups"], p.opset >= _FIRST_OPSET_WITH_CHANNEL_SCALES
    _share(p.extent(x, 1), count)
    _require(0 < count <= _MAX_GROUPS)
    per_group = ((1.0,) * count, (0.0,) * count) if is_per_channel else affine
    rows = p.op(
        "InstanceNormalization", p.op("Reshape", x, (0, count, -1)), *per_group, epsilon=attrs["epsilon"]
    )
    y = p.op("Reshape", rows, p.once("Shape", x))
    if not is_per_channel:
        return [y]
    scale, bias = (p.unsqueezed(each, *range(1, p.rank(x) - 1)) for each in affine)
    return [p.op("Add", p.op("Mul", y, scale), bias)]


def _padded_reorder_input(p: Parts) -> list[Value]:
    """The blocked layout fills its last block of channels with zeros."""
    [x], attrs = p.read(1, channels_last=0)
    rank, axis = p.rank(x), p.rank(x) - 1 if attrs["channels_last"] else 1
    _require(spare := p.nchwc_block and -p.extent(x, axis) % p.nchwc_block)
    pads = tuple(spare if at == rank + axis else 0 for at in range(2 * rank))
    return [p.op(f"{NCHWC}:ReorderInput", p.op("Pad", x, pads), **attrs)]


def _cropped_reorder_output(p: Parts) -> list[Value]:
    [x], attrs = p.read(1, channels=None, channels_last=0)
    _require(p.nchwc_block and 0 < attrs["channels"] < p.extent(x, 1))
    padded = p.op(f"{NCHWC}:ReorderOutput", x, **attrs | {"channels": p.extent(x, 1)})
    return [p.op("Slice", padded, (0,), (attrs["channels"],), (-1 if attrs["channels_last"] else 1,))]


COMPOSITES: dict[tuple[str, str], Callable[[Parts], list[Value]]] = {
    ("", "Attention"): _attention,
    ("", "RotaryEmbedding"): _rotary_embedding,
    ("", "GroupNormalization"): _group_norm,
    (MICROSOFT, "Attention"): _projected_attention,
    (MICROSOFT, "MultiHeadAttention"): _multi_head_attention,
    (MICROSOFT, "RotaryEmbedding"): _contrib_rotary_embedding,
    (NCHWC, "ReorderInput"): _padded_reorder_input,
    (NCHWC, "ReorderOutput"): _cropped_reorder_output,
}
