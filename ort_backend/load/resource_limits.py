"""Refuses, before ONNX Runtime sees it, a model that declares far more than its files hold."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx_ir as ir
from onnx import ModelProto, TensorProto

from hostutil.errors import FusemineError, ModelError
from opgraph.files.external_data import (
    VALUE_FIELDS,
    data_files,
    is_external,
    is_lfs_pointer,
    is_present,
    location_of,
    point_at,
    size_bytes,
)
from opgraph.files.protos import all_nodes, all_tensors
from opgraph.files.read_model import naming
from opgraph.limits import MAX_TENSOR_BYTES, memory_bytes
from ort_backend.load.ort_optimizer import LoadLimits
from ort_backend.load.tensor_sizes import Made, made_tensors
from ort_backend.load.weights import require_whole

_WIDENING = 8
"""A weight may be widened so many times, from 4 bits to float32, and no limit refuses that."""
_BASE_BYTES, _BYTES_A_NODE = 1 << 30, 1 << 16
_BASE_CPU_S, _BYTES_A_SECOND = 10, 2 << 20
"""Tens of times what a sound model takes. On some damaged ones ONNX Runtime never ends."""
_MOST_ELEMENTS_A_NUMBER = 4
"""Of a tensor that is stored as a list of numbers, into which small types are packed."""


def check_weights(path: Path, model: ModelProto) -> None:
    """A tensor that was stripped of its values becomes an absent external one."""
    folder = path.parent
    present = set(filter(is_present, data_files(model, folder)))
    held_bytes: Counter[Path] = Counter()
    for tensor in all_tensors(model):
        if not (length := _declared_bytes(path, tensor)):
            continue
        if not is_external(tensor) and not _holds_values(path, tensor, length):
            point_at(tensor, "")
        if is_external(tensor):
            file = folder / location_of(tensor)
            held_bytes[file] += length
            if file in present:
                require_whole(tensor, file)
            elif length > MAX_TENSOR_BYTES:
                raise FusemineError(
                    f"{missing_weights(path, file)} A stand-in for {tensor.name!r} would take {_gb(length)}, "
                    f"and the limit is {_gb(MAX_TENSOR_BYTES)}."
                )
    # Tensors may share bytes of a file, and are copied one by one.
    stored_bytes = sum(file.stat().st_size for file in present)
    if (total := held_bytes.total()) > memory_bytes() // 2 + 2 * stored_bytes:
        absent = sorted(held_bytes.keys() - present)
        cause = missing_weights(path, absent[0]) if absent else f"{path}: its weights overlap in their files."
        raise FusemineError(f"{cause} They would take {_gb(total)}, over half of this machine's memory.")


def missing_weights(path: Path, file: Path) -> str:
    if file == path.parent:
        return f"{path}: its weights are missing: it was saved without their values."
    if is_lfs_pointer(file):
        return f"{path}: its weights are missing: {file} is a Git LFS pointer. Fetch it with `git lfs pull`."
    return f"{path}: its weights are missing: there is no file {file}. Put it there."


def limits_to_load(path: Path, model: ModelProto, view: ir.Model) -> LoadLimits:
    """What optimising may take. Refuses a model whose constants alone are too large.

    `view` is the same model as `read_model` gives it.
    """
    with naming(path):
        constants = [made for made in made_tensors(view, None) if made.is_constant]
    return _room(path, model, constants)


def limits_to_run(path: Path, model: ModelProto, view: ir.Model, dims: Mapping[str, int]) -> LoadLimits:
    """As `limits_to_load`, and refuses a model with any tensor that is too large at `dims`."""
    with naming(path):
        made = made_tensors(view, dims)
    load_limits = _room(path, model, made)
    edge = {value.name for value in (*model.graph.input, *model.graph.output)}
    if (total := sum(each.size_bytes for each in made if each.name in edge)) > memory_bytes() // 2:
        raise FusemineError(
            f"{path}: its inputs and outputs would take {_gb(total)}, over half of this machine's memory; "
            "make them smaller, with --dim where sizes are symbolic"
        )
    return load_limits


def _room(path: Path, model: ModelProto, made: Sequence[Made]) -> LoadLimits:
    weights = [_declared_bytes(path, tensor) for tensor in all_tensors(model)]
    limit = max(MAX_TENSOR_BYTES, _WIDENING * max(weights, default=0))
    for each in made:
        if each.size_bytes > limit:
            raise FusemineError(
                f"{path}: its tensor {each.name!r}, {each.tensor}, would take {_gb(each.size_bytes)}, and "
                f"the limit is {_gb(limit)}; make it smaller, with --dim where sizes are symbolic"
            )
    folded_bytes = min(2 * sum(each.size_bytes for each in made if each.is_constant), memory_bytes() // 2)
    graph_bytes = _BYTES_A_NODE * sum(1 for _ in all_nodes(model)) + _WIDENING * path.stat().st_size
    own_bytes = graph_bytes + _WIDENING * sum(weights) + folded_bytes
    return LoadLimits(_BASE_BYTES + own_bytes, _BASE_CPU_S + own_bytes / _BYTES_A_SECOND)


def _declared_bytes(path: Path, tensor: TensorProto) -> int:
    """Strings have no fixed size, and count as none."""
    try:
        if all(dim >= 0 for dim in tensor.dims):
            if tensor.data_type != TensorProto.STRING:
                return size_bytes(tensor)
            is_listed = not is_external(tensor) and not tensor.HasField("raw_data")
            if is_listed and len(tensor.string_data) == math.prod(tensor.dims):
                return 0
    except (ValueError, TypeError):
        pass
    raise ModelError(f"{path}: it is corrupt: the tensor {tensor.name!r} has no valid type and shape")


def _holds_values(path: Path, tensor: TensorProto, length: int) -> bool:
    """False if it holds none. Raises if it holds too few."""
    raw, *listed = (len(getattr(tensor, field)) for field in VALUE_FIELDS)
    if not raw and not any(listed):
        return False
    if raw != length if raw else math.prod(tensor.dims) > _MOST_ELEMENTS_A_NUMBER * sum(listed):
        raise ModelError(
            f"{path}: it is corrupt: the values of the tensor {tensor.name!r} do not fill its shape "
            f"{list(tensor.dims[:8])}"
        )
    return True


def _gb(size_bytes: int) -> str:
    return f"{size_bytes / 1e9:,.1f} GB" if size_bytes < 10**18 else "over a billion GB"
