"""Timed regions become figures, with confidence intervals from a paired bootstrap.

Each draw resamples the architectures, or the regions where those are too few, and disturbs each timing by its
uncertainty. Noise can make a regret slightly negative. If the search missed a best plan, all are too low.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from discovery.evaluation.policies.plan_space import Plan
from discovery.evaluation.regions import Region
from discovery.evaluation.report import Comparison, Interval, Miss, Score, Scores
from discovery.intervals import share_interval
from gpu_profiler.labels.label import TIE_MARGIN, Verdict
from opgraph.fusion.group import Group

DRAWS = 2000
MIN_ARCHITECTURES = 3

_SHOWN_MISSES = 10

_Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Time:
    of: tuple[str, Plan]
    """A region's key and a plan. Times of one plan are one measurement, and share their error."""
    us: float
    uncertainty: float
    """A standard deviation, as a share. 0 for the plan without fusion, which the others are relative to."""
    rival: Time | None = None
    """The time that a paired timing made this one relative to, and whose error it shares."""


@dataclass(frozen=True)
class Fusion:
    group: Group
    verdict: Verdict | None
    """Against its ops one by one. None if that was not timed."""


@dataclass(frozen=True)
class Outcome:
    region: Region
    best: Time
    times: Mapping[str, Time]
    fusions: Mapping[str, Sequence[Fusion]]
    """Both are by policy."""


def comparison_of(outcomes: Sequence[Outcome], seed: int) -> Comparison:
    def split(key: Callable[[Region], str]) -> dict[str, Scores]:
        parts: defaultdict[str, list[Outcome]] = defaultdict(list)
        for outcome in outcomes:
            parts[key(outcome.region)].append(outcome)
        return {name: _Bootstrap(part, seed).scores() for name, part in sorted(parts.items())}

    whole, names = _Bootstrap(outcomes, seed), list(outcomes[0].times)
    architectures = split(lambda region: region.model.architecture).values()
    rivals = [name for name in names if name != "rules"] if "rules" in names else []
    return Comparison(
        overall=whole.scores(),
        by_family=split(lambda region: region.group.family),
        by_model=split(lambda region: region.model.name),
        architecture_mean={
            name: float(np.mean([scores.policies[name].regret.value for scores in architectures]))
            for name in names
        },
        rules_less={name: _interval(whole.regret("rules") - whole.regret(name)) for name in rivals},
        misses=_misses(outcomes) if rivals else (),
    )


class _Bootstrap:
    """In each array the first entry is the figure itself. All policies meet the same draws."""

    def __init__(self, outcomes: Sequence[Outcome], seed: int) -> None:
        self._outcomes, self._rng = outcomes, np.random.default_rng(seed)
        units = [outcome.region.model.architecture for outcome in outcomes]
        self._resampled = "architectures" if len(set(units)) >= MIN_ARCHITECTURES else "regions"
        if self._resampled == "regions":
            units = [outcome.region.key for outcome in outcomes]
        names, unit_of = np.unique(units, return_inverse=True)
        drawn = self._rng.multinomial(len(names), np.full(len(names), 1 / len(names)), DRAWS)
        counts = np.array([outcome.region.count for outcome in outcomes], float)
        self._weights = np.vstack([np.ones(len(names)), drawn])[:, unit_of] * counts
        self._errors: dict[tuple[str, Plan], _Floats] = {}
        self._best_us = self._total_us([outcome.best for outcome in outcomes])
        self._totals_us = {
            name: self._total_us([o.times[name] for o in outcomes]) for name in outcomes[0].times
        }

    def regret(self, name: str) -> _Floats:
        return self._totals_us[name] / self._best_us - 1

    def scores(self) -> Scores:
        regions = len({outcome.region.key for outcome in self._outcomes})
        scores = {name: self._score(name) for name in self._totals_us}
        return Scores(regions, float(self._best_us[0]), self._resampled, scores)

    def _score(self, name: str) -> Score:
        def fusions(*verdicts: str | None) -> _Floats:
            counts = [sum(f.verdict in verdicts for f in outcome.fusions[name]) for outcome in self._outcomes]
            return np.asarray(self._weights @ np.array(counts, float))

        never_us, own_us, timed = (
            self._totals_us["never"],
            self._totals_us[name],
            fusions("win", "tie", "loss"),
        )
        return Score(
            time_us=float(own_us[0]),
            regret=_interval(self.regret(name)),
            win_coverage=_share(never_us - own_us, never_us - self._best_us),
            harmful=self._widened(_share(fusions("loss"), timed), name),
            fusions=round(timed[0] + fusions(None)[0]),
            timed_fusions=round(timed[0]),
        )

    def _widened(self, harmful: Interval | None, name: str) -> Interval | None:
        """Drawing again from a few fusions that all won would never find one that loses."""
        if harmful is None:
            return None
        timed = {f.group for outcome in self._outcomes for f in outcome.fusions[name] if f.verdict}
        low, high = share_interval(harmful.value, len(timed))
        return Interval(harmful.value, min(low, harmful.low), max(high, harmful.high))

    def _total_us(self, times: Sequence[Time]) -> _Floats:
        times_us = np.column_stack([time.us * self._error(time) for time in times])
        return np.asarray((self._weights * times_us).sum(axis=1))

    def _error(self, time: Time) -> _Floats:
        if time.of not in self._errors:
            self._errors[time.of] = np.exp(np.r_[0, self._rng.normal(0, time.uncertainty, DRAWS)])
        return self._errors[time.of] * (self._error(time.rival) if time.rival else 1)


def _interval(draws: _Floats) -> Interval:
    low, high = np.quantile(draws, [0.025, 0.975])
    return Interval(float(draws[0]), float(low), float(high))


def _share(part: _Floats, whole: _Floats) -> Interval | None:
    return _interval(part[whole > 0] / whole[whole > 0]) if whole[0] > 0 else None


def _misses(outcomes: Sequence[Outcome]) -> tuple[Miss, ...]:
    misses = [
        Miss(
            o.region.model.name,
            o.region.count,
            o.region.count * (o.times["rules"].us - o.best.us),
            *(_spelled(o.region.group, time.of[1]) for time in (o.times["rules"], o.best)),
        )
        for o in outcomes
        if o.times["rules"].us > (1 + TIE_MARGIN) * o.best.us
    ]
    return tuple(sorted(misses, key=lambda miss: -miss.lost_us)[:_SHOWN_MISSES])


def _spelled(group: Group, plan: Plan) -> str:
    return " | ".join(" ".join(group.nodes[at].op for at in nodes) for nodes in plan)
