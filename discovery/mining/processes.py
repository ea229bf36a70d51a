"""The pool of workers that read models, so that a crash or a hang costs one model."""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import TypeVar, cast

from discovery.mining.cache import Content, content_of, file_bytes
from discovery.mining.mine_file import Setting, mine_file
from hostutil.errors import FusemineError
from hostutil.worker import ONE_THREAD, Crash, Worker

_BASE_LIMIT_S = 300
_LIMIT_S_PER_MB = 60
_LONGEST_LIMIT_S = 1800
_FULL_COLLECTION_EVERY = 64

_Result = TypeVar("_Result")


class UnusableError(FusemineError):
    """A model cannot be mined. The message names the file and the cause."""


class MiningProcesses:
    """Any number of threads may call it. A worker starts when work finds none idle."""

    def __init__(self, most: int, cache_dir: Path | None) -> None:
        """With `most` 0 it starts none, and does the work in the calling thread."""
        self._slots = threading.Semaphore(most) if most else None
        self._cache_dir = cache_dir
        self._lock = threading.Lock()
        self._idle: list[Worker] = []
        self._busy: set[Worker] = set()
        self._closed = False

    def content(self, path: Path, setting: Setting) -> Content:
        return self._run(path, partial(content_of, path, setting.optimised))

    def extract(self, path: Path, setting: Setting) -> bytes:
        return self._run(path, partial(mine_file, path, setting, self._cache_dir))

    def close(self) -> None:
        """Ends the work in progress too."""
        with self._lock:
            self._closed = True
            for worker in self._busy:
                worker.kill()
            while self._idle:
                self._idle.pop().stop()

    def _run(self, path: Path, task: Callable[[], _Result]) -> _Result:
        if not self._slots:
            return _attempt(path, task)
        limit_s = int(min(_BASE_LIMIT_S + _LIMIT_S_PER_MB * file_bytes(path) / 1e6, _LONGEST_LIMIT_S))
        with self._slots:
            # A second try tells a model that crashes from a process that something else has killed.
            for is_retry in (False, True):
                worker, has_started, is_sound = self._take(fresh=is_retry), False, True
                try:
                    worker.wait_until_ready(_LONGEST_LIMIT_S)
                    has_started = True
                    return cast(_Result, worker.call(path, task, timeout_s=limit_s))
                except TimeoutError:
                    is_sound = False
                    raise UnusableError(f"{path}: mining it did not end within {limit_s} s") from None
                except Crash as crash:
                    is_sound, cause = False, crash.cause
                finally:
                    self._give_back(worker, is_sound)
        if not has_started:
            raise FusemineError(
                f"the mining process did not start: {cause}; set FUSEMINE_JOBS=0 to do without"
            )
        raise UnusableError(f"{path}: mining it ended the process twice: {cause}")

    def _take(self, fresh: bool) -> Worker:
        with self._lock:
            if self._closed:
                raise FusemineError("mining was stopped")
            is_reused = self._idle and not fresh
            worker = self._idle.pop() if is_reused else Worker(_miner, ONE_THREAD, own_group=True)
            self._busy.add(worker)
            return worker

    def _give_back(self, worker: Worker, is_sound: bool) -> None:
        with self._lock:
            self._busy.remove(worker)
            if is_sound and not self._closed:
                self._idle.append(worker)
                return
        worker.stop()


def _attempt(path: Path, task: Callable[[], _Result]) -> _Result:
    try:
        return task()
    except FusemineError as error:
        reason = str(error)
    except OSError as error:
        reason = f"{path}: mining it failed: {error}"
    except MemoryError:
        reason = f"{path}: mining it ran out of memory"
    except Exception as error:
        reason = f"{path}: mining it failed, which is a fault in fusemine: {error!r}"
    raise UnusableError(reason)


def _miner() -> Callable[[Path, Callable[[], object]], Iterator[object]]:
    """In the worker. A model's objects live until it is mined, so it collects garbage only in between."""
    gc.freeze()
    gc.disable()
    answered = count(1)

    def answer(path: Path, task: Callable[[], object]) -> Iterator[object]:
        try:
            yield _attempt(path, task)
        finally:
            # Only this task's objects, as a rule: the older ones are mostly in caches, and many.
            gc.collect(0 if next(answered) % _FULL_COLLECTION_EVERY else 2)

    return answer
