"""The kinds of op that kernels, timing and rules all set apart."""

VENDORED = ("gather", "window", "conv", "matmul")
"""The kinds of op that the vendor runs while they are alone, lightest first."""
CONTRACTIONS = ("conv", "matmul")
