"""Inputs to run a whole model on: the user's, or seeded ones that are valid for their use."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import GraphProto, ValueInfoProto

from hostutil.errors import FusemineError
from opgraph.graph import Graph
from opgraph.onnx_io.input_sizes import declared_shape
from opgraph.ops.dims import size_of
from opgraph.ops.onnx_dtypes import DTYPE_NAMES
from opgraph.ops.tensors import Array
from ort_backend.load.input_uses import is_length, is_sample_rate, settings_of, table_rows
from ort_backend.sessions import Feeds

Sizes = Mapping[str, int]

_UNKNOWN_EXTENT = 1
_MOST_FACTORS = 4
_STANDARD, _FACTOR, _SMALL = (0.0, 1.0), (1.0, 0.05), (0.0, 0.1)
"""A speed or a temperature is near 1. Sound is small, and so is a speaker's embedding."""


class Unchecked(FusemineError):
    """No result could be compared with this model. The message says why, and names no file."""


@dataclass(frozen=True, order=True)
class Axis:
    """A free axis of an input."""

    input: str
    at: int
    rank: int
    symbol: str

    @property
    def place(self) -> str:
        """Under this name the axis has a size of its own, whatever its symbol's is."""
        return f"{self.input}[{self.at}]"

    @property
    def is_last(self) -> bool:
        return self.at == self.rank - 1

    def size(self, sizes: Sizes) -> int:
        return sizes.get(self.place, sizes[self.symbol])


