"""Makes each candidate's page out of the labels and matches behind its figures."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from discovery.learning.match_table import Matcher
from discovery.metrics.basis import Basis
from discovery.metrics.label_regret import fired
from discovery.metrics.results import Candidate
from discovery.review.page.model import Case, Overlap, Page, Plot, Point, Worst
from featurize import features_of
from featurize.features import FEATURES
from gpu_profiler.labels.label import Label, Origin
from opgraph.fusion.sample import Sample
from rule_export.language.ast import Condition, Rule
from rule_export.match.rule_match import matches

_MOST_POINTS = 400
_SIZE = "bytes_moved"
_NO_THRESHOLD = ("vendor_parts",)
"""It says which decision a rule is about, and not where that decision turns."""


class Rivals:
    """The rules that a candidate may overlap: the approved ones, and the other candidates."""

    def __init__(self, candidates: Sequence[Candidate], approved: Iterable[Rule]) -> None:
        """`candidates` are best first."""
        target = {candidate.rule.target for candidate in candidates}
        self._approved = {r.id: r for r in approved if r.target in target and r.rewrite != "keep"}
        self._rules = {c.rule.id: c.rule for c in candidates} | self._approved
        self._hits = {c.rule.id: set(c.basis.hits) for c in candidates if c.basis}
        if unjudged := [rule for rule in self._approved.values() if rule.id not in self._hits]:
            samples = {key: hit.sample for c in candidates if c.basis for key, hit in c.basis.hits.items()}
            features = {key: features_of(sample) for key, sample in samples.items()}
            for rule in unjudged:
                self._hits[rule.id] = {k for k, s in samples.items() if matches(rule, s, features[k])}

    def of(self, rule: Rule, basis: Basis) -> tuple[float, tuple[Overlap, ...]]:
        """The coverage that the rule adds, and its overlaps, largest first."""

        def places(keys: Iterable[str]) -> int:
            return sum(basis.hits[key].frequency for key in keys)

        own, ranked = set(basis.hits), list(self._rules)
        ahead = {*self._approved, *ranked[: ranked.index(rule.id) if rule.id in ranked else None]}
        shared = {other: own & keys for other, keys in self._hits.items() if other != rule.id}
        added = own.difference(*(keys for other, keys in shared.items() if other in ahead))
        overlaps = (
            Overlap(other, self._rules[other].name, other in self._approved, places(keys) / places(own))
            for other, keys in shared.items()
            if places(keys)
        )
        return places(added) / max(basis.places, 1), tuple(sorted(overlaps, key=lambda o: -o.share))


def labels_of(rule: Rule, basis: Basis) -> pd.DataFrame:
    """Those that the rule's pattern speaks for. The column `matched` says whether the rule fires."""
    if basis.labels.empty:
        return basis.labels
    rows = basis.labels.iloc[Matcher(basis.labels).rows_of(replace(rule, guard=()))]
    return rows.assign(matched=fired([rule], rows), unseen=rows.index.isin(basis.judged))


def page_of(candidate: Candidate, labels: pd.DataFrame | None, device: str, rivals: Rivals) -> Page:
    """`labels` are `labels_of` the candidate."""
    page = Page(device, candidate.baseline, candidate.judged_on, dict.fromkeys(candidate.models, 0))
    if basis := candidate.basis:
        models: Counter[str] = Counter()
        for origin in (origin for hit in basis.hits.values() for origin in hit.origins):
            models[origin.model] += origin.count
        added, overlaps = rivals.of(candidate.rule, basis)
        page = replace(
            page,
            models=dict(models.most_common()),
            coverage_added=added if basis.places else None,
            overlaps=overlaps,
        )
    if labels is not None and len(labels):
        page = replace(page, plot=_plot(candidate.rule, labels))
        if len(matched := labels[labels["matched"]]):
            page = replace(
                page,
                verdicts=dict(Counter(label.verdict for label in matched["label"])),
                worst=_worst(matched),
                resources=_most_resources(matched["label"]),
            )
    typical = typical_match(candidate, labels)
    return replace(page, example=case_of(*typical)) if typical else page


def typical_match(
    candidate: Candidate, labels: pd.DataFrame | None
) -> tuple[Sample, Sequence[Origin]] | None:
    """The most frequent, and one with a label if there is any."""
    if labels is not None and len(labels) and len(matched := labels[labels["matched"]]):
        row = matched.iloc[int(matched["frequency"].argmax())]
        return row["label"].sample, row["origins"]
    hits = candidate.basis.hits.values() if candidate.basis else ()
    return next(((h.sample, h.origins) for h in sorted(hits, key=lambda hit: -hit.frequency)), None)


def case_of(sample: Sample, origins: Sequence[Origin]) -> Case:
    group = sample.group
    inputs = sorted((group.types[name] for name in group.inputs), key=lambda tensor: -tensor.nbytes)
    origin = max(origins, key=lambda origin: (origin.own_shapes, origin.count))
    return Case(
        tuple(tuple(group.nodes[at].op for at in part) for part in sample.parts),
        tuple(map(str, inputs)),
        origin.model if origin.own_shapes or not origin.architecture else f"{origin.model}, resized",
    )


def _worst(matched: pd.DataFrame) -> Worst:
    """A loss goes before any tie, whose ratio is noise."""
    label, origins = min(
        zip(matched["label"], matched["origins"], strict=True),
        key=lambda pair: (pair[0].verdict != "loss", pair[0].speedup),
    )
    lost_us = max((x.fused_us - x.unfused_us for x in matched["label"] if x.verdict == "loss"), default=0)
    return Worst(case_of(label.sample, origins), label.verdict, label.fused_us, label.unfused_us, lost_us)


def _most_resources(labels: Iterable[Label]) -> Mapping[str, float]:
    """Occupancy is the one of which less is worse."""
    found: dict[str, float] = {}
    for name, value in (item for label in labels for item in label.fused_kernel.resources.items()):
        found[name] = (min if name == "occupancy" else max)(found.get(name, value), value)
    return {name: value for name, value in found.items() if value and not name.endswith("version")}


def _plot(rule: Rule, labels: pd.DataFrame) -> Plot | None:
    matcher, every = Matcher(labels), np.arange(len(labels))

    def without(feature: str) -> pd.DataFrame:
        return labels.iloc[matcher.where([c for c in rule.guard if c.feature != feature], every)]

    features = dict.fromkeys(c.feature for c in rule.guard if has_threshold(c))
    feature = max(features, key=lambda name: len(without(name)), default=_SIZE)
    rows = without(feature)
    points = [
        Point(float(value), round(label.speedup, 4), label.verdict, bool(matched))
        for value, label, matched in zip(rows[feature], rows["label"], rows["matched"], strict=True)
    ]
    # Thinned evenly by speedup, from the worst match on, so that the picture stays true.
    points.sort(key=lambda point: (not point.matched, point.verdict != "loss", point.speedup))
    return Plot(feature, tuple(points[:: 1 + len(points) // _MOST_POINTS])) if points else None


def has_threshold(condition: Condition) -> bool:
    unit = FEATURES[condition.feature].unit
    return unit not in ("category", "flag") and condition.feature not in _NO_THRESHOLD
