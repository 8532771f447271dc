"""The derivative of a fit, from its normal equations.

With A = [1, X − centre], θ = (level, β), r = y − y_centre − Aθ and D the identity with a zero for the level, θ solves

    g(θ) = AᵀWr − λDθ = 0,  so  dθ = TTᵀ(∂[AᵀWr] − dλ·Dθ),

where ∂ moves the rows and holds θ. Since AᵀWr = λDθ, the SSE has d(rᵀWr) = ∂[rᵀWr] − 2λβ·dβ. Since Tᵀ(AᵀWA + λD)T = I
and T is upper triangular, dT = −T·Φ(∂[QᵀWQ] + dλ·TᵀDT) with Q = AT, where Φ takes the upper triangle and halves its
diagonal. The centre is arbitrary, so it is a constant. The rule reads θ and T from the very function that it defines,
and is therefore right to every order. It never sees the solver's loops or its repair.

The terms in ∂ come from `from_rows` or from `from_sums`.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxlsq._engine.derivatives.thin_products import tangent_times
from jaxlsq._input.arrays import known
from jaxlsq._input.types import Array
from jaxlsq._kernels.lanes import einsum
from jaxlsq._solve.solution import Solution, Status


class Held(NamedTuple):
    """What ∂ holds still. It is zero wherever the solution is NaN."""

    level: Array  # (..., k)
    coef: Array  # (..., k, p)
    T: Array  # (..., m, m)
    solved: Array  # (..., k)

    @classmethod
    def of(cls, solution: Solution, intercept: bool) -> Held:
        coef, T = known(solution.params[..., int(intercept) :]), jnp.triu(known(solution.factor[..., 0, :, :]))
        return cls(known(solution.level), coef, T, solution.status <= Status.ILL_CONDITIONED.value)


class Changes(NamedTuple):
    """What moving the rows does to their sums."""

    gradient: Array  # (..., k, m): ∂[AᵀWr]
    sse: Array  # (..., k): ∂[rᵀWr]
    identity: Array  # (..., m, m): ∂[QᵀWQ]
    sst: Array  # (..., k)


def solution_tangents(
    solution: Solution,
    held: Held,
    changes: Changes,
    sst: Array,
    ridge: Array | None,
    d_ridge: Array | None,
    unpenalised: int = 0,
) -> dict[str, Array]:
    """The tangents of the fields that move. `ridge` and `d_ridge` have one number per fit, or are None for zero."""
    (level, coef, T, solved), (d_gradient, d_sse, d_identity, d_sst) = held, changes
    m = T.shape[-1]
    first, coef = m - coef.shape[-1], coef[..., unpenalised:]
    free = first + unpenalised
    if d_ridge is not None:
        d_ridge = jnp.where(solved.any(-1), d_ridge.astype(T.dtype), 0)[..., None, None]
        d_gradient -= d_ridge * jnp.pad(coef, [(0, 0)] * level.ndim + [(free, 0)])
        d_identity += d_ridge * einsum("...ij,...il->...jl", T[..., free:, :], T[..., free:, :])
    d_theta = tangent_times(tangent_times(d_gradient, T.mT), T)
    d_coef, d_params, d_level = d_theta[..., first:], d_theta, jnp.zeros_like(level)
    if first:
        d_level = d_theta[..., 0]
        d_params = with_intercept(d_level, d_coef, solution)
    if ridge is not None:
        d_sse -= 2 * jnp.where(solved, ridge.astype(T.dtype)[..., None], 0) * (coef * d_theta[..., free:]).sum(-1)
    half_triangle = np.triu(np.ones((m, m), T.dtype)) - np.eye(m, dtype=T.dtype) / 2
    return {
        "params": d_params,
        "level": d_level,
        "sse": d_sse,
        "r2": r2_tangent(solution, d_sse, sst, d_sst),
        "factor": -einsum("...ij,...jl->...il", T, d_identity * half_triangle)[..., None, :, :],
    }


def with_intercept(d_level: Array, d_coef: Array, solution: Solution) -> Array:
    """The tangent of `params`, whose intercept is y_centre + level − centre·β."""
    return jnp.concatenate([(d_level - (d_coef * solution.centre).sum(-1))[..., None], d_coef], -1)


def r2_tangent(solution: Solution, d_sse: Array, sst: Array, d_sst: Array) -> Array:
    """From R² = 1 − SSE / SST."""
    return ((1 - known(solution.r2)) * d_sst - d_sse) / jnp.where(sst > 0, sst, 1)
