"""The entry point for rolling, expanding and exponentially weighted windows."""

import dataclasses
import datetime
import math
import numbers
from typing import Any

import jax
import numpy as np

from jaxlsq._api.result import Fit, make_fit
from jaxlsq._api.transfers import constants_may_move
from jaxlsq._engine.blocks import bucket, host_plan
from jaxlsq._engine.placement import is_on_host, viewed
from jaxlsq._engine.run import as_targets, shares_design
from jaxlsq._engine.series import Options, Panel, each_window
from jaxlsq._engine.solving import solve
from jaxlsq._engine.uneven_series import count_in_spans, each_span
from jaxlsq._inference.covariance import Sandwich
from jaxlsq._inference.decay import decayed_count, with_decay
from jaxlsq._input.annotations import ArrayLike, DTypeLike, Missing
from jaxlsq._input.arrays import is_jax, is_traced, known, namespace, result_type
from jaxlsq._input.problem import Problem, as_ridge, prepare
from jaxlsq._input.types import FLOAT32, Array, Model
from jaxlsq._layouts.panel import find_runs, inverse
from jaxlsq._layouts.spans import Spans
from jaxlsq._solve.solution import Solution
from jaxlsq._solve.windows import LONGEST_CHUNK, Window, window_overlap, window_solution

# Rows of all series are numbered in 32 bits, and a window may reach back twice as far as there are rows.
MAX_WINDOWS = 2**29


@constants_may_move
def fit_rolling(
    X: ArrayLike,
    y: ArrayLike,
    window: int | None = None,
    *,
    min_obs: int | None = None,
    halflife: float | None = None,
    groups: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    ridge: ArrayLike = 0.0,
    intercept: bool = True,
    missing: Missing = "propagate",
    multi_target: bool | None = None,
    compute_dtype: DTypeLike | None = None,
) -> Fit:
    """Fit the window that ends at each row, for X (..., n, p). The batch shape of the result is (..., n).

    Args:
        window: its length in rows, the current one included; None expands from the first row.
        min_obs: the usable rows that a window needs; by default `window`, or without one the number of parameters.
        halflife: the number of rows over which a weight halves. Like `window`, it counts missing rows too.
        groups: an integer code per row of X (n, p), in any order. A window holds rows of one group, in the order given.

    The other options are those of `fit`.

    >>> fit_rolling([0, 1, 2, 3, 4], [1, 3, 2, 5, 4], 3, min_obs=2).coef[:, 0]
    array([nan, 2. , 0.5, 1. , 1. ])
    """
    problem = prepare(
        X, y, groups, num_groups=1 if is_traced(groups) else None, weights=weights, intercept=intercept,
        missing=missing, multi_target=multi_target, compute_dtype=compute_dtype,
    )  # fmt: skip
    n, p, _ = problem.sizes
    return _fit(problem, _window(window, min_obs, halflife, n, p + intercept), ridge)


def fit_spans(X: Any, y: Any, spans: Spans, *, min_obs: Any, groups: Any, ridge: Any, **options: Any) -> Fit:
    """`fit_rolling` for the NumPy rows of a table, sorted by group, whose windows differ in their number of rows."""
    problem = prepare(X, y, groups, **options)
    n, p, _ = problem.sizes
    window = _window(None, min_obs, None, n, p + problem.model.intercept)
    return _fit(problem, window._replace(rate=spans.rate), jax.device_get(ridge), spans)


def check_rows(window: Any, min_obs: Any, halflife: Any) -> None:
    """Raise for the options of windows that count rows."""
    _window(window, min_obs, halflife, 0, 1)


def _fit(problem: Problem, window: Window, ridge: Any, spans: Spans | None = None) -> Fit:
    n, _, k = problem.sizes
    # From here on each row is treated as a group, whose fit is that of its window.
    model = problem.model._replace(num_groups=n)
    penalty = as_ridge(ridge, problem.batch, n, k if problem.multi_target else None)
    if is_jax(penalty) and not problem.jax_result:
        model = model._replace(result=result_type([np.zeros(0, model.result)], jax_result=True))
    problem = problem._replace(model=model, ridge=penalty, jax_result=problem.jax_result or is_jax(penalty))
    fit = make_fit(problem, *_solve(problem, window, spans))
    return dataclasses.replace(
        fit, _kind=dataclasses.replace(fit._kind, grouped=problem.codes is not None, rolling=True)
    )


def _window(window: Any, min_obs: Any, halflife: Any, n: int, parameters: int) -> Window:
    window, min_obs = _count(window, "window"), _count(min_obs, "min_obs")
    if window is not None and min_obs is not None and min_obs > window:
        raise ValueError(f"min_obs is {min_obs} but a window holds only {window} rows; it must be at most window")
    min_obs = min_obs or window or parameters
    if halflife is not None:
        if isinstance(halflife, bool | np.timedelta64) or not isinstance(halflife, numbers.Real):
            raise TypeError(
                f"halflife must be a number of rows, static under jit, or None, not {halflife!r}" + _in_time(halflife)
            )
        if not float(halflife) > 0:
            raise ValueError(f"halflife must be positive, not {halflife}")
    if window is None or window >= n:
        # Any window this long expands. This one takes the fewest merges, and serves many lengths of series.
        window = LONGEST_CHUNK * (1 if n <= LONGEST_CHUNK else bucket(math.ceil(n / LONGEST_CHUNK)) + 1)
    # Beyond 2,000 halvings a row, every weight but the last is zero anyway.
    return Window(window, min(min_obs, n + 1), None if halflife is None else min(1 / float(halflife), 2000.0))


