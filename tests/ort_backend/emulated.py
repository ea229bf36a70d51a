"""Runs models in ONNX Runtime on a CPU that qemu emulates."""

import os
import platform
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.ort_backend.applied import session_of

needs_qemu = pytest.mark.skipif(
    not shutil.which("qemu-x86_64") or platform.machine() != "x86_64", reason="needs qemu-user on x86-64"
)

_SCRIPT = """
import os, sys, numpy, onnxruntime
os.dup2(1, 2)
feeds, wanted = dict(numpy.load(sys.argv[1])), numpy.load(sys.argv[2]).values()
for model, library in zip(sys.argv[3::2], sys.argv[4::2]):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    try:
        if library:
            options.register_custom_ops_library(library)
        pairs = zip(onnxruntime.InferenceSession(model, options).run(None, feeds), wanted)
        outcome = "right" if all(numpy.allclose(*pair, atol=1e-4) for pair in pairs) else "wrong"
    except Exception as error:
        outcome = " ".join(str(error).split())
    print("outcome:", outcome, flush=True)
"""


def emulate(cpu, folder, original, feeds, *loads):
    """What becomes of each pair of model and library. Portable kernels add their instruction set."""
    np.savez(folder / "feeds.npz", **feeds)
    np.savez(folder / "wanted.npz", *session_of(original).run(None, feeds))
    files = [folder / "feeds.npz", folder / "wanted.npz", *(file or "" for load in loads for file in load)]
    command = ["qemu-x86_64", "-cpu", cpu, sys.executable, "-c", _SCRIPT, *files]
    # A core type that was chosen for the host would make NumPy's OpenBLAS crash on an older CPU.
    env = {name: value for name, value in os.environ.items() if name != "OPENBLAS_CORETYPE"}
    done = subprocess.run(
        command, capture_output=True, text=True, check=True, env=env | {"FUSEMINE_TRACE": "1"}
    )
    outcomes, isas = [], set()
    for line in done.stdout.splitlines():
        isas.update(line.split("runs as a kernel for ")[1:])
        if line.startswith("outcome: "):
            outcomes.append(" with ".join([line.removeprefix("outcome: "), *sorted(isas)]))
            isas.clear()
    return outcomes
