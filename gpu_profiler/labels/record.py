"""A label as one flat record: the form that both the SQLite store and Parquet files hold."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import asdict
from functools import lru_cache
from typing import Any

from gpu_profiler.labels.label import DeviceInfo, KernelInfo, Label
from opgraph.fusion.sample import Sample
from opgraph.targets import TARGETS

Record = Mapping[str, Any]

LABEL_COLUMNS: dict[str, type] = {
    "fingerprint": str,
    "threads": int,
    "sample_key": str,
    "target": str,
    "device_name": str,
    "sample": str,
    "fused_rounds_us": list,
    "unfused_rounds_us": list,
    "subtracted_us": float,
    "kernels": str,
    "versions": str,
    "generator": str,
    "measured_at": float,
}
"""`sample`, `versions` and `kernels` (the fused one first) are JSON. A list holds floats."""

OPTIONAL_COLUMNS: dict[str, type] = {"fused_peak_bytes": int, "unfused_peak_bytes": int, "disturbance": float}
"""Null in a label for which they were not recorded."""

MALFORMED = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)
"""What reading a damaged record can raise."""


def compact_json(data: Any) -> str:
    return json.dumps(data, separators=(",", ":"), sort_keys=True)


def record_of(label: Label) -> Record:
    return {
        "fingerprint": label.device.fingerprint,
        "threads": label.device.threads,
        "sample_key": label.sample.key,
        "target": label.device.target,
        "device_name": label.device.name,
        "sample": compact_json(label.sample.to_json()),
        "fused_rounds_us": list(label.fused_rounds_us),
        "unfused_rounds_us": list(label.unfused_rounds_us),
        "subtracted_us": float(label.subtracted_us),
        "kernels": compact_json([asdict(kernel) for kernel in (label.fused_kernel, *label.unfused_kernels)]),
        "versions": compact_json(dict(label.versions)),
        "generator": label.generator,
        "measured_at": float(label.measured_at),
        **{column: getattr(label, column) for column in OPTIONAL_COLUMNS},
    }


def device_of(record: Record) -> DeviceInfo:
    return DeviceInfo(record["target"], record["device_name"], record["fingerprint"], record["threads"])


@lru_cache(maxsize=8192)
def _sample_of(text: str) -> Sample:
    """One command reads the shipped labels up to three times, and decoding their samples is most of that."""
    return Sample.from_json(json.loads(text))


def label_of(record: Record) -> Label:
    """Raises one of `MALFORMED` for anything but a well-formed label."""
    for column, kind in LABEL_COLUMNS.items():
        if not isinstance(record[column], kind):
            raise ValueError(f"its {column} is missing or of the wrong type")
    sample = _sample_of(record["sample"])
    fused_us, unfused_us = tuple(record["fused_rounds_us"]), tuple(record["unfused_rounds_us"])
    fused_kernel, *unfused_kernels = (KernelInfo(**kernel) for kernel in json.loads(record["kernels"]))
    if sample.key != record["sample_key"] or not all(t.elements for t in sample.group.types.values()):
        raise ValueError("its sample is not the one that its key names")
    if not fused_us or len(fused_us) != len(unfused_us):
        raise ValueError("its sides were not timed in the same rounds")
    if not all(0 < us < math.inf for us in fused_us + unfused_us) or not record["subtracted_us"] >= 0:
        raise ValueError("a time is not a positive number")
    if not all(
        isinstance(n, int | float) for k in (fused_kernel, *unfused_kernels) for n in k.resources.values()
    ):
        raise ValueError("a kernel's resources are not numbers")
    if record["target"] not in TARGETS or record["threads"] < 1 or not math.isfinite(record["measured_at"]):
        raise ValueError("its target, thread count or date is impossible")
    optional = {column: record[column] for column in OPTIONAL_COLUMNS}
    for column, value in optional.items():
        if value is not None and not (
            type(value) in (int, OPTIONAL_COLUMNS[column]) and 0 <= value < math.inf
        ):
            raise ValueError(f"its {column} is not a number from 0 up")
    return Label(
        fused_us,
        unfused_us,
        record["subtracted_us"],
        sample=sample,
        device=device_of(record),
        fused_kernel=fused_kernel,
        unfused_kernels=tuple(unfused_kernels),
        versions=dict(json.loads(record["versions"])),
        generator=record["generator"],
        measured_at=record["measured_at"],
        **optional,
    )
