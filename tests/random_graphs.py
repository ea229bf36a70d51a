"""Seeded random graphs of pointwise, reduce and layout ops, which ONNX Runtime can run.

They are tame on inputs of a few units, such as `random_feeds` gives: no value grows large, no
argument nears a pole, and a discontinuous op reads only values that no rounding has touched.
"""

import math
import random

import numpy as np

from opgraph.fusion.group import cut
from opgraph.fusion.legality import why_illegal
from opgraph.fusion.partition import Planner
from opgraph.gather_bounds import index_limits
from opgraph.ops.dims import product, size_of
from opgraph.ops.layout import ShapeError
from opgraph.ops.table import OPS
from opgraph.ops.tensors import DTYPES, FLOATS
from opgraph.targets import TARGETS
from opgraph.type_inference import size_needs
from tests.graphs import Builder

MAX_OPS = 20
MAX_ELEMENTS = 20_000
SIZES = {"N": 5, "M": 19}

_EXTENTS = (1, 1, 2, 3, 3, 4, 5, 7, 8, 13, 16, 31, 32, 33, 64, 67, 1025)
_INPUT_BOUND = 4
LARGE = 40
_INTS = ("i32", "i64")

_SQUASHING = ["Sin", "Cos", "Erf", "Tanh", "Sigmoid", "Softsign", "HardSigmoid"]
_GENTLE = [
    "Softplus",
    "Mish",
    "LeakyRelu",
    "Elu",
    "Celu",
    "Selu",
    "HardSwish",
    "Swish",
    "QuickGelu",
    "Gelu",
    "FastGelu",
]
_STEPPED = ["Sign", "Floor", "Ceil", "Round", "ThresholdedRelu", "IsNaN"]
_COMPARISONS = ["Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"]
_REDUCTIONS = [op for op in OPS if "keepdims" in OPS[op].attrs]
_NORMS = [op for op in OPS if OPS[op].kind == "reduce" and "epsilon" in OPS[op].attrs]
_NEVER_ROUNDING = {*_STEPPED, "Neg", "Abs", "Relu", "Min", "Max", "Clip", "Where", "ReduceMax", "ReduceMin"}


def random_graph(seed, dynamic=False, nchwc_block=None):
    """2 to 20 ops. `dynamic` brings the symbols of `SIZES`, and `nchwc_block` the two Reorder ops."""
    return _grown(seed, dynamic, nchwc_block, lambda graph: True)


def random_group(seed, dynamic=False, nchwc_block=None):
    """As `random_graph`, but one legal group."""

    def is_legal(graph):
        return not graph.working_nodes or not why_illegal(
            Planner(graph), graph.working_nodes, TARGETS["cpu"].limits
        )

    graph = _grown(seed, dynamic, nchwc_block, is_legal)
    return cut(graph, graph.working_nodes).group


def random_feeds(graph, seed, sizes=None):
    rng = np.random.default_rng(seed)

    limits = index_limits(graph, sizes)

    def draw(name):
        tensor = graph.types[name]
        shape = [size_of(dim, sizes or graph.sizes) for dim in tensor.shape]
        if name in limits:
            return rng.integers(-limits[name], limits[name], shape)
        if tensor.dtype in FLOATS:
            return rng.uniform(-3, 3, shape)
        return rng.integers(-4, 5, shape) if tensor.dtype in _INTS else rng.integers(0, 2, shape)

    return {x: np.asarray(draw(x)).astype(DTYPES[graph.types[x].dtype]) for x in graph.inputs}


def tolerance(graph):
    """Both `rtol` and `atol`, for two right ways to run the graph."""
    return 0.1 if any(tensor.dtype == "f16" for tensor in graph.types.values()) else 1e-3


