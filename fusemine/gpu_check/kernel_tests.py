"""The GPU tests: every launch shape of every schedule, and every call of a library, against the reference."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import numpy as np

from fusemine.gpu_check import cases, family_cases
from fusemine.gpu_check.findings import Finding, failure
from fusemine.gpu_check.isolation import Events, Setting, each_case
from gpu_profiler.backends.cuda.device import CudaDevice, IndexFault
from gpu_profiler.measure.device import Call, KernelFault
from gpu_profiler.measure.guarded_buffers import GuardedBuffers
from gpu_profiler.measure.periodic import period_of, verifier_of
from gpu_profiler.measure.trial import trial_of
from kernelgen.cuda.launch_types import Variant
from kernelgen.ir.loop_nest import Unsupported
from opgraph.fusion.group import Group
from opgraph.fusion.sample import op_by_op
from opgraph.gather_bounds import index_limits
from opgraph.ops.tensors import DTYPES, Array


class Placed:
    """A group with its inputs on the GPU."""

    def __init__(self, device: CudaDevice, group: Group) -> None:
        layout = trial_of(op_by_op(group)).layout
        self.verifier, self.arena = verifier_of(group, period_of(group)), device.arena(layout.nbytes)
        self.inputs = [self.verifier.feeds[name] for name in group.inputs]
        self.buffers = GuardedBuffers(self.arena, group, layout.slots, self.inputs)
        self.call = Call(group, device.kernel(group), layout.fused[0])

    def verify(self, inexact: bool = False) -> list[Array]:
        outputs = self.buffers.outputs()
        if message := self.verifier.mismatch(outputs, inexact):
            raise KernelFault("mismatch", message)
        return outputs


def tested_groups() -> dict[str, Group]:
    products = family_cases.tensor_core_cases() | family_cases.library_cases()
    return cases.schedule_cases() | family_cases.family_cases() | products


def verify_kernels(setting: Setting) -> Events:
    device, groups = setting.device, tested_groups()
    device.compile(
        [device.kernel(x) for name, x in groups.items() if name not in setting.begun], setting.left_s
    )
    return each_case(setting, groups, partial(_verify_case, device))


def _verify_case(device: CudaDevice, name: str, group: Group) -> Iterator[Finding]:
    """A wrong result leaves the GPU usable, so the other variants are still tried."""
    kernel, doing = device.kernel(group), "loading it"
    wrong: list[str] = []
    refused: list[str] = []
    try:
        variants = (placed := Placed(device, group)).arena.launchable(kernel)
        for variant in variants:
            doing = variant.description
            try:
                _verify_variant(Placed(device, group) if wrong else placed, variant)
            except Unsupported as error:
                refused.append(f"{doing}: {error}")
            except KernelFault as fault:
                if fault.kind != "mismatch":
                    raise
                wrong.append(f"{doing}: {fault}")
    except Exception as error:
        error.add_note(f"While running: {doing}\n\n{device.listing(kernel)}")
        raise
    if wrong or len(refused) == len(variants):
        yield failure(name, "\n".join([*wrong, *refused, "", device.listing(kernel)]))
    else:
        remark = "; ".join(["right", *dict.fromkeys(f"refused: {reason}" for reason in refused)])
        yield Finding(name, {"launch_shapes": len(variants) - len(refused)}, remark)


def _verify_variant(placed: Placed, variant: Variant) -> None:
    """It is run again from a graph, as labels run it."""
    program = placed.arena.loaded(placed.call, variant)
    placed.buffers.poison()
    placed.arena.side([program]).time_us(1)
    placed.verify(program.info.is_inexact)
    group = placed.call.group
    for name in index_limits(group):
        # A gather must report an index far out of range. If it read there, the GPU would fault instead.
        at, wild = group.inputs.index(name), np.full(1, 2**31 - 1, DTYPES[group.types[name].dtype])
        placed.arena.write(placed.call.offsets[at], wild.view(np.uint8))
        with suppress(IndexFault):
            placed.arena.loaded(placed.call, variant)
            raise KernelFault("mismatch", "an index out of range went unreported")
        placed.arena.write(placed.call.offsets[at], placed.inputs[at].reshape(-1)[:1].view(np.uint8))
