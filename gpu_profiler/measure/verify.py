"""Compares what a kernel gave with the float64 reference.

A plain tolerance settles most groups. Where it fails, the reference is run again with every value
disturbed by about its rounding error, and each element is allowed as much as that moves it. So
cancellation or a step such as Floor excuses the elements that it touches, and no others.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpu_profiler.measure.flop_estimate import tables_of, terms_of
from gpu_profiler.measure.random_inputs import FLOAT_LIMITS, draw_inputs, glance, normal_values
from opgraph.graph import Graph, Node
from opgraph.numpy_interpreter import evaluate
from opgraph.ops.dims import size_of
from opgraph.ops.kinds import CONTRACTIONS
from opgraph.ops.numpy_pointwise import cast
from opgraph.ops.table import OPS
from opgraph.ops.tensors import DTYPES, FLOATS, Array
from opgraph.type_inference import operand_names

_TOLERANCE = {"f32": 1e-5, "f16": 1e-3, "bf16": 8e-3}
"""Relative to an element plus the output's small elements. For the half types it is one ulp."""
_INEXACT_TOLERANCE = {"f32": 4e-3, "f16": 4e-3, "bf16": 16e-3}
"""For what follows a product whose operands were rounded to TF32, or that a library may have rounded."""
_INEXACT_DISTURBANCE = {"f32": 2.0**-10, "f16": 2.0**-10, "bf16": 2.0**-8}
_FLOAT32_DISTURBANCE = 4 * 2.0**-23
_CANCEL_AGAINST_ONE = {
    *("Gelu", "BiasGelu", "FastGelu", "QuickGelu", "Swish", "Sigmoid"),
    *("Elu", "Selu", "Celu", "HardSigmoid", "HardSwish", "LogSoftmax"),
}
"""These may get a small result as the difference of two terms near 1, with the error of those."""
_CENTRING = ("LayerNormalization", "InstanceNormalization", "SkipLayerNormalization")
_RESIZING = ("Resize", "NchwcUpsample")
_SUMMING_KINDS = ("reduce", "window", *CONTRACTIONS)
_PLAIN_TERMS = 1024
"""A float32 dot of so many terms, summed one by one, errs by less than its large results' tolerance."""
_DISTURBED_RUNS = 16
_REACH = 1.5
"""An element may be this many times as far off as a disturbed run moved it."""
_CHUNK = 1 << 15
"""Elements compared at a time, so that the temporaries stay in cache."""


class Verifier:
    """`Verifier(group).mismatch(outputs)`, for outputs computed from `feeds`. The graph is static."""

    def __init__(self, graph: Graph, seed: int = 0, feeds: Mapping[str, Array] | None = None) -> None:
        """Inputs are drawn from `seed`, unless `feeds` gives them."""
        self.graph = graph
        self.feeds, expected = draw_inputs(graph, seed) if feeds is None else (feeds, evaluate(graph, feeds))
        self._expected = [array.reshape(-1) for array in expected]
        self._seed = seed
        self._start(is_inexact=False)

    def _start(self, is_inexact: bool) -> None:
        self._is_inexact, self._runs = is_inexact, 0
        self._tolerances = _tolerances(self.graph, self._expected, is_inexact)
        self._slack: list[Array | None] = [None] * len(self._expected)

    @cached_property
    def _lenient(self) -> Verifier:
        other = copy(self)
        other._start(is_inexact=True)
        return other

    @property
    def inputs(self) -> list[Array]:
        return [self.feeds[name] for name in self.graph.inputs]

    def mismatch(self, outputs: Sequence[Array], inexact: bool = False) -> str:
        """What is wrong with `outputs`, or "" if nothing is. `inexact` allows for products in TF32."""
        if inexact:
            return self._lenient.mismatch(outputs)
        for at, (name, output) in enumerate(zip(self.graph.outputs, outputs, strict=True)):
            tensor, got, expected = self.graph.types[name], output.reshape(-1), self._expected[at]
            if got.size != tensor.elements or got.dtype != DTYPES[tensor.dtype]:
                return f"output {at} should be {tensor}, and is {output.dtype}{list(output.shape)}"
            # As bytes, a poisoned bool is neither false nor true.
            got = got.view(np.uint8) if tensor.dtype == "bool" else got
            with np.errstate(all="ignore"):
                wrong = self._unexcused(at, got, _beyond_tolerance(got, expected, self._tolerances[at]))
            if wrong.size:
                index = [int(i) for i in np.unravel_index(wrong[0], tensor.extents)]
                return (
                    f"{wrong.size} of {got.size} elements of output {at} are wrong: "
                    f"at {index} it is {got[wrong[0]]}, and should be {expected[wrong[0]]}"
                )
        return ""

    def _unexcused(self, at: int, got: Array, wrong: Array) -> Array:
        expected = self._expected[at]
        while wrong.size:
            if (slack := self._slack[at]) is not None:
                error = np.abs(got[wrong].astype(np.float64) - expected[wrong])
                plain = self._tolerances[at].around(expected[wrong])
                moved = slack[wrong]
                # Beside a pole, an element that rounding moves by half its size may be anything at all.
                unbounded = np.isinf(moved) | (moved > np.maximum(np.abs(expected[wrong]) / 2, 1))
                wrong = wrong[~(unbounded | ((moved > 0) & (error <= _REACH * moved + plain)))]
            if not wrong.size or self._runs == _DISTURBED_RUNS:
                break
            self._widen()
        return wrong

    def _widen(self) -> None:
        disturbance = _Disturbance(self.graph, self._seed, self._runs, self._is_inexact)
        feeds = {name: disturbance.feed(name, array) for name, array in self.feeds.items()}
        outputs = evaluate(self.graph, feeds, disturbance.result)
        for at, (output, expected) in enumerate(zip(outputs, self._expected, strict=True)):
            output = output.reshape(-1)
            moved = np.abs(output.astype(np.float64, copy=False) - expected)
            if (odd := np.flatnonzero(~np.isfinite(moved))).size:
                moved[odd] = np.where(_same(output[odd], expected[odd]), 0, np.inf)
            before = self._slack[at]
            self._slack[at] = moved if before is None else np.maximum(before, moved, out=moved)
        self._runs += 1


