from dataclasses import replace
from itertools import islice

import pytest

from discovery.mining.mine import Mined
from discovery.sampling.family_sweeps import Copies, Reach
from discovery.sampling.free_sizes import at_other_sizes
from discovery.sampling.queue import with_other_sizes
from discovery.sampling.shape_sweeps import KIB, SWEEPS, Resize, swept
from featurize import features_of
from gpu_profiler.labels.label import Origin
from opgraph.fusion.sample import Sample, op_by_op, sample_of
from opgraph.targets import TARGETS
from tests.graphs import Builder
from tests.random_graphs import random_group

CPU = TARGETS["cpu"].limits


def layer(activation="Relu"):
    b = Builder()
    b.op(activation, b.op("MatMul", b.input("batch", "tokens", 64), b.weight(64, 32)))
    return op_by_op(b.group(batch=1, tokens=128))


def test_other_sizes_span_decoding_and_long_prompts_with_one_kernel():
    others = list(at_other_sizes(layer()))
    rows = [features_of(sample)["matmul_m"] for sample in others]
    assert min(rows) <= 4 and max(rows) >= 512 and max(rows[:5]) > 16 * min(rows[:5])
    assert {sample.free for sample in others} == {layer().free}
    assert [x.group.types["x0"] for x in others] == [
        x.group.types["x0"] for x in at_other_sizes(layer("Tanh"))
    ]


def test_only_a_free_sample_is_followed_by_other_sizes_and_they_count_as_swept():
    free = Mined(layer(), (Origin("m", "a", 2, own_shapes=True),))
    fixed = replace(free, sample=Sample(layer().group, layer().parts))
    first, second, *others = with_other_sizes([fixed, free])
    assert (first, second) == (fixed, free)
    assert others and {mined.origins for mined in others} == {(Origin("m", "a", 2, own_shapes=False),)}


def test_a_sweep_leaves_free_sizes_free():
    wider = swept(layer(), Reach({"matmul_m": 7, "matmul_n": 256}), CPU)
    assert [str(each.types["v1"]) for each in (wider.free, wider.group)] == ["f32[n0,n1,256]", "f32[1,7,256]"]
    b = Builder()
    b.op("Neg", b.input("n", 8)), b.op("Exp", b.input("n", 8))
    siblings = sample_of(b.graph(), [[0], [1]])
    assert swept(siblings, Resize(4 * KIB), CPU).free and not swept(siblings, Copies(3, KIB), CPU).free


@pytest.mark.parametrize("seed", range(10))
def test_a_swept_sample_is_its_free_group_at_its_sizes(seed):
    sample = op_by_op(random_group(seed, dynamic=True))
    others = [*islice(at_other_sizes(sample), 3), *(swept(sample, sweep, CPU) for sweep in SWEEPS[:6])]
    for other in filter(None, others):
        assert other.shipped.as_sampled() == other.group
        assert Sample.from_json(other.to_json()) == other
