"""What it is worth that a rule fires on a labelled sample: the time that it saves, or costs."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from discovery.dataset.decision_kind import DecisionKind
from discovery.sampling.gaussian_process import Floats
from gpu_profiler.labels.label import TIE_MARGIN

WEIGHT_POWER = 0.3
"""A label speaks for like samples of other models too, whose sizes and counts differ from its own."""

_SWEPT_WEIGHT = 0.6
_DENSE_SCALE = 4
"""Matmuls and convs take about that many times as long in a network as all its other ops."""
_LARGEST_GAIN = 0.4
_CHAIN_GAIN = 0.06
"""A merge of our own kernels that ties saves a call that no label counts, and may lead on to one that wins.

Merges of siblings, and over a value that is written anyway, come last, and so get half of this.
"""


@dataclass(frozen=True)
class Standard:
    """How sure a rule must be. Gains and margins are shares of the unfused side's time."""

    loss_weight: float
    """How many like wins it takes to make up for a loss."""
    least_loss: float
    """What the slightest loss counts as, since a user minds any fusion that harms."""
    vendor_margin: float
    """What a gain over the vendor's op must exceed. A quarter of this holds for matmuls and convs."""
    min_wins: int
    condition_price: float
    """In typical labels of the rule's scope."""
    uncertainty: float
    """By how many standard deviations the labels that a condition leaves out must lose, beside its price."""


USUAL = Standard(
    loss_weight=2, least_loss=0.06, vendor_margin=0.03, min_wins=3, condition_price=1, uncertainty=1.5
)
PORTABLE = replace(USUAL, vendor_margin=0.06)
"""For rules that must hold on other devices. Saved traffic carries over, and a lead on the vendor may not."""


def is_dense(table: pd.DataFrame) -> np.ndarray:
    return np.array([decision_kind.is_dense for decision_kind in table["decision_kind"]], bool)


def sample_weights(table: pd.DataFrame) -> Floats:
    """Grows with the models' time in each sample. The mean is 1 for dense samples, and 1 for the others."""
    frequency = table["frequency"].to_numpy(float)
    weights = (frequency.clip(1) * table["unfused_us"].to_numpy()) ** WEIGHT_POWER
    weights *= np.where(frequency > 0, 1, _SWEPT_WEIGHT)
    for side in (dense := is_dense(table), ~dense):
        weights[side] /= weights[side].mean() if side.any() else 1
    return np.asarray(weights)


def gains_clearly(table: pd.DataFrame) -> np.ndarray:
    """Half of what makes a win will do for a matmul or conv, and any gain for a merge of our own kernels."""
    return np.asarray(
        table["gain"] > _is_against_vendor(table) * TIE_MARGIN / np.where(is_dense(table), 2, 1)
    )


def _is_against_vendor(table: pd.DataFrame) -> np.ndarray:
    """Not where the gain is over taking the vendor's op over."""
    return np.asarray((table["vendor_parts"] > table["rivals"]) | (table["launches_saved"] == 0))


def _leads_on(decision_kind: DecisionKind) -> float:
    return (decision_kind.rule_kind == "merge") / (2 if "siblings" in decision_kind.classes else 1)


def utility_of(table: pd.DataFrame, standard: Standard) -> Floats:
    scale, against_vendor = np.where(is_dense(table), _DENSE_SCALE, 1), _is_against_vendor(table)
    leads_on = (
        np.array([_leads_on(decision_kind) for decision_kind in table["decision_kind"]]) * ~against_vendor
    )
    leads_on /= np.where(table["edge_outputs"] > 0, 2, 1)
    gain = table["gain"].to_numpy().clip(-_LARGEST_GAIN, _LARGEST_GAIN) * scale
    gain -= standard.vendor_margin * against_vendor
    # A merge that wins against the vendor still loses if it is slower than taking the vendor's op over.
    lost = (
        (table["gain"] < -TIE_MARGIN) & (table["verdict"] != "tie") | (table["verdict"] == "loss")
    ).to_numpy()
    gain = np.where(lost, np.minimum(gain, -standard.least_loss), gain + _CHAIN_GAIN * leads_on)
    weight = np.where(lost, standard.loss_weight, 1)
    return np.asarray(gain * weight * sample_weights(table))
