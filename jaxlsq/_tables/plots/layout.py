"""Panels, legends and titles, in figures that grow to hold their text. Lengths are in inches."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps, dates
from matplotlib import pyplot as plt
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text

COLOUR = "#1f5fa8"
# The strong shades first.
PALETTE = [colormaps["tab20"](index) for index in (*range(0, 20, 2), *range(1, 20, 2))]
ZERO_LINE: dict[str, Any] = {"color": "0.4", "linewidth": 0.8, "zorder": 1}
# The caller's text is neither mathtext nor TeX.
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
# So many responses can each have their own panels, curve or band.
FEW_RESPONSES = 4
PANEL_WIDTH = 3.2
# What is left of a panel beside its ticks.
LABEL_WIDTH = 2.5


def panels(titles: Sequence[str], height: float, **shared: Any) -> tuple[Figure, list[Axes]]:
    across = len(titles) if len(titles) <= 4 else 3
    down = math.ceil(len(titles) / across)
    size = (1.5 + PANEL_WIDTH * max(across, 1.5), 0.2 + height * down)
    figure, grid = plt.subplots(down, across, figsize=size, layout="constrained", squeeze=False, **shared)
    used = list(grid.flat[: len(titles)])
    for axes in grid.flat[len(titles) :]:
        axes.remove()
    for axes in used[-across:]:  # some are above an empty place
        axes.tick_params(labelbottom=True)
    texts = [axes.set_title(title, fontsize="medium", **PLAIN) for axes, title in zip(used, titles)]
    lines = max(wrap(text, LABEL_WIDTH if across > 1 else 2 * LABEL_WIDTH) for text in texts)
    grow(figure, height=0.17 * (lines - 1) * down)
    return figure, used


def inches(artist: Artist) -> np.ndarray:
    """Its width and height."""
    assert artist.figure is not None
    return np.array(artist.get_window_extent().size) / artist.figure.dpi


def grow(figure: Figure, width: float = 0, height: float = 0) -> None:
    figure.set_size_inches(figure.get_figwidth() + width, figure.get_figheight() + height)


def wrap(text: Text, length: float) -> int:
    """Break the text into lines of at most this length, and count them. matplotlib's wrapping breaks no long word."""
    paragraphs, along = text.get_text().split("\n"), int(text.get_rotation() == 90)
    columns = max(map(len, paragraphs))
    while columns > 1 and (measured := inches(text)[along]) > length:
        columns = max(1, min(columns - 1, int(columns * max(length / measured, 0.8))))
        text.set_text("\n".join(textwrap.fill(paragraph, columns) for paragraph in paragraphs))
    return text.get_text().count("\n") + 1


def legend(figure: Figure, names: Sequence[str]) -> None:
    """Name the colours of `PALETTE`."""
    handles = [Line2D([], [], color=colour) for colour in PALETTE[: len(names)]]
    # A label that starts with an underscore would be left out.
    box = figure.legend(handles, ["name"] * len(names), loc="outside right center", frameon=False, fontsize="small")
    for text, name in zip(box.get_texts(), names):
        text.set(text=name, **PLAIN)
        wrap(text, LABEL_WIDTH)
    width, height = inches(box)
    grow(figure, width, max(0, height + 0.4 - figure.get_figheight()))


def format_dates(axes: Axes, x: np.ndarray) -> None:
    if x.dtype.kind == "M":
        axes.xaxis.set_major_locator(locator := dates.AutoDateLocator(minticks=3, maxticks=7))
        axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))


def bulk(estimates: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Values whose range holds most estimates and limits, and which a few wild ones do not move."""
    parts = ((estimates[np.isfinite(estimates)], 0.02), (limits[np.isfinite(limits)], 0.05))
    return np.ravel([np.quantile(values, [tail, 1 - tail]) for values, tail in parts if len(values)])


def set_scale(axes: Axes, values: np.ndarray, margin: float) -> None:
    """Span these values vertically, and mark zero if it is in sight."""
    if not len(values):
        axes.set_yticks([])
        axes.text(0.5, 0.5, "no estimates", transform=axes.transAxes, ha="center", va="center", color="0.5")
        return
    low, high = float(values.min()), float(values.max())
    # Estimates that differ by rounding alone are level.
    room = margin * (high - low) if high - low > 1e-10 * abs(high) else 0.05 * (abs(high) or 1)
    axes.set_ylim(low - room, high + room)
    if low - room < 0 < high + room:
        axes.axhline(0, **ZERO_LINE)


def finish(figure: Figure, title: str, notes: Sequence[str]) -> Figure:
    heading = figure.suptitle(title + "\n" * bool(notes) + "; ".join(notes), fontsize="medium", **PLAIN)
    wrap(heading, 0.94 * figure.get_figwidth())
    # A legend is centred on the whole height, and must stay below the title.
    grow(figure, height=inches(heading)[1])
    for box in figure.legends:
        grow(figure, height=max(0, inches(box)[1] + 2 * inches(heading)[1] + 0.2 - figure.get_figheight()))
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    return figure
