"""Latencies: labels that production measured, with its own timer and on a device that it names."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from typing import Any

from gpu_profiler.labels.label import DeviceInfo, KernelInfo, Label, Timing
from opgraph.fusion.group import digest
from opgraph.fusion.sample import Sample

_NAMED = "named "
"""Starts the fingerprint of a device that is known only by what a file calls it."""
_TEXTS = ("rule", "model", "node", "source")


def named_device(target: str, name: str, threads: int) -> DeviceInfo:
    return DeviceInfo(target, name, _NAMED + _folded(name), threads)


def is_name_of(name: str, device: DeviceInfo) -> bool:
    """Whether it is the device's fingerprint, or its name as any command prints it."""
    return _folded(name) in map(_folded, (device.fingerprint, device.name, str(device)))


@dataclass(frozen=True, kw_only=True)
class Latency(Timing):
    """Of one fused node, or of anything that ran with and without one rule. A round is a row of its file."""

    device: DeviceInfo
    rule: str = ""
    """The id of the rule that it counts for, if any."""
    model: str = ""
    node: str = ""
    sample: Sample | None = None
    """The node's group against its ops, one by one."""
    stated_noise: float = 0.0
    source: str
    """The file, and the line of its first row."""
    imported_at: float
    """Seconds since 1970."""

    @cached_property
    def noise(self) -> float:
        return max(super().noise, self.stated_noise)

    @property
    def subject(self) -> str:
        """Equal for two latencies that time the same thing on the same device."""
        place = self.model, self.node, self.sample and self.sample.key
        return digest([self.device.fingerprint, self.device.threads, self.rule, *place])

    def supersedes(self, other: Latency | None) -> bool:
        """The same times, imported again, are nothing new."""
        if other is None:
            return True
        same = replace(self, source=other.source, imported_at=other.imported_at) == other
        return not same and self.imported_at >= other.imported_at

    def is_on(self, device: DeviceInfo) -> bool:
        """A device may get its first label, and so its fingerprint, after a file has named it."""
        if self.device.fingerprint.startswith(_NAMED) and is_name_of(self.device.name, device):
            return (self.device.target, self.device.threads) == (device.target, device.threads)
        return self.device == device

    def as_label(self) -> Label:
        """For learning. It is never stored as one, since fusemine's timer did not make it."""
        assert self.sample
        return Label(
            (self.fused_us,),
            (self.unfused_us,),
            self.noise * min(self.fused_us, self.unfused_us),  # A smaller difference counts as noise.
            sample=self.sample,
            device=self.device,
            fused_kernel=KernelInfo("production"),
            unfused_kernels=(),
            versions={"timer": self.source},
            measured_at=self.imported_at,
        )

    def to_json(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _TEXTS} | {
            "fused_rounds_us": self.fused_rounds_us,
            "unfused_rounds_us": self.unfused_rounds_us,
            "device": astuple(self.device),
            "sample": self.sample and self.sample.to_json(),
            "stated_noise": self.stated_noise,
            "imported_at": self.imported_at,
        }

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> Latency:
        """Raises `ValueError`, `LookupError` or `TypeError` for anything but a well-formed latency."""
        fused_us, unfused_us = (tuple(map(float, data[f"{side}_rounds_us"])) for side in ("fused", "unfused"))
        noise, imported_at = float(data["stated_noise"]), float(data["imported_at"])
        if not 0 < len(fused_us) == len(unfused_us) or not all(
            0 < us < math.inf for us in fused_us + unfused_us
        ):
            raise ValueError("its times are not pairs of positive numbers")
        if tuple(map(type, data["device"])) != (str, str, str, int) or not math.isfinite(noise + imported_at):
            raise ValueError("its device, noise or date is impossible")
        return Latency(
            fused_us,
            unfused_us,
            device=DeviceInfo(*data["device"]),
            rule=str(data["rule"]),
            model=str(data["model"]),
            node=str(data["node"]),
            sample=Sample.from_json(data["sample"]) if data["sample"] else None,
            stated_noise=noise,
            source=str(data["source"]),
            imported_at=imported_at,
        )


def _folded(name: str) -> str:
    return " ".join(name.casefold().split())
