import os

import pytest

from fusemine.workspace.workspace import Workspace
from hostutil.cache_pruning import LIMIT_BYTES
from hostutil.errors import FusemineError
from hostutil.file_cache import FileCache, Kind


def test_the_folder_comes_from_the_argument_then_the_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FUSEMINE_WORKSPACE", raising=False)
    assert Workspace.at().root == tmp_path / ".fusemine"
    monkeypatch.setenv("FUSEMINE_WORKSPACE", "named")
    assert Workspace.at().root == tmp_path / "named"
    assert Workspace.at("given").root == tmp_path / "given"


def test_the_cache_lasts_only_in_a_workspace_that_exists(tmp_path):
    workspace = Workspace.at(tmp_path / "w")
    with workspace.cache() as passing:
        assert passing.is_dir()
    assert not passing.exists()
    assert not workspace.root.exists()
    workspace.create()
    with workspace.cache() as lasting:
        assert lasting.parent == workspace.root
    assert lasting.is_dir()


def test_a_cache_over_its_limit_is_pruned_when_the_command_ends(tmp_path):
    workspace = Workspace.at(tmp_path)
    workspace.create()
    with workspace.cache() as cache:
        entry = FileCache(cache).put(Kind("sparse", ".bin"), "key", b"")
        os.truncate(entry, LIMIT_BYTES + 1)
    assert not entry.exists()


@pytest.mark.parametrize(
    ("text", "cause"), [('{"format": 2}', "upgrade"), ("", "damaged"), ('{"format": "x"}', "damaged")]
)
def test_a_newer_or_damaged_format_is_refused(tmp_path, text, cause):
    (tmp_path / "workspace.json").write_text(text)
    with pytest.raises(FusemineError, match=cause):
        Workspace.at(tmp_path)


def test_a_file_cannot_be_or_hold_a_workspace(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(FusemineError, match="is a file"):
        Workspace.at(tmp_path / "file")
    with pytest.raises(FusemineError, match="cannot make a workspace"):
        Workspace.at(tmp_path / "file" / "w").create()
