import os

import pytest

from hostutil.errors import FusemineError
from opgraph.files.find_models import find_models, search_folders


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return [folder / name for name in names]


def test_models_are_found_at_any_depth_and_under_any_name(tmp_path):
    models = touch(tmp_path, "A.ONNX", "a b/模型 é.onnx", "line\nbreak.onnxtxt", "x.onnx/deep/m.onnx")
    others = touch(tmp_path, "a b/model.safetensors", "m.PT", "pytorch_model-1.bin")
    touch(tmp_path, "notes.txt", "m.onnx.data", "weights.bin", ".git/m.onnx")
    found = search_folders([tmp_path])
    assert (found.models, found.others) == (models, others)


def test_links_are_followed_and_each_file_is_found_once_under_its_own_name(tmp_path):
    [model, outside] = touch(tmp_path, "top/real/m.onnx", "outside/n.onnx")
    top = tmp_path / "top"
    for link, target in {
        "a": "real",
        "a.onnx": model,
        "real/up": "..",
        "self": "self",
        "out": outside.parent,
    }.items():
        (top / link).symlink_to(target)
    assert find_models([top, top, model]) == [top / "out" / "n.onnx", model]


def test_what_is_named_like_a_model_is_listed_without_being_opened(tmp_path):
    os.mkfifo(tmp_path / "pipe.onnx")
    (tmp_path / "broken.onnx").symlink_to("nothing")
    (tmp_path / "self.onnx").symlink_to("self.onnx")
    assert [path.stem for path in find_models([tmp_path])] == ["broken", "pipe", "self"]


def test_a_workspace_s_cache_holds_no_models_of_the_user(tmp_path):
    touch(tmp_path, "home/workspace.json", "home/cache/optimised/1.onnx")
    models = touch(tmp_path, "cache/m.onnx", "home/m.onnx")
    assert find_models([tmp_path]) == models


def test_a_folder_that_cannot_be_read_is_named_and_the_rest_is_searched(tmp_path):
    models = touch(tmp_path, "m.onnx")
    # Permissions would not stop root, but a path that is too long does.
    parent = os.open(tmp_path, os.O_RDONLY)
    for name in ["d" * 250] * 18:
        os.mkdir(name, dir_fd=parent)
        child = os.open(name, os.O_RDONLY, dir_fd=parent)
        os.close(parent)
        parent = child
    os.close(parent)
    found = search_folders([tmp_path])
    [(folder, message)] = found.unreadable.items()
    assert found.models == models and message.startswith(f"{folder}: the folder cannot be read")


def test_a_missing_path_is_an_error(tmp_path):
    with pytest.raises(FusemineError, match="absent: No such file"):
        find_models([tmp_path / "absent"])
