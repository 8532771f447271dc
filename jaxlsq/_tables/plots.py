"""Pictures of a regression."""

import math
from collections.abc import Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

try:
    from matplotlib import pyplot as plt
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
except ImportError as error:
    raise ImportError("plot needs matplotlib: pip install 'jaxlsq[plot]'") from error

from jaxlsq._input.numeric import as_floats, as_numbers, python_values
from jaxlsq._tables.design import read_observations
from jaxlsq._tables.frames import Series, as_names, select, suggestion
from jaxlsq._tables.summary import key_text, model_text, shown
lazy from jaxlsq._tables.result import Regression

# Limits on what one figure shows, beyond which a reader could not tell its parts apart.
MAX_PANELS = 12
MAX_NAMED_GROUPS = 40
MAX_NAMED_LINES = 10
MAX_LINES = 200
MAX_INTERVALS = 2000
MAX_POINTS = 50_000
COLOUR = "#1f5fa8"
# The caller's text is neither mathtext nor TeX.
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}


def plot(result: Regression, group: Any, terms: Any, response: Any, level: float) -> Figure:
    responses = result._variables.responses
    target = 0 if response is None else _position(response, responses, "response")
    names = [str(name) for name in as_names(terms, "terms")] or result.terms[:MAX_PANELS]
    chosen = [_position(name, result.terms, "term") for name in names]
    code = None if group is ... else _find_group(result, group)
    title = model_text(result) + (f", for {shown(responses[target])}" if len(responses) > 1 else "")
    if result._keys:
        title += f" by {key_text(result)}"
        title += "" if code is None else f": {_names([key[code : code + 1] for key in result._keys])[0]}"
    if result.fit._kind.rolling:
        figure = _windows(result, code, target, chosen, level)
    elif code is not None:
        figure = _one_group(result, code, target)
    else:
        figure = _across_groups(result, target, chosen, level)
        title += f"\n{level * 100:g}% intervals" if result.fit._ridge is None else ""
    figure.suptitle(title, fontsize="medium", **PLAIN)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _position(name: Any, known: Sequence[Any], what: str) -> int:
    if name not in known:
        raise ValueError(f"there is no {what} {name!r}; {suggestion(name, known)}")
    return known.index(name)


def _find_group(result: Regression, group: Any) -> int:
    key, names = list(group) if isinstance(group, tuple | list) else [group], [key.name for key in result._keys]
    if len(key) != len(names):
        raise ValueError(f"group must be a tuple with a value for each of by={names}, not {group!r}")
    if not names:
        return 0
    code = result._index.find([nw.new_series(n, [value], backend=result._backend) for n, value in zip(names, key)])[0]
    if code < 0:
        raise ValueError(f"no group has the key {group!r}; glance() lists the keys")
    return int(code)


def _names(keys: Sequence[Series]) -> list[str]:
    return [shown(", ".join(map(shown, key))) for key in zip(*map(python_values, keys))] if keys else [""]


def _panels(result: Regression, chosen: list[int], height: float, **shared: Any) -> tuple[Figure, list[Axes]]:
    across = len(chosen) if len(chosen) <= 4 else 3
    down = math.ceil(len(chosen) / across)
    size = (1.5 + 3.2 * max(across, 1.5), 0.6 + height * down)
    figure, grid = plt.subplots(down, across, figsize=size, layout="constrained", squeeze=False, **shared)
    for axes in grid.flat[len(chosen) :]:
        axes.remove()
    for axes, term in zip(grid.flat, chosen):
        axes.set_title(shown(result.terms[term]), fontsize="medium", **PLAIN)
    return figure, list(grid.flat[: len(chosen)])


def _limits(result: Regression, level: float, fits: Any, target: int) -> np.ndarray:
    """(terms, 3, fits): the estimate and its lower and upper limit."""
    values = result._estimates(level, fits)
    return np.stack([values[name][:, target].T for name in ("estimate", "conf_low", "conf_high")], 1)


def _thinned(count: int, limit: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, limit)).round().astype(int)


def _across_groups(result: Regression, target: int, chosen: list[int], level: float) -> Figure:
    limits = _limits(result, level, slice(None), target)
    count = limits.shape[-1]
    named = count <= MAX_NAMED_GROUPS
    figure, panels = _panels(result, chosen, 1 + 0.24 * max(count, 3) if named else 3.2, sharey=named)
    for axes, term in zip(panels, chosen):
        if named:
            _named(axes, _names(result._keys), *limits[term])
        else:
            _ranked(axes, *limits[term])
    return figure


