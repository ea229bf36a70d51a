"""The groups that `benchmarks.kernels` times."""

from collections import defaultdict
from functools import partial

import onnx
import onnx_ir

from fusemine.workspace.shipped import ZOO_CORE
from opgraph.fusion.group import cut
from opgraph.fusion.legality import why_illegal
from opgraph.fusion.partition import Planner
from opgraph.fusion.sample import sample_of
from opgraph.graph import Graph, Node
from opgraph.onnx_io.importer import import_model, load
from opgraph.ops.table import OPS
from opgraph.ops.tensors import TensorType
from opgraph.targets import TARGETS
from opgraph.type_inference import result_types
from ort_backend.sessions import nchwc_block
from tests.graphs import Builder

BLOCK = nchwc_block()
"""Channels in a block of ONNX Runtime's NCHWc layout, if it has one on this CPU."""
# Rows, depth and columns, from the zoo.
CORE = {
    "bert projection": (128, 768, 768),
    "bert up": (128, 768, 3072),
    "bert down": (128, 3072, 768),
    "vit projection": (197, 768, 768),
    "llama key": (128, 2048, 256),
    "llama query": (128, 2048, 2048),
    "llama decode": (1, 2048, 5632),
    "whisper projection": (1500, 384, 384),
    "convnext up": (3136, 96, 384),
    "convnext down": (3136, 384, 96),
    "swin projection": (3136, 96, 96),
    "swin late up": (49, 768, 3072),
    "lstm gates": (64, 512, 2048),
    "resnet classifier": (1, 2048, 1000),
}
ACTIVATED = {"convnext 1": (3136, 96, 384), "convnext 2": (784, 192, 768), "bert": (128, 768, 3072)}
# Side, input channels, output channels, kernel and stride.
CONVS = {
    "resnet stem": (224, 3, 64, 7, 2),
    "resnet early 3x3": (56, 64, 64, 3, 1),
    "resnet early 1x1": (56, 64, 256, 1, 1),
    "resnet middle 3x3": (14, 256, 256, 3, 1),
    "resnet middle 1x1": (14, 1024, 256, 1, 1),
    "resnet late 3x3": (7, 512, 512, 3, 1),
    "mobilenet expand": (56, 24, 144, 1, 1),
    "mobilenet project": (14, 384, 64, 1, 1),
}
FORMS = {
    "bare": "scale, softmax and the two products",
    "masked": "and an added mask",
    "exported": "and PyTorch's head transposes and guard against NaN",
}
LENGTHS = (1, 7, 16, 49, 128, 197, 256)
ATTENTION_SHAPES = {
    "Swin, 64 windows": {"form": "masked", "batch": 64, "heads": 3, "keys": 49, "depth": 32},
    "Whisper": {"form": "bare", "heads": 6, "keys": 1500},
    "heads of 128": {"form": "masked", "heads": 8, "keys": 512, "depth": 128},
    "decode": {"form": "masked", "queries": 1, "keys": 512},
    "decode, grouped heads": {"form": "masked", "heads": 4, "queries": 8, "keys": 512},
}
MIN_ELEMENTS = 1 << 16


class Sketch:
    """A small float32 graph, op by op."""

    def __init__(self):
        self.nodes, self.types, self.inputs, self.constants = [], {}, [], set()

    def input(self, *shape):
        self.inputs.append(self._value(TensorType("f32", shape)))
        return self.inputs[-1]

    def weight(self, *shape):
        self.constants.add(name := self.input(*shape))
        return name

    def op(self, op, *inputs, **attrs):
        attrs = {**OPS[op].attrs, **attrs}
        [result] = result_types(Node(op, inputs, ("",), attrs), self.types)
        self.nodes.append(Node(op, inputs, (self._value(result),), attrs))
        return self.nodes[-1].outputs[0]

    def _value(self, tensor):
        self.types[name := f"t{len(self.types)}"] = tensor
        return name

    def group(self, *outputs):
        constants = frozenset(self.constants)
        graph = Graph(tuple(self.nodes), tuple(self.inputs), outputs, self.types, {}, {}, constants)
        return cut(graph, graph.working_nodes).group


def matmul(rows, depth, columns):
    s = Sketch()
    return s.group(s.op("MatMul", s.input(rows, depth), s.weight(depth, columns)))


