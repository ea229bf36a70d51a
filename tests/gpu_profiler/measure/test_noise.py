import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace

import pytest

from gpu_profiler.backends.registry import open_device
from gpu_profiler.labels.label import NOISY, Timing
from gpu_profiler.labels.store import LabelStore
from gpu_profiler.measure.noise import unsteadiness
from gpu_profiler.measure.remeasure import Remeasurements, Repeats
from gpu_profiler.profile import profile
from tests.gpu_profiler.labelled import chain, label


@contextmanager
def one_core_shared_with_a_busy_process():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    with subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"]) as hog:
        try:
            yield
        finally:
            hog.kill()
            os.sched_setaffinity(0, cores)


@pytest.mark.slow
def test_labels_beside_a_busy_process_are_measured_again_and_marked(tmp_path):
    device, store = open_device("cpu", 1, 0, tmp_path), LabelStore()
    with one_core_shared_with_a_busy_process():
        counts = profile([chain(n << 20) for n in (2, 3, 4)], device, store)
    assert counts.measured == 3
    assert counts.remeasured >= len(store.noisy_keys(device.info)) > 0


def test_a_later_run_measures_a_marked_label_again_and_keeps_the_calmer(tmp_path):
    device, store = open_device("cpu", 1, 0, tmp_path), LabelStore()
    samples = [chain(64), chain(65)]
    profile(samples, device, store)
    marked, calm = (
        replace(store.label(device.info, sample.key), disturbance=disturbance)
        for sample, disturbance in zip(samples, (1e9, 0.0), strict=True)
    )
    store.add(marked)
    store.add(calm)
    counts = profile(samples, device, store)
    assert (counts.measured, counts.reused, counts.remeasured) == (0, 2, 1)
    assert store.label(device.info, marked.sample.key).disturbance < marked.disturbance
    assert store.label(device.info, calm.sample.key) == calm


@pytest.mark.parametrize(("disturbance", "looks"), [(2 * NOISY, 8), (0.0, 100)])
def test_second_looks_go_on_only_while_they_help(disturbance, looks):
    remeasurements, taken = Remeasurements(), 0
    for elements in range(1, 101):
        remeasurements.note(label(elements, disturbance=1.0))
    assert not remeasurements.are_due
    remeasurements.use_spare_time()
    for sample in remeasurements.due():
        remeasurements.note(label(sample=sample, disturbance=disturbance))
        taken += 1
    assert taken == looks


def test_calm_new_labels_earn_second_looks():
    remeasurements = Remeasurements()
    for elements, disturbance in enumerate((1.0, 0.0, 0.0), start=1):
        remeasurements.note(label(elements, disturbance=disturbance))
    assert list(remeasurements.due()) == [chain(1)]


def test_a_gpu_is_disturbed_if_most_rounds_of_both_sides_are_slow():
    steady, slowed = (1.0, 1.01, 9.0), (1.0, 2.0, 3.0)
    assert unsteadiness(Timing(steady, slowed)) < NOISY < unsteadiness(Timing(slowed, slowed))


@pytest.mark.parametrize(
    ("speedups", "verdict"),
    [
        ((1.5,), "win"),
        ((0.8,), "loss"),
        ((1.001, 1.001), "tie"),
        ((1.04, 1.016, 1.016, 1.016, 1.016), "tie"),
        ((1.031,) * 8, "win"),
    ],
)
def test_a_close_label_pools_timings_until_it_is_clear(speedups, verdict):
    repeats = Repeats()
    for at, speedup in enumerate(speedups):
        assert list(repeats.due()) == [chain()] * (at > 0)
        pooled = repeats.pooled(label(fused_rounds_us=(1.0,) * 9, unfused_rounds_us=(speedup,) * 9))
    assert (pooled.verdict, len(pooled.fused_rounds_us)) == (verdict, 9 * len(speedups))
    assert not repeats.are_due


def test_a_disturbed_timing_is_not_pooled():
    repeats, close = Repeats(), label(unfused_rounds_us=(1.03, 1.13, 1.03))
    assert repeats.pooled(close) == repeats.pooled(label(disturbance=1.0)) == close
