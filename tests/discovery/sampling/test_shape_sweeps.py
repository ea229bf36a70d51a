import numpy as np
import pytest

from discovery.mining.mine import structure_of
from discovery.sampling.shape_sweeps import KIB, SWEEPS, Resize, largest_bytes, swept
from gpu_profiler.backends.registry import backend_of
from opgraph.fusion.sample import Sample, op_by_op, sample_of
from opgraph.numpy_interpreter import evaluate
from opgraph.targets import TARGETS
from tests.graphs import Builder


def heads():
    b = Builder()
    biased = b.op("Add", b.input(1, 128, 768), b.input(768))
    b.op("Transpose", b.op("Reshape", biased, shape=(1, 128, 12, 64)), perm=(0, 2, 1, 3))
    return b.group()


def rotary():
    b = Builder()
    x = b.input(1, 32, 128, 64)
    low, high = (b.op("Slice", x, axes=(3,), starts=(at,), ends=(at + 32,), steps=(1,)) for at in (0, 32))
    b.op("Mul", b.op("Concat", b.op("Neg", high), low, axis=3), b.input(128, 64))
    return b.group()


def gates():
    b = Builder()
    left, right = b.op("Split", b.input(64, 1024), axis=1, sizes=(512, 512))
    b.op("Mul", b.op("Sigmoid", left), right)
    return b.group()


def repeated_keys():
    b = Builder()
    expanded = b.op("Expand", b.input(4, 1, 128, 64), shape=(4, 8, 128, 64))
    b.op("Mul", b.op("Reshape", expanded, shape=(32, 128, 64)), 0.125)
    return b.group()


def pooled_norm():
    b = Builder()
    normed = b.op("BatchNormalization", b.input(2, 64, 56, 56), *(b.input(64) for _ in range(4)))
    b.op("Add", b.op("ReduceMean", normed, axes=(2, 3), keepdims=0), b.input(64))
    return b.group()


def masked_scores():
    b = Builder()
    b.op("Softmax", b.op("Add", b.input(12, 128, 128), b.input(128, 128)), axes=(2,))
    return b.group()


GROUPS = [heads, rotary, gates, repeated_keys, pooled_norm, masked_scores]


def sweep_of(group, sweep):
    return swept(op_by_op(group), sweep, TARGETS["cpu"].limits)


@pytest.mark.parametrize("make", GROUPS)
@pytest.mark.parametrize("size", [32 * KIB, *backend_of("cpu").huge_bytes])
def test_a_sweep_reaches_its_size_and_keeps_the_structure(make, size):
    group = sweep_of(make(), Resize(size)).group
    assert size / 2 <= largest_bytes(group) <= size * 2
    assert structure_of(group) == structure_of(make())


def test_slices_move_with_their_axis():
    group = sweep_of(rotary(), Resize(64 * KIB, inner_extent=3)).group
    assert group.types[group.outputs[0]].shape[-1] == 6
    bounds = {(node.attrs["starts"], node.attrs["ends"]) for node in group.nodes if node.op == "Slice"}
    assert bounds == {((0,), (3,)), ((3,), (6,))}


def test_a_broadcast_sweep_makes_a_costly_producer_small():
    b = Builder()
    b.op("Mul", b.op("Exp", b.input(128, 512)), b.input(128, 512))
    sample = sample_of(b.graph(), [[0], [1]])
    results = [swept(sample, sweep, TARGETS["cpu"].limits) for sweep in SWEEPS if sweep.broadcast]
    assert {result.group.types["v0"].shape for result in results} == {(1, 512), (128, 1)}
    assert all(result.group.types["v1"].elements > result.group.types["v0"].elements for result in results)


def test_a_shared_input_cannot_be_broadcast():
    b = Builder()
    x = b.input(128, 512)
    b.op("Mul", b.op("Sigmoid", x), x)
    sample = sample_of(b.graph(), [[0], [1]])
    assert [swept(sample, sweep, TARGETS["cpu"].limits) for sweep in SWEEPS if sweep.broadcast] == [None] * 4


@pytest.mark.parametrize("make", GROUPS)
def test_every_sweep_is_a_sample_that_can_be_stored_and_run(make):
    samples = [sample for sweep in SWEEPS if (sample := sweep_of(make(), sweep))]
    assert len(samples) >= 6
    for sample in samples:
        assert Sample.from_json(sample.to_json()).key == sample.key
    group = min((sample.group for sample in samples), key=largest_bytes)
    inputs = {x: np.ones(group.types[x].extents, np.float32) for x in group.inputs}
    assert [r.shape for r in evaluate(group, inputs)] == [group.types[v].extents for v in group.outputs]
