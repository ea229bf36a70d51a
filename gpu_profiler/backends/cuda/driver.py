"""Whether this machine has an NVIDIA GPU, and what it takes to use it.

It needs only the standard library, since `make` asks before it installs anything. Run as a module, it
prints the extra that suits the driver, or nothing.
"""

from __future__ import annotations

import ctypes
import os
from dataclasses import dataclass
from pathlib import Path

LIBRARY = "libcuda.so.1"
PCI_DEVICES = Path("/sys/bus/pci/devices")
OLDEST_SM = 70
NO_DEVICE = 100

_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
_CUDA_12, _CUDA_13, _OLDEST_SM_OF_13 = 12000, 13000, 75


@dataclass(frozen=True)
class Driver:
    version: int = 0
    """Of the newest CUDA that it runs: 12080 for 12.8, and 0 if there is no driver."""
    error: int = 0
    """What it answered when it was started."""
    sms: tuple[int, ...] = ()
    """The compute capability of each GPU that it sees: 90 for 9.0."""

    @property
    def cuda(self) -> str:
        return f"{self.version // 1000}.{self.version % 1000 // 10}"

    @property
    def extra(self) -> str:
        """The one to install. Empty if none would help."""
        usable = [sm for sm in self.sms if sm >= OLDEST_SM]
        if self.version < _CUDA_12 or not usable:
            return ""
        return "cuda" if self.version >= _CUDA_13 and min(usable) >= _OLDEST_SM_OF_13 else "cuda12"

    @property
    def problem(self) -> tuple[str, str] | None:
        """What no Python package can mend, and its remedy."""
        if not self.version:
            remedy = "install NVIDIA's driver, 525 or later, or give the container --gpus all"
            return f"there is no CUDA driver ({LIBRARY})", remedy
        if self.error not in (0, NO_DEVICE):
            remedy = "run `nvidia-smi`; after an update of the driver, reboot"
            return f"the CUDA driver does not start (error {self.error})", remedy
        if not self.sms:
            return (
                "the CUDA driver sees no GPU",
                "see that `nvidia-smi` lists it, and check CUDA_VISIBLE_DEVICES",
            )
        if self.version < _CUDA_12:
            return f"the driver runs only CUDA {self.cuda}", "install NVIDIA's driver 525 or later"
        if not self.extra:
            return f"the GPU is sm_{max(self.sms)}", f"the oldest that works is a V100 (sm_{OLDEST_SM})"
        return None

    @property
    def remedy(self) -> str:
        """For when CuPy or one of NVIDIA's libraries is missing or of the wrong version."""
        install = f"pip install '.[{self.extra or 'cuda'}]' in a clone"
        return f"{install}, and uninstall the cupy and nvidia packages of any other version of CUDA"


def find_driver() -> Driver:
    try:
        library = ctypes.CDLL(LIBRARY)
    except OSError:
        return Driver()
    version, count, device, major, minor = (ctypes.c_int() for _ in range(5))
    library.cuDriverGetVersion(ctypes.byref(version))
    error = library.cuInit(0) or library.cuDeviceGetCount(ctypes.byref(count))
    sms = []
    for index in range(count.value):
        library.cuDeviceGet(ctypes.byref(device), index)
        library.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
        library.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
        sms.append(10 * major.value + minor.value)
    return Driver(version.value, error, tuple(sms))


def has_gpu() -> bool:
    """Also one that lacks a working driver. One that CUDA_VISIBLE_DEVICES hides does not count."""
    if find_driver().sms:
        return True
    return "CUDA_VISIBLE_DEVICES" not in os.environ and any(map(_is_gpu, PCI_DEVICES.glob("*")))


def _is_gpu(device: Path) -> bool:
    try:
        vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
    except OSError:
        return False
    return vendor.startswith(_NVIDIA) and kind.startswith(_DISPLAY_CLASS)


if __name__ == "__main__":
    print(find_driver().extra)
