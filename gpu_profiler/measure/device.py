"""What the profiler needs of a device. All else in verifying and timing is the same for both targets."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from gpu_profiler.labels.label import DeviceInfo, FailureKind, KernelInfo
from hostutil.errors import FusemineError
from opgraph.fusion.group import Group
from opgraph.ops.tensors import Array


class KernelFault(FusemineError):
    """Costs one sample. After a `crash` the timing process is replaced."""

    def __init__(self, kind: FailureKind, message: str) -> None:
        super().__init__(kind, message)
        self.kind, self.message = kind, message

    def __str__(self) -> str:
        return f"{self.kind.replace('_', ' ')}: {self.message}"


class Kernel(Protocol):
    """A group's source. It is pickled to the timing process."""

    @property
    def hash(self) -> str:
        """Covers all that the compiler is given."""


K = TypeVar("K", bound=Kernel)


@dataclass(frozen=True)
class Call(Generic[K]):
    group: Group
    kernel: K
    offsets: tuple[int, ...]
    """Where the group's inputs, then its outputs, lie in the arena. Each is a multiple of 256 bytes."""
    free: Group | None = None
    """The group that the kernel was compiled for, if that has run-time sizes. It holds those of `group`."""


@dataclass(frozen=True)
class VendorCall:
    """A group as the runtime's own ops."""

    group: Group
    offsets: tuple[int, ...]


class Side(Protocol):
    """One side of a sample, ready to run."""

    @property
    def kernels(self) -> Sequence[KernelInfo]:
        """One for each call."""

    def time_us(self, repeats: int) -> float:
        """Runs the calls in order, `repeats` times over, and gives the time of one pass.

        Python's cost is no part of it. The results are in the arena when it returns.
        """


class Memory(Protocol):
    def write(self, offset: int, data: Array) -> None:
        """`data` is a flat array of bytes."""

    def fill(self, offset: int, nbytes: int, byte: int) -> None: ...

    def read(self, offset: int, nbytes: int) -> Array:
        """A flat array of bytes, which need stay valid only until the arena next changes."""


class Arena(Memory, Protocol[K]):
    """One block of the device's memory, and the means to run kernels on it. Methods raise `KernelFault`."""

    def bind_sides(
        self, fused: Sequence[Call[K] | VendorCall], unfused: Sequence[Call[K] | VendorCall]
    ) -> tuple[Side, Side, Side | None]:
        """Both sides, and an empty call for each `VendorCall` that only the unfused side has, to subtract.

        The inputs are in place, as the group has them. It may pack them, or run the calls to choose
        their launch shapes. May raise `Unsupported`.
        """


class Device(Protocol[K]):
    """It is pickled to the timing process, so it holds plain values until `arena` is called there."""

    @property
    def info(self) -> DeviceInfo: ...

    @property
    def versions(self) -> Mapping[str, str]:
        """Of the `compiler`, the `runtime` and the `timer`. A label made with others is stale."""

    @property
    def lock_name(self) -> str:
        """Names the hardware, in a form fit for a file name. One process at a time may time on it."""

    @property
    def memory_bytes(self) -> int:
        """The largest arena that it will give."""

    def has_vendor_op(self, group: Group) -> bool:
        """Whether a part that is this group runs as a `VendorCall`."""

    def kernel(self, group: Group) -> K:
        """Raises `kernelgen.ir.loop_nest.Unsupported`."""

    def compile(self, kernels: Sequence[K], timeout_s: float) -> Mapping[str, str]:
        """Builds into the cache, on all cores. Gives the compiler's message by hash for each that failed.

        Raises `TimeoutError` once `timeout_s` has passed.
        """

    def arena(self, nbytes: int) -> Arena[K]:
        """Called in the timing process, once for each sample. The last arena is no longer in use."""
