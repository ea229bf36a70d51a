"""What is learned from a label: whether fusing pays, and what the wrong decision would cost."""

from __future__ import annotations

import numpy as np
import pandas as pd

from discovery.learning.match_table import Mask
from discovery.sampling.gaussian_process import Floats
from gpu_profiler.labels.label import TIE_MARGIN

_WORST_GAIN = -2
"""Three times as slow. Anything slower is as surely wrong, and would drown out all other labels."""
POWER = 0.25


def pays(table: pd.DataFrame) -> Mask:
    """A tie goes to the side with fewer kernels: it saves a call, and may lead on to a merge that wins."""
    gain = table["gain"].to_numpy()
    return np.where(table["launches_saved"] > 0, gain >= -TIE_MARGIN, gain > 0)


def sample_weights(table: pd.DataFrame) -> Floats:
    """The time that the wrong decision would lose, with a mean of 1.

    In microseconds only the largest models would count, and as a share of the sample's time a scalar would
    count as much as a matmul. This is the geometric mean of the two. No label resolves less than a tie.
    """
    share = np.abs(table["gain"].to_numpy().clip(_WORST_GAIN)).clip(TIE_MARGIN)
    weights = share * table["unfused_us"].to_numpy() ** POWER * table["trust"].to_numpy()
    return np.asarray(weights / weights.mean() if len(weights) else weights)


def worth(table: pd.DataFrame) -> Floats:
    """Each label's weight, below 0 where fusing does not pay."""
    return np.where(pays(table), 1, -1) * sample_weights(table)


def is_dense(table: pd.DataFrame) -> Mask:
    return np.array([decision_kind.is_dense for decision_kind in table["decision_kind"]], bool)
