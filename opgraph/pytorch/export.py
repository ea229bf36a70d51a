"""Runs PyTorch's own ONNX exporter."""

from __future__ import annotations

import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.export.pt2_archive._package import load_pt2

from hostutil.errors import FusemineError, ModelError
from hostutil.scratch import scratch_folder
from opgraph.pytorch.safe_archive import copy_safely

_QUIET = ("torch.onnx", "torch.export", "onnxscript", "onnx_ir")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def export_file(source: Path, target: Path) -> None:
    """Raises `ModelError`, which names no file."""
    export_onnx(load_program(source, target.parent), target)


def load_program(source: Path, scratch_in: Path | None = None) -> Any:
    """The `ExportedProgram` of a .pt2 file, unless loading it could run code. Raises as `export_file`."""
    with scratch_folder(scratch_in) as scratch:
        copy_safely(source, copy := scratch / "model.pt2", set(torch._C._dispatch_get_all_op_names()))
        with failing_as("PyTorch cannot load it"):
            # `torch.export.load` would log the cause of a fault, and raise another.
            return load_pt2(copy).exported_programs["model"]


def export_onnx(model: Any, target: Path, *example: Any, **options: Any) -> Any:
    """Gives the `ExportedProgram` as it was decomposed. The arguments are `torch.onnx.export`'s.

    Weights go to a second file only if they are too large for one. Raises `ModelError`.
    """
    with failing_as("PyTorch cannot export it to ONNX"):
        exported = torch.onnx.export(model, example, dynamo=True, verbose=False, **options)
    signature = exported.exported_program.graph_signature
    if state := [*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()]:
        raise ModelError(
            f"it changes {state[0]!r} as it runs, and an ONNX model keeps no state; "
            "export it after eval(), with any cache as an input and an output"
        )
    for node in exported.model.graph.all_nodes():
        node.metadata_props.clear()  # Tracebacks, with the paths of the machine that traced it.
    exported.save(target, external_data=False)
    return exported.exported_program


@contextmanager
def failing_as(what: str) -> Iterator[None]:
    """Keeps PyTorch's remarks on its own internals quiet, and makes any fault a `ModelError`."""
    levels = {logger: logger.level for logger in map(logging.getLogger, _QUIET)}
    try:
        for logger in levels:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            yield
    except (FusemineError, MemoryError):
        raise
    except Exception as error:
        raise ModelError(f"{what}: {first_cause(error)}") from error
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


def first_cause(error: BaseException) -> str:
    """On one line. PyTorch wraps it in pages of advice."""
    while error.__cause__:
        error = error.__cause__
    line = _COLOUR.sub("", str(error)).strip().partition("\n")[0][:300]
    return "".join(filter(str.isprintable, line)).rstrip(". ") or type(error).__name__
