"""The stand-in has only what the product calls, so checking it against CuPy checks every call."""

import ctypes.util
import importlib.util
import inspect
import re
from functools import reduce
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpu_profiler.backends.cuda import cupy_driver
from tests.cuda_harness.standing_in import FOLDER

cupy = pytest.importorskip("cupy")

_spec = importlib.util.spec_from_file_location("stand_in", FOLDER / "cupy.py")
stand_in = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(stand_in)

_TOP_LEVEL = ("RawKernel", "RawModule", "asarray", "cuda", "empty", "fuse", "ndarray")
_MADE_BY_CUPY = (stand_in.RawKernel, stand_in.Graph, stand_in.MemoryPointer, stand_in.ndarray)


def offered(path, thing):
    yield path
    if isinstance(thing, SimpleNamespace) or (inspect.isclass(thing) and not issubclass(thing, Exception)):
        for name in vars(thing):
            if name == "__call__" or not name.startswith("_"):
                yield from offered(f"{path}.{name}", getattr(thing, name))


PATHS = [path for name in _TOP_LEVEL for path in offered(name, getattr(stand_in, name))]


def parameters_in_cupy(function):
    """Compiled functions give their signature in their docstring, with C types before the names."""
    embedded = re.match(r"[\w.]+\((.*)\)", function.__doc__ or "")
    listed = (
        embedded[1].split(", ") if embedded else map(str, inspect.signature(function).parameters.values())
    )
    return [
        (re.split("[=:]", text)[0].split()[-1].lstrip("*"), "=" in text or "*" in text)
        for text in listed
        if text
    ]


@pytest.mark.parametrize("path", PATHS)
def test_cupy_has_what_the_stand_in_offers(path):
    ours = reduce(getattr, path.split("."), stand_in)
    if path == "cuda.Stream.ptr":
        assert "Stream.ptr" in cupy.cuda.Stream.__doc__
        return
    theirs = reduce(getattr, path.split("."), cupy)
    if isinstance(ours, int):
        assert theirs == ours
    elif inspect.isclass(ours) and issubclass(ours, Exception):
        assert issubclass(theirs, ours.__base__)
    elif callable(ours) and ours not in _MADE_BY_CUPY:
        real, own = parameters_in_cupy(theirs), inspect.signature(ours).parameters.values()
        positional = [one.name for one in own if one.kind != one.KEYWORD_ONLY]
        assert positional == [name for name, _ in real[: len(positional)]]
        assert {one.name for one in own} <= {name for name, _ in real}
        assert {name for name, optional in real if not optional} <= {one.name for one in own}


def test_cupy_reports_the_properties_that_are_read():
    compiled = Path(importlib.import_module("cupy_backends.cuda.api.runtime").__file__).read_bytes()
    assert [key for key in stand_in.PROPERTIES if key.encode() not in compiled] == []


def test_only_the_driver_imports_cupy():
    root = Path(cupy_driver.__file__).parents[3]
    files = [
        file
        for package in ("fusemine", "gpu_profiler", "kernelgen")
        for file in (root / package).rglob("*.py")
    ]
    importers = [file.name for file in files if re.search(r"^\s*(import|from) cupy", file.read_text(), re.M)]
    assert importers == ["cupy_driver.py"]


def test_without_a_driver_the_real_cupy_gives_a_clear_error():
    if ctypes.util.find_library("cuda"):
        pytest.skip("there is a driver")
    with pytest.raises(cupy_driver.NoGpu, match=r"no CUDA device answers: there is no CUDA driver"):
        cupy_driver.gpu_properties(0)