@dataclass(frozen=True)
class _Tolerance:
    dtype: str
    relative: float
    floor: float
    """The size that an element near zero is held to."""

    def around(self, expected: Array) -> Array:
        if self.dtype not in FLOATS:
            return np.zeros(expected.shape)
        return np.abs(expected) * self.relative + (self.floor * self.relative + _underflow(self.dtype))


def _tolerances(graph: Graph, outputs: Sequence[Array], is_inexact: bool) -> list[_Tolerance]:
    """For each output. Its floor is, as a rule, the size of its small elements.

    A dot's rounding error follows its partial sums, however small it comes out, and grows with the root
    of its terms. A dropped term moves it by its usual size over that root, which is far more.
    """
    terms: dict[str, int] = {}
    for node in graph.nodes:
        own = size_of(terms_of(graph, node), {}) if node.kind in CONTRACTIONS else 0
        terms |= dict.fromkeys(node.outputs, max(own, 0, *(terms.get(name, 0) for name in node.inputs)))
    tolerances = []
    for name, output in zip(graph.outputs, outputs, strict=True):
        count, dtype = terms.get(name, 0), graph.types[name].dtype
        growth = math.sqrt(count / _PLAIN_TERMS) if dtype == "f32" and not is_inexact else 0
        floor = _small(output, 0.9) * max(growth, 0.5) if count else _small(output)
        relative = (_INEXACT_TOLERANCE if is_inexact and count else _TOLERANCE).get(dtype, 0)
        tolerances.append(_Tolerance(dtype, relative, floor))
    return tolerances


def _beyond_tolerance(got: Array, expected: Array, tolerance: _Tolerance) -> Array:
    """The positions at which the plain tolerance fails."""
    if tolerance.dtype not in FLOATS:
        return np.flatnonzero(got != expected)
    found = []
    for start in range(0, got.size, _CHUNK):
        have, want = got[start : start + _CHUNK].astype(np.float64), expected[start : start + _CHUNK]
        # Strictly less, so that an infinite tolerance does not cover an infinite error.
        close = np.abs(have - want) < tolerance.around(want)
        if not close.all():
            rounded = want.astype(np.float32).astype(got.dtype).astype(np.float64)
            found.append(start + np.flatnonzero(~close & ~_same(have, rounded)))
    return np.concatenate(found) if found else np.empty(0, np.intp)


def _underflow(dtype: str) -> float:
    """The absolute error near zero: float32 may flush its denormals, and float16 has few digits there."""
    return max(float(np.finfo(np.float32).tiny), float(FLOAT_LIMITS[dtype].smallest_subnormal))


