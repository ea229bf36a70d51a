"""Checks what fusemine needs of a machine and a workspace. It makes no workspace, and decides nothing."""

from __future__ import annotations

import ctypes
import os
import platform
import shutil
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from fusemine.terminal.console import count
from fusemine.workspace import shipped
from fusemine.workspace.workspace import Workspace
from gpu_profiler.backends.cuda.driver import NO_DEVICE, Driver, find_driver, has_gpu
from hostutil.errors import FusemineError
from hostutil.scratch import scratch_folder

OK, ABSENT, FAULT = "ok", "absent", "fault"

_LEAST_FREE_BYTES = 2**28
_PROBE = "#include <math.h>\n#include <pthread.h>\nint probe(int x) { return (int)sqrt(x); }\n"


@dataclass(frozen=True)
class Check:
    name: str
    status: str
    """`absent` is no fault: the CPU target works without a GPU."""
    found: str
    remedy: str = ""


def checkup(folder: Path) -> Iterator[Check]:
    yield _tried("fusemine", _installation, "install fusemine again, with its dependencies")
    yield _tried(
        "compiler",
        _compiler,
        "`sudo apt install build-essential` or `sudo dnf install gcc`, or set CC to a GCC or Clang",
    )
    yield _driver(driver := find_driver())
    yield _cupy(driver)
    yield (
        found := _tried("workspace", lambda: _folder(folder), "mend that, or name another with --workspace")
    )
    if found.status == OK:
        workspace = Workspace.at(folder)
        yield _tried(
            "labels",
            lambda: _labels(workspace.labels),
            f"move {workspace.labels} away; `labels import` reads an export, and `profile` measures again",
        )
        yield _tried(
            "library",
            lambda: _library(workspace.library),
            "edit the file as the error says, or restore a version with `rules rollback`",
        )
        yield _tried("queue", lambda: _queue(workspace.mlflow), "do as that message says")


def _tried(name: str, look: Callable[[], str], remedy: str) -> Check:
    try:
        return Check(name, OK, look())
    except (FusemineError, OSError, ImportError, sqlite3.Error) as error:
        return Check(name, FAULT, str(error), remedy)


def _installation() -> str:
    from importlib.util import find_spec

    needed = (
        "lark",
        "matplotlib",
        "mlflow",
        "networkx",
        "onnx",
        "onnxruntime",
        "pandas",
        "sklearn",
        "xgboost",
    )
    if missing := [name for name in needed if not find_spec(name)]:
        raise FusemineError(f"these Python modules are missing: {', '.join(missing)}")
    models = len(list(shipped.ZOO.glob("*.onnx")))
    if not (models and any(shipped.RULES.glob("*.rules")) and shipped.label_files()):
        raise FusemineError(f"{shipped.ZOO.parent}: the zoo, the starter rules or the labels are missing")
    version = next((found.version for found in metadata.distributions(name="fusemine")), "a checkout")
    return f"{version}, on Python {platform.python_version()}, with a zoo of {count(models, 'model')}"


def _compiler() -> str:
    """A compiler may answer and still lack the C library's headers, or a linker."""
    from gpu_profiler.backends.cpu.compiler import find_compiler

    compiler = find_compiler()
    with scratch_folder() as scratch:
        if ctypes.CDLL(str(compiler.build([_PROBE], scratch))).probe(49) != 7:
            raise FusemineError(f"{compiler.command[0]} builds code that gives wrong results")
    return f"{compiler.version} ({compiler.command[0]}), {32 * compiler.lanes}-bit vectors"


def _driver(driver: Driver) -> Check:
    if not driver.problem:
        return Check("driver", OK, f"CUDA {driver.cuda}, {count(len(driver.sms), 'GPU')}")
    found, remedy = driver.problem
    if has_gpu() or driver.error not in (0, NO_DEVICE):
        return Check("driver", FAULT, found, remedy)
    return Check("driver", ABSENT, found, f"only --target cuda needs a GPU: {remedy}")


def _cupy(driver: Driver) -> Check:
    try:
        from gpu_profiler.backends.cuda.cupy_driver import cupy_version
        from gpu_profiler.backends.cuda.nvrtc import nvrtc_version
        from gpu_profiler.backends.cuda.open_device import open_cuda

        found = f"CuPy {cupy_version()}, NVRTC {'.'.join(map(str, nvrtc_version()))}"
    except (ImportError, FusemineError) as error:
        cause = next(filter(str.strip, str(error).splitlines()), "it cannot be imported")
        if driver.problem:
            return Check("cupy", ABSENT, cause, f"only --target cuda needs it: {driver.remedy}")
        return Check("cupy", FAULT, cause, driver.remedy)
    if driver.problem:
        return Check("cupy", OK, f"{found}, with no GPU to try them on")

    def opened() -> str:
        device = open_cuda(0, Path())
        return f"{found}, {device.versions['baseline']}, on {device.info.name}"

    return _tried("cupy", opened, "do as that message says")


def _folder(folder: Path) -> str:
    root = Workspace.at(folder).root
    nearest = next(place for place in (root, *root.parents) if place.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise FusemineError(f"{nearest}: is not a folder that you may write to")
    if (free := shutil.disk_usage(nearest).free) < _LEAST_FREE_BYTES:
        raise FusemineError(f"{nearest}: its disk has only {free / 2**20:.0f} MiB free")
    return f"{root}{', not made yet' * (nearest != root)}, {free / 2**30:,.1f} GiB free"


def _labels(path: Path) -> str:
    if not path.exists():
        return "none yet"
    from gpu_profiler.labels.store import LabelStore

    with LabelStore(path) as labels, closing(sqlite3.connect(path, timeout=30)) as database:
        if (verdict := database.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise FusemineError(f"{path}: is damaged: {verdict}")
        return "\n".join(f"{n:,} of {device}" for device, n in labels.devices().items()) or "none yet"


def _library(path: Path) -> str:
    if not path.exists():
        return "empty"
    from rule_export.lint.check import load_rules

    return count(len(load_rules(path)), "approved rule")


def _queue(folder: Path) -> str:
    from discovery.review.mlflow_store import Store
    from discovery.review.run_tags import runs_by_id

    if not (store := Store(folder)).exists():
        return "empty"
    with store.client() as client:
        return f"{count(len(runs_by_id(client)), 'rule')} in {store.tracking_uri}"
