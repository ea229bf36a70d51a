import os
import subprocess
import sys
import time

import pytest

from hostutil import cache_pruning
from hostutil.cache_pruning import in_use
from hostutil.file_cache import FileCache, Kind

BLOB, LINK = Kind("blob", ".bin"), Kind("blob", ".link")
ENTRY_BYTES = 1 << 20
RUNNING = """
import pathlib, sys, time
from hostutil.cache_pruning import in_use
with in_use(pathlib.Path(sys.argv[1])):
    print(flush=True)
    time.sleep(600)
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """It has room for two entries."""
    monkeypatch.setattr(cache_pruning, "LIMIT_BYTES", 5 * ENTRY_BYTES // 2)
    return FileCache(tmp_path)


def age(files, hours):
    for file in files:
        os.utime(file, (time.time() - 3600 * hours,) * 2, follow_symlinks=False)


def fill(cache, keys):
    """The first is the oldest."""
    for at, key in enumerate(keys):
        entry = cache.put(BLOB, key, bytes(ENTRY_BYTES))
        age(entry.parent.glob(f"{entry.name}*"), len(keys) - at)


def kept(cache):
    return "".join(key for key in "abcdef" if cache.path(BLOB, key).exists())


def run_a_command(cache):
    with in_use(cache.root):
        pass


def test_the_least_recently_used_go_with_their_checksums_and_links(cache):
    fill(cache, "abcd")
    for key in "ab":
        cache.link(LINK, [f"to {key}"], cache.path(BLOB, key))
        age([cache.path(LINK, f"to {key}")], 9)
    with in_use(cache.root):
        assert cache.get(BLOB, "a")
        assert kept(cache) == "abcd"
    assert kept(cache) == "ad" and cache.path(LINK, "to a").exists()
    assert sorted(file.suffix for file in (cache.root / "blob").iterdir()) == [
        *[".bin"] * 2,
        ".link",
        *[".sha256"] * 2,
    ]


def test_nothing_goes_while_another_command_runs_and_a_killed_one_holds_nothing(cache):
    fill(cache, "abcd")
    with subprocess.Popen([sys.executable, "-c", RUNNING, cache.root], stdout=subprocess.PIPE) as other:
        try:
            assert other.stdout.readline()
            run_a_command(cache)
            assert kept(cache) == "abcd"
        finally:
            other.kill()
    with in_use(cache.root):
        run_a_command(cache)
        assert kept(cache) == "abcd"
    assert kept(cache) == "cd"


def test_the_cache_is_listed_at_most_once_an_hour(cache):
    run_a_command(cache)
    fill(cache, "abcd")
    run_a_command(cache)
    assert kept(cache) == "abcd"
    age([cache.root / "pruned"], 1.1)
    run_a_command(cache)
    assert kept(cache) == "cd"


def test_earlier_layouts_go_too_but_no_file_that_is_not_an_entry(cache, tmp_path_factory):
    name = "0123456789abcdef01234567"
    earlier = [f"c-v1/{name}/{name}.so", f"mined-1/version/{name}.extract", f"sm_90/{name}.cubin"]
    (cache.root / "elsewhere").symlink_to(tmp_path_factory.mktemp("elsewhere"))
    others = ["gates.sqlite", "notes/mine.txt", f"elsewhere/{name}.so"]
    for file in (cache.root / file for file in earlier + others):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(bytes(ENTRY_BYTES))
        age([file], 99)
    fill(cache, "ab")
    run_a_command(cache)
    assert kept(cache) == "ab" and all((cache.root / file).exists() for file in others)
    assert not any((cache.root / file.partition("/")[0]).exists() for file in earlier)
