"""The derivative of a fit, from its normal equations.

With A = [1, X − centre], θ = (level, β), r = y − y_centre − Aθ and D the identity with a zero for the level, θ solves

    g(θ) = AᵀWr − λDθ = 0,  so  dθ = TTᵀ(∂[AᵀWr] − dλ·Dθ),

where ∂ moves the rows and holds θ. Since AᵀWr = λDθ, the SSE has d(rᵀWr) = ∂[rᵀWr] − 2λβ·dβ. Since Tᵀ(AᵀWA + λD)T = I
and T is upper triangular, dT = −T·Φ(∂[QᵀWQ] + dλ·TᵀDT) with Q = AT, where Φ takes the upper triangle and halves its
diagonal. The centre is arbitrary, so it is a constant. The rule reads θ and T from the very function that it defines,
and is therefore right to every order. It never sees the solver's loops or its repair.
"""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxlsq._engine.sealed import lenient
from jaxlsq._engine.tangent_trees import jvp_of, with_tangents
from jaxlsq._engine.unsealed import over_batch
from jaxlsq._input.arrays import known
from jaxlsq._input.types import Array, Centre, Model, Rows
from jaxlsq._kernels.lanes import einsum
from jaxlsq._kernels.products import gathered, tangent_times, times
from jaxlsq._kernels.tiles import centred
from jaxlsq._layouts.layout import State
from jaxlsq._layouts.tiled import Open
from jaxlsq._solve.solution import Solution, Status


def tangents(model: Model, rows: Rows, codes: Array | None, state: State, solution: Solution, moved: Any) -> Solution:
    return with_tangents(solution, tangents_of((_member_tangents, model), rows, codes, state, solution, moved))


@lenient
def tangents_of(options: tuple[Any, Model], *arguments: Any) -> Any:
    """Apply a rule for one member of the batch to all; `arguments` are those of `over_batch`."""
    rule, model = options
    return over_batch(functools.partial(rule, model), model, *arguments)


def _member_tangents(
    model: Model, layout: Open, given: State, solution: Solution, moved: dict[int, Array]
) -> dict[str, Array]:
    first, ridge = int(model.intercept), None if given.design is None else given.design[:, 0]
    solved = solution.status <= Status.ILL_CONDITIONED
    coef, level = known(solution.params[..., first:]), known(solution.level)
    T = jnp.triu(known(solution.factor[:, 0]))
    state = (Centre(solution.centre[:, 0], solution.y_centre), level, coef, T, solved)

    def residual_sums(inputs: tuple[Rows, Array | None]) -> tuple[Array, ...]:
        rows, ridge = inputs
        gradient, sse, gram, weight, y_sum, y_squares = layout.over(rows).sum(_terms, state, model)
        if ridge is not None:
            ridge = jnp.where(solved.any(1), ridge[:, 0].astype(T.dtype), 0)[:, None, None]
            gradient -= ridge * jnp.pad(coef, ((0, 0), (0, 0), (first, 0)))
            gram += ridge * einsum("fij,fil->fjl", T[:, first:], T[:, first:])
        sst = y_squares - y_sum**2 / jnp.where(weight > 0, weight, 1) if model.intercept else y_squares
        return gradient, sse, gram, sst

    (*_, sst), (d_gradient, d_sse, d_gram, d_sst) = jvp_of(residual_sums, (layout.rows, given.design), moved)
    d_theta = tangent_times(tangent_times(d_gradient, T.mT), T)
    d_coef, d_params, d_level = d_theta[..., first:], d_theta, jnp.zeros_like(level)
    if model.intercept:
        d_level = d_theta[..., 0]
        d_params = jnp.concatenate([(d_level - (d_coef * solution.centre).sum(-1))[..., None], d_coef], -1)
    if ridge is not None:
        d_sse -= 2 * jnp.where(solved, ridge.astype(T.dtype)[:, None], 0) * (coef * d_coef).sum(-1)
    half_triangle = np.triu(np.ones(T.shape[1:], T.dtype)) - np.eye(T.shape[1], dtype=T.dtype) / 2
    return {
        "params": d_params,
        "level": d_level,
        "sse": d_sse,
        "r2": ((1 - known(solution.r2)) * d_sst - d_sse) / jnp.where(sst > 0, sst, 1),
        "factor": -einsum("fij,fjl->fil", T, d_gram * half_triangle)[:, None],
    }


def _terms(tile: Rows, state: tuple[Any, ...], model: Model) -> tuple[Array, ...]:
    centre, level, coef, T, solved = state
    # The rows of a bad fit are replaced before any arithmetic, since 0 × NaN would spoil every shared gradient.
    present = solved.any(1, keepdims=True) & (True if tile.present is None else tile.present)
    Z, Y, w = centred(tile._replace(present=present), centre, model)
    Y, w = jnp.where(solved[:, None], Y, 0), w[..., None]
    r = Y - level[:, None] - times(Z, coef)
    wr, first = w * r, int(model.intercept)
    gradient = gathered(wr, Z)
    Q = einsum("tni,tij->tnj", Z, T[:, first:])
    if model.intercept:
        gradient, Q = jnp.concatenate([wr.sum(1)[..., None], gradient], -1), Q + T[:, :1]
    return gradient, (wr * r).sum(1), einsum("tni,tnj->tij", w * Q, Q), w.sum(1), (w * Y).sum(1), (w * Y * Y).sum(1)
