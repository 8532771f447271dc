"""The entry point for tables."""

import datetime
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.stable.v2.typing import IntoFrame

from jaxlsq._inference.covariance import HAC, Covariance, name_of
from jaxlsq._input.annotations import ArrayLike, DTypeLike
from jaxlsq._input.problem import check_flag, prepare
from jaxlsq._tables import partial
from jaxlsq._tables.design import INTERCEPT, Variables
from jaxlsq._tables.extra_columns import ExtraColumns
from jaxlsq._tables.frames import Frame, Name, as_frame, as_names, one_name
from jaxlsq._tables.in_memory import Request, Windows, cluster_columns, fit_frame
from jaxlsq._tables.result import Regression
lazy from jaxlsq._tables.formula import FormulaVariables, absorbed_in  # needs an extra


def regress(
    data: IntoFrame | Iterable[IntoFrame],
    formula: str | None = None,
    *,
    y: str | Sequence[str] | None = None,
    x: str | Sequence[str] | None = None,
    by: str | Sequence[str] | None = None,
    weights: str | None = None,
    counts: str | None = None,
    absorb: str | Sequence[str] | None = None,
    controls: str | Sequence[str] | None = None,
    ridge: ArrayLike = 0.0,
    intercept: bool = True,
    cov: Covariance = "classical",
    order_by: str | None = None,
    window: int | str | datetime.timedelta | None = None,
    min_obs: int | None = None,
    halflife: float | str | datetime.timedelta | None = None,
    compute_dtype: DTypeLike | None = None,
) -> Regression:
    """Fit one regression per group of a long table. Rows with a null or a NaN are dropped.

    Args:
        data: a pandas, Polars or PyArrow frame; or, for more rows than memory holds, an iterator of frames or a Dask
            frame.
        formula: such as "inv ~ log(value) + C(sector)", in place of `y` and `x`; or "~ age + C(batch)" beside `y`.
        y: the response's column, or a list of them.
        x: the predictors' columns; `[]` fits the mean.
        by: the key's column, or a list of them. A missing key is a group of its own.
        weights: the column of precision weights.
        counts: the column that says how many times each row occurs.
        absorb: columns whose levels each get an effect in every fit. In a formula they follow a bar: "y ~ x | firm".
        controls: columns that every fit includes and no table reports. Text gets a dummy per level.
        ridge: the penalty. A ridge fit has estimates, but no errors.
        cov: as for `fit`. `Cluster` takes the names of columns.
        order_by: the column that orders each group's rows, for windows and `HAC`. By default they count as given.
            To `HAC`, rows that share a value are one period.
        window, min_obs, halflife: any of these gives a fit for every row, as in `fit_rolling`. `window` and
            `halflife` may also be lengths of time in `order_by`, such as "90d", "6mo" or a `timedelta`.

    >>> import polars as pl
    >>> table = pl.DataFrame({"firm": list("aabb"), "x": [0, 1, 0, 1], "y": [1, 3, 2, 7]})
    >>> regress(table, y="y", x="x", by="firm").tidy()["estimate"].round(9).to_list()
    [1.0, 2.0, 2.0, 5.0]
    """
    keys, weights, order_by = as_names(by, "by"), one_name(weights, "weights"), one_name(order_by, "order_by")
    rolling = any(value is not None for value in (window, min_obs, halflife))
    options = {"ridge": ridge, "intercept": intercept, "compute_dtype": compute_dtype}
    _check_options(cov, rolling, order_by, keys, intercept)
    windows = Windows(window, min_obs, halflife).checked(order_by) if rolling else None
    extras = _extra_columns(formula, absorb, controls, counts)
    if extras and rolling:
        raise ValueError(f"a window keeps only sums, but {_why(extras)}; leave out one of the two")

    def variables(frame: Frame, whole_table: bool) -> Variables:
        others = [*keys, weights, order_by, *cluster_columns(cov), *(extras.columns if extras else ())]
        return _variables(formula, y, x, intercept, frame.columns, others, whole_table)

    if (frame := as_frame(data)) is not None:
        chosen = variables(frame, True)
        return fit_frame(frame, chosen, extras, Request(keys, weights, order_by, cov, windows, options))
    on_dask = nw.dependencies.is_dask_dataframe(data)
    if not on_dask and not _is_stream(data):
        raise TypeError(
            "data must be a pandas, Polars or PyArrow frame, an iterator of them or a Dask frame, not a "
            f"{type(data).__name__}; {_advice(data)}"
        )
    if rolling or cov != "classical":
        raise ValueError(
            f"{'a window' if rolling else f'the {name_of(cov)} covariance'} needs all rows at hand, but a stream or a "
            "Dask frame keeps only sums; load the groups that you need into one frame"
        )

    if extras:
        raise ValueError(f"a stream or a Dask frame keeps only sums, but {_why(extras)}; load the rows into one frame")

    def recipe(first: Frame) -> partial.Recipe:
        return partial.Recipe.for_frame(first, variables(first, False), keys, weights, compute_dtype)

    return _in_parts(partial.reduce_partitions if on_dask else partial.reduce_stream, data, recipe, ridge)