def _named(axes: Axes, names: list[str], estimate: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
    place = np.arange(len(estimate))
    axes.hlines(place, low, high, COLOUR, linewidth=1.5, alpha=0.6)
    axes.plot(estimate, place, "o", color=COLOUR, markersize=4.5)
    for row in place[np.isnan(estimate)]:
        axes.text(0.5, row, "no estimate", transform=axes.get_yaxis_transform(), ha="center", va="center", color="0.5")
    axes.set_yticks(place, names, **PLAIN)
    axes.set_ylim(max(len(place), 1) - 0.5, -0.5)
    axes.grid(axis="y", color="0.93")
    axes.locator_params("x", nbins=5)
    if (span := axes.get_xlim())[0] < 0 < span[1]:
        axes.axvline(0, color="0.4", linewidth=0.8, zorder=1)


def _ranked(axes: Axes, estimate: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
    """Groups in the order of their estimates, on a scale that a few wild ones do not set."""
    order = np.argsort(estimate)[: np.isfinite(estimate).sum()]
    place = _thinned(len(order), MAX_INTERVALS)
    drawn = order[place]
    label = f"{len(order):,} groups, by estimate" if len(order) else "no estimates"
    if len(order):
        alpha, width = np.clip(150 / len(place), 0.12, 0.6), np.clip(150 / len(place), 0.5, 1.5)
        axes.vlines(place + 1, low[drawn], high[drawn], COLOUR, alpha=alpha, linewidth=width)
        axes.plot(place + 1, estimate[drawn], ".", color="#0b2545", markersize=2 * width + 0.5)
        if outside := _fit_scale(axes, estimate[order], np.concatenate([low[order], high[order]])):
            label += f"; {outside:,} off the scale"
    axes.set_xlabel(label, fontsize="small")


def _fit_scale(axes: Axes, estimates: np.ndarray, limits: np.ndarray) -> int:
    """Show the bulk of the estimates and their limits. Returns how many estimates fall outside."""
    estimates, limits = estimates[np.isfinite(estimates)], limits[np.isfinite(limits)]
    if not len(estimates):
        return 0
    ends = np.concatenate(
        [np.quantile(estimates, [0.02, 0.98]), np.quantile(limits, [0.05, 0.95]) if len(limits) else []]
    )
    if margin := 0.3 * np.ptp(ends):
        axes.set_ylim(ends.min() - margin, ends.max() + margin)
    bottom, top = axes.get_ylim()
    if bottom < 0 < top:
        axes.axhline(0, color="0.4", linewidth=0.8, zorder=1)
    return int(((estimates < bottom) | (estimates > top)).sum())


def _one_group(result: Regression, code: int, target: int) -> Figure:
    kept, variables = result._kept_rows("the plot of one group"), result._variables
    kept.check_unchanged()
    rows = np.flatnonzero(kept.codes == code)
    rows = rows[_thinned(len(rows), MAX_POINTS)]
    frame = select(kept.frame, [*variables.columns, *(result._extras.columns if result._extras else ())])[rows]
    design = read_observations(frame, variables, None)
    fitted = result._fitted(design.X, np.full(len(rows), code), result._extra_arrays(frame))[:, target]
    x, y, label = fitted, as_floats(design.y[target]), "fitted"
    if len(variables.terms) == 1 and not variables.partialled:
        x, label = _coordinates(design.X.columns[0]), shown(variables.terms[0])
    figure, (left, right) = plt.subplots(1, 2, figsize=(9.5, 4), layout="constrained")
    few = np.clip(300 / max(len(rows), 1), 0.15, 1)
    dots = {"color": COLOUR, "markersize": 2 + 2.5 * few, "alpha": 0.8 * few, "markeredgewidth": 0}
    left.plot(x, y, "o", **dots)
    line = np.argsort(x)
    left.plot(x[line], fitted[line], color="#c2452d")
    left.set_xlabel(label, **PLAIN)
    left.set_ylabel(shown(variables.responses[target]), **PLAIN)
    right.plot(fitted, y - fitted, "o", **dots)
    right.axhline(0, color="#c2452d")
    right.set(xlabel="fitted", ylabel="residual")
    _tilt_dates(left, x)
    return figure


def _coordinates(values: np.ndarray) -> np.ndarray:
    return values if values.dtype.kind == "M" else as_floats(values)


def _tilt_dates(axes: Axes, x: np.ndarray) -> None:
    if x.dtype.kind == "M":
        axes.tick_params("x", labelrotation=30)


def _windows(result: Regression, code: int | None, target: int, chosen: list[int], level: float) -> Figure:
    """Each group's estimates over time; with their intervals if there is one group."""
    kept = result._kept_rows("a window")
    starts = kept.window_starts()
    codes = _thinned(kept.groups, MAX_LINES) if code is None else np.array([code])
    time = kept.window_labels(slice(None))[-1]
    is_axis = kept.order_by is not None and (time.dtype.is_numeric() or time.dtype.is_temporal())
    figure, panels = _panels(result, chosen, 3.2, sharex=True)
    named, lines, drawn = len(codes) <= MAX_NAMED_LINES, [], []
    for group in codes:
        place = _thinned(starts[group + 1] - starts[group], MAX_INTERVALS)
        x = _coordinates(as_numbers(time[starts[group] + place])) if is_axis else place
        drawn.append(_limits(result, level, starts[group] + place, target))
        for axes, term in zip(panels, chosen):
            estimate, low, high = drawn[-1][term]
            style: dict[str, Any] = {} if named else {"color": COLOUR, "alpha": 0.2, "linewidth": 0.6}
            lines += axes.plot(x, estimate, **style)
            if len(codes) == 1:
                axes.fill_between(x, low, high, alpha=0.2, linewidth=0)
            axes.set_xlabel(shown(time.name) if is_axis else "position in the group", **PLAIN)
            _tilt_dates(axes, x)
    for axes, term in zip(panels, chosen if drawn else []):
        values = np.concatenate([limits[term] for limits in drawn], -1)
        _fit_scale(axes, values[0], values[1:] if len(codes) == 1 else values[0])
    if named and len(codes) > 1:
        legend = figure.legend(lines[:: len(chosen)], ["key"] * len(codes), loc="outside right center", frameon=False)
        for text, name in zip(legend.get_texts(), _names(result._keys)):
            text.set(text=name, **PLAIN)
    return figure
