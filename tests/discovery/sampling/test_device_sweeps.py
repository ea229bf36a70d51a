from collections import Counter
from itertools import islice

import numpy as np
import pytest

from discovery.sampling.device_sweeps import Rescale, retyped
from discovery.sampling.queue import in_order
from discovery.sampling.shape_sweeps import KIB, MIB, largest_bytes
from featurize import features_of
from fusemine.gpu_check import family_cases
from gpu_profiler.measure.periodic import period_of
from opgraph.fusion.sample import op_by_op
from tests.discovery.made_up import mining_of
from tests.graphs import Builder


def test_a_gpus_queue_spans_its_sizes_in_each_float_type():
    queue = list(islice(in_order(mining_of("lstm", "dlrm", "unet_block", target="cuda")), 600))
    features = [features_of(mined.sample) for mined in queue]
    dtypes = Counter(each["dtype"] for each in features)
    for dtype in ("f32", "f16", "bf16"):
        sizes = [
            largest_bytes(m.sample.group) for m, f in zip(queue, features, strict=True) if f["dtype"] == dtype
        ]
        assert dtypes[dtype] > 150 and min(sizes) <= 4 * KIB and max(sizes) >= 400 * MIB
    beyond_l2 = [m.sample.group for m, f in zip(queue, features, strict=True) if f["working_set"] > 50 * MIB]
    assert len(beyond_l2) > 120 and sum(bool(period_of(group)) for group in beyond_l2) > len(beyond_l2) / 2
    assert sum(any(origin.own_shapes for origin in mined.origins) for mined in queue) > 100


@pytest.mark.parametrize(
    ("group", "grown"),
    [
        (family_cases.conv_relu("f32", (1, 64, 32, 32), (64, 64, 3, 3)), (256, 64, 32, 32)),
        (family_cases.matmul_gelu("f32", 128, 1024, 256), (16384, 1024)),
        (family_cases.attention("f32", 4, 128, 128, 32), (1024, 128, 32)),
    ],
)
def test_a_product_grows_by_its_batch(group, grown):
    swept = Rescale("bf16", 32 * MIB)(op_by_op(group)).group
    assert str(swept.types[swept.outputs[0]]) == f"bf16[{','.join(map(str, grown))}]"


def test_a_mask_stays_finite_and_a_cast_follows():
    b = Builder()
    b.op("Mul", b.op("Cast", b.input(4, dtype="i64"), to="f32"), -3e38)
    group = retyped(b.group(), "f16")
    assert {tensor.dtype for tensor in group.types.values()} == {"i64", "f16"}
    assert list(group.literals.values()) == [np.finfo(np.float16).min]
