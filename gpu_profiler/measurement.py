"""Verifies and times one trial. This is all that the timing process does."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gpu_profiler.device import Call, Device, Kernel, KernelFault, Side
from gpu_profiler.guarded import GuardedBuffers
from gpu_profiler.labels import KernelInfo, Timing
from gpu_profiler.rounds import time_sides
from gpu_profiler.trial import Trial
from gpu_profiler.verification import Verifier
from kernelgen.nest import Unsupported


@dataclass(frozen=True)
class Job:
    trial: Trial
    kernels: Mapping[str, Kernel]
    """By the key of each step's group."""


@dataclass(frozen=True)
class Measurement:
    timing: Timing
    fused_kernels: tuple[KernelInfo, ...]
    unfused_kernels: tuple[KernelInfo, ...]


@dataclass(frozen=True)
class Refusal:
    """A trial that was not attempted. That is no fault of a kernel."""

    reason: str
    too_large: bool = False


Outcome = Measurement | KernelFault | Refusal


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
    verifier = Verifier(trial.group)
    arena = device.arena(layout.nbytes)
    buffers = GuardedBuffers(arena, trial.group, layout.slots, verifier.inputs)
    fused_calls, unfused_calls = (
        [Call(step.group, job.kernels[step.group.key], at) for step, at in zip(steps, offsets, strict=True)]
        for steps, offsets in ((trial.fused_steps, layout.fused), (trial.unfused_steps, layout.unfused))
    )
    fused, empty_call = arena.bind(fused_calls), None
    if unfused_calls:
        unfused = arena.bind(unfused_calls)
    else:
        unfused, empty_call = arena.bind_runtime_op(trial.group, layout.fused[0])
    _verify({"fused": fused, "unfused": unfused}, buffers, verifier)
    return Measurement(time_sides(fused, unfused, empty_call), tuple(fused.kernels), tuple(unfused.kernels))


def _verify(sides: Mapping[str, Side], buffers: GuardedBuffers, verifier: Verifier) -> None:
    for name, side in sides.items():
        buffers.poison()
        side.time_us(1)
        try:
            message = verifier.mismatch(buffers.outputs())
        except KernelFault as fault:
            raise KernelFault(fault.kind, f"the {name} side: {fault.message}") from None
        if message and not side.kernels:
            # It sums long rows one element after another, for example. That is no fault of a kernel.
            raise Unsupported(f"ONNX Runtime's own op is too inexact here to be a baseline: {message}")
        if message:
            raise KernelFault("mismatch", f"the {name} side: {message}")