def linear(activation, rows, depth, columns):
    s = Sketch()
    x = s.op("Gemm", s.input(rows, depth), s.weight(depth, columns), s.weight(columns))
    if activation == "GELU":
        x = s.op("Gelu", x)
    elif activation == "SiLU":
        x = s.op("Mul", x, s.op("Sigmoid", x))
    return s.group(x)


def qkv(tokens, width, heads):
    s = Sketch()
    x, outputs = s.input(tokens, width), []
    for perm in ((1, 0, 2), (1, 2, 0), (1, 0, 2)):
        projected = s.op("Gemm", x, s.weight(width, width), s.weight(width))
        outputs.append(s.op("Transpose", s.op("Reshape", projected, shape=(tokens, heads, -1)), perm=perm))
    return s.group(*outputs)


def window(kernel, stride):
    return {"pads": (kernel // 2,) * 4, "strides": (stride, stride), "dilations": (1, 1)}


def conv_norm_relu(side, inputs, outputs, kernel, stride):
    s = Sketch()
    image, weight = s.input(1, inputs, side, side), s.weight(outputs, inputs, kernel, kernel)
    x = s.op("Conv", image, weight, **window(kernel, stride))
    return s.group(s.op("Relu", s.op("BatchNormalization", x, *(s.weight(outputs) for _ in range(4)))))


def blocked_conv(block, side, inputs, outputs, kernel, stride):
    """As ONNX Runtime runs it inside a network: the norm folded, and no change of layout on either side."""
    s = Sketch()
    # It pads the channels to whole blocks, but reads an image of fewer than one block as planes.
    inputs, outputs = (n if n < block else -(-n // block) * block for n in (inputs, outputs))
    operands = s.input(1, inputs, side, side), s.weight(outputs, inputs, kernel, kernel), s.weight(outputs)
    return s.group(s.op("NchwcConv", *operands, block=block, activation="Relu", **window(kernel, stride)))


def matmul_sections(block):
    """Each with its title, and its groups by name."""

    def each(make, cases):
        return {f"{name} {'x'.join(map(str, shape))}": make(*shape) for name, shape in cases.items()}

    activated = {
        f"{activation} {name}": group
        for activation in ("GELU", "SiLU")
        for name, group in each(partial(linear, activation), ACTIVATED).items()
    }
    found = {
        "core": ("The core alone (target 1.0)", each(matmul, CORE)),
        "tail": ("Matmul + bias + activation (target 1.08 where the tail is a tenth)", activated),
        "qkv": ("BERT's Q, K and V with their transposes", {"128 tokens": qkv(128, 768, 12)}),
        "conv": (
            "Conv + BatchNorm + ReLU in NCHW; theirs is folded and blocked for free",
            each(conv_norm_relu, CONVS),
        ),
    }
    if block:
        found["blocked"] = ("Conv + ReLU in the blocked layout", each(partial(blocked_conv, block), CONVS))
    return found


def attention(form, keys, queries=None, batch=1, heads=12, depth=64):
    queries, is_exported = queries or keys, form == "exported"

    def tensor(name, length):
        shape = (batch, length, heads, depth) if is_exported else (batch, heads, length, depth)
        return f"float[{','.join(map(str, shape))}] {name}"

    def heads_moved(to, source):
        return f"{to} = {'Transpose<perm=[0,2,1,3]>' if is_exported else 'Identity'}({source})"

    mask = "" if form == "bare" else f", float[1,1,{queries},{keys}] mask"
    text = f"""<ir_version: 9, opset_import: ["" : 18]>
    g ({tensor("Q", queries)}, {tensor("K", keys)}, {tensor("V", keys)}{mask}) => ({tensor("Y", queries)})
    <float scale = {{{depth**-0.5}}}, float zero = {{0}}> {{
        {heads_moved("q", "Q")}
        {heads_moved("v", "V")}
        k = Transpose<perm={[0, 2, 3, 1] if is_exported else [0, 1, 3, 2]}>(K)
        dots = MatMul(q, k)
        scaled = Mul(dots, scale)
        {"scores = Add(scaled, mask)" if mask else "scores = Identity(scaled)"}
        p = Softmax<axis=-1>(scores)
        {"void = IsNaN(p) weights = Where(void, zero, p)" if is_exported else "weights = Identity(p)"}
        y = MatMul(weights, v)
        {heads_moved("Y", "y")}
    }}"""
    graph = import_model(onnx_ir.from_proto(onnx.parser.parse_model(text))).graph
    return cut(graph, graph.working_nodes).group


def attention_sections():
    return {
        "speed": {f"{form}: {FORMS[form]}": attention(form, 512) for form in FORMS},
        "lengths": {
            f"{form}, {n} keys": attention(form, n) for form in ("bare", "exported") for n in LENGTHS
        },
        "models": {name: attention(**shape) for name, shape in ATTENTION_SHAPES.items()},
    }


def embedding_sum(b, rows, width, batch, bag):
    looked_up = b.op("Gather", b.weight(rows, width), b.input(batch, bag, dtype="i64"), axis=0)
    return b.op("ReduceSum", looked_up, axes=(1,), keepdims=0)


def embedding_norm(b):
    words, kinds = (
        b.op("Gather", b.weight(n, 768), b.input(1, 128, dtype="i64"), axis=0) for n in (30522, 2)
    )
    summed = b.op("Add", b.op("Add", words, kinds), b.weight(1, 128, 768))
    return b.op("LayerNormalization", summed, b.weight(768), b.weight(768), axes=(2,))


def adamw(b, count, size):
    """The step's three scalars come from outside, as they would from the ops that all the updates share."""
    decay, step, correction = b.input(1), b.input(1), b.input(1)
    results = []
    for _ in range(count):
        weight, gradient, mean, variance = (b.input(size) for _ in range(4))
        mean = b.op("Add", b.op("Mul", mean, 0.9), b.op("Mul", gradient, 0.1))
        square = b.op("Mul", b.op("Mul", gradient, gradient), 0.001)
        variance = b.op("Add", b.op("Mul", variance, 0.999), square)
        spread = b.op("Add", b.op("Div", b.op("Sqrt", variance), correction), 1e-8)
        change = b.op("Mul", step, b.op("Div", mean, spread))
        results += [mean, variance, b.op("Sub", b.op("Mul", weight, decay), change)]
    return results


def depthwise(b, channels, side, taps, stride, setting):
    """In the setting that ONNX Runtime leaves it in, in each network."""
    x = b.input(1, side, side, channels) if setting == "ConvNeXt" else b.input(1, channels, side, side)
    weights = b.weight(channels, 1, taps, taps), b.weight(channels)
    attrs = {"group": channels, "strides": (stride,) * 2, "pads": (taps // 2,) * 4}
    if setting == "planes":
        return b.op("Relu", b.op("Conv", x, *weights, **attrs))
    conv = partial(b.op, "NchwcConv", block=BLOCK, **attrs)
    if setting == "MobileNet":
        return conv(x, *weights, activation="Clip", activation_alpha=0.0, activation_beta=6.0)
    if setting == "ConvNeXt":
        y = conv(b.op("ReorderInput", x, block=BLOCK, channels_last=1), *weights)
    else:
        y = b.op("QuickGelu", conv(b.op("QuickGelu", x, alpha=1.0), *weights), alpha=1.0)
    return b.op("ReorderOutput", y, block=BLOCK, channels_last=int(setting == "ConvNeXt"))


def pool(b, op, channels, side, taps, stride, producer=""):
    x = b.input(1, channels, side, side)
    attrs = {"kernel_shape": (taps,) * 2, "strides": (stride,) * 2, "pads": ((taps - 1) // 2,) * 4}
    attrs |= {"block": BLOCK} if op.startswith("Nchwc") else {}
    return b.op(op, b.op(producer, x) if producer else x, **attrs)


def resize_add(b, op, channels, side, mode, up=2, down=1):
    attrs = {"up": (1, 1, up, up), "down": (1, 1, down, down), "mode": mode}
    attrs |= {"block": BLOCK} if op.startswith("Nchwc") else {}
    attrs |= {"coordinates": "asymmetric", "rounding": "floor"} if mode == "nearest" else {}
    y = b.op(op, b.input(1, channels, side, side), **attrs)
    return b.op("Add", y, b.input(*b.types[y].shape))


def case(build, *args):
    def group():
        outputs = build(b := Builder(), *args)
        return b.group(*(outputs if isinstance(outputs, list) else [outputs]))

    return group


FAMILY_CASES = {
    "gather": {
        "sum of 512 of 100,000 rows of 64, batch 64 (target 1.8x)": case(embedding_sum, 100_000, 64, 64, 512),
        "sum of 20 of 100,000 rows of 64, batch 128": case(embedding_sum, 100_000, 64, 128, 20),
        "BERT's embeddings, add and norm": case(embedding_norm),
    },
    "horizontal": {"64 AdamW updates of 1,024 (target 3x)": case(adamw, 64, 1024)},
    "depthwise": {
        "NCHWc 3x3, 32x112x112, ReLU6": case(depthwise, 32, 112, 3, 1, "MobileNet"),
        "NCHWc 3x3 stride 2, 96x112x112, ReLU6": case(depthwise, 96, 112, 3, 2, "MobileNet"),
        "NCHWc 3x3, 384x14x14, ReLU6": case(depthwise, 384, 14, 3, 1, "MobileNet"),
        "NCHWc 3x3, 960x7x7, ReLU6": case(depthwise, 960, 7, 3, 1, "MobileNet"),
        "NCHWc 3x3, 144x56x56, SiLU on both sides, into planes": case(
            depthwise, 144, 56, 3, 1, "EfficientNet"
        ),
        "NCHWc 5x5 stride 2, 144x56x56, SiLU on both sides, into planes": case(
            depthwise, 144, 56, 5, 2, "EfficientNet"
        ),
        "NCHWc 5x5, 672x14x14, SiLU on both sides, into planes": case(
            depthwise, 672, 14, 5, 1, "EfficientNet"
        ),
        "NCHWc 7x7, 96x56x56, from and to channels last": case(depthwise, 96, 56, 7, 1, "ConvNeXt"),
        "NCHWc 7x7, 768x7x7, from and to channels last": case(depthwise, 768, 7, 7, 1, "ConvNeXt"),
        "NCHW 3x3, 144x56x56, ReLU": case(depthwise, 144, 56, 3, 1, "planes"),
        "NCHW 3x3 stride 2, 144x56x56, ReLU": case(depthwise, 144, 56, 3, 2, "planes"),
        "NCHW 7x7, 384x14x14, ReLU": case(depthwise, 384, 14, 7, 1, "planes"),
    },
    "window": {
        "NCHWc max 3x3 stride 2, 64x112x112": case(pool, "NchwcMaxPool", 64, 112, 3, 2),
        "NCHWc ReLU, max 2x2 stride 2, 64x112x112": case(pool, "NchwcMaxPool", 64, 112, 2, 2, "Relu"),
        "NCHWc Tanh, average 3x3, 192x28x28": case(pool, "NchwcAveragePool", 192, 28, 3, 1, "Tanh"),
        "NCHWc nearest 2x, add, 256x28x28": case(resize_add, "NchwcUpsample", 256, 28, "nearest"),
        "NCHWc linear 2x, add, 256x28x28": case(resize_add, "NchwcUpsample", 256, 28, "linear"),
        "NCHW ReLU, max 3x3 stride 2, 30x112x112": case(pool, "MaxPool", 30, 112, 3, 2, "Relu"),
        "NCHW Tanh, average 3x3, 30x56x56": case(pool, "AveragePool", 30, 56, 3, 1, "Tanh"),
        "NCHW nearest 2x, add, 30x56x56": case(resize_add, "Resize", 30, 56, "nearest"),
        "NCHW linear 2x, add, 30x56x56": case(resize_add, "Resize", 30, 56, "linear"),
        "NCHW linear 2/3, add, 3x336x336": case(resize_add, "Resize", 3, 336, "linear", 2, 3),
    },
}


def elements(sample):
    return max(tensor.elements for tensor in sample.group.types.values())


def zoo_single_ops(wanted):
    """The zoo's distinct single ops that are large enough, by op, the smallest first."""
    found = defaultdict(dict)
    for path in ZOO_CORE:
        planner = Planner(graph := load(path).graph)
        for at in graph.working_nodes:
            op = graph.nodes[at].op
            if (not wanted or op in wanted) and not why_illegal(planner, [at], TARGETS["cpu"].limits):
                sample = sample_of(graph, [[at]])
                if elements(sample) >= MIN_ELEMENTS:
                    found[op][sample.key] = sample
    return {op: sorted(found[op].values(), key=lambda s: (elements(s), s.key)) for op in sorted(found)}
