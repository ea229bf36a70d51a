"""Runs a nest in NumPy, at float64, to check a lowering without any target.

Each loop is an axis. A load outside its buffer, or an output element that is not stored exactly once,
fails an assertion.
"""

import numpy as np

from kernelgen.ir.indices import Lookup, Var
from kernelgen.ir.loop_nest import TOTALS
from opgraph.ops import numpy_pointwise
from opgraph.ops.dims import size_of
from opgraph.ops.tensors import DTYPES

_KINDS = {"float": np.float64, "int": np.int32, "long": np.int64, "bool": np.bool_}
# fmt: off
_PRIMITIVES = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative,
    "abs": np.abs, "min": np.minimum, "max": np.maximum, "peak": np.fmax, "fma": lambda a, b, c: a * b + c,
    "sqrt": np.sqrt, "floor": np.floor, "ceil": np.ceil, "rint": np.rint, "pow": np.power,
    "exp": np.exp, "exp_negative": np.exp, "log": np.log, "log1p": np.log1p, "sin": np.sin, "cos": np.cos,
    "erf": numpy_pointwise.erf, "tanh": np.tanh, "sigmoid": numpy_pointwise.sigmoid,
    "lt": np.less, "le": np.less_equal, "eq": np.equal, "ne": np.not_equal,
    "and": np.logical_and, "or": np.logical_or, "not": np.logical_not, "where": np.where,
}
# fmt: on


def run(nest, feeds, sizes=None):
    """The group's outputs, flat. Raises `IndexError` where a check fails."""
    group, sizes = nest.group, sizes or nest.group.sizes
    buffers = {name: np.ravel(array) for name, array in feeds.items()}
    for check in nest.checks:
        turns = _Turns(buffers, sizes, (), check.loops, len(check.loops))
        found, extent = turns.read(check.lookup.buffer, check.lookup.index), turns.size(check.lookup.extent)
        if np.any((found < -extent) | (found >= extent)):
            raise IndexError("an index is out of range")
    lengths = {
        x: np.prod([size_of(d, sizes) for d in group.types[x].shape], dtype=int) for x in group.outputs
    }
    outputs = {name: np.zeros(length) for name, length in lengths.items()}
    visits = {name: np.zeros(length, int) for name, length in lengths.items()}
    with np.errstate(all="ignore"):
        for access, at, value in (store for stage in nest.stages for store in _stores(stage, buffers, sizes)):
            assert access.index.is_affine and np.all(at >= 0)
            outputs[access.buffer][at] = value
            np.add.at(visits[access.buffer], at, 1)
    assert all(np.all(count == 1) for count in visits.values())
    return list(outputs.values())


def _stores(stage, buffers, sizes):
    totals, depth = {}, max(len(one.loops) for one in stage.passes)
    for one in stage.passes:
        turns = _Turns(buffers, sizes, stage.rows, one.loops, depth, totals)
        for store in one.stores:
            at, value = (
                np.broadcast_to(array, turns.shape).ravel()
                for array in (turns.index(store.access.index), turns.value(store.value))
            )
            yield store.access, at, value
        for total in one.totals:
            assert total.detail == one.loops
            body = np.broadcast_to(turns.value(total.args[0]), turns.shape)
            axes = tuple(range(len(stage.rows), len(turns.shape)))
            totals[total] = _PRIMITIVES[TOTALS[total.op][0]].reduce(body, axes, keepdims=True)


class _Turns:
    """Every turn of a pass at once."""

    def __init__(self, buffers, sizes, rows, loops, depth, totals=()):
        self.buffers, self.sizes, self.known = buffers, sizes, dict(totals)
        self.shape = (*(self.size(var.extent) for var in rows + loops), *[1] * (depth - len(loops)))
        self.counters = dict(zip(rows + loops, np.indices(self.shape, sparse=True), strict=False))

    def size(self, dim):
        return size_of(dim, self.sizes)

    def index(self, index):
        steps = (self._atom(atom) * self.size(stride) for atom, stride in index.terms)
        return sum(steps, np.asarray(self.size(index.offset)))

    def _atom(self, atom):
        if isinstance(atom, Var):
            return self.counters[atom]
        if isinstance(atom, Lookup):
            return self.read(atom.buffer, atom.index).astype(np.int64) % self.size(atom.extent)
        inner, bound = self.index(atom.index), self.size(atom.bound)
        return {"div": inner // bound, "mod": inner % bound, "clamp": np.clip(inner, 0, bound - 1)}[atom.op]

    def read(self, buffer, index, guards=()):
        at, inside = self.index(index), np.True_
        for guard in guards:
            inside = inside & (self.index(guard) < 0)
        at = np.where(inside, at, 0)
        assert np.all((at >= 0) & (at < self.buffers[buffer].size))
        return np.where(inside, self.buffers[buffer][at], 0)

    def value(self, expr):
        if expr not in self.known:
            self.known[expr] = np.asarray(self._compute(expr)).astype(_KINDS[expr.kind])
        return self.known[expr]

    def _compute(self, expr):
        assert not expr.is_total, "it is used before its pass has ended"
        match expr.op.split("_"):
            case ["const"]:
                return expr.value
            case ["size"]:
                return self.size(expr.detail)
            case ["index"]:
                return self.index(expr.detail)
            case ["below"]:
                return self.index(expr.detail) < 0
            case ["load"]:
                return self.read(expr.detail.buffer, expr.detail.index, expr.detail.guards)
            case ["to", _]:
                return self.value(expr.args[0])
            case ["round", dtype]:
                return self.value(expr.args[0]).astype(DTYPES[dtype])
        return _PRIMITIVES[expr.op](*map(self.value, expr.args))
