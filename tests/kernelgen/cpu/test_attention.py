import numpy as np
import pytest

from gpu_profiler.measure.verify import Verifier
from kernelgen.cpu.attention.schedule import tiling
from kernelgen.cpu.kernel import c_kernel
from kernelgen.lower.attention import attentions
from kernelgen.lower.group import can_lower
from opgraph.onnx_io.exporter import to_onnx
from tests.graphs import Builder
from tests.kernelgen.attention_groups import (
    LOWEST,
    WEIGHTS,
    attend,
    heads,
    mixed,
    random_attention,
    repeated,
    rotary,
    simple,
)
from tests.kernelgen.cpu.test_kernel import WIDTHS, with_lanes
from tests.kernelgen.fenced import FencedKernels
from tests.opgraph.onnx_runs import session
from tests.random_families import random_family_group
from tests.random_graphs import random_feeds


def built(make, **sizes):
    b = Builder()
    outputs = make(b)
    return b.group(*outputs if isinstance(outputs, list) else (), **sizes)


def joint(b):
    parts = b.op("Split", b.input(2, 21, 3 * 48), axis=2, sizes=(48, 48, 48))
    q, k, v = (b.op("Transpose", b.op("Reshape", x, shape=(2, 21, 2, 24)), perm=(0, 2, 1, 3)) for x in parts)
    b.op("Transpose", attend(b, q, k, v, "added", "guarded"), perm=(0, 2, 1, 3))


def decode(b):
    k, v = (
        b.op("Concat", b.input(1, 2, "P", 20), new, axis=2)
        for new in (rotary(b, heads(b, 1, 2, 1, 20)), heads(b, 1, 2, 1, 20))
    )
    q = rotary(b, heads(b, 1, 6, 1, 20))
    return [attend(b, q, repeated(b, k, 3), repeated(b, v, 3)), k, v]


def across(queries, keys, dtype="f32"):
    shapes = ((queries, 12), (12, keys), (keys, 16))

    def make(b):
        q, k, v = (b.input(1, 2, *shape, dtype=dtype) for shape in shapes)
        mixed(b, b.op("MatMul", q, k), v)

    return built(make)


def two_layouts(b):
    y = attend(b, *(b.input(1, 2, 9, 8) for _ in range(3)))
    return [y, b.op("Relu", y), b.op("Transpose", y, perm=(0, 2, 1, 3))]


def joined_queries(b):
    q = b.op("Concat", b.input(1, 2, 3, 8), b.input(1, 2, 20, 8), axis=2)
    attend(b, q, b.input(1, 2, 11, 8), b.input(1, 2, 11, 8), "added")


def constant_memory(b):
    weights = b.op("Softmax", b.op("MatMul", b.input(3, 10, 8), b.weight(8, 40)), axes=(2,))
    b.op("MatMul", weights, b.weight(40, 24))


def padded_and_reversed(b):
    k = b.op("Pad", b.input(1, 2, 30, 5), pads=(0, 0, 2, 1, 0, 0, 3, 2), value=0.5)
    v = b.op("Slice", b.input(1, 2, 35, 16), axes=(2,), starts=(34,), ends=(-1,), steps=(-1,))
    attend(b, b.input(1, 2, 18, 8), k, v, "padding")


# Each reaches a different path, at sizes that leave tails.
SHAPES = {
    "one block": simple(49, 49, 32, mask="added"),
    "several runs": simple(535, 700, 8, count=1, mask="padding"),
    "one query": simple(1, 333, 64, 136),
    "two queries": simple(2, 197, 21, 32, mask="chosen", weighting="guarded"),
    "few keys": simple(13, 7, 20, mask="padding"),
    "one key, one width": simple(5, 1, 3, 1),
    "two sweeps": simple(17, 650, weighting="general", is_spelled=True),
    "all at run time": simple("Q", "K", "D", "W", sizes={"Q": 19, "K": 300, "D": 9, "W": 35}, mask="added"),
    "joint projection": built(joint),
    "growing cache": built(decode, P=140),
    "keys across, in place": across(1, 400),
    "keys across, in halves": across(20, 75, "f16"),
    "two layouts": built(two_layouts),
    "constant keys and values": built(constant_memory),
    "padded keys, reversed values": built(padded_and_reversed),
    "joined queries": built(joined_queries),
}

KEYS = 700
MASKED = {name: simple(40, KEYS, count=1, mask="added", weighting=name) for name in WEIGHTS}


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    groups = [*SHAPES.values(), *MASKED.values()]
    return FencedKernels(groups, tmp_path_factory.mktemp("kernels"), with_lanes(8))


def check(kernels, group, seed=0):
    static = group.sized()
    verifier = Verifier(static, feeds=random_feeds(static, seed))
    status, whole = kernels.run(group, verifier.inputs)
    assert (status, verifier.mismatch(whole)) == (0, "")
    status, shared = kernels.run(group, verifier.inputs, parts=2 + seed % 6, at_end=False)
    assert status == 0
    for one, other in zip(whole, shared, strict=True):
        np.testing.assert_array_equal(one.astype(np.float32), other.astype(np.float32))


@pytest.mark.parametrize("name", SHAPES)
def test_each_path_matches_the_reference(kernels, name):
    check(kernels, SHAPES[name], seed=len(name))


def test_no_keys_give_zeros(kernels):
    group = SHAPES["all at run time"]
    sizes = {name: 0 if size == 300 else size for name, size in group.sizes.items()}
    feeds = random_feeds(group, 0, sizes)
    status, [output] = kernels.run(group, list(feeds.values()), sizes=sizes)
    assert status == 0 and output.size and not output.any()


