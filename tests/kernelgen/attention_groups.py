"""Attention as models spell it, from parts that a test can combine."""

import random

import numpy as np

from tests.graphs import Builder

LOWEST = float(np.finfo(np.float32).min)


def heads(b, batch, count, length, depth, dtype="f32"):
    return b.op("Transpose", b.input(batch, length, count, depth, dtype=dtype), perm=(0, 2, 1, 3))


def rotary(b, x):
    *_, length, depth = b.types[x].shape
    low, high = b.op("Split", x, axis=3, sizes=(depth // 2, depth - depth // 2))
    cos, sin = (b.input(length, depth, dtype=b.types[x].dtype) for _ in range(2))
    return b.op("Add", b.op("Mul", x, cos), b.op("Mul", b.op("Concat", b.op("Neg", high), low, axis=3), sin))


def repeated(b, x, times):
    """Each head `times` over, as grouped heads are."""
    expanded = b.op("Expand", b.op("Unsqueeze", x, axes=(2,)), shape=(1, 1, times, 1, 1))
    _, count, _, depth = b.types[x].shape
    return b.op("Reshape", expanded, shape=(0, count * times, -1, depth))


def spelled_softmax(b, x):
    e = b.op("Exp", b.op("Sub", x, b.op("ReduceMax", x, axes=(3,))))
    return b.op("Div", e, b.op("ReduceSum", e, axes=(3,)))


def _mask_shape(b, scores):
    return b.types[scores].shape[-2:]


MASKS = {
    "none": lambda b, s: s,
    "added": lambda b, s: b.op("Add", s, b.input(*_mask_shape(b, s), dtype=b.types[s].dtype)),
    "padding": lambda b, s: b.op("Add", s, b.input(b.types[s].shape[-1], dtype=b.types[s].dtype)),
    "chosen": lambda b, s: b.op("Where", b.input(*_mask_shape(b, s), dtype="bool"), s, -np.inf),
    "capped": lambda b, s: b.op("Mul", b.op("Tanh", s), 5.0),
}
WEIGHTS = {
    "plain": lambda b, p: p,
    "guarded": lambda b, p: b.op("Where", b.op("IsNaN", p), 0.0, p),
    "general": lambda b, p: b.op("Sub", b.op("Mul", p, p), b.op("Mul", p, 2.0)),
}


def attend(b, q, k, v, mask="none", weighting="plain", is_spelled=False):
    dots = b.op("MatMul", q, b.op("Transpose", k, perm=(0, 1, 3, 2)))
    return mixed(b, dots, v, mask, weighting, is_spelled)


def mixed(b, dots, v, mask="none", weighting="plain", is_spelled=False):
    scores = MASKS[mask](b, b.op("Mul", dots, 0.0625))
    p = spelled_softmax(b, scores) if is_spelled else b.op("Softmax", scores, axes=(3,))
    return b.op("MatMul", WEIGHTS[weighting](b, p), v)


def simple(queries, keys, depth=16, width=None, count=2, sizes=None, **options):
    b = Builder()
    shapes = ((queries, depth), (keys, depth), (keys, width or depth))
    attend(b, *(b.input(1, count, *shape) for shape in shapes), **options)
    return b.group(**sizes or {})


def random_attention(seed):
    """Long enough for several blocks, tiles and runs. Any extent that a model leaves open may be."""
    rng, b, sizes = random.Random(seed), Builder(), {}

    def extent(name, *choices):
        sizes[name] = rng.choice(choices)
        return name if rng.random() < 0.25 else sizes[name]

    dtype = rng.choice(["f32", "f32", "f32", "f16", "bf16"])
    batch, count, times = extent("B", 1, 2), rng.choice((1, 2)), rng.choice((1, 1, 3))
    queries, keys = extent("Q", 1, 1, 2, 5, 13, 31, 49), extent("K", 1, 7, 49, 64, 197, 530, 1100)
    depth = rng.choice((6, 16, 24, 64, 80))
    width = rng.choice((depth, depth, 1, 19, 136))
    q = heads(b, batch, count * times, queries, depth, dtype)
    k, v = (heads(b, batch, count, keys, size, dtype) for size in (depth, width))
    if rng.random() < 0.3:
        q, k = rotary(b, q), rotary(b, k)
    masks = list(MASKS)
    if rng.random() < 0.3:
        past = extent("P", 3, 70)
        # No group can know that a mask's run-time length is the sum of two others.
        masks = ["none", "capped"] if str in (type(past), type(keys)) else masks
        k, v = (
            b.op("Concat", b.input(batch, count, past, size, dtype=dtype), x, axis=2)
            for x, size in ((k, depth), (v, width))
        )
    k, v = (repeated(b, x, times) if times > 1 else x for x in (k, v))
    options = rng.choice(masks), rng.choice(list(WEIGHTS)), rng.random() < 0.2
    y = attend(b, q, k, v, *options)
    if rng.random() < 0.5:
        y = b.op("Transpose", y, perm=rng.choice([(0, 2, 1, 3), (0, 1, 3, 2)]))
    if rng.random() < 0.3:
        b.op("Mul", y, b.op("Sigmoid", b.input(*b.types[y].shape, dtype=dtype)))
    return b.group(**sizes)
