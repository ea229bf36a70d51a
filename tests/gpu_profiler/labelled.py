"""Small samples, and labels with made-up times, for the tests of the stored formats."""

from dataclasses import replace

from gpu_profiler.labels.label import DeviceInfo, KernelInfo, Label
from opgraph.fusion.sample import op_by_op
from tests.graphs import Builder

DEVICE = DeviceInfo("cpu", "Test CPU'; DROP TABLE labels; --", "abc123", 1)
VERSIONS = {"compiler": "cc 1", "runtime": "runtime 1", "timer": "1"}


def chain(elements=1024, ops=("Neg", "Abs")):
    b = Builder()
    value = b.input(elements)
    for op in ops:
        value = b.op(op, value)
    return op_by_op(b.group())


def label(elements=1024, **changes):
    made_up = Label(
        (1.0, 1.1, 1.0),
        (2.0, 2.1, 2.0),
        sample=chain(elements),
        device=DEVICE,
        fused_kernel=KernelInfo("f", {"registers": 32, "occupancy": 0.5}, "256 threads"),
        unfused_kernels=(KernelInfo("a"), KernelInfo("b")),
        versions=VERSIONS,
        generator="g",
        measured_at=100.0,
        fused_peak_bytes=8192,
        unfused_peak_bytes=12288,
    )
    return replace(made_up, **changes)
