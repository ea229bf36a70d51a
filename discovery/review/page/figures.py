"""What a candidate's pictures share: their colours, their style, and saving one as SVG."""

from __future__ import annotations

import io
import warnings

from matplotlib import style
from matplotlib.figure import Figure

INK, FAINT, RULED, ACCENT, TINT = "#1f272d", "#5f7281", "#d1d9e1", "#2272b4", "#e6f0fa"

_PIXELS_PER_INCH = 96
"""A browser's."""
_STYLE = {
    "font.size": 7.5,
    "font.sans-serif": ["DejaVu Sans"],
    "lines.linewidth": 0.75,
    "patch.linewidth": 0.75,
    "text.color": FAINT,
    "text.parse_math": False,  # A model's name may hold a dollar sign.
    "svg.fonttype": "none",
    "svg.hashsalt": "fusemine",  # Ids are random without one.
}

page_style = style.context(["default", _STYLE])
"""Decorates a function that draws, whatever the user's matplotlibrc says."""


def new_figure(width_px: float, height_px: float) -> Figure:
    return Figure((width_px / _PIXELS_PER_INCH, height_px / _PIXELS_PER_INCH), _PIXELS_PER_INCH)


def svg_of(figure: Figure) -> str:
    """The `svg` element alone, and the same text each time."""
    text = io.StringIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser's fonts draw the text.
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return "".join(text.getvalue().partition("<svg")[1:])
