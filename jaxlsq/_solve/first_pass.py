"""One read of the rows: centre, reduce, factorise, and estimate the error of the result."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxlsq._input.types import NAN, Array, Centre, Model
from jaxlsq._kernels.interface import across_fits, inner
from jaxlsq._kernels.lanes import add_diagonal, diagonal, how_many, index, total, transpose
from jaxlsq._kernels.native import stored
from jaxlsq._kernels.sums import Sums
from jaxlsq._layouts.layout import Solvable
from jaxlsq._solve.cholesky import factorise
from jaxlsq._solve.promise import (
    Promise,
    error_ratio,
    measure,
    precision_of,
    promise_for,
    summation_error,
    uncentre,
    unit_roundoff,
)
from jaxlsq._solve.solution import Estimate, Solution, conclude, explained_share

# A pivot within a few times its own rounding error cannot be told from zero, unless the rows are read again.
ALIASED_WITHIN = 4


class Settings(NamedTuple):
    """What the solver is told of each fit's design."""

    ridge: Array | None  # (fits,)
    precision: Array | None = None  # (fits, p): each column's relative uncertainty, in place of the model's


def first_pass(layout: Solvable, design: Settings, model: Model) -> Solution:
    """Solve every fit. Those that may miss the promise are marked ILL_CONDITIONED, for repair."""
    sums = layout.products(None, model)._replace(precision=design.precision)
    return layout.per_fit(solve_sums, model, sums, design.ridge)


def solve_sums(sums: Sums, ridge: Array | None, model: Model) -> Solution:
    solve = functools.partial(solve_lanes, model=model, promise=promise_for(model))
    return across_fits(solve, model, sums.second.shape[1], sums.squares.shape[1], sums, ridge)


def penalise(ridge: Array | None, tolerance: Array, nobs: Array, model: Model) -> tuple[Array, Array, Array]:
    """Each column's penalty and rank tolerance, and the largest possible rank. No penalised column is aliased."""
    if ridge is None:
        return jnp.zeros_like(tolerance), tolerance, nobs
    column = index(tolerance, 0) - int(model.intercept)
    penalty = jnp.where(column >= model.unpenalised, ridge.astype(tolerance.dtype), 0)
    tested = (column >= 0) & (column < model.unpenalised)
    return penalty, jnp.where((ridge > 0) & ~tested, 0, tolerance), jnp.where(ridge > 0, len(penalty), nobs)


def solve_lanes(sums: Sums, ridge: Array | None, model: Model, promise: Promise) -> Solution:
    """`solve_sums` for arguments and results that have their fits last."""
    nobs, products, y_squares = sums.count, stored(sums.products()), sums.squares
    size, first, u = len(products), model.first, unit_roundoff(products.dtype)
    centre = Centre(sums.centre[: size - 1], sums.centre[size - 1 :])
    squares, error = diagonal(products), summation_error(sums.depth, products.dtype)
    precision = precision_of(model, error) if sums.precision is None else sums.precision
    scales = measure(products[0], squares, y_squares, *centre, model, precision)
    tolerance = jnp.sqrt(ALIASED_WITHIN * error) * scales.norm + scales.uncertain if promise.final else scales.tolerance
    penalty, tolerance, most = penalise(ridge, tolerance, nobs, model)
    gram, cross = products[first:, first:size], products[first:, size:]
    if ridge is not None:
        gram = add_diagonal(gram, penalty)

    factor = factorise(gram, error, tolerance, most, model)
    T = factor.inverse
    projected = inner(T, cross, model)
    theta = inner(transpose(T), projected, model)
    params = uncentre(theta, centre.X, model)
    sse = y_squares - total(projected**2)
    if ridge is not None:
        sse -= total(penalty[:, None] * theta * theta)

    # Entry (i, j) of the sums is off by about error·norm_i·norm_j. So equation i is off by error·norm_i·magnitude,
    # and G⁻¹ carries that to the parameters. A poor centre shows in the norms, collinearity in G⁻¹.
    norm = jnp.sqrt(diagonal(gram))
    magnitude = y_squares + total((theta * norm[:, None]) ** 2)
    response = inner(transpose(T * norm[:, None]), transpose(uncentre(T, centre.X, model)), model)
    params_error = jnp.sqrt(total(response**2))[:, None] * (error * jnp.sqrt(magnitude))
    if model.intercept:
        rounding = 4 * u * (jnp.abs(centre.y) + total(jnp.abs(theta[1:] * centre.X[:, None])))
        is_intercept = index(params, 0) == 0
        params = jnp.where(is_intercept, params + centre.y, params)
        params_error = jnp.where(is_intercept, params_error + rounding, params_error)

    interpolates = (how_many(factor.kept) == nobs) & (True if ridge is None else ridge == 0)
    sse = jnp.where(interpolates, 0, jnp.maximum(sse, 0))
    in_range = _in_range(jnp.concatenate([squares, y_squares]), products)
    sse_is_known = interpolates | (error * magnitude <= promise.sse * sse)
    decided = factor.decided
    if promise.final:
        # The sums hide a small difference between columns, but not its product with a y that depends on it.
        null = jnp.where(factor.kept, 0, factor.columns)
        slope = jnp.abs(inner(null, cross - inner(gram, theta, model), model))
        rounding = total(jnp.abs(null) * norm[:, None])[:, None] * (ALIASED_WITHIN * error * jnp.sqrt(magnitude))
        coarse = total(jnp.abs(null) * scales.uncertain[:, None])[:, None] * jnp.sqrt(sse + error * magnitude)
        decided &= interpolates | (how_many(slope > rounding + coarse) == 0)
    accurate = (
        decided
        & (how_many(~in_range[:size]) == 0)
        & in_range[size:]
        & (error_ratio(params, params_error, scales, promise.floor, model) <= promise.params)
        & (promise.final or sse_is_known)
    )
    valid = jnp.isfinite(total(jnp.abs(products[0, :size]))) & jnp.isfinite(products[0, size:])
    if ridge is not None:
        valid &= (ridge >= 0) & jnp.isfinite(ridge)
    level = theta[0] if model.intercept else jnp.zeros_like(sse)
    r2 = explained_share(sse, scales.sst, error * y_squares)
    estimate = Estimate(params, level, jnp.where(sse_is_known, sse, NAN) if promise.final else sse, r2, accurate)
    return conclude(estimate, factor, *centre, nobs, valid, precision, model)


def _in_range(squares: Array, products: Array) -> Array:
    """Whether each column of [1, X, y] is all zero, or has squares far from overflow and underflow."""
    kind = np.finfo(squares.dtype)
    # Squares that underflow look like zeros, but then some product with another column is left.
    size = len(products)
    with_y = jnp.concatenate([total(transpose(jnp.abs(products[:, size:]))), total(jnp.abs(products[:, size:]))])
    nonzero = (squares != 0) | (products[0] != 0) | (with_y > 0)
    return ~nonzero | ((squares > kind.tiny / kind.eps**2) & (squares < kind.max * kind.eps**2))
