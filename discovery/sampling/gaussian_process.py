"""What one more label would be worth, given the labels so far. It needs NumPy alone.

Each decision kind has a Gaussian process over a few features. Its variance falls as soon as a sample is
chosen, before any label comes, so one round never spends itself on near copies.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from featurize.features import Value
from gpu_profiler.labels.label import TIE_MARGIN

Floats = NDArray[np.float64]

# fmt: off
_REACH: Mapping[str, float] = {
    "bytes_moved": 6, "ops": 3, "max_op_cost": 5, "arithmetic_intensity": 3, "saved_share": 0.4,
    "recompute": 3, "recompute_per_byte": 0.8, "transposes": 1.5, "concat_pieces": 3, "reductions": 2,
    "inner_extent": 10, "reduce_extent": 8, "reduce_innermost": 0.8, "siblings": 2.5,
    "matmul_m": 4, "matmul_n": 4, "matmul_k": 4, "constant_weights": 0.6, "tail_share": 0.4,
    "prologue_ops": 2, "sequence_length": 3, "query_length": 4, "head_size": 2, "window_size": 2.5,
    "window_overlap": 2, "blocked": 0.5, "bag_size": 4, "row_width": 4, "table_bytes": 8,
}
# fmt: on
"""Over how many doublings of one more than the feature a label still says something."""

_LARGEST_GAIN = 0.3
"""As a logarithm. How far a clear win or loss goes says nothing of where the sign changes."""
_NOISE = 0.4
"""A label's variance, beside 1 for the part that the features explain and 1 for the decision kind's mean."""
_PRIOR_LABELS = 3
_MOST_LABELS, _STAND_INS = 400, 128
_LABELS_FOR_A_RULE = 16
"""Until a decision kind has this many, even a clear win is worth measuring: a rule needs evidence."""
_WINS_FOR_A_RULE = 6
"""With fewer a decision kind may get no rule, so each of them earns its share of all it could gain."""


def point_of(features: Mapping[str, Value]) -> Floats:
    return np.array([math.log2(1 + float(features[name])) / reach for name, reach in _REACH.items()])


class Posterior:
    """About some samples of one decision kind."""

    def __init__(
        self,
        labelled: Sequence[tuple[Floats, float]],
        awaited: Sequence[Floats],
        open_points: Sequence[Floats],
        weights: Sequence[float],
        usual_gain: float,
    ) -> None:
        """`labelled` holds points and speedups. `usual_gain` is the spread to expect before any label."""
        self._wins = sum(speedup > 1 + TIE_MARGIN for _, speedup in labelled) + len(awaited) / 2
        labelled = labelled[:: 1 + len(labelled) // _MOST_LABELS]
        gains = np.log([speedup for _, speedup in labelled]).clip(-_LARGEST_GAIN, _LARGEST_GAIN)
        scatter = ((gains - gains.sum() / max(len(gains), 1)) ** 2).sum()
        self._spread = math.sqrt((scatter + _PRIOR_LABELS * usual_gain**2) / (len(gains) + _PRIOR_LABELS))
        self._points = np.array(open_points)
        known = np.array([*(point for point, _ in labelled), *awaited]).reshape(-1, len(_REACH))
        self._count = len(known)
        factor = np.linalg.cholesky(_likeness(known, known) + _NOISE * np.eye(len(known)))
        self._explained = np.linalg.solve(factor, _likeness(known, self._points))
        # The labelled points come first, so the factor's leading block is theirs alone.
        count = len(gains)
        self._mean = self._explained[:count].T @ np.linalg.solve(factor[:count, :count], gains)
        self._variance = 2 - (self._explained**2).sum(axis=0)
        self._watched, self._weights = _stand_ins(np.array(weights))
        explained = self._explained[:, self._watched].T @ self._explained
        self._covariance = _likeness(self._points[self._watched], self._points) - explained

    def utility(self) -> Floats:
        """For each open sample, how much of the decision kind's stakes in doubt its label would settle.

        An outlier is most in doubt itself, but its label says little of the others.
        """
        variance = self._variance.clip(1e-9)
        deviation = self._spread * np.sqrt(variance)
        margin = np.abs(self._mean) / np.hypot(deviation, self._spread * math.sqrt(_NOISE))
        doubt = deviation * np.exp(-margin * min(self._count / _LABELS_FOR_A_RULE, 1) ** 2)
        utility = (
            self._weights * (doubt / variance)[self._watched] @ self._covariance**2 / (variance + _NOISE)
        )
        if self._wins < _WINS_FOR_A_RULE:
            utility += self._weights.sum() * (self._mean + deviation).clip(0) / _WINS_FOR_A_RULE
        return np.asarray(utility)

    def await_label(self, at: int) -> None:
        shared = _likeness(self._points[[at]], self._points)[0] - self._explained[:, at] @ self._explained
        shared /= math.sqrt(max(self._variance[at], 0) + _NOISE)
        self._count += 1
        self._wins += 1 / 2
        self._explained = np.vstack([self._explained, shared])
        self._variance -= shared**2
        self._covariance -= np.outer(shared[self._watched], shared)


def _stand_ins(weights: Floats) -> tuple[NDArray[np.intp], Floats]:
    """Positions evenly spaced along the running sum of the stakes, and the stake that each stands for."""
    step = weights.sum() / _STAND_INS
    drawn = np.searchsorted(weights.cumsum(), step * (np.arange(_STAND_INS) + 0.5))
    positions, counts = np.unique(drawn, return_counts=True)
    return positions, step * counts


def _likeness(some: Floats, others: Floats) -> Floats:
    squares = (some**2).sum(axis=1)[:, None] + (others**2).sum(axis=1) - 2 * some @ others.T
    return np.asarray(1 + np.exp(-squares.clip(0) / 2))
