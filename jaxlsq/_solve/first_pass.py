"""One read of the rows: centre, reduce, factorise, and estimate the error of the result."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq._reduce.layouts import Layout
from jaxlsq._reduce.tiles import Sums, cross_products, first_moments, is_filtered, only
from jaxlsq._rows.types import NAN, Array, Centre, Model, Rows
from jaxlsq._solve.cholesky import factorise
from jaxlsq._solve.lanes import across_fits, add_diagonal, diagonal, how_many, index, inner, total, transpose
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

# The rounding error of a long mean, in units of roundoff.
SNAP = 64
# A pivot within a few times its own rounding error cannot be told from zero, unless the rows are read again.
ALIASED_WITHIN = 4


def first_pass(layout: Layout, ridge: Array | None, model: Model) -> Solution:
    """Solve every fit. Those that may miss the promise are marked ILL_CONDITIONED, for repair."""
    centre = find_centre(layout, model)
    sums = layout.sum(cross_products, centre, model)
    return solve_sums(sums, centre, ridge, layout.depth(), model, promise_for(model))


def find_centre(layout: Layout, model: Model) -> Centre:
    """The median of three rows costs nothing, ignores one outlier and makes a constant column exactly zero.

    Where those rows may be missing or carry no weight, an extra read finds the mean.
    """
    samples = layout.sample()
    if is_filtered(samples[0], model) or not layout.complete:
        return mean_centre(layout, model)
    return _median(samples, model)


def mean_centre(layout: Layout, model: Model) -> Centre:
    samples = layout.sample()
    origin = _median(samples, model._replace(intercept=False))
    if not model.intercept:
        return origin
    return _mean(layout.sum(first_moments, origin, model), samples if layout.complete else [], origin, model)


@functools.partial(jax.jit, static_argnames="model")
def _median(samples: list[Rows], model: Model) -> Centre:
    def median(a: Array, b: Array, c: Array) -> Array:
        # Written as selections, which are one instruction each; `minimum` must also propagate NaN.
        low, high = jnp.where(a < b, a, b), jnp.where(a > b, a, b)
        high = jnp.where(high < c, high, c)
        return storable(jnp.where(low > high, low, high), model)

    rows = [
        Centre(only(samples[0].present, row.X[0])[:, 0], only(samples[0].present, row.y[0])[:, 0]) for row in samples
    ]
    if not model.intercept:
        return jax.tree.map(lambda leaf: jnp.zeros_like(leaf, model.work), rows[0])
    # As one kernel it is computed once, and not again inside each kernel that needs it.
    return across_fits(functools.partial(jax.tree.map, median), model, rows[0].X.shape[1], rows[0].y.shape[1], *rows)


@functools.partial(jax.jit, static_argnames="model")
def _mean(sums: Array, samples: list[Rows], origin: Centre, model: Model) -> Centre:
    mean = sums[:, 1:] / sums[:, :1]
    # A mean within rounding of a row is replaced by it, so that a constant column is exactly zero here too.
    for row in samples:
        values = jnp.concatenate([row.X[0][:, 0].astype(mean.dtype), row.y[0][:, 0].astype(mean.dtype)], -1)
        mean = jnp.where(jnp.abs(mean - values) <= SNAP * unit_roundoff(mean.dtype) * jnp.abs(mean), values, mean)
    return Centre(*jnp.split(storable(mean, model), [origin.X.shape[1]], 1))


def storable(centre: Array, model: Model) -> Array:
    """The nearest finite centre that the result's type holds exactly, in working precision."""
    centre = centre.astype(model.work)
    if model.result != model.work:  # XLA may skip a pair of casts, but not this
        kind = np.finfo(model.result)
        centre = jax.lax.reduce_precision(centre, kind.nexp, kind.nmant)
    return jnp.where(jnp.isfinite(centre), centre, 0)


@functools.partial(jax.jit, static_argnames=("model", "promise"))
def solve_sums(
    sums: Sums, centre: Centre, ridge: Array | None, depth: Array, model: Model, promise: Promise
) -> Solution:
    """Solve normal equations (fits, ...) that were summed in chains of `depth` additions."""
    solve = functools.partial(solve_lanes, model=model, promise=promise)
    return across_fits(solve, model, centre.X.shape[1], centre.y.shape[1], sums, centre, ridge, depth)


def penalise(ridge: Array | None, tolerance: Array, nobs: Array, model: Model) -> tuple[Array, Array, Array]:
    """Each column's penalty and rank tolerance, and the largest possible rank. A penalised fit aliases nothing."""
    if ridge is None:
        return jnp.zeros_like(tolerance), tolerance, nobs
    penalty = jnp.where(index(tolerance, 0) >= model.intercept, ridge.astype(tolerance.dtype), 0)
    return penalty, jnp.where(ridge > 0, 0, tolerance), jnp.where(ridge > 0, len(penalty), nobs)


def solve_lanes(
    sums: Sums,
    centre: Centre,
    ridge: Array | None,
    depth: Array,
    model: Model,
    promise: Promise,
    precision: Array | None = None,
) -> Solution:
    """`solve_sums` for arguments and results that have their fits last.

    `precision` (p, *lanes) is the epsilon that each column came in, where the model does not know it.
    """
    nobs, products, y_squares = sums
    size, first, u = len(products), model.first, unit_roundoff(products.dtype)
    squares, error = diagonal(products), summation_error(depth, products.dtype)
    precision = precision_of(model, error) if precision is None else precision
    scales = measure(products[0], squares, y_squares, *centre, model, precision)
    tolerance = jnp.sqrt(ALIASED_WITHIN * error) * scales.norm + scales.uncertain if promise.final else scales.tolerance
    penalty, tolerance, most = penalise(ridge, tolerance, nobs, model)
    gram, cross = products[first:, first:size], products[first:, size:]
    if ridge is not None:
        gram = add_diagonal(gram, penalty)

    factor = factorise(gram, error, tolerance, most)
    T = factor.inverse
    projected = inner(T, cross)
    theta = inner(transpose(T), projected)
    params = uncentre(theta, centre.X, model)
    sse = y_squares - total(projected**2)
    if ridge is not None:
        sse -= total(penalty[:, None] * theta * theta)

    # Entry (i, j) of the sums is off by about error·norm_i·norm_j. So equation i is off by error·norm_i·magnitude,
    # and G⁻¹ carries that to the parameters. A poor centre shows in the norms, collinearity in G⁻¹.
    norm = jnp.sqrt(diagonal(gram))
    magnitude = y_squares + total((theta * norm[:, None]) ** 2)
    response = inner(transpose(T * norm[:, None]), transpose(uncentre(T, centre.X, model)))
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
        slope = jnp.abs(inner(null, cross - inner(gram, theta)))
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