def causal(mask, fill):
    mask[np.arange(KEYS) > 17 * np.arange(40)[:, None]] = fill


def put(array, where, value):
    array[where] = value


# Each alters the queries, the keys, the values or the mask. Blocks hold at most 512 keys.
SPECIALS = {
    "causal by -inf": lambda q, k, v, mask: causal(mask, -np.inf),
    "causal by the lowest float": lambda q, k, v, mask: causal(mask, LOWEST),
    "causal by too little to hide a key": lambda q, k, v, mask: causal(mask, -5),
    "row of -inf": lambda q, k, v, mask: put(mask, [3, 39], -np.inf),
    "every row -inf": lambda q, k, v, mask: put(mask, ..., -np.inf),
    "row of the lowest float": lambda q, k, v, mask: (causal(mask, LOWEST), put(mask, [0, 20], LOWEST)),
    "first blocks -inf": lambda q, k, v, mask: put(mask, np.s_[:, :690], -np.inf),
    "first blocks the lowest float": lambda q, k, v, mask: put(mask, np.s_[::2, :600], LOWEST),
    "score of +inf": lambda q, k, v, mask: put(mask, ([1, 2], [5, 699]), np.inf),
    "NaN among hidden scores": lambda q, k, v, mask: (causal(mask, -np.inf), put(mask, (1, 650), np.nan)),
    "NaN in a query": lambda q, k, v, mask: (causal(mask, -np.inf), put(q, (4, 2), np.nan)),
    "NaN in a hidden key": lambda q, k, v, mask: (causal(mask, -np.inf), put(k, (699, 15), np.nan)),
    "infinity in a hidden key": lambda q, k, v, mask: (causal(mask, LOWEST), put(k, (680, 0), np.inf)),
    "hidden key that outweighs its mask": lambda q, k, v, mask: (causal(mask, -1e4), put(k, (690, 1), 1e9)),
    "NaN in a hidden value": lambda q, k, v, mask: (causal(mask, -np.inf), put(v, (699, 3), np.nan)),
    "infinite values": lambda q, k, v, mask: (causal(mask, LOWEST), put(v, ([2, 600], [0, 1]), np.inf)),
    "infinite value in a void row": lambda q, k, v, mask: (
        put(mask, ([0, 1], [0, 699]), np.nan),
        put(mask, 2, -np.inf),
        put(v, ([1, 698], [4, 5]), np.inf),
    ),
}


@pytest.mark.parametrize("weighting", WEIGHTS)
def test_masks_and_special_values_give_what_onnx_runtime_gives(kernels, weighting):
    group = MASKED[weighting]
    assert tiling(attentions(group)[0], 8).skips == (weighting != "general")
    unfused = session(to_onnx(group))
    [first, second] = (node for node in group.nodes if node.op == "MatMul")
    [k, mask] = (node.inputs[-1] for node in group.nodes if node.op in ("Transpose", "Add"))
    for name, alter in SPECIALS.items():
        feeds = random_feeds(group, 1)
        alter(*(feeds[x].squeeze() for x in (first.inputs[0], k, second.inputs[1], mask)))
        [expected] = unfused.run(None, feeds)
        _, [output] = kernels.run(group, list(feeds.values()), parts=2)
        np.testing.assert_allclose(output, expected, rtol=1e-4, atol=1e-5, err_msg=name)


def test_only_scores_that_rise_with_the_dot_may_skip_keys():
    def skips(score):
        b = Builder()
        dots = b.op("MatMul", b.input(64, 8), b.input(8, 64))
        b.op("MatMul", b.op("Softmax", score(b, dots, b.input(64, 64)), axes=(1,)), b.input(64, 8))
        return tiling(attentions(b.group())[0], 8).skips

    assert skips(lambda b, dots, mask: b.op("Add", b.op("Div", dots, 3.0), mask))
    assert not skips(lambda b, dots, mask: b.op("Add", b.op("Mul", dots, -3.0), mask))
    assert not skips(lambda b, dots, mask: b.op("Sub", mask, dots))
    assert not skips(lambda b, dots, mask: b.op("Mul", dots, mask))
    assert not skips(lambda b, dots, mask: b.op("Add", b.op("Abs", dots), mask))


def test_scratch_does_not_grow_with_the_sequence():
    long, longer = (c_kernel(simple(n, n, 64), 8).scratch_bytes for n in (2048, 65536))
    assert long == longer < 1 << 20


def test_grouped_heads_share_their_keys():
    [one] = attentions(SHAPES["growing cache"])
    assert [[loop.extent for loop in loops] for loops in (one.batch, one.queries)] == [[2], [3]]
    assert (len(one.q), len(one.k), len(one.v)) == (2, 3, 2)


def test_weights_that_are_read_outside_have_no_kernel():
    b = Builder()
    p = b.op("Softmax", b.op("MatMul", b.input(9, 8), b.input(8, 9)), axes=(1,))
    y = b.op("MatMul", p, b.input(9, 8))
    assert can_lower(b.group(y))
    assert not can_lower(b.group(y, p))


@pytest.mark.slow
@pytest.mark.parametrize("lanes", WIDTHS)
def test_every_width_on_random_attention(lanes, tmp_path):
    seeds = range(100 * lanes, 100 * lanes + 10)
    groups = [random_attention(seed) for seed in seeds]
    groups += filter(can_lower, (random_family_group("attention", seed, seed % 2 == 0) for seed in seeds))
    groups += [] if lanes == 8 else SHAPES.values()
    kernels = FencedKernels(groups, tmp_path, with_lanes(lanes))
    for seed, group in enumerate(groups):
        check(kernels, group, seed)
