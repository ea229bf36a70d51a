"""Seeded random groups round a matmul, conv, window or gather op, with run-time extents in some."""

import random

from opgraph.ops.dims import product
from opgraph.ops.layout import ShapeError
from opgraph.ops.resize import ROUNDINGS, SOURCES
from tests.graphs import Builder

KINDS = ("matmul", "siblings", "conv", "pool", "resize", "gather")
ROWS = 7
"""Of every table that is gathered from."""
_BLOCK = 4


def looped_group(kind, seed):
    rng = random.Random(f"{kind} {seed}")
    while True:
        b = _Looped(rng)
        try:
            outputs = [output for result in getattr(b, kind)() for output in b.epilogue(result)]
            return b.group(*dict.fromkeys(outputs), N=3)
        except ShapeError:
            continue


class _Looped(Builder):
    def __init__(self, rng):
        super().__init__()
        self.rng, self.pick = rng, lambda *choices: rng.choice(choices)

    def shape(self, x):
        return [dim if isinstance(dim, int) else str(dim) for dim in self.types[x].shape]

    def fixed_axis(self, shape):
        axes = [axis for axis, dim in enumerate(shape) if isinstance(dim, int)]
        if not axes:
            raise ShapeError("no such axis")
        return self.rng.choice(axes)

    def partner(self, shape):
        return self.input(*(self.pick(dim, 1) if dim == "N" or isinstance(dim, int) else 1 for dim in shape))

    def operand(self, *shape):
        """A value of that shape, which up to a few ops have made."""
        way = self.pick(
            "input", "input", "input", "input", "Tanh", "Add", "Transpose", "Slice", "Expand", "Concat"
        )
        if way == "input":
            return self.input(*shape)
        if way == "Tanh":
            return self.op("Tanh", self.op("Add", self.operand(*shape), 0.5))
        if way == "Add":
            return self.op("Add", self.operand(*shape), self.partner(shape))
        if way == "Transpose":
            perm = self.rng.sample(range(len(shape)), len(shape))
            source = [shape[perm.index(axis)] for axis in range(len(shape))]
            return self.op("Transpose", self.operand(*source), perm=tuple(perm))
        axis = self.fixed_axis(shape)
        extent = shape[axis]

        def resized(to):
            return self.operand(*shape[:axis], to, *shape[axis + 1 :])

        if way == "Slice":
            return self.op(
                "Slice", resized(extent + 3), axes=(axis,), starts=(2,), ends=(extent + 2,), steps=(1,)
            )
        if way == "Expand" or extent == 1:
            return self.op("Expand", resized(1), shape=(extent, *[1] * (len(shape) - axis - 1)))
        first = self.rng.randrange(1, extent)
        return self.op("Concat", resized(first), resized(extent - first), axis=axis)

    def epilogue(self, x):
        """The outputs that follow from `x`."""
        shape = self.shape(x)
        way = self.pick(
            "end", "end", "end", "Relu", "Add", "Gate", "Transpose", "Heads", "Split", "Keep", "Concat"
        )
        if way == "end" or not shape:
            return [x]
        if way == "Keep":
            return [x, *self.epilogue(self.op("Neg", x))]
        if way == "Relu":
            return self.epilogue(self.op("Relu", x))
        if way == "Add":
            return self.epilogue(self.op("Add", x, self.partner(shape)))
        if way == "Gate":
            return self.epilogue(self.op("Mul", x, self.op("Sigmoid", x)))
        if way == "Transpose":
            return self.epilogue(
                self.op("Transpose", x, perm=tuple(self.rng.sample(range(len(shape)), len(shape))))
            )
        axis = self.fixed_axis(shape)
        extent = shape[axis]
        if way == "Concat":
            if any(dim != "N" and isinstance(dim, str) for dim in shape):
                raise ShapeError("no input has that extent")
            return self.epilogue(
                self.op("Concat", self.input(*shape[:axis], 2, *shape[axis + 1 :]), x, axis=axis)
            )
        if way == "Heads":
            dims = [
                dim if isinstance(dim, int) else -1
                for dim in (*shape[:axis], 2, extent // 2, *shape[axis + 1 :])
            ]
            if dims.count(-1) > 1 or extent % 2:
                raise ShapeError("no constant spells that shape")
            return self.epilogue(self.op("Neg", self.op("Reshape", x, shape=tuple(dims))))
        halves = self.op("Split", x, axis=axis, sizes=(extent // 2, extent - extent // 2))
        if extent % 2 == 0 and self.pick(0, 1):
            return self.epilogue(self.op("Mul", *halves))
        return [output for half in halves for output in self.epilogue(half)]

    def matmul(self):
        m, n, k = self.pick(1, 4, 5, "N"), self.pick(1, 6, 8, 8, "N"), self.pick(1, 3, 8, 8, "N")
        op, flips = self.pick("MatMul", "MatMul", "FusedMatMul", "Gemm"), (self.pick(1, -1), self.pick(1, -1))
        batch = [] if op == "Gemm" else [self.pick(2, 3, "N") for _ in range(self.pick(0, 1, 2))]
        left, right = ([self.pick(dim, dim, 1) for dim in batch][self.pick(0, 0, 1, 2) :] for _ in "ab")
        if op == "MatMul":
            a, b = self.pick(*[(*left, m, k)] * 6, (k,)), self.pick(*[(*right, k, n)] * 6, (k,))
            return [self.op(op, self.operand(*a), self.operand(*b))]
        operands = [self.operand(*left, *(m, k)[:: flips[0]]), self.operand(*right, *(k, n)[:: flips[1]])]
        attrs = {"alpha": self.pick(1.0, 0.5), "transA": int(flips[0] < 0), "transB": int(flips[1] < 0)}
        if op == "Gemm" and self.pick(0, 1):
            return [self.op(op, *operands, self.partner((m, n)), beta=self.pick(1.0, -2.0), **attrs)]
        return [self.op(op, *operands, **attrs)]

    def siblings(self):
        rows, k, n = (self.pick(2, "N"), self.pick(1, 4)), self.pick(3, 8), self.pick(4, 6)
        shared = self.operand(*rows, k)
        lefts = [self.pick(shared, shared, None) or self.operand(*rows, self.pick(k, 5)) for _ in range(3)]
        first, second, third = (self.op("MatMul", x, self.weight(self.shape(x)[-1], n)) for x in lefts)
        return self.pick([first, second], [first, second, third], None) or [
            self.op("Mul", first, second),
            third,
        ]

    def sliding(self, rank, most):
        """A window's taps, the attributes of its way, and an image that fits."""
        taps = tuple(self.rng.randint(1, most) for _ in range(rank))
        attrs = {
            "strides": tuple(self.pick(1, 1, 2, 3) for _ in taps),
            "dilations": tuple(self.pick(1, 1, 1, 2) for _ in taps),
            "pads": tuple(self.pick(0, n // 2, n - 1) for n in taps * 2),
        }
        return taps, attrs, [self.pick(1, 4, 5, 8, "N") for _ in taps]

    def conv(self):
        blocked = self.pick(0, 1)
        taps, attrs, image = self.sliding(2 if blocked else self.pick(1, 2, 2), 3)
        forms = [(1, 8, 4), (2, 4, 8), (8, 1, 1), (1, 3, 8)] if blocked else [(1, 3, 4), (2, 2, 3), (5, 1, 1)]
        group, depth, each = self.pick(*forms)
        x = self.operand(self.pick(1, 2, "N"), group * depth, *image)
        operands = [x, self.weight(group * each, depth, *taps), *self.pick([], [self.weight(group * each)])]
        if blocked:
            return [
                self.op(
                    "NchwcConv",
                    *operands,
                    group=group,
                    block=_BLOCK,
                    activation=self.pick("", "Relu"),
                    **attrs,
                )
            ]
        return [self.op("Conv", *operands, group=group, **attrs)]

    def pool(self):
        taps, attrs, image = self.sliding(self.pick(1, 2, 2), 3)
        op = self.pick("MaxPool", "AveragePool", "NchwcMaxPool", "NchwcAveragePool")
        attrs |= {"count_include_pad": self.pick(0, 1)} if "Average" in op else {}
        attrs |= {"block": _BLOCK} if "Nchwc" in op else {}
        x = self.operand(self.pick(1, 2, "N"), self.pick(4, 8), *image)
        return [self.op(op, x, kernel_shape=taps, ceil_mode=self.pick(0, 1), **attrs)]

    def resize(self):
        up, down = zip(
            (1, 1), (1, 1), *(self.pick((1, 1), (2, 1), (3, 1), (3, 2), (1, 2)) for _ in "hw"), strict=True
        )
        attrs = {
            "mode": self.pick("nearest", "linear"),
            "coordinates": self.pick(*SOURCES),
            "up": up,
            "down": down,
        }
        op, blocking = self.pick(("Resize", {}), ("Resize", {}), ("NchwcUpsample", {"block": _BLOCK}))
        x = self.operand(self.pick(1, "N"), 4, self.pick(1, 4, 5), self.pick(4, 6, "N"))
        return [self.op(op, x, rounding=self.pick(*ROUNDINGS), **attrs, **blocking)]

    def gather(self):
        ids = self.input(self.pick(1, 3, "N"), 4, dtype=self.pick("i32", "i64"))
        if self.pick(0, 0, 1):
            ids = self.pick(*self.op("Split", ids, axis=1, sizes=(1, 3)))
        axis = self.pick(0, 0, 1)
        rows = self.op("Gather", self.operand(*[2] * axis, ROWS, *self.pick([], [6], [2, 3])), ids, axis=axis)
        shape, way = self.shape(rows), self.pick("", "ReduceMean", "LayerNormalization")
        if way == "ReduceMean":
            return [self.op(way, rows, axes=(axis + 1,), keepdims=0)]
        if way and product(shape[-1:]) > 1:
            summed = self.op("Add", rows, self.partner(shape))
            return [self.op(way, summed, self.input(shape[-1]), axes=(len(shape) - 1,))]
        return [rows]
