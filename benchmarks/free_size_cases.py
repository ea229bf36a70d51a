"""The groups that `benchmarks.free_sizes` times, each with a small, an odd and a large size."""

from functools import partial

from ort_backend.sessions import nchwc_block

BLOCK = nchwc_block()
TOKENS = "B=1 T=7", "B=8 T=61", "B=1 T=512"
AUDIO = "N=1 T=50", "N=3 T=901", "N=1 T=16000"
IMAGES = "N=1 H=7 W=7", "N=2 H=19 W=45", "N=1 H=80 W=160"
WIDE_IMAGES = "N=1 H=32 W=32", "N=2 H=47 W=131", "N=1 H=160 W=320"


def linear(depth, columns, activation, b):
    y = b.op("Add", b.op("MatMul", b.input("B", "T", depth), b.weight(depth, columns)), b.weight(columns))
    return b.op(activation, y) if activation else y


def heads(b):
    x = b.input("B", "T", 384)
    split = (b.op("Reshape", b.op("MatMul", x, b.weight(384, 384)), shape=(0, 0, 12, 32)) for _ in range(2))
    return [
        b.op("Transpose", y, perm=perm) for y, perm in zip(split, ((0, 2, 1, 3), (0, 2, 3, 1)), strict=True)
    ]


def product(b):
    return b.op("MatMul", b.input("M", "K"), b.input("K", "N"))


def scores(b):
    return b.op("MatMul", b.input("B", 12, "T", 32), b.input("B", 12, 32, "T"))


def mixing(b):
    return b.op("MatMul", b.input("B", 12, "T", "T"), b.input("B", 12, "T", 32))


def attention(b):
    q, k, v = (b.input("B", 12, "T", 32) for _ in range(3))
    dots = b.op("Mul", b.op("MatMul", q, b.op("Transpose", k, perm=(0, 1, 3, 2))), 0.18)
    return b.op("MatMul", b.op("Softmax", b.op("Add", dots, b.input("B", 1, 1, "T")), axes=(3,)), v)


