"""Sweeps along what decides a family: a matmul's rows, attention's sequence, a bag's size, and so on."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, replace

from discovery.sampling.shape_sweeps import KIB, MIB, Resize, Sweep
from featurize import features_of
from gpu_profiler.measure.tied_axes import common_extent, tied_axes, with_extent
from opgraph.fusion.group import cut
from opgraph.fusion.sample import Sample, sample_of
from opgraph.graph import Graph, Node
from opgraph.ops.layout import ShapeError
from opgraph.ops.table import OPS
from opgraph.ops.tensors import TensorType
from opgraph.type_inference import result_types

_NEAR = 1.3
"""An axis can only be a multiple of its heads or blocks, so a feature is brought this near."""
_BLOCK = 16
"""Long axes stay multiples of this, as a model's are and as blocked layouts need."""


@dataclass(frozen=True)
class Reach:
    """Brings features near to values, each by scaling the one set of axes that it is in proportion to."""

    values: Mapping[str, int]

    def __call__(self, sample: Sample) -> Sample:
        for feature, value in self.values.items():
            sample = _reaching(sample, feature, value)
        return sample


@dataclass(frozen=True)
class Copies:
    """Siblings become `count` copies of the first one. Their one-element inputs stay shared."""

    count: int
    largest_bytes: int

    def __call__(self, sample: Sample) -> Sample:
        first = sample.part_cuts[0].group
        part = Resize(self.largest_bytes)(Sample(first, (first.working_nodes,))).group
        shared = {"", *part.literals, *(x for x in part.inputs if part.types[x].elements == 1)}

        def named(values: tuple[str, ...], copy: int) -> tuple[str, ...]:
            return tuple(value if value in shared else f"{value}.{copy}" for value in values)

        nodes: list[Node] = []
        inputs: dict[str, None] = {}
        outputs: list[str] = []
        types: dict[str, TensorType] = {}
        for copy in range(self.count):
            nodes += [
                replace(n, inputs=named(n.inputs, copy), outputs=named(n.outputs, copy)) for n in part.nodes
            ]
            inputs |= dict.fromkeys(named(part.inputs, copy))
            outputs += named(part.outputs, copy)
            types |= dict(zip(named(tuple(part.types), copy), part.types.values(), strict=True))
        graph = Graph(tuple(nodes), tuple(inputs), tuple(outputs), types, part.literals)
        size = len(part.nodes)
        return sample_of(graph, [range(copy * size, (copy + 1) * size) for copy in range(self.count)])


