"""Puts the stand-in in CuPy's place, in this process and in those that it starts."""

import importlib
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).with_name("stand_in")


@pytest.fixture
def stand_in(monkeypatch, tmp_path_factory):
    """A fresh one for each test."""
    monkeypatch.setenv("STAND_IN_FOLDER", str(tmp_path_factory.getbasetemp()))
    monkeypatch.syspath_prepend(FOLDER)
    real = sys.modules.pop("cupy", None)
    yield importlib.import_module("cupy")
    del sys.modules["cupy"]
    if real:
        sys.modules["cupy"] = real
