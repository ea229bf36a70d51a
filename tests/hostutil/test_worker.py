import os
import select
import subprocess
import sys

import pytest

from hostutil.worker import Crash, isolated

HANGS = """
import sys
from hostutil.worker import isolated

hang = "import os, time; out = open(%r, 'w'); print(os.getpid(), file=out, flush=True); time.sleep(600)"
isolated(exec, hang % sys.argv[1], {})
"""


def test_a_crash_is_the_childs_alone():
    with pytest.raises(Crash, match="died: Aborted"):
        isolated(os.abort)
    assert isolated(os.getppid) == os.getpid()


def test_a_busy_child_ends_when_its_parent_is_killed(tmp_path):
    os.mkfifo(pipe := tmp_path / "pid")
    with subprocess.Popen([sys.executable, "-c", HANGS, pipe]) as parent, pipe.open() as held:
        child = int(held.readline())
        assert child != parent.pid
        parent.kill()
        assert select.select([held], [], [], 60)[0] and held.read() == ""
