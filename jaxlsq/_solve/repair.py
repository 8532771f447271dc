"""Further reads of the rows, for the fits whose first pass may miss the promise. Each has one target here.

Every round multiplies the rows by the inverse factor found so far and factorises their Gram matrix again, which is
then close to the identity: no condition number is squared. The same round computes the gradient of the objective in
double words and takes a Newton step, which removes what error is left.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq._input.types import Array, Centre, Model, Rows
from jaxlsq._kernels import double_word as dw
from jaxlsq._kernels.interface import across_fits, inner
from jaxlsq._kernels.lanes import (
    diagonal,
    einsum,
    how_many,
    index,
    lanes_first,
    lanes_last,
    largest,
    pair_total,
    total,
    transpose,
)
from jaxlsq._kernels.tiles import centred, column_sums, only, row_weights, usable
from jaxlsq._layouts.layout import Solvable
from jaxlsq._solve.cholesky import Factor, factorise
from jaxlsq._solve.first_pass import Settings, penalise
from jaxlsq._solve.promise import (
    Scales,
    error_ratio,
    measure,
    precision_of,
    promise_for,
    row_norms,
    summation_error,
    uncentre,
    unit_roundoff,
)
from jaxlsq._solve.solution import Estimate, Solution, Status, conclude, explained_share

# Each round resolves another factor of 10⁶ in condition (10² in float32); three to five are usual for the hardest.
MAX_ROUNDS = 10
# Rounds go on until the error is this share of the promise.
AIM = 1e-3


class Point(NamedTuple):
    """What a round needs to read the rows. All but the centre are in scaled units, where nothing overflows."""

    centre: Array  # (fits, p + 1) of [X, y]
    scale: Array  # (fits, 1 + p + 1): powers of two for the weights, X and y
    basis: Array  # (fits, m, m)
    theta: dw.Pair  # (fits, m): (level, β)
    bound: Array  # (fits, m) on the gradient


class Round(NamedTuple):
    """The sums of one round. Q = A·basis and r is the residual."""

    gram: Array  # (fits, m + 1, m + 1) of [Q, r]
    gradient: dw.Pair  # (fits, m): AᵀWr


class Progress(NamedTuple):
    """In lanes, so that a round turns only the point and the sums."""

    point: Point
    scales: Scales
    ridge: Array | None
    nobs: Array
    kept: Array
    sse: Array
    accurate: Array
    rounds_left: Array


def repair(layout: Solvable, first: Solution, design: Settings, model: Model) -> Solution:
    """Improve on `first`, keeping its centre, which other targets may share."""
    centre = Centre(first.centre[:, 0].astype(model.work), first.y_centre.astype(model.work))
    scale = layout.per_fit(_scale, model, layout.sum(_magnitudes, centre, model))
    moments, depth = layout.sum(_scaled_moments, (centre, scale), model), layout.depth()
    state = layout.per_fit(_start, model, moments, centre, scale, first, design)

    def one_round(state: Progress) -> Progress:
        return layout.per_fit(_improve, model, state, layout.sum(_read, lanes_first(state.point), model), depth)

    return layout.per_fit(_finish, model, layout.repeat(lambda state: state.rounds_left.any(), one_round, state), depth)


def _magnitudes(tile: Rows, centre: Centre, model: Model) -> Array:
    Z, Y, w = centred(tile, centre, model)
    return column_sums(w[..., None], w[..., None] * jnp.abs(Z), w[..., None] * jnp.abs(Y))


def _scale(magnitudes: Array, _: Model) -> Array:
    weight = magnitudes[:, :1]
    return 1 / dw.power_of_two(jnp.concatenate([weight, magnitudes[:, 1:] / weight], 1))


def _scaled_moments(tile: Rows, state: tuple[Centre, Array], model: Model) -> list[Array]:
    """The weighted sums of [1, X, y] and of their squares."""
    centre, scale = state[0], state[1][:, None]
    Z, Y, w = centred(tile, centre, model)
    Z, Y, w = Z * scale[..., 1:-1], Y * scale[..., -1:], w[..., None] * scale[..., :1]
    return jnp.split(column_sums(w, w * Z, w * Y, w, w * Z * Z, w * Y * Y), 2, -1)


def _column_scale(scale: Array, model: Model) -> Array:
    """(m, *lanes) from the lanes of `Point.scale`."""
    return jnp.where(index(scale, 0) == 0, 1, scale)[model.first : -1]


def _start(moments: Any, centre: Centre, scale: Array, first: Solution, design: Settings, model: Model) -> Progress:
    def start(moments: Any, centre: Centre, scale: Array, first: Solution, design: Settings) -> Progress:
        (sums, squares), (ridge, precision) = moments, design
        scaled = centre.X * scale[1:-1], centre.y * scale[-1]
        scales = measure(sums, squares[:-1], squares[-1:], *scaled, model, precision)
        theta = first.params[0].astype(model.work)
        if model.intercept:
            theta = jnp.where(index(theta, 0) == 0, first.level.astype(model.work), theta)
        theta = theta / _column_scale(scale, model) * scale[-1]
        theta = jnp.where(jnp.isfinite(theta), theta, 0)
        basis = _first_basis(first.factor[0].astype(model.work), scale, scales.norm, model)
        bound = 2 * scales.norm * jnp.sqrt(scales.y_squares)
        point = Point(jnp.concatenate(centre), scale, basis, (theta, jnp.zeros_like(theta)), bound)
        nobs, sse = first.nobs[0], jnp.zeros_like(scales.sst)
        rounds = jnp.where((scales.weight > 0) & (first.status[0] == Status.ILL_CONDITIONED), jnp.int32(MAX_ROUNDS), 0)
        return Progress(point, scales, ridge, nobs, theta != 0, sse, jnp.zeros_like(sse, bool), rounds)

    return across_fits(
        start, model, centre.X.shape[1], 1, *lanes_last((moments, centre, scale, first, design)), axis=-1
    )


def _first_basis(factor: Array, scale: Array, norm: Array, model: Model) -> Array:
    """The first pass's inverse factor in scaled units, which saves a round; the identity if it is not plausible."""
    row, column = index(factor, 0), index(factor, 1)
    basis = jnp.where(row <= column, factor / _column_scale(scale, model)[:, None] / jnp.sqrt(scale[0]), 0)
    unit_free = jnp.abs(basis) * norm[:, None]
    plausible = (how_many(diagonal(unit_free) < 0.5) == 0) & (total(total(unit_free)) * unit_roundoff(norm.dtype) < 1)
    return jnp.where(plausible, basis, row == column)


