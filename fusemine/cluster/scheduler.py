"""The connection to a Dask scheduler: who its workers are, and calls on one of them. No wait is endless."""

from __future__ import annotations

import logging
import pickle
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from fusemine.cluster import worker_tasks
from hostutil.errors import FusemineError

_ANSWER_S = 10.0
"""To connect, and to part."""
_BUSY_ANSWER_S = 60.0
"""For a scheduler or worker that has answered before."""
_ROSTER_S = 0.5
_POLL_S = 0.02

T = TypeVar("T")


class WorkerLost(Exception):
    """It died, left or was paused before it gave its result."""


class WorkerFault(Exception):
    """The call raised on the worker."""


@dataclass(frozen=True)
class Worker:
    address: str
    folder: str
    """A worker that is restarted may get the same address, but never the same folder."""


class Scheduler:
    """Threads may share it."""

    def __init__(self, client: Any, address: str) -> None:
        self._client, self.address = client, address
        self._lock = threading.Lock()
        self._roster: list[Worker] = []
        self._roster_at = -_ROSTER_S
        self._silence = ""

    def workers(self) -> list[Worker]:
        """Those that take tasks now. Raises `FusemineError` once the scheduler is lost."""
        with self._lock:
            if not self._silence and time.monotonic() - self._roster_at >= _ROSTER_S:
                self._ask_for_roster()
            if self._silence:
                raise FusemineError(f"--scheduler {self.address}: the scheduler was lost ({self._silence})")
            return self._roster

    def start(
        self, worker: Worker, function: Callable[..., T], *arguments: Any, devices: float = 0
    ) -> Task[T]:
        """The task holds `devices` of the worker's resource while it runs."""
        try:
            future = self._client.submit(
                pickle.loads,
                pickle.dumps(_Call(function, arguments)),
                key=f"fusemine.{function.__name__}-{uuid.uuid4().hex}",
                workers=[worker.address],
                resources={worker_tasks.RESOURCE: devices} if devices else None,
            )
        except Exception as error:  # Dask raises a plain Exception once the connection has closed.
            raise FusemineError(f"--scheduler {self.address}: the scheduler was lost ({error})") from error
        return Task(self, worker, future)

    def _ask_for_roster(self) -> None:
        client = self._client
        try:
            if client.status != "running":
                raise OSError("the connection closed")
            found = client.sync(client.scheduler.identity, n_workers=-1, callback_timeout=_BUSY_ANSWER_S)
        except (OSError, AttributeError) as error:
            self._silence = "no answer" if isinstance(error, TimeoutError) else "the connection closed"
            return
        self._roster = [
            Worker(address, facts["local_directory"])
            for address, facts in found["workers"].items()
            if facts["status"] == "running"
        ]
        self._roster_at = time.monotonic()


@dataclass(frozen=True)
class Task(Generic[T]):
    scheduler: Scheduler
    worker: Worker
    future: Any

    @property
    def is_over(self) -> bool:
        """Dask itself would wait for ever for a lost worker to come back."""
        return self.worker not in self.scheduler.workers() or self.future.done()

    def result(self) -> T:
        """Of a task that is over. Raises `WorkerLost` or `WorkerFault`."""
        from distributed import KilledWorker

        try:
            if self.future.status not in ("finished", "error"):
                raise WorkerLost
            if error := self.future.exception(_BUSY_ANSWER_S):
                if isinstance(error, KilledWorker):
                    raise WorkerLost
                raise WorkerFault(str(error) if isinstance(error, FusemineError) else repr(error))
            result: T = pickle.loads(self.future.result(_BUSY_ANSWER_S))
        except WorkerFault:
            raise
        except Exception as error:  # It finished, and was lost before its result was fetched.
            raise WorkerLost from error
        finally:
            self.drop()
        return result

    def drop(self) -> None:
        """If it has begun, it still runs to its end."""
        self.future.release()


def pause() -> None:
    """Between two looks at some tasks."""
    time.sleep(_POLL_S)


@dataclass(frozen=True)
class _Call:
    """Unpickling it makes the call. The scheduler so sees only bytes, and needs no fusemine."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return worker_tasks.pickled_result, (self.function, self.arguments)


@contextmanager
def connect(address: str) -> Iterator[Scheduler]:
    # Given no address, Dask would start a cluster of its own.
    if not (address := address.strip()):
        raise FusemineError("--scheduler: the address is empty; give one such as tcp://HOST:8786")
    try:
        import dask
        from distributed import Client
    except ImportError as error:
        raise FusemineError(
            "--scheduler needs Dask distributed: install the extra, with pip install '.[cluster]' in a clone"
        ) from error
    # A model travels inside its task.
    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 GB"}), _without_dask_log():
        try:
            client: Any = Client(address, timeout=_ANSWER_S, set_as_default=False)
        except Exception as error:
            raise FusemineError(
                f"--scheduler {address}: no Dask scheduler answers there ({str(error) or 'timed out'}). "
                "Give the address that `dask scheduler` prints, such as tcp://HOST:8786."
            ) from error
        try:
            yield Scheduler(client, address)
        finally:
            with suppress(Exception):
                client.close(timeout=_ANSWER_S)


@contextmanager
def _without_dask_log() -> Iterator[None]:
    """It would tell each fault a second time, with a traceback."""
    log = logging.getLogger("distributed")
    level = log.level
    log.setLevel(logging.CRITICAL + 1)
    try:
        yield
    finally:
        log.setLevel(level)
