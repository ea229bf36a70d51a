"""Calls a function in a process of its own, so that a crash or its memory is not the caller's."""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

from opgraph.errors import FusemineError

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Crash(FusemineError):
    """The child process died. The message says how, and names no file."""


def isolated(
    function: Callable[_Arguments, _Result], *args: _Arguments.args, **kwargs: _Arguments.kwargs
) -> _Result:
    """Unlike `multiprocessing`, this does not run the caller's main module again."""
    child = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=pickle.dumps((function, args, kwargs)),
        capture_output=True,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
    )
    if child.returncode < 0:
        raise Crash(f"the process that ran it died: {signal.strsignal(-child.returncode)}")
    if child.returncode:
        raise Crash(f"the process that ran it failed:\n{child.stderr.decode(errors='replace')[-2000:]}")
    outcome = pickle.loads(child.stdout)
    if isinstance(outcome, Exception):
        raise outcome
    return cast(_Result, outcome)


def _serve() -> None:
    with os.fdopen(os.dup(sys.stdout.fileno()), "wb") as reply:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # What a library prints must not spoil the reply.
        function, args, kwargs = pickle.load(sys.stdin.buffer)
        try:
            outcome = function(*args, **kwargs)
        except (FusemineError, OSError, MemoryError) as error:
            outcome = error
        pickle.dump(outcome, reply)


if __name__ == "__main__":
    _serve()
