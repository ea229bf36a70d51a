"""Samples as a pandas table of features."""

from __future__ import annotations

from collections.abc import Iterable

import pandas as pd

from featurize.features import FEATURES, features_of
from opgraph.fusion.sample import Sample


def feature_table(samples: Iterable[Sample]) -> pd.DataFrame:
    """A row for each sample and a column for each feature.

    A category's column holds all its choices, seen or not, so that codes agree between tables.
    """
    rows = [list(features_of(sample).values()) for sample in samples]
    dtypes = {
        name: pd.CategoricalDtype(f.choices) if f.choices else "float64" for name, f in FEATURES.items()
    }
    return pd.DataFrame(rows, columns=list(FEATURES)).astype(dtypes)
