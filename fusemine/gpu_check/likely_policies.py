"""Policies that plan as the rules are likely to, which are learned only later and on another machine.

A region can be judged only if the plan that the rules give it was timed. Most regions have few sensible
plans, so these and the baselines reach most of the rules' between them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from functools import partial

import numpy as np

from discovery.dataset.decision_kind import decision_kind_of
from featurize import features_of
from featurize.group_class import PLAIN
from gpu_profiler.labels.label import Label
from opgraph.fusion.sample import Sample
from opgraph.ops.tensors import FLOATS, Array
from rule_export.planner.policy import GainPolicy, Policy

_NEAR_BY = ("flops", "bytes_moved", "recompute")
_NEIGHBOURS = 5
_CHEAP_REPEATS = 8
"""Instructions for each byte saved: about what a GPU can run in the time that the byte takes."""


def likely_policies(labels: Iterable[Label]) -> dict[str, Policy]:
    """Two that fuse what repeats little work, and one that goes by the nearest labels of the same kind."""
    rows = defaultdict(list)
    for label in labels:
        kind, place = _placed(label.sample)
        rows[kind].append([*place, -1 if label.verdict == "loss" else 1])
    tables = {kind: np.array(own) for kind, own in rows.items()}

    def by_labels(sample: Sample) -> float:
        kind, place = _placed(sample)
        if (table := tables.get(kind)) is None:
            return 0
        nearest = np.abs(table[:, :-1] - place).sum(axis=1).argsort()[:_NEIGHBOURS]
        return _saving(sample) * float(table[nearest, -1].sum() > 0)

    return {
        "plain": GainPolicy(partial(_if_cheap, PLAIN)),
        "cheap": GainPolicy(partial(_if_cheap, ())),
        "labels": GainPolicy(by_labels),
    }


def _placed(sample: Sample) -> tuple[object, Array]:
    features = features_of(sample)
    kind = decision_kind_of(sample, features).pattern, features["dtype"] in FLOATS
    return kind, np.log1p([float(features[name]) for name in _NEAR_BY])


def _if_cheap(families: tuple[str, ...], sample: Sample) -> float:
    """No families stands for all."""
    features = features_of(sample)
    is_cheap = float(features["recompute_per_byte"]) <= _CHEAP_REPEATS and not features["prologue_ops"]
    return _saving(sample) * (is_cheap and (not families or sample.group.family in families))


def _saving(sample: Sample) -> float:
    return 1 + float(features_of(sample)["bytes_saved"])
