"""Runs ONNX Runtime's optimiser in a child, with bounded memory and time. Its crash is only an error."""

from __future__ import annotations

import operator
import os
import resource
import signal
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import onnxruntime as ort

from hostutil.errors import FusemineError
from hostutil.worker import Crash, started
from ort_backend.sessions import Level, RuntimeRefusal, open_session, session_options

SMALL_TENSOR_BYTES = 1024
"""Smaller tensors stay in the model, where shape inference can read them."""

_ADVICE = {
    "is not a registered function/op": "fusemine loads no library of custom ops; `mine` takes the model",
    "Could not find an implementation": "its CPU provider lacks that op for those types; export as float32",
    "official support": "upgrade onnxruntime, or export the model for an earlier opset",
    "Unsupported model IR version": "upgrade onnxruntime, or save the model with an earlier IR version",
    "bad_alloc": "it needs far more memory than its weights and shapes explain",
}
"""What ONNX Runtime's message holds, and the next step."""
_MESSAGE_LENGTH = 1000

_idle: defaultdict[int, list[_Child]] = defaultdict(list)
"""By parent, since a fork must not share them. Starting a child takes longer than optimising most models."""


@dataclass(frozen=True)
class Room:
    """What loading one model may take."""

    size_bytes: int
    cpu_s: float


def runtime_graph(path: Path, source: Path, level: Level, scratch: Path, room: Room) -> onnx.ModelProto:
    """What ONNX Runtime saves for `source`, which is the user's model `path` or is made from it."""
    saved = scratch / f"optimised-{level}.onnx"
    try_loading(path, source, level, room, saved.absolute())
    return onnx.load(saved, load_external_data=False)


def try_loading(path: Path, source: Path, level: Level, room: Room, saved: Path | None = None) -> None:
    """Raises `FusemineError` unless ONNX Runtime loads `source`."""
    child = _live_child()
    try:
        refusal = child.call(_save, source.absolute(), saved, level, room)
    except BaseException as error:
        child.close()
        if not isinstance(error, Crash | MemoryError):
            raise
        refusal = str(error) or "bad_alloc"
        if str(signal.strsignal(signal.SIGPROF)) in refusal:
            refusal = f"it had not finished after {room.cpu_s:.0f} s; the model may be damaged"
    else:
        _idle[os.getpid()].append(child)
    if refusal:
        advice = next((f"\nNote: {step}." for sign, step in _ADVICE.items() if sign in refusal), "")
        raise FusemineError(
            f"{path}: ONNX Runtime {ort.__version__} cannot load it: {refusal[:_MESSAGE_LENGTH]}{advice}"
        )


def is_utf8(path: Path) -> bool:
    return os.fsencode(path).decode(errors="replace") == os.fspath(path)


class _Child:
    def __init__(self) -> None:
        stack = ExitStack()
        self.call: Callable[..., Any] = stack.enter_context(started(partial(partial, operator.call)))
        self.close = weakref.finalize(self, stack.close)


def _live_child() -> _Child:
    """An idle one may have been killed since, as by an interrupt that its parent outlived."""
    with suppress(IndexError, Crash):
        child = _idle[os.getpid()].pop()
        child.call(os.getpid)
        return child
    return _Child()


def _save(source: Path, saved: Path | None, level: Level, room: Room) -> str:
    """Gives ONNX Runtime's refusal, if there is one."""
    if odd := [file.parent for file in (source, saved) if file and not is_utf8(file)]:
        return f"it takes only paths in UTF-8, and {odd[0]} is not one"
    options = session_options(level)
    if saved:
        options.optimized_model_filepath = os.fspath(saved)
    for key, value in {
        "optimized_model_external_initializers_file_name": f"{(saved or source).name}.data",
        "optimized_model_external_initializers_min_size_in_bytes": SMALL_TENSOR_BYTES,
        "disable_prepacking": 1,
    }.items():
        options.add_session_config_entry(f"session.{key}", str(value))
    limits = resource.getrlimit(resource.RLIMIT_AS)
    if (status := Path("/proc/self/statm")).exists():
        bound = int(status.read_text().split()[0]) * resource.getpagesize() + room.size_bytes
        if limits[0] == resource.RLIM_INFINITY or bound < limits[0]:
            resource.setrlimit(resource.RLIMIT_AS, (bound, limits[1]))
    signal.setitimer(signal.ITIMER_PROF, room.cpu_s)  # Its signal ends the process.
    try:
        open_session(source, options)
    except RuntimeRefusal as error:
        return str(error) or "it gives no reason"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, limits)
    return ""
