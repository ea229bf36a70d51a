"""ONNX models without weights, made to order: varied ones of the zoo's size, and very large ones."""

import random

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

ACTIVATIONS = ("Relu", "Tanh", "Sigmoid", "Softplus", "Elu", "HardSwish", "LeakyRelu", "gelu", "silu")
# Rules of each kind, for planning the large models.
RULES = """
rule merge for cpu { pattern any -> any  guard recompute <= 1 and bytes_saved >= 1 KiB  rewrite fuse }
rule gate for cpu { pattern Mul(Mul(x, Sigmoid(x)), y)  guard dtype == f32  rewrite fuse }
rule attention for cpu { pattern attention  guard sequence_length >= 64  rewrite fuse }
rule batch for cpu { pattern matmul || matmul  guard constant_weights == 1  rewrite batch }
rule beside for cpu { pattern any || any  guard sibling_bytes <= 64 KiB and siblings <= 16  rewrite fuse }
"""


class Maker:
    def __init__(self):
        self.nodes, self.inputs, self.tensors = [], [], []

    def input(self, *shape):
        self.inputs.append(helper.make_tensor_value_info(f"x{len(self.inputs)}", TensorProto.FLOAT, shape))
        return self.inputs[-1].name

    def weight(self, *shape):
        tensor = TensorProto(name=f"w{len(self.tensors)}", dims=shape, data_type=TensorProto.FLOAT)
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value="absent.weights")
        self.tensors.append(tensor)
        return tensor.name

    def op(self, op, *operands, results=1, **attrs):
        """A float or a list of integers becomes a constant."""
        inputs = [x if isinstance(x, str) else self._constant(x) for x in operands]
        outputs = [f"v{len(self.nodes)}_{at}" for at in range(results)]
        self.nodes.append(helper.make_node(op, inputs, outputs, **attrs))
        return outputs[0] if results == 1 else outputs

    def linear(self, x, inner, outer, bias=True):
        product = self.op("MatMul", x, self.weight(inner, outer))
        return self.op("Add", product, self.weight(outer)) if bias else product

    def activation(self, kind, x):
        if kind == "gelu":
            gate = self.op("Add", self.op("Erf", self.op("Div", x, 2**0.5)), 1.0)
            return self.op("Mul", self.op("Mul", x, gate), 0.5)
        return self.op("Mul", x, self.op("Sigmoid", x)) if kind == "silu" else self.op(kind, x)

    def norm(self, kind, x, width):
        if kind == "op":
            return self.op("LayerNormalization", x, self.weight(width), self.weight(width))
        if kind == "layer":
            x = self.op("Sub", x, self.op("ReduceMean", x, axes=[-1]))
        spread = self.op(
            "Sqrt", self.op("Add", self.op("ReduceMean", self.op("Pow", x, 2.0), axes=[-1]), 1e-5)
        )
        x = self.op("Mul", self.op("Div", x, spread), self.weight(width))
        return self.op("Add", x, self.weight(width)) if kind == "layer" else x

    def save(self, path):
        """Each result that nothing reads is an output."""
        read = {name for node in self.nodes for name in node.input}
        unread = (name for node in self.nodes for name in node.output if name not in read)
        outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in unread]
        graph = helper.make_graph(self.nodes, "made", self.inputs, outputs, self.tensors)
        onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)

    def _constant(self, value):
        array = np.array(value, np.float32 if isinstance(value, float) else np.int64)
        self.tensors.append(numpy_helper.from_array(array, f"c{len(self.tensors)}"))
        return self.tensors[-1].name


