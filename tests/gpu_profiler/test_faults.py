"""Damaged caches, full disks and killed processes cost no label, and blame no sample."""

import ctypes
import os
import select
import signal
import subprocess
import sys

import pytest

from gpu_profiler.backends.cpu.compiler import find_compiler
from gpu_profiler.backends.registry import open_device
from gpu_profiler.labels.store import LabelStore
from gpu_profiler.profile import profile
from tests.fusemine.running import ROOT
from tests.gpu_profiler.labelled import chain

DAMAGE = {
    "emptied": lambda content: b"",
    "cut short": lambda content: content[: len(content) // 2],
    "changed": lambda content: content[:4096] + bytes(byte ^ 0x10 for byte in content[4096:]),
}


def python(code, *arguments, **options):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, **options)


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_library_is_built_again(tmp_path, damage):
    sources = ["int answer(void) { return 42; }"]
    library = find_compiler().build(sources, tmp_path)
    whole = library.read_bytes()
    library.write_bytes(DAMAGE[damage](whole))
    assert find_compiler().build(sources, tmp_path).read_bytes() == whole
    assert ctypes.CDLL(library).answer() == 42


@pytest.mark.slow
@pytest.mark.parametrize(
    ("files", "damage"),
    [("*.so", "cut short"), ("*.so", "changed"), ("*.sha256", "emptied"), ("*.kernel", "changed")],
)
def test_a_damaged_kernel_cache_costs_no_sample(tmp_path, damage, files):
    device, samples = open_device("cpu", 1, 0, tmp_path), [chain(64), chain(64, ["Neg"])]
    assert profile(samples, device, LabelStore()).measured == 2
    for file in list(tmp_path.rglob(files)):
        content = file.read_bytes()
        file.unlink()
        file.write_bytes(DAMAGE[damage](content))
    counts = profile(samples, device, LabelStore())
    assert (counts.measured, counts.failures) == (2, 0)


LIMITED = """
import pathlib, resource, sys
from gpu_profiler.backends.registry import open_device
from gpu_profiler.profile import profile
from gpu_profiler.labels.store import LabelStore
from gpu_profiler.measure.trial import trial_of
from hostutil.errors import FusemineError
from tests.gpu_profiler.labelled import chain

device, store = open_device("cpu", 1, 0, pathlib.Path(sys.argv[1])), LabelStore()
if sys.argv[3] == "timer":
    trial = trial_of(chain(64))
    device.compile([device.kernel(step.group) for step in (*trial.fused_steps, *trial.unfused_steps)], 300)
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[2]), resource.RLIM_INFINITY))
try:
    profile([chain(64)], device, store)
except FusemineError as error:
    print(error)
print(len(store.failures(device.info)), "failures")
"""


@pytest.mark.parametrize(
    ("file_bytes", "built"),
    [(8000, "timer"), pytest.param(100, "kernel", marks=pytest.mark.slow)],
)
def test_no_room_to_compile_is_no_fault_of_a_sample(tmp_path, file_bytes, built):
    said, _ = python(LIMITED, tmp_path, file_bytes, built).communicate()
    assert "cannot write the kernel cache: File" in said
    assert "0 failures" in said


COMPILING = """
import pathlib, sys
from hostutil.run_commands import run_all
run_all([["sh", "-c", "sleep 600 & echo $! > pid; wait"]], pathlib.Path(sys.argv[1]), 1, None)
"""


def test_a_compilers_passes_end_with_a_killed_run(tmp_path):
    os.mkfifo(tmp_path / "pid")
    with python(COMPILING, tmp_path) as parent:
        grandchild = os.pidfd_open(int((tmp_path / "pid").read_text()))
        parent.send_signal(signal.SIGKILL)
    assert select.select([grandchild], [], [], 30)[0] == [grandchild]
    os.close(grandchild)
