"""A geometry, run step by step in NumPy, gives what its op's reference gives."""

import ast

import numpy as np
import pytest

from opgraph.fusion.group import cut
from opgraph.gather_bounds import index_limits
from opgraph.numpy_interpreter import evaluate
from opgraph.ops.dims import size_of
from opgraph.ops.layout import ShapeError
from opgraph.ops.numpy_pointwise import sigmoid
from opgraph.ops.table import OPS
from opgraph.type_inference import geometry_of
from tests.graphs import Builder
from tests.random_families import random_family_group
from tests.random_graphs import random_feeds

PRIMITIVES = {name: getattr(np, name) for name in ("where", "abs", "floor", "ceil", "tanh", "log1p")}
PRIMITIVES |= {"max": np.maximum, "min": np.minimum, "exp_negative": np.exp, "sigmoid": sigmoid}


def run_geometry(geometry, operands, sizes):
    loops = [size_of(dim, sizes) for dim in geometry.loops]
    counters, reduced = np.ix_(*map(range, loops)), tuple(range(len(geometry.kept), len(loops)))

    def position(affine):
        return sum(counters[loop] * step for loop, step in affine.steps) + size_of(affine.offset, sizes)

    def read(name):
        flat, inside = 0, True
        for axis in geometry.reads[name]:
            extent = size_of(axis.extent, sizes)
            at = read(axis.lookup).astype(int) % extent if axis.lookup else position(axis.at) // axis.divisor
            if axis.outside == "pad":
                inside = inside & (at >= 0) & (at < extent)
            assert axis.outside != "never" or np.all((at >= 0) & (at < extent))
            flat = flat * extent + np.clip(at, 0, extent - 1)
        assert operands[name].size == np.prod([size_of(axis.extent, sizes) for axis in geometry.reads[name]])
        return np.where(inside, operands[name].astype(float).ravel()[flat], geometry.fill)

    def total(reduce):
        return lambda x: reduce(np.broadcast_to(x, loops), reduced, keepdims=True)

    names = {name: read(name) for name in geometry.reads} | dict(geometry.numbers) | PRIMITIVES
    names |= {name: position(affine) for name, affine in geometry.counters.items()}
    names |= {"row_sum": total(np.sum), "row_max": total(np.max), "dot": lambda a, b: total(np.sum)(a * b)}
    *steps, last = ast.parse(geometry.formula).body
    for step in steps:
        names[step.targets[0].id] = eval(ast.unparse(step.value), names)
    result = np.broadcast_to(eval(ast.unparse(last), names), loops[: len(geometry.kept)] + [1] * len(reduced))
    return result.reshape([size_of(dim, sizes) for dim in geometry.shape])


@pytest.mark.parametrize("family", ["matmul_epilogue", "conv", "window", "gather"])
@pytest.mark.parametrize("seeds", [range(80), pytest.param(range(80, 800), marks=pytest.mark.slow)])
def test_a_geometry_gives_what_the_reference_gives(family, seeds):
    for seed in seeds:
        group = random_family_group(family, seed, dynamic=seed % 3 == 0, nchwc_block=(4, 8, 16)[seed % 5 % 3])
        lone = cut(group, [next(at for at, node in enumerate(group.nodes) if OPS[node.op].geometry)]).group
        [node], feeds = lone.nodes, random_feeds(lone, seed)
        operands = {name: feeds[x] for name, x in zip(OPS[node.op].operands, node.inputs, strict=False)}
        with np.errstate(all="ignore"):
            got = run_geometry(geometry_of(node, lone.types), operands, lone.sizes)
        [wanted] = evaluate(lone.sized(), feeds)
        np.testing.assert_allclose(got, wanted, 1e-9, 1e-9, strict=True, err_msg=f"seed {seed}")


def test_repeating_pixels_takes_no_division_and_no_clamp():
    b = Builder()
    b.op(
        "Resize",
        b.input(1, 2, "H", 5),
        up=(1, 1, 2, 3),
        coordinates="half_pixel",
        rounding="round_prefer_floor",
    )
    group = b.group()
    axes = geometry_of(group.nodes[0], group.types).reads["x"]
    assert {(axis.divisor, axis.outside) for axis in axes} == {(1, "never")}


@pytest.mark.parametrize(
    ("op", "shapes", "attrs", "reason"),
    [
        ("MatMul", [(2, "K"), ("L", 3)], {}, "depths K and L"),
        ("MatMul", [("B", 2, 3), ("C", 3, 2)], {}, "not known to broadcast"),
        ("Gemm", [(1, 3), (3, 2), (4, 2)], {}, "larger than the product"),
        ("Conv", [(1, 4, 8), (6, 3, 3)], {}, "4 channels"),
        ("Conv", [(1, 4, 8), (3, 2, 3)], {"group": 2}, "not a multiple"),
        ("Conv", [(1, 4, 2), (6, 4, 3)], {}, "larger than its image"),
        ("NchwcConv", [(1, 12, 4, 4), (8, 12, 1, 1)], {"block": 8}, "not a multiple"),
        ("MaxPool", [(1, 1, 4)], {"kernel_shape": (2,), "pads": (2, 0)}, "nothing but padding"),
        ("MaxPool", [(1, 1, 2)], {"kernel_shape": (2,), "pads": (1, 1), "dilations": (3,)}, "nothing but"),
        ("Resize", [(1, 1, 4, 4)], {"up": (1, 1, 1, 4), "down": (1, 1, 1, 3)}, "not a multiple"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(op, shapes, attrs, reason):
    b = Builder()
    with pytest.raises(ShapeError, match=reason):
        b.op(op, *(b.input(*shape) for shape in shapes), **attrs)


def test_an_index_counts_from_either_end_and_no_further():
    b = Builder()
    b.op("Gather", b.input(3), b.op("Transpose", b.input(1, 2, dtype="i64"), perm=(1, 0)))
    group, table = b.group(), np.array([10, 20, 30], np.float32)
    assert index_limits(group) == {"x0": 3}
    assert evaluate(group, {"x0": np.array([[-3, 2]]), "x1": table})[0].tolist() == [[10], [30]]
    for index in (3, -4):
        with pytest.raises(IndexError):
            evaluate(group, {"x0": np.array([[0, index]]), "x1": table})
