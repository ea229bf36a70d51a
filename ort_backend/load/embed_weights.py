"""Writes a model file with its weights inside, without ever holding them in memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import BinaryIO

from onnx import GraphProto, ModelProto, TensorProto

_LENGTH_DELIMITED = 2
"""Protobuf's wire type for messages and bytes."""


def write_embedded(
    model: ModelProto, sizes: Sequence[int | None], copy: Callable[[TensorProto], None], out: BinaryIO
) -> None:
    """`sizes` holds the bytes of each external initializer, and `copy` writes one's content to `out`.

    A message's fields may come in any order, so each container is written with its large field last.
    """
    heads = [_head(tensor, size) for tensor, size in zip(model.graph.initializer, sizes, strict=True)]
    shell = ModelProto()
    shell.CopyFrom(model)
    shell.graph.ClearField("initializer")
    graph = shell.graph.SerializeToString()
    shell.ClearField("graph")
    graph_bytes = len(graph) + sum(map(len, heads)) + sum(filter(None, sizes))
    out.write(shell.SerializeToString() + _key(ModelProto.GRAPH_FIELD_NUMBER, graph_bytes) + graph)
    for tensor, head, size in zip(model.graph.initializer, heads, sizes, strict=True):
        out.write(head)
        if size:
            copy(tensor)


def _head(tensor: TensorProto, size: int | None) -> bytes:
    """An initializer as a field of its graph, up to where the content of an external one begins."""
    if size is None:
        fields = tensor.SerializeToString()
    else:
        bare = TensorProto()
        bare.CopyFrom(tensor)
        bare.ClearField("external_data")
        bare.ClearField("data_location")
        fields = bare.SerializeToString() + _key(TensorProto.RAW_DATA_FIELD_NUMBER, size)
    return _key(GraphProto.INITIALIZER_FIELD_NUMBER, len(fields) + (size or 0)) + bytes(fields)


def _key(field: int, length: int) -> bytes:
    return _varint(field << 3 | _LENGTH_DELIMITED) + _varint(length)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
