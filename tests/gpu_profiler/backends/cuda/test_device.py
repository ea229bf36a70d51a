"""The real host code, on the stand-in. Its times are made up, and go only to stores in memory."""

from dataclasses import replace

import numpy as np
import pytest

from fusemine.gpu_check import cases, family_cases
from gpu_profiler.backends.cuda import libraries
from gpu_profiler.backends.cuda.cupy_driver import NoGpu
from gpu_profiler.backends.cuda.device import CudaDevice, IndexFault
from gpu_profiler.backends.cuda.open_device import open_cuda
from gpu_profiler.backends.registry import open_device
from gpu_profiler.labels.store import LabelStore
from gpu_profiler.measure.device import Call, KernelFault
from gpu_profiler.measure.measure import Job, Refusal, run_job
from gpu_profiler.measure.trial import trial_of
from gpu_profiler.profile import profile
from hostutil.errors import FusemineError
from opgraph.fusion.sample import op_by_op
from tests.cuda_harness.libraries import WORKSPACE_BYTES
from tests.cuda_harness.standing_in import stand_in

__all__ = ["stand_in"]

SWIGLU = op_by_op(cases.swiglu("f32", 3, 44))


class SabotagedDevice(CudaDevice):
    """Its kernels for five rows write far outside their buffers."""

    def kernel(self, group):
        kernel = super().kernel(group)
        if group.types["x0"].shape[0] != 5:
            return kernel
        return replace(kernel, source=kernel.source.replace("fm_store(&v", "fm_store(4096 + &v"))


@pytest.fixture
def device(stand_in, tmp_path_factory):
    return open_cuda(1, tmp_path_factory.getbasetemp())


def outcome_of(sample, device):
    trial = trial_of(sample)
    steps = (*trial.fused_steps, *trial.unfused_steps)
    return run_job(Job(trial, {step.group.key: device.kernel(step.group) for step in steps}), device)


def test_the_device_is_chosen_by_index_and_named(stand_in, device):
    assert device.gpu.index == stand_in.state.device == 1
    assert "NOT A GPU" in device.info.name and "stand-in" in device.versions["runtime"]
    assert open_device("cuda", 1, 0, device.cache_dir).info == device.info
    assert open_cuda(0, device.cache_dir).lock_name != device.lock_name
    with pytest.raises(NoGpu, match="no CUDA device 2: --device takes 0 to 1"):
        open_cuda(2, device.cache_dir)


def test_pythons_gap_is_on_neither_side(stand_in, device):
    timing = outcome_of(SWIGLU, device).timing
    assert timing.fused_us == pytest.approx(stand_in.LAUNCH_US, rel=0.03)
    assert timing.unfused_us == pytest.approx(3 * stand_in.LAUNCH_US, rel=0.03)


def test_both_sides_get_their_best_launch_shape(stand_in, device):
    sample = op_by_op(cases.scaled_sum("f32", 25_003))
    measurement = outcome_of(sample, device)
    chosen = (measurement.fused_kernels[0], measurement.unfused_kernels[1])
    for info, group in zip(chosen, (sample.group, sample.part_cuts[1].group), strict=True):
        variants = device.kernel(group).variants
        best = min(variants, key=lambda v: (len(v.launches), sum(x.blocks * x.threads for x in v.launches)))
        assert len(variants) == 3 and info.launch == best.description
        assert {x.function for v in variants for x in v.launches} <= {x[0] for x in stand_in.state.launches}
        assert info.resources["registers"] > 0 and info.resources["shared_bytes"] > 0


def test_a_slow_default_shape_is_passed_over(stand_in, device):
    stand_in.THREAD_US = -1e-3
    group = cases.layer_norm("f32", 8, 512)
    trial = trial_of(op_by_op(group))
    call = Call(group, device.kernel(group), trial.layout.fused[0])
    [info] = device.arena(trial.layout.nbytes).bind([call]).kernels
    assert info.launch == call.kernel.variants[2].description


def test_a_kernel_over_the_limits_is_never_launched(stand_in, device, monkeypatch):
    monkeypatch.setattr("gpu_profiler.backends.cuda.occupancy._MAX_THREAD_REGISTERS", 4)
    assert outcome_of(SWIGLU, device).kind == "over_limits"
    assert stand_in.state.launches == []


