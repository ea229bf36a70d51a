"""How a rule stands on some labels of one device: their fused time against their unfused time, in sum."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from gpu_profiler.labels.label import DeviceInfo, Label, Timing, Verdict, verdict_of
from gpu_profiler.labels.production_latency import Latency


@dataclass(frozen=True)
class RuleRecord:
    labels: int
    losses: int
    fused_us: float
    unfused_us: float
    noise: float
    """How far the speedup may be off, as a fraction."""

    @staticmethod
    def of(counted: Iterable[tuple[Timing, int]]) -> RuleRecord:
        """Takes at least one timing, each with how often it occurs. Their errors count as independent."""
        counted = list(counted)
        fused_us = sum(count * timing.fused_us for timing, count in counted)
        unfused_us = sum(count * timing.unfused_us for timing, count in counted)
        noise_us = math.hypot(*(count * _noise_us(t) for t, count in counted))
        losses = sum(timing.verdict == "loss" for timing, _ in counted)
        return RuleRecord(len(counted), losses, fused_us, unfused_us, noise_us / min(fused_us, unfused_us))

    @property
    def speedup(self) -> float:
        return self.unfused_us / self.fused_us

    @property
    def verdict(self) -> Verdict:
        return verdict_of(self.speedup, self.noise)

    def __str__(self) -> str:
        return (
            f"{self.speedup:.2f}x with {self.noise:.1%} noise ({self.fused_us:,.1f} us fused, "
            f"{self.unfused_us:,.1f} us unfused; {self.losses} of {self.labels} lost)"
        )


def _noise_us(timing: Timing) -> float:
    """Other work may have slowed one side alone."""
    disturbance = timing.disturbance if isinstance(timing, Label) and timing.is_noisy else None
    return max(timing.noise, disturbance or 0) * min(timing.fused_us, timing.unfused_us)


def in_production(latencies: Iterable[Latency]) -> dict[tuple[str, DeviceInfo], RuleRecord]:
    """By rule id and device. Only the last import of the two counts, since old wins excuse nothing."""
    found: defaultdict[tuple[str, DeviceInfo], list[Latency]] = defaultdict(list)
    for latency in latencies:
        if latency.rule:
            found[latency.rule, latency.device].append(latency)
    last = {key: max(each.imported_at for each in own) for key, own in found.items()}
    return {
        key: RuleRecord.of((each, 1) for each in own if each.imported_at == last[key])
        for key, own in found.items()
    }
