"""Stops a run in which everything fails, and tells all that is known of the first failure."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, Protocol, runtime_checkable

from gpu_profiler.labels.label import Failure
from gpu_profiler.measure.device import Device
from gpu_profiler.measure.trial import trial_of
from hostutil.errors import FusemineError
from kernelgen.ir.render import describe

MOST_IN_A_ROW = 8


@runtime_checkable
class ListsKernels(Protocol):
    """A `Device` that can show what it ran."""

    def listing(self, kernel: Any) -> str:
        """Its compiler's log, and its source."""


class FailureStreak:
    """Once a device has given a label, only new crashes count: a family's kernels may all fail to compile."""

    def __init__(self, device: Device[Any], has_worked: bool, failed_before: set[str]) -> None:
        self._device, self._has_worked, self._failed_before = device, has_worked, failed_before
        self._streak: list[Failure] = []

    def end(self) -> None:
        self._has_worked, self._streak = True, []

    def add(self, failure: Failure) -> None:
        """Raises `FusemineError` if it is one too many."""
        is_new_crash = failure.kind in ("crash", "hang") and failure.sample.key not in self._failed_before
        if is_new_crash or not self._has_worked:
            self._streak.append(failure)
        if len(self._streak) == MOST_IN_A_ROW:
            stopped = f"{MOST_IN_A_ROW} samples in a row failed on {self._device.info}, so measuring stopped."
            first = self._streak[0]
            raise FusemineError(
                f"{stopped} The first:\n\n{whole_failure(first, self._device)}\n"
                f"{stopped} The first is above. `fusemine doctor` checks the machine."
            )


def whole_failure(failure: Failure, device: Device[Any] | None) -> str:
    """The group and the error, and from a device that lists them, the kernels of the side that failed."""
    ops = (line.removeprefix("// ") for line in describe(failure.sample.group))
    lines = [*ops, "", f"{failure.kind.replace('_', ' ')}: {failure.message}", ""]
    if isinstance(device, ListsKernels):
        trial = trial_of(failure.sample)
        steps = trial.unfused_steps if "the unfused side" in failure.message else trial.fused_steps
        # The generator may be what failed.
        with suppress(Exception):
            kernels = [device.kernel(step.shipped) for step in steps]
            if failure.kind == "compile_error":
                kernels += [device.kernel(step.shipped) for step in trial.unfused_steps]
                errors = device.compile(kernels, 60)
                kernels = [kernel for kernel in kernels if kernel.hash in errors][:1]
            lines += map(device.listing, kernels)
    return "\n".join(lines)
