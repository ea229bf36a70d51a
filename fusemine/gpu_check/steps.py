"""The steps of gpu-check, in order."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec

import numpy as np

from fusemine.gpu_check import baselines, cases, family_cases
from fusemine.gpu_check.findings import Finding, described, failure
from fusemine.gpu_check.isolation import Setting, Step
from fusemine.terminal.progress import ProgressLine
from gpu_profiler.backends.cuda.device import CudaDevice, IndexFault
from gpu_profiler.backends.cuda.event_timing import GraphSide
from gpu_profiler.labels.store import LabelStore
from gpu_profiler.measure.device import Call, KernelFault
from gpu_profiler.measure.guarded_buffers import GuardedBuffers
from gpu_profiler.measure.measure import Measurement, Refusal
from gpu_profiler.measure.paired_timing import time_sides
from gpu_profiler.measure.random_inputs import glance
from gpu_profiler.measure.timer_lock import timer_lock
from gpu_profiler.measure.trial import trial_of
from gpu_profiler.measure.verify import Verifier
from gpu_profiler.profile import measure, run_trials
from kernelgen.cuda.launch_types import Variant
from kernelgen.ir.loop_nest import Unsupported
from opgraph.fusion.group import Group
from opgraph.fusion.sample import op_by_op
from opgraph.gather_bounds import index_limits
from opgraph.ops.tensors import DTYPES, Array

_ROUNDS = 9
_LAUNCHES = 200
_WIND_DOWN_S = 8
"""Left at the end of labelling, for the last batch and the count of failures."""
_BASELINE_TOLERANCE = 2e-2


class _Placed:
    """A group with its inputs on the GPU."""

    def __init__(self, device: CudaDevice, group: Group) -> None:
        layout = trial_of(op_by_op(group)).layout
        self.verifier, self.arena = Verifier(group), device.arena(layout.nbytes)
        self.buffers = GuardedBuffers(self.arena, group, layout.slots, self.verifier.inputs)
        self.call = Call(group, device.kernel(group), layout.fused[0])

    def verify(self) -> list[Array]:
        outputs = self.buffers.outputs()
        if message := self.verifier.mismatch(outputs):
            raise KernelFault("mismatch", message)
        return outputs


def tested_groups() -> dict[str, Group]:
    return cases.schedule_cases() | family_cases.family_cases()


def verify_kernels(setting: Setting) -> Iterator[Finding]:
    """Every launch shape of every schedule, and every use of cuBLAS, against the reference."""
    device, groups = setting.device, tested_groups()
    device.compile([device.kernel(group) for group in groups.values()], setting.left_s)
    for name, group in groups.items():
        try:
            placed = _Placed(device, group)
            variants = placed.arena.launchable(placed.call.kernel)
            for variant in variants:
                placed.buffers.poison()
                placed.arena.loaded(placed.call, variant)
                placed.verify()
            _verify_refusal(placed, variants)
            yield Finding(name, {"launch_shapes": len(variants)}, "right")
        except Unsupported as error:
            yield failure(name, error)
        except KernelFault as fault:
            yield failure(name, fault)
            if fault.kind == "crash":
                return


def _verify_refusal(placed: _Placed, variants: Sequence[Variant]) -> None:
    """A gather must report an index far out of range. If it read there, the GPU would fault instead."""
    group = placed.call.group
    for name in index_limits(group):
        wild = np.full(1, 2**31 - 1, DTYPES[group.types[name].dtype])
        placed.arena.write(placed.call.offsets[group.inputs.index(name)], wild.view(np.uint8))
        for variant in variants:
            with suppress(IndexFault):
                placed.arena.loaded(placed.call, variant)
                raise KernelFault("mismatch", "an index out of range went unreported")


def measure_gpu(setting: Setting) -> Iterator[Finding]:
    device = setting.device
    with timer_lock(device.lock_name):
        yield Finding("copy", {"gb_per_s": _copy_gb_per_s(device)}, "bytes read and written")
        placed = _Placed(device, cases.bias_relu("f32", 1))
        [launch] = placed.arena.loaded(placed.call, placed.call.kernel.variants[0]).steps
        for how, replay in (
            ("in a graph", device.gpu.capture(launch, _LAUNCHES)),
            ("from Python", lambda: [launch() for _ in range(_LAUNCHES)]),
        ):
            launch_us = statistics.median(device.gpu.time_us(replay) for _ in range(_ROUNDS)) / _LAUNCHES
            yield Finding(f"launch {how}", {"launch_us": launch_us}, "a kernel of one element")


def scale_then_sum(setting: Setting) -> Iterator[Finding]:
    made = measure(op_by_op(cases.scaled_sum("f32", 1 << 20)), setting.device)
    figures = {"fused_us": made.fused_us, "unfused_us": made.unfused_us, "speedup": made.speedup}
    yield Finding("1,048,576 float32 elements", figures, made.verdict)


def each_family(setting: Setting) -> Iterator[Finding]:
    samples = family_cases.family_samples()
    trials = list(map(trial_of, samples.values()))
    outcomes = run_trials(trials, setting.device, max(0.0, setting.left_s - _WIND_DOWN_S))
    for name, outcome in zip(samples, outcomes, strict=True):
        if not isinstance(outcome, Measurement):
            yield failure(name, outcome.reason if isinstance(outcome, Refusal) else outcome or "not reached")
            continue
        timing, [fused] = outcome.timing, outcome.fused_kernels
        figures = {"fused_us": timing.fused_us, "unfused_us": timing.unfused_us, "speedup": timing.speedup}
        figures["fused_peak_mb"] = outcome.fused_peak_bytes / 1e6
        figures["unfused_peak_mb"] = outcome.unfused_peak_bytes / 1e6
        caveat = "; without Tensor Cores" * (fused.resources.get("tensor_cores") == 0)
        yield Finding(name, figures, f"{timing.verdict}; {fused.launch}{caveat}")


def against_cupy(setting: Setting) -> Iterator[Finding]:
    return _compare_baselines(
        setting.device, {"CuPy's ops": baselines.cupy_ops, "cupy.fuse": baselines.cupy_fuse}
    )


def against_torch(setting: Setting) -> Iterator[Finding]:
    if find_spec("torch"):
        yield from _compare_baselines(setting.device, {"torch.compile": baselines.torch_compile})
    else:
        yield Finding("torch.compile", remark="skipped: PyTorch is not installed")


def label_models(setting: Setting) -> Iterator[Finding]:
    # Only this step needs ONNX.
    from discovery.mining.mine import mine
    from discovery.sampling.label_budget import label

    with ProgressLine() as progress, LabelStore(setting.store_path) as store:
        mining = mine(setting.models, target="cuda", progress=progress)
        for skipped in mining.skipped:
            yield failure(skipped.path.name, skipped.reason)
        counts = label(mining, setting.device, store, max(0.0, setting.left_s - _WIND_DOWN_S), progress)
        faults = store.failures(setting.device.info)
    rate = counts.measured / max(counts.elapsed_s, 1e-3)
    figures = {"measured": counts.measured, "reused": counts.reused, "failures": counts.failures}
    yield Finding(f"{len(mining.models)} models", {**figures, "labels_per_s": rate})
    for fault in {fault.kind: fault for fault in faults}.values():
        ops = " ".join(node.op for node in fault.sample.group.nodes)
        yield failure(f"{fault.kind}, such as {ops}", fault.message)


def _copy_gb_per_s(device: CudaDevice) -> float:
    gpu, nbytes = device.gpu, min(8 * device.properties.l2_bytes, device.memory_bytes // 4)
    source, target = gpu.allocate(nbytes), gpu.allocate(nbytes)
    gpu.fill(source, 1)
    # Not in a graph, where the driver may hand a copy to a slower engine.
    copy_us = statistics.median(gpu.time_us(lambda: gpu.copy(target, source)) for _ in range(_ROUNDS))
    return 2 * nbytes / copy_us / 1000


def _compare_baselines(device: CudaDevice, field: Mapping[str, baselines.Baseline]) -> Iterator[Finding]:
    with timer_lock(device.lock_name):
        copy_gb_per_s = _copy_gb_per_s(device)
        for name, baseline_case in cases.baseline_cases(device.properties.l2_bytes).items():
            try:
                yield from _against_baselines(device, name, baseline_case, field, copy_gb_per_s)
            except KernelFault as fault:
                yield failure(name, fault)


def _against_baselines(
    device: CudaDevice,
    name: str,
    baseline_case: cases.BaselineCase,
    field: Mapping[str, baselines.Baseline],
    copy_gb_per_s: float,
) -> Iterator[Finding]:
    group, placed = baseline_case.group, _Placed(device, baseline_case.group)
    ours = placed.arena.bind([placed.call])
    placed.buffers.poison()
    ours.time_us(1)
    [expected] = map(glance, placed.verify())
    moved_bytes = sum(group.types[value].nbytes for value in (*group.inputs, *group.outputs))
    ours_us = statistics.median(ours.time_us(_ROUNDS) for _ in range(_ROUNDS))
    gb_per_s = moved_bytes / ours_us / 1000
    figures = {"ours_us": ours_us, "gb_per_s": gb_per_s, "percent_of_copy": 100 * gb_per_s / copy_gb_per_s}
    yield Finding(name, figures, f"{group.types['x0']}; {ours.kernels[0].launch}")
    for rival, enter in field.items():
        try:
            entry = enter(device.gpu, baseline_case, placed.verifier.inputs)
            if not np.allclose(glance(entry.result), expected, _BASELINE_TOLERANCE, _BASELINE_TOLERANCE):
                raise ValueError("its result differs from the reference")
            timing = time_sides(ours, GraphSide(entry.capture, device.gpu))
        except Exception as error:
            # A rival may be unable to run a contest, as cupy.fuse is for some. That is no failure of ours.
            yield Finding(f"{name}: {rival}", remark=f"not timed: {described(error)}")
        else:
            figures = {"ours_us": timing.fused_us, "rival_us": timing.unfused_us, "speedup": timing.speedup}
            yield Finding(f"{name}: {rival}", figures, timing.verdict)


STEPS = (
    Step("GPU tests", verify_kernels, 0.15),
    Step("Copy bandwidth and launch cost", measure_gpu, 0.04),
    Step("Scale then sum", scale_then_sum, 0.04),
    Step("Each family", each_family, 0.2),
    Step("Against CuPy", against_cupy, 0.18),
    Step("Against torch.compile", against_torch, 0.25),
    Step("Labelling", label_models, 1),
)
