"""Moves a model's weights between files, one tensor at a time, and stands in for absent ones."""

from __future__ import annotations

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
import onnx_ir as ir
from onnx import ModelProto, NodeProto, TensorProto, numpy_helper

from hostutil.errors import FusemineError
from hostutil.scratch import scratch_folder
from opgraph.files.external_data import (
    data_files,
    is_external,
    is_present,
    location_of,
    offset_of,
    point_at,
    size_bytes,
)
from opgraph.files.protos import all_nodes, all_tensors
from opgraph.ops.tensors import Array
from ort_backend.load.embed_weights import write_embedded
from ort_backend.load.ort_optimizer import SMALL_TENSOR_BYTES

_ALIGNMENT_BYTES = 4096  # ONNX Runtime maps a data file, so its offsets become the weights' addresses.
_CHUNK_BYTES = 1 << 18  # Small enough to stay in cache between the read and the write.
_LARGEST_MODEL_BYTES = 2**31 - 1

StandIn = Callable[[TensorProto], Array | None]
"""Gives the values of a tensor whose file is absent. None means zeros, which take no room on disk."""


def absent_files(model: ModelProto, folder: Path) -> list[Path]:
    return [path for path in data_files(model, folder) if not is_present(path)]


def gather_weights(model: ModelProto, folder: Path, target: Path, stand_in: StandIn | None = None) -> None:
    """Copy the large tensors of a model in `folder` to the file `target`, and point the model there."""
    with target.open("wb") as out:
        _append(all_tensors(model), folder, out, stand_in)
    _embed(all_tensors(model), target.parent, under_bytes=SMALL_TENSOR_BYTES)


def move_weights(model: ModelProto, folder: Path, target: Path) -> None:
    """As `gather_weights`, for a data file that nothing else needs. Aligned tensors are not copied."""
    if len(files := data_files(model, folder)) != 1 or files[0].parent != folder:
        return gather_weights(model, folder, target)
    files[0].replace(target)
    for tensor in filter(is_external, all_tensors(model)):
        point_at(tensor, target.name, offset=offset_of(tensor), length=size_bytes(tensor))
    with target.open("r+b") as out:
        out.seek(0, os.SEEK_END)
        misplaced = (t for t in all_tensors(model) if not is_external(t) or offset_of(t) % _ALIGNMENT_BYTES)
        _append(misplaced, target.parent, out, None)
    return _embed(all_tensors(model), target.parent, under_bytes=SMALL_TENSOR_BYTES)


def _append(tensors: Iterable[TensorProto], folder: Path, out: BinaryIO, stand_in: StandIn | None) -> None:
    for tensor in tensors:
        if not is_external(tensor) and not tensor.HasField("raw_data"):
            continue
        length = size_bytes(tensor)
        if length < SMALL_TENSOR_BYTES and not is_external(tensor):
            continue
        offset = out.seek(-out.tell() % _ALIGNMENT_BYTES, os.SEEK_CUR)
        _write(tensor, folder, out, stand_in)
        out.truncate(out.seek(offset + length))
        point_at(tensor, Path(out.name).name, offset=offset, length=length)


def read_tensor(tensor: TensorProto, folder: Path) -> Array:
    """An external tensor is mapped, and so takes no memory until it is read."""
    if not is_external(tensor):
        return numpy_helper.to_array(tensor)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    with _opened(tensor, folder) as source:
        return np.asarray(np.memmap(source, dtype, "r", source.tell(), tuple(tensor.dims)))


def appended(array: Array, name: str, data: Path) -> TensorProto:
    """A tensor whose content, unless it is small, is added to the file `data`."""
    if array.nbytes < SMALL_TENSOR_BYTES:
        return numpy_helper.from_array(array, name)
    code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    tensor = TensorProto(name=name, dims=array.shape, data_type=code)
    with data.open("ab") as out:
        out.write(bytes(-out.tell() % _ALIGNMENT_BYTES))
        point_at(tensor, data.name, offset=out.tell(), length=array.nbytes)
        out.write(array.reshape(-1).view(np.uint8).data)
    return tensor


def save_with_weights(model: ModelProto, path: Path, data: Path, external: bool) -> None:
    """Save a model whose weights lie in `data`, or beside it. Unless `external`, they move in if they fit.

    Otherwise `data` ends up with just what the model uses, in the model's order.
    """
    outside = [size_bytes(tensor) for tensor in all_tensors(model) if is_external(tensor)]
    if not outside or (model.ByteSize() + sum(outside) < _LARGEST_MODEL_BYTES and not external):
        _save_embedded(model, path, data.parent)
        data.unlink()
        return
    with scratch_folder(data.parent) as scratch:
        gather_weights(model, data.parent, scratch / data.name)
        (scratch / data.name).replace(data)
    onnx.save(model, path, format="protobuf")


