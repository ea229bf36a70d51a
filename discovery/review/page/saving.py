"""What a rule saves on the mined models, and how much of that other compilers have already."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd

from discovery.review.page.model import Saving
from discovery.review.sites import Site, Sites
from gpu_profiler.labels.label import Label
from rule_export.language.ast import Rule
from rule_export.match.rule_match import expected_gain_us

_SIZES = ["bytes_moved", "flops", "bytes_saved"]
_NEIGHBOURS = 5
_FLOPS_PER_BYTE = 2
"""About what a device does in the time that it moves a byte. It only scales between near neighbours."""
_MOST_ASKED, _MOST_MODELS = 16, 3


def saved_us(label: Label) -> float:
    return 0 if label.verdict == "tie" else label.unfused_us - label.fused_us


def site_savings(rule: Rule, sites: Iterable[Site], matched: pd.DataFrame) -> dict[Site, float]:
    """At one place of each: what its label measured, or else the median of the labels nearest in size.

    Without any label, it is what the rule's evidence expects.
    """
    if matched.empty:
        return {site: expected_gain_us(rule, site.features) for site in sites}
    measured = dict(zip(matched.index, map(saved_us, matched["label"]), strict=True))
    sizes = matched[_SIZES].to_numpy(float)
    rates, logs = np.array(list(map(saved_us, matched["label"]))) / _work(sizes), np.log1p(sizes)

    def estimate(site: Site) -> float:
        own = np.array([site.features[name] for name in _SIZES], float)
        nearest = np.argsort(np.abs(logs - np.log1p(own)).sum(axis=1), kind="stable")[:_NEIGHBOURS]
        return float(np.median(rates[nearest]) * _work(own))

    return {
        site: measured[site.sample.key] if site.sample.key in measured else estimate(site) for site in sites
    }


def saving_of(rule: Rule, savings: Mapping[Site, float], matched: pd.DataFrame, sites: Sites) -> Saving:
    by_model: defaultdict[str, float] = defaultdict(float)
    shared: defaultdict[str, float] = defaultdict(float)
    for site, each_us in savings.items():
        shared[" ".join(sorted(set(sites.rules_at(site)) - {rule.id}))] += each_us * site.places.total()
        for model, places in site.places.items():
            by_model[model] += each_us * places
    return Saving(
        planned_models=sites.models,
        models=len(by_model),
        places=sum(site.places.total() for site in savings),
        timed_places=sum(site.places.total() for site in savings if site.sample.key in matched.index),
        most_us=dict(sorted(by_model.items(), key=lambda item: -item[1])[:_MOST_MODELS]),
        shared_us=dict(shared) if len(matched) or rule.evidence else {},
    )


def compiler_shares(savings: Mapping[Site, float], sites: Sites) -> dict[str, float]:
    """For each compiler, the share of the gain that is from fusions it makes too, of those that gain most."""
    gains = {site: max(each_us, 0) * site.places.total() for site, each_us in savings.items() if site.context}
    weights = Counter(gains if any(gains.values()) else {site: site.places.total() for site in gains})
    made: defaultdict[str, float] = defaultdict(float)
    asked: defaultdict[str, float] = defaultdict(float)
    for site, weight in weights.most_common(_MOST_ASKED):
        for name, does in sites.compilers_at(site).items():
            made[name] += weight * does
            asked[name] += weight
    return {name: made[name] / weight for name, weight in asked.items() if weight}


def _work(sizes: np.ndarray) -> np.ndarray:
    moved, flops, saved = sizes.T
    return np.asarray(1 + moved + saved + flops / _FLOPS_PER_BYTE)