def _in_time(value: Any) -> str:
    is_time = isinstance(value, str | datetime.timedelta | np.timedelta64)
    return "; for a window or a half-life in time, use regress with order_by" * is_time


def _count(value: Any, name: str) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool | np.timedelta64) or not isinstance(value, numbers.Integral):
        raise TypeError(
            f"{name} must be a whole number of rows, static under jit, or None, not {value!r}" + _in_time(value)
        )
    if value < 1:
        raise ValueError(f"{name} must be at least 1, not {value}; use None for the default")
    return int(value)


def _solve(problem: Problem, window: Window, spans: Spans | None) -> tuple[Solution, Sandwich | None]:
    """The solution and, under decay, its covariance, with fields (*batch, n, k or 1, ...)."""
    n, _, k = problem.sizes
    fits = math.prod(problem.batch) * n * k
    if fits == 0:
        return solve(problem), None
    if fits > MAX_WINDOWS:
        raise ValueError(f"this call has {fits:,} windows, above the limit of {MAX_WINDOWS:,}; split the batch")
    if is_on_host(problem.arrays) and is_jax(problem.arrays):
        with viewed(problem.arrays) as arrays:
            return _solve(problem.with_arrays(arrays), window, spans)
    order, position = find_runs(problem.codes, n)
    problem, axis = problem._replace(codes=None), len(problem.batch)
    if shares_design(problem):
        return _solve_series(problem, order, position, window, spans)
    return as_targets(_solve_series(problem.unshared(), order, position, window, spans), axis)


def _solve_series(
    problem: Problem, order: Array | None, position: Array, window: Window, spans: Spans | None
) -> tuple[Solution, Sandwich | None]:
    on_host, axis = not is_jax(problem.arrays, position), len(problem.batch)
    model = problem.model._replace(num_groups=None)
    if (host_plan().settle(model) if on_host else model).work == FLOAT32:
        model = model._replace(result=FLOAT32, work=FLOAT32)
    # On the host, data that came in float64 is not rounded to the type of a JAX result.
    words = model._replace(result=result_type([*problem.X, *problem.y], jax_result=False)) if on_host else model
    if on_host and problem.weights is not None:
        words = words._replace(result=np.promote_types(words.result, model.result))
    rows, ridge = problem._replace(model=words).rows(), problem.ridge
    if ridge is not None:
        ridge = namespace(ridge).broadcast_to(ridge[..., 0], (*ridge.shape[:axis], len(position))).astype(model.result)
    if order is not None:
        rows, ridge = _take((rows, ridge), order, axis)
    series = Panel(rows, position.reshape(*[1] * axis, -1), ridge)
    solution = _each((window_solution, model, window), series, spans)
    results = (solution, None) if window.rate is None else _decayed(solution, series, model, window, spans)
    if spans is not None and (spans.last[1:] == spans.last[:-1]).any():
        return _take(results, spans.last, axis)
    return results if order is None else _take(results, inverse(order), axis)


def _each(options: Options, series: Panel, spans: Spans | None) -> Any:
    return (
        each_window(options, series)
        if spans is None
        else each_span(options, series, spans._replace(rate=options[2].rate))
    )


def _decayed(
    solution: Solution, series: Panel, model: Model, window: Window, spans: Spans | None
) -> tuple[Solution, Sandwich | None]:
    xp, (X, y, weights, _) = namespace(series), series.rows
    rows = series.rows._replace(y=tuple(word[..., :1] for word in y))
    basis = known(solution.centre[..., 0, :]), xp.triu(known(solution.factor[..., 0, :, :]))
    faster = window._replace(rate=2 * window.rate)
    overlap = _each((window_overlap, model, faster), Panel(rows, series.position, basis), spans)[..., None, :, :]
    used = (series.position >= 0) & (True if weights is None else weights != 0)
    if model.drop:
        used = used & ~xp.isnan(X[0]).any(-1) & ~xp.isnan(y[0][..., 0])

    def count(rate: float) -> Array:
        if spans is None:
            return decayed_count(used.astype(model.result), series.position, rows=window.rows, rate=rate)[..., None]
        return count_in_spans(used.astype(model.result), spans._replace(rate=rate))[..., None]

    solution, sandwich = with_decay(
        solution, overlap, count(window.rate), count(faster.rate), intercept=model.intercept
    )
    return solution, sandwich if series.extra is None else None


def _take(arrays: Any, rows: Array, axis: int) -> Any:
    return jax.tree.map(lambda leaf: namespace(leaf, rows).take(leaf, rows, axis, mode="clip"), arrays)
