"""XGBoost learns the chance that a fusion wins, and is scored on labels that it never saw."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xgboost
from numpy.typing import NDArray
from sklearn.calibration import calibration_curve
from sklearn.metrics import roc_auc_score

from discovery.dataset import feature_columns
from discovery.results import Training
from discovery.splits import Split

ROUNDS = 150
TIE_WEIGHT = 0.1
PARAMETERS: Mapping[str, str | int | float] = {
    "objective": "binary:logistic",
    "eval_metric": "logloss",
    "max_depth": 5,
    "eta": 0.08,
    "subsample": 0.8,
    "colsample_bytree": 0.8,
    # Low, because a few dozen labels with light ties must still be able to split.
    "min_child_weight": 0.3,
    # One thread adds in one order, so a seed gives the same trees on any machine.
    "nthread": 1,
}
_CALIBRATION_BINS = 10


@dataclass(frozen=True)
class Classifier:
    booster: xgboost.Booster
    losses: Mapping[str, tuple[float, ...]]
    """The loss curve of each table that was watched."""

    def win_chance(self, table: pd.DataFrame) -> NDArray[np.float32]:
        return np.asarray(self.booster.predict(_matrix(table)))

    @cached_property
    def importance(self) -> dict[str, float]:
        """Each feature's share of the gain, largest first. Empty if there was nothing to tell apart."""
        by_column: Mapping[str, Any] = self.booster.get_score(importance_type="total_gain")
        gains: Counter[str] = Counter()
        for column, gain in by_column.items():
            gains[column.partition("=")[0]] += gain
        return {name: gain / gains.total() for name, gain in gains.most_common()}


def train(table: pd.DataFrame, seed: int, **watched: pd.DataFrame) -> Classifier:
    """The watched tables only draw loss curves: nothing stops early on them."""
    history: dict[str, Any] = {}
    booster = xgboost.train(
        {**PARAMETERS, "seed": seed % 2**31, "base_score": 0.5},
        _matrix(table),
        ROUNDS,
        evals=[(_matrix(rows), name) for name, rows in watched.items() if len(rows)],
        evals_result=history,
        verbose_eval=False,
    )
    return Classifier(booster, {name: tuple(curves["logloss"]) for name, curves in history.items()})


def training_report(classifier: Classifier, split: Split) -> Training:
    """AUC and calibration count every held-out label alike, with a tie as no win."""
    won = split.held_out["verdict"] == "win"
    auc, calibration = None, []
    if won.nunique() == 2:
        chance = classifier.win_chance(split.held_out)
        auc = float(roc_auc_score(won, chance))
        observed, predicted = calibration_curve(won, chance, n_bins=_CALIBRATION_BINS)
        calibration = list(zip(predicted.tolist(), observed.tolist(), strict=True))
    return Training(
        parameters={**PARAMETERS, "rounds": ROUNDS, "tie_weight": TIE_WEIGHT},
        split=split.by,
        held_out=split.architectures,
        training_labels=len(split.training),
        held_out_labels=len(split.held_out),
        training_loss=classifier.losses.get("training", ()),
        held_out_loss=classifier.losses.get("held_out", ()),
        auc=auc,
        calibration=tuple(calibration),
        importance=classifier.importance,
    )


def _matrix(table: pd.DataFrame) -> xgboost.DMatrix:
    weights = np.where(table["verdict"] == "tie", TIE_WEIGHT, 1.0)
    return xgboost.DMatrix(feature_columns(table), table["verdict"] == "win", weight=weights, nthread=1)
