import fcntl
import os
import select
import signal
import subprocess
import sys
import tempfile
import threading
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
import pytest

from gpu_profiler.backends.cpu.run_numpy import run_c_kernel
from gpu_profiler.backends.cuda.driver import has_gpu
from gpu_profiler.backends.registry import open_device
from gpu_profiler.labels.label import VENDOR_KERNEL, KernelInfo
from gpu_profiler.labels.store import LabelStore
from gpu_profiler.measure import batches
from gpu_profiler.measure.baselines import Baselines
from gpu_profiler.measure.device import KernelFault
from gpu_profiler.measure.measure import Job, Refusal, run_job
from gpu_profiler.measure.timer_lock import timer_lock
from gpu_profiler.measure.trial import Trial, trial_of
from gpu_profiler.profile import Counts, compare_plans, measure, profile, run_trials
from hostutil.cores import usable_cores
from hostutil.errors import FusemineError
from opgraph.files.read_model import read_model
from opgraph.fusion.sample import Sample, library_parts, op_by_op, sample_of
from opgraph.onnx_io.exporter import to_onnx
from opgraph.onnx_io.importer import import_model
from tests.gpu_profiler.faulty_device import LENGTHS, faulty_device
from tests.gpu_profiler.labelled import chain
from tests.graphs import Builder


@pytest.fixture(scope="module")
def cache_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("kernels")


@pytest.fixture
def cpu(cache_dir):
    return open_device("cpu", 1, 0, cache_dir)


@pytest.fixture
def store():
    with LabelStore() as store:
        yield store


def untimed(counts):
    return replace(counts, elapsed_s=0)


def test_labels_are_made_once_and_again_only_when_stale(cpu, store):
    samples = [chain(n) for n in (64, 65, 66, 67)]
    seen = []
    assert untimed(profile(samples * 2, cpu, store, progress=seen.append)) == Counts(measured=4)
    assert [counts.measured for counts in seen] == [1, 2, 3, 4]
    # A loaded machine would mark them, and they would be measured again for that.
    labels = [replace(store.label(cpu.info, sample.key), disturbance=0.0) for sample in samples]
    assert labels[0].versions.keys() == {"compiler", "runtime", "timer"}
    assert len({kernel.hash for kernel in (labels[0].fused_kernel, *labels[0].unfused_kernels)}) == 3

    store.add(labels[0])
    store.add(replace(labels[1], generator="another, with the same kernels"))
    store.add(replace(labels[2], generator="another", unfused_kernels=(KernelInfo("old"),) * 2))
    store.add(replace(labels[3], versions={**labels[3].versions, "compiler": "older"}))
    assert untimed(profile(samples, cpu, store)) == Counts(measured=2, reused=2)
    assert [store.label(cpu.info, s.key) == old for s, old in zip(samples, labels, strict=True)] == [
        1,
        1,
        0,
        0,
    ]


def test_an_unforeseen_error_is_named_in_the_first_line_of_its_failure(cpu):
    b = Builder()
    b.op("Gather", b.input(8, 4), b.op("Add", b.input(16, dtype="i64"), 1000))
    singles = op_by_op(b.group()).parts
    (fault,) = run_trials([Trial(b.group(), singles, singles)], cpu)
    cause, _, rest = fault.message.partition("\n")
    assert "out of bounds" in cause
    assert "Traceback" in rest


@pytest.mark.slow
def test_each_fault_costs_one_sample_and_is_no_label(cache_dir, store):
    device = faulty_device(cache_dir)
    samples = [chain(n) for name, n in LENGTHS.items() if name != "hang"] + [chain(1 << 34), chain(64)]
    expected = Counts(measured=1, failures=7, unsupported=1, too_large=1)
    assert untimed(profile(samples, device, store)) == expected
    assert [label.sample for label in store.labels(device.info)] == [chain(64)]
    failures = {failure.sample.key: failure for failure in store.failures(device.info)}
    for name, kind, message in [
        ("short", "mismatch", "the fused side: 1 of 101 elements"),
        ("long", "mismatch", "wrote outside buffer 1"),
        ("scribbler", "mismatch", "wrote to input 0"),
        ("crash", "crash", ""),
        ("syntax", "compile_error", "not C"),
        ("generator", "compile_error", "a slip"),
        ("hungry", "out_of_memory", ""),
    ]:
        assert failures[chain(LENGTHS[name]).key].kind == kind
        assert message in failures[chain(LENGTHS[name]).key].message
    lasting = [chain(LENGTHS[name]) for name in ("short", "syntax")]
    assert profile(lasting, replace(device, faulty_ops=0), store).failures == 2