@dataclass(frozen=True)
class Input:
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...]
    rows: int | None
    """Its values are indices below this."""
    given: Array | None = None
    settings: tuple[int, ...] = ()
    """The values of its one element that the model tells apart. It gets the first."""
    length_of: Axis | None = None
    """The axis whose valid elements it counts."""
    spread: tuple[float, float] = _STANDARD
    """The mean and the standard deviation of its floats."""

    def axis(self, at: int) -> Axis:
        return Axis(self.name, at, len(self.shape), str(self.shape[at]))

    def extents(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple(
            n if isinstance(n, int) else self.axis(at).size(sizes) for at, n in enumerate(self.shape)
        )


@dataclass(frozen=True)
class Inputs:
    inputs: tuple[Input, ...]
    sizes: Sizes
    """The size of each symbol: as in the user's arrays, or else as decided for."""

    @property
    def are_given(self) -> bool:
        return any(each.given is not None for each in self.inputs)

    @cached_property
    def axes(self) -> list[Axis]:
        return [
            each.axis(at) for each in self.inputs for at, n in enumerate(each.shape) if isinstance(n, str)
        ]

    @cached_property
    def long_axes(self) -> list[Axis]:
        """Those that are no batch."""
        batches = {axis.symbol for axis in self.axes if "batch" in axis.symbol.lower()}
        batches = batches or {axis.symbol for axis in self.axes if axis.at == 0 and axis.rank > 1}
        return [axis for axis in self.axes if axis.symbol not in batches]

    def other_settings(self) -> Iterator[Inputs]:
        """These inputs with one setting changed, which may send the model down another branch."""
        for each in self.inputs:
            now = each.settings[:1] if each.given is None else each.given.ravel()[:1].tolist()
            for value in (value for value in each.settings if value not in now):
                changed = replace(each, given=None, settings=(value,))
                yield replace(self, inputs=tuple(changed if own is each else own for own in self.inputs))

    def plain(self) -> Inputs:
        """Without the guesses at what the inputs are for."""
        guessless = (replace(each, settings=(), length_of=None, spread=_STANDARD) for each in self.inputs)
        return replace(self, inputs=tuple(guessless))

    def elements(self, sizes: Sizes) -> int:
        """Of the largest input."""
        return max((math.prod(each.extents(sizes)) for each in self.inputs), default=0)

    def feeds(self, sizes: Sizes, seed: int = 0) -> Feeds:
        """The user's arrays are cut or repeated to fit `sizes`, which keeps their values valid."""
        random = np.random.default_rng(seed)
        return {
            each.name: _drawn(each, sizes, random)
            if each.given is None or not each.given.size
            else _fitted(each.given, each.extents(sizes))
            for each in self.inputs
        }


def read_inputs(path: Path, model: GraphProto) -> Feeds:
    """The arrays of an .npz file, which must fit the model's inputs."""
    arrays = _read_arrays(path, model)
    defaults = {tensor.name for tensor in model.initializer}
    return {
        value.name: _checked(path, value, arrays.get(value.name))
        for value in model.input
        if _is_tensor(value) and (value.name in arrays or value.name not in defaults)
    }


def given_sizes(model: GraphProto, given: Feeds) -> Sizes:
    """Where the arrays differ on a symbol's size, the first counts."""
    sizes: dict[str, int] = {}
    for value in (value for value in model.input if value.name in given):
        for dim, extent in zip(_declared_shape(value), given[value.name].shape, strict=False):
            if isinstance(dim, str):
                sizes.setdefault(dim, extent)
    return sizes


def inputs_of(model: GraphProto, graph: Graph, given: Feeds | None = None) -> Inputs:
    """`graph` is `model` as imported, and knows the sizes to decide for."""
    defaults = {tensor.name for tensor in model.initializer}
    inputs: list[Input] = []
    sizes: dict[str, int] = {}
    for value in model.input:
        array = given.get(value.name) if given else None
        if array is None and value.name in defaults:
            continue
        if not _is_tensor(value):
            raise Unchecked(f"its input {value.name!r} is not a tensor, so fusemine cannot feed it")
        dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        shape = _declared_shape(value)
        if array is not None and not value.type.tensor_type.HasField("shape"):
            shape = array.shape
        extents = _decided_extents(graph, value.name, len(shape)) if array is None else array.shape
        for axis, (dim, extent) in enumerate(zip(shape, extents, strict=True)):
            if isinstance(dim, str) and sizes.setdefault(dim, extent) != extent:
                # One name does not bind two extents to be equal, and here they differ.
                shape = (*shape[:axis], f"{value.name}[{axis}]", *shape[axis + 1 :])
                sizes[f"{value.name}[{axis}]"] = extent
        inputs.append(Input(value.name, dtype, shape, table_rows(model, graph, value.name), array))
    long_axes = Inputs(tuple(inputs), sizes).long_axes
    return Inputs(tuple(_with_use(each, inputs, long_axes, model, graph) for each in inputs), sizes)


def _with_use(each: Input, inputs: list[Input], long: list[Axis], model: GraphProto, graph: Graph) -> Input:
    elements = math.prod(n if isinstance(n, int) else math.inf for n in each.shape)
    if each.dtype.kind == "f":
        if each is inputs[0]:
            is_sound = any(is_sample_rate(other.name) for other in inputs)
            return replace(each, spread=_SMALL) if is_sound else each
        if not long or len(each.shape) > 2 or not all(isinstance(n, int) for n in each.shape[-1:]):
            return each
        return replace(each, spread=_FACTOR if elements <= _MOST_FACTORS else _SMALL)
    if each.dtype.kind == "b":
        return replace(each, settings=(1, 0)) if elements == 1 else each
    if each.dtype.kind not in "iu" or each.rows:
        return each
    if elements == 1 and (settings := settings_of(model, graph, each.name)):
        return replace(each, settings=settings)
    others = [axis for axis in long if axis.input != each.name]
    if others and is_length(each.name) and all(n == 1 for n in each.shape[1:]):
        earlier = {own.name for own in inputs[: [own.name for own in inputs].index(each.name)]}
        return replace(each, length_of=next((a for a in reversed(others) if a.input in earlier), others[0]))
    return each


def _is_tensor(value: ValueInfoProto) -> bool:
    return value.type.tensor_type.elem_type in DTYPE_NAMES


def _declared_shape(value: ValueInfoProto) -> tuple[int | str, ...]:
    shape = declared_shape(ir.serde.deserialize_value_info_proto(value, None)) or ()
    return tuple(dim if isinstance(dim, int) else str(dim) for dim in shape)


def _decided_extents(graph: Graph, name: str, rank: int) -> tuple[int, ...]:
    if name not in graph.types:
        return (_UNKNOWN_EXTENT,) * rank
    return tuple(size_of(dim, graph.sizes) for dim in graph.types[name].shape)


def read_arrays(path: Path) -> dict[str, Array]:
    advice = "write it with numpy.savez(file, name=array, ...), with one plain array for each input"
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return {name: np.asarray(array) for name, array in archive.items()}
    except OSError:
        raise
    except Exception as error:  # A damaged archive fails in zipfile, zlib or NumPy, under many types.
        raise FusemineError(f"{path}: not a usable .npz file ({error}); {advice}") from error


def _read_arrays(path: Path, model: GraphProto) -> dict[str, Array]:
    arrays = read_arrays(path)
    names = [value.name for value in model.input]
    if strangers := sorted(arrays.keys() - names):
        raise FusemineError(f"{path}: the model has no input {strangers[0]!r}; its inputs are {names}")
    return arrays


def _checked(path: Path, value: ValueInfoProto, array: Array | None) -> Array:
    if array is None:
        raise FusemineError(f"{path}: it has no array for the input {value.name!r}; add one")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
    shape = _declared_shape(value)
    fits = not value.type.tensor_type.HasField("shape") or (
        len(shape) == array.ndim
        and all(isinstance(dim, str) or dim == extent for dim, extent in zip(shape, array.shape, strict=True))
    )
    if not fits or not np.can_cast(array.dtype, dtype, "same_kind"):
        raise FusemineError(
            f"{path}: {value.name!r} is {array.dtype}{list(array.shape)}, "
            f"but the model takes {dtype}{list(shape)}"
        )
    return array.astype(dtype)


def _drawn(each: Input, sizes: Sizes, random: np.random.Generator) -> Array:
    """Of integers whose use is unknown, 1 is the safest: as a mask, a length, an index or a divisor."""
    values: Any
    shape = each.extents(sizes)
    if each.rows:
        values = random.integers(each.rows, size=shape)
    elif each.settings:
        values = np.full(shape, each.settings[0])
    elif each.length_of:
        values = np.full(shape, each.length_of.size(sizes))
    elif each.dtype.kind == "O":
        values = np.full(shape, "text")
    elif "mask" in each.name.lower() or (each.dtype.kind in "iu" and each.dtype.itemsize > 1):
        values = np.ones(shape)
    elif each.dtype.kind in "iub":
        values = random.integers(2 if each.dtype.kind == "b" else 256, size=shape)
    else:
        mean, deviation = each.spread
        values = random.standard_normal(shape, np.float32) * deviation + mean
    return np.asarray(values).astype(each.dtype)


def _fitted(array: Array, shape: tuple[int, ...]) -> Array:
    if array.shape == shape:
        return array
    return np.ascontiguousarray(
        array[np.ix_(*(np.arange(n) % old for n, old in zip(shape, array.shape, strict=True)))]
    )
