"""What the benchmarks share: a command line, a device with a cold cache, and a timed run of `fusemine`."""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import typer

from gpu_profiler.backends.registry import open_device

MEMORY_SAMPLE_S = 0.25


def command_line(description):
    return typer.Typer(
        help=description, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
    )


@contextmanager
def scratch_folder():
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


@contextmanager
def scratch_device(threads=1, target="cpu", cache=None):
    """Prints what it is, since each figure names its device. The cache is cold unless one is given."""
    with scratch_folder() as folder:
        device = open_device(target, threads, 0, cache or folder)
        print(device.info, *device.versions.values(), sep="; ", flush=True)
        yield device


def print_device():
    with scratch_device():
        pass


@dataclass(frozen=True)
class Finished:
    result: Any
    seconds: float
    peak_bytes: int
    """Of the command and all its child processes together. Shared pages count in each."""


def run_fusemine(workspace, *words, check=True):
    command = [sys.executable, "-m", "fusemine", *map(str, words), "--workspace", workspace, "--json"]
    started, peak_bytes = time.monotonic(), 0
    with tempfile.TemporaryFile() as output, subprocess.Popen(command, stdout=output) as process:
        while process.returncode is None:
            peak_bytes = max(peak_bytes, resident_bytes(psutil.Process(process.pid)))
            with suppress(subprocess.TimeoutExpired):
                process.wait(MEMORY_SAMPLE_S)
        seconds = time.monotonic() - started
        if check and process.returncode:
            sys.exit(f"fusemine {words[0]} failed")
        output.seek(0)
        return Finished(json.load(output), seconds, peak_bytes)


def resident_bytes(process):
    total = 0
    for each in (process, *process.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += each.memory_info().rss
    return total