def test_running_out_of_memory_is_a_fault_of_one_sample(stand_in, device):
    with pytest.raises(KernelFault, match="out of memory"):
        device.arena(stand_in.MEMORY_BYTES + 1)
    assert outcome_of(SWIGLU, device).timing.verdict == "win"


def test_a_single_op_has_nothing_to_be_timed_against(device):
    assert isinstance(outcome_of(op_by_op(cases.softmax("f32", 1, 4)), device), Refusal)


def test_a_matmul_is_timed_against_cublas_with_pythons_gap_on_neither_side(stand_in, device):
    measurement = outcome_of(op_by_op(family_cases.matmul_gelu("f16", 20, 24, 6)), device)
    assert ("cuBLAS", 1, 24, 20, 6) in stand_in.state.launches
    assert measurement.timing.fused_us == pytest.approx(stand_in.LAUNCH_US, rel=0.03)
    assert measurement.timing.unfused_us == pytest.approx(
        stand_in.LIBRARY_US + 2 * stand_in.LAUNCH_US, rel=0.03
    )
    kernels = (*measurement.fused_kernels, *measurement.unfused_kernels)
    assert [kernel.resources.get("tensor_cores") for kernel in kernels] == [1, 1, None, None]


def test_siblings_concatenate_their_weights_ahead_of_time_and_pay_for_their_split(stand_in, device):
    group = family_cases.projections("bf16", 3, 4, 8, 4)
    trial = trial_of(op_by_op(group))
    arena, call = device.arena(trial.layout.nbytes), Call(group, device.kernel(group), trial.layout.fused[0])
    program = arena.loaded(call, call.kernel.variants[0])
    assert len(stand_in.state.launches) == 3 and ("cuBLAS", 1, 12, 3, 4) in stand_in.state.launches
    pass_us = arena.side([program]).time_us(1)
    assert pass_us == pytest.approx(stand_in.LIBRARY_US + stand_in.LAUNCH_US, rel=0.02)
    assert program.info.resources["scratch_bytes"] == 3 * 12 * 4 + WORKSPACE_BYTES


@pytest.mark.parametrize(
    ("override", "major", "baseline", "is_tf32"),
    [("1", 9, "TF32", 1), ("0", 9, "no TF32", 0), ("1", 7, "no TF32", 0)],
)
def test_float32_is_tf32_on_both_sides_or_on_neither(
    stand_in, device, monkeypatch, override, major, baseline, is_tf32
):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", override)
    stand_in.PROPERTIES.update(major=major, minor=5 * (major == 7))
    device = open_cuda(0, device.cache_dir)
    measurement = outcome_of(op_by_op(family_cases.matmul_gelu("f32", 20, 24, 8)), device)
    assert device.versions["baseline"] == f"cuBLAS 13.0.0, cuDNN 9.0.0, {baseline}"
    for kernel in (measurement.fused_kernels[0], measurement.unfused_kernels[0]):
        assert kernel.resources["tensor_cores"] == kernel.is_inexact == ("TF32" in kernel.launch) == is_tf32


@pytest.mark.parametrize(
    ("library_us", "is_refused", "fused"),
    [
        (30, False, "cuBLAS, 24 x 20 x 8 with bias and relu"),
        (50, False, "Tensor Cores"),
        (30, True, "Tensor Cores"),
    ],
)
def test_the_fused_side_is_the_quicker_of_ours_and_an_epilogue(
    stand_in, device, library_us, is_refused, fused
):
    stand_in.LIBRARY_US, stand_in.cublas_lt.refuses = library_us, lambda epilogue: is_refused and epilogue > 1
    measurement = outcome_of(op_by_op(family_cases.matmul_relu("bf16", 20, 24, 8)), device)
    assert fused in measurement.fused_kernels[0].launch


