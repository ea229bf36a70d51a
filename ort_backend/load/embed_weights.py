"""Writes a model file with its weights inside, without ever holding them in memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import BinaryIO

from onnx import GraphProto, ModelProto, TensorProto

from opgraph.files.skip_weights import field_key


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
    out.write(shell.SerializeToString() + field_key(ModelProto.GRAPH_FIELD_NUMBER, graph_bytes) + graph)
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
        fields = bare.SerializeToString() + field_key(TensorProto.RAW_DATA_FIELD_NUMBER, size)
    return field_key(GraphProto.INITIALIZER_FIELD_NUMBER, len(fields) + (size or 0)) + bytes(fields)
