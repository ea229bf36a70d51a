"""Models as ONNX Runtime lays them out here, turned to the other block size and back."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper, numpy_helper

from opgraph.files.protos import all_initializers, all_nodes
from opgraph.files.read_model import model_of as view_of
from opgraph.onnx_io.importer import import_model
from ort_backend.portable.branches import on_block
from ort_backend.portable.plain_ops import in_plain_ops
from ort_backend.portable.reblock import reblocked, with_declared_padding
from ort_backend.sessions import NCHWC_DOMAIN, nchwc_block
from tests.ort_backend.applied import model_of, normal, session_of

HOME = nchwc_block()
pytestmark = pytest.mark.skipif(HOME not in (8, 16), reason="ONNX Runtime has no NCHWc layout here")


class Network:
    """Random layers of every kind that ONNX Runtime blocks, with channels that suit either block or none."""

    def __init__(self, seed, opset):
        self.random, self.opset, self.nodes, self.weights = np.random.default_rng(seed), opset, [], []

    def op(self, op_type, *inputs, **attrs):
        self.nodes.append(helper.make_node(op_type, inputs, [name := f"v{len(self.nodes)}"], **attrs))
        return name

    def constant(self, array):
        self.weights.append(numpy_helper.from_array(np.float32(array), name := f"w{len(self.weights)}"))
        return name

    def channels(self):
        return int(self.random.choice([4, 8, 12, 16, 20, 24, 32, 40, 48]))

    def conv(self, x, channels, filters, groups=1):
        taps, depth = int(self.random.choice([1, 3])), channels // groups
        w = self.random.standard_normal((filters, depth, taps, taps)) / taps / depth**0.5
        bias = [self.constant(self.random.standard_normal(filters))] if self.random.random() < 0.8 else []
        return self.op("Conv", x, self.constant(w), *bias, group=groups, pads=[taps // 2] * 4)

    def upsampled(self, x):
        mode = str(self.random.choice(["nearest", "linear"]))
        if self.opset < 10:
            return self.op("Upsample", x, scales=[1.0, 1.0, 2.0, 2.0], mode=mode)
        scales = self.constant([1, 1, 2, 2])
        if self.opset == 10:
            return self.op("Resize", x, scales, mode=mode)
        exact = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return self.op(
            "Resize", x, self.constant([]), scales, mode=mode, **exact if mode == "nearest" else {}
        )

    def layer(self, kind, x, channels):
        other = self.channels()
        match kind:
            case "dense":
                return self.op("Sigmoid", self.conv(x, channels, other)), other
            case "depthwise":
                return self.op("Relu", self.conv(x, channels, channels, channels)), channels
            case "grouped":
                return self.conv(self.conv(x, channels, 2 * other), 2 * other, 2 * other, 2), 2 * other
            case "residual":
                return self.op("Relu", self.op("Add", self.conv(x, channels, channels), x)), channels
            case "concat":
                return self.op("Concat", self.conv(x, channels, other), x, axis=1), other + channels
            case "gate":
                x = self.conv(x, channels, other)
                return self.op("Add", x, self.conv(self.op("GlobalAveragePool", x), other, other)), other
            case "pool":
                pool = str(self.random.choice(["MaxPool", "AveragePool"]))
                return self.upsampled(self.op(pool, x, kernel_shape=[2, 2], strides=[2, 2])), channels
        return self.op("Sin", x), channels

    def model(self, size):
        kinds = ["dense", "depthwise", "grouped", "residual", "concat", "gate", "pool", "planar"]
        x, channels = self.conv("x", 3, first := self.channels()), first
        for kind in self.random.permutation(kinds * 2):
            x, channels = self.layer(kind, x, channels)
        if self.random.random() < 0.5:
            x = self.op("Transpose", x, perm=[0, 2, 3, 1])
        inputs = [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [size[0], 3, *size[1:]])]
        outputs = [helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, None)]
        graph = helper.make_graph(self.nodes, "g", inputs, outputs, self.weights)
        return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", self.opset)])


def laid_out(model, folder):
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "blocked.onnx"), 4
    ort.InferenceSession(model.SerializeToString(), options)
    return onnx.load(folder / "blocked.onnx")


def types_of(model, block):
    return import_model(view_of(model), symbolic=True, nchwc_block=block).graph.types


def turned(model, old, new, folder):
    """With the content of its new weights."""
    changed = reblocked(model, types_of(model, old), folder, old, new)
    weights = all_initializers(changed.model.graph)
    for name, (source, packing) in changed.derived.items():
        weights[name].CopyFrom(
            numpy_helper.from_array(packing.unpack(numpy_helper.to_array(weights[source])), name)
        )
    return changed


def filter_shapes(model):
    weights = all_initializers(model.graph)
    convs = (node for node in all_nodes(model) if (node.domain, node.op_type) == (NCHWC_DOMAIN, "Conv"))
    return {node.output[0]: list(weights[node.input[1]].dims) for node in convs}


def assert_same(model, wanted, feeds, **options):
    np.testing.assert_allclose(session_of(model, **options).run(None, feeds)[0], wanted, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(n, marks=pytest.mark.slow) for n in range(8, 40))]
)
def test_a_random_network_means_the_same_in_either_block_size(seed, tmp_path):
    size = ("N", "H", "W") if seed // 4 % 2 else (2, 6, 4)
    model, feeds = Network(seed, (7, 10, 11, 18)[seed % 4]).model(size), {"x": normal(2, 3, 6, 4)}
    [wanted], home, other = session_of(model).run(None, feeds), laid_out(model, tmp_path), 24 - HOME
    twin = turned(home, HOME, other, tmp_path).model
    assert all(shape[0] % other == 0 for shape in filter_shapes(twin).values())
    assert_same(in_plain_ops(twin, other), wanted, feeds)
    assert_same(turned(twin, other, HOME, tmp_path).model, wanted, feeds)
    padded = [with_declared_padding(m, types_of(m, b), b) for m, b in ((home, HOME), (twin, other))]
    for optimise in (False, True):
        assert_same(on_block(HOME, *padded), wanted, feeds, optimise=optimise)
        assert_same(on_block(other, *reversed(padded)), wanted, feeds, optimise=optimise)


def bottleneck(last):
    return model_of(
        """g (float[1,3,4,4] x) => (float[1,24,4,4] y) {
            a = Conv(x, w1)
            b = Sigmoid(a)
            c = Conv<group = 40>(b, w2)
            y = Conv(c, w3)
        }""",
        w1=normal(40, 3, 1, 1),
        w2=normal(40, 1, 1, 1),
        w3=last,
    )


@pytest.mark.parametrize("last", [normal(24, 40, 1, 1), np.zeros((24, 40, 1, 1), np.float32)])
def test_each_block_size_gets_no_more_padding_than_it_needs(last, tmp_path):
    wanted = {
        8: [[40, 3, 1, 1], [40, 1, 1, 1], [24, 40, 1, 1]],
        16: [[48, 3, 1, 1], [48, 1, 1, 1], [32, 48, 1, 1]],
    }
    twin = turned(laid_out(bottleneck(last), tmp_path), HOME, 24 - HOME, tmp_path)
    back = turned(twin.model, 24 - HOME, HOME, tmp_path)
    assert list(filter_shapes(twin.model).values()) == wanted[24 - HOME]
    assert list(filter_shapes(back.model).values()) == wanted[HOME]
    assert not twin.planar | back.planar
