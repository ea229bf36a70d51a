"""The groups of the matmul, conv, attention, gather, window and horizontal families that gpu-check runs."""

from __future__ import annotations

from collections.abc import Sequence

from fusemine.gpu_check.cases import NodeRow, chain, node
from opgraph.fusion.group import Group
from opgraph.fusion.sample import Sample, op_by_op


def matmul(dtype: str, left: Sequence[int], right: Sequence[int]) -> Group:
    return chain(dtype, [left, right], node("MatMul", "x0 x1"))


def gemm(dtype: str, m: int, n: int, k: int) -> Group:
    shapes = [(m, k), (n, k), (n,)]
    return chain(dtype, shapes, node("Gemm", "x0 x1 x2", transB=1, alpha=0.5), weights="x1 x2")


def matmul_gelu(dtype: str, m: int, n: int, k: int, approximate: str = "none") -> Group:
    return _matmul_bias(dtype, m, n, k, node("Gelu", "v1", approximate=approximate))


def matmul_relu(dtype: str, m: int, n: int, k: int) -> Group:
    return _matmul_bias(dtype, m, n, k, node("Relu", "v1"))


def _matmul_bias(dtype: str, m: int, n: int, k: int, activation: NodeRow) -> Group:
    nodes = node("MatMul", "x0 x1"), node("Add", "v0 x2"), activation
    return chain(dtype, [(m, k), (k, n), (n,)], *nodes, weights="x1")


def projections(dtype: str, m: int, k: int, *widths: int) -> Group:
    """Siblings that share their input, as Q, K and V do."""
    weights = [f"x{at + 1}" for at in range(len(widths))]
    nodes = (node("MatMul", f"x0 {name}") for name in weights)
    return chain(dtype, [(m, k), *((k, n) for n in widths)], *nodes, weights=" ".join(weights))


def equal_matmuls(dtype: str, m: int, n: int, k: int) -> Group:
    nodes = node("MatMul", "x0 x1"), node("MatMul", "x2 x3")
    return chain(dtype, [(m, k), (k, n)] * 2, *nodes, weights="x1 x3")


def gate_and_up(dtype: str, m: int, n: int, k: int) -> Group:
    nodes = node("MatMul", "x0 x1"), node("MatMul", "x0 x2"), node("Sigmoid", "v0"), node("Mul", "v2 v1")
    return chain(dtype, [(m, k), (k, n), (k, n)], *nodes, weights="x1 x2")


