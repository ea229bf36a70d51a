import errno

import pytest

from hostutil.file_cache import CacheError, FileCache, Kind

TEXT = Kind("text", ".txt")


def writing(text):
    def build(scratch):
        (scratch / "made").write_text(text)
        return scratch / "made"

    return build


def raising(error):
    def build(scratch):
        writing("half")(scratch)
        raise error

    return build


def test_an_entry_is_built_once_for_its_key_and_again_if_damaged(tmp_path):
    cache = FileCache(tmp_path / "new")
    entry = cache.get_or_build(TEXT, {"a": 1, "b": 2}, writing("first"))
    assert cache.get_or_build(TEXT, {"b": 2, "a": 1}, writing("second")).read_text() == "first"
    assert cache.get_or_build(TEXT, {"a": 1, "b": 3}, writing("third")).read_text() == "third"
    entry.write_text("fir5t")
    assert cache.get_or_build(TEXT, {"a": 1, "b": 2}, writing("fourth")).read_text() == "fourth"


def test_a_full_disk_is_named_and_leaves_nothing(tmp_path):
    full = OSError(errno.ENOSPC, "No space left on device")
    with pytest.raises(CacheError, match=f"{tmp_path}: cannot write the text cache: No space.*Make room"):
        FileCache(tmp_path).get_or_build(TEXT, 1, raising(full))
    assert not list(tmp_path.iterdir())


def test_a_builds_own_error_is_not_blamed_on_the_cache(tmp_path):
    with pytest.raises(FileNotFoundError):
        FileCache(tmp_path).get_or_build(TEXT, 1, raising(FileNotFoundError(errno.ENOENT, "no model")))


@pytest.mark.parametrize("in_the_way", [".", "text"])
def test_a_file_in_a_folders_place_is_a_clear_error(tmp_path, in_the_way):
    (file := tmp_path / "cache" / in_the_way).parent.mkdir(exist_ok=True)
    file.touch()
    with pytest.raises(CacheError, match=r"cannot write the text cache: File exists\.$"):
        FileCache(tmp_path / "cache").put(TEXT, 1, b"")
