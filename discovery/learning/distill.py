"""The picked guards become rules, with a name, their evidence and a priority."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from discovery.dataset.table import as_seen_by, decisions, typical_row
from discovery.learning.classifier import Classifier
from discovery.learning.match_table import Guard, Matcher
from discovery.learning.rule_names import name_for
from discovery.learning.sample_weights import is_dense
from discovery.learning.select_rules import Selection
from discovery.learning.veto import Veto
from featurize.features import FEATURES
from gpu_profiler.labels.label import DeviceInfo
from opgraph.targets import TARGETS
from rule_export.language.ast import Evidence, Range, Rule
from rule_export.language.priority import WEIGHTS, Weights, priority
from rule_export.match.rule_match import types_among

_SIZE = "bytes_moved"
_LEAST_WEIGHT = 0.05
_REPEATS = ["recompute", "recompute_cost", "recompute_per_byte"]
_WORK = ["flops", "flops_per_saved_byte", "arithmetic_intensity"]
_MERGES_PER_TWIN = 4


@dataclass(frozen=True)
class Distiller:
    """All that rules are learned with."""

    classifier: Classifier
    device: DeviceInfo
    earlier: Sequence[Rule] = ()
    """Rules to keep as they are, for as long as the labels support them."""
    unmeasured: pd.DataFrame | None = None
    """Further samples for the classifier to answer for."""


def distil(table: pd.DataFrame, distiller: Distiller, most: int, places: int) -> list[Rule]:
    """A rule's frequency is a share of `places`: how many in the models the training labels stand for."""
    if table.empty:
        return []
    classifier, veto = distiller.classifier, Veto(table)
    samples = table[~table.index.duplicated()]
    if distiller.unmeasured is not None:
        more = distiller.unmeasured[~distiller.unmeasured.index.isin(table.index)]
        samples = pd.concat([samples[more.columns], more]) if len(more) else samples
    vetoes_for = distiller.device.target * bool(TARGETS[distiller.device.target].compiler)
    samples = samples if vetoes_for else _with_repeating_twins(samples)
    unknown = TARGETS[distiller.device.target].unknown_features
    used = [name for name in FEATURES if name in classifier.importance and name not in unknown]
    selection = Selection(Matcher(samples), classifier.answers(samples), used, veto, vetoes_for)
    rules: list[Rule] = []
    against_rules = "win" if vetoes_for else "loss"
    is_one_sided = against_rules not in set(table["verdict"]) and len(decisions(table)) > 0
    for pick in sorted(selection.pick(most, distiller.earlier), key=lambda pick: pick.scope is not None):
        learned = tuple(c for c in pick.rule.guard if pick.scope and c not in pick.scope.guard)
        taken = {rule.name for rule in (*rules, *(distiller.earlier if pick.scope else ()))}
        named = replace(pick.rule, name=name_for(pick.rule.name, learned, taken))
        rows = as_seen_by(named, table.iloc[veto.matcher.rows_of(named)])
        rules.append(_with_evidence(named, rows, places, distiller, is_one_sided))
    return rules


def _with_repeating_twins(samples: pd.DataFrame) -> pd.DataFrame:
    """Some merges again, but repeating as much work as another does.

    That is how fusing loses most. Without the twins a guard need not bound it wherever no mined model
    happens to have such a merge, and the first that does would be slower.
    """
    merges = samples[samples["edge_bytes"] > 0]
    repeats, twins = merges.loc[merges["recompute"] > 1, _REPEATS], merges.iloc[::_MERGES_PER_TWIN]
    if repeats.empty:
        return samples
    drawn = repeats.sample(len(twins), replace=True, random_state=0)
    more = (drawn["recompute_per_byte"].to_numpy() - twins["recompute_per_byte"]) * twins["bytes_saved"]
    growth = (1 + more / twins["flops"].clip(1)).clip(0).to_numpy()
    twins = twins.assign(
        **{name: drawn[name].to_numpy() for name in _REPEATS},
        **{name: growth * twins[name].to_numpy() for name in _WORK},
    )
    return pd.concat([samples, twins])


def _with_evidence(
    rule: Rule, rows: pd.DataFrame, places: int, distiller: Distiller, is_one_sided: bool
) -> Rule:
    scale = _SIZE if rule.overrules else _scale_of(rows)
    typical = typical_row(rows, scale)
    rate_us = max((rows["gain"] * rows["unfused_us"] / rows[scale].clip(1)).median(), 0)
    evidence = Evidence(
        device=" and ".join(sorted(set(rows["device"]))),
        labels=len(rows),
        gain_us=float(f"{rate_us * typical[scale]:.2g}"),
        scales_with=scale,
        measured_at=float(typical[scale]),
        ranges=() if rule.overrules else _ranges(rule.guard, rows, distiller.classifier.importance),
        note=" ".join(_notes(rows, is_one_sided)),
        unfused_peak_bytes=int(typical["unfused_peak_bytes"]),
        fused_peak_bytes=int(typical["fused_peak_bytes"]),
        types=types_among(rows["dtype"]),
    )
    return ranked(replace(rule, target=distiller.device.target, evidence=evidence), rows, places)


def _notes(rows: pd.DataFrame, is_one_sided: bool) -> Iterator[str]:
    if forfeits := rows["without_tensor_cores"].sum():
        yield f"In {forfeits:,} of its {len(rows):,} labels, only the unfused side used Tensor Cores."
    if rows["without_cudnn"].any():
        yield "Its convolutions were not timed against cuDNN, which was not installed."
    if shipped := rows["is_prior"].sum():
        yield f"{shipped:,} of its {len(rows):,} labels came with fusemine."
    if is_one_sided:
        yield "No label lost at all, so nothing shows where it stops paying."


def _scale_of(rows: pd.DataFrame) -> str:
    """What the saving grows with. Merges that compete go by it, so a scalar joins a large group last."""
    if (rows["family"] == "horizontal").all():
        return "launches_saved"
    streams = not is_dense(rows).any() and (rows["edge_bytes"] > 0).all()
    return "bytes_saved" if streams and typical_row(rows, "bytes_saved")["bytes_saved"] else _SIZE


def ranked(rule: Rule, rows: pd.DataFrame, places: int, weights: Weights = WEIGHTS) -> Rule:
    """With the priority that its labels, `rows`, give it."""
    frequency, speedup = rows["frequency"].sum() / max(places, 1), np.exp(np.log(rows["speedup"]).mean())
    return replace(rule, priority=priority(rule.pattern, rule.guard, frequency, speedup, weights))


def _ranges(guard: Guard, rows: pd.DataFrame, importance: Mapping[str, float]) -> tuple[Range, ...]:
    """Of the size and the guard's features.

    A merge rule whose guard does not bound recomputing must abstain where that goes far beyond its labels.
    """
    names = {_SIZE, *(condition.feature for condition in guard)}
    if (rows["edge_bytes"] > 0).any() and not any(name.startswith("recompute") for name in names):
        names.add("recompute_per_byte")
    return tuple(
        Range(
            name,
            math.floor(100 * rows[name].min()) / 100,
            math.ceil(100 * rows[name].max()) / 100,
            max(round(importance.get(name, 0), 2), _LEAST_WEIGHT),
        )
        for name, feature in FEATURES.items()
        if name in names and not feature.choices
    )