def _check_options(cov: Covariance, rolling: bool, order_by: Name, keys: list[Name], intercept: Any) -> None:
    check_flag(intercept, "intercept")
    if name_of(cov) != "classical" and rolling:
        raise ValueError(f"windows have classical errors only, not {name_of(cov)}; leave cov out")
    if order_by is not None and not rolling and not isinstance(cov, HAC):
        raise ValueError(
            "order_by matters only to windows and to cov=HAC(lags); give window=, or min_obs= alone for an expanding "
            "window, or leave order_by out"
        )
    if order_by is not None and order_by in keys:
        raise ValueError(f"{order_by!r} is in both by and order_by, so it cannot order a group's rows; drop one")


def _extra_columns(formula: Any, absorb: Any, controls: Any, counts: Any) -> ExtraColumns | None:
    factors = absorbed_in(formula) if isinstance(formula, str) else []
    factors = list(dict.fromkeys([*factors, *((name,) for name in as_names(absorb, "absorb"))]))
    extras = ExtraColumns(factors, as_names(controls, "controls"), one_name(counts, "counts"))
    return extras if extras.columns else None


def _why(extras: ExtraColumns) -> str:
    if extras.absorb:
        return "absorbing effects needs the rows of every level; C(name, levels=[...]) gives a few levels dummies"
    if extras.controls:
        return "controls are removed from the rows; as predictors they would give the same slopes"
    return "counts need a number of rows that sums do not keep; as weights they would give the same estimates"


def _is_stream(data: Any) -> bool:
    if nw.dependencies.is_into_series(data) or hasattr(data, "agg"):  # a column, or a group-by
        return False
    return isinstance(data, Iterable) and not isinstance(data, str | bytes | Mapping | np.ndarray)


def _advice(data: Any) -> str:
    if hasattr(data, "to_batches"):
        return "pass its to_batches()"
    return "pass the whole frame, with any key in by=" if hasattr(data, "agg") else "for arrays use fit or fit_groups"


def _variables(
    formula: Any, y: Any, x: Any, intercept: bool, names: list[Name], others: list[Name], whole_table: bool
) -> Variables:
    if isinstance(formula, str) and x is None:
        available, reserved = ([name for name in names if (name in others) == taken] for taken in (False, True))
        found = FormulaVariables(formula, available, bool(intercept), whole_table, reserved, as_names(y, "y"))
        found.multi_target |= y is not None and not np.isscalar(y)
        return found
    responses, terms = as_names(y, "y"), as_names(x, "x")
    if formula is not None or not responses or x is None:
        raise TypeError('give either a formula, regress(data, "y ~ a + b"), or columns, y="y", x=["a", "b"]')
    if intercept and INTERCEPT in terms:
        raise ValueError(f"the term {INTERCEPT!r} is the intercept's; rename the column, or pass intercept=False")
    return Variables(responses, terms, bool(intercept), multi_target=not np.isscalar(y))


def _in_parts(
    reduce: Callable[..., Any], data: Any, recipe: Callable[[Frame], partial.Recipe], ridge: Any
) -> Regression:
    if np.ndim(ridge) == 0:  # a bad penalty must not come to light only after the last row
        prepare(np.empty(0), np.empty(0), ridge=ridge)
    settled, total = reduce(data, recipe)
    fitted = total.moments.solve(ridge=ridge, intercept=settled.variables.intercept)
    return Regression(fitted, settled.variables, total.keys, total.backend, total.counts)
