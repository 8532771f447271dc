"""Ridge with the penalty chosen by leave-one-out error."""

import functools
from typing import Any

import jax
import numpy as np

from jaxlsq._api.result import Fit, make_fit
from jaxlsq._api.transfers import constants_may_move
from jaxlsq._engine.devices import with_auto_axes
from jaxlsq._engine.job import Job
from jaxlsq._engine.run import run, shares_design
from jaxlsq._engine.solving import solve
from jaxlsq._input.annotations import ArrayLike, DTypeLike, Missing
from jaxlsq._input.arrays import as_array, is_jax, is_traced
from jaxlsq._input.problem import Problem, prepare
from jaxlsq._input.types import FLOAT64, Array
from jaxlsq._input.words import is_float, to_words
from jaxlsq._layouts.layout import State
from jaxlsq._solve.leave_one_out import BestPenalty
from jaxlsq._solve.solution import Solution, ridge_df

# A smaller penalty may be zero in the working precision.
SMALLEST = np.finfo(np.float32).tiny


@constants_may_move
def ridge_cv(
    X: ArrayLike,
    y: ArrayLike,
    penalties: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    intercept: bool = True,
    missing: Missing = "propagate",
    multi_target: bool | None = None,
    compute_dtype: DTypeLike | None = None,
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
    candidates = penalties.reshape(*[1] * len(problem.batch), 1, 1, -1)
    if not is_float(candidates.dtype):
        candidates = candidates.astype(problem.model.result if problem.jax_result else FLOAT64)
    # The choice is piecewise constant, so it has no derivative to lose.
    best = run(Job(kernel, reads="fits"), problem, State(candidates))
    chosen = problem._replace(ridge=_pick(candidates[..., 0, :].mT, best, len(problem.batch)))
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