def test_the_unfused_side_is_verified_too(cache_dir):
    with pytest.raises(KernelFault, match="mismatch: the unfused side"):
        measure(chain(LENGTHS["short"]), faulty_device(cache_dir, faulty_ops=1))


@pytest.mark.slow
def test_a_hang_costs_one_sample(cache_dir, store, monkeypatch):
    monkeypatch.setattr(batches, "HANG_S", 5)
    device = faulty_device(cache_dir)
    assert untimed(profile([chain(LENGTHS["hang"]), chain(64)], device, store)) == Counts(1, failures=1)
    assert store.failures(device.info)[0].kind == "hang"


def test_the_budget_ends_endless_work_and_blames_no_sample(cache_dir, store):
    samples = (chain(n) for n in count(LENGTHS["hang"], 1000))
    assert untimed(profile(samples, faulty_device(cache_dir), store, budget_s=2)) == Counts()


@pytest.mark.slow
def test_compiling_overlaps_timing_on_a_gpu(cpu, store, monkeypatch):
    """The batches of a CUDA device, on the only device that CI has."""
    monkeypatch.setattr(type(cpu), "lock_name", "gpu")
    measured_when_taken = []

    def samples():
        for n in range(64, 74):
            measured_when_taken.append(sum(store.devices().values()))
            yield chain(n)

    assert profile(samples(), cpu, store).measured == 10
    assert measured_when_taken == [0] * 10


def test_a_tiny_single_op_is_timed_against_the_runtime_less_its_call(cpu):
    label = measure(chain(64, ["Neg"]), cpu)
    assert label.unfused_kernels == (VENDOR_KERNEL,)
    assert label.noise * label.fused_us >= label.subtracted_us * 0.999 > 0


def test_a_runtime_op_that_is_wrong_is_no_baseline_and_no_failure(cache_dir, monkeypatch):
    sample, other = chain(64, ["Neg"]), chain(64, ["Abs"])
    monkeypatch.setattr("opgraph.onnx_io.exporter.to_onnx", lambda group: to_onnx(other.group))
    device = open_device("cpu", 1, 0, cache_dir)
    kernels = {sample.group.key: device.kernel(sample.group)}
    assert not device.compile(list(kernels.values()), 60)
    outcome = run_job(Job(trial_of(sample), kernels), device)
    assert isinstance(outcome, Refusal)
    assert "too inexact" in outcome.reason


@pytest.mark.skipif(usable_cores() < 2, reason="needs two cores")
def test_two_plans_are_verified_and_timed_on_two_threads(cache_dir):
    b = Builder()
    x = b.op("Reshape", b.op("Mul", b.input(64, 4, 128), b.input(128)), shape=(256, 128))
    b.op("Add", b.op("Softmax", x, axes=(1,)), x)
    group = b.group()
    singles = op_by_op(group).parts
    trial = Trial(group, (singles[0] + singles[1], singles[2]), singles)
    [timing] = compare_plans([trial], open_device("cpu", 2, 0, cache_dir))
    assert len(timing.fused_rounds_us) == len(timing.unfused_rounds_us) >= 5


def test_a_kernel_runs_on_arrays_of_any_size(cache_dir):
    b = Builder()
    b.op("Sub", b.input("N", 5), b.input(5))
    for rows, parts in [(1, 1), (37, 3)]:
        x, y = np.arange(rows * 5, dtype=np.float32).reshape(rows, 5), np.ones(5, np.float32)
        assert np.array_equal(run_c_kernel(b.group(), [x, y], cache_dir, parts)[0], x - y)
    with pytest.raises(ValueError, match="x1 should be f32"):
        run_c_kernel(b.group(), [x, y[:4]], cache_dir)


@pytest.mark.parametrize(
    ("target", "threads", "complaint"),
    [("cpu", 10_000, "--threads"), ("cpu", 0, "--threads"), ("tpu", 1, "cpu")],
)
def test_an_impossible_device_is_an_error(cache_dir, target, threads, complaint):
    with pytest.raises(FusemineError, match=complaint):
        open_device(target, threads, 0, cache_dir)


@pytest.mark.skipif(has_gpu(), reason="needs a machine without a GPU")
def test_without_a_gpu_only_auto_takes_the_cpu(cache_dir):
    assert open_device("auto", 1, 0, cache_dir).info.target == "cpu"
    with pytest.raises(FusemineError):
        open_device("cuda", 1, 0, cache_dir)


