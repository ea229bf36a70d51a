"""Reads a binary model without its large tensors, which then name their place in that file.

Protobuf would hold the file's bytes and a copy of them. This walks the wire format, and seeks past weights.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import BinaryIO, NamedTuple

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto

from opgraph.files.external_data import MAX_ELEMENTS, VALUE_FIELDS, is_external, point_at, size_bytes

_LARGE_BYTES = 16 * MAX_ELEMENTS
"""Importing reads no tensor that is larger, of whatever type."""
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_LONGEST_VARINT = 10
_DEEPEST = 32
_HOLDERS: Mapping[type, Mapping[int, type]] = {
    ModelProto: {ModelProto.GRAPH_FIELD_NUMBER: GraphProto},
    GraphProto: {GraphProto.INITIALIZER_FIELD_NUMBER: TensorProto, GraphProto.NODE_FIELD_NUMBER: NodeProto},
    NodeProto: {NodeProto.ATTRIBUTE_FIELD_NUMBER: AttributeProto},
    AttributeProto: {AttributeProto.T_FIELD_NUMBER: TensorProto, AttributeProto.G_FIELD_NUMBER: GraphProto},
}
"""The fields that lead to tensors, and the message in each."""


class _Field(NamedTuple):
    number: int
    start: int
    content: int
    """Where the content of a message or of bytes starts. Other fields have none, and give their end."""
    end: int


def without_weights(file: BinaryIO, name: str) -> bytes:
    """The model in `file`, which is called `name`. A damaged one comes whole, for the parser to refuse."""
    size = file.seek(0, 2)
    try:
        name.encode()
        return _message(file, name, ModelProto, 0, size, _DEEPEST)
    except Exception:  # The parser is C++, whose exceptions arrive under many types.
        return _read(file, 0, size)


def field_key(number: int, length: int) -> bytes:
    """What stands before a message or bytes."""
    return _varint(number << 3 | _LENGTH_DELIMITED) + _varint(length)


def _message(file: BinaryIO, name: str, kind: type, start: int, end: int, depth: int) -> bytes:
    if kind is TensorProto:
        return _tensor(file, name, start, end)
    pieces = []
    for field in _fields(file, start, end):
        inner = _HOLDERS[kind].get(field.number)
        if inner and depth and field.end - field.content > _LARGE_BYTES:
            content = _message(file, name, inner, field.content, field.end, depth - 1)
            pieces += [_read(file, start, field.start), field_key(field.number, len(content)), content]
            start = field.end
    return b"".join([*pieces, _read(file, start, end)])


def _tensor(file: BinaryIO, name: str, start: int, end: int) -> bytes:
    raw = [field for field in _fields(file, start, end) if field.number == TensorProto.RAW_DATA_FIELD_NUMBER]
    if len(raw) == 1 and (length := raw[0].end - raw[0].content) > _LARGE_BYTES:
        tensor = TensorProto.FromString(_read(file, start, raw[0].start) + _read(file, raw[0].end, end))
        is_plain = not is_external(tensor) and not any(getattr(tensor, field) for field in VALUE_FIELDS)
        if is_plain and size_bytes(tensor) == length:
            point_at(tensor, name, offset=raw[0].content, length=length)
            return bytes(tensor.SerializeToString())
    return _read(file, start, end)


def _fields(file: BinaryIO, at: int, end: int) -> Iterator[_Field]:
    while at < end:
        key, content = _read_varint(file, at)
        if key & 7 == _LENGTH_DELIMITED:
            length, content = _read_varint(file, content)
        elif key & 7 == _VARINT:
            length, content = 0, _read_varint(file, content)[1]
        elif key & 7 in _FIXED_BYTES:
            length, content = 0, content + _FIXED_BYTES[key & 7]
        else:
            raise ValueError("an unknown wire type")
        if content + length > end:
            raise ValueError("a field ends after its message")
        yield _Field(key >> 3, at, content, content + length)
        at = content + length


def _read_varint(file: BinaryIO, at: int) -> tuple[int, int]:
    """The number, and where it ends."""
    number = 0
    for count, byte in enumerate(_read(file, at, at + _LONGEST_VARINT)):
        number |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return number, at + count + 1
    raise ValueError("a number has no end")


def _read(file: BinaryIO, start: int, end: int) -> bytes:
    file.seek(start)
    return file.read(end - start)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
