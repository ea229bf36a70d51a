"""What an evaluation found, as plain values. A figure that was not measured is None."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from discovery.evaluation.policies.roofline import Roofline
from gpu_profiler.labels.label import DeviceInfo

_MIN_REGIONS, _WIDEST_REGRET = 10, 0.15


@dataclass(frozen=True)
class Interval:
    """A figure and its 95% confidence interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Score:
    """One policy on some regions, each weighted by how often it occurs."""

    time_us: float
    regret: Interval
    win_coverage: Interval | None
    """None where the best plans save nothing."""
    harmful: Interval | None
    """Of the fusions that were timed."""
    fusions: int
    timed_fusions: int


@dataclass(frozen=True)
class Scores:
    regions: int
    """Distinct ones."""
    best_us: float
    resampled: str
    """What the intervals draw again, beside each timing's noise: `architectures` or `regions`."""
    policies: Mapping[str, Score]


@dataclass(frozen=True)
class Miss:
    """A region in which the rules' plan was slower than the best."""

    model: str
    count: int
    lost_us: float
    """In all its occurrences."""
    rules_plan: str
    best_plan: str


@dataclass(frozen=True)
class Comparison:
    overall: Scores
    by_family: Mapping[str, Scores]
    by_model: Mapping[str, Scores]
    architecture_mean: Mapping[str, float]
    """Each policy's regret with all architectures weighing alike, so that no large one decides it."""
    rules_less: Mapping[str, Interval]
    """The rules' regret less each other policy's, by a paired bootstrap."""
    misses: tuple[Miss, ...]
    """Costliest first."""

    @property
    def speedup(self) -> float:
        """The regions' time op by op, over their time under the rules."""
        return self.overall.policies["never"].time_us / self.overall.policies["rules"].time_us

    @property
    def is_telling(self) -> bool:
        """Whether the rules' regret is known well enough to be set beside the others'."""
        regret = self.overall.policies["rules"].regret
        return self.overall.regions >= _MIN_REGIONS and regret.high - regret.low <= _WIDEST_REGRET

    def verdict(self, policy: str) -> str:
        """Of the rules against the policy: `better`, `tie` or `worse`."""
        difference = self.rules_less[policy]
        return "better" if difference.high < 0 else "worse" if difference.low > 0 else "tie"


@dataclass(frozen=True)
class Reach:
    """How far the budget went, in distinct regions."""

    regions: int
    judged: int = 0
    """Only these count in any figure."""
    exhausted: int = 0
    """Of those, the small ones in which every legal plan was timed."""
    searched: int = 0
    """The larger ones whose search came to its end. In the rest, the best plan is the best so far."""
    head_to_head: int = 0
    """Those in which every policy's plan was timed against the best plan itself."""
    estimated_time_share: float = 0.0
    """The judged regions' share of all the regions' time, by the roofline."""
    failures: tuple[str, ...] = ()


@dataclass(frozen=True)
class Report:
    device: DeviceInfo
    roofline: Roofline | None
    plain: Comparison | None
    """On the regions between matmuls and convs."""
    dense: Comparison | None
    """On the same ops, cut so that matmuls and convs are among them."""
    plain_reach: Reach
    dense_reach: Reach
    measured: int
    """Timings that this run made. Any others were stored."""
    spent_s: float
