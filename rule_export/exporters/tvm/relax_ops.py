"""How Relax spells each op, as TVM's ONNX importer writes it, and how its attributes are read back.

A tree is a Relax op and its arguments; any further ones may be anything. A number stands for that operand
of the op, and None for anything. ("tuple", ...) is a tuple, and ("tir", name, ...) a `call_tir`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cache
from typing import Any

from opgraph.onnx_io.slice_pad import clamped
from opgraph.ops.table import OPS
from rule_export.language.ast import ANYTHING, OMITTED, Call, OpPattern

Tree = tuple[Any, ...]
Attrs = Mapping[str, Any] | None

VIEWS = ("reshape", "expand_dims", "squeeze", "flatten")
GIVE_TUPLES = ("Split", "BatchNormalization")
READ_A_SHAPE = ("Gather", "GatherAt")
"""The importer asks for their first operand's shape outside the op, so that operand cannot be inner."""
DTYPE_NAMES = {
    "float32": "f32",
    "float16": "f16",
    "bfloat16": "bf16",
    "int64": "i64",
    "int32": "i32",
    "int8": "i8",
    "uint8": "u8",
    "bool": "bool",
}


@dataclass
class Site:
    """Where a spelling was found."""

    content: Callable[[Any], Any]
    """The array that an expression holds, or None."""
    calls: dict[str, Any] = field(default_factory=dict)
    """By the name of their Relax op."""
    shape: tuple[int, ...] = ()
    """Of the first operand."""
    results: list[tuple[int, ...]] = field(default_factory=list)

    @property
    def call(self) -> Any:
        """The first to run."""
        return next(iter(self.calls.values()))

    def axes(self, axes: Any) -> tuple[int, ...]:
        everyone = range(len(self.shape))
        return tuple(everyone) if axes is None else tuple(everyone[int(axis)] for axis in axes)

    def scalar(self, name: str, slot: int) -> Any:
        content = self.content(self.calls[name].args[slot])
        return content.item() if content is not None and content.size == 1 else None


@dataclass(frozen=True)
class Spelling:
    tree: Tree
    attrs: Callable[[Site], Attrs] = lambda site: {}
    """Those that differ from the op table's defaults, or None if the site is not this op after all."""


def spellings_of(step: Call) -> list[Spelling]:
    """Those that have the step's operands, longest first."""
    if step.op == "Concat":
        tree = ("concat", ("tuple", *range(len(step.operands))))
        return [Spelling(tree, lambda s: {"axis": s.axes([s.call.attrs.axis])[0]})]
    needed = {slot for slot, operand in enumerate(step.operands) if operand not in (ANYTHING, OMITTED)}
    allowed = {slot for slot, operand in enumerate(step.operands) if operand != OMITTED}
    return [each for each in _SPELLINGS.get(step.op, ()) if needed <= set(_slots(each.tree)) <= allowed]


@cache
def ops_ending_in(name: str) -> list[str]:
    """The ops with a spelling that ends in the Relax op `name`, the longest spelling first."""
    head = "tir" if name == "call_tir" else name
    trees = [(op, each.tree) for op, own in _SPELLINGS.items() for each in own if each.tree[0] == head]
    trees.sort(key=lambda pair: -repr(pair[1]).count("("))
    return list(dict.fromkeys(op for op, _ in trees))


def why_not_in_relax(pattern: OpPattern) -> str:
    """Why `FuseOpsByPattern` cannot take the pattern as it is, or "" if it can."""
    steps = pattern.steps
    read = {operand for step in steps for operand in step.operands}
    made = {name for step in steps for name in step.results}
    for step in steps:
        if step.op not in OPS:
            return "a Relax pattern cannot name a class of ops"
        if not spellings_of(step):
            return f"no spelling in Relax is known for {step.op} with these operands"
        if step.op == "Pad" and step.attrs:
            return "Relax does not show the attributes of Pad"
        if step.op in READ_A_SHAPE and step.operands[0] in made:
            return f"TVM reads the shape of what {step.op} picks from, which would make a cycle"
    if sum(read.isdisjoint(step.results) for step in steps) > 1:
        return "a Relax pattern ends in one op, not in several"
    return ""