def test_a_second_timer_waits_for_the_first(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with (tmp_path / "fusemine-device.lock").open("w") as other:
        fcntl.flock(other, fcntl.LOCK_EX)
        threading.Timer(0.2, other.close).start()
        with timer_lock("device") as waited_s:
            assert other.closed
            assert waited_s > 0


UNGUARDED_SCRIPT = """
import os, pathlib, sys
from gpu_profiler.profile import profile
from gpu_profiler.labels.store import LabelStore
from tests.gpu_profiler.faulty_device import LENGTHS, faulty_device
from tests.gpu_profiler.labelled import chain

def children(counts):
    print(pathlib.Path(f"/proc/self/task/{os.getpid()}/children").read_text(), flush=True)

try:
    device, store = faulty_device(pathlib.Path(sys.argv[1])), LabelStore(pathlib.Path(sys.argv[2]))
    profile([chain(64), chain(LENGTHS["hang"])], device, store, progress=children)
except KeyboardInterrupt:
    sys.exit(130)
"""


@pytest.mark.parametrize("ending", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)])
def test_an_interrupt_keeps_the_labels_and_leaves_no_process(cache_dir, tmp_path, ending):
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    with subprocess.Popen(
        [sys.executable, tmp_path / "script.py", cache_dir, tmp_path / "db"],
        env={**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as parent:
        child = os.pidfd_open(int(parent.stdout.readline()))
        os.killpg(parent.pid, ending)
        assert parent.communicate() == (b"", b"")
    assert select.select([child], [], [], 20)[0] == [child]
    os.close(child)
    with LabelStore(tmp_path / "db") as store:
        assert list(store.devices().values()) == [1]


def test_one_kernel_of_run_time_size_on_each_side_serves_every_size(cpu, store, tmp_path):
    path = tmp_path / "m.onnxtxt"
    path.write_text("""<ir_version: 8, opset_import: ["" : 18]>
        g (float[n,m,8] x, float[n,m,2,4] z) => (float[n,m,2,4] y) {
            a = Exp(x) s = Shape(z) r = Reshape(a, s) y = Softmax(r)
        }""")
    graph = import_model(read_model(path), symbolic=True).graph
    free = sample_of(graph, [[at] for at in graph.working_nodes if not graph.nodes[at].opaque])
    assert free.free.size_operands
    samples = [Sample.of(free.free.deciding_for({"n0": n, "n1": 3}), free.parts) for n in (1, 7, 40)]
    twin = Sample(samples[0].group, free.parts)
    assert profile([*samples, twin], cpu, store).measured == 4
    labels = [store.label(cpu.info, sample.key) for sample in (*samples, twin)]
    *shared, fixed = [(label.fused_kernel, *label.unfused_kernels) for label in labels]
    assert len({tuple(kernel.hash for kernel in kernels) for kernels in shared}) == 1
    assert shared[0][0].hash == cpu.kernel(free.free).hash
    assert all(ours.hash != twins.hash for ours, twins in zip(shared[0], fixed, strict=True))


def gather_then_relu():
    b = Builder()
    b.op("Relu", b.op("Gather", b.input(50, 16), b.input(20, dtype="i64"), axis=0))
    merge = op_by_op(b.group())
    return merge, library_parts(merge)[0]


@pytest.mark.parametrize("ours_us", [1.0, 100.0])
def test_a_lone_library_op_of_the_baseline_runs_as_the_quicker_kernel(cpu, store, ours_us):
    merge, lone = gather_then_relu()
    timed = replace(measure(lone, cpu), fused_rounds_us=(ours_us,) * 5, unfused_rounds_us=(10.0,) * 5)
    store.add(replace(timed, disturbance=0.0))
    profile([lone, merge], cpu, store)
    label = store.label(cpu.info, merge.key)
    assert (label.unfused_kernels[0].hash == lone_hash(timed, ours_us < 10)) and len(
        label.unfused_kernels
    ) == 2
    store.add(replace(label, generator="another, with the same kernels", disturbance=0.0))
    assert untimed(profile([merge], cpu, store)) == Counts(reused=1)


def lone_hash(label, is_ours):
    return (label.fused_kernel if is_ours else VENDOR_KERNEL).hash


def test_a_merge_waits_for_the_label_of_its_library_op(cpu, store):
    merge, lone = gather_then_relu()
    baselines = Baselines(store, cpu.info)
    baselines.ask(lone)
    baselines.ask(merge)
    assert list(baselines.due()) == [lone] and not baselines.are_due
    baselines.settle(lone)
    assert list(baselines.due()) == [merge]
    assert untimed(profile([lone, merge], cpu, store)) == Counts(measured=2)
