"""Makes a candidate's page. All on it comes from one set: the device's labels that its pattern speaks for."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import pandas as pd

from discovery.intervals import MIN_CASES
from discovery.learning.match_table import Matcher
from discovery.metrics.label_regret import fired
from discovery.metrics.results import Candidate
from discovery.review.page.model import Case, Page, Worst
from discovery.review.page.overlaps import Rivals
from discovery.review.page.saving import compiler_shares, saved_us, saving_of, site_savings
from discovery.review.page.thresholds import plots_of
from discovery.review.sites import MOST_CONTEXT_OPS, Site, Sites
from gpu_profiler.labels.label import Label, Origin
from opgraph.fusion.group import Group
from opgraph.fusion.sample import Sample
from rule_export.language.ast import OpPattern
from rule_export.match.rule_match import matches, pattern_matches

_NO_LABELS = pd.DataFrame({"label": [], "matched": pd.Series([], dtype=bool)})


@dataclass(frozen=True)
class Built:
    page: Page
    metrics: Mapping[str, float]
    labels: pd.DataFrame
    """The columns `matched` and `unseen` say whether the rule fires, and was learned without the label."""
    example: Group | None


def build_page(candidate: Candidate, device: str, rivals: Rivals, sites: Sites | None = None) -> Built:
    rule, basis, labels = candidate.rule, candidate.basis, _labels_of(candidate)
    matched = labels[labels["matched"]]
    page = Page(
        device,
        candidate.baseline,
        candidate.judged_on,
        dict.fromkeys(candidate.models, 0),
        verdicts=dict(Counter(label.verdict for label in matched["label"])),
        worst=_worst(matched) if len(matched) else None,
        resources=_most_resources(matched["label"]),
        against_default=candidate.against_default,
    )
    if basis:
        models: Counter[str] = Counter()
        for origin in (origin for hit in basis.hits.values() for origin in hit.origins):
            models[origin.model] += origin.count
        added, overlaps = rivals.of(rule, basis)
        plots = plots_of(rule, labels, basis.answers)
        page = replace(
            page,
            models=dict(models.most_common()),
            coverage_added=added if basis.places else None,
            overlaps=overlaps,
            plot=plots[0] if plots else None,
            more_plots=tuple(plots[1:]),
        )
    savings: Mapping[Site, float] = {}
    # Our planner takes no decision where a veto holds, so no site tells what that saves.
    if sites and (rule.rewrite != "keep" or rule.overrules):
        savings = site_savings(rule, sites.of(rule), matched)
        saving = saving_of(rule, savings, matched, sites)
        page = replace(
            page, saving=saving, compilers=compiler_shares(savings or _unplanned(candidate, matched), sites)
        )
    sample, example = _example(candidate, matched, savings) or (None, None)
    page = replace(page, example=example)
    return Built(
        page, _metrics(candidate, page, list(matched["label"])), labels, sample.group if sample else None
    )


def case_of(sample: Sample, origins: Sequence[Origin]) -> Case:
    group = sample.group
    inputs = sorted((group.types[name] for name in group.inputs), key=lambda tensor: -tensor.nbytes)
    origin = max(origins, key=lambda origin: (origin.own_shapes, origin.count))
    return Case(
        tuple(tuple(group.nodes[at].op for at in part) for part in sample.parts),
        tuple(map(str, inputs)),
        origin.model if origin.own_shapes or not origin.architecture else f"{origin.model}, resized",
    )


def _labels_of(candidate: Candidate) -> pd.DataFrame:
    """A veto's have their sides swapped, so that for every rule a speedup is what the rule brings."""
    rule, basis = candidate.rule, candidate.basis
    if basis is None or basis.labels.empty:
        return _NO_LABELS
    if isinstance(rule.pattern, OpPattern) or rule.rewrite == "keep":  # A person's may be of any kind.
        rows = basis.labels.loc[[pattern_matches(rule.pattern, each) for each in basis.labels["sample"]]]
        fires = [matches(rule, row["sample"], row) for row in rows.to_dict("records")]
    else:
        rows = basis.labels.iloc[Matcher(basis.labels).rows_of(replace(rule, guard=()))]
        fires = list(fired([rule], rows))
    if rows.empty:
        return _NO_LABELS
    if rule.rewrite == "keep":
        rows = rows.assign(label=list(map(_swapped, rows["label"])))
    return rows.assign(matched=fires, unseen=rows.index.isin(basis.judged))


