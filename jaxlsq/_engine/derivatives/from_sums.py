"""The terms of the primal rule, from the sums of the rows and their tangents: for `Moments` and for windows.

In the normal equations G = AᵀWA, b = AᵀWY and s = YᵀWY, they are AᵀWr = b − Gθ, rᵀWr = s − 2θ·b + θᵀGθ and
QᵀWQ = TᵀGT.
"""

import jax
import jax.numpy as jnp

from jaxlsq._engine.derivatives.primal import Changes, Held, solution_tangents
from jaxlsq._input.arrays import known
from jaxlsq._input.types import Array, Rows
from jaxlsq._kernels.lanes import einsum
from jaxlsq._kernels.sums import Sums, shift
from jaxlsq._solve.solution import Solution


def harmless(rows: Rows, drop: bool) -> Rows:
    """Rows with zeros for the values that make a fit invalid, since 0 × NaN would spoil every shared gradient."""
    weights = jnp.ones_like(rows.y[0][..., 0]) if rows.weights is None else rows.weights
    keep = jnp.isfinite(weights) & (weights > 0)
    if drop:
        keep = keep & ~jnp.isnan(rows.X[0]).any(-1) & ~jnp.isnan(rows.y[0]).any(-1)
    return Rows(tuple(map(known, rows.X)), tuple(map(known, rows.y)), jnp.where(keep, weights, 0))


def tangents_from_sums(
    part: Sums, d_part: Sums, ridge: Array | None, d_ridge: Array | None, solution: Solution, intercept: bool
) -> dict[str, Array]:
    """For one fit, without lanes. The centres are constants."""
    level, coef, T, solved = held = Held.of(solution, intercept)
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

    first = int(not intercept)
    theta = jnp.concatenate([level[:, None], coef], -1)[:, first:]
    d_gram, d_cross = d_gram[first:, first:], d_cross[first:].T
    d_gradient = d_cross - einsum("ij,kj->ki", d_gram, theta)
    d_sse = d_squares - (theta * (d_cross + d_gradient)).sum(-1)
    d_identity = einsum("ij,il->jl", T, einsum("ij,jl->il", d_gram, T))
    return solution_tangents(solution, held, Changes(d_gradient, d_sse, d_identity, d_sst), sst, ridge, d_ridge)
