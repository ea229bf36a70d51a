import io

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from opgraph.files.external_data import is_external, offset_of, size_bytes
from opgraph.files.protos import all_tensors
from opgraph.files.read_model import parsed_model
from opgraph.files.skip_weights import without_weights


def tensor(name, elements):
    return numpy_helper.from_array(np.arange(elements, dtype=np.float32) + len(name), name)


def with_weights_everywhere():
    out = [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)]
    branch = helper.make_graph([], "branch", [], out, [tensor("inner", 17_000)])
    nodes = [
        helper.make_node("Constant", [], ["k"], value=tensor("constant", 18_000)),
        helper.make_node("If", ["c"], ["y"], then_branch=branch, else_branch=branch),
    ]
    short = tensor("short", 20_000)
    short.dims[0] += 1
    weights = [tensor("w", 19_000), tensor("small", 4096), short]
    return helper.make_model(helper.make_graph(nodes, "g", [], out, weights), doc_string="after the graph")


def restored(model, content):
    for each in filter(is_external, all_tensors(model)):
        each.raw_data = content[offset_of(each) :][: size_bytes(each)]
        each.ClearField("external_data")
        each.ClearField("data_location")
    return model


def test_large_whole_tensors_stay_in_the_file_at_any_depth(tmp_path):
    model, path = with_weights_everywhere(), tmp_path / "m.onnx"
    onnx.save(model, path)
    read = parsed_model(path, skip_weights=True)
    assert [t.name for t in all_tensors(read) if is_external(t)] == ["w", "constant", "inner", "inner"]
    assert restored(read, path.read_bytes()) == model


CONTENT = with_weights_everywhere().SerializeToString()
HEADS = [max(CONTENT.index(name) - 30, 0) for name in (b"Constant", b"inner", b"short", b"after")]


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.sampled_from(HEADS), st.integers(0, 60), st.binary(max_size=2), st.integers(0, 2))
def test_a_damaged_file_reads_as_protobuf_reads_it(head, offset, added, removed):
    content = CONTENT[: head + offset] + added + CONTENT[head + offset + removed :]

    def parsed(data):
        try:
            return restored(onnx.ModelProto.FromString(data), content)
        except DecodeError:
            return None

    assert parsed(without_weights(io.BytesIO(content), "m.onnx")) == parsed(content)