def _slots(tree: Tree) -> Iterator[int]:
    for branch in tree[1:]:
        if isinstance(branch, tuple):
            yield from _slots(branch)
        elif isinstance(branch, int):
            yield branch


def _ints(values: Any) -> tuple[int, ...]:
    return tuple(int(value) for value in getattr(values, "fields", values))


def _reduced(s: Site) -> Attrs:
    return {"axes": tuple(sorted(s.axes(s.call.attrs.axis))), "keepdims": int(s.call.attrs.keepdims)}


def _pooled_globally(s: Site) -> Attrs:
    attrs = {"axes": tuple(range(2, len(s.shape))), "keepdims": 1}
    return attrs if _reduced(s) == attrs else None


def _normed(s: Site) -> Attrs:
    return {"axes": tuple(sorted(s.axes(s.call.attrs.axes))), "epsilon": float(s.call.attrs.epsilon)}


def _normed_without_bias(s: Site) -> Attrs:
    bias = s.content(s.call.args[2])
    return _normed(s) if bias is not None and not bias.any() else None


def _instance_normed(s: Site) -> Attrs:
    axes, epsilon = tuple(range(2, len(s.shape))), s.scalar("add", 1)
    fits = s.axes(s.calls["mean"].attrs.axis) == s.axes(s.calls["variance"].attrs.axis) == axes
    return {"axes": axes, "epsilon": epsilon} if fits and epsilon is not None else None


def _batch_normed(s: Site) -> Attrs:
    attrs = s.call.attrs
    return {"epsilon": float(attrs.epsilon)} if attrs.axis == 1 and not attrs.training else None


def _sliced(s: Site) -> Attrs:
    axes, starts, ends, *steps = map(_ints, s.call.args[1:])
    bounds = zip(s.axes(axes), starts, ends, steps[0] if steps else [1] * len(axes), strict=True)
    kept = [clamped(start, end, step, s.shape[axis]) for axis, start, end, step in bounds]
    starts, ends, strides = zip(*((each.start, each.stop, each.step) for each in kept), strict=True)
    return {"axes": s.axes(axes), "starts": starts, "ends": ends, "steps": strides}


def _split(s: Site) -> Attrs:
    [axis] = s.axes([s.call.attrs.axis])
    return {"axis": axis, "sizes": tuple(shape[axis] for shape in s.results)}


def _taken(s: Site) -> Attrs:
    index = s.content(s.calls["take"].args[1])
    return {"axis": s.axes([s.calls["take"].attrs.axis])[0]} if index is None or index.ndim else None


def _taken_at(s: Site) -> Attrs:
    [axis], index = s.axes([s.calls["take"].attrs.axis]), s.scalar("take", 1)
    return None if index is None else {"axis": axis, "index": index % s.shape[axis]}


def _growth(s: Site) -> list[tuple[int, int]]:
    return list(zip(s.shape, s.results[0], strict=True))


def _sliding(attrs: Any) -> dict[str, Any]:
    return {"strides": _ints(attrs.strides), "dilations": _ints(attrs.dilation), "pads": _ints(attrs.padding)}


def _convolved(s: Site) -> Attrs:
    attrs = s.call.attrs
    return {**_sliding(attrs), "group": int(attrs.groups)} if attrs.data_layout.startswith("NC") else None


def _pooled(s: Site) -> Attrs:
    attrs = s.call.attrs
    flags = {"ceil_mode": int(attrs.ceil_mode), "count_include_pad": int(attrs.count_include_pad)}
    return {**_sliding(attrs), "kernel_shape": _ints(attrs.pool_size), **flags}