def _read(tile: Rows, point: Point, model: Model) -> Round:
    keep, p = usable(tile, model), tile.X[0].shape[-1]
    w = row_weights(tile, keep, point.centre.dtype) * point.scale[:, :1]
    X = dw.exact_minus(tile.X, point.centre[:, None, :p])
    y = dw.exact_minus(tile.y, point.centre[:, None, p:])
    ones = (w != 0).astype(w.dtype)[:, None]

    def features(lead: Array, X: Array, y: Array) -> Array:
        """[1, X, y] as (tiles, m + 1, n)."""
        scaled = only(keep, jnp.concatenate([X, y], -1) * point.scale[:, None, 1:]).mT
        return jnp.concatenate([lead, scaled], 1) if model.intercept else scaled

    data = jax.lax.optimization_barrier((features(ones, X[0], y[0]), features(0 * ones, X[1], y[1])))
    A = (data[0][:, :-1], data[1][:, :-1])
    fitted = dw.sum_along(dw.multiply(A, (-point.theta[0][..., None], -point.theta[1][..., None])), 1)
    r = dw.exact_sum(*dw.add((data[0][:, -1], data[1][:, -1]), fitted))
    # Scaling by a power of two is exact.
    wr = (w * r[0], w * r[1]) if tile.weights is None else dw.multiply((w, jnp.zeros_like(w)), r)
    gradient = dw.sum_rows(dw.multiply(A, (wr[0][:, None], wr[1][:, None])))
    Q = jnp.concatenate([einsum("tij,tin->tjn", point.basis, A[0]), r[0][:, None]], 1)
    return Round(einsum("tin,tjn->tij", Q * w[:, None], Q), dw.on_grid(gradient, point.bound))


def _improve(state: Progress, sums: Round, depth: Array, model: Model) -> Progress:
    improve = functools.partial(_improve_lanes, model=model)
    return across_fits(improve, model, len(state.scales.mean), 1, state, lanes_last(sums), depth, axis=-1)