def transformer(m, nodes, draw):
    """Every layer reads one mask, and one table of rotations if it has any."""
    batch, length, heads, head = (
        draw.randint(1, 8),
        draw.randint(16, 512),
        draw.randint(2, 16),
        8 * draw.randint(4, 16),
    )
    width, inner = heads * head, 64 * draw.randint(4, 64)
    norm, activation = draw.choice(("op", "layer", "rms")), draw.choice(ACTIVATIONS)
    bias, gated, rotary = (draw.random() < 0.5 for _ in range(3))
    x = m.input(batch, length, width)
    mask = m.op("Mul", m.op("Sub", 1.0, m.input(batch, 1, 1, length)), -1e4)
    cos, sin = (m.op(op, m.input(length, head)) if rotary else None for op in ("Cos", "Sin"))

    def split(y, rotated):
        y = m.op("Reshape", m.linear(y, width, width, bias), [batch, length, heads, head])
        y = m.op("Transpose", y, perm=[0, 2, 1, 3])
        if not rotated:
            return y
        low, high = (m.op("Slice", y, [a], [b], [3]) for a, b in ((0, head // 2), (head // 2, head)))
        turned = m.op("Concat", m.op("Neg", high), low, axis=3)
        return m.op("Add", m.op("Mul", y, cos), m.op("Mul", turned, sin))

    while len(m.nodes) < nodes:
        y = m.norm(norm, x, width)
        q, k, v = split(y, rotary), split(y, rotary), split(y, False)
        scores = m.op("Mul", m.op("MatMul", q, m.op("Transpose", k, perm=[0, 1, 3, 2])), head**-0.5)
        y = m.op("MatMul", m.op("Softmax", m.op("Add", scores, mask)), v)
        y = m.op("Reshape", m.op("Transpose", y, perm=[0, 2, 1, 3]), [batch, length, width])
        x = m.op("Add", x, m.linear(y, width, width, bias))
        y = m.norm(norm, x, width)
        hidden = m.activation(activation, m.linear(y, width, inner, bias))
        if gated:
            hidden = m.op("Mul", hidden, m.linear(y, width, inner, bias))
        x = m.op("Add", x, m.linear(hidden, inner, width, bias))


def convnet(m, nodes, draw):
    """Inverted residual blocks, hardly two of which are alike."""
    channels, size = 3, 8 * draw.randint(12, 48)
    activation, normed, excited = draw.choice(ACTIVATIONS), draw.random() < 0.5, draw.random() < 0.5

    def conv(x, inner, outer, kernel=1, stride=1, groups=1):
        weights = m.weight(outer, inner // groups, kernel, kernel), m.weight(outer)
        y = m.op("Conv", x, *weights, pads=[kernel // 2] * 4, strides=[stride] * 2, group=groups)
        return m.op("BatchNormalization", y, *(m.weight(outer) for _ in range(4))) if normed else y

    x = m.input(draw.randint(1, 8), channels, size, size)
    while len(m.nodes) < nodes:
        wide = channels * draw.choice((2, 4, 6))
        outer = channels if channels > 3 and draw.random() < 0.6 else 8 * draw.randint(2, 40)
        stride = 2 if outer != channels and size > 8 else 1
        y = m.activation(activation, conv(x, channels, wide))
        y = m.activation(activation, conv(y, wide, wide, draw.choice((3, 5)), stride, wide))
        if excited:
            squeezed = m.op("Relu", conv(m.op("GlobalAveragePool", y), wide, 8))
            y = m.op("Mul", y, m.op("Sigmoid", conv(squeezed, 8, wide)))
        y = conv(y, wide, outer)
        x, channels, size = m.op("Add", x, y) if outer == channels else y, outer, -(-size // stride)


def recurrent(m, nodes, draw):
    batch, width = draw.randint(1, 128), 16 * draw.randint(4, 64)
    squash = draw.choice(ACTIVATIONS)
    hidden, cell = m.input(batch, width), m.input(batch, width)
    while len(m.nodes) < nodes:
        gates = m.op("Add", *(m.linear(x, width, 4 * width) for x in (m.input(batch, width), hidden)))
        take, keep, give, new = m.op("Split", gates, results=4, axis=1)
        take, keep, give = (m.op("Sigmoid", gate) for gate in (take, keep, give))
        cell = m.op("Add", m.op("Mul", keep, cell), m.op("Mul", take, m.activation(squash, new)))
        hidden = m.op("Mul", give, m.activation(squash, cell))


def updates(m, nodes, draw):
    """Independent siblings, as in an optimiser's step."""
    decay, rate = draw.uniform(0.8, 0.999), m.input(1)
    shapes = [(16 * draw.randint(1, 64), 16 * draw.randint(1, 64)) for _ in range(4)]
    while len(m.nodes) < nodes:
        shape = draw.choice(shapes)
        gradient = m.input(*shape)
        mean = m.op("Add", m.op("Mul", m.input(*shape), decay), m.op("Mul", gradient, 1 - decay))
        step = m.op("Div", mean, m.op("Add", m.op("Sqrt", m.op("Mul", gradient, gradient)), 1e-8))
        m.op("Sub", m.input(*shape), m.op("Mul", step, rate))


def chain(m, nodes, draw):
    """No two groups are alike, and each grows to the most ops that a kernel holds."""
    x = m.input(4096)
    for step in range(nodes):
        x = m.op("Add", x, float(step))


def fan(m, nodes, draw):
    """One value that every other node reads."""
    hub = m.op("Exp", m.input(4096))
    for step in range(nodes - 1):
        m.op("Mul", hub, float(step))


def funnel(m, nodes, draw):
    """One Split into all the other nodes, and one Concat of them."""
    pieces = m.op("Split", m.input(nodes - 2, 64), results=nodes - 2)
    m.op("Concat", *(m.op("Exp", piece) for piece in pieces), axis=0)


def heads(m, nodes, draw):
    """Matmuls of one input, added up in a chain."""
    x = total = m.input(32, 64)
    while len(m.nodes) < nodes:
        total = m.op("Add", total, m.op("Relu", m.linear(x, 64, 64)))


def towers(m, nodes, draw):
    """Two long chains, one after the other in the file, with a rung from each step of one to the other."""
    left, right, rungs = m.input(32, 64), m.input(32, 64), []
    while len(m.nodes) < nodes // 2:
        rungs.append(left := m.op("Relu", m.linear(left, 64, 64)))
    for rung in rungs:
        right = m.op("Add", m.linear(right, 64, 64), rung)


LARGE = {make.__name__: make for make in (transformer, chain, fan, funnel, updates, heads, towers)}
_VARIED = (transformer, transformer, transformer, convnet, convnet, recurrent, transformer, updates)


def write_large(path, shape, nodes):
    LARGE[shape](maker := Maker(), nodes, random.Random(0))
    maker.save(path)


def write_varied(folder, models):
    """Each has its own sizes, depth and ops. Gives their mean number of nodes; the zoo's is 171."""
    nodes = 0
    for seed in range(models):
        draw, make = random.Random(seed), _VARIED[seed % len(_VARIED)]
        make(maker := Maker(), draw.randint(50, 280), draw)
        maker.save(folder / f"{make.__name__}{seed}.onnx")
        nodes += len(maker.nodes)
    return nodes / models
