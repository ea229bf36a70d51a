"""Verifies and times one trial. This is all that the timing process does."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gpu_profiler.labels.label import VENDOR_KERNEL, KernelInfo, Timing
from gpu_profiler.measure.device import Call, Device, Kernel, KernelFault, Side, VendorCall
from gpu_profiler.measure.guarded_buffers import GuardedBuffers
from gpu_profiler.measure.noise import CoreWatch, unsteadiness
from gpu_profiler.measure.paired_timing import time_sides
from gpu_profiler.measure.periodic import Period, PeriodicVerifier, verifier_of
from gpu_profiler.measure.timer_lock import HOST
from gpu_profiler.measure.trial import Step, Trial
from gpu_profiler.measure.verify import Verifier
from kernelgen.ir.loop_nest import Unsupported
from opgraph.fusion.group import Group


@dataclass(frozen=True)
class Job:
    trial: Trial
    kernels: Mapping[str, Kernel]
    """By the key of each step's shipped group, for the steps that are not the vendor's."""
    period: Period | None = None
    """What to compute the reference for, in place of the whole group."""


@dataclass(frozen=True)
class Measurement:
    timing: Timing
    fused_kernels: tuple[KernelInfo, ...]
    unfused_kernels: tuple[KernelInfo, ...]
    fused_peak_bytes: int
    unfused_peak_bytes: int
    disturbance: float = 0.0
    """As `Label.disturbance`."""


@dataclass(frozen=True)
class Refusal:
    """A trial that was not attempted. That is no fault of a kernel."""

    reason: str
    too_large: bool = False


Outcome = Measurement | KernelFault | Refusal

_LAST_VERIFIER: dict[tuple[Group, bool], Verifier | PeriodicVerifier] = {}


def run_job(job: Job, device: Device[Any]) -> Outcome:
    try:
        return _measured(job, device)
    except Unsupported as error:
        return Refusal(str(error))
    except KernelFault as fault:
        return fault.with_traceback(None)
    except MemoryError:
        return KernelFault("out_of_memory", "the host has too little memory to verify it")


def _measured(job: Job, device: Device[Any]) -> Measurement:
    trial, layout = job.trial, job.trial.layout
    verifier = _last_verifier(trial.group, job.period)
    arena = device.arena(layout.nbytes)
    buffers = GuardedBuffers(arena, trial.group, layout.slots, trial.input_arrays(verifier.feeds))

    def call(step: Step, offsets: tuple[int, ...]) -> Call[Kernel] | VendorCall:
        if step.is_vendors(device):
            return VendorCall(step.group, offsets)
        return Call(step.group, job.kernels[step.shipped.key], offsets, step.free)

    fused, unfused, empty_call = arena.bind_sides(
        list(map(call, trial.fused_steps, layout.fused)), list(map(call, trial.unfused_steps, layout.unfused))
    )
    _verify({"fused": fused, "unfused": unfused}, buffers, verifier)
    watch = CoreWatch()
    timing = time_sides(fused, unfused, empty_call, trial.brief)
    disturbance = watch.disturbance() if device.lock_name == HOST else unsteadiness(timing)
    return Measurement(
        timing,
        tuple(fused.kernels),
        tuple(unfused.kernels),
        trial.peak_bytes(trial.fused_steps, _scratch_bytes(fused)),
        trial.peak_bytes(trial.unfused_steps, _scratch_bytes(unfused)),
        disturbance,
    )


def _last_verifier(group: Group, period: Period | None) -> Verifier | PeriodicVerifier:
    """Plans of one group often come in a row. The last reference goes before the next is made."""
    if (key := (group, bool(period))) not in _LAST_VERIFIER:
        _LAST_VERIFIER.clear()
        _LAST_VERIFIER[key] = verifier_of(group, period)
    return _LAST_VERIFIER[key]


def _scratch_bytes(side: Side) -> list[int]:
    return [int(kernel.resources.get("scratch_bytes", 0)) for kernel in side.kernels]


def _verify(
    sides: Mapping[str, Side], buffers: GuardedBuffers, verifier: Verifier | PeriodicVerifier
) -> None:
    for name, side in sides.items():
        buffers.poison()
        side.time_us(1)
        try:
            message = verifier.mismatch(buffers.outputs(), any(kernel.is_inexact for kernel in side.kernels))
        except KernelFault as fault:
            raise KernelFault(fault.kind, f"the {name} side: {fault.message}") from None
        if message and all(kernel == VENDOR_KERNEL for kernel in side.kernels):
            # It sums long rows one element after another, for example. That is no fault of a kernel.
            raise Unsupported(f"ONNX Runtime's own op is too inexact here to be a baseline: {message}")
        if message:
            raise KernelFault("mismatch", f"the {name} side: {message}")
