"""The classifier's plots."""

from __future__ import annotations

from collections.abc import Callable
from itertools import islice

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from discovery.learning.training import Training
from discovery.review.page.figures import new_figure, page_style

_SHOWN_FEATURES = 10
_WIDTHS_PX, _HEIGHT_PX = {"loss.png": 185, "calibration.png": 185, "importance.png": 235}, 190
"""Three fit side by side on a laptop."""


@page_style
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
            figures[name] = new_figure(_WIDTHS_PX[name], _HEIGHT_PX)
            figures[name].set_layout_engine("constrained")
            draw(figures[name].subplots(), training)
    return figures


def _loss(axes: Axes, training: Training) -> None:
    axes.plot(training.training_loss, label="training")
    axes.plot(training.held_out_loss, label="held out")
    axes.set(title="Loss", xlabel="boosting round", ylabel="binary cross-entropy", ylim=(0, None))
    axes.legend()


def _calibration(axes: Axes, training: Training) -> None:
    predicted, observed = zip(*training.calibration, strict=True)
    axes.plot([0, 1], [0, 1], ":", color="grey", label="perfect")
    axes.plot(predicted, observed, "o-", markersize=3, label="held out")
    axes.set(title="Calibration", xlabel="predicted chance", ylabel="share that won")
    axes.legend()


def _importance(axes: Axes, training: Training) -> None:
    shown = dict(islice(training.importance.items(), _SHOWN_FEATURES))
    axes.barh(list(shown), list(shown.values()))
    axes.set(title="Importance", xlabel="share of the gain")
    axes.invert_yaxis()
