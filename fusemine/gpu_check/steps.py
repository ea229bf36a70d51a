"""The steps of gpu-check, in order."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping
from functools import partial
from importlib.util import find_spec

import numpy as np

from fusemine.gpu_check import baselines, cases, family_cases
from fusemine.gpu_check.collect import label_models, time_regions
from fusemine.gpu_check.findings import Finding, described, failure
from fusemine.gpu_check.isolation import Events, Setting, Step, each_case
from fusemine.gpu_check.kernel_tests import Placed, verify_kernels
from gpu_profiler.backends.cuda.device import CudaDevice
from gpu_profiler.backends.cuda.event_timing import GraphSide
from gpu_profiler.measure.measure import Measurement, Refusal
from gpu_profiler.measure.paired_timing import time_sides
from gpu_profiler.measure.random_inputs import glance
from gpu_profiler.measure.timer_lock import timer_lock
from gpu_profiler.measure.trial import trial_of
from gpu_profiler.profile import measure, run_trials
from opgraph.fusion.sample import op_by_op

_ROUNDS = 9
_LAUNCHES = 200
_WIND_DOWN_S = 3
_BASELINE_TOLERANCE = 2e-2


def measure_gpu(setting: Setting) -> Iterator[Finding]:
    device = setting.device
    with timer_lock(device.lock_name):
        yield Finding("copy", {"gb_per_s": _copy_gb_per_s(device)}, "bytes read and written")
        placed = Placed(device, cases.bias_relu("f32", 1))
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
        against = "".join(
            f"; against {x.launch}" for x in outcome.unfused_kernels[:1] if "inexact" in x.resources
        )
        yield Finding(name, figures, f"{timing.verdict}; {fused.launch}{caveat}{against}")


def against_cupy(setting: Setting) -> Events:
    return _compare_baselines(setting, {"CuPy's ops": baselines.cupy_ops, "cupy.fuse": baselines.cupy_fuse})


def against_torch(setting: Setting) -> Events:
    if find_spec("torch"):
        yield from _compare_baselines(setting, {"torch.compile": baselines.torch_compile})
    else:
        yield Finding("torch.compile", remark="skipped: PyTorch is not installed")


def _copy_gb_per_s(device: CudaDevice) -> float:
    gpu, nbytes = device.gpu, min(8 * device.properties.l2_bytes, device.memory_bytes // 4)
    source, target = gpu.allocate(nbytes), gpu.allocate(nbytes)
    gpu.fill(source, 1)
    # Not in a graph, where the driver may hand a copy to a slower engine.
    copy_us = statistics.median(gpu.time_us(lambda: gpu.copy(target, source)) for _ in range(_ROUNDS))
    return 2 * nbytes / copy_us / 1000


def _compare_baselines(setting: Setting, field: Mapping[str, baselines.Baseline]) -> Events:
    device = setting.device
    with timer_lock(device.lock_name):
        run = partial(_against_baselines, device, field, _copy_gb_per_s(device))
        yield from each_case(setting, cases.baseline_cases(device.properties.l2_bytes), run)


def _against_baselines(
    device: CudaDevice,
    field: Mapping[str, baselines.Baseline],
    copy_gb_per_s: float,
    name: str,
    baseline_case: cases.BaselineCase,
) -> Iterator[Finding]:
    group, placed = baseline_case.group, Placed(device, baseline_case.group)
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
            entry = enter(device.gpu, baseline_case, placed.inputs)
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
    Step("GPU tests", verify_kernels, 0.2),
    Step("Copy bandwidth and launch cost", measure_gpu, 0.04),
    Step("Scale then sum", scale_then_sum, 0.04),
    Step("Each family", each_family, 0.12),
    Step("Labelling", label_models, 0.42),
    Step("Timing plans", time_regions, 0.58),
    Step("Against CuPy", against_cupy, 0.25),
    Step("Against torch.compile", against_torch, 1),
)
"""What learning needs comes before the rivals, whose time is the hardest to foresee."""