@pytest.mark.parametrize(
    ("library_us", "cudnn", "baseline"),
    [
        (1, "works", "cuDNN"),
        (90, "works", "Tensor Cores"),
        (1, "refuses", "Tensor Cores"),
        (1, "absent", "Tensor Cores"),
    ],
)
def test_a_convolution_takes_the_quicker_of_cudnn_and_ours(stand_in, device, library_us, cudnn, baseline):
    stand_in.LIBRARY_US, stand_in.cudnn.refuses = library_us, lambda: cudnn == "refuses"
    if cudnn == "absent":
        libraries.LOADED["cudnn"] = None
    device = open_cuda(0, device.cache_dir)
    sliding = {"strides": (1, 1), "dilations": (1, 1), "pads": (0,) * 4}
    nodes = cases.node("Conv", "x0 x1 ", **sliding), cases.node("Relu", "v0")
    group = cases.chain("f16", [(1, 3, 7, 7), (20, 3, 3, 3)], *nodes, weights="x1")
    kernel = outcome_of(op_by_op(group), device).unfused_kernels[0]
    assert baseline in kernel.launch and ("cudnn_version" in kernel.resources) == (baseline == "cuDNN")
    assert ("no cuDNN" in device.versions["baseline"]) == (cudnn == "absent")


def test_a_matmul_that_cublas_refuses_gets_no_weaker_baseline(stand_in, device):
    stand_in.cublas_lt.refuses = lambda epilogue: True
    assert "cublasLt" in outcome_of(op_by_op(family_cases.matmul_gelu("f16", 3, 8, 6)), device).reason


def test_an_index_out_of_range_is_an_error_and_not_a_crash(device):
    group = family_cases.embedding_sum("f32", 9, 4, 1, 2)
    arena, call = device.arena(1024), Call(group, device.kernel(group), (0, 256, 512))
    arena.write(256, np.array([3, 9]).view(np.uint8))
    with pytest.raises(IndexFault, match="an index is out of range"):
        arena.bind([call])
    arena.write(256, np.array([3, -9]).view(np.uint8))
    arena.bind([call])


def test_compile_errors_come_by_hash_and_a_timeout_is_raised(device):
    good = device.kernel(SWIGLU.group)
    bad = replace(good, source="nonsense")
    assert list(device.compile([good, bad], 60)) == [bad.hash]
    with pytest.raises(TimeoutError):
        device.compile([replace(good, source=good.source + "// uncached")], 0)


@pytest.mark.slow
def test_an_illegal_access_costs_one_sample(device):
    broken = op_by_op(cases.bias_relu("f32", 5, 8))
    with LabelStore() as store:
        counts = profile([broken, SWIGLU], SabotagedDevice(**vars(device)), store)
        [failure], [label] = store.failures(device.info), store.labels(device.info)
    assert (counts.measured, counts.failures) == (1, 1)
    assert (failure.sample, failure.kind) == (broken, "crash") and "700" in failure.message
    assert label.sample == SWIGLU and label.fused_kernel.resources["occupancy"] == 1


class BrokenDevice(CudaDevice):
    def kernel(self, group):
        kernel = super().kernel(group)
        return replace(kernel, source=f"{kernel.source}no such words\n")


def test_when_every_kernel_fails_it_stops_and_shows_the_first_whole(device):
    samples = [op_by_op(cases.bias_relu("f32", rows, 4)) for rows in range(2, 30)]
    with LabelStore() as store:
        with pytest.raises(FusemineError, match="8 samples in a row failed on STAND-IN") as raised:
            profile(samples, BrokenDevice(**vars(device)), store)
        assert len(store.failures(device.info)) == 8
        for part in ("x0: f32[2,4]", "compile error", "NVRTC's log", "kernel.cu(", "__global__ void"):
            assert part in str(raised.value)
        # They may have been the machine's doing, so they are not held against a mended one.
        assert profile(samples[:1], device, store).measured == 1


@pytest.mark.slow
def test_a_gpu_that_stops_working_stops_the_run(device):
    broken = [op_by_op(cases.bias_relu("f32", 5, 4 * n)) for n in range(1, 10)]
    with LabelStore() as store:
        with pytest.raises(
            FusemineError, match=r"(?s)crash: CUDARuntimeError.*700.*Used \d+ registers.*4096 \+"
        ):
            profile([SWIGLU, *broken], SabotagedDevice(**vars(device)), store)
        assert len(store.labels(device.info)) == 1