def _swapped(label: Label) -> Label:
    return replace(
        label,
        fused_rounds_us=label.unfused_rounds_us,
        unfused_rounds_us=label.fused_rounds_us,
        fused_peak_bytes=label.unfused_peak_bytes,
        unfused_peak_bytes=label.fused_peak_bytes,
    )


def _metrics(candidate: Candidate, page: Page, labels: Sequence[Label]) -> dict[str, float]:
    """What MLflow's panel shows. A figure that was not measured is left out."""
    figures = {
        "support": len(labels),
        "unseen_support": candidate.support,
        "unseen_precision": candidate.precision if candidate.support >= MIN_CASES else None,
        "unseen_speedup": candidate.speedup,
        "op_by_op_speedup": candidate.op_by_op_speedup,
        "coverage": candidate.coverage,
        "coverage_added": page.coverage_added,
    }
    if page.worst:
        figures |= dict.fromkeys(("worst_speedup", "worst_case"), page.worst.speedup)
        figures["speedup"] = statistics.geometric_mean(1 if x.verdict == "tie" else x.speedup for x in labels)
        figures["gain_us"] = statistics.median(map(saved_us, labels))
    if len(labels) >= MIN_CASES:
        figures["precision"], figures["loss_share"] = (
            page.verdicts.get(verdict, 0) / len(labels) for verdict in ("win", "loss")
        )
    if peaks := [
        x.fused_peak_bytes / x.unfused_peak_bytes
        for x in labels
        if x.fused_peak_bytes and x.unfused_peak_bytes
    ]:
        figures["peak_memory"] = statistics.geometric_mean(peaks)
    return {name: value for name, value in figures.items() if value is not None}


def _example(
    candidate: Candidate, matched: pd.DataFrame, savings: Mapping[Site, float]
) -> tuple[Sample, Case] | None:
    """The site that saves most, and one with a label if there is any. Without a site, a frequent match."""
    labels = dict(zip(matched.index, matched["label"], strict=True))
    if savings:
        site = max(savings, key=lambda x: (x.sample.key in labels, savings[x] * x.places.total()))
        sample, origins, nodes = site.sample, [Origin(site.model, "", 1, True)], site.nodes
    elif labels:
        row = matched.iloc[int(matched["frequency"].argmax())]
        sample, origins, nodes = row["sample"], row["origins"], ()
    elif candidate.basis and candidate.basis.hits:
        hit = max(candidate.basis.hits.values(), key=lambda each: each.frequency)
        sample, origins, nodes = hit.sample, list(hit.origins), ()
    else:
        return None
    label = labels.get(sample.key)
    times_us = (label.unfused_us, label.fused_us) if label else None
    return sample, replace(case_of(sample, origins), nodes=nodes, times_us=times_us)


def _unplanned(candidate: Candidate, matched: pd.DataFrame) -> dict[Site, float]:
    """Other compilers are asked about its mined or labelled matches, if no plan has any."""
    found = [(hit.sample, hit.frequency) for hit in candidate.basis.hits.values()] if candidate.basis else []
    return {
        Site(sample, "", context=(sample.group, sample.parts, False), places=Counter({"": places})): 0
        for sample, places in found or [(label.sample, 1) for label in matched["label"]]
        if not sample.is_single_op and len(sample.group.working_nodes) <= MOST_CONTEXT_OPS
    }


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
