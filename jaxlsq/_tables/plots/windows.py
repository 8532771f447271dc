"""Estimates over time, with a line per group and response."""

import contextlib
import re
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxlsq._input.numeric import as_floats, as_numbers, python_values
from jaxlsq._input.text import shown
from jaxlsq._tables.frames import Series, take
from jaxlsq._tables.plots import layout, series
from jaxlsq._tables.plots.layout import COLOUR, PALETTE, PLAIN
from jaxlsq._tables.plots.selection import Selection, evenly_spaced
from jaxlsq._tables.table_rows import TableRows, time_ranks

MAX_LINES = 200
# A stretch that spans less of the axis would not be seen as a line.
SHORTEST_LINE = 0.004
DATE = re.compile(r"(\d{4})[-/.M]?(\d\d)(?:[-/.]?(\d\d)([T ]\d\d:\d\d(?::\d\d)?)?)?")
QUARTER = re.compile(r"(\d{4})\D?Q([1-4])")


class Timeline(NamedTuple):
    x: np.ndarray  # of each window: dates or floats
    label: str
    names: list[str] | None = None  # of each whole x, if the times are text


def draw(chosen: Selection) -> tuple[Figure, list[str]]:
    result, kept = chosen.result, chosen.result._kept_rows("a window")
    starts, timeline, params = kept.window_starts(), _timeline(kept), result._grid(result.fit.params)
    fits = evenly_spaced(chosen.size, MAX_LINES)
    groups, responses = chosen.pairs(fits)
    spans = [slice(starts[group], starts[group + 1]) for group in groups]
    times = [as_floats(timeline.x[span]) for span in spans]
    ends = np.concatenate([[], *(time[[0, -1]] for time in times if len(time))])
    shortest = SHORTEST_LINE * np.ptp(ends) if len(ends) else 0
    has_bands = len(fits) <= (1 if chosen.has_groups else layout.FEW_RESPONSES)

    figure, panels = layout.panels(chosen.term_names(), 3.2, sharex=True)
    in_sight: list[list[np.ndarray]] = [[] for _ in panels]
    for line, (span, time, response) in enumerate(zip(spans, times, responses)):
        gaps, style = series.after_gap(time, timeline.x.dtype.kind == "M"), _style(line, len(fits))
        for axes, term, scale in zip(panels, chosen.terms, in_sight):
            estimate = np.asarray(params[span, response, term])
            first, last = series.stretches(estimate, gaps)
            points = series.outline(estimate, first, last)
            values = estimate[None, points]
            scale.append(values[0])
            if has_bands and len(points):
                values = chosen._replace(responses=[response], terms=[term]).limits(span.start + points)[0, ..., 0]
                scale.append(_tame_limits(values))
            short = time[last] - time[first] <= shortest
            dots = np.isin(points, np.append(first[short], last[short]))
            _line(axes, timeline.x[span][points], values, np.searchsorted(points, first[1:]), dots, style)
    for axes, scale in zip(panels, in_sight):
        layout.set_scale(axes, np.concatenate([[], *scale]), 0.06)
        _label_time(axes, timeline)
    if 1 < len(fits) <= len(PALETTE):
        layout.legend(figure, chosen.fit_names(fits))
    notes = chosen.interval_notes if has_bands else []
    if len(fits) > len(PALETTE):
        notes.append(f"{len(fits)} of " * (len(fits) < chosen.size) + f"{chosen.size:,} {chosen.noun}")
    return figure, notes


def _tame_limits(values: np.ndarray) -> np.ndarray:
    """The limits to keep in sight. Those of a window of very few rows would flatten the line."""
    ends, limits = layout.bulk(values[0], values[1:]), values[1:]
    reach = np.ptp(ends)
    return limits[(limits >= ends.min() - reach) & (limits <= ends.max() + reach)]


def _style(line: int, lines: int) -> dict[str, Any]:
    if lines > len(PALETTE):
        return {"color": COLOUR, "alpha": max(0.2, 12 / lines), "linewidth": 0.6, "markersize": 2}
    return {"color": PALETTE[line] if lines > 1 else COLOUR, "linewidth": 1.2, "markersize": 3}


def _line(
    axes: Axes, x: np.ndarray, values: np.ndarray, breaks: np.ndarray, dots: np.ndarray, style: dict[str, Any]
) -> None:
    """`values` has a row of estimates, and may have two of limits. The line restarts at each of `breaks`."""
    x, dots = np.insert(x, breaks, x[breaks]), np.insert(dots, breaks, False)
    estimate, *limits = np.insert(values, breaks, np.nan, axis=1)
    marks: dict[str, Any] = {"marker": "o", "markevery": dots, "markeredgewidth": 0} if dots.any() else {}
    axes.plot(x, estimate, **style, **marks)
    if limits:
        low, high = limits
        axes.fill_between(x, low, high, color=style["color"], alpha=0.2, linewidth=0)
        axes.vlines(x[dots], low[dots], high[dots], color=style["color"], alpha=0.2, linewidth=1)


def _timeline(kept: TableRows) -> Timeline:
    if kept.order_by is None:
        starts = kept.window_starts()
        return Timeline(np.arange(float(starts[-1])) - starts[:-1].repeat(np.diff(starts)), "position in the group")
    time = kept.window_labels(slice(None))[-1]
    if time.dtype not in (nw.String, nw.Categorical, nw.Enum):
        try:
            values = as_numbers(time)
        except TypeError:  # objects that sort, but are neither numbers nor dates
            return _text_timeline(time)
        return Timeline(values if values.dtype.kind == "M" else as_floats(values), shown(time.name))
    return _text_timeline(time)


def _text_timeline(time: Series) -> Timeline:
    """Text is read as dates where it can be, so that its gaps show."""
    _, examples, ranks = np.unique(time_ranks(time), return_index=True, return_inverse=True)
    names = [shown(value) for value in python_values(take(time, examples))]
    iso = [_as_iso_date(name) for name in names]
    if iso and all(iso) and iso == sorted(iso):
        with contextlib.suppress(ValueError):  # such as the week 2024-52
            return Timeline(np.array(iso, "datetime64[s]")[ranks], shown(time.name))
    return Timeline(ranks.astype(float), shown(time.name), names)


def _as_iso_date(text: str) -> str:
    """Empty if the text does not look like a date."""
    if found := QUARTER.fullmatch(text):
        return f"{found[1]}-{3 * int(found[2]) - 2:02}"
    return f"{found[1]}-{found[2]}-{found[3] or '01'}{found[4] or ''}" if (found := DATE.fullmatch(text)) else ""


def _label_time(axes: Axes, timeline: Timeline) -> None:
    layout.wrap(axes.set_xlabel(timeline.label, **PLAIN), layout.LABEL_WIDTH)
    if timeline.names is not None:
        ticks = evenly_spaced(len(timeline.names), 4)
        axes.set_xticks(ticks, [shown(timeline.names[tick], 16) for tick in ticks], rotation=30, **PLAIN)
    elif timeline.x.dtype.kind == "M":
        layout.format_dates(axes, timeline.x)
    else:
        axes.locator_params("x", nbins=5, steps=[1, 2, 5, 10], integer=True)
