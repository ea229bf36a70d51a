import numpy as np
import onnx

from opgraph.files.external_data import is_external, offset_of
from ort_backend.load.weights import move_weights, read_tensor
from tests.ort_backend.applied import model_of, normal, saved


def test_moving_a_data_file_copies_only_what_is_not_aligned(tmp_path):
    arrays = {"first": normal(2000), "odd": normal(1001), "small": normal(3), "inside": normal(500)}
    model = model_of("g (float[1] x) => (float[1] y) { y = Neg(x) }", **arrays)
    (folder := tmp_path / "from").mkdir()
    path = saved(model, folder / "m.onnx", save_as_external_data=True, location="w", size_threshold=3000)
    model, size = onnx.load(path, load_external_data=False), (folder / "w").stat().st_size
    move_weights(model, folder, tmp_path / "data")
    for tensor in model.graph.initializer:
        np.testing.assert_array_equal(read_tensor(tensor, tmp_path), arrays[tensor.name])
    offsets = {tensor.name: offset_of(tensor) for tensor in model.graph.initializer if is_external(tensor)}
    assert offsets.pop("first") == 0 and offsets.keys() == {"odd", "inside"}
    assert all(offset >= size and offset % 4096 == 0 for offset in offsets.values())