def _improve_lanes(state: Progress, sums: Round, depth: Array, model: Model) -> Progress:
    point, scales, promise = state.point, state.scales, promise_for(model)
    u, error = unit_roundoff(sums.gram.dtype), summation_error(depth, sums.gram.dtype)
    gram, squares, gradient = sums.gram[:-1, :-1], sums.gram[-1, -1], sums.gradient
    penalty, tolerance, most = penalise(state.ridge, scales.tolerance, state.nobs, model)
    if state.ridge is not None:
        penalty = penalty * point.scale[0] * _column_scale(point.scale, model) * _column_scale(point.scale, model)
        gram += inner(point.basis * penalty[:, None], point.basis, model)
        gradient = dw.add(gradient, dw.multiply((-penalty, jnp.zeros_like(penalty)), point.theta))

    factor = factorise(gram, error, tolerance, most, model, point.basis)
    T = factor.inverse
    projected = inner(T, (gradient[0] + gradient[1])[:, None], model)
    step = inner(transpose(T), projected, model)[:, 0]
    gain = total(projected**2)[0]
    sse = squares - gain - total(penalty * step * (2 * point.theta[0] + step))
    theta = dw.exact_sum(*dw.add(point.theta, (step, jnp.zeros_like(step))))

    # The step is off by a share `contraction` of its length. Double words leave u² of the terms they add up.
    norm = jnp.sqrt(scales.norm**2 + penalty)
    condition = jnp.sqrt(total(total((T * norm[:, None]) ** 2)))
    factor_error = error * largest(total(transpose(factor.step**2)) * diagonal(gram))
    contraction = factor_error + 8 * u * condition
    magnitude = jnp.sqrt(scales.y_squares[0] + total((theta[0] * norm) ** 2))
    slack = contraction * jnp.sqrt(gain) + error * u * (magnitude + condition * jnp.sqrt(scales.y_squares[0]))
    centre = point.centre * point.scale[1:]
    params_error = row_norms(uncentre(T, centre[:-1], model)) * slack
    ratio = error_ratio(_params(theta, centre, model)[:, None], params_error[:, None], scales, promise.floor, model)

    # A column that was in use and has now gone must leave the others before they can be trusted.
    dropped = how_many(state.kept & ~factor.kept) > 0
    basis = jnp.where(factor.kept[:, None] | (index(T, 0) == index(T, 1)), factor.columns, 0)
    theta = (jnp.where(dropped, 0, theta[0]), jnp.where(dropped, 0, theta[1]))
    sse_error = (contraction * gain + error * squares)[None]
    settled = (sse_error <= promise.sse * sse + AIM * (u * magnitude) ** 2) & (factor_error <= promise.params)
    accurate = factor.decided & ~dropped & (contraction < 0.5) & (ratio <= promise.params)
    done = (accurate & settled & (ratio <= AIM * promise.params))[0]
    improved = state._replace(
        point=point._replace(basis=basis, theta=theta),
        kept=factor.kept,
        sse=jnp.maximum(sse, 0)[None],
        accurate=accurate,
        rounds_left=jnp.where(done, 0, state.rounds_left - 1),
    )
    # A finished fit stands still, so that its result does not depend on the others in the batch.
    return jax.tree.map(
        lambda new, old: old if new is old else jnp.where(state.rounds_left > 0, new, old), improved, state
    )


def _params(theta: dw.Pair, centre: Array, model: Model) -> Array:
    """(m, *lanes), with the intercept y_centre + level − centre·β summed in double words."""
    if not model.intercept:
        return theta[0]
    row = jnp.concatenate([jnp.ones_like(centre[-1:]), -centre[:-1]])
    high, low = pair_total(dw.multiply(theta, (row, jnp.zeros_like(row))))
    high, error = dw.exact_sum(high, centre[-1])
    return jnp.where(index(row, 0) == 0, high + (error + low), theta[0])


def _finish(state: Progress, depth: Array, model: Model) -> Solution:
    def finish(state: Progress, depth: Array) -> Solution:
        point, scales = state.point, state.scales
        scale, weight_scale, y_scale = _column_scale(point.scale, model), point.scale[0], point.scale[-1]
        scaled = _params(point.theta, point.centre * point.scale[1:], model)
        params = scaled * scale / y_scale
        # What rounding leaves of a true zero may underflow in the result, and no digit is lost by that.
        noise = jnp.abs(scaled) * scales.norm < unit_roundoff(scaled.dtype) * scales.y_spread
        params = jnp.where(noise & (jnp.abs(params) < np.finfo(model.result).tiny), 0, params)
        level = point.theta[0][:1] / y_scale if model.intercept else jnp.zeros_like(state.sse)
        interpolates = (how_many(state.kept) == state.nobs) & (True if state.ridge is None else state.ridge == 0)
        sse = jnp.where(interpolates, 0, state.sse)
        r2 = explained_share(sse, scales.sst, summation_error(depth, sse.dtype) * scales.y_squares)
        kind = np.finfo(sse.dtype)  # data close to zero has lost digits to underflow
        accurate = state.accurate & (largest(point.scale) < kind.eps / kind.tiny)
        estimate = Estimate(params[:, None], level, sse / weight_scale / y_scale / y_scale, r2, accurate)
        columns = point.basis * scale[:, None] * jnp.sqrt(weight_scale)
        factor = Factor(columns, columns, state.kept, state.accurate)
        valid = jnp.ones_like(state.accurate)
        return conclude(
            estimate,
            factor,
            point.centre[:-1],
            point.centre[-1:],
            state.nobs,
            valid,
            precision_of(model, y_scale),
            model,
        )

    return lanes_first(across_fits(finish, model, len(state.scales.mean), 1, state, depth, axis=-1))
