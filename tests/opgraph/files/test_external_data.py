import numpy as np
import onnx
import pytest

from hostutil.errors import ModelError
from opgraph.files.read_model import model_bytes, model_of
from opgraph.onnx_io.importer import import_model, load
from tests.opgraph.onnx_runs import parse


def saved(folder, location="m.data"):
    """A model with a weight, and with a constant of 2 that kernels bake in."""
    folder.mkdir(parents=True, exist_ok=True)
    proto = parse("g (float[100] X) => (float[100] Y) { A = Add(X, w) Y = Mul(A, c) }")
    for name, array in {"c": np.array(2, np.float32), "w": np.ones(100, np.float32)}.items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    onnx.save(proto, folder / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    for tensor in proto.graph.initializer:
        tensor.external_data[0].value = location
    (folder / "m.onnx").write_bytes(proto.SerializeToString())
    return folder / "m.onnx"


def test_external_data_is_optional_and_gives_only_small_constants(tmp_path):
    path = saved(tmp_path)
    assert load(path).graph.literals == {"c": 2}
    (tmp_path / "m.data").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert load(path).graph.literals == {}
    (tmp_path / "m.data").unlink()
    graph = load(path).graph
    assert (graph.literals, [node.kind for node in graph.nodes]) == ({}, ["pointwise"] * 2)


def test_a_models_bytes_import_alike_without_its_files(tmp_path):
    path = saved(tmp_path)
    graph, data = load(path).graph, model_bytes(path)
    (tmp_path / "m.data").unlink()
    alone = import_model(model_of(onnx.ModelProto.FromString(data))).graph
    assert (alone.nodes, alone.literals, alone.constants) == (graph.nodes, {"c": 2}, {"w"})
    assert len(data) < 400


@pytest.mark.parametrize("location", ["../m.data", "{}/m.data", "link", "linked/m.data", "../absent"])
def test_data_outside_the_models_folder_is_refused(tmp_path, location):
    saved(tmp_path)
    path = saved(tmp_path / "models", location.format(tmp_path))
    (path.parent / "link").symlink_to(tmp_path / "m.data")
    (path.parent / "linked").symlink_to(tmp_path)
    with pytest.raises(ModelError, match=r"m\.onnx: .*outside the model's folder"):
        load(path)


def test_data_in_a_subgraph_or_a_function_is_held_to_the_folder_too(tmp_path):
    constant = 'Constant<value = float[1] t = ["location": "../x"]>()'
    branch = f"b () => (float[1] z) {{ z = {constant} }}"
    for body in (
        f"{{ Y = If<then_branch = {branch}, else_branch = {branch}>(X) }}",
        f'{{ Y = custom.F() }} <domain: "custom", opset_import: ["" : 11]> F () => (y) {{ y = {constant} }}',
    ):
        (tmp_path / "m.onnx").write_bytes(parse(f"g (bool X) => (float[1] Y) {body}").SerializeToString())
        with pytest.raises(ModelError, match="outside the model's folder"):
            load(tmp_path / "m.onnx")


def test_links_are_followed_in_the_folder_and_in_a_model_cache(tmp_path):
    blobs, snapshot = saved(tmp_path / "blobs").parent, tmp_path / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    (tmp_path / "backup").hardlink_to(blobs / "m.data")
    for name, blob in {"m.onnx": "1f", "m.data": "2e"}.items():
        (blobs / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    (tmp_path / "latest").symlink_to(snapshot)
    for folder in (snapshot, tmp_path / "latest"):
        assert load(folder / "m.onnx").graph.literals == {"c": 2}


def test_a_loop_of_links_is_absent_data(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    assert load(saved(tmp_path, "loop")).graph.literals == {}
