"""Finds model files and reads them, without their weights."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterable
from pathlib import Path

import onnx
import onnx_ir as ir

from opgraph.errors import FusemineError
from opgraph.onnx_order import ModelError, put_in_order

__all__ = ["ModelError", "find_models", "read_model"]

_BINARY, _TEXT = ".onnx", ".onnxtxt"

_OTHER_FORMATS = (
    (0, b"version https://git-lfs", "it is a Git LFS pointer; fetch the model with `git lfs pull`"),
    (0, b"PK\x03\x04", "it is a zip archive, such as a PyTorch checkpoint; export the model to ONNX"),
    (0, b"\x80\x02", "it is a pickle, such as a PyTorch checkpoint; export the model to ONNX"),
    (8, b'{"', "it is a safetensors file, which holds no graph; export the model to ONNX"),
    (0, b"GGUF", "it is a GGUF file; export the model to ONNX"),
    (4, b"ORTM", "it is in ONNX Runtime's own format; use the ONNX file that it was made from"),
)
"""Offset, magic bytes, and what to tell the user."""

# onnx-ir logs the faults that `ModelError` then reports.
logging.getLogger("onnx_ir").addHandler(logging.NullHandler())


def find_models(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """The files that `paths` name, and the models at any depth in the folders that they name."""
    found: list[Path] = []
    for path in map(Path, paths):
        try:
            path.stat()
            if path.is_dir():
                found += (
                    p for p in path.rglob("*") if p.suffix.lower() in (_BINARY, _TEXT) and not p.is_dir()
                )
            else:
                found.append(path)
        except OSError as error:
            raise FusemineError(f"{path}: {error.strerror}; name a model, or a folder of models") from None
    once = {os.path.realpath(path): path for path in sorted(found, reverse=True)}
    return sorted(once.values())


def read_model(path: str | os.PathLike[str]) -> ir.Model:
    """The model in run order, with its local functions inlined. External data stays where it is."""
    file = Path(path)
    try:
        model = _deserialised(_parsed(file))
        put_in_order(model)
    except ModelError as error:
        raise ModelError(f"{file}: {error}") from None
    ir.external_data.set_base_dir(model.graph, file.absolute().parent)
    return model


def _parsed(file: Path) -> onnx.ModelProto:
    try:
        if file.exists() and not file.is_file():
            raise ModelError("it is not a regular file")
        if file.stat().st_size > onnx.checker.MAXIMUM_PROTOBUF:
            raise ModelError("it is over 2 GiB, which no ONNX file is; save the weights as external data")
        data = file.read_bytes()
    except OSError as error:
        raise ModelError(f"it cannot be read: {error.strerror}") from None
    if not data:
        raise ModelError("the file is empty; download or export the model again")
    try:
        if file.suffix.lower() == _TEXT:
            proto = onnx.parser.parse_model(re.sub("\r\n?", "\n", data.decode("utf-8-sig")))
        else:
            proto = onnx.ModelProto.FromString(data)
    except Exception as error:  # The parsers are C++, whose exceptions arrive under many types.
        cause = _summary(error) if file.suffix.lower() == _TEXT else "download or export the model again"
        raise ModelError(_other_format(data) or f"it is corrupt or not ONNX: {cause}") from None
    if not proto.graph.output:
        raise ModelError(_other_format(data) or "it is not an ONNX model: it holds no graph with outputs")
    return proto


def _deserialised(proto: onnx.ModelProto) -> ir.Model:
    if proto.graph.sparse_initializer:
        raise ModelError("sparse initializers are not supported; store them as dense tensors")
    try:
        return ir.serde.deserialize_model(proto)
    except Exception as error:  # onnx-ir wraps some faults and lets others through.
        raise ModelError(f"its graph is malformed: {_summary(error)}") from None


def _other_format(data: bytes) -> str:
    return next((advice for offset, magic, advice in _OTHER_FORMATS if data.startswith(magic, offset)), "")


def _summary(error: BaseException) -> str:
    """The first cause, on one short line."""
    while error.__cause__:
        error = error.__cause__
    raw = error.args[0] if error.args else ""
    text = raw.decode(errors="replace") if isinstance(raw, bytes) else str(error)
    return " ".join("".join(c if c.isprintable() else " " for c in text[:300]).split())
