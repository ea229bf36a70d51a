import os
import select
import signal
import subprocess
import sys
import time
from functools import partial

import pytest

from hostutil.errors import FusemineError
from hostutil.worker import Crash, Worker, isolated, started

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


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("1 / 0", r"(?s)died: exit status 1\n.*ZeroDivisionError"),
        ("import os; print('noise', flush=True); os.kill(os.getpid(), 9)", "died: it was killed.*runs out$"),
    ],
)
def test_a_crash_says_how_the_child_died(code, said):
    with pytest.raises(Crash, match=said):
        isolated(exec, code, {})


def test_an_error_reaches_the_caller_and_the_worker_goes_on(tmp_path):
    with started(partial(partial, os.listdir)) as listed:
        with pytest.raises(FileNotFoundError):
            listed(tmp_path / "absent")
        assert listed(path=tmp_path) == []
    with started(partial(os.listdir, tmp_path / "absent")) as never_made:
        for _ in range(2):
            with pytest.raises(FileNotFoundError):
                never_made()


def counting(gate):
    yield FusemineError("a value like any other")
    yield gate.read_text()
    time.sleep(600)


def test_results_come_as_they_are_made_and_a_timeout_loses_none(tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    with Worker(partial(partial, counting)) as worker:
        assert str(worker.call(gate)) == "a value like any other"
        with pytest.raises(TimeoutError):
            worker.result(0.05)
        gate.write_text("second")
        assert worker.result(60) == "second"
    assert not worker.is_alive


def stopped_grandchild():
    with started(partial(partial, os.getpid)) as call:
        os.kill(grandchild := call(), signal.SIGSTOP)
        yield grandchild
        time.sleep(600)


def test_a_worker_with_its_own_group_takes_its_workers_along():
    with Worker(partial(partial, stopped_grandchild), own_group=True) as worker:
        grandchild = os.pidfd_open(worker.call())
    assert select.select([grandchild], [], [], 20)[0] == [grandchild]
    os.close(grandchild)


@pytest.mark.parametrize("shows_output", [False, True])
def test_a_worker_is_silent_unless_it_shows_its_output(capfd, shows_output):
    with Worker(partial(partial, os.write), shows_output=shows_output) as worker:
        worker.call(2, b"progress")
    assert capfd.readouterr().err == "progress" * shows_output