def _resized(s: Site) -> Attrs:
    attrs, ratios = s.call.attrs, [Fraction(new, old) for old, new in _growth(s)]
    mode = attrs.method.removesuffix("_neighbor")
    return {
        "mode": mode,
        "coordinates": str(attrs.coordinate_transformation_mode),
        "rounding": str(attrs.rounding_method) if mode == "nearest" else "floor",
        "up": tuple(ratio.numerator for ratio in ratios),
        "down": tuple(ratio.denominator for ratio in ratios),
    }


def _gemms() -> Iterator[Spelling]:
    def operand(slot: int, turned: int) -> Any:
        return ("permute_dims", slot) if turned else slot

    def reader(attrs: Attrs) -> Callable[[Site], Attrs]:
        return lambda site: attrs

    for has_bias in (True, False):
        for a, b in ((1, 1), (0, 1), (1, 0), (0, 0)):
            product = ("matmul", operand(0, a), operand(1, b))
            yield Spelling(("add", product, 2) if has_bias else product, reader({"transA": a, "transB": b}))


def _stacked(reduction: str) -> Spelling:
    return Spelling((reduction, ("stack", ("tuple", ("broadcast_to", 0), ("broadcast_to", 1)))))


_UNARY = {
    **{
        op: op.lower() for op in ("Abs", "Sign", "Floor", "Ceil", "Round", "Sqrt", "Exp", "Log", "Sin", "Cos")
    },
    **{op: op.lower() for op in ("Erf", "Tanh", "Sigmoid", "IsNaN")},
    **{"Neg": "negative", "Relu": "nn.relu", "Not": "logical_not"},
}
_BINARY = {
    **{
        "Add": "add",
        "Sub": "subtract",
        "Mul": "multiply",
        "Div": "divide",
        "Pow": "power",
        "MatMul": "matmul",
    },
    **{"Equal": "equal", "Less": "less", "LessOrEqual": "less_equal", "Greater": "greater"},
    **{"GreaterOrEqual": "greater_equal", "And": "logical_and", "Or": "logical_or", "Xor": "logical_xor"},
}
_REDUCTIONS = {"Sum": "sum", "Mean": "mean", "Max": "max", "Min": "min", "Prod": "prod"}
_CONVS = [(f"nn.conv{rank}d", 0, 1) for rank in (1, 2, 3)]
_CENTRED = ("divide", ("subtract", 0, ("mean", 0)), ("sqrt", ("add", ("variance", 0), None)))

