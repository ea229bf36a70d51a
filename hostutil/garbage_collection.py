"""Python's collector, set for a process of our own. The Python API leaves its caller's alone."""

import atexit
import ctypes
import gc

_YOUNG_OBJECTS = 50_000


def collect_rarely() -> None:
    """The libraries' million objects never die, and walking them took two fifths of a short command."""
    gc.set_threshold(_YOUNG_OBJECTS)
    atexit.register(gc.freeze)  # Or the interpreter walks them all several times as it ends.


def release_memory() -> None:
    """Gives freed memory back to the system. glibc would keep most of a closed session's."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
