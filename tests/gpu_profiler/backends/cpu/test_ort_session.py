"""Samples in which ONNX Runtime's own ops take part."""

from dataclasses import replace

import numpy as np
import pytest

from gpu_profiler.backends.cpu import ort_session
from gpu_profiler.backends.cpu.cache_cooling import cooling_for
from gpu_profiler.backends.cpu.ort_ops import vendor_ops
from gpu_profiler.backends.registry import open_device
from gpu_profiler.labels.label import VENDOR_KERNEL
from gpu_profiler.measure.batches import LABELLING
from gpu_profiler.measure.device import VendorCall
from gpu_profiler.measure.guarded_buffers import HostMemory
from gpu_profiler.measure.measure import Job, Measurement, Refusal, run_job
from gpu_profiler.measure.trial import Trial, trial_of
from gpu_profiler.measure.verify import Verifier
from gpu_profiler.profile import run_trials
from hostutil.cores import usable_cores
from opgraph.fusion.sample import op_by_op
from opgraph.numpy_interpreter import evaluate
from ort_backend.sessions import nchwc_block
from tests.graphs import Builder


@pytest.fixture(scope="module")
def cache_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("kernels")


def measured(trial, cache_dir, threads=1):
    device = open_device("cpu", threads, 0, cache_dir)
    steps = [step for step in (*trial.fused_steps, *trial.unfused_steps) if not step.is_vendors(device)]
    kernels = {step.group.key: device.kernel(step.group) for step in steps}
    assert not device.compile(list(kernels.values()), 60)
    outcome = run_job(Job(trial, kernels), device)
    assert isinstance(outcome, Measurement), outcome
    return outcome


def vendors(kernels):
    return [kernel == VENDOR_KERNEL for kernel in kernels]


def layer(m=9, k=40, n=21, dtype="f32"):
    b = Builder()
    product = b.op("MatMul", b.op("Neg", b.input(m, k, dtype=dtype)), b.weight(k, n, dtype=dtype))
    b.op("Relu", product)
    return b.group()


def normed_conv(then=None):
    b = Builder()
    conv = b.op("Conv", b.input(1, 16, 6, 6), b.weight(20, 16, 3, 3), pads=(1, 1, 1, 1))
    normed = b.op("BatchNormalization", conv, *(b.weight(20) for _ in range(4)))
    if then:
        b.op(then, normed)
    return b.group()


def plans(group):
    """Both sides op by op, so that nothing waits for a matmul kernel to compile."""
    return Trial(group, op_by_op(group).parts, op_by_op(group).parts)


@pytest.mark.parametrize("dtype", ["f32", "f16"])
def test_the_vendors_matmul_runs_between_our_kernels(dtype, cache_dir):
    result = measured(trial_of(op_by_op(layer(dtype=dtype))), cache_dir)
    assert vendors(result.fused_kernels) == [False]
    assert vendors(result.unfused_kernels) == [False, True, False]
    assert result.timing.subtracted_us > 0


@pytest.mark.parametrize("threads", range(1, min(2, usable_cores()) + 1))
def test_the_clock_runs_while_the_vendors_op_does(threads, cache_dir):
    short, long = (measured(plans(layer(64, 64, n)), cache_dir, threads).timing for n in (16, 4096))
    multiply_adds_a_us = 1e6
    assert long.unfused_us > max(8 * short.unfused_us, 64 * 64 * 4096 / multiply_adds_a_us)


def test_independent_parts_each_pay_for_a_node(cache_dir, monkeypatch):
    models, real = [], ort_session.session_of
    monkeypatch.setattr(ort_session, "session_of", lambda model, to: models.append(model) or real(model, to))
    b = Builder()
    for _ in range(32):
        b.op("Neg", b.input(8))
    timing = measured(trial_of(op_by_op(b.group())), cache_dir).timing
    least_node_us = 0.03
    assert timing.unfused_us > 32 * least_node_us
    assert timing.subtracted_us == 0
    fused, unfused = ([len(node.input) for node in model.graph.node if node.input] for model in models)
    assert set(fused) == {32}
    assert unfused == [1] * 32 * len(fused)


def test_a_fold_is_the_vendors_convolution_alone(cache_dir):
    result = measured(trial_of(op_by_op(normed_conv())), cache_dir)
    assert (vendors(result.fused_kernels), vendors(result.unfused_kernels)) == ([True], [True, False])
    assert result.fused_peak_bytes == 4 * (16 * 36 + 20 * 16 * 9 + 20 + 20 * 36)


def test_a_part_that_folds_is_timed_as_folded(cache_dir):
    group = normed_conv("Relu")
    result = measured(Trial(group, op_by_op(group).parts, ((0, 1), (2,))), cache_dir)
    assert vendors(result.unfused_kernels) == [True, False]


@pytest.mark.skipif(not nchwc_block(), reason="ONNX Runtime has no blocked layout on this CPU")
def test_a_plain_convolution_is_blocked_and_its_reorders_are_set_apart():
    conv = op_by_op(normed_conv()).part_cuts[0].group
    ops = vendor_ops(conv, {name: np.ones(conv.types[name].extents, np.float32) for name in conv.constants})
    spelled = [
        [f"{n.domain}.{n.op_type}" for n in nodes] for nodes in (ops.entering, ops.working, ops.leaving)
    ]
    assert spelled == [[f"com.microsoft.nchwc.{op}"] for op in ("ReorderInput", "Conv", "ReorderOutput")]


def test_a_whole_group_runs_in_the_stock_runtime(cache_dir):
    group = normed_conv("Relu")
    result = measured(replace(plans(group), unfused=()), cache_dir)
    assert vendors(result.unfused_kernels) == [True]


def test_a_gather_gets_valid_indices_from_both_ends(cache_dir):
    b = Builder()
    b.op("ReduceSum", b.op("Gather", b.input(300, 24), b.input(5, 7, dtype="i64"), axis=0), axes=(1,))
    indices = Verifier(b.group()).inputs[1]
    assert -300 <= indices.min() < 0
    assert indices.max() == 299
    assert vendors(measured(plans(b.group()), cache_dir).unfused_kernels) == [True, False]


def test_only_weights_of_some_size_are_cooled_and_all_else_is_warmed():
    memory = HostMemory(np.zeros(1, np.uint8))

    def cooling(n):
        matmul = op_by_op(layer(8, 128, n)).part_cuts[1].group
        return cooling_for([VendorCall(matmul, (0, 1 << 20, 2 << 20))], memory)

    assert cooling(16) is None
    assert [nbytes for _, nbytes in cooling(256).warm] == [4 * 8 * 256, 4 * 8 * 128]


def test_a_huge_matmul_is_refused_before_it_is_generated(cache_dir):
    side = round(LABELLING.work ** (1 / 3)) + 1
    [outcome] = run_trials([plans(layer(side, side, side))], open_device("cpu", 1, 0, cache_dir))
    assert outcome == Refusal(outcome.reason, too_large=True)


@pytest.mark.parametrize("terms", [7, 768, 16384])
def test_a_dot_may_be_summed_one_by_one_but_may_not_lose_a_term(terms):
    group = layer(16, terms, 64)
    verifier = Verifier(group)
    x, w = verifier.inputs
    total = np.zeros((16, 64), np.float32)
    for at in range(terms):
        total -= x[:, at, None] * w[at]
    assert 0.5 < total.std() < 2
    assert not verifier.mismatch([np.maximum(total, 0)])
    short = w.copy()
    short[-1, -1] = 0
    [wrong] = evaluate(group, dict(zip(group.inputs, (x, short), strict=True)))
    assert verifier.mismatch([wrong.astype(np.float32)])
