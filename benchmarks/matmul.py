"""Times matmul and convolution kernels against stock ONNX Runtime, with call costs on neither side.

python benchmarks/matmul.py [--only core,tail,qkv,conv,blocked] [--threads 2]
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from statistics import geometric_mean

from gpu_profiler.backends.registry import open_device
from gpu_profiler.profile import time_groups
from opgraph.fusion.group import cut
from opgraph.graph import Graph, Node
from opgraph.ops.table import OPS
from opgraph.ops.tensors import TensorType
from opgraph.type_inference import result_types
from ort_backend.sessions import nchwc_block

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
WORTHWHILE_TAIL = 0.1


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


def sections(block):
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


def tail_shares(timings, device):
    """How much of ONNX Runtime's time is not its bare matmul's."""
    bare = time_groups([matmul(*shape) for shape in ACTIVATED.values()], device)
    bare_us = [measurement.timing.unfused_us for measurement in bare] * 2
    return [1 - us / timing.unfused_us for us, timing in zip(bare_us, timings, strict=True)]


def report(key, title, groups, device):
    timings = [measurement.timing for measurement in time_groups(groups.values(), device)]
    shares = tail_shares(timings, device) if key == "tail" else [None] * len(timings)
    print(f"\n{title:72} {'ours, us':>9} {'theirs, us':>11}")
    for name, timing, share in zip(groups, timings, shares, strict=True):
        note = "" if share is None else f"  tail {share:.0%}"
        print(f"  {name:70} {timing.fused_us:9.1f} {timing.unfused_us:11.1f} {timing.speedup:6.2f}x{note}")
    counted = [
        t.speedup
        for t, share in zip(timings, shares, strict=True)
        if share is None or share >= WORTHWHILE_TAIL
    ]
    if len(counted) > 1:
        print(f"  geometric mean of {len(counted)}: {geometric_mean(counted):.3f}x", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", type=lambda names: names.split(","), help="only these sections")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    chosen = {key: one for key, one in sections(nchwc_block()).items() if key in (options.only or [key])}
    with tempfile.TemporaryDirectory() as cache_dir:
        device = open_device("cpu", options.threads, 0, Path(cache_dir))
        print(f"{device.info}; {device.versions['compiler']}; {device.versions['runtime']}")
        time_groups(
            [group for _, groups in chosen.values() for group in groups.values()], device, compile_only=True
        )
        for key, (title, groups) in chosen.items():
            report(key, title, groups, device)


if __name__ == "__main__":
    main()
