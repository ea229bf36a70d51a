import random

import numpy as np
import onnx
import pytest

from opgraph.errors import FusemineError
from opgraph.model_files import ModelError, find_models, read_model
from opgraph.onnx_in import import_model, load
from tests.opgraph.onnx_runs import CASES, ROOT, parse

RELU = "g (float[2] X) => (float[2] Y) { Y = Relu(X) }"


def serialised(body):
    return parse(f"g (float[2] X) => (float[2] Y) {body}").SerializeToString()


def test_finds_models_of_any_case_once_and_in_order(tmp_path):
    (tmp_path / "deep.onnx").mkdir()
    for name in ("b.ONNX", "deep.onnx/c.onnxtxt", "a.onnx", "a.onnx.data", "notes.txt"):
        (tmp_path / name).touch()
    found = find_models([tmp_path / "b.ONNX", tmp_path])
    assert found == [tmp_path / name for name in ("a.onnx", "b.ONNX", "deep.onnx/c.onnxtxt")]


def test_a_missing_path_is_an_error(tmp_path):
    with pytest.raises(FusemineError, match="nowhere: No such file"):
        find_models([tmp_path / "nowhere"])


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_reads_text_whatever_its_line_ends_and_the_case_of_its_suffix(tmp_path, line_end):
    (tmp_path / "m.OnnxTxt").write_text(
        "# A comment.\n" + onnx.printer.to_text(parse(RELU)), newline=line_end
    )
    assert [node.op for node in load(tmp_path / "m.OnnxTxt").graph.nodes] == ["Relu"]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("m.onnx", b"", "empty"),
        ("m.onnx", b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        ("m.onnx", b"PK\x03\x04" + bytes(40), "PyTorch"),
        ("m.onnx", b'\x10\0\0\0\0\0\0\0{"w":{"a":1234}}', "safetensors"),
        ("m.onnx", parse(RELU).SerializeToString()[:30], "corrupt"),
        ("m.onnx", onnx.ModelProto(ir_version=9).SerializeToString(), "no graph"),
        ("m.onnx", serialised("{ A = Relu(Y) Y = Relu(A) }"), "cycle"),
        ("m.onnx", serialised("{ Y = Relu(Y) }"), "cycle"),
        ("m.onnx", serialised("{ Y = Add(X, ghost) }"), "'ghost' is read, but nothing produces it"),
        ("m.onnx", serialised("{ Z = Relu(X) }"), "'Y' is read"),
        ("m.onnx", serialised("{ Y = Relu(X) Y = Neg(X) }"), "'Y'"),
        (
            "m.onnx",
            serialised('{ Y = custom.F(X) } <domain: "custom"> F (x) => (y) { y = custom.F(x) }'),
            "functions",
        ),
        ("m.onnxtxt", b"g (float[2] X) => oops", "line: 1"),
        ("m.onnxtxt", b"\xff\xfe", "corrupt"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ModelError) as error:
        load(tmp_path / name)
    assert str(error.value).startswith(f"{tmp_path / name}: ")
    assert cause in str(error.value).removeprefix(str(tmp_path))


def test_external_data_is_optional_and_gives_only_small_constants(tmp_path):
    proto = parse("g (float[100] X) => (float[100] Y) { A = Add(X, w) Y = Mul(A, c) }")
    for name, array in {"w": np.ones(100, np.float32), "c": np.array(2, np.float32)}.items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    assert load(tmp_path / "m.onnx").graph.literals == {"c": 2}
    (tmp_path / "m.data").unlink()
    graph = load(tmp_path / "m.onnx").graph
    assert (graph.literals, [node.kind for node in graph.nodes]) == ({}, ["pointwise"] * 2)


def test_external_data_outside_the_models_folder_is_not_read(tmp_path):
    (tmp_path / "models").mkdir()
    np.ones(1, np.float32).tofile(tmp_path / "private")
    proto = parse("g (float[2] X) => (float[2] Y) { Y = Mul(X, c) }")
    constant = proto.graph.initializer.add(
        name="c", data_type=onnx.TensorProto.FLOAT, data_location="EXTERNAL"
    )
    constant.external_data.add(key="location", value="../private")
    (tmp_path / "models" / "m.onnx").write_bytes(proto.SerializeToString())
    assert load(tmp_path / "models" / "m.onnx").graph.literals == {}


@pytest.mark.filterwarnings("ignore:Ignoring unknown external data key")
@pytest.mark.parametrize("count", [400, pytest.param(10_000, marks=pytest.mark.slow)])
def test_damaged_bytes_give_a_graph_or_a_model_error(tmp_path, count):
    rng, path, refused = random.Random(count), tmp_path / "m.onnx", 0
    sources = [onnx.parser.parse_model(case.read_text()).SerializeToString() for case in CASES]
    sources += [
        (ROOT / "data" / "zoo" / f"{name}.onnx").read_bytes()
        for name in ("preprocessing", "lstm", "unet_block", "bert_dynamic")
    ]
    for _ in range(count):
        data = bytearray(rng.choice(sources))
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.choice((0, 1, 2, 7, 127, rng.randrange(256)))
        path.write_bytes(data)
        try:
            import_model(read_model(path), symbolic=rng.random() < 0.5)
        except ModelError:
            refused += 1
    assert 0 < refused < count