# fmt: off
_SPELLINGS: dict[str, list[Spelling]] = {
    **{op: [Spelling((name, 0))] for op, name in _UNARY.items()},
    **{op: [Spelling((name, 0, 1))] for op, name in _BINARY.items()},
    **{f"Reduce{op}": [Spelling((name, 0), _reduced)] for op, name in _REDUCTIONS.items()},
    "Min": [_stacked("min"), Spelling(("minimum", 0, 1))],
    "Max": [_stacked("max"), Spelling(("maximum", 0, 1))],
    "Sum": [_stacked("sum")],
    "Where": [Spelling(("where", 0, 1, 2))],
    "Reciprocal": [Spelling(("divide", None, 0), lambda s: {} if s.scalar("divide", 0) == 1 else None)],
    "LeakyRelu": [Spelling(("nn.leakyrelu", 0), lambda s: {"alpha": float(s.call.attrs.alpha)})],
    "Gelu": [Spelling(("nn.gelu", 0)), Spelling(("nn.gelu_tanh", 0), lambda s: {"approximate": "tanh"})],
    "HardSigmoid": [Spelling(
        ("clip", ("add", ("multiply", None, 0), None)),
        lambda s: {"alpha": float(s.scalar("multiply", 0)), "beta": float(s.scalar("add", 1))})],
    "HardSwish": [Spelling(("multiply", 0, ("divide", ("clip", ("add", 0, None)), None)))],
    "Softplus": [Spelling(
        ("add", ("maximum", 0), ("log", ("add", None, ("exp", ("negative", ("abs", 0)))))))],
    "Clip": [Spelling(tree) for tree in (
        ("tir", "minimum", ("tir", "maximum", 0, 1), 2), ("tir", "maximum", 0, 1), ("tir", "minimum", 0, 2))],
    "Cast": [Spelling(("astype", 0), lambda s: {"to": DTYPE_NAMES[str(s.call.attrs.dtype)]})],
    "BatchNormalization": [Spelling(("nn.batch_norm", 0, 1, 2, 3, 4), _batch_normed)],

    "GlobalAveragePool": [Spelling(("mean", 0), _pooled_globally)],
    "GlobalMaxPool": [Spelling(("max", 0), _pooled_globally)],
    "Softmax": [Spelling(("nn.softmax", 0), lambda s: {"axes": s.axes([s.call.attrs.axis])})],
    "LogSoftmax": [Spelling(("nn.log_softmax", 0), lambda s: {"axes": s.axes([s.call.attrs.axis])})],
    "LayerNormalization": [
        Spelling(("nn.layer_norm", 0, 1, 2), _normed),
        Spelling(("nn.layer_norm", 0, 1), _normed_without_bias)],
    "RMSNormalization": [Spelling(("nn.rms_norm", 0, 1), _normed)],
    "InstanceNormalization": [
        Spelling(("add", ("multiply", _CENTRED, ("reshape", 1)), ("reshape", 2)), _instance_normed)],

    "Transpose": [Spelling(("permute_dims", 0), lambda s: {
        "perm": s.axes(None)[::-1] if s.call.attrs.axes is None else s.axes(s.call.attrs.axes)})],
    "Slice": [Spelling(("strided_slice", 0), _sliced)],
    "Split": [Spelling(("split", 0), _split)],
    "GatherAt": [
        Spelling(tree, _taken_at) for tree in (("take", 0, ("where", ("less",), ("add",))), ("take", 0))],
    "Expand": [Spelling(("broadcast_to", 0), lambda s: {"shape": s.results[0]})],
    "Tile": [Spelling(("tir", "tile", 0), lambda s: {"repeats": tuple(b // a for a, b in _growth(s))})],
    # Where the padding lies is hidden in the function that is called, and no feature depends on it.
    "Pad": [Spelling(("tir", "pad", 0), lambda s: {
        "pads": (*(0 for _ in s.shape), *(b - a for a, b in _growth(s))), "value": 0})],

    "Gemm": list(_gemms()),
    "Conv": [Spelling(tree, _convolved) for tree in (*(("add", c, ("reshape", 2)) for c in _CONVS), *_CONVS)],
    "MaxPool": [Spelling((f"nn.max_pool{rank}d", 0), _pooled) for rank in (1, 2, 3)],
    "AveragePool": [Spelling((f"nn.avg_pool{rank}d", 0), _pooled) for rank in (1, 2, 3)],
    "Resize": [Spelling(("image.resize2d", 0), _resized)],
    "Gather": [
        Spelling(("take", 0, ("where", ("less", 1), ("add", 1), 1)), _taken),
        Spelling(("take", 0, 1), _taken)],
}
# fmt: on

UNMISTAKABLE = [
    *(each.tree for each in _SPELLINGS["Conv"] if each.tree[0] == "add"),
    *(("add", ("matmul", 0, ("permute_dims", 1)), 2), ("matmul", 0, ("permute_dims", 1))),
    _SPELLINGS["InstanceNormalization"][0].tree,
    _SPELLINGS["Gather"][0].tree,
]
"""Calls that are surely one op, if a `permute_dims` is of a constant: the importer folds any other such."""
PLAIN_GEMM = ("add", ("matmul", 0, 1), 2)
"""Of two matrices and a constant, it may have been a Gemm, or a MatMul and an Add."""
