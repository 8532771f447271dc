"""Ridge with more columns than rows, through the n × n normal equations of the rows.

With Z = X − centre, e the ones of the usable rows and D = diag(ridge / w), the solution is β = Zᵀa, where

    (ZZᵀ + D)a + e·level = y − y_centre  and  eᵀa = 0.

So a = C(y − y_centre) and level = gᵀ(y − y_centre) for a matrix C and a vector g, and the residuals are Da.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq._reduce.layouts import Whole
from jaxlsq._reduce.tiles import centred, einsum, only
from jaxlsq._rows.types import NAN, Array, Centre, Model, Words
from jaxlsq._solve import double_word as dw
from jaxlsq._solve.cholesky import PIVOT_MARGIN, factorise
from jaxlsq._solve.first_pass import find_centre
from jaxlsq._solve.lanes import add_diagonal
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


class _State(NamedTuple):
    """The solution for one target."""

    a: dw.Pair  # (n,)
    level: Array
    params: Array  # (m,)
    accurate: Array


def solve_dual(layout: Whole, ridge: Array, model: Model) -> tuple[Solution, Dual]:
    rows, centre, ridge = layout.tile, find_centre(layout, model), ridge.astype(model.work)[:, None]
    Z, Y, w = centred(rows, centre, model)
    design, finite = jax.vmap(functools.partial(_design, model=model))(rows.X, centre, Z, Y, w, ridge)
    scales, nobs = design.scales, (w != 0).sum(1, dtype=jnp.int32, keepdims=True)
    valid = finite & jnp.isfinite(ridge) & (ridge >= 0)
    solvable = valid & (ridge > 0) & (nobs > 0)

    def first_step(design: _Design, target: _Target, Y: Array) -> _State:
        zeros, zero = jnp.zeros_like(Y), jnp.zeros_like(target.centre)
        return _newton_step(design, target, (zeros, zeros), zero, zero, Y, zero, model)

    targets = _Target(tuple(word.mT for word in rows.y), centre.y, scales.y_spread, scales.y_mean)
    state = jax.vmap(jax.vmap(first_step, (None, 0, 0)))(design, targets, Y.mT)
    state = _refine_all(design, targets, state, solvable, model)

    params, a = state.params.astype(model.result), state.a[0]
    size, kind = jnp.abs(Y).max(1), np.finfo(Y.dtype)
    in_range = ~out_of_range(state.params, model).any(-1) & ((size == 0) | (size > kind.tiny / kind.eps**2))
    status = status_of(state.accurate & in_range | (ridge == 0), ridge == 0, valid, nobs)
    sse = (w[:, None] * (design.D[:, None] * a) ** 2).sum(-1)
    noise = summation_error(jnp.int32(Z.shape[1]), Z.dtype) * scales.y_squares
    df_resid = (design.D * jnp.diagonal(design.C, 0, 1, 2)).sum(1, keepdims=True)

    def result(values: Array) -> Array:
        return jnp.where(solvable, values, NAN).astype(model.result)

    solution = Solution(
        params=jnp.where(solvable[..., None], params, NAN),
        level=result(state.level),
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
    factor = factorise(gram, error, jnp.zeros_like(w), jnp.int32(n))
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
) -> _State:
    """`excess` is eᵀa, which rounding leaves."""
    promise, u = promise_for(model), unit_roundoff(residual.dtype)
    step = einsum("ij,j->i", design.C, residual) - design.g * excess
    a = dw.exact_sum(*dw.add(a, (step, jnp.zeros_like(step))))
    level, coef = level + (design.g * residual).sum(), coef + einsum("n,np->p", step, design.Z)
    params = jnp.append(target.centre + level - (design.centre * coef).sum(), coef)[model.first :]
    magnitude = jnp.sqrt(((step**2 + (u * a[0]) ** 2) * design.norm**2).sum())
    scales = design.scales._replace(y_spread=target.spread, y_mean=target.mean)
    ratio = error_ratio(params, design.response * magnitude, scales, promise.floor, model)
    return _State(a, level, params, design.contracts & (ratio <= promise.params))


def _refine(design: _Design, target: _Target, state: _State, model: Model) -> _State:
    """A Newton step from residuals in double words."""
    keep, a = design.w != 0, state.a
    exact = dw.exact_minus(design.X, design.centre), dw.exact_minus(target.y, target.centre)
    Z, Y = jax.tree.map(functools.partial(only, keep), exact)
    coef = dw.sum_along(dw.multiply(Z, (a[0][:, None], a[1][:, None])), 0)
    fitted = dw.sum_along(dw.multiply(Z, (-coef[0], -coef[1])), 1)
    high, low = dw.add(dw.add(Y, fitted), (only(keep, -state.level), jnp.zeros_like(Y[0])))
    residual = (high - design.D * a[0]) + low
    return _newton_step(design, target, a, state.level, coef[0], residual, dw.sum_along(a, 0)[0], model)


def _refine_all(design: _Design, targets: _Target, state: _State, solvable: Array, model: Model) -> _State:
    """Refine the targets (fits, k) that are short of the promise, and only those."""
    fits, k = solvable.shape

    def pick(tree: Any, *index: Array) -> Any:
        return jax.tree.map(lambda leaf: leaf[index], tree)

    def step(carry: tuple[Array, _State]) -> tuple[Array, _State]:
        rounds_left, state = carry
        rounds, flat = lax.top_k(rounds_left.ravel(), -(-fits * k // REFINED_SHARE))
        fit, target = jnp.divmod(flat, k)
        refine = jax.vmap(functools.partial(_refine, model=model))
        refined = refine(pick(design, fit), pick(targets, fit, target), pick(state, fit, target))
        fit = jnp.where(rounds > 0, fit, fits)
        new = jnp.where(refined.accurate, 0, rounds - 1), refined
        return jax.tree.map(lambda whole, part: whole.at[fit, target].set(part, mode="drop"), carry, new)

    rounds = jnp.where(solvable & ~state.accurate, jnp.int32(MAX_ROUNDS), 0)
    return lax.while_loop(lambda carry: carry[0].any(), step, (rounds, state))[1]
