import onnx
import pytest

from hostutil.errors import ModelError
from opgraph.onnx_io.importer import load
from tests.opgraph.onnx_runs import parse

RELU = "g (float[2] X) => (float[2] Y) { Y = Relu(X) }"


def serialised(body):
    return parse(f"g (float[2] X) => (float[2] Y) {body}").SerializeToString()


@pytest.mark.parametrize(("line_end", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-16"), ("\r", "utf-8-sig")])
def test_reads_text_however_it_was_saved(tmp_path, line_end, encoding):
    (tmp_path / "m.OnnxTxt").write_text(
        "# A comment.\n" + onnx.printer.to_text(parse(RELU)), encoding, newline=line_end
    )
    assert [node.op for node in load(tmp_path / "m.OnnxTxt").graph.nodes] == ["Relu"]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("m.onnx", b"", "empty"),
        ("m.onnx", b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        ("m.onnx", b"PK\x03\x04" + bytes(40), "PyTorch"),
        ("m.onnx", b'\x10\0\0\0\0\0\0\0{"w":{"a":1234}}', "safetensors"),
        ("m.pt", b"\x80\x04\x95" + bytes(40), "torch.onnx.export"),
        ("m.onnx", b"\n<!DOCTYPE html>", "web page"),
        ("m.onnx", b"\x1f\x8b\x08" + bytes(40), "unpack"),
        ("m.onnx", onnx.printer.to_text(parse(RELU)).encode(), "suffix .onnxtxt"),
        ("m.onnxtxt", parse(RELU).SerializeToString(), "binary ONNX"),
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


def test_a_huge_file_of_another_format_is_named_without_being_read(tmp_path):
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(b'\x08\x01\0\0\0\0\0\0{"w":')
        file.truncate(1 << 36)
    with pytest.raises(ModelError, match="it is a safetensors file"):
        load(tmp_path / "model.safetensors")
