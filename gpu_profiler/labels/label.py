"""Labels: what was measured, on which device, and the verdict that follows from it."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, Self

from opgraph.fusion.sample import Sample
from opgraph.targets import DEFAULT_TARGET

Verdict = Literal["win", "tie", "loss"]
FailureKind = Literal["mismatch", "compile_error", "crash", "hang", "over_limits", "out_of_memory"]

TIE_MARGIN = 0.03
"""A smaller difference is a tie, however sure it is."""
NOISY = 0.25
"""A label that was disturbed by more than this is measured again."""


@dataclass(frozen=True)
class DeviceInfo:
    """Labels may be learned from together only if this is equal."""

    target: str
    name: str = field(compare=False)
    fingerprint: str
    threads: int = 1

    def __str__(self) -> str:
        threads = (
            f", {self.threads} thread{'s' * (self.threads > 1)}"
            if self.target == DEFAULT_TARGET or self.threads > 1
            else ""
        )
        return f"{self.name} ({self.target}{threads})"


@dataclass(frozen=True)
class Timing:
    """The time of one run of each side, in each of the rounds in which they took turns."""

    fused_rounds_us: tuple[float, ...]
    unfused_rounds_us: tuple[float, ...]
    subtracted_us: float = 0.0
    """The empty call that was taken off a runtime's own op. A smaller difference counts as noise."""

    @cached_property
    def fused_us(self) -> float:
        return statistics.median(self.fused_rounds_us)

    @cached_property
    def unfused_us(self) -> float:
        return statistics.median(self.unfused_rounds_us)

    @property
    def speedup(self) -> float:
        return self.unfused_us / self.fused_us

    def swapped(self) -> Self:
        """As one sees it whose change is to keep the parts apart."""
        return replace(self, fused_rounds_us=self.unfused_rounds_us, unfused_rounds_us=self.fused_rounds_us)

    @property
    def difference(self) -> float:
        """How much longer the slower side takes, as a fraction of the faster."""
        return max(self.speedup, 1 / self.speedup) - 1

    @cached_property
    def noise(self) -> float:
        """How far the speedup may be off, as a fraction.

        It reaches to the far end of a 95% confidence interval for the median of the rounds' ratios.
        The interval comes from ranks, since times have long tails.
        """
        ratios = sorted(u / f for f, u in zip(self.fused_rounds_us, self.unfused_rounds_us, strict=True))
        rank = max(0, round(len(ratios) / 2 - 0.98 * math.sqrt(len(ratios))) - 1)
        reach = max(ratios[-1 - rank] / self.speedup, self.speedup / ratios[rank]) - 1
        return max(reach, self.subtracted_us / min(self.fused_us, self.unfused_us))

    @property
    def verdict(self) -> Verdict:
        return verdict_of(self.speedup, self.noise)


def verdict_of(speedup: float, noise: float) -> Verdict:
    difference = max(speedup, 1 / speedup) - 1
    if difference < TIE_MARGIN or difference <= noise:
        return "tie"
    return "win" if speedup > 1 else "loss"


@dataclass(frozen=True)
class KernelInfo:
    hash: str
    resources: Mapping[str, float] = field(default_factory=dict)
    """What the compiler reported, such as `registers`, and `scratch_bytes` if a call allocates any."""
    launch: str = ""
    """The launch shape that was chosen. Empty on the CPU."""

    @property
    def is_inexact(self) -> bool:
        """Whether its products may be as coarse as TF32's."""
        return bool(self.resources.get("inexact"))


VENDOR_KERNEL = KernelInfo("vendor")
"""Stands for the runtime's own op, which a label's `versions` identify."""


@dataclass(frozen=True, kw_only=True)
class Label(Timing):
    sample: Sample
    device: DeviceInfo
    fused_kernel: KernelInfo
    unfused_kernels: tuple[KernelInfo, ...]
    """One for each part."""
    versions: Mapping[str, str]
    """Of the `compiler`, the `runtime` and the `timer`, and on a GPU the libraries of the `baseline`."""
    generator: str = ""
    """A hash of the code that wrote the kernels. While it holds, nobody need write them again to compare."""
    measured_at: float = 0.0
    """Seconds since 1970."""
    fused_peak_bytes: int | None = None
    unfused_peak_bytes: int | None = None
    """See `Trial.peak_bytes`. None if they were not recorded."""
    disturbance: float | None = None
    """How much other work on the machine slowed its timing, as a fraction. None if that was not recorded."""

    @property
    def replaced(self) -> frozenset[int]:
        """The lone ops of the unfused side that ran as our kernels."""
        parts = zip(self.sample.parts, self.unfused_kernels, strict=False)
        return frozenset(part[0] for part, own in parts if len(part) == 1 and own.hash != VENDOR_KERNEL.hash)

    @property
    def is_noisy(self) -> bool:
        return (self.disturbance or 0) > NOISY


@dataclass(frozen=True)
class Failure:
    """A sample that could not be labelled."""

    sample: Sample
    device: DeviceInfo
    kind: FailureKind
    message: str
    versions: Mapping[str, str]
    generator: str


@dataclass(frozen=True)
class Origin:
    """Where a sample was mined. It travels with the labels, so that any machine can split them."""

    model: str
    architecture: str
    count: int
    """How often it occurs in the model; for a swept sample, how often the one that it came from does."""
    own_shapes: bool
    """False for a sample that was swept to other shapes."""
