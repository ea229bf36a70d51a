import pytest

from discovery.dataset.decision_kind import decision_kind_of
from discovery.sampling.family_sweeps import FAMILY_SWEEPS, Copies, Graft, Reach, sweeps_key
from discovery.sampling.shape_sweeps import KIB, Resize, swept
from featurize import features_of
from opgraph.fusion.sample import Sample, op_by_op, sample_of
from opgraph.targets import TARGETS
from tests.graphs import Builder
from tests.random_families import random_family_group

CPU = TARGETS["cpu"].limits


def projection():
    b = Builder()
    rows = b.op("Add", b.op("MatMul", b.input(1, 128, 768), b.weight(768, 768)), b.input(768))
    b.op("Transpose", b.op("Reshape", rows, shape=(1, 128, 12, 64)), perm=(0, 2, 1, 3))
    return op_by_op(b.group())


def attention():
    b = Builder()
    scores = b.op("Add", b.op("MatMul", b.input(12, 128, 64), b.input(12, 64, 128)), b.input(128, 128))
    b.op("MatMul", b.op("Softmax", scores, axes=(2,)), b.input(12, 128, 64))
    return sample_of(b.graph(), [[0], [1, 2], [3]])


def bags():
    b = Builder()
    b.op("ReduceSum", b.op("Gather", b.weight(1000, 64), b.input(32, 20, dtype="i64")), axes=(1,), keepdims=0)
    return op_by_op(b.group())


def convolution():
    b = Builder()
    made = b.op("Conv", b.input(1, 64, 28, 28), b.weight(128, 64, 1, 1), b.weight(128), strides=(2, 2))
    b.op("Add", made, b.input(1, 128, 14, 14))
    return op_by_op(b.group())


@pytest.mark.parametrize(
    ("make", "values"),
    [
        (projection, {"matmul_m": 1, "matmul_k": 96, "matmul_n": 384}),
        (attention, {"sequence_length": 7, "query_length": 1}),
        (bags, {"bag_size": 512, "row_width": 8}),
        (convolution, {"matmul_m": 784, "matmul_k": 512, "matmul_n": 32}),
    ],
)
def test_features_are_reached_and_the_decision_stays_the_same(make, values):
    sample = swept(make(), Reach(values), CPU)
    assert {name: features_of(sample)[name] for name in values} == values
    assert decision_kind_of(sample) == decision_kind_of(make())
    assert len(sample.group.constants) == len(make().group.constants)


def test_a_feature_that_the_sample_lacks_cannot_be_reached():
    assert swept(projection(), Reach({"bag_size": 4}), CPU) is None


def test_a_depthwise_conv_stays_depthwise():
    b = Builder()
    b.op("Relu", b.op("Conv", b.input(1, 96, 28, 28), b.weight(96, 1, 3, 3), group=96, pads=(1, 1, 1, 1)))
    features = features_of(swept(op_by_op(b.group()), Resize(32 * KIB), CPU))
    assert features["depthwise"] == 1 and features["elements"] * 4 < 64 * KIB


def test_copies_share_their_scalars_and_nothing_else():
    b = Builder()
    rate = b.input(1)
    for _ in range(2):
        b.op("Sub", b.input(4096), b.op("Mul", b.input(4096), rate))
    sample = swept(sample_of(b.graph(), [[0, 1], [2, 3]]), Copies(64, 1 * KIB), CPU)
    features = features_of(sample)
    assert (sample.group.family, features["siblings"], features["inputs"]) == ("horizontal", 64, 129)
    assert features["elements"] == 256


def test_a_graft_recomputes_only_where_windows_overlap():
    b = Builder()
    b.op("MaxPool", b.input(1, 16, 56, 56), kernel_shape=(2, 2), strides=(2, 2))
    apart, overlapping = (
        features_of(swept(op_by_op(b.group()), Graft(256 * KIB, "Exp", pool=pool), CPU))
        for pool in ((2, 2), (3, 1))
    )
    assert apart["recompute"] == 1 and overlapping["recompute"] > 8


@pytest.mark.parametrize("family", [family for family in FAMILY_SWEEPS if family != "depthwise"])
def test_every_sweep_of_a_random_group_can_be_stored(family):
    sources = [op_by_op(random_family_group(family, seed)) for seed in range(4)]
    samples = [new for old in sources for sweep in FAMILY_SWEEPS[family] if (new := swept(old, sweep, CPU))]
    assert len(samples) >= 8
    for sample in samples:
        assert sample.group.family == family
        assert Sample.from_json(sample.to_json()).key == sample.key


def test_a_depthwise_conv_is_swept_over_its_channels_and_keeps_its_window():
    b = Builder()
    b.op("Relu", b.op("Conv", b.input(1, 96, 28, 28), b.weight(96, 1, 3, 3), group=96, pads=(1, 1, 1, 1)))
    sample = op_by_op(b.group())
    results = [features_of(swept(sample, sweep, CPU)) for sweep in FAMILY_SWEEPS[sweeps_key(sample)]]
    assert {(each["depthwise"], each["window_size"]) for each in results} == {(1, 9)}
    assert {32, 1024} <= {each["matmul_batch"] for each in results}
