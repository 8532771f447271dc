"""Ridge with more columns than rows, through the n × n normal equations of the rows.

With Z = X − centre, e the ones of the usable rows and D = diag(ridge / w), the solution is β = Zᵀa, where

    (ZZᵀ + D)a + e·level = y − y_centre  and  eᵀa = 0.

So a = C(y − y_centre) and level = gᵀ(y − y_centre) for a matrix C and a vector g, and the residuals are Da.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq._input.types import NAN, Array, Centre, Model, Words
from jaxlsq._kernels import double_word as dw
from jaxlsq._kernels.lanes import add_diagonal, einsum
from jaxlsq._kernels.steps import pick, redo
from jaxlsq._kernels.tiles import centred, only
from jaxlsq._layouts.layout import State
from jaxlsq._layouts.tiled import Whole
from jaxlsq._solve.cholesky import PIVOT_MARGIN, factorise
from jaxlsq._solve.promise import Scales, error_ratio, measure, promise_for, summation_error, unit_roundoff
from jaxlsq._solve.repair import MAX_ROUNDS
from jaxlsq._solve.solution import Solution, explained_share, out_of_range, status_of

# Refinement takes one in this many of a block's targets at a time, so that a few hard ones cost the rest little.
REFINED_SHARE = 32


class Dual(NamedTuple):
    """What the derivative needs beside the solution."""

    a: Array  # (fits, k, n)
    inverse: Array  # (fits, 1, n, n): C
    level: Array  # (fits, 1, n): g


class _Design(NamedTuple):
    """One fit's equations."""

    X: Words
    centre: Array  # (p,)
    Z: Array
    w: Array
    D: Array
    C: Array
    g: Array
    norm: Array  # (n,) of each equation
    response: Array  # (m,): the error of each parameter, per unit of ‖norm·a‖
    contracts: Array  # C is close enough to the inverse for refinement to converge
    scales: Scales


class _Target(NamedTuple):
    y: Words
    centre: Array
    spread: Array
    mean: Array


class _Iterate(NamedTuple):
    """The solution for one target."""

    a: dw.Pair  # (n,)
    level: Array
    params: Array  # (m,)
    accurate: Array


def solve_dual(layout: Whole, state: State, model: Model) -> tuple[Solution, Dual]:
    """The kernel, whose state is the design's ridge."""
    rows, ridge = layout.tile, state.design.astype(model.work)
    centre = Centre.split(layout.centre(model), rows.X[0].shape[-1])
    Z, Y, w = centred(rows, centre, model)
    design, finite = jax.vmap(functools.partial(_design, model=model))(rows.X, centre, Z, Y, w, ridge)
    scales, nobs = design.scales, (w != 0).sum(1, dtype=jnp.int32, keepdims=True)
    valid = finite & jnp.isfinite(ridge) & (ridge >= 0)
    solvable = valid & (ridge > 0) & (nobs > 0)

    def first_step(design: _Design, target: _Target, Y: Array) -> _Iterate:
        zeros, zero = jnp.zeros_like(Y), jnp.zeros_like(target.centre)
        return _newton_step(design, target, (zeros, zeros), zero, zero, Y, zero, model)

    targets = _Target(tuple(word.mT for word in rows.y), centre.y, scales.y_spread, scales.y_mean)
    found = jax.vmap(jax.vmap(first_step, (None, 0, 0)))(design, targets, Y.mT)
    found = _refine_all(design, targets, found, solvable, model)

    params, a = found.params.astype(model.result), found.a[0]
    size, kind = jnp.abs(Y).max(1), np.finfo(Y.dtype)
    in_range = ~out_of_range(found.params, model).any(-1) & ((size == 0) | (size > kind.tiny / kind.eps**2))
    status = status_of(found.accurate & in_range | (ridge == 0), ridge == 0, valid, nobs)
    sse = (w[:, None] * (design.D[:, None] * a) ** 2).sum(-1)
    noise = summation_error(jnp.int32(Z.shape[1]), Z.dtype) * scales.y_squares
    df_resid = (design.D * jnp.diagonal(design.C, 0, 1, 2)).sum(1, keepdims=True)

    def result(values: Array) -> Array:
        return jnp.where(solvable, values, NAN).astype(model.result)

    solution = Solution(
        params=jnp.where(solvable[..., None], params, NAN),
        level=result(found.level),
        y_centre=jnp.where(ridge == 0, NAN, centre.y).astype(model.result),
        sse=result(sse),
        r2=result(explained_share(sse, scales.sst, noise)),
        status=status,
        centre=centre.X.astype(model.result)[:, None],
        factor=None,
        nobs=nobs,
        rank=jnp.where((ridge > 0) & (nobs > 0), params.shape[-1], nobs),
        df_resid=jnp.where(ridge > 0, df_resid, 0).astype(model.result),
    )
    return solution, Dual(*(leaf.astype(model.result) for leaf in (a, design.C[:, None], design.g[:, None])))


