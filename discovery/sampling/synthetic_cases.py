"""Samples that models seldom hold: groups that public compilers fused at a loss, and the thin families.

They belong to no architecture, so no split holds them out and no figure on a model counts them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product, zip_longest
from typing import Any

from discovery.mining.mine import Mined, Mining
from gpu_profiler.labels.label import Origin
from opgraph.fusion.legality import why_illegal
from opgraph.fusion.partition import Planner
from opgraph.fusion.sample import Sample, sample_of
from opgraph.graph import Graph, Node
from opgraph.ops.table import OPS
from opgraph.ops.tensors import TensorType
from opgraph.targets import TARGETS
from opgraph.type_inference import result_types

ORIGIN = Origin("hard cases", architecture="", count=1, own_shapes=False)


class _Sketch:
    """Builds a sample a part at a time."""

    def __init__(self) -> None:
        self._nodes: list[Node] = []
        self._inputs: list[str] = []
        self._types: dict[str, TensorType] = {}
        self._parts: list[list[int]] = [[]]

    def input(self, *shape: int, dtype: str = "f32") -> str:
        self._inputs.append(name := f"t{len(self._types)}")
        self._types[name] = TensorType(dtype, shape)
        return name

    def op(self, op: str, *operands: str, **attrs: Any) -> str:
        node = Node(op, operands, (name := f"t{len(self._types)}",), {**OPS[op].attrs, **attrs})
        [self._types[name]] = result_types(node, self._types)
        self._parts[-1].append(len(self._nodes))
        self._nodes.append(node)
        return name

    def pool(self, op: str, image: str, extent: int, stride: int) -> str:
        sliding = {"strides": (stride,) * 2, "dilations": (1, 1), "pads": ((extent - 1) // 2,) * 4}
        return self.op(op, image, kernel_shape=(extent,) * 2, **sliding)

    def end_part(self) -> None:
        self._parts.append([])

    def sample(self) -> Sample:
        read = {value for node in self._nodes for value in node.inputs}
        outputs = tuple(node.outputs[0] for node in self._nodes if node.outputs[0] not in read)
        return sample_of(
            Graph(tuple(self._nodes), tuple(self._inputs), outputs, self._types, {}), self._parts
        )


def exponentials_under_a_broadcast(
    count: int, small: Sequence[int], large: Sequence[int], then: str = ""
) -> Sample:
    """`then` names a reduction over rows, or Transpose, that follows the broadcast."""
    s = _Sketch()
    value = s.input(*small)
    for _ in range(count):
        value = s.op("Exp", s.op("Neg", s.op("Abs", value)))
    s.end_part()
    value = s.op("Add", value, s.input(*large))
    if then == "Transpose":
        s.op(then, value, perm=(1, 0, *range(2, len(large))))
    elif then:
        s.op(then, value, axes=(len(large) - 1,))
    return s.sample()


def concat_into_max_pool(pieces: int, channels: int, side: int, stride: int) -> Sample:
    s = _Sketch()
    joined = s.op("Concat", *(s.input(1, channels, side, side) for _ in range(pieces)), axis=1)
    s.end_part()
    s.pool("MaxPool", joined, 3, stride)
    return s.sample()


def concat_into_layer_norm(pieces: int, rows: int, width: int) -> Sample:
    s = _Sketch()
    joined = s.op("Concat", *(s.input(rows, width) for _ in range(pieces)), axis=1)
    s.end_part()
    s.op("LayerNormalization", joined, s.input(pieces * width), s.input(pieces * width), axes=(1,))
    return s.sample()


def small_updates(count: int, elements: int) -> Sample:
    """Steps of gradient descent with momentum, which share their two rates."""
    s = _Sketch()
    momentum, rate = s.input(1), s.input(1)
    for _ in range(count):
        velocity = s.op("Add", s.op("Mul", s.input(elements), momentum), s.input(elements))
        s.op("Sub", s.input(elements), s.op("Mul", velocity, rate))
        s.end_part()
    return s.sample()


def embedding_bag(reduction: str, bags: int, size: int, width: int) -> Sample:
    s = _Sketch()
    rows = s.op("Gather", s.input(10_000, width), s.input(bags, size, dtype="i64"))
    s.end_part()
    s.op(reduction, rows, axes=(1,), keepdims=0)
    return s.sample()


def around_a_pool(before: str, pool: str, after: str, side: int, extent: int, stride: int) -> Sample:
    s = _Sketch()
    image = s.input(1, 64, side, side)
    if before:
        image = s.op(before, image)
        s.end_part()
    pooled = s.pool(pool, image, extent, stride)
    if after:
        s.end_part()
        s.op(after, pooled)
    return s.sample()


def hard_cases(mining: Mining) -> Iterator[Mined]:
    """Each kind in turn. A kind is left out if the models hold no merge of its family."""
    limits = TARGETS[mining.target].limits
    kinds = [samples for family, samples in _kinds() if family in mining.families]
    for sample in (sample for turn in zip_longest(*kinds) for sample in turn if sample):
        if not why_illegal(Planner(sample.group), sample.group.working_nodes, limits):
            yield Mined(sample, (ORIGIN,))


def _kinds() -> list[tuple[str, Iterator[Sample]]]:
    broadcasts = [((1, 512), (256, 512)), ((1, 64, 64), (4, 64, 64)), ((256, 1), (256, 512))]
    # These save many bytes too, which elsewhere is a sure sign of a win.
    large = [
        ((n, 512), (copies, n, 512)) for copies, n in ((8, 256), (16, 160), (2, 1024), (4, 512), (32, 64))
    ]

    def broadcast_into(*ops: str) -> Iterator[Sample]:
        return (exponentials_under_a_broadcast(n, *b, op) for b, n, op in product(large, (4, 1, 2), ops))

    images = [(2, 64, 56, 2), (4, 32, 28, 1), (2, 128, 27, 2), (8, 16, 14, 1)]
    rows = [(2, 256, 384), (4, 784, 96), (4, 2048, 8), (3, 1024, 5), (2, 8, 1024), (4, 512, 33)]
    updates = [(64, 1024), (8, 64), (16, 16384), (32, 256), (4, 1024), (64, 16), (2, 262144), (16, 1024)]
    bags = [(64, 512, 64), (256, 4, 16), (32, 32, 256), (512, 2, 64), (1, 128, 768), (128, 64, 4)]
    pools = [(56, 2, 2), (28, 3, 1), (56, 3, 2)]
    sides = [("Relu", "MaxPool", ""), ("", "MaxPool", "Relu"), ("Sigmoid", "AveragePool", "")]
    return [
        ("pointwise", (exponentials_under_a_broadcast(n, *b) for n, b in product((4, 1), broadcasts))),
        ("reduce", broadcast_into("Softmax", "ReduceSum")),
        ("layout", broadcast_into("Transpose")),
        ("window", (concat_into_max_pool(*image) for image in images)),
        ("reduce", (concat_into_layer_norm(*row) for row in rows)),
        ("horizontal", (small_updates(*update) for update in updates)),
        ("gather", (embedding_bag(op, *bag) for op, bag in product(("ReduceSum", "ReduceMean"), bags))),
        ("window", (around_a_pool(*side, *pool) for pool, side in product(pools, sides))),
    ]