def _grown(seed, dynamic, nchwc_block, accept):
    rng = random.Random(seed)
    grower = Grower(rng, dynamic, nchwc_block)
    wanted = rng.randint(2, MAX_OPS)
    while len(grower.nodes) < wanted or len(grower.graph().working_nodes) < 2:
        node_count, input_count = len(grower.nodes), len(grower.inputs)
        try:
            grower.step()
            graph = grower.graph(**SIZES)
            kept = len(graph.nodes) - min(len(graph.working_nodes), 2) <= MAX_OPS - 2 and accept(graph)
        except ShapeError:
            kept = False
        if not kept:
            del grower.nodes[node_count:], grower.inputs[input_count:]
    read_inside = [value for node in grower.nodes for value in node.outputs if rng.random() < 0.1]
    return grower.graph(*dict.fromkeys([*grower.graph().outputs, *read_inside]), **SIZES)


class Grower(Builder):
    """Each step adds one op, and the ops that tame its operands. `ShapeError` means 'try another'."""

    def __init__(self, rng, dynamic, nchwc_block):
        super().__init__()
        self.rng, self.dynamic, self.block = rng, dynamic, nchwc_block
        self.bounds, self.rounded = {}, set()
        self.float_dtype = "f16" if rng.random() < 0.12 else "f32"
        self.steps = [self.unary] * 4 + [self.arithmetic] * 5 + [self.singular, self.select, self.cast]
        self.steps += [self.stepped, self.logical, self.biased]
        if rng.random() < 0.55:
            self.steps += [self.reduction] * 3 + [self.softmax, self.norm, self.norm]
        if rng.random() < 0.55:
            self.steps += [self.transpose, self.slice, self.split, self.gather, self.expand, self.tile]
            self.steps += [self.concat, self.pad, self.reshape, self.view] + [self.reorder] * bool(
                nchwc_block
            )

    def step(self):
        values = [value for node in self.nodes for value in node.outputs]
        if not values:
            x = self.input(*self.first_shape(), dtype=self.rng.choice([self.float_dtype] * 8 + [*_INTS]))
        else:
            x = values[-1] if self.rng.random() < 0.7 else self.rng.choice(values + self.inputs)
        if self.bound(x) > LARGE:
            self.add("Tanh", self.floating(x), bound=1)
        else:
            self.rng.choice(self.steps)(x)

    def first_shape(self):
        shape = [self.rng.choice(_EXTENTS) for _ in range(self.rng.choice((1, 2, 2, 2, 3, 3, 4)))]
        if self.block and self.rng.random() < 0.5:
            shape = [self.rng.randint(1, 2), self.block * self.rng.randint(1, 2), 3, self.rng.randint(1, 9)]
        for _ in range(self.rng.randint(1, 2) if self.dynamic else 0):
            shape[self.rng.randrange(len(shape))] = self.rng.choice(list(SIZES))
        return shape

    def add(self, op, *operands, bound=None, **attrs):
        """`bound` is the result's largest magnitude: by default, that of the operands."""
        if all(x in self.literals for x in operands):
            raise ShapeError("it would be folded")
        if (op == "Celu" and self.dtype(operands[0]) != "f32") or (
            "Gelu" in op and not self.shape(operands[0])
        ):
            raise ShapeError("ONNX Runtime has no such kernel")
        for name, default in OPS[op].attrs.items():
            if isinstance(default, float) and name in attrs:
                attrs[name] = float(np.float32(attrs[name]))
            elif isinstance(default, float):
                drawn = self.rng.choice((0.1, 0.5) if name == "epsilon" else (default, 0.3, 1.25))
                attrs[name] = float(np.float32(drawn))
        results = self.op(op, *operands, **attrs)
        moves = OPS[op].kind in ("layout", "view") or op in _NEVER_ROUNDING
        rounds = not self.rounded.isdisjoint(operands) or not (moves or attrs.get("to") == "f32")
        for value in self.nodes[-1].outputs:
            if size_of(product(self.shape(value)), SIZES) > MAX_ELEMENTS:
                raise ShapeError("too large")
            needs = [*size_needs(self.nodes[-1], self.types), *(dim - 1 for dim in self.shape(value))]
            if any(size_of(dim, SIZES) < 0 for dim in needs):
                raise ShapeError("too small")
            self.bounds[value] = bound or max(map(self.bound, operands))
            if rounds and self.dtype(value) in FLOATS:
                self.rounded.add(value)
            if self.dtype(value) == "f16" and self.bounds[value] > 1000:
                raise ShapeError("too coarse")
        return results

    def bound(self, x):
        return self.bounds.get(x, _INPUT_BOUND) if isinstance(x, str) else abs(x)

    def shape(self, x):
        return self.types[x].shape

    def dtype(self, x):
        return self.types[x].dtype

    def axis(self, x, fixed=False):
        axes = [at for at, dim in enumerate(self.shape(x)) if isinstance(dim, int) or not fixed]
        if not axes:
            raise ShapeError("no such axis")
        return self.rng.choice(axes)

    def floating(self, x):
        return x if self.dtype(x) in FLOATS else self.add("Cast", x, to=self.float_dtype)

    def numeric(self, x):
        return x if self.dtype(x) in _INTS else self.floating(x)

    def exact(self, x):
        """`x`, or a new input in its place if rounding has touched it."""
        return self.input(*self.plain_shape(x), dtype=self.dtype(x)) if x in self.rounded else x

    def positive(self, x):
        return self.add("Add", self.add("Abs", x), 0.5, bound=self.bound(x) + 1)

    def plain_shape(self, x):
        """An input's extent is a number or a bare symbol."""
        return [dim if isinstance(dim, int) or str(dim) in SIZES else 1 for dim in self.shape(x)]

    def partner(self, x, dtype=None, exact=False):
        """A literal, an earlier value or a new input that broadcasts with `x`."""
        dtype, shape, draw = dtype or self.dtype(x), self.shape(x), self.rng.random()
        earlier = [
            value
            for value in (*self.inputs, *(value for node in self.nodes for value in node.outputs))
            if self.dtype(value) == dtype
            and self.bound(value) <= LARGE
            and not (exact and value in self.rounded)
            and all(a == b or 1 in (a, b) for a, b in zip(self.shape(value)[::-1], shape[::-1], strict=False))
        ]
        if draw < 0.2 and dtype != "bool":
            return self.literal(
                self.rng.choice((-2, -1, 2, 3) if dtype in _INTS else (-1.5, 0.1, 0.5, 2)), dtype
            )
        if draw < 0.6 and earlier:
            return self.rng.choice(earlier)
        dims = [dim if self.rng.random() < 0.75 else 1 for dim in self.plain_shape(x)]
        dims = [
            3 if dim == 1 and own == 1 and draw > 0.9 else dim for dim, own in zip(dims, shape, strict=True)
        ]
        return self.input(*dims[self.rng.choice((0, 0, self.rng.randint(0, len(dims)))) :], dtype=dtype)

    def vector(self, x, *axes):
        """A new input that lies along the given axes of `x`."""
        if not axes or not 0 <= axes[0] < len(self.shape(x)):
            raise ShapeError("no such axis")
        dims = [self.plain_shape(x)[axis] for axis in axes]
        if dims != [self.shape(x)[axis] for axis in axes]:
            raise ShapeError("no input has that extent")
        return self.input(*dims, dtype=self.dtype(x))

    def unary(self, x):
        op = self.rng.choice([*_SQUASHING, *_GENTLE, "Exp", "Neg", "Abs", "Relu", "Clip"])
        x = self.numeric(x) if op in ("Neg", "Abs") else self.floating(x)
        if op == "Exp":
            x = x if self.bound(x) <= _INPUT_BOUND else self.add("Tanh", x, bound=1)
            self.add(op, x, bound=math.exp(self.bound(x)))
        elif op == "Clip":
            self.add(op, x, *self.rng.choice([(-1, 1.5), (0,), ("", 0.5)]))
        else:
            attrs = {"approximate": self.rng.choice(("none", "tanh"))} if op == "Gelu" else {}
            self.add(
                op, x, bound=1 if op in _SQUASHING else self.bound(x) * (1.5 if op in _GENTLE else 1), **attrs
            )

    def arithmetic(self, x):
        op = self.rng.choice(["Add", "Add", "Sub", "Sub", "Mul", "Mul", "Mul", "Min", "Max", "Sum", "Mean"])
        x = self.floating(x) if op in ("Sum", "Mean") else self.numeric(x)
        count = self.rng.randint(1, 2) if OPS[op].operands == ("*xs",) else 1
        operands = [x, *(self.partner(x) for _ in range(count))]
        self.rng.shuffle(operands)
        self.add(op, *operands, bound=(math.prod if op == "Mul" else sum)(map(self.bound, operands)))

    def singular(self, x):
        op, x = self.rng.choice(("Div", "Div", "Log", "Sqrt", "Reciprocal", "Pow", "Pow")), self.floating(x)
        if op == "Div":
            self.add(op, x, self.positive(self.partner(x)), bound=2 * self.bound(x))
        elif op != "Pow":
            self.add(op, self.positive(x), bound=self.bound(x) + 2)
        elif self.rng.random() < 0.5:
            exponent = self.rng.choice((2, 3)) if self.bound(x) <= _INPUT_BOUND else 2
            self.add(
                op,
                x,
                self.literal(exponent, self.rng.choice((self.dtype(x), "i64"))),
                bound=self.bound(x) ** exponent,
            )
        else:
            exponent = self.rng.choice((0.5, -1, -0.5, 0.3, None)) or self.add(
                "Sigmoid", self.partner(x), bound=1
            )
            self.add(op, self.positive(x), exponent, bound=self.bound(x) + 2)

    def biased(self, x):
        op, x = self.rng.choice(("PRelu", "BiasGelu", "FastGelu", "BatchNormalization")), self.floating(x)
        if op == "BatchNormalization":
            scale, bias, mean, variance = (self.vector(x, 1) for _ in range(4))
            self.add(op, x, scale, bias, mean, self.add("Abs", variance), bound=8 * self.bound(x) + 20)
        else:
            self.add(op, x, self.vector(x, len(self.shape(x)) - 1), bound=4 * self.bound(x) + 4)

    def stepped(self, x):
        op = self.rng.choice(_STEPPED)
        self.add(
            op, self.exact(self.numeric(x) if op == "Sign" else self.floating(x)), bound=self.bound(x) + 4
        )

    def condition(self, x):
        if self.dtype(x) == "bool":
            return x
        if self.rng.random() < 0.3:
            return self.partner(x, "bool")
        x = self.exact(self.numeric(x))
        return self.add(self.rng.choice(_COMPARISONS), x, self.partner(x, exact=True), bound=1)

    def select(self, x):
        condition, x = self.condition(x), self.numeric(x)
        self.add("Where", condition, *self.rng.sample([x, self.partner(x)], 2))

    def logical(self, x):
        op, x = self.rng.choice(("Not", "And", "Or", "Xor")), self.condition(x)
        self.add(op, x, *([] if op == "Not" else [self.partner(x, "bool")]), bound=1)

    def quantized(self, x):
        if self.dtype(x) != "f32":
            raise ShapeError("scales are float32")
        x, to, axis = self.exact(x), self.rng.choice(("i8", "u8")), 0
        scale, zero_point = self.literal(self.rng.choice((0.5, 0.02))), [self.literal(7, to)]
        if self.rng.random() < 0.4 and self.shape(x)[axis := self.axis(x, fixed=True)] > 1:
            zero_point = [self.input(self.shape(x)[axis], dtype=to)]
            scale = self.add("Max", self.vector(x, axis), 0.25)
        else:
            axis, zero_point = 0, zero_point * (to == "i8" or self.rng.random() < 0.5)
        levels = self.add("QuantizeLinear", x, scale, *zero_point, axis=axis, to=to, bound=255)
        self.add("DequantizeLinear", levels, scale, *zero_point, axis=axis, to="f32", bound=self.bound(x) + 4)

    def cast(self, x):
        if self.rng.random() < 0.3:
            self.quantized(x)
            return
        # A negative float has no defined value in an unsigned type.
        narrow = () if self.dtype(x) in FLOATS else ("i8", "u8")
        to = self.rng.choice(["f32", "f16", self.float_dtype, *_INTS, "bool", *narrow])
        self.add("Cast", x if to in FLOATS else self.exact(x), to=to, bound=255 if to == "u8" else None)

    def reduction(self, x):
        op, x = self.rng.choice(_REDUCTIONS + ["ReduceSum", "ReduceMean", "ReduceMax"] * 2), self.floating(x)
        axes, keepdims = (
            sorted({self.axis(x) for _ in range(self.rng.choice((1, 1, 2, 3)))}),
            self.rng.choice((0, 1, 1)),
        )
        if op.startswith("Global"):
            axes, keepdims = range(2, len(self.shape(x))), 1
            if not axes:
                raise ShapeError("no image")
        if op == "ReduceLogSum":
            x = self.positive(x)
        count = size_of(product(self.shape(x)[axis] for axis in axes), SIZES)
        if op == "ReduceProd":
            x = self.add("Cos", self.add("Mul", x, 1 / (self.bound(x) * count**0.5), bound=1))
        bound = {
            "ReduceSum": count,
            "ReduceL1": count,
            "ReduceL2": count**0.5,
            "ReduceSumSquare": count * self.bound(x),
        }
        if op == "ReduceSum" and count > 100 and any(tensor.dtype == "f16" for tensor in self.types.values()):
            raise ShapeError("rounding errors would add up while the values cancel")
        self.add(
            op,
            x,
            axes=tuple(axes),
            keepdims=keepdims,
            bound=self.bound(x) * bound.get(op, 1) + 4 * ("Log" in op),
        )

    def softmax(self, x):
        op, x = self.rng.choice(("Softmax", "Softmax", "LogSoftmax")), self.floating(x)
        axis = self.axis(x)
        axes = tuple(range(axis, len(self.shape(x)))) if self.rng.random() < 0.3 else (axis,)
        self.add(op, x, axes=axes, bound=1 if op == "Softmax" else 2 * self.bound(x) + 8)

    def norm(self, x):
        op, x = self.rng.choice(_NORMS), self.floating(x)
        rank, operands, results = len(self.shape(x)), [x], 1
        axes = tuple(range(self.rng.choice((self.axis(x), rank - 1)), rank))
        if op == "InstanceNormalization":
            axes = tuple(range(2, rank))
        elif "skip" in OPS[op].operands:
            axes, results = (rank - 1,) * (rank in (2, 3)), self.rng.randint(1, 2)
            operands.append(self.vector(x, *range(rank)))
        if not axes:
            raise ShapeError("ONNX Runtime needs another rank")
        count = len(OPS[op].operands) - self.rng.randint(0, len(OPS[op].omitted)) - len(operands)
        operands += [self.vector(x, *((1,) if OPS[op].per_channel else axes)) for _ in range(count)]
        self.add(op, *operands, axes=axes, results=results, bound=self.bound(x) + 12)

    def transpose(self, x):
        self.axis(x)
        self.add("Transpose", x, perm=tuple(self.rng.sample(range(len(self.shape(x))), len(self.shape(x)))))

    def slice(self, x):
        cuts = []
        for axis in sorted({self.axis(x, fixed=True) for _ in range(self.rng.randint(1, 2))}):
            extent = self.shape(x)[axis]
            low, high = sorted(self.rng.sample(range(extent + 1), 2))
            step = self.rng.choice((1, 1, 1, 2, -1, -2))
            cuts.append((axis, low, high, step) if step > 0 else (axis, high - 1, low - 1, step))
        self.add(
            "Slice", x, **dict(zip(("axes", "starts", "ends", "steps"), zip(*cuts, strict=True), strict=True))
        )

    def split(self, x):
        axis = self.axis(x, fixed=True)
        extent = self.shape(x)[axis]
        ends = sorted(
            {extent, *(self.rng.choice((extent // 2 or 1, self.rng.randint(1, extent))) for _ in "ab")}
        )
        self.add("Split", x, axis=axis, sizes=tuple(np.diff([0, *ends]).tolist()))

    def gather(self, x):
        axis = self.axis(x, fixed=True)
        self.add("GatherAt", x, axis=axis, index=self.rng.randrange(self.shape(x)[axis]))

    def expand(self, x):
        dims = [self.rng.choice((1, 3, 8)) if dim == 1 else 1 for dim in self.shape(x)]
        self.add("Expand", x, shape=(*[2] * (len(dims) < 4 and self.rng.randint(0, 1)), *dims))

    def tile(self, x):
        self.axis(x)
        self.add("Tile", x, repeats=tuple(self.rng.choice((1, 1, 2, 3)) for _ in self.shape(x)))

    def concat(self, x):
        axis, operands = self.axis(x), [x]
        for _ in range(self.rng.randint(1, 2)):
            dims = self.plain_shape(x)
            dims[axis] = self.rng.choice((dims[axis], 1, 5, 8))
            operands.append(x if self.rng.random() < 0.2 else self.input(*dims, dtype=self.dtype(x)))
        self.add("Concat", *self.rng.sample(operands, len(operands)), axis=axis)

    def pad(self, x):
        self.axis(x)
        pads = tuple(self.rng.choice((0, 0, 1, 3)) for _ in self.shape(x) * 2)
        if self.rng.random() < 0.4:
            mode = self.rng.choice(("reflect", "edge"))
            # ONNX Runtime refuses to reflect an axis that proves shorter than its padding.
            is_fixed = all(isinstance(dim, int) for dim in self.shape(x))
            self.add("MirrorPad", x, pads=pads, mode=mode if is_fixed else "edge")
            return
        self.add(
            "Pad", x, pads=pads, value=self.rng.choice((0.0, -1.5) if self.dtype(x) in FLOATS else (0, 1))
        )

    def reshape(self, x):
        """Two neighbouring axes become one, or two others."""
        shape, axis = self.shape(x), self.axis(x)
        merged = product(shape[axis : axis + 2])
        factors = [n for n in (2, 3, 4, 5, 8, 11) if isinstance(merged, int) and merged % n == 0]
        factor = self.rng.choice([0, *factors]) if len(shape) < 5 else 0
        dims = (*shape[:axis], *((merged // factor, factor) if factor else (merged,)), *shape[axis + 2 :])
        spelled = [dim if isinstance(dim, int) else 0 if at < axis else -1 for at, dim in enumerate(dims)]
        if spelled.count(-1) > 1:
            raise ShapeError("no constant spells that shape")
        self.add("Reshape", x, shape=tuple(spelled))

    def view(self, x):
        shape, op = self.shape(x), self.rng.choice(("Flatten", "Squeeze", "Unsqueeze", "Identity"))
        if op == "Squeeze" and 1 in shape:
            self.add(op, x, axes=(shape.index(1),))
        elif op == "Flatten" and shape:
            self.add(op, x, axis=self.rng.randint(0, len(shape)))
        elif op == "Unsqueeze" and len(shape) < 5:
            self.add(op, x, axes=(self.rng.randint(0, len(shape)),))
        else:
            self.add("Identity", x)

    def reorder(self, x):
        if len(self.shape(x)) != 4 or self.dtype(x) != "f32":
            raise ShapeError("ONNX Runtime reorders float images only")
        op = self.rng.choice(("ReorderInput", "ReorderOutput"))
        if op == "ReorderOutput" and not isinstance(self.shape(x)[1], int):
            raise ShapeError("its channel count is an attribute")
        self.add(op, x, block=self.block, channels_last=self.rng.randint(0, 1))
