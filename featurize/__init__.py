"""The named features of a sample, which the classifier and the guards share."""

from featurize.features import features_of

__all__ = ["features_of"]
