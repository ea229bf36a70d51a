"""An exported model loses its weights, and the notes that exporters leave in it."""

import math

import onnx
from google.protobuf.message import Message
from onnx import TensorProto

MAX_INLINE_ELEMENTS = 64
FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
WEIGHT_TYPES = (*FLOAT_TYPES, TensorProto.INT8, TensorProto.UINT8)


def is_weight(tensor: TensorProto) -> bool:
    return tensor.data_type in WEIGHT_TYPES and math.prod(tensor.dims) > MAX_INLINE_ELEMENTS


def size_bytes(tensor: TensorProto) -> int:
    return math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize


def lift_constants(graph: onnx.GraphProto) -> None:
    """Turn each Constant node that holds a weight into an initializer."""
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if node.op_type == "Constant" and is_weight(node.attribute[0].t):
            node.attribute[0].t.name = node.output[0]
            graph.initializer.append(node.attribute[0].t)
            del graph.node[index]


def drop_weights(graph: onnx.GraphProto, location: str) -> None:
    """Point every weight at its own range of the file `location`, which is never written."""
    offset = 0
    for tensor in filter(is_weight, graph.initializer):
        length = size_bytes(tensor)
        tensor.CopyFrom(TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims))
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in {"location": location, "offset": offset, "length": length}.items():
            tensor.external_data.add(key=key, value=str(value))
        offset += length


def drop_notes(model: onnx.ModelProto) -> None:
    """Remove doc strings and metadata, which hold stack traces with the builder's paths."""
    graph = model.graph
    values = (*graph.input, *graph.output, *graph.value_info)
    parts: list[Message] = [model, graph, *graph.node, *graph.initializer, *values]
    for part in parts:
        part.ClearField("doc_string")
        part.ClearField("metadata_props")
