"""Runs ONNX Runtime's optimiser in a child, with bounded memory and time. Its crash is only an error."""

from __future__ import annotations

import atexit
import operator
import os
import resource
import signal
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import onnxruntime as ort

from hostutil.errors import FusemineError
from hostutil.worker import Crash, Worker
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

_idle: defaultdict[int, list[Worker]] = defaultdict(list)
"""By parent, since a fork must not share them. Starting a child takes longer than optimising most models."""


@dataclass(frozen=True)
class LoadLimits:
    """What loading one model may take."""

    size_bytes: int
    cpu_s: float


Load = Callable[[Path, Path | None, Level, LoadLimits], None]
"""Opens a `limited_session` in a child. Raises `RuntimeRefusal`, `Crash` or `MemoryError`."""


def load_in_idle_child(source: Path, saved: Path | None, level: Level, load_limits: LoadLimits) -> None:
    """For one model after another, none of which is then run."""
    child = _live_child()
    try:
        child.call(_load, source, saved, level, load_limits)
    except RuntimeRefusal:
        _idle[os.getpid()].append(child)
        raise
    except BaseException:
        child.stop()
        raise
    _idle[os.getpid()].append(child)


def runtime_graph(
    path: Path,
    source: Path,
    level: Level,
    scratch: Path,
    load_limits: LoadLimits,
    load: Load = load_in_idle_child,
) -> onnx.ModelProto:
    """What ONNX Runtime saves for `source`, which is the user's model `path` or is made from it."""
    saved = scratch / f"optimised-{level}.onnx"
    try_loading(path, source, level, load_limits, load, saved.absolute())
    return onnx.load(saved, load_external_data=False)


def try_loading(
    path: Path, source: Path, level: Level, load_limits: LoadLimits, load: Load, saved: Path | None = None
) -> None:
    """Raises `FusemineError` unless ONNX Runtime loads `source`."""
    try:
        load(source.absolute(), saved, level, load_limits)
    except (RuntimeRefusal, Crash, MemoryError) as error:
        refusal = str(error) or ("bad_alloc" if isinstance(error, MemoryError) else "it gives no reason")
        if isinstance(error, Crash) and error.status == -signal.SIGPROF:
            refusal = f"it had not finished after {load_limits.cpu_s:.0f} s; the model may be damaged"
        advice = next((f"\nNote: {step}." for sign, step in _ADVICE.items() if sign in refusal), "")
        raise FusemineError(
            f"{path}: ONNX Runtime {ort.__version__} cannot load it: {refusal[:_MESSAGE_LENGTH]}{advice}"
        ) from None


def is_utf8(path: Path) -> bool:
    return os.fsencode(path).decode(errors="replace") == os.fspath(path)


def _live_child() -> Worker:
    """An idle one may have been killed since, as by an interrupt that its parent outlived."""
    with suppress(IndexError):
        child = _idle[os.getpid()].pop()
        with suppress(Crash):
            child.call(os.getpid)
            return child
        child.stop()
    return Worker(partial(partial, operator.call))


@atexit.register
def _stop_idle_children() -> None:
    for child in _idle[os.getpid()]:
        child.stop()


def _load(source: Path, saved: Path | None, level: Level, load_limits: LoadLimits) -> None:
    options = session_options(level)
    options.add_session_config_entry("session.disable_prepacking", "1")
    limited_session(source, saved, options, load_limits)


def limited_session(source: Path, saved: Path | None, options: Any, load_limits: LoadLimits) -> Any:
    """Only for a child, which ends if loading takes too long. The optimised model goes to `saved`."""
    if odd := [file.parent for file in (source, saved) if file and not is_utf8(file)]:
        raise RuntimeRefusal(f"it takes only paths in UTF-8, and {odd[0]} is not one")
    if saved:
        options.optimized_model_filepath = os.fspath(saved)
    for key, value in {
        "optimized_model_external_initializers_file_name": f"{(saved or source).name}.data",
        "optimized_model_external_initializers_min_size_in_bytes": SMALL_TENSOR_BYTES,
    }.items():
        options.add_session_config_entry(f"session.{key}", str(value))
    limits = resource.getrlimit(resource.RLIMIT_AS)
    if (status := Path("/proc/self/statm")).exists():
        bound = int(status.read_text().split()[0]) * resource.getpagesize() + load_limits.size_bytes
        if limits[0] == resource.RLIM_INFINITY or bound < limits[0]:
            resource.setrlimit(resource.RLIMIT_AS, (bound, limits[1]))
    signal.setitimer(signal.ITIMER_PROF, load_limits.cpu_s)  # Its signal ends the process.
    try:
        return open_session(source, options)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, limits)
