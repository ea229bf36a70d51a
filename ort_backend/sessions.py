"""Opens ONNX Runtime sessions on the CPU."""

from __future__ import annotations

import functools
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx
import onnxruntime as ort

from hostutil.errors import FusemineError
from opgraph.files.protos import all_nodes
from opgraph.ops.tensors import Array

Level = Literal["none", "all"]
"""How far ONNX Runtime optimises."""

Feeds = Mapping[str, Array]

NCHWC_DOMAIN = "com.microsoft.nchwc"

_LEVELS = {
    "none": ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
    "all": ort.GraphOptimizationLevel.ORT_ENABLE_ALL,
}
_LOOP_LIMIT_S = 300
_ONLY_FATAL_MESSAGES = 4
_CHECKING_THREADS = 2  # So that kernels are checked in parts, too.


class RuntimeRefusal(FusemineError):
    """ONNX Runtime could not load or run a model. The message is its own, and names no file."""


class Endless(RuntimeRefusal):
    """A run was stopped at its limit."""


def session_options(level: Level = "all", threads: int = 1, library: Path | None = None) -> Any:
    options = ort.SessionOptions()
    options.graph_optimization_level = _LEVELS[level]
    options.intra_op_num_threads = threads
    options.log_severity_level = _ONLY_FATAL_MESSAGES
    if library:
        options.register_custom_ops_library(str(library.absolute()))
    return options


def open_session(model: Path | bytes, options: Any) -> Any:
    try:
        return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"], enable_fallback=False)
    except Exception as error:  # its exceptions share no base class
        raise RuntimeRefusal(" ".join(str(error).split())) from error


def checking_options(level: Level, library: Path | None = None) -> Any:
    options = session_options(level, _CHECKING_THREADS, library)
    # A packed copy of the weights does not pay for a few runs, and nor does spinning between them.
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


def checking_session(
    model: Path | bytes,
    level: Level,
    library: Path | None = None,
    folds: bool = True,
    shapes_first: bool = False,
) -> Any:
    """With `shapes_first`, a Shape node runs as soon as it can, and keeps no tensor alive until the end."""
    options = checking_options(level, library)
    if not folds:
        options.add_session_config_entry("optimization.disable_specified_optimizers", "ConstantFolding")
    if shapes_first:
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    return open_session(model, options)


def run_limit_s(model: onnx.ModelProto) -> float | None:
    """For one run of a model with a Loop, which on made-up inputs may never end."""
    return _LOOP_LIMIT_S if any(node.op_type == "Loop" for node in all_nodes(model)) else None


def run(session: Any, feeds: Feeds, limit_s: float | None = None) -> dict[str, Any]:
    """The outputs by name: arrays, or lists and dicts for sequences and maps."""
    quiet = ort.RunOptions()
    quiet.log_severity_level = _ONLY_FATAL_MESSAGES
    alarm = threading.Timer(limit_s, setattr, (quiet, "terminate", True)) if limit_s else None
    if alarm:
        alarm.start()
    try:
        results = session.run(None, dict(feeds), quiet)
    except Exception as error:
        if quiet.terminate:
            raise Endless(f"it had not finished after {limit_s} s; a Loop may be endless") from error
        raise RuntimeRefusal(" ".join(str(error).split())) from error
    finally:
        if alarm:
            alarm.cancel()
    return {output.name: result for output, result in zip(session.get_outputs(), results, strict=True)}


@functools.cache
def nchwc_block() -> int | None:
    """How many channels ONNX Runtime's blocked layout groups on this CPU, if it has that layout."""
    padding_to_a_block = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : 13, "{NCHWC_DOMAIN}" : 1]>'
        f"g (float[1,4,1,1] x) => (float[1,?,1,1] y) {{ y = {NCHWC_DOMAIN}.ReorderInput(x) }}"
    )
    try:
        session = open_session(padding_to_a_block.SerializeToString(), session_options("none"))
    except RuntimeRefusal:
        return None
    return int(run(session, {"x": np.zeros((1, 4, 1, 1), np.float32)})["y"].size)
