"""Runs code in a child process, so that a crash, a hang or its memory is not the caller's.

The child is a new interpreter: `multiprocessing` would run the caller's script again, or fork its threads.
"""

from __future__ import annotations

import importlib
import os
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, ParamSpec, Self, TypeVar, cast

from hostutil.errors import FusemineError
from hostutil.garbage_collection import collect_rarely

ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}

_PASSED_ON = (FusemineError, OSError, MemoryError)
"""The caller gets these. Any other error is a bug, and ends the child with its traceback."""
_LAST_OUTPUT_BYTES = 2000

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Crash(FusemineError):
    """The child process died. The message says how, and names no file."""

    def __init__(self, status: int, last_output: str) -> None:
        """`status` is the exit status, or minus the signal."""
        super().__init__(status, last_output)
        self.status, self.last_output = status, last_output

    @property
    def was_killed(self) -> bool:
        return self.status == -signal.SIGKILL

    @property
    def cause(self) -> str:
        if self.was_killed:
            return "it was killed, as happens when memory runs out"
        return (self.status < 0 and signal.strsignal(-self.status)) or f"exit status {self.status}"

    def __str__(self) -> str:
        traceback = self.last_output if self.status >= 0 else ""
        return f"the process that ran it died: {self.cause}\n{traceback}".strip()


class Worker:
    """A child process that answers calls to one function, in order. It ends when this process does."""

    def __init__(
        self,
        make: Callable[[], Callable[..., Any]] | str,
        environment: Mapping[str, str] | None = None,
        own_group: bool = False,
        shows_output: bool = False,
    ) -> None:
        """`make` gives the function in the child, while the caller goes on. What it raises, each call raises.

        In its place, a module's name has the child import that and wait for `begin`.
        In a process group of its own the child does not hear Ctrl-C, and `kill` takes along the workers
        that it has started in that group, even if they hang. Unless it `shows_output`, what it prints is
        kept for a `Crash`.
        """
        self._own_group, self._is_ready = own_group, False
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        ours, theirs = socket.socketpair()
        search_path = os.pathsep.join(map(os.path.abspath, sys.path))
        imports = [make] if isinstance(make, str) else []
        with ours, theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), *imports],
                stdin=subprocess.PIPE,
                stdout=None if shows_output else self._log,
                stderr=None if shows_output else self._log,
                pass_fds=[theirs.fileno()],
                env={**os.environ, **(environment or {}), "PYTHONPATH": search_path},
                process_group=0 if own_group else None,
            )
            self._connection = Connection(ours.detach())
        if not isinstance(make, str):
            self.begin(make)

    def begin(self, make: Callable[[], Callable[..., Any]]) -> None:
        try:
            self._send(make)
        except BaseException:
            self.stop()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def is_alive(self) -> bool:
        return self._child.poll() is None

    def wait_until_ready(self, timeout_s: float | None = None) -> None:
        """Until `make` has run, so that a call's timeout need not cover the imports. Raises as `result`."""
        if not self._is_ready:
            self._receive(timeout_s)
            self._is_ready = True

    def call(self, *args: Any, timeout_s: float | None = None) -> Any:
        self.submit(*args)
        return self.result(timeout_s)

    def submit(self, /, *args: Any, **kwargs: Any) -> None:
        """Starts a call. It has one result, or from a generator one for each item, sent as it is made."""
        self._send((args, kwargs))

    def result(self, timeout_s: float | None = None) -> Any:
        """The next one. Raises `Crash`, what the function raised, or `TimeoutError` while it goes on."""
        self.wait_until_ready(timeout_s)
        value, error = self._receive(timeout_s)
        if error is not None:
            raise error
        return value

    def kill(self) -> None:
        """Any thread may call this. The one that waits for a result then gets `Crash`."""
        if self._own_group:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._child.pid, signal.SIGKILL)
        else:
            self._child.kill()

    def stop(self) -> None:
        if not self._connection.closed:
            self.kill()
            self._child.communicate()
            self._connection.close()
            self._log.close()

    def _send(self, message: object) -> None:
        with suppress(ConnectionError):  # It has died, which `_receive` will find.
            self._connection.send(message)

    def _receive(self, timeout_s: float | None) -> Any:
        # It counts seconds, so that the time for which a run was suspended is not among them.
        while timeout_s is not None and not self._connection.poll(min(max(timeout_s, 0), 1)):
            if (timeout_s := timeout_s - 1) <= 0:
                raise TimeoutError
        try:
            return self._connection.recv()
        except (EOFError, OSError):
            status = self._child.wait()
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _LAST_OUTPUT_BYTES))
        raise Crash(status, self._log.read().decode(errors="replace").strip())


_waiting: list[Worker] = []


@contextmanager
def head_start(module: str) -> Iterator[None]:
    """The next worker that is `started` imports `module` already, while this process imports its own."""
    with Worker(module) as worker:
        _waiting.append(worker)
        try:
            yield
        finally:
            _waiting.clear()


def isolated(
    function: Callable[_Arguments, _Result], *args: _Arguments.args, **kwargs: _Arguments.kwargs
) -> _Result:
    """One call, in a worker of its own."""
    with started(partial(partial, function)) as call:
        return call(*args, **kwargs)


@contextmanager
def started(make: Callable[[], Callable[_Arguments, _Result]]) -> Iterator[Callable[_Arguments, _Result]]:
    """The function that `make` gives in a worker, to be called as if it were here."""
    with _waiting.pop() if _waiting else Worker("hostutil") as worker:
        worker.begin(make)

        def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            worker.submit(*args, **kwargs)
            return cast(_Result, worker.result())

        yield call


def _serve(parent: Connection) -> None:
    make = parent.recv()
    try:
        function = make()
    except _PASSED_ON as error:
        function = partial(_raise, error)
    parent.send("ready")
    while True:
        args, kwargs = parent.recv()
        for reply in _replies(partial(function, *args, **kwargs)):
            parent.send(reply)
            del reply  # It may be large, and the next call may be long in coming.


def _replies(call: Callable[[], Any]) -> Iterator[tuple[Any, BaseException | None]]:
    try:
        result = call()
        for value in result if isinstance(result, Generator) else [result]:
            yield value, None
    except _PASSED_ON as error:
        yield None, error


def _raise(error: BaseException, /, *_: object, **__: object) -> None:
    raise error


def _end_with_parent() -> None:
    """Standard input closes however the parent ends, and this thread runs even while a kernel hangs."""
    os.read(sys.stdin.fileno(), 1)
    if os.getpgid(0) == os.getpid():
        os.killpg(0, signal.SIGKILL)
    os._exit(0)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    collect_rarely()
    threading.Thread(target=_end_with_parent, daemon=True).start()
    for module in sys.argv[2:]:
        importlib.import_module(module)
    _serve(Connection(int(sys.argv[1])))
