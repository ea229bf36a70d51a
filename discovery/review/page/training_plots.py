"""The classifier's plots."""

from __future__ import annotations

from collections.abc import Callable
from itertools import islice

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from discovery.learning.training import Training

_SHOWN_FEATURES = 15


def plots_of(training: Training) -> dict[str, Figure]:
    """By file name. A plot with nothing to show is left out."""
    plots: list[tuple[str, object, Callable[[Axes, Training], None]]] = [
        ("loss.png", training.training_loss, _loss),
        ("calibration.png", training.calibration, _calibration),
        ("importance.png", training.importance, _importance),
    ]
    figures = {}
    for name, data, draw in plots:
        if data:
            figures[name] = Figure(figsize=(6.4, 4), layout="constrained")
            draw(figures[name].subplots(), training)
    return figures


def _loss(axes: Axes, training: Training) -> None:
    axes.plot(training.training_loss, label=f"training ({training.training_labels:,} labels)")
    axes.plot(training.held_out_loss, label=f"held out ({training.held_out_labels:,} labels)")
    axes.set(title="Loss", xlabel="boosting round", ylabel="binary cross-entropy", ylim=(0, None))
    axes.legend()


def _calibration(axes: Axes, training: Training) -> None:
    predicted, observed = zip(*training.calibration, strict=True)
    axes.plot([0, 1], [0, 1], ":", color="grey", label="perfect")
    axes.plot(predicted, observed, "o-", label="held-out labels")
    axes.set(title="Calibration", xlabel="predicted chance of a win", ylabel="share that won")
    axes.legend()


def _importance(axes: Axes, training: Training) -> None:
    shown = dict(islice(training.importance.items(), _SHOWN_FEATURES))
    axes.barh(list(shown), list(shown.values()))
    axes.set(title="Feature importance", xlabel="share of the classifier's gain")
    axes.invert_yaxis()
