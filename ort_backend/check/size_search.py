"""Looks for sizes at which a model runs, since a free dimension need not take every size."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from onnx import ModelProto, TensorProto, numpy_helper

from opgraph.files.external_data import is_external
from opgraph.files.protos import all_tensors
from opgraph.onnx_io.input_sizes import is_formula, with_formulas
from ort_backend.check.kv_cache import Decoder
from ort_backend.load.sample_inputs import Inputs, Sizes

_USUAL = (224, 256, 64, 32, 384, 512, 96, 112, 160, 192, 48, 28, 320, 299, 227, 416, 448, 640, 16, 8, 4, 2, 1)
_LONG = (1024, 1600, 4096, 16000, 48000)
"""For sound."""
_TINY = 16
_MOST_TRIES = 256
_LARGEST_SIZE, _MOST_ELEMENTS = 4096, 1 << 23


@dataclass(frozen=True)
class Failure:
    position: int
    """Of the node that failed, in run order. -1 if that is not known."""
    message: str


def search_sizes(
    model: ModelProto,
    inputs: Inputs,
    free: Collection[str],
    decoder: Decoder | None,
    failure_at: Callable[[Sizes], Failure | None],
) -> Sizes | None:
    """Only `free` symbols change. A change is kept when the run gets further, so several can add up."""
    best, numbers = inputs.sizes, _numbers_of(model)
    fixed = {name: size for name, size in best.items() if name not in free}
    failure, tried = failure_at(best), [best]
    while failure:
        for sizes in _changes(best, inputs, free, decoder, _sizes_to_try(failure.message, numbers)):
            if (
                sizes in tried
                or not fixed.items() <= sizes.items()
                or inputs.elements(sizes) > _MOST_ELEMENTS
            ):
                continue
            if len(tried) == _MOST_TRIES:
                return None
            tried.append(sizes)
            if (found := failure_at(sizes)) is None or found.position > failure.position:
                best, failure = sizes, found
                break
        else:
            return None
    return best


def _changes(
    base: Sizes, inputs: Inputs, free: Collection[str], decoder: Decoder | None, choices: list[int]
) -> Iterator[Sizes]:
    if decoder:
        for lengths in (decoder.lengths(base), (16, 16), (4, 4)):
            yield from decoder.sizes(base, *lengths)
    together = _changed_together(inputs, [name for name in free if not is_formula(name)])
    channels = {axis.symbol for axis in inputs.axes if axis.at == 1 and axis.rank > 3}
    changes = [(names, size) for size in dict.fromkeys(choices) for names in together]
    # A model that runs on a tiny image shows little, so those come last.
    for names, size in sorted(changes, key=lambda change: change[1] < _TINY and not change[0] <= channels):
        yield with_formulas({**base, **dict.fromkeys(names, size)}, base.keys() - set(free))


def _changed_together(inputs: Inputs, free: Collection[str]) -> list[frozenset[str]]:
    """All but the batch, an image's height and width, and the axes in one place of like inputs."""
    long, image, alike = set(), set(), defaultdict(set)
    for axis in (axis for axis in inputs.axes if axis.symbol in free):
        alike[axis.rank, axis.at].add(axis.symbol)
        if axis in inputs.long_axes:
            long.add(axis.symbol)
            image.update([axis.symbol] * (axis.at >= 2))
    singles = [{name} for name in free] if len(free) <= 4 else []
    return list(
        dict.fromkeys(frozenset(names) for names in (long, image, *alike.values(), *singles) if names)
    )


def _numbers_of(model: ModelProto) -> set[int]:
    """The extents of its weights, and the values of its small integer constants."""
    numbers: set[int] = set()
    for tensor in all_tensors(model):
        numbers.update(tensor.dims)
        if tensor.data_type == TensorProto.INT64 and not is_external(tensor) and math.prod(tensor.dims) <= 8:
            numbers.update(numpy_helper.to_array(tensor).ravel().tolist())
    return numbers


def _sizes_to_try(message: str, numbers: Collection[int]) -> list[int]:
    """The model's own numbers that a complaint names, the usual sizes, and the sides of its squares."""
    named = [n for n in map(int, re.findall(r"\b\d{1,9}\b", message)) if n in numbers]
    first, last = (
        [n for n in each if 1 < n <= _LARGEST_SIZE] for each in (named + _sides(named), _sides(numbers))
    )
    return [*first, *_USUAL, *sorted(last, reverse=True), *_LONG]


def _sides(areas: Collection[int]) -> list[int]:
    return [math.isqrt(n) for n in areas if n > 0 and math.isqrt(n) ** 2 == n]