@dataclass(frozen=True)
class Graft:
    """The sample's pool or resize alone, with one other op before or after it.

    Models hold few windows, and seldom a costly op before one, which is where fusing loses.
    """

    largest_bytes: int
    before: str = ""
    after: str = ""
    pool: tuple[int, int] | None = None
    """If given, a pool gets this extent and stride along each axis."""

    def __call__(self, sample: Sample) -> Sample:
        at = next(at for at, node in enumerate(sample.group.nodes) if node.kind == "window")
        lone = cut(sample.group, [at]).group
        [window] = lone.nodes
        if self.pool and "kernel_shape" in window.attrs:
            (extent, stride), rank = self.pool, len(window.attrs["kernel_shape"])
            sliding = {"kernel_shape": (extent,), "strides": (stride,), "pads": ((extent - 1) // 2,) * 2}
            window = replace(window, attrs={**window.attrs, **{k: v * rank for k, v in sliding.items()}})
        op = self.before or self.after
        other = Node(op, (), (), OPS[op].attrs)
        first, second = (other, window) if self.before else (window, other)
        nodes = (
            replace(first, inputs=("x",), outputs=("a",)),
            replace(second, inputs=("a",), outputs=("b",)),
        )
        types = {"x": lone.types[lone.inputs[0]]}
        for node in nodes:
            types.update(zip(node.outputs, result_types(node, types), strict=True))
        return Resize(self.largest_bytes)(sample_of(Graph(nodes, ("x",), ("b",), types), [[0], [1]]))


def _reaching(sample: Sample, feature: str, value: int) -> Sample:
    """Of the axes that move the feature, it tries the outermost first, as a batch or a sequence would."""
    group, now = sample.group, float(features_of(sample)[feature])
    if not now:
        raise ShapeError(f"it has no {feature}")
    if 1 / _NEAR < value / now < _NEAR:
        return sample
    for axes in dict.fromkeys(tied_axes(group).values()):
        extent = max(1, round(common_extent(group, axes) * value / now))
        if extent > 2 * _BLOCK and common_extent(group, axes) % _BLOCK == 0 and value % _BLOCK == 0:
            extent = round(extent / _BLOCK) * _BLOCK
        with contextlib.suppress(ShapeError):
            changed = Sample(with_extent(group, axes, extent), sample.parts)
            if 1 / _NEAR < float(features_of(changed)[feature]) / value < _NEAR:
                return changed
    raise ShapeError(f"no axis sets its {feature}")


def _reaches(features: str, *rows: int | tuple[int, ...]) -> tuple[Sweep, ...]:
    """A row with fewer values than there are features leaves the last features as they are."""
    tuples = (row if isinstance(row, tuple) else (row,) for row in rows)
    return tuple(Reach(dict(zip(features.split(), row, strict=False))) for row in tuples)


_MATMUL = _reaches(
    "matmul_m matmul_k matmul_n",
    7, (512, 384, 384), 1, (128, 128, 512), 32, (2048, 96, 384), (64, 2048, 512), (4, 256, 256),
    (200, 512, 1024), (16, 64, 64),
)  # fmt: skip
_SEQUENCES = [(keys, keys) for keys in (16, 256, 4, 64, 512, 7, 32)]

FAMILY_SWEEPS: Mapping[str, tuple[Sweep, ...]] = {
    "matmul_epilogue": _MATMUL,
    "batched_matmul": _MATMUL,
    "attention": _reaches("sequence_length query_length", *_SEQUENCES, (64, 1), (2048, 1), (1024, 128)),
    "conv": (
        *_reaches("matmul_k", 32, 512),
        *_reaches("matmul_n", 32, 256),
        *_reaches("matmul_m", 49, 3136, 400),
    ),
    "depthwise": (*_reaches("matmul_batch", 32, 1024, 192), *_reaches("matmul_m", 49, 3136, 400)),
    "gather": (
        *_reaches("row_width", 4, 256, 16, 1024),
        *_reaches("bag_size row_width", 2, (512, 64), (128, 8), (4, 512)),
        *_reaches("table_bytes", 64 * KIB, 4 * MIB),
    ),
    "window": (
        Graft(1 * MIB, "Sigmoid", pool=(3, 1)), Graft(2 * MIB, "Relu", pool=(2, 2)), Resize(128 * KIB),
        Graft(1 * MIB, after="Sigmoid"), Graft(256 * KIB, "Gelu", pool=(3, 2)), Resize(4 * MIB),
        Graft(4 * MIB, "Relu", pool=(3, 1)), Graft(64 * KIB, after="Relu", pool=(2, 2)), Resize(16 * KIB),
        Graft(2 * MIB, "Sigmoid", pool=(2, 2)), Graft(128 * KIB, "Exp", pool=(5, 1)),
        Graft(512 * KIB, "HardSwish", pool=(3, 2)), Graft(4 * MIB, after="Relu", pool=(3, 1)),
    ),
    "horizontal": (
        Copies(8, 4 * KIB), Copies(2, 1 * MIB), Copies(64, 4 * KIB), Copies(4, 64 * KIB), Copies(16, 256),
        Copies(2, 1 * KIB), Copies(16, 256 * KIB), Copies(32, 16 * KIB), Copies(3, 16 * KIB),
    ),
}  # fmt: skip
"""Families that are not here have the sweeps of `discovery.sampling.shape_sweeps`."""


def sweeps_key(sample: Sample) -> str:
    """The sample's entry in `FAMILY_SWEEPS`."""
    return "depthwise" if features_of(sample)["depthwise"] else sample.group.family