def _design(
    X: Words, centre: Centre, Z: Array, Y: Array, w: Array, ridge: Array, model: Model
) -> tuple[_Design, Array]:
    """One fit's equations, and whether the data of each target is finite."""
    (n, p), keep = Z.shape, w != 0
    e, nobs, wZ, wY = keep.astype(w.dtype), keep.sum(dtype=jnp.int32), w[:, None] * Z, w[:, None] * Y
    sums = jnp.concatenate([w.sum()[None], wZ.sum(0), wY.sum(0)])
    scales = measure(sums, jnp.append(sums[0], (wZ * Z).sum(0)), (wY * Y).sum(0), *centre, model)
    finite = jnp.isfinite(jnp.abs(sums[: p + 1]).sum()) & jnp.isfinite(sums[p + 1 :])

    # Centring leaves ZZᵀ singular. A multiple of eeᵀ lifts that and, since eᵀa = 0, changes no solution.
    gram, error = einsum("ip,jp->ij", Z, Z), summation_error(jnp.int32(p + n), Z.dtype)
    if model.intercept:
        gram += jnp.trace(gram) / jnp.maximum(nobs, 1) ** 2 * e[:, None] * e
    # A penalty that rounding would swamp is raised for the factor alone; refinement then takes the excess out.
    D = jnp.where(keep, ridge / jnp.where(keep, w, 1), 1)
    raised = jnp.maximum(D, 10 * PIVOT_MARGIN * error * jnp.diagonal(gram))
    gram = add_diagonal(gram, raised)
    norm = jnp.sqrt(jnp.diagonal(gram)) * e
    factor = factorise(gram, error, jnp.zeros_like(w), jnp.int32(n), model)
    error += ((raised - D) / jnp.diagonal(gram)).max()
    C, g = einsum("ik,jk->ij", factor.inverse, factor.inverse) * e[:, None] * e, jnp.zeros_like(e)
    if model.intercept:
        response = C.sum(1)
        g = response / response.sum()
        C = jnp.where(nobs > 1, C - response[:, None] * g, 0)

    # Equation i is off by error·norm_i·magnitude, as in the primal form, and ZᵀC carries that to the coefficients.
    amplification = jnp.sqrt(((C * norm) ** 2).sum(1).max())
    coef_response = jnp.sqrt((Z * Z).sum(0)) * amplification
    level_response = jnp.sqrt(((g * norm) ** 2).sum() + ((centre.X * coef_response) ** 2).sum())
    response = error * jnp.append(level_response, coef_response)[model.first :]
    contracts = factor.kept.all() & (error * amplification * norm.max() < 0.5)
    return _Design(X, centre.X, Z, w, D, C, g, norm, response, contracts, scales), finite


def _newton_step(
    design: _Design,
    target: _Target,
    a: dw.Pair,
    level: Array,
    coef: Array,
    residual: Array,
    excess: Array,
    model: Model,
) -> _Iterate:
    """`excess` is eᵀa, which rounding leaves."""
    promise, u = promise_for(model), unit_roundoff(residual.dtype)
    step = einsum("ij,j->i", design.C, residual) - design.g * excess
    a = dw.exact_sum(*dw.add(a, (step, jnp.zeros_like(step))))
    level, coef = level + (design.g * residual).sum(), coef + einsum("n,np->p", step, design.Z)
    params = jnp.append(target.centre + level - (design.centre * coef).sum(), coef)[model.first :]
    magnitude = jnp.sqrt(((step**2 + (u * a[0]) ** 2) * design.norm**2).sum())
    scales = design.scales._replace(y_spread=target.spread, y_mean=target.mean)
    ratio = error_ratio(params, design.response * magnitude, scales, promise.floor, model)
    return _Iterate(a, level, params, design.contracts & (ratio <= promise.params))


def _refine(design: _Design, target: _Target, state: _Iterate, model: Model) -> _Iterate:
    """A Newton step from residuals in double words."""
    keep, a = design.w != 0, state.a
    exact = dw.exact_minus(design.X, design.centre), dw.exact_minus(target.y, target.centre)
    Z, Y = jax.tree.map(functools.partial(only, keep), exact)
    coef = dw.sum_along(dw.multiply(Z, (a[0][:, None], a[1][:, None])), 0)
    fitted = dw.sum_along(dw.multiply(Z, (-coef[0], -coef[1])), 1)
    high, low = dw.add(dw.add(Y, fitted), (only(keep, -state.level), jnp.zeros_like(Y[0])))
    residual = (high - design.D * a[0]) + low
    return _newton_step(design, target, a, state.level, coef[0], residual, dw.sum_along(a, 0)[0], model)


def _refine_all(design: _Design, targets: _Target, state: _Iterate, solvable: Array, model: Model) -> _Iterate:
    """Refine the targets (fits, k) that are short of the promise, and only those."""

    def again(fit: Array, target: Array, live: Array, old: _Iterate) -> _Iterate:
        def refined(design: _Design, target: _Target, live: Array, state: _Iterate) -> _Iterate:
            def one_round(carry: tuple[Array, _Iterate]) -> tuple[Array, _Iterate]:
                new = _refine(design, target, carry[1], model)
                return jnp.where(new.accurate, 0, carry[0] - 1), new

            return lax.while_loop(lambda carry: carry[0] > 0, one_round, (jnp.int32(MAX_ROUNDS) * live, state))[1]

        return jax.vmap(refined)(jax.tree.map(lambda leaf: leaf[fit], design), pick(targets, fit, target), live, old)

    return redo(solvable & ~state.accurate, again, state, -(-solvable.size // REFINED_SHARE), model.serial)
