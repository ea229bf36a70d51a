import subprocess
import sys

from hostutil.scratch import scratch_folder
from tests.fusemine.running import ROOT

HOLDER = """
import sys, pathlib
from hostutil.scratch import scratch_folder
with scratch_folder(pathlib.Path(sys.argv[1])) as folder:
    (folder / "weights").touch()
    print(flush=True)
    input()
"""


def test_a_folder_outlives_other_runs_but_not_a_kill(tmp_path):
    mine = [tmp_path / name for name in (".fusemine", ".fusemine-20261229", "notes.draft")]
    for folder in mine:
        folder.mkdir()
    (tmp_path / ".fusemine-link.draft").symlink_to(mine[0])
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER, tmp_path], cwd=ROOT, **pipes) as holder:
        holder.stdout.readline()
        with scratch_folder(tmp_path) as folder:
            assert folder.parent.stat().st_mode & 0o077 == 0
        assert len(list(tmp_path.rglob("weights"))) == 1
        holder.kill()
    with scratch_folder(tmp_path):
        pass
    assert {*tmp_path.rglob("*")} == {*mine, tmp_path / ".fusemine-link.draft"}
