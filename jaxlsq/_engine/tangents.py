"""The derivative of a fit from the derivative of its moments.

The equations are those of `_run/derivative.py`, with each sum over rows written in the normal equations G = AᵀWA,
b = AᵀWY and s = YᵀWY: AᵀWr = b − Gθ, rᵀWr = s − 2θ·b + θᵀGθ and QᵀWQ = TᵀGT.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq._input.arrays import known
from jaxlsq._input.types import Array, Rows
from jaxlsq._kernels.lanes import einsum
from jaxlsq._kernels.sums import Sums, shift
from jaxlsq._solve.solution import Solution, Status


def harmless(rows: Rows, drop: bool) -> Rows:
    """Rows with zeros for the values that make a fit invalid, since 0 × NaN would spoil every shared gradient."""
    weights = jnp.ones_like(rows.y[0][..., 0]) if rows.weights is None else rows.weights
    keep = jnp.isfinite(weights) & (weights > 0)
    if drop:
        keep = keep & ~jnp.isnan(rows.X[0]).any(-1) & ~jnp.isnan(rows.y[0]).any(-1)
    return Rows(tuple(map(known, rows.X)), tuple(map(known, rows.y)), jnp.where(keep, weights, 0))


def solution_tangents(
    part: Sums, d_part: Sums, ridge: Array | None, d_ridge: Array | None, solution: Solution, intercept: bool
) -> dict[str, Array]:
    """For one fit, without lanes. The centres are constants."""
    first, dtype = int(not intercept), solution.sse.dtype
    solved = solution.status <= Status.ILL_CONDITIONED.value
    centre = jnp.concatenate([solution.centre[0], solution.y_centre])

    def equations(sums: Sums) -> tuple[Array, Array, Array]:
        sums = jax.tree.map(lambda leaf: jnp.where(solved.any(), leaf, 0), sums._replace(centre=part.centre))
        sums = shift(sums, centre)
        products, squares = sums.products(), sums.squares
        size = len(products)
        return products[:, :size], jnp.where(solved, products[:, size:], 0), jnp.where(solved, squares, 0)

    gram, cross, squares = equations(jax.tree.map(known, part))
    d_gram, d_cross, d_squares = equations(d_part)
    sst, d_sst = squares, d_squares
    if intercept:
        offset = cross[0] / jnp.where(gram[0, 0] > 0, gram[0, 0], 1)
        sst, d_sst = squares - offset * cross[0], d_squares - offset * (2 * d_cross[0] - offset * d_gram[0, 0])

    coef, T = known(solution.params[:, 1 - first :]).T, jnp.triu(known(solution.factor[0]))
    theta = jnp.concatenate([known(solution.level)[None], coef])[first:]
    d_gram, d_cross = d_gram[first:, first:], d_cross[first:]
    d_gradient = d_cross - einsum("ij,jk->ik", d_gram, theta)
    d_sse = d_squares - (theta * (d_cross + d_gradient)).sum(0)
    if d_ridge is not None:
        d_penalty = jnp.where(solved.any() & (np.arange(first, len(gram)) > 0), d_ridge.astype(dtype), 0)
        d_gradient, d_gram = d_gradient - d_penalty[:, None] * theta, d_gram + jnp.diag(d_penalty)
    d_theta = einsum("ij,jk->ik", T, einsum("ij,ik->jk", T, d_gradient))
    d_coef, d_params, d_level = d_theta[1 - first :], d_theta, jnp.zeros_like(d_sse)
    if intercept:
        d_level = d_theta[0]
        d_params = jnp.concatenate([(d_level - (d_coef * solution.centre.T).sum(0))[None], d_coef])
    if ridge is not None:
        d_sse -= 2 * jnp.where(solved, ridge.astype(dtype), 0) * (coef * d_coef).sum(0)
    half_triangle = np.triu(np.ones(T.shape, dtype)) - np.eye(len(T), dtype=dtype) / 2
    d_identity = einsum("ij,il->jl", T, einsum("ij,jl->il", d_gram, T))
    return {
        "params": d_params.T,
        "level": d_level,
        "sse": d_sse,
        "r2": ((1 - known(solution.r2)) * d_sst - d_sse) / jnp.where(sst > 0, sst, 1),
        "factor": -einsum("ij,jl->il", T, d_identity * half_triangle)[None],
    }
