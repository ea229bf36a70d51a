"""Which stored results still describe the kernels and tools in use."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import kernelgen
import opgraph
from gpu_profiler.labels.label import VENDOR_KERNEL
from gpu_profiler.labels.store import LabelStore
from gpu_profiler.measure.device import Device
from gpu_profiler.measure.paired_timing import ROUNDS_VERSION
from gpu_profiler.measure.trial import as_run_by, trial_of
from kernelgen.ir.loop_nest import Unsupported
from opgraph.fusion.sample import Sample

_LASTING_FAILURES = ("mismatch", "compile_error", "over_limits")
"""The others may have been the machine's doing, and are tried again."""


@cache
def generator_hash() -> str:
    """Covers every file that has a say in a kernel's source, or in whether it passes."""
    folders = [*opgraph.__path__, *kernelgen.__path__, str(Path(__file__).parents[1])]
    files = (file for folder in folders for file in sorted(Path(folder).rglob("*")))
    sources = (file.read_bytes() for file in files if file.suffix in (".py", ".h", ".c", ".cuh", ".cu"))
    return hashlib.sha256(b"\0".join(sources)).hexdigest()[:24]


def versions_of(device: Device[Any]) -> Mapping[str, str]:
    return {**device.versions, "timer": f"{ROUNDS_VERSION}.{device.versions['timer']}"}


class KnownResults:
    """What the store already holds for a device. While the generator is unchanged, asking costs a look-up."""

    def __init__(self, store: LabelStore, device: Device[Any]) -> None:
        self._store, self._device, self._versions = store, device, versions_of(device)
        self._labelled = store.keys_made_with(device.info, self._versions, generator_hash())
        self.has_worked = bool(self._labelled)
        """Until these tools have given a label, the machine may be to blame for any failure."""
        failures = store.failures(device.info)
        self.failed_before = {failure.sample.key for failure in failures}
        self._failed = {
            failure.sample.key
            for failure in failures
            if failure.kind in _LASTING_FAILURES
            and self.has_worked
            and (failure.versions, failure.generator) == (self._versions, generator_hash())
        }

    def will_fail_again(self, sample: Sample) -> bool:
        return sample.key in self._failed

    def has_fresh_label(self, sample: Sample) -> bool:
        """A label from another generator is fresh if its kernels come out the same; it is then marked so."""
        if sample.key in self._labelled:
            return True
        label = self._store.label(self._device.info, sample.key)
        if label is None or label.versions != self._versions:
            return False
        trial = as_run_by(self._device, trial_of(label.sample, replaced=label.replaced))
        try:
            hashes = [
                VENDOR_KERNEL.hash
                if step.is_vendors(self._device)
                else self._device.kernel(step.shipped).hash
                for step in (*trial.fused_steps, *trial.unfused_steps)
            ]
        except Unsupported:
            return False
        if hashes != [kernel.hash for kernel in (label.fused_kernel, *label.unfused_kernels)]:
            return False
        self._store.add(replace(label, generator=generator_hash()))
        return True
