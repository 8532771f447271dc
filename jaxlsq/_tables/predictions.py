"""Applying a regression to the rows of a frame: `predict` and `augment`."""

from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from jaxlsq._inference.pointwise import determined, influence_of
from jaxlsq._tables.design import Predictors, read_observations
from jaxlsq._tables.frames import Frame, Series, beside, column, require_frame
from jaxlsq._tables.in_time import latest_before
lazy from jaxlsq._tables.result import Regression


def predict(result: Regression, data: Any, interval: Any, level: float) -> Frame | Series:
    if interval not in (None, "confidence", "prediction"):
        raise ValueError(f"interval must be None, 'confidence' or 'prediction', not {interval!r}")
    frame = require_frame(data, "the data to predict")
    X, codes = result._variables.predictors(frame), np.zeros(len(frame), np.int32)
    if result._keys:
        codes = result._index.find([column(frame, key.name) for key in result._keys])
    if result.fit._kind.rolling:
        codes = _windows_for(result, frame, codes)
    values = {"fitted": fitted_values(result, X, codes, extra_arrays(result, frame))}
    if interval is not None:
        limits = result._grid(result._grouped.predict_interval(X.matrix(), codes, level=level, kind=interval))
        for side, name in enumerate(("lower", "upper")):
            values[name] = np.where(np.isnan(values["fitted"]), np.nan, limits[..., side])
    named = _by_response(result, values)
    table = beside(frame, named)[:, len(frame.columns) :]  # keeps pandas' index
    table = table.rename(dict(zip(table.columns, named)))
    return table.get_column("fitted") if "fitted" in named and interval is None else table


def augment(result: Regression) -> Frame:
    rows, fit, grid = result._kept_rows("augment"), result._grouped, result._grid
    rows.check_unchanged()
    observed, codes = read_observations(rows.frame, result._variables, rows.weights), rows.codes
    arguments, arrays = observed.without(rows.excluded).arguments(), extra_arrays(result, rows.frame)
    if result.fit._kind.rolling:
        codes = np.full(len(codes), -1)
        codes[rows.order] = np.arange(len(fit.sse))
    fitted = fitted_values(result, observed.X, codes, arrays)
    residuals = fit.residuals(arguments["X"], arguments["y"], codes, **arrays)
    values = {"fitted": fitted, "residual": np.where(np.isnan(fitted), np.nan, grid(residuals))}
    if result.fit._kind.rolling:
        before = np.where(codes <= rows.window_starts()[rows.codes], -1, codes - 1)
        if rows.totals is not None:  # a window in time holds every row of its last time
            before = _windows_for(result, rows.frame, rows.codes)
        values["forecast"] = fitted_values(result, observed.X, before, {})
    elif not arrays:
        leverage, cooks_d, _ = influence_of(residuals, fit, arguments["X"], codes, arguments["weights"])
        values |= {"leverage": grid(leverage), "cooks_d": grid(cooks_d)}
    return beside(rows.frame, _by_response(result, values))


def extra_arrays(result: Regression, frame: Frame) -> dict[str, Any]:
    extras = result._extras
    return extras.arrays(frame, result._variables) if extras and extras.partials_out else {}


def fitted_values(result: Regression, X: Predictors, codes: np.ndarray, arrays: dict[str, Any]) -> np.ndarray:
    """(rows, responses), given the rows' `extra_arrays`. A fit of full rank can predict any row."""
    fit, unknown = result._grouped, X.void[:, None]
    if arrays and result._probe is not None:
        unknown = unknown | ~result._probe.spans(X, arrays, codes)
    elif not arrays and (fit.rank < len(result.terms)).any():
        unknown = unknown | ~result._grid(determined(fit, X.matrix(), codes))
    return np.where(unknown, np.nan, result._grid(fit.predict(X.matrix(), codes, **arrays)))


def _windows_for(result: Regression, frame: Frame, codes: np.ndarray) -> np.ndarray:
    """The window that predicts each row of these groups, or −1."""
    rows, index = result._kept_rows("a window"), nw.maybe_get_index(frame)
    # A time in pandas' index raises, since the last window would silently see the future.
    if rows.order_by is not None and rows.order_by in (*frame.columns, *(() if index is None else index.names)):
        return latest_before(
            column(rows.frame, rows.order_by), rows.order, rows.codes, column(frame, rows.order_by), codes
        )
    starts = rows.window_starts()
    return np.append(np.where(np.diff(starts) > 0, starts[1:] - 1, -1), -1)[codes]


def _by_response(result: Regression, values: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    variables = result._variables
    suffixes = [f"_{name}" for name in variables.responses] if variables.multi_target else [""]
    return {name + end: value[:, j] for j, end in enumerate(suffixes) for name, value in values.items()}