def conv_1d(inputs, outputs, taps, dilation, group, b):
    x, pad = b.input("N", inputs, "T"), taps // 2 * dilation
    weights = b.weight(outputs, inputs // group, taps), b.weight(outputs)
    active = b.op("LeakyRelu", x, alpha=0.1) if group == 1 else x
    y = b.op("Conv", active, *weights, pads=(pad, pad), dilations=(dilation,), group=group)
    return b.op("Add", y, x) if inputs == outputs else y


def conv_2d(op, inputs, outputs, taps, stride, group, b):
    operands = (
        b.input("N", inputs, "H", "W"),
        b.weight(outputs, inputs // group, taps, taps),
        b.weight(outputs),
    )
    window = {"pads": (taps // 2,) * 4, "strides": (stride, stride), "group": group}
    if op == "Conv":
        return b.op("Relu", b.op(op, *operands, **window))
    return b.op(op, *operands, **window, block=BLOCK, activation="Relu")


def pool(op, taps, stride, b):
    window = {"kernel_shape": (taps,) * 2, "strides": (stride,) * 2, "pads": ((taps - 1) // 2,) * 4}
    return b.op(op, b.input("N", 64, "H", "W"), **window, **({"block": BLOCK} if "Nchwc" in op else {}))


def on_image(op, b, **attrs):
    return b.op(op, b.input("N", 64, "H", "W"), **attrs)


def upsample(op, mode, b):
    attrs = {"up": (1, 1, 2, 2), "mode": mode} | ({"block": BLOCK} if "Nchwc" in op else {})
    attrs |= {"coordinates": "asymmetric", "rounding": "floor"} if mode == "nearest" else {}
    return on_image(op, b, **attrs)


def gate(b):
    return b.op("Mul", b.input("N", 64, "H", "W"), b.op("Sigmoid", b.input("N", 64, 1, 1)))


def snake(b):
    x, alpha = b.input("N", 128, "T"), b.weight(1, 128, 1)
    wave = b.op("Sin", b.op("Mul", x, alpha))
    return b.op("Add", x, b.op("Div", b.op("Mul", wave, wave), alpha))


def scaled_channels(b):
    return b.op("Relu", b.op("Mul", b.input("N", 512, "T"), b.weight(512, 1)))


def layer_norm(b):
    summed = b.op("Add", b.input("B", "T", 384), b.input("B", "T", 384))
    return b.op("LayerNormalization", summed, b.weight(384), b.weight(384), axes=(2,))


def channel_norm(b):
    turned = b.op("Transpose", b.input("N", 192, "T"), perm=(0, 2, 1))
    normed = b.op("LayerNormalization", turned, b.weight(192), b.weight(192), axes=(2,))
    return b.op("Transpose", normed, perm=(0, 2, 1))


def instance_norm(b):
    return b.op("InstanceNormalization", b.input("N", 128, "T"), b.weight(128), b.weight(128), axes=(2,))


def softmax(b):
    return b.op("Softmax", b.input("B", 12, "T", "T"), axes=(3,))


def mean_of_tokens(b):
    return b.op("ReduceMean", b.input("B", "T", 384), axes=(1,), keepdims=0)


def transposed(shape, perm, b):
    return b.op("Transpose", b.input(*shape), perm=perm)


def appended(b):
    return b.op("Concat", b.input("B", 12, "T", 64), b.input("B", 12, 1, 64), axis=2)


def embedding(b):
    rows = b.op("Gather", b.weight(30000, 384), b.input("B", "T", dtype="i64"), axis=0)
    return b.op("LayerNormalization", rows, b.weight(384), b.weight(384), axes=(2,))


CASES = {
    "matmul": {
        "384 to 1,536 and GELU": (partial(linear, 384, 1536, "Gelu"), (*TOKENS, "B=1 T=1")),
        "64 to 192": (partial(linear, 64, 192, ""), TOKENS),
        "into heads": (heads, (*TOKENS, "B=32 T=7")),
        "all sizes free": (
            product,
            (
                "M=2048 K=512 N=1",
                "M=1 K=512 N=8192",
                "M=5 K=300 N=999",
                "M=999 K=301 N=5",
                "M=256 K=256 N=256",
            ),
        ),
        "scores": (scores, TOKENS),
        "weights times values": (mixing, TOKENS),
    },
    "attention": {"masked": (attention, TOKENS)},
    "conv": {
        "1-D, 64 channels, 7 taps": (partial(conv_1d, 64, 64, 7, 1, 1), AUDIO),
        "1-D, 32 channels, 3 taps 5 apart": (partial(conv_1d, 32, 32, 3, 5, 1), AUDIO),
        "1-D, 192 to 384, 1 tap": (partial(conv_1d, 192, 384, 1, 1, 1), AUDIO[:2]),
        "1-D, 32 to 1, 7 taps": (partial(conv_1d, 32, 1, 7, 1, 1), AUDIO),
        "planes 3x3, 96 to 24": (partial(conv_2d, "Conv", 96, 24, 3, 1, 1), IMAGES),
        "planes 1x1, 32 to 64": (partial(conv_2d, "Conv", 32, 64, 1, 1, 1), IMAGES),
        "blocked 3x3, 64": (partial(conv_2d, "NchwcConv", 64, 64, 3, 1, 1), IMAGES),
        "blocked 3x3, 16": (partial(conv_2d, "NchwcConv", 16, 16, 3, 1, 1), IMAGES),
        "blocked 3x3, 96 to 24": (partial(conv_2d, "NchwcConv", 96, 24, 3, 1, 1), IMAGES),
        "blocked 3x3, 64 to 8": (partial(conv_2d, "NchwcConv", 64, 8, 3, 1, 1), IMAGES),
        "blocked 3x3, 24": (partial(conv_2d, "NchwcConv", 24, 24, 3, 1, 1), IMAGES),
        "blocked 3x3, 16 to 64": (partial(conv_2d, "NchwcConv", 16, 64, 3, 1, 1), IMAGES),
        "blocked 1x1, 16 to 32": (partial(conv_2d, "NchwcConv", 16, 32, 1, 1, 1), IMAGES),
        "blocked 1x1, 48 to 96": (partial(conv_2d, "NchwcConv", 48, 96, 1, 1, 1), IMAGES),
        "blocked 1x1, 256 to 128": (partial(conv_2d, "NchwcConv", 256, 128, 1, 1, 1), IMAGES),
        "blocked 3x3 stride 2, 64": (partial(conv_2d, "NchwcConv", 64, 128, 3, 2, 1), IMAGES),
        "stem 3x3 stride 2": (partial(conv_2d, "NchwcConv", 3, 16, 3, 2, 1), WIDE_IMAGES),
        "stem 7x7 stride 2": (partial(conv_2d, "NchwcConv", 3, 64, 7, 2, 1), WIDE_IMAGES),
    },
    "window": {
        "1-D depthwise, 7 taps": (partial(conv_1d, 64, 64, 7, 1, 64), AUDIO),
        "planes depthwise 3x3": (partial(conv_2d, "Conv", 64, 64, 3, 1, 64), IMAGES),
        "blocked depthwise 3x3": (partial(conv_2d, "NchwcConv", 64, 64, 3, 1, 64), IMAGES),
        "blocked depthwise 5x5": (partial(conv_2d, "NchwcConv", 64, 64, 5, 1, 64), IMAGES),
        "blocked depthwise 3x3 stride 2": (partial(conv_2d, "NchwcConv", 64, 64, 3, 2, 64), IMAGES),
        "blocked max pool 3x3 stride 2": (partial(pool, "NchwcMaxPool", 3, 2), IMAGES),
        "blocked average pool 3x3": (partial(pool, "NchwcAveragePool", 3, 1), IMAGES),
        "planes max pool 2x2 stride 2": (partial(pool, "MaxPool", 2, 2), IMAGES),
        "blocked global pool": (partial(on_image, "NchwcGlobalAveragePool", block=BLOCK), IMAGES),
        "blocked nearest upsampling": (partial(upsample, "NchwcUpsample", "nearest"), IMAGES),
        "planes nearest upsampling": (partial(upsample, "Resize", "nearest"), IMAGES),
        "planes linear upsampling": (partial(upsample, "Resize", "linear"), IMAGES),
    },
    "pointwise": {
        "a gate on planes": (gate, IMAGES),
        "snake": (snake, AUDIO),
        "scaled channels": (scaled_channels, ("N=8 T=1", "N=8 T=3", "N=1 T=13", "N=1 T=1000")),
    },
    "reduce": {
        "add and layer norm": (layer_norm, TOKENS),
        "norm across channels": (channel_norm, AUDIO),
        "instance norm": (instance_norm, AUDIO),
        "softmax": (softmax, TOKENS),
        "mean of tokens": (mean_of_tokens, TOKENS),
        "global pool": (partial(on_image, "GlobalAveragePool", axes=(2, 3), keepdims=1), IMAGES),
    },
    "layout": {
        "transpose": (
            partial(transposed, ("N", "A", "B"), (0, 2, 1)),
            ("N=1 A=1 B=300000", "N=1 A=100000 B=3", "N=1 A=2 B=100000", "N=99 A=13 B=21", "N=1 A=512 B=512"),
        ),
        "heads": (partial(transposed, ("B", "T", 12, 32), (0, 2, 1, 3)), TOKENS),
        "keys": (partial(transposed, ("B", "T", 12, 32), (0, 2, 3, 1)), TOKENS),
        "into blocks": (partial(on_image, "ReorderInput", block=BLOCK, channels_last=0), IMAGES),
        "out of blocks": (partial(on_image, "ReorderOutput", block=BLOCK, channels_last=0), IMAGES),
        "append to a cache": (appended, TOKENS),
    },
    "gather": {"embedding and norm": (embedding, TOKENS)},
}
