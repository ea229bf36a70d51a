"""What is reported of a trained classifier."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    pass


@dataclass(frozen=True)
class Training:
    """The classifier, and how it does on labels that it never saw."""

    parameters: Mapping[str, str | int | float]
    split: str
    """What the held-out labels differ in: `architecture`, or `structure` when there are too few."""
    held_out: tuple[str, ...]
    """The architectures that no training label came from."""
    training_labels: int
    held_out_labels: int
    training_loss: tuple[float, ...]
    """Binary cross-entropy after each boosting round."""
    held_out_loss: tuple[float, ...]
    auc: float | None
    calibration: tuple[tuple[float, float], ...]
    """For each bin of held-out labels: the mean predicted chance of a win, and the share that won."""
    importance: Mapping[str, float]
    """Each feature's share of the gain, largest first."""
