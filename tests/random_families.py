"""Seeded random groups and graphs of the families beyond pointwise, reduce and layout.

They are as tame as those of `tests.random_graphs`, whose `random_feeds` and `tolerance` serve them too.
"""

import math
import operator
import random
from fractions import Fraction

from opgraph.fusion.families import family_of
from opgraph.fusion.group import cut
from opgraph.fusion.legality import why_illegal
from opgraph.fusion.partition import Planner
from opgraph.ops.conv_pool import slides
from opgraph.ops.dims import size_of
from opgraph.ops.layout import ShapeError
from opgraph.ops.resize import ROUNDINGS, SOURCES
from opgraph.ops.table import activation_parameters
from opgraph.targets import TARGETS
from tests.random_graphs import LARGE, SIZES, Grower

FAMILIES = ("horizontal", "matmul_epilogue", "batched_matmul", "conv", "window", "gather", "attention")

_EXTENTS = (1, 2, 3, 5, 7, 8, 13, 16, 17, 33, 50)
_PIXELS = (1, 3, 4, 5, 7, 8, 9, 14, 19)
_CONV_ACTIVATIONS = ("", "Relu", "LeakyRelu", "Tanh", "Sigmoid", "HardSigmoid", "Clip")
_GEMM_ACTIVATIONS = ("Relu", "LeakyRelu", "Tanh", "Sigmoid", "HardSigmoid", "Elu", "Selu", "Softsign")


def random_family_group(family, seed, dynamic=False, nchwc_block=None):
    """One legal group of the family. `dynamic` brings the symbols of `SIZES`; `nchwc_block`, blocked ops."""

    def fits(graph):
        nodes = graph.working_nodes
        return family_of(graph, nodes) == family and not why_illegal(
            Planner(graph), nodes, TARGETS["cpu"].limits
        )

    grower = _FamilyGrower(random.Random(f"{family} {seed}"), dynamic, nchwc_block)
    grower.grow(family, fits)
    graph = grower.finished(fits)
    return cut(graph, graph.working_nodes).group


def random_family_graph(seed, dynamic=False, nchwc_block=None):
    """Two to four groups of any of these families, most of which read the one before."""
    grower = _FamilyGrower(random.Random(seed), dynamic, nchwc_block)
    for _ in range(grower.rng.randint(2, 4)):
        grower.grow(grower.rng.choice(FAMILIES), lambda graph: True)
    return grower.finished(lambda graph: True)


