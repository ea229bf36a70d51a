import pytest

from kernelgen.c_kernel import c_kernel
from kernelgen.lowering import can_lower
from tests.graphs import Builder
from tests.kernelgen.looped_groups import looped_group
from tests.kernelgen.test_c_kernel import with_lanes, wrong_kernels


def linear(b, x, columns, dtype="f32"):
    product = b.op("MatMul", x, b.weight(b.types[x].shape[-1], columns, dtype=dtype))
    return b.op("Add", product, b.input(columns, dtype=dtype))


def silu(b, x):
    return b.op("Mul", x, b.op("Sigmoid", x))


def heads(b, x, width, perm):
    *rows, columns = (dim if isinstance(dim, int) else -1 for dim in b.types[x].shape)
    return b.op("Transpose", b.op("Reshape", x, shape=(*rows, columns // width, width)), perm=perm)


def qkv(b, x, width):
    perms = ((0, 2, 1, 3), (0, 2, 3, 1), (0, 2, 1, 3))
    return [
        heads(b, linear(b, x, count * width), width, perm)
        for count, perm in zip((4, 2, 2), perms, strict=True)
    ]


def gated(b, x, columns):
    return b.op("Mul", silu(b, linear(b, x, columns)), linear(b, x, columns))


def split(b, *sizes):
    parts = b.op("Split", linear(b, b.input(21, 40), sum(sizes)), axis=1, sizes=sizes)
    return [b.op("Neg", part) for part in parts]


def conv(b, x, *weight, **attrs):
    return b.op("Relu", b.op("Conv", x, b.weight(*weight), b.weight(weight[0]), **attrs))


def blocked(b, image, weight, block=8, **attrs):
    x = b.op("NchwcConv", b.input(*image), b.weight(*weight), b.weight(weight[0]), block=block, **attrs)
    return b.op("Add", silu(b, x), b.input(*(d if isinstance(d, int) else str(d) for d in b.types[x].shape)))


def weight_read_twice(b):
    weight = b.weight(24, 24)
    return b.op("Add", b.op("MatMul", b.input(24, 24), weight), weight)


# Each takes another way through the schedule, at sizes that leave tails.
CASES = {
    "tails": lambda b: silu(b, linear(b, b.input(29, 37), 75)),
    "one row": lambda b: linear(b, b.input(1, 132), 200),
    "row blocks": lambda b: b.op("Add", linear(b, b.input(601, 24), 48), b.input(601, 48)),
    "depth blocks": lambda b: linear(b, b.input(131, 1640), 210),
    "dynamic rows": lambda b: b.op("Tanh", linear(b, b.input("N", "L", 48), 40)),
    "dynamic all": lambda b: b.op("Neg", b.op("MatMul", b.input(2, "N", "L"), b.input(2, "L", "N"))),
    "staged left": lambda b: linear(b, b.op("Tanh", b.input(301, 128)), 24),
    "transposed left": lambda b: b.op("Gemm", b.input(50, 35), b.weight(200, 50), transA=1, transB=1),
    "weight on the left": lambda b: b.op("Relu", b.op("MatMul", b.weight(48, 40), b.input(3, 40, 53))),
    "batch of weights": lambda b: b.op("Relu", b.op("MatMul", b.input(3, 9, 20), b.weight(3, 20, 33))),
    "copied right": lambda b: b.op("FusedMatMul", b.input(2, 3, 49, 32), b.input(2, 1, 149, 32), transB=1),
    "computed right": lambda b: b.op("MatMul", b.input(11, 40), b.op("Abs", b.weight(40, 96))),
    "weight read twice": weight_read_twice,
    "half": lambda b: linear(b, b.input(19, 72, dtype="f16"), 50, "f16"),
    "bfloat": lambda b: linear(b, b.input(3, 40, dtype="bf16"), 64, "bf16"),
    "qkv": lambda b: qkv(b, b.op("Abs", b.input(2, 53, 40)), 16),
    "odd heads": lambda b: qkv(b, b.input(1, "L", 24), 10),
    "gate and up": lambda b: gated(b, b.input(100, 1600), 72),
    "two depths": lambda b: b.op("Add", linear(b, b.input(13, 24), 40), linear(b, b.input(13, 9), 40)),
    "equal parts": lambda b: split(b, 20, 20, 20),
    "unequal parts": lambda b: split(b, 384, 192, 30),
    "ragged parts": lambda b: split(b, 50, 21),
    "pointwise conv": lambda b: conv(b, b.input(2, 24, 9, 11), 200, 24, 1, 1),
    "padded conv": lambda b: conv(b, b.input("N", 12, 21, 19), 20, 12, 3, 3, pads=(1, 1, 1, 1)),
    "stem": lambda b: conv(b, b.input(1, 3, 45, 45), 32, 3, 7, 7, pads=(3, 3, 3, 3), strides=(2, 2)),
    "patches": lambda b: conv(b, b.input(2, 3, 20, 20), 24, 3, 4, 4, strides=(4, 4)),
    "dilated groups": lambda b: conv(
        b, b.input(1, 16, 12, 12), 24, 8, 3, 3, group=2, pads=(2, 0, 2, 1), dilations=(2, 3), strides=(1, 2)
    ),
    "long signal": lambda b: conv(b, b.input(1, 10, 1201), 17, 10, 3, pads=(1, 1), strides=(2,)),
    "blocked pointwise": lambda b: blocked(b, (1, 24, 7, 7), (208, 24, 1, 1)),
    "blocked windows": lambda b: blocked(b, (2, 32, 15, 15), (48, 32, 3, 3), 16, pads=(1, 1, 1, 1)),
    "squares": lambda b: conv(b, b.input(1, 32, 37, 29), 41, 32, 3, 3, pads=(1, 0, 2, 1)),
    "squares of many images": lambda b: blocked(b, ("N", 48, 7, 7), (32, 48, 3, 3), pads=(1, 1, 1, 1)),
    "squares in groups": lambda b: conv(b, b.input(2, 64, 12, 10), 64, 32, 3, 3, group=2),
    "shallow": lambda b: blocked(b, (1, 16, 19, 19), (192, 16, 1, 1), 16),
    "blocked strided": lambda b: blocked(b, ("N", 16, 14, 14), (24, 16, 1, 1), strides=(2, 2)),
}


def group_of(name, **sizes):
    b = Builder()
    result = CASES[name](b)
    return b.group(*([result] if isinstance(result, str) else result), **{"N": 3, "L": 101} | sizes)


def random_groups(seeds):
    groups = {
        (kind, seed): looped_group(kind, seed) for kind in ("matmul", "siblings", "conv") for seed in seeds
    }
    return {key: group for key, group in groups.items() if can_lower(group)}


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("kernels")


@pytest.mark.parametrize("lanes", [8, *(pytest.param(n, marks=pytest.mark.slow) for n in (4, 16))])
def test_every_way_through_the_schedule_is_right(lanes, cache):
    groups = {name: group_of(name) for name in CASES}
    assert [
        name for name, group in groups.items() if "c_panels.h" not in c_kernel(group, lanes).headers
    ] == []
    assert wrong_kernels(groups, cache, with_lanes(lanes)) == {}