def conv(
    dtype: str, image: Sequence[int], w: Sequence[int], stride: int = 1, tail: Sequence[NodeRow] = ()
) -> Group:
    """Padded by half of its square window."""
    sliding = {"strides": (stride,) * 2, "dilations": (1, 1), "pads": (w[-1] // 2,) * 4}
    convolved = node("Conv", "x0 x1 x2", group=image[1] // w[1], **sliding)
    return chain(dtype, [image, w, w[:1]], convolved, *tail, weights="x1 x2")


def conv_relu(dtype: str, image: Sequence[int], w: Sequence[int], stride: int = 1) -> Group:
    return conv(dtype, image, w, stride, [node("Relu", "v0")])


def attention(dtype: str, heads: int, queries: int, keys: int, depth: int) -> Group:
    """With a scale, and a mask that all heads share."""
    shapes = [(heads, queries, depth), (heads, keys, depth), (queries, keys), (heads, keys, depth)]
    scores = node("FusedMatMul", "x0 x1", transB=1, alpha=depth**-0.5), node("Add", "v0 x2")
    return chain(dtype, shapes, *scores, node("Softmax", "v1", axes=(2,)), node("MatMul", "v2 x3"))


def embedding_sum(dtype: str, rows: int, width: int, *ids: int) -> Group:
    nodes = node("Gather", "x0 x1"), node("ReduceSum", "v0", axes=(1,), keepdims=0)
    return chain([dtype, "i64"], [(rows, width), ids], *nodes)


def embedding_norm(dtype: str, rows: int, width: int, ids: int) -> Group:
    nodes = node("Gather", "x0 x1"), node("LayerNormalization", "v0 x2 x3", axes=(1,))
    return chain([dtype, "i32", dtype, dtype], [(rows, width), (ids,), (width,), (width,)], *nodes)


def relu_pool(dtype: str, op: str, *shape: int) -> Group:
    sliding = {"kernel_shape": (3, 3), "strides": (2, 2), "dilations": (1, 1), "pads": (1,) * 4}
    return chain(dtype, [shape], node("Relu", "x0"), node(op, "v0", **sliding))


def relu_resize(dtype: str, *shape: int) -> Group:
    resized = node("Resize", "v0", up=(1, 1, 2, 2), down=(1,) * 4, mode="linear")
    return chain(dtype, [shape], node("Relu", "x0"), resized)


def updates(dtype: str, *lengths: int) -> Group:
    """Independent steps of gradient descent, with one rate."""
    shapes = [(1,), *((n,) for n in lengths for _ in range(2))]
    steps = (
        (node("Mul", f"x{2 * at + 2} x0"), node("Sub", f"x{2 * at + 1} v{2 * at}"))
        for at in range(len(lengths))
    )
    return chain(dtype, shapes, *(one for step in steps for one in step))


def family_cases() -> dict[str, Group]:
    """Small, with tails. Between them they take every schedule of these families, and every use of cuBLAS."""
    return {
        "matmul": matmul("f32", (2, 9, 20), (2, 20, 13)),
        "matmul with a bias, float16": gemm("f16", 5, 24, 40),
        "matmul and GELU": matmul_gelu("f32", 67, 72, 20),
        "matmul and GELU, few rows, bfloat16": matmul_gelu("bf16", 3, 33, 131),
        "matmul and GELU, one row": matmul_gelu("f32", 1, 36, 70),
        "siblings with one input, float16": projections("f16", 9, 24, 16, 8, 8),
        "siblings of equal shape": equal_matmuls("f32", 7, 12, 9),
        "gate and up": gate_and_up("f32", 18, 20, 12),
        "convolution": conv("f32", (2, 3, 6, 6), (5, 3, 3, 3)),
        "convolution and ReLU, float16": conv_relu("f16", (1, 4, 9, 8), (6, 4, 3, 3), stride=2),
        "depthwise convolution": conv_relu("f32", (1, 5, 7, 8), (5, 1, 3, 3)),
        "attention": attention("f32", 1, 35, 70, 20),
        "attention for one query, float16": attention("f16", 2, 1, 132, 8),
        "embedding sum": embedding_sum("f32", 50, 12, 3, 33),
        "embedding and layer norm, bfloat16": embedding_norm("bf16", 20, 72, 5),
        "max pool": relu_pool("f32", "MaxPool", 1, 3, 9, 8),
        "average pool, float16": relu_pool("f16", "AveragePool", 2, 2, 7, 7),
        "resize": relu_resize("f32", 1, 2, 5, 6),
        "horizontal": updates("f32", 1025, 4, 33),
    }


def tensor_core_cases() -> dict[str, Group]:
    """Each type, with operands that are copied and operands that pass through registers."""
    return {
        "Tensor Cores: matmul and GELU, float16": matmul_gelu("f16", 40, 40, 72),
        "Tensor Cores: unaligned gate and up, bfloat16": gate_and_up("bf16", 19, 21, 35),
        "Tensor Cores: convolution and ReLU, TF32": conv_relu("f32", (1, 4, 5, 6), (18, 4, 3, 3)),
        "Tensor Cores: attention, float16": attention("f16", 1, 35, 136, 24),
        "Tensor Cores: unaligned attention, bfloat16": attention("bf16", 1, 17, 9, 5),
        "Tensor Cores: attention, TF32": attention("f32", 1, 18, 40, 12),
    }


def library_cases() -> dict[str, Group]:
    """Each of cuBLAS's epilogues, and each form of a call of cuDNN."""
    uneven = node("Conv", "x0 x1 ", strides=(2, 2), dilations=(1, 1), pads=(0, 0, 1, 1))
    along_one_axis = node("Conv", "x0 x1 x2", group=2, strides=(1,), dilations=(2,), pads=(2, 2))
    upward = node("ConvTranspose", "x0 x1 x2", strides=(2, 2), pads=(1,) * 4, output_padding=(0, 0))
    return {
        "cuBLAS: bias and ReLU": matmul_relu("f32", 17, 24, 16),
        "cuBLAS: bias and the tanh GELU, float16": matmul_gelu("f16", 17, 24, 16, "tanh"),
        "cuDNN: float16": conv("f16", (2, 8, 5, 5), (8, 8, 3, 3)),
        "cuDNN: depthwise, bfloat16": conv("bf16", (1, 8, 5, 6), (8, 1, 3, 3)),
        "cuDNN: uneven padding": chain("f32", [(1, 3, 6, 6), (4, 3, 3, 3)], uneven, weights="x1"),
        "cuDNN: one axis, in groups": chain("f32", [(2, 4, 9), (6, 2, 3), (6,)], along_one_axis),
        "cuDNN: transposed": chain("f32", [(1, 4, 3, 3), (4, 2, 4, 4), (2,)], upward, weights="x1 x2"),
    }


def family_samples() -> dict[str, Sample]:
    """A decision of each family at a model's sizes: one kernel, against the ops that it replaces."""
    groups = {
        "matmul, bias and GELU": matmul_gelu("f32", 512, 3072, 768),
        "matmul, bias and GELU, float16": matmul_gelu("f16", 512, 3072, 768),
        "matmul, bias and ReLU, bfloat16": matmul_relu("bf16", 512, 3072, 768),
        "matmul, bias and GELU, 4 rows": matmul_gelu("f32", 4, 3072, 768),
        "Q, K and V, float16": projections("f16", 128, 768, 768, 768, 768),
        "3 x 3 convolution and ReLU": conv_relu("f32", (4, 64, 56, 56), (64, 64, 3, 3)),
        "3 x 3 convolution and ReLU, float16": conv_relu("f16", (4, 64, 56, 56), (64, 64, 3, 3)),
        "depthwise convolution and ReLU": conv_relu("f32", (4, 144, 56, 56), (144, 1, 3, 3)),
        "attention, 12 heads, 512 tokens": attention("f32", 12, 512, 512, 64),
        "attention, 12 heads, 512 tokens, float16": attention("f16", 12, 512, 512, 64),
        "attention, one query, 2,048 keys": attention("f16", 32, 1, 2048, 128),
        "embedding sum, 64 x 512 ids": embedding_sum("f32", 100_000, 64, 64, 512),
        "ReLU and max pool": relu_pool("f32", "MaxPool", 4, 64, 112, 112),
        "64 updates of 1,024 elements": updates("f32", *[1024] * 64),
    }
    return {name: op_by_op(group) for name, group in groups.items()}
