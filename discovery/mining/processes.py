"""The child processes that read models, so that a crash or a hang costs one model."""

from __future__ import annotations

import gc
import json
import os
import signal
import subprocess
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from itertools import count
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from discovery.mining.cache import Content, content_of, file_bytes
from discovery.mining.mine_file import Setting, mine_file
from hostutil.children import ONE_THREAD, parent, start_child
from hostutil.errors import FusemineError

_BASE_LIMIT_S = 300
_LIMIT_S_PER_MB = 60
_LONGEST_LIMIT_S = 1800
_FULL_COLLECTION_EVERY = 64
_RESULT, _REFUSAL = b"+", b"-"


class UnusableError(FusemineError):
    """A model cannot be mined. The message names the file and the cause."""


class MiningProcesses:
    """Any number of threads may call it. A process starts when work finds none idle."""

    def __init__(self, most: int, cache_dir: Path | None) -> None:
        """With `most` 0 it starts none, and does the work in the calling thread."""
        self._slots = threading.Semaphore(most) if most else None
        self._cache_dir = cache_dir and str(cache_dir)
        self._lock = threading.Lock()
        self._idle: list[_Process] = []
        self._running: set[_Process] = set()
        self._closed = False

    def content(self, path: Path, setting: Setting) -> Content:
        return Content(**json.loads(self._call(path, "content", setting)))

    def extract(self, path: Path, setting: Setting) -> bytes:
        return self._call(path, "extract", setting)

    def close(self) -> None:
        """Ends the work in progress too."""
        with self._lock:
            self._closed = True
            for process in self._running:
                process.kill()
            idle, self._idle = self._idle, []
        for process in idle:
            self._retire(process)

    def _call(self, path: Path, wanted: str, setting: Setting) -> bytes:
        request = {"path": str(path), "wanted": wanted, "setting": asdict(setting), "cache": self._cache_dir}
        reply = self._ask(path, request, self._slots) if self._slots else _answer(request)
        if reply.startswith(_REFUSAL):
            raise UnusableError(json.loads(reply[1:]))
        return reply[1:]

    def _ask(self, path: Path, request: Mapping[str, Any], slots: threading.Semaphore) -> bytes:
        limit_s = int(min(_BASE_LIMIT_S + _LIMIT_S_PER_MB * file_bytes(path) / 1e6, _LONGEST_LIMIT_S))
        with slots:
            # A second try tells a model that crashes from a process that something else has killed.
            for is_retry in (False, True):
                process = self._process(fresh=is_retry)
                try:
                    reply = process.ask(request, limit_s)
                except TimeoutError:
                    self._retire(process)
                    raise UnusableError(f"{path}: mining it did not end within {limit_s} s") from None
                except (EOFError, OSError):
                    cause = self._retire(process)
                else:
                    self._release(process)
                    return reply
        if not process.has_started:
            raise FusemineError(
                f"the mining process did not start: {cause}; set FUSEMINE_JOBS=0 to do without"
            )
        raise UnusableError(f"{path}: mining it ended the process twice: {cause}")

    def _process(self, fresh: bool) -> _Process:
        with self._lock:
            if self._closed:
                raise FusemineError("mining was stopped")
            process = self._idle.pop() if self._idle and not fresh else _Process()
            self._running.add(process)
            return process

    def _release(self, process: _Process) -> None:
        with self._lock:
            if not self._closed:
                self._idle.append(process)
                return
        self._retire(process)

    def _retire(self, process: _Process) -> str:
        with self._lock:
            self._running.discard(process)
        return process.stop()


class _Process:
    def __init__(self) -> None:
        self.has_started = False
        self._child, self._connection = start_child(__name__, ONE_THREAD, subprocess.DEVNULL, own_group=True)

    def ask(self, request: Mapping[str, Any], limit_s: int) -> bytes:
        if not self.has_started:
            self._receive(_LONGEST_LIMIT_S)
            self.has_started = True
        self._connection.send_bytes(json.dumps(request).encode())
        return self._receive(limit_s)

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._child.pid, signal.SIGKILL)

    def stop(self) -> str:
        """Says how it ended."""
        self.kill()
        self._child.communicate()
        self._connection.close()
        if (status := self._child.returncode) == -signal.SIGKILL:
            return "it was killed, as happens when memory runs out"
        return (signal.strsignal(-status) if status < 0 else None) or f"exit status {status}"

    def _receive(self, limit_s: int) -> bytes:
        """It counts seconds, so that the time for which a run was suspended is not among them."""
        if not any(self._connection.poll(1) for _ in range(limit_s)):
            raise TimeoutError
        return self._connection.recv_bytes()


def _answer(request: Mapping[str, Any]) -> bytes:
    path, setting = Path(request["path"]), Setting(**request["setting"])
    try:
        if request["wanted"] == "content":
            return _RESULT + json.dumps(asdict(content_of(path, setting.optimised))).encode()
        return _RESULT + mine_file(path, setting, request["cache"] and Path(request["cache"]))
    except FusemineError as error:
        reason = str(error)
    except OSError as error:
        reason = f"{path}: mining it failed: {error}"
    except MemoryError:
        reason = f"{path}: mining it ran out of memory"
    except Exception as error:
        reason = f"{path}: mining it failed, which is a fault in fusemine: {error!r}"
    return _REFUSAL + json.dumps(reason).encode()


def _serve(connection: Connection) -> None:
    # A model's objects live until it is mined, so collecting any sooner would only go through them in vain.
    gc.freeze()
    gc.disable()
    connection.send_bytes(b"")
    for answered in count(1):
        connection.send_bytes(_answer(json.loads(connection.recv_bytes())))
        # Only this request's objects, as a rule: the older ones are mostly in caches, and many.
        gc.collect(0 if answered % _FULL_COLLECTION_EVERY else 2)


if __name__ == "__main__":
    _serve(parent())
