"""What runs on a worker. It reads and writes only the worker's own folder."""

from __future__ import annotations

import asyncio
import hashlib
import pickle
import platform
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from gpu_profiler.backends.registry import open_device
from gpu_profiler.measure.batches import BatchRunner, Budget, Caps
from gpu_profiler.measure.device import Device
from gpu_profiler.measure.measure import Outcome
from gpu_profiler.measure.timer_lock import HOST, timer_lock
from gpu_profiler.measure.timing_process import TimingProcess
from gpu_profiler.measure.trial import Trial
from hostutil.errors import FusemineError

RESOURCE = "device"

_PACKAGES = (
    "hostutil",
    "opgraph",
    "kernelgen",
    "gpu_profiler",
    "featurize",
    "rule_export",
    "ort_backend",
    "discovery",
)
_SOURCES = (".py", ".h", ".c", ".cuh", ".cu")
_DECLARE_S = 30.0
_IDLE_S = 10.0
"""A timing process that gets no batch for so long ends, and gives back its memory."""

T = TypeVar("T")


@dataclass(frozen=True)
class Wanted:
    """The device that each worker is to open."""

    targets: tuple[str, ...] = ()
    threads: int = 1
    index: int = 0


@dataclass(frozen=True)
class Offer:
    host: str
    amount: float
    """Of the resource. A timing holds all of it."""
    devices: Mapping[str, Device[Any]]
    refusals: Mapping[str, str]
    """Why there is no device for a target."""


def pickled_result(function: Callable[..., Any], arguments: Sequence[Any]) -> bytes:
    return pickle.dumps(function(*arguments))


@cache
def code_hash() -> str:
    """Two checkouts may bear one version number, and write different kernels."""
    here = Path(__file__).parent
    folders = (here, *(here.parents[1] / package for package in _PACKAGES))
    files = (file for folder in folders for file in sorted(folder.rglob("*")) if file.suffix in _SOURCES)
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()[:12]


def introduce(clients_code: str, wanted: Wanted) -> Offer:
    """Declares the resource on a worker that was started without it."""
    from distributed import get_worker

    if code_hash() != clients_code:
        raise FusemineError(
            f"it runs another fusemine (code {code_hash()}, and {clients_code} here). "
            "Install the same one there, and restart the worker"
        )
    worker: Any = get_worker()
    amount = worker.state.total_resources.get(RESOURCE, 1)
    devices, refusals = {}, {}
    for target in wanted.targets:
        try:
            if not amount:
                raise FusemineError(f"it was started with --resources {RESOURCE}=0")
            devices[target] = open_device(target, wanted.threads, wanted.index, _cache_dir())
        except FusemineError as error:
            refusals[target] = str(error)
    if devices and RESOURCE not in worker.state.total_resources:
        declaring = worker.set_resources(**{RESOURCE: amount})
        asyncio.run_coroutine_threadsafe(declaring, worker.loop.asyncio_loop).result(_DECLARE_S)
    return Offer(_host(), amount, devices, refusals)


def mine(function: Callable[[Any], T], job: object) -> T:
    with timer_lock(HOST, shared=True):
        return function(job)


def time_batch(
    device: Device[Any], trials: Sequence[Trial], budget_s: float, caps: Caps
) -> dict[int, Outcome]:
    """By position. `device` is this worker's own. A trial that the budget did not reach has no outcome."""
    outcomes: dict[int, Outcome] = {}
    # A GPU's kernels are compiled on the CPU, where another run may be timing.
    beside_no_timer = nullcontext() if device.lock_name == HOST else timer_lock(HOST, shared=True)
    with beside_no_timer, _timing_process(device) as process:
        BatchRunner[int](device, Budget(budget_s), outcomes.__setitem__, caps, process).run(enumerate(trials))
    return outcomes


_idle: dict[str, tuple[TimingProcess, threading.Timer]] = {}


@contextmanager
def _timing_process(device: Device[Any]) -> Iterator[TimingProcess]:
    """Starting one takes as long as several labels, so it is kept from batch to batch."""
    key = f"{_cache_dir()} {device.lock_name} {device.info}"

    def end() -> None:
        with suppress(KeyError):
            _idle.pop(key)[0].stop()

    try:
        process, ending = _idle.pop(key)
        ending.cancel()
    except KeyError:
        process = TimingProcess(device)
    try:
        yield process
    except BaseException:
        process.stop()
        raise
    ending = threading.Timer(_IDLE_S, end)
    ending.daemon = True
    _idle[key] = process, ending
    ending.start()


def _cache_dir() -> Path:
    from distributed import get_worker

    return Path(get_worker().local_directory, "fusemine")


def _host() -> str:
    """Containers on one machine have their own names, and the same boot."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return boot.read_text().strip() if boot.exists() else platform.node()
