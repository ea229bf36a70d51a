"""All that differs from one target to the next."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from gpu_profiler.measure.device import Device
from kernelgen.lower.group import lowers_to_strides
from opgraph.fusion.group import Group
from opgraph.fusion.sample import Sample


class Backend(ABC):
    source_suffix: str
    """Of a kernel's source, such as `c`."""
    runs_on_host = True
    """Whether its kernels run on the CPU. Gates then time them here, and else sum stored labels."""
    follows_runtime = False
    """Whether models reach it as ONNX Runtime has optimised them, and a lone op of that may be replaced."""
    cached_elements, streamed_elements = 1 << 12, 1 << 20
    """Sizes of a tensor that stays in the nearest cache, and of one too large for a core's own caches."""
    huge_bytes: tuple[int, ...] = (8 << 20, 24 << 20)
    """Sizes to sweep to, at which a group's tensors outgrow a core's share of the last cache."""
    swept_bytes: tuple[int, ...] = ()
    """For a device unlike a CPU, the sizes that the sweeps are brought to in turn. 0 keeps one's own."""
    swept_dtypes: tuple[str, ...] = ()
    """With those, the float types that the sweeps take in turn."""
    sign = ""
    """What shows that `auto` may pick it, as in "CUDA GPU". Without one it is never picked."""

    def is_detected(self) -> bool:
        """Whether its `sign` is here."""
        return False

    def require_tools(self) -> None:  # noqa: B027
        """Raises `FusemineError` at once if this machine cannot gate its rules."""

    def can_build(self, group: Group) -> bool:
        """Whether a rule may form this group: it has a kernel, and not a slow one."""
        return lowers_to_strides(group)

    @abstractmethod
    def open(self, threads: int, index: int, cache_dir: Path) -> Device[Any]:
        """The device that compiles, verifies and times, and that knows which lone ops have a library kernel.

        Raises `FusemineError` if there is none.
        """

    @abstractmethod
    def source(self, group: Group, device_name: str = "") -> str:
        """A kernel for people to read, as that device would get it. Raises `Unsupported`."""

    def listing(self, group: Group, cache_dir: Path, note: Callable[[str], None]) -> dict[str, Any]:
        """The `source` for this machine, and what else can be told of the kernel without a device."""
        return {"source": self.source(group)}


class CompilerBackend(Backend):
    """Of a target with a `compiler`. Its samples come from that compiler's own graph, and not the planner."""

    by_default: str
    """In sentences, when it fuses without any rule."""

    @property
    @abstractmethod
    def version(self) -> str:
        """Changes whenever `decisions` could."""

    @abstractmethod
    def decisions(self, path: Path, dims: Mapping[str, int]) -> tuple[list[Sample], Mapping[str, int]]:
        """A sample for each fusion that it makes in a model and that a rule could veto, and the size of each
        free dimension. No decision depends on another. Raises `ModelError`.
        """

    @abstractmethod
    def model_us(self, path: Path, dims: Mapping[str, int], threads: int) -> float:
        """The time of the whole model, without any rule. Raises `FusemineError`."""