def _same(a: Array, b: Array) -> Array:
    return np.asarray((a == b) | ((a != a) & (b != b)))


def _small(array: Array, quantile: float = 0.25) -> float:
    """The size of the array's smaller elements. Neither a mask's huge values nor zeros sway it."""
    sizes = np.abs(glance(array).astype(np.float64))
    sizes = np.sort(sizes[(sizes > 0) & (sizes < 1e4)])
    return float(sizes[int(sizes.size * quantile)]) if sizes.size else 0.0


def _subtracted_mean(node: Node, operands: Sequence[Array]) -> Array | float:
    """What a norm takes off each element, in the units of its result. Rounding it shifts a whole row."""
    if node.op not in _CENTRING:
        return 0
    named, axes = dict(zip(operand_names(node), operands, strict=True)), node.attrs["axes"]
    rows = operands[0] + named.get("skip", 0) + named.get("shift", 0)
    spread = np.sqrt(rows.var(axes, keepdims=True) + node.attrs["epsilon"])
    return np.asarray(np.abs(rows.mean(axes, keepdims=True) / spread * named["scale"]))


def _farthest_position(node: Node, operands: Sequence[Array]) -> float:
    """Of a linear resize, in the units of its result. Rounding a position shifts the weights of its taps."""
    if node.op not in _RESIZING or node.attrs["mode"] != "linear":
        return 0
    ratios = zip(operands[0].shape, node.attrs["up"], node.attrs["down"], strict=True)
    return max((extent for extent, up, down in ratios if up != down), default=0) * _small(operands[0], 0.5)


class _Disturbance:
    """One disturbed run. Runs come in pairs of opposite sign, so that one of them crosses a step nearby."""

    def __init__(self, graph: Graph, seed: int, run: int, is_inexact: bool) -> None:
        self._is_inexact = is_inexact
        self._graph, self._pair, self._tables = graph, run // 2, tables_of(graph)
        self._rng = np.random.default_rng([seed, self._pair])
        self._scale = (-1) ** run * min(3, 1 + self._pair / 2)

    def feed(self, name: str, array: Array) -> Array:
        """Inputs are exact, but a kernel may sum them in any order."""
        if self._graph.types[name].dtype not in FLOATS or name in self._tables:
            return array
        return self._moved(array.astype(np.float64), _FLOAT32_DISTURBANCE, 0)

    def result(self, node: Node, operands: Sequence[Array], result: Array) -> Array:
        if node.kind in ("layout", "view"):
            return result
        dtype, relative = self._graph.types[node.outputs[0]].dtype, _FLOAT32_DISTURBANCE
        if node.kind == "reduce":
            extents = self._graph.types[node.inputs[0]].extents
            relative *= 1 + math.sqrt(math.prod(extents[axis] for axis in node.attrs["axes"])) / 32
        elif node.kind in CONTRACTIONS:
            relative *= 1 + math.sqrt(size_of(terms_of(self._graph, node), {})) / 8
            relative += _INEXACT_DISTURBANCE[dtype] * self._is_inexact
        # An op of several steps may cancel inside, so its error follows its usual result, and not each one.
        usual = _small(result, 0.5) if node.kind in _SUMMING_KINDS or OPS[node.op].cost > 1 else 0
        shift = _FLOAT32_DISTURBANCE * (_subtracted_mean(node, operands) + _farthest_position(node, operands))
        absolute = shift + relative * max(usual, 0.5 * (node.op in _CANCEL_AGAINST_ONE))
        if dtype != "f32":
            # Real rounding has a bias that noise lacks, but only values that a side stores are rounded.
            if self._pair == 0 or self._rng.random() < 0.3:
                return np.asarray(cast(self._moved(result, relative, absolute), dtype))
            relative, absolute = relative + float(FLOAT_LIMITS[dtype].eps) / 2, absolute + _underflow(dtype)
        # A mask's lowest finite value must stay finite, and a value beyond it may overflow.
        largest = float(FLOAT_LIMITS[dtype].max)
        moved = np.clip(self._moved(result, relative, absolute), -largest, largest)
        return np.where(np.abs(result) > largest, result * np.inf, moved)

    def _moved(self, array: Array, relative: float, absolute: Array | float) -> Array:
        """Zeros and infinities stay as they are."""
        noise = np.clip(normal_values(array.shape, self._rng), -1, 1) * self._scale
        return np.asarray(
            array + noise * (np.minimum(np.abs(array), 1e300) * relative + absolute * (array != 0))
        )
