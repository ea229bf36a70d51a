"""What running a group on a GPU comes to: launches of our kernels, and calls of cuBLAS."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from opgraph.ops.dims import Dim

FAULT = "fault"
"""A scratch word that starts at zero. A kernel that meets an index out of range sets it."""


@dataclass(frozen=True)
class Launch:
    function: str
    blocks: int
    threads: int
    arguments: tuple[str, ...]
    """Values of the group, scratch buffers, and then the group's symbols."""
    source: str


@dataclass(frozen=True)
class Matrix:
    """As BLAS takes one, by columns. Offsets and strides are in elements."""

    buffer: str
    dtype: str
    offset: int
    transposed: bool
    leading: int
    batch_stride: int


@dataclass(frozen=True)
class Gemm:
    """`c = alpha * a @ b + beta * c` for each of a batch, accumulated in float32."""

    a: Matrix
    b: Matrix
    c: Matrix
    batch: int
    m: int
    n: int
    k: int
    alpha: float = 1.0
    beta: float = 0.0


@dataclass(frozen=True)
class Variant:
    """One way to run the whole group."""

    steps: tuple[Launch | Gemm, ...]
    description: str
    scratch_bytes: Mapping[str, Dim] = field(default_factory=dict, hash=False)
    setup: tuple[Launch, ...] = ()
    """Run once, ahead of time. These read only constant weights, and lay them out in scratch."""
    weight_buffers: frozenset[str] = frozenset()
    """The scratch that `setup` fills. In a model it would take the weights' place."""
    multiplies: bool = False
    """Whether it holds a matrix product, which Tensor Cores could have run."""

    @property
    def launches(self) -> list[Launch]:
        return [step for step in (*self.setup, *self.steps) if isinstance(step, Launch)]

    @property
    def calls_cublas(self) -> bool:
        return any(isinstance(step, Gemm) for step in self.steps)
