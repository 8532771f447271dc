"""Estimates with their intervals: of one fit, or across groups and responses."""

import numpy as np
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from jaxlsq._tables.plots import layout
from jaxlsq._tables.plots.layout import COLOUR, PLAIN
from jaxlsq._tables.plots.selection import Selection, evenly_spaced

# Beyond these, a reader could not tell the parts of a figure apart.
MAX_NAMED_FITS = 40
MAX_INTERVALS = 2000
# In inches.
NAME_WIDTH = 3.5


def forest(chosen: Selection) -> tuple[Figure, list[str]]:
    """One fit, with a row per term."""
    limits = chosen.limits(slice(None))[:, :, 0, 0]
    figure, axes = plt.subplots(figsize=(6.5, 0.9), layout=ConstrainedLayoutEngine(w_pad=0.12))
    _rows(axes, *limits.T)
    axes.update_datalim([(0, 0)])
    axes.axvline(0, **layout.ZERO_LINE)
    axes.autoscale(axis="x")
    axes.set_xlabel("estimate")
    # Terms differ in scale, so the smallest could not be read off the axis.
    for row, (estimate, low, high) in enumerate(limits):
        if not np.isnan(estimate):
            label = f"{estimate:.4g}" + ("" if np.isnan(low) else f"  [{low:.4g}, {high:.4g}]")
            place = axes.get_yaxis_transform()
            axes.text(1.02, row, label.replace("-", "−"), transform=place, va="center", fontsize="small", color="0.3")
    width, height = _name_rows(axes, chosen.term_names())
    layout.grow(figure, width, (height + 0.14) * max(len(limits), 2))
    return figure, chosen.interval_notes


def across_fits(chosen: Selection) -> tuple[Figure, list[str]]:
    """A panel per term."""
    limits = chosen.limits(slice(None) if chosen.group is None else slice(chosen.group, chosen.group + 1))
    return (_named if chosen.size <= MAX_NAMED_FITS else _ranked)(chosen, limits), chosen.interval_notes


def _rows(axes: Axes, estimate: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
    place = np.arange(len(estimate))
    axes.hlines(place, low, high, COLOUR, linewidth=1.5, alpha=0.6)
    axes.plot(estimate, place, "o", color=COLOUR, markersize=4.5)
    for row in place[np.isnan(estimate)]:
        note = axes.text(0.5, row, "no estimate", transform=axes.get_yaxis_transform(), ha="center", va="center")
        note.set(color="0.5", bbox={"facecolor": "white", "linewidth": 0, "pad": 1})
    axes.set_ylim(max(len(place), 1) - 0.5, -0.5)
    axes.grid(axis="y", color="0.93")
    axes.set_axisbelow(True)
    axes.locator_params("x", nbins=5)


def _name_rows(axes: Axes, names: list[str]) -> np.ndarray:
    """Returns the width and height that hold any of the names."""
    axes.set_yticks(np.arange(len(names)), names, **PLAIN)
    labels = axes.get_yticklabels()
    for label in labels:
        layout.wrap(label, NAME_WIDTH)
    sizes = [layout.inches(label) for label in labels]
    axes.set_yticklabels([label.get_text() for label in labels], **PLAIN)  # or drawing would undo the wrapping
    return np.max([np.zeros(2), *sizes], 0)


def _named(chosen: Selection, limits: np.ndarray) -> Figure:
    figure, panels = layout.panels(chosen.term_names(), 0.8, sharey=True)
    names, per_group = chosen.fit_names(np.arange(chosen.size)), len(chosen.responses)
    # Shared ticks do not share their text's properties, so the panels that show names each need them.
    left = [axes for axes in panels if (spec := axes.get_subplotspec()) and spec.is_first_col()]
    width, height = np.max([_name_rows(axes, names) for axes in left], 0)
    layout.grow(figure, max(0, width - 1), (height + 0.1) * max(chosen.size, 3) * len(left))
    for axes, values in zip(panels, limits):
        _rows(axes, *values.reshape(3, -1))
        if (span := axes.get_xlim())[0] < 0 < span[1]:
            axes.axvline(0, **layout.ZERO_LINE)
        for first in range(per_group, chosen.size, 2 * per_group) if per_group > 1 else ():
            axes.axhspan(first - 0.5, first + per_group - 0.5, color="0.96", linewidth=0, zorder=0)
    return figure


def _ranked(chosen: Selection, limits: np.ndarray) -> Figure:
    """Fits in the order of their estimates, on a scale that a few wild ones do not set."""
    figure, panels = layout.panels(chosen.term_names(), 3.2)
    by_response = 1 < len(chosen.responses) <= layout.FEW_RESPONSES
    colours = [(colour, colour) for colour in layout.PALETTE] if by_response else [(COLOUR, "#0b2545")]
    for axes, values in zip(panels, limits):
        curves = np.moveaxis(values, -1, 0) if by_response else values.reshape(1, 3, -1)
        ends = [_curve(axes, curve, len(curves), *colour) for curve, colour in zip(curves, colours)]
        layout.set_scale(axes, np.concatenate(ends), 0.3)
        estimates, (bottom, top) = values[0][np.isfinite(values[0])], axes.get_ylim()
        outside = ((estimates < bottom) | (estimates > top)).sum()
        label = f"{len(estimates):,} {chosen.noun}, by estimate" + f"; {outside:,} off the scale" * bool(outside)
        layout.wrap(axes.set_xlabel(label, fontsize="small"), layout.PANEL_WIDTH - 0.2)
        axes.locator_params("x", nbins=5, integer=True)
    if by_response:
        layout.legend(figure, [chosen.response_name(response) for response in chosen.responses])
    return figure


def _curve(axes: Axes, values: np.ndarray, curves: int, interval_colour: object, dot_colour: object) -> np.ndarray:
    """Draw one of a panel's curves, and return its bulk."""
    values = values[:, np.isfinite(values[0])]
    place = evenly_spaced(values.shape[1], MAX_INTERVALS // curves)
    estimate, low, high = values[:, np.argsort(values[0])[place]]
    sparsity = 150 / max(len(place) * curves, 1)
    alpha, width = np.clip(sparsity, 0.12, 0.6), np.clip(sparsity, 0.5, 1.5)
    axes.vlines(place + 1, low, high, color=interval_colour, alpha=alpha, linewidth=width)
    axes.plot(place + 1, estimate, ".", color=dot_colour, markersize=2 * width + 0.5, zorder=3)
    return layout.bulk(values[0], values[1:])