def _save_embedded(model: ModelProto, path: Path, folder: Path) -> None:
    """Only the initializers are streamed: the tensors in nodes and subgraphs are seldom large."""
    _embed(islice(all_tensors(model), len(model.graph.initializer), None), folder)
    sizes = [size_bytes(tensor) if is_external(tensor) else None for tensor in model.graph.initializer]
    with path.open("wb") as out:
        write_embedded(model, sizes, lambda tensor: _write(tensor, folder, out, None), out)


def _embed(tensors: Iterable[TensorProto], folder: Path, under_bytes: float = math.inf) -> None:
    for tensor in filter(is_external, tensors):
        if size_bytes(tensor) < under_bytes:
            with _opened(tensor, folder) as source:
                tensor.raw_data = source.read(size_bytes(tensor))
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")


def zeros(_: TensorProto) -> None:
    """The stand-in for when only a model's structure matters."""


def drawn_by_use(model: ModelProto, seed: int) -> StandIn:
    """Seeded weights that keep activations near 1: neither overflowing nor denormal, which is slow."""
    random = np.random.default_rng(seed)
    readers: defaultdict[str, list[NodeProto]] = defaultdict(list)
    for node in all_nodes(model):
        for name in node.input:
            readers[name].append(node)

    def draw(tensor: TensorProto) -> Array | None:
        dtype = ir.DataType(tensor.data_type)
        if not dtype.is_floating_point():
            return None
        mean, deviation = _distribution(tensor.name, list(tensor.dims), readers)
        values = random.random(math.prod(tensor.dims), np.float32)
        values -= 0.5
        values *= deviation * math.sqrt(12)
        values += mean
        return values.astype(dtype.numpy(), copy=False)

    return draw


_PASSES_ON = frozenset({"Identity", "Cast", "Reshape", "Unsqueeze", "Squeeze", "Expand", "Transpose"})
_POSITIVE_OPERANDS = {
    "Mul": (0, 1),
    "Div": (1,),
    "Sqrt": (0,),
    "Log": (0,),
    "Pow": (0,),
    "Reciprocal": (0,),
    "BatchNormalization": (1, 4),
    "GroupNormalization": (1,),
    "InstanceNormalization": (1,),
    "LayerNormalization": (1,),
    "RMSNormalization": (1,),
    "SimplifiedLayerNormalization": (1,),
    "SkipLayerNormalization": (2,),
    "SkipSimplifiedLayerNormalization": (2,),
}
"""Where gains, divisors and variances go in."""


def _distribution(
    name: str, dims: list[int], readers: dict[str, list[NodeProto]], hops: int = 32
) -> tuple[float, float]:
    """The mean and standard deviation that suit the first telling use of a weight."""
    for node in readers.get(name, []):
        slot = list(node.input).index(name)
        if slot == 0 and node.op_type in _PASSES_ON and node.output and hops:
            shape = dims[::-1] if node.op_type == "Transpose" else dims
            return _distribution(node.output[0], shape, readers, hops - 1)
        if slot in _POSITIVE_OPERANDS.get(node.op_type, ()):
            return 1, 0.1
        if len(dims) > 1 and (fan_in := _fan_in(node, slot, dims)):
            return 0, 1 / math.sqrt(fan_in)
    return 0, 0.1


def _fan_in(node: NodeProto, slot: int, dims: list[int]) -> int | None:
    if node.op_type.endswith("Conv"):
        return math.prod(dims[1:])
    if node.op_type == "ConvTranspose":
        return dims[0] * math.prod(dims[2:])
    if node.op_type in ("LSTM", "GRU", "RNN"):
        return dims[-1]
    if node.op_type.endswith(("MatMul", "Gemm")) and slot < 2:
        transposed = any(attr.name == f"trans{'AB'[slot]}" and attr.i for attr in node.attribute)
        return dims[-2 if (slot == 1) != transposed else -1]
    return None


def _write(tensor: TensorProto, folder: Path, out: BinaryIO, stand_in: StandIn | None) -> None:
    if not is_external(tensor):
        out.write(tensor.raw_data)
    elif stand_in and not is_present(folder / location_of(tensor)):
        if (values := stand_in(tensor)) is not None:
            out.write(values.view(np.uint8).data)
    else:
        with _opened(tensor, folder) as source:
            for left in range(size_bytes(tensor), 0, -_CHUNK_BYTES):
                out.write(source.read(min(left, _CHUNK_BYTES)))


def _opened(tensor: TensorProto, folder: Path) -> BinaryIO:
    """The tensor's data file, at its first byte."""
    path = folder / location_of(tensor)
    require_whole(tensor, path)
    source = path.open("rb")
    source.seek(offset_of(tensor))
    return source


def require_whole(tensor: TensorProto, file: Path) -> None:
    if file.stat().st_size < offset_of(tensor) + size_bytes(tensor):
        raise FusemineError(f"{file}: it ends before the tensor {tensor.name!r} does; fetch the file again")
