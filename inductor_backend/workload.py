"""What passes between a comparison of whole models and its workers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opgraph.ops.tensors import Array

Options = Callable[[], dict[str, Any]]
"""Gives the options of `torch.compile`. It is pickled, and called in the worker."""


@dataclass(frozen=True)
class Workload:
    path: Path
    dims: Mapping[str, int]
    device: str = "cpu"
    threads: int = 1
    seed: int = 0
    feeds: Mapping[str, Array] | None = None
    backward: bool = False
    """Whether a run also computes the parameters' gradients."""


@dataclass(frozen=True)
class Built:
    kernels: int
    """Loop nests or Triton kernels that Inductor generated."""
    errors: Sequence[float]
    """For each output, the largest against eager, as a share of that output's largest magnitude."""
    epsilon: float
    """Of the coarsest type among the outputs."""
    sizes: Mapping[str, int]
    has_weights: bool

    @property
    def error(self) -> float:
        return max(self.errors, default=0)
