"""XGBoost learns whether a fusion pays, and is scored on labels that it never saw.

Each label is weighted by what a wrong decision would cost. So the margins are no probabilities: Platt
scaling, fitted on structures that further classifiers left out, makes them so. AUC and calibration come from
the held-out labels, unweighted.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xgboost
from numpy.typing import NDArray
from sklearn.calibration import calibration_curve
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GroupKFold

from discovery.dataset.split import Split
from discovery.dataset.table import decisions
from discovery.learning.match_table import Floats
from discovery.learning.sample_weights import pays, sample_weights
from discovery.learning.training import Training
from featurize.features import FEATURES, features_of
from opgraph.fusion.sample import Sample

ROUNDS = 100
MIN_FOR_AUC = 5
"""Labels of each class."""
PARAMETERS: Mapping[str, str | int | float] = {
    "objective": "binary:logistic",
    "eval_metric": "logloss",
    "max_depth": 5,
    "eta": 0.15,
    "subsample": 0.8,
    "colsample_bytree": 0.8,
    "min_child_weight": 0.5,
    # One thread adds in one order, so a seed gives the same trees on any machine.
    "nthread": 1,
}
_LABELS_PER_SHRINKAGE = 300
_LEAST_DOUBT = 0.03
_COST_ROUNDS = 40
_COST_PARAMETERS = {"objective": "reg:gamma", "max_depth": 5, "eta": 0.2, "min_child_weight": 5, "nthread": 1}
_CALIBRATION_BINS, _CALIBRATION_FOLDS = 10, 3
_COLUMNS = [(name, choice) for name, feature in FEATURES.items() for choice in feature.choices or ("",)]
"""A category becomes a flag for each choice."""
_DIRECTIONS = tuple(FEATURES[name].direction for name, _ in _COLUMNS)


@dataclass(frozen=True)
class Classifier:
    """Its mistakes are weighted by the time that they cost, so its margin says whether fusing is worth it."""

    booster: xgboost.Booster
    costs: xgboost.Booster
    """Estimates the weight that a sample would have if it were measured."""
    losses: Mapping[str, tuple[float, ...]]
    """The loss curve of each table that was watched."""

    def utility(self, sample: Sample) -> float:
        """Above 0 if it would fuse the sample, and larger the surer it is."""
        features = features_of(sample)
        row = [features[name] == choice if choice else features[name] for name, choice in _COLUMNS]
        return float(self.booster.inplace_predict(np.array([row], np.float32), predict_type="margin")[0])

    def margins(self, table: pd.DataFrame) -> Floats:
        return np.asarray(self.booster.inplace_predict(_values(table), predict_type="margin"), float)

    def would_fuse(self, table: pd.DataFrame) -> NDArray[np.bool_]:
        return self.margins(table) > 0

    def answers(self, table: pd.DataFrame) -> Floats:
        """What it expects fusing each sample to be worth, in the unit of the weights. Below 0 is a loss."""
        costs: Floats = np.asarray(self.costs.inplace_predict(_values(table)), float)
        return np.asarray(np.tanh(self.margins(table) / 2) * costs)

    def answered(self, table: pd.DataFrame) -> pd.DataFrame:
        """Each sample once, with its features and the column `answer`."""
        samples = table.loc[~table.index.duplicated(), [*FEATURES, "decision_kind"]]
        return samples.assign(answer=self.answers(samples))

    def risks(self, table: pd.DataFrame) -> Floats:
        """What a wrong answer about each row is expected to cost. Far from its labels it is too sure."""
        doubt = _LEAST_DOUBT + (1 - np.tanh(np.abs(self.margins(table)) / 2)) / 2
        return np.asarray(doubt * self.costs.inplace_predict(_values(table)), float)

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
    booster = _boosted(table, seed, watched, history)
    weights = sample_weights(table) / table["trust"].to_numpy()
    costs = xgboost.train(
        {**_COST_PARAMETERS, "base_score": weights.mean()},
        xgboost.DMatrix(_values(table), weights, weight=table["trust"], nthread=1),
        _COST_ROUNDS,
    )
    return Classifier(booster, costs, {name: tuple(curves["logloss"]) for name, curves in history.items()})


def _boosted(
    table: pd.DataFrame, seed: int, watched: Mapping[str, pd.DataFrame], history: dict[str, Any]
) -> xgboost.Booster:
    weights = sample_weights(table)
    usual = (weights[pays(table)].sum() + 1) / (weights.sum() + 2)
    # A split must explain more than noise would among so many labels: rules are as simple as what they copy.
    # Leaves shrink, since the labels of one kernel at several sizes are far from independent.
    penalties = {
        "gamma": math.log(weights.sum() + 1) / 2,
        "lambda": 1 + weights.sum() / _LABELS_PER_SHRINKAGE,
    }
    return xgboost.train(
        {
            **PARAMETERS,
            **penalties,
            "base_score": usual,
            "seed": seed % 2**31,
            "monotone_constraints": _DIRECTIONS,
        },
        _matrix(table),
        ROUNDS,
        evals=[(_matrix(rows), name) for name, rows in watched.items() if len(rows)],
        evals_result=history,
        verbose_eval=False,
    )


def training_report(classifier: Classifier, split: Split, training: pd.DataFrame, seed: int) -> Training:
    """AUC and calibration count every held-out label alike."""
    held_out = decisions(split.held_out)
    won = pays(held_out)
    auc, calibration = None, []
    if min(won.sum(), (~won).sum()) >= MIN_FOR_AUC:
        chance = calibrated(training, seed)(classifier.margins(held_out))
        auc = float(roc_auc_score(won, classifier.margins(held_out)))
        observed, predicted = calibration_curve(won, chance, n_bins=_CALIBRATION_BINS)
        calibration = list(zip(predicted.tolist(), observed.tolist(), strict=True))
    return Training(
        parameters={**PARAMETERS, "rounds": ROUNDS},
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


def calibrated(training: pd.DataFrame, seed: int) -> Callable[[Floats], Floats]:
    """Turns margins into chances of paying, by Platt's method on structures that a classifier never saw."""
    won, folds = pays(training), min(_CALIBRATION_FOLDS, training["structure"].nunique())
    if folds < 2 or len(set(won)) < 2:
        return lambda margins: 1 / (1 + np.exp(-margins))
    unseen = np.zeros(len(training))
    for fitted, left_out in GroupKFold(folds).split(training, groups=training["structure"]):
        booster = _boosted(training.iloc[fitted], seed, {}, {})
        unseen[left_out] = booster.inplace_predict(_values(training.iloc[left_out]), predict_type="margin")
    platt = LogisticRegression().fit(unseen[:, None], won)
    return lambda margins: platt.predict_proba(margins[:, None])[:, 1]


def _values(table: pd.DataFrame) -> NDArray[np.float32]:
    columns = [table[name] == choice if choice else table[name] for name, choice in _COLUMNS]
    return np.column_stack(columns).astype(np.float32)


def _matrix(table: pd.DataFrame) -> xgboost.DMatrix:
    names = [f"{name}={choice}" if choice else name for name, choice in _COLUMNS]
    weights = sample_weights(table)
    return xgboost.DMatrix(_values(table), pays(table), weight=weights, feature_names=names, nthread=1)
