"""Where a model's external tensors may lie, and which of its tensors importing reads."""

from __future__ import annotations

import math
import os
from pathlib import Path

import onnx_ir as ir
from onnx import ModelProto, TensorProto

from hostutil.errors import ModelError
from hostutil.text_files import LFS_POINTER
from opgraph.files.protos import all_tensors

MAX_ELEMENTS = 4096
"""A larger constant is a weight: it has a type, and is never read or computed."""
MAX_STORED_FLOATS = 64

VALUE_FIELDS = (
    "raw_data",
    "float_data",
    "double_data",
    "int32_data",
    "int64_data",
    "uint64_data",
    "string_data",
)


def is_small(dtype: ir.DataType, elements: int) -> bool:
    limit = MAX_STORED_FLOATS if dtype.is_floating_point() else MAX_ELEMENTS
    return dtype != ir.DataType.STRING and 0 <= elements <= limit


def is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def location_of(tensor: TensorProto) -> str:
    """Its file, from the model's folder. An empty one stands for no file."""
    return _entries(tensor).get("location", "")


def offset_of(tensor: TensorProto) -> int:
    return int(_entries(tensor).get("offset", 0))


def _entries(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def size_bytes(tensor: TensorProto) -> int:
    """What its type and shape declare. Raises `ValueError` or `TypeError` if the type has no fixed size."""
    return -(-math.prod(tensor.dims) * ir.DataType(tensor.data_type).bitwidth // 8)


def point_at(tensor: TensorProto, location: str, **entries: int) -> None:
    """Drops any values that it holds."""
    for field in (*VALUE_FIELDS, "external_data"):
        tensor.ClearField(field)
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))


def data_files(model: ModelProto, folder: Path) -> list[Path]:
    """The files that the external tensors of a model in `folder` point at, present or not."""
    return [folder / name for name in sorted({location_of(t) for t in all_tensors(model) if is_external(t)})]


def is_lfs_pointer(file: Path) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as opened:
        return opened.read(len(LFS_POINTER)) == LFS_POINTER


def is_present(file: Path) -> bool:
    return file.is_file() and not is_lfs_pointer(file)


def read_part(file: Path, offset: int, length: int) -> bytes:
    """Fewer bytes, or none, if the file lacks them."""
    try:
        if not is_present(file):
            return b""
        with file.open("rb") as opened:
            return os.pread(opened.fileno(), length, offset)
    except (OSError, OverflowError):
        return b""


def check_locations(model: ModelProto, file: Path) -> None:
    """Refuses data outside the folder of the model `file`.

    Where that is a link, the folder that it leads to counts too: a model cache keeps the model and
    its data in one folder, by their hashes, and links to both.
    """
    locations = set()
    for tensor in filter(is_external, all_tensors(model)):
        location, offset = location_of(tensor), _entries(tensor).get("offset", "0")
        is_text = isinstance(location, str) and isinstance(offset, str)
        if not is_text or "\0" in location or not offset.isdecimal() or len(offset) > 18:
            raise ModelError(f"it is corrupt: the place of the tensor {tensor.name!r} cannot be read")
        locations.add(location)
    homes = (_real(file.parent), _real(file).parent) if locations else ()
    for location in sorted(locations):
        if Path(location).is_absolute() or ".." in Path(location).parts:
            raise ModelError(
                f"its external data {location!r} is outside the model's folder; move the data there, and "
                "save the model with a path from that folder"
            )
        try:
            real = _real(file.parent / location)
            real.exists()
        except (OSError, UnicodeError) as error:
            raise ModelError(
                f"its external data {location[:200]!r} cannot be reached: {_cause(error)}"
            ) from None
        if not any(map(real.is_relative_to, homes)):
            raise ModelError(
                f"its external data {location!r} is a link to {real}, outside the model's folder; "
                "put a copy or a hard link in its place"
            )


def _real(path: Path) -> Path:
    """`Path.resolve` raises on a loop of links."""
    return Path(os.path.realpath(path))


def _cause(error: Exception) -> str:
    return str(error.strerror) if isinstance(error, OSError) else "this system cannot spell its name"


def keep_only_small(model: ModelProto, folder: Path) -> None:
    """In place: small external tensors move in, and weights point at no file."""
    for tensor in all_tensors(model):
        try:
            small = is_small(ir.DataType(tensor.data_type), math.prod(tensor.dims))
            length = size_bytes(tensor)
        except (ValueError, TypeError):
            continue
        if small and is_external(tensor):
            data = read_part(folder / location_of(tensor), offset_of(tensor), length)
            small = len(data) == length
            tensor.raw_data = data
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
        if not small:
            point_at(tensor, "")
