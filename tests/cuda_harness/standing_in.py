"""Puts the stand-in in CuPy's place, in this process and in those that it starts."""

import importlib
import subprocess
import sys
from pathlib import Path

import pytest

from gpu_profiler.backends.cuda import driver, libraries

FOLDER = Path(__file__).with_name("stand_in")


@pytest.fixture
def stand_in(monkeypatch, tmp_path_factory):
    """A fresh one for each test."""
    monkeypatch.setenv("STAND_IN_FOLDER", str(tmp_path_factory.getbasetemp()))
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setattr(libraries, "LOADED", {})
    real = sys.modules.pop("cupy", None)
    yield importlib.import_module("cupy")
    del sys.modules["cupy"]
    if real:
        sys.modules["cupy"] = real


def fake_driver(folder, version=12080, error=0, sms=(90,)):
    """Builds a library that answers as a CUDA driver, and gives its path."""
    source = f"""
        static const int sms[] = {{{"".join(f"{sm}, " for sm in sms)}0}};
        int cuInit(int flags) {{ return {error}; }}
        int cuDriverGetVersion(int *version) {{ *version = {version}; return 0; }}
        int cuDeviceGetCount(int *count) {{ *count = {len(sms)}; return 0; }}
        int cuDeviceGet(int *device, int index) {{ *device = index; return 0; }}
        int cuDeviceGetAttribute(int *value, int attribute, int device) {{
            *value = attribute == 75 ? sms[device] / 10 : attribute == 76 ? sms[device] % 10 : -1;
            return 0;
        }}"""
    library = Path(folder, "libcuda.so.1")
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=source.encode(), check=True)
    return library


@pytest.fixture
def machine(monkeypatch, tmp_path_factory):
    """Gives a function that sets what this process finds: a driver, as `fake_driver` takes it, and a card."""

    def set_up(has_card=False, **answers):
        folder = tmp_path_factory.mktemp("machine")
        library = fake_driver(folder, **answers) if answers else folder / "absent.so"
        for name, vendor, kind in [("bridge", 0x10DE, 0x068000), *[("card", 0x10DE, 0x030200)] * has_card]:
            (folder / name).mkdir()
            (folder / name / "vendor").write_text(f"{vendor:#06x}\n")
            (folder / name / "class").write_text(f"{kind:#08x}\n")
        monkeypatch.setattr(driver, "LIBRARY", str(library))
        monkeypatch.setattr(driver, "PCI_DEVICES", folder)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return set_up
