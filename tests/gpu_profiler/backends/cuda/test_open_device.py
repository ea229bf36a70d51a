"""A machine with an NVIDIA GPU gets the GPU, or an error that says what to install."""

import sys

import pytest

from gpu_profiler.backends.cuda import libraries, open_device
from gpu_profiler.backends.cuda.cupy_driver import NoGpu
from gpu_profiler.backends.cuda.driver import Driver, find_driver
from gpu_profiler.backends.registry import open_device as open_target
from gpu_profiler.backends.registry import pick_target
from tests.cuda_harness.standing_in import machine, stand_in

__all__ = ["machine", "stand_in"]


@pytest.mark.parametrize(
    ("version", "sms", "extra"),
    [
        (13000, (90,), "cuda"), (13010, (75, 120), "cuda"), (12020, (80,), "cuda12"),
        (13000, (70, 90), "cuda12"), (11080, (80,), ""), (12080, (61,), ""), (13000, (), ""),
    ],
)  # fmt: skip
def test_the_extra_suits_the_driver_and_the_gpu(machine, version, sms, extra):
    machine(version=version, sms=sms)
    assert find_driver() == Driver(version, 0, sms) and find_driver().extra == extra


def test_auto_is_the_cpu_only_without_a_gpu_or_with_a_hidden_one(machine, monkeypatch):
    for answers in ({}, {"error": 100, "sms": ()}):
        machine(**answers)
        assert pick_target("auto") == "cpu"
    machine(has_card=True, error=100, sms=())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert pick_target("auto") == "cpu"


@pytest.mark.parametrize(
    ("answers", "advice"),
    [
        ({}, "there is no CUDA driver.*install NVIDIA's driver"),
        ({"error": 803}, "error 803.*reboot"),
        ({"version": 11080}, r"only CUDA 11\.8.*525 or later"),
        ({"sms": (60,)}, "sm_60.*V100"),
        ({"version": 12040}, r"CuPy fails.*runs CUDA 12\.4: pip install '\.\[cuda12\]'"),
    ],
)
def test_a_gpu_that_cupy_cannot_reach_is_an_error(machine, stand_in, monkeypatch, tmp_path, answers, advice):
    machine(has_card=True, **answers)
    monkeypatch.setenv("STAND_IN_GPUS", "0")
    with pytest.raises(NoGpu, match=f"{advice}.*--target cpu"):
        open_target("auto", 1, 0, tmp_path)


def test_a_gpu_without_cupy_is_an_error(machine, monkeypatch, tmp_path):
    machine(version=13000)
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(NoGpu, match=r"CuPy cannot be imported.*pip install '\.\[cuda\]'"):
        open_target("auto", 1, 0, tmp_path)


@pytest.mark.parametrize(("missing", "words"), [("nvrtc", "NVRTC"), ("cublasLt", "cuBLAS")])
def test_a_missing_library_is_found_before_any_kernel_runs(machine, stand_in, tmp_path, missing, words):
    machine(version=13000)
    libraries.LOADED[missing] = None
    with pytest.raises(NoGpu, match=f"{words}.* was not found.*pip install"):
        open_target("auto", 1, 0, tmp_path)


def test_a_compiler_that_the_driver_or_the_gpu_cannot_use_is_an_error(
    machine, stand_in, monkeypatch, tmp_path
):
    machine(version=12080)
    monkeypatch.setattr(open_device, "nvrtc_version", lambda: (13, 0))
    stand_in.DRIVER_VERSION = 12080
    with pytest.raises(NoGpu, match=r"NVRTC is that of CUDA 13.*cuda12"):
        open_target("auto", 1, 0, tmp_path)
    stand_in.PROPERTIES.update(major=7, minor=1)
    with pytest.raises(NoGpu, match=r"cannot compile for .* sm_71"):
        open_target("auto", 1, 0, tmp_path)
