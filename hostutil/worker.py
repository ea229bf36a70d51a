"""Runs code in a process of its own, so that a crash or its memory is not the caller's."""

from __future__ import annotations

import signal
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, ParamSpec, TypeVar, cast

from hostutil.children import parent, start_child
from hostutil.errors import FusemineError

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Crash(FusemineError):
    """The child process died. The message says how, and names no file."""


def isolated(
    function: Callable[_Arguments, _Result], *args: _Arguments.args, **kwargs: _Arguments.kwargs
) -> _Result:
    with started(partial(partial, function)) as call:
        return call(*args, **kwargs)


@contextmanager
def started(make: Callable[[], Callable[_Arguments, _Result]]) -> Iterator[Callable[_Arguments, _Result]]:
    """The function that `make` gives in the child. It is made while the caller goes on with other work.

    What `make` raises comes from the first call.
    """
    with tempfile.TemporaryFile() as log:
        # In the caller's group, so that a mining process which is killed takes it along even if it hangs.
        child, connection = start_child(__name__, {}, log, own_group=False)

        def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            try:
                connection.send((args, kwargs))
                outcome = connection.recv()
            except (EOFError, ConnectionError):
                if child.wait() < 0:
                    raise Crash(f"the process that ran it died: {signal.strsignal(-child.wait())}") from None
                log.seek(0)
                said = log.read().decode(errors="replace")[-2000:]
                raise Crash(f"the process that ran it failed:\n{said}") from None
            if isinstance(outcome, Exception):
                raise outcome
            return cast(_Result, outcome)

        try:
            with suppress(ConnectionError):
                connection.send(make)
            yield call
        finally:
            child.kill()
            child.communicate()
            connection.close()


def _serve(connection: Connection) -> None:
    function = _outcome(connection.recv())
    while True:
        args, kwargs = connection.recv()
        connection.send(
            function if isinstance(function, Exception) else _outcome(partial(function, *args, **kwargs))
        )


def _outcome(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except (FusemineError, OSError, MemoryError) as error:
        return error


if __name__ == "__main__":
    _serve(parent())