class _FamilyGrower(Grower):
    """A family's method adds its leading ops, on `x` if one is given. `ShapeError` means 'try another'."""

    def __init__(self, rng, dynamic, nchwc_block):
        super().__init__(rng, dynamic, nchwc_block)
        self.tails = [self.unary] * 4 + [self.arithmetic] * 4 + [self.biased, self.select, self.cast]
        self.tails += [self.transpose, self.transpose, self.reshape, self.split]

    def attempt(self, step, accept):
        node_count, input_count = len(self.nodes), len(self.inputs)
        try:
            step()
            kept = accept(self.graph(**SIZES))
        except ShapeError:
            kept = False
        if not kept:
            del self.nodes[node_count:], self.inputs[input_count:]
        return kept

    def grow(self, family, accept):
        def lead():
            x = self.tamed(self.last()) if self.nodes and self.chance(0.9) else None
            getattr(self, family)(x)

        while not self.attempt(lead, accept):
            pass
        tails = self.tails + [self.reduction, self.norm] * 4 * (family in ("gather", "horizontal"))
        for _ in range(self.rng.randint(0, 3)):
            self.attempt(lambda: self.rng.choice(tails)(self.tamed(self.last())), accept)

    def finished(self, accept):
        plain = self.graph(**SIZES)
        read_inside = [value for node in self.nodes for value in node.outputs if self.chance(0.05)]
        graph = self.graph(*dict.fromkeys([*plain.outputs, *read_inside]), **SIZES)
        return graph if accept(graph) else plain

    def add(self, op, *operands, **attrs):
        if op.startswith("Global") and len(self.shape(operands[0])) > 5:
            raise ShapeError("ONNX Runtime pools over three axes at most")
        return super().add(op, *operands, **attrs)

    def chance(self, probability):
        return self.rng.random() < probability

    def last(self):
        return self.nodes[-1].outputs[0]

    def tamed(self, x):
        x = self.floating(x)
        return self.add("Mul", x, 4 / self.bound(x), bound=4) if self.bound(x) > LARGE / 2 else x

    def extent(self, may_vary=False, choices=_EXTENTS):
        return self.rng.choice(list(SIZES) if may_vary and self.dynamic and self.chance(0.6) else choices)

    def operand(self, *shape, dtype=None):
        """A new input, perhaps through a transpose or a pointwise op."""
        dtype, draw = dtype or self.float_dtype, self.rng.random()
        if draw < 0.2 and len(shape) > 1:
            perm = self.rng.sample(range(len(shape)), len(shape))
            stored = [shape[perm.index(axis)] for axis in range(len(shape))]
            return self.add("Transpose", self.input(*stored, dtype=dtype), perm=tuple(perm))
        x = self.input(*shape, dtype=dtype)
        if draw > 0.85:
            return (
                self.add("Mul", x, 0.5)
                if self.chance(0.5)
                else self.add(self.rng.choice(("Relu", "Tanh")), x)
            )
        return x

    def parameter(self, x, *shape):
        """Most often a constant."""
        return (self.weight if self.chance(0.75) else self.input)(*shape, dtype=self.dtype(x))

    def fixed(self, x, axis):
        if len(self.shape(x)) < 2 or not isinstance(self.shape(x)[axis], int):
            raise ShapeError("it needs a fixed extent")
        return self.shape(x)[axis]

    def activation(self, choices):
        name = self.rng.choice(choices)
        numbers = (-1.0, 6.0) if name == "Clip" else (0.25, 0.5)
        alpha, beta, *_ = (*numbers[: len(activation_parameters(name))], 0.0, 0.0)
        return {"activation": name, "activation_alpha": alpha, "activation_beta": beta}

    def summed(self, op, x, *operands, depth, **attrs):
        """Signs are random, so a sum grows as the root of its length."""
        if self.dtype(x) != "f32" and op not in ("MatMul", "Gemm", "Conv"):
            raise ShapeError("ONNX Runtime fuses in float32 only")
        return self.add(op, x, *operands, bound=2 * self.bound(x) * size_of(depth, SIZES) ** 0.5 + 8, **attrs)

    def horizontal(self, x):
        shape = [self.extent(True), self.extent()]
        shared = x or self.input(*shape, dtype=self.float_dtype)
        alike, state = self.chance(0.5), self.rng.getstate()
        for _ in range(self.rng.randint(2, 5)):
            if alike:
                self.rng.setstate(state)
            own = shape if self.chance(0.7) else [self.extent(True), self.extent()]
            value = shared if self.chance(0.3) else self.input(*own, dtype=self.float_dtype)
            for _ in range(self.rng.randint(1, 3)):
                step = self.rng.choice((self.unary, self.unary, self.joined, self.reduction, self.softmax))
                step(self.tamed(value))
                value = self.last()

    def joined(self, x):
        other = self.input(*self.plain_shape(x)[self.rng.randint(0, 1) :], dtype=self.dtype(x))
        self.add(self.rng.choice(("Add", "Sub", "Mul")), x, other, bound=4 * self.bound(x) + 4)

    def rows(self):
        batch = [self.extent(True, (1, 2, 3)) for _ in range(self.rng.choice((0, 0, 0, 1, 1, 2)))]
        return self.operand(*batch, self.extent(True), self.extent(self.chance(0.2)))

    def product(self, x, width):
        if len(self.shape(x)) < 2:
            raise ShapeError("it needs a matrix")
        *batch, rows, depth = self.plain_shape(x)
        op = self.rng.choice(
            ("MatMul", "MatMul", "FusedMatMul", *["Gemm", "Gemm", "FusedGemm"] * (not batch))
        )
        attrs, inner = {}, self.shape(x)[-1]
        if op != "MatMul":
            attrs = {"transA": int(self.chance(0.2)), "transB": int(self.chance(0.5))}
            if attrs["transA"]:
                rows, depth, inner = depth, rows, self.shape(x)[-2]
        matrix = (width, depth) if attrs.get("transB") else (depth, width)
        own = [dim if self.chance(0.7) else 1 for dim in batch[self.rng.randint(0, len(batch)) :]]
        if op == "FusedMatMul" and batch and len(own) == len(batch) and self.chance(0.5):
            attrs["transBatchB"], shape = 1, (matrix[0], *own, matrix[1])
        else:
            shape = (depth,) if op == "MatMul" and self.chance(0.08) else (*own, *matrix)
        is_fixed = all(isinstance(dim, int) for dim in shape)
        b = self.parameter(x, *shape) if is_fixed and not own else self.operand(*shape, dtype=self.dtype(x))
        added = []
        if "Gemm" in op and self.chance(0.8):
            shape = self.rng.choice([(width,), (width,), (rows, width), (rows, 1), (1, width), ()])
            added = [self.input(*shape, dtype=self.dtype(x)) if rows in shape else self.parameter(x, *shape)]
        if op == "FusedGemm":
            attrs |= self.activation(_GEMM_ACTIVATIONS)
        return self.summed(op, x, b, *added, depth=inner, **attrs)

    def matmul_epilogue(self, x):
        self.product(x or self.rows(), self.extent())

    def batched_matmul(self, x):
        x, width, shared = x or self.rows(), self.extent(), self.chance(0.7)
        results = []
        for _ in range(self.rng.randint(2, 3)):
            own = x if shared else self.input(*self.plain_shape(x), dtype=self.dtype(x))
            results.append(self.product(own, width if self.chance(0.7) else self.extent()))
            if self.chance(0.4):
                self.rng.choice((self.unary, self.joined, self.transpose))(self.tamed(results[-1]))
                results[-1] = self.last()
        if self.chance(0.3):
            self.add("Mul", self.add("Sigmoid", self.tamed(results[0]), bound=1), results[1])

    def image(self, blocked, channels):
        rank = 2 if blocked else self.rng.choice((1, 2, 2, 2, 2, 3))
        pixels = [self.extent(self.chance(0.3), _PIXELS[:4] if rank == 3 else _PIXELS) for _ in range(rank)]
        return self.operand(self.extent(True, (1, 1, 2)), channels, *pixels, dtype="f32" if blocked else None)

    def sliding(self, x, blocked):
        rank = len(self.shape(x)) - 2
        if not 1 <= rank <= 3 or (blocked and rank != 2):
            raise ShapeError("ONNX Runtime needs another rank")
        square = self.rng.choice((1, 2, 3, 3, 5))
        kernel = tuple(square if self.chance(0.8) else self.rng.randint(1, 4) for _ in range(rank))
        return kernel, {
            "strides": tuple(self.rng.choice((1, 1, 1, 2, 2, 3)) for _ in kernel),
            "dilations": tuple(self.rng.choice((1, 1, 1, 1, 2)) for _ in kernel),
            "pads": tuple(taps // 2 if self.chance(0.7) else self.rng.randrange(taps) for taps in kernel * 2),
        }

    def conv(self, x):
        blocked = bool(self.block) and self.chance(0.5)
        unit = self.block if blocked else 1
        x = x or self.image(
            blocked, self.rng.choice((3, unit, 2 * unit, 4 * unit) if blocked else (1, 3, 4, 6, 17))
        )
        channels, (kernel, attrs) = self.fixed(x, 1), self.sliding(x, blocked)
        group = self.rng.choice((1, 1, 1, 2, channels, channels))
        if not blocked and self.chance(0.2):
            self.conv_transpose(x, group, attrs["strides"])
            return
        depth = max(channels // group, 1)
        if blocked and 1 < depth < unit and group > 1:
            raise ShapeError("ONNX Runtime blocks no such convolution")
        depthwise = group == channels > 1 and (blocked or self.chance(0.8))
        filters = (
            group if depthwise else group * unit * self.rng.choice((1, 2, 3) if blocked else (1, 2, 5, 18))
        )
        op = "NchwcConv" if blocked else self.rng.choice(("Conv", "Conv", "FusedConv"))
        operands = [self.parameter(x, filters, depth, *kernel)]
        operands += [self.parameter(x, filters)] * self.chance(0.7)
        if op != "Conv":
            attrs |= self.activation(_CONV_ACTIVATIONS) | ({"block": unit} if blocked else {})
            if len(operands) == 2 and self.chance(0.4):
                ways = slides(self.shape(x)[2:], kernel, attrs["strides"], attrs["dilations"], attrs["pads"])
                operands.append(self.input(self.plain_shape(x)[0], filters, *(way.count for way in ways)))
        y = self.summed(op, x, *operands, depth=depth * math.prod(kernel), group=group, **attrs)
        if not blocked and self.chance(0.3):
            scale, bias, mean, variance = (self.weight(filters, dtype=self.dtype(x)) for _ in range(4))
            self.add(
                "BatchNormalization", y, scale, bias, mean, variance, epsilon=3.5, bound=4 * self.bound(y)
            )

    def conv_transpose(self, x, group, strides):
        channels, filters = self.shape(x)[1], self.rng.choice((1, 3, 18))
        kernel = [stride * self.rng.randint(1, 2) for stride in strides]
        pads = [self.rng.choice((0, stride // 2, stride)) for stride in strides]
        extra = [self.rng.randrange(stride) for stride in strides]
        operands = [self.parameter(x, channels, filters, *kernel)]
        operands += [self.parameter(x, filters * group)] * self.chance(0.7)
        attrs = {"strides": strides, "pads": (*pads, *map(operator.add, pads, extra)), "group": group}
        self.summed("ConvTranspose", x, *operands, depth=4 * channels, output_padding=tuple(extra), **attrs)

    def window(self, x):
        blocked = bool(self.block) and self.chance(0.4)
        x = x or self.image(
            blocked, self.block * self.rng.randint(1, 2) if blocked else self.extent(False, _PIXELS)
        )
        if self.chance(0.35):
            self.resize(x, blocked)
            return
        op, (kernel, attrs) = self.rng.choice(("MaxPool", "AveragePool")), self.sliding(x, blocked)
        attrs |= {"kernel_shape": kernel, "ceil_mode": int(self.chance(0.3))}
        if op == "AveragePool":
            attrs["count_include_pad"] = int(self.chance(0.4) and not (blocked and attrs["ceil_mode"]))
        if not blocked:
            self.add(op, x, **attrs)
        elif self.chance(0.25):
            self.add(f"NchwcGlobal{op}", x, block=self.block)
        else:
            self.add(f"Nchwc{op}", x, block=self.block, **attrs)

    def resize(self, x, blocked):
        if len(self.shape(x)) != 4:
            raise ShapeError("ONNX Runtime resizes images only")
        ratios = [Fraction(1)] * 2
        for extent in self.shape(x)[2:]:
            odd = [Fraction(1, 2), Fraction(3, 2), Fraction(self.rng.randint(1, 20), size_of(extent, SIZES))]
            ratios.append(Fraction(self.rng.choice([1, 2, 2, 2, 3, *odd * (not blocked)])))
        mode = self.rng.choice(("nearest", "linear"))
        coordinates = self.rng.choice([name for name in SOURCES if not blocked or "pytorch" not in name])
        self.add(
            "NchwcUpsample" if blocked else "Resize",
            x,
            mode=mode,
            coordinates="asymmetric" if blocked and mode == "nearest" else coordinates,
            rounding="floor" if blocked or mode == "linear" else self.rng.choice(list(ROUNDINGS)),
            up=tuple(ratio.numerator for ratio in ratios),
            down=tuple(ratio.denominator for ratio in ratios),
            **({"block": self.block} if blocked else {}),
        )

    def lookup(self, table, axis, *shape):
        ids = self.input(*shape, dtype=self.rng.choice(("i64", "i64", "i32")))
        # No other op may take them for small numbers.
        self.bounds[ids] = math.inf
        if len(shape) == 2 and self.chance(0.2):
            ids = self.add("Transpose", ids, perm=(1, 0))
        return self.add("Gather", table, ids, axis=axis, bound=self.bound(table))

    def gather(self, x):
        width = self.extent()
        table = x or self.weight(self.extent(False, (1, 9, 100)), width, dtype=self.float_dtype)
        shape = [self.extent(True, _PIXELS) for _ in range(self.rng.choice((0, 1, 2, 2, 2)))]
        y = self.lookup(table, self.axis(table) if x or self.chance(0.2) else 0, *shape)
        if self.chance(0.3):
            self.add("Add", y, self.lookup(self.weight(7, width, dtype=self.dtype(y)), 0, *shape), bound=8)
        elif len(self.shape(y)) > 1 and self.chance(0.5):
            op, axes = self.rng.choice(("ReduceSum", "ReduceMean")), (len(self.shape(y)) - 2,)
            self.add(op, y, axes=axes, keepdims=0, bound=20 * self.bound(y))

    def heads(self, batch, count, repeats, length, width, dtype):
        """[batch, count * repeats, length, width], from keys or values that several heads may share."""
        if self.chance(0.5):
            x = self.add("Transpose", self.input(batch, length, count, width, dtype=dtype), perm=(0, 2, 1, 3))
        else:
            x = self.input(batch, count, length, width, dtype=dtype)
        if repeats == 1 or count == 1:
            return x
        x = self.add("Expand", self.add("Unsqueeze", x, axes=(2,)), shape=(1, 1, repeats, 1, 1))
        return self.add("Reshape", x, shape=(0, count * repeats, -1, width))

    def attention(self, x):
        count, repeats = self.rng.choice(((1, 1), (2, 1), (3, 1), (2, 2), (1, 3)))
        batch, keys, depth = (
            self.extent(True, (1, 1, 2)),
            self.extent(True),
            self.extent(False, (3, 8, 16, 20)),
        )
        queries = self.rng.choice((1, keys, keys, self.extent(True)))
        q = x or self.heads(batch, count * repeats, 1, queries, depth, self.float_dtype)
        if len(self.shape(q)) != 4:
            raise ShapeError("it needs heads")
        if x:
            (batch, count, queries, _), repeats, depth = self.plain_shape(x), 1, self.fixed(x, -1)
        k, v = (
            self.heads(batch, count, repeats, keys, width, self.dtype(q))
            for width in (depth, depth if self.chance(0.8) else self.extent())
        )
        scores = self.masked(self.scaled_scores(q, k, depth), batch, queries, keys)
        weights = (
            self.add("Softmax", scores, axes=(3,), bound=1) if self.chance(0.85) else self.spelled(scores)
        )
        if self.chance(0.3):
            weights = self.add("Where", self.add("IsNaN", weights), 0.0, weights, bound=1)
        self.add("MatMul", weights, v, bound=4)
        if self.chance(0.5):
            self.add("Transpose", self.last(), perm=(0, 2, 1, 3))

    def scaled_scores(self, q, k, depth):
        scale, way = 2 / (self.bound(q) * depth**0.5), self.rng.choice(("fused", "before", "after"))
        if way == "fused" and self.dtype(q) == "f32":
            return self.add("FusedMatMul", q, k, alpha=scale, transB=1, bound=8)
        k = self.add("Transpose", k, perm=(0, 1, 3, 2))
        if way == "before":
            return self.add("MatMul", self.add("Mul", q, scale), k, bound=8)
        return self.add("Div", self.add("MatMul", q, k), 1 / scale, bound=8)

    def masked(self, scores, batch, queries, keys):
        """No row is masked wholly by infinities, which would give NaN."""
        shape = self.rng.choice([(batch, 1, 1, keys), (queries, keys), (batch, 1, queries, keys)])
        way = self.rng.choice(("none", "add", "where"))
        if way == "where":
            return self.add("Where", self.input(*shape, dtype="bool"), scores, -100.0, bound=8)
        return (
            self.add("Add", scores, self.input(*shape, dtype=self.dtype(scores))) if way == "add" else scores
        )

    def spelled(self, scores):
        shifted = self.add("Sub", scores, self.add("ReduceMax", scores, axes=(3,), keepdims=1))
        raised = self.add("Exp", shifted, bound=1)
        return self.add("Div", raised, self.add("ReduceSum", raised, axes=(3,), keepdims=1), bound=1)
