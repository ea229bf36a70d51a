"""What running a group on a GPU comes to: launches of our kernels, and calls of cuBLAS and cuDNN."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from opgraph.ops.dims import Dim

FAULT = "fault"
"""A scratch word that starts at zero. A kernel that meets an index out of range sets it."""

Activation = Literal["", "relu", "tanh_gelu"]
"""What cuBLASLt can apply. It has no exact GELU."""


@dataclass(frozen=True)
class Abilities:
    """What a GPU, and the libraries that are installed for it, can be asked to do."""

    warp_width: int = 32
    tensor_cores: frozenset[str] = frozenset()
    """The types that `mma.sync` may multiply. With `f32`, our kernels and the libraries may use TF32."""
    cublas: bool = False
    cudnn: bool = False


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
    """`c = activation(alpha * a @ b + beta * c + bias)` for each of a batch, accumulated in float32."""

    a: Matrix
    b: Matrix
    c: Matrix
    batch: int
    m: int
    n: int
    k: int
    alpha: float = 1.0
    beta: float = 0.0
    bias: str = ""
    """A buffer with an element for each row of `c`, and of its type."""
    activation: Activation = ""
    tf32: bool = False
    """Whether float32 operands may be rounded to TF32."""


@dataclass(frozen=True)
class Operand:
    buffer: str
    extents: tuple[int, ...]
    """It is dense, with its channels before its two or three axes of pixels."""


@dataclass(frozen=True)
class Convolution:
    """Without a bias, and accumulated in float32."""

    image: Operand
    weights: Operand
    result: Operand
    dtype: str
    pads: tuple[int, ...]
    """The same at both ends of an axis."""
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    groups: int
    transposed: bool
    tf32: bool


Step = Launch | Gemm | Convolution


@dataclass(frozen=True)
class Variant:
    """One way to run the whole group."""

    steps: tuple[Step, ...]
    description: str
    scratch_bytes: Mapping[str, Dim] = field(default_factory=dict, hash=False)
    setup: tuple[Launch, ...] = ()
    """Run once, ahead of time. These read only constant weights, and lay them out in scratch."""
    weight_buffers: frozenset[str] = frozenset()
    """The scratch that `setup` fills. In a model it would take the weights' place."""
    multiplies: bool = False
    """Whether it holds a matrix product, which Tensor Cores could have run."""
    mma_dtype: str = ""
    """The type of the operands that our own kernels give to Tensor Cores, if they use any."""

    @property
    def launches(self) -> list[Launch]:
        return [step for step in (*self.setup, *self.steps) if isinstance(step, Launch)]
