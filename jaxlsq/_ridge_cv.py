"""Ridge with the penalty chosen by leave-one-out error."""

import functools
from typing import Any, Literal

import jax
import numpy as np

from jaxlsq._reduce.plan import Plan
from jaxlsq._result.fit import Fit, make_fit
from jaxlsq._rows.arrays import as_array, is_jax, is_traced
from jaxlsq._rows.problem import Problem, prepare
from jaxlsq._rows.types import FLOAT64, Array, Model, Rows
from jaxlsq._rows.words import to_words
from jaxlsq._run.blocks import on_whole_fits
from jaxlsq._run.devices import with_auto_axes
from jaxlsq._run.dispatch import run_whole_fits, shares_design, solve
from jaxlsq._run.sealed import sealed
from jaxlsq._solve.leave_one_out import BestPenalty
from jaxlsq._solve.solution import Solution, ridge_df

# A smaller penalty may be zero in the working precision.
SMALLEST = np.finfo(np.float32).tiny


def ridge_cv(
    X: Any,
    y: Any,
    penalties: Any,
    *,
    weights: Any = None,
    intercept: bool = True,
    missing: Literal["propagate", "drop"] = "propagate",
    multi_target: bool | None = None,
    compute_dtype: Any = None,
) -> Fit:
    """`fit`, with the one of `penalties` that gives each fit and target the least leave-one-out error, Σ w·r².

    The choice is in the result's `ridge`; a tie goes to the first. Derivatives are those at the chosen penalty.

    >>> ridge_cv([0, 1, 2, 3, 4], [1, 3, 2, 5, 4], [0.1, 1.0, 100.0]).ridge
    array(1.)
    """
    penalties = _check_penalties(penalties)
    problem = prepare(
        X, y, weights=weights, ridge=1.0, intercept=intercept, missing=missing, multi_target=multi_target,
        compute_dtype=compute_dtype, also=penalties,
    )  # fmt: skip
    n, p, k = problem.sizes
    kernel = BestPenalty(wide=p > n, maybe_zero=is_traced(penalties) or bool((np.asarray(penalties) < SMALLEST).any()))
    choose = functools.partial(run_whole_fits, kernel, functools.partial(_choose, kernel))
    # A ridge array with every penalty in the place of the groups.
    problem = problem._replace(ridge=penalties.reshape(*[1] * len(problem.batch), -1, 1))
    if n * k == 0 or 0 in problem.batch:
        best = np.zeros((*problem.batch, 1, k), int)
    elif shares_design(problem):
        best = choose(problem)
    else:
        best = choose(problem.unshared())[..., 0, 0][..., None, :]
    chosen = problem._replace(ridge=_pick(problem.ridge, best, len(problem.batch)))
    if k > len(penalties) and shares_design(problem):
        return make_fit(chosen, _solve_each_penalty(problem, penalties, best))
    return make_fit(chosen, solve(chosen))


def _check_penalties(penalties: Any) -> Array:
    penalties = as_array(penalties, "penalties")
    if penalties.ndim != 1 or not len(penalties):
        raise ValueError(f"penalties must be a list of one or more candidates, not of shape {penalties.shape}")
    if not is_traced(penalties):
        values = to_words(np.asanyarray(penalties), FLOAT64, 1)[0]
        if not (np.isfinite(values) & (values >= 0)).all():
            raise ValueError(f"penalties must be finite and not negative, but are {penalties}")
    return penalties


def _choose(kernel: BestPenalty, model: Model, rows: Rows, penalties: Array, _: None) -> Array:
    """(*batch, 1, k). The choice is piecewise constant, so it has no derivative to lose."""
    return sealed(_best, (kernel, model), *jax.lax.stop_gradient((rows, penalties)), batch=penalties.ndim - 1)


def _best(plan: Plan, options: tuple[BestPenalty, Model], rows: Rows, penalties: Array) -> Array:
    kernel, model = options
    return on_whole_fits(kernel, plan, model, rows, penalties[..., None, :])


def _pick(values: Array, best: Array, axis: int) -> Array:
    """`take_along_axis` for the penalties' axis, which follows the batch axes."""
    if not is_jax(values, best):
        return np.take_along_axis(values, best, axis)
    return with_auto_axes(functools.partial(jax.numpy.take_along_axis, axis=axis), axis, values, best)


def _solve_each_penalty(problem: Problem, penalties: Array, best: Array) -> Solution:
    """With more targets than penalties, factorise once per penalty and let each target pick its own."""
    axis = len(problem.batch)
    X, y, weights = jax.tree.map(lambda array: array[..., None, :, :], problem.arrays[:3])
    batch, ridge = (*problem.batch, len(penalties)), penalties.reshape(*[1] * axis, -1, 1, 1)
    solution = solve(problem._replace(X=X, y=y, weights=weights, ridge=ridge, batch=batch))
    df_resid = ridge_df(solution, ridge, problem.model.intercept)

    def pick(leaf: Array) -> Array:
        index = best.reshape(*problem.batch, 1, 1, best.shape[-1], *[1] * (leaf.ndim - axis - 3))
        return _pick(leaf, index, axis).squeeze(axis)

    return jax.tree.map(pick, solution._replace(factor=None, df_resid=df_resid))
