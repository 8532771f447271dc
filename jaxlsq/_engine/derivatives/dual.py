"""The derivative of the dual form, whose equations are in `_solve.dual`.

With K = ZZᵀ + D, moving Ka + e·level = y gives da = C·b and d level = gᵀb, for b = dy − dZ·β − Z·dZᵀa − dD·a. Then
dβ = dZᵀa + Zᵀda, dC = −C·dK·C and dg = −C·dK·g. Going through the primal rule instead would divide by the penalty.
"""

from typing import Any

import jax.numpy as jnp

from jaxlsq._engine.derivatives.from_rows import tangents_of
from jaxlsq._engine.derivatives.primal import r2_tangent, with_intercept
from jaxlsq._engine.derivatives.trees import jvp_of, with_tangents
from jaxlsq._input.arrays import known
from jaxlsq._input.types import Array, Centre, Model, Rows
from jaxlsq._kernels.lanes import einsum
from jaxlsq._kernels.tiles import centred
from jaxlsq._layouts.layout import State
from jaxlsq._layouts.tiled import Open
from jaxlsq._solve.dual import Dual
from jaxlsq._solve.solution import Solution

# Up to this many targets, the gradient in X is fastest as one elementwise kernel.
FEW_TARGETS = 8


def tangents(model: Model, rows: Rows, codes: None, state: State, results: tuple[Solution, Dual], moved: Any) -> Any:
    changes = tangents_of((_member_tangents, model), rows, codes, state, results, moved)
    return tuple(map(with_tangents, results, changes))


def _both_sides(a: Array, dZ: Array, coef: Array) -> tuple[Array, Array]:
    """a·dZ and coef·dZᵀ. Transposed, two matmuls would each write an array the size of X; outer products fuse."""
    if a.shape[1] > FEW_TARGETS:
        return einsum("fkn,fnp->fkp", a, dZ), einsum("fkp,fnp->fkn", coef, dZ)
    return (
        jnp.stack([einsum("fn,fnp->fp", row, dZ) for row in jnp.unstack(a, axis=1)], 1),
        jnp.stack([einsum("fp,fnp->fn", row, dZ) for row in jnp.unstack(coef, axis=1)], 1),
    )


def _member_tangents(
    model: Model, layout: Open, state: State, results: tuple[Solution, Dual], moved: dict[int, Array]
) -> tuple[dict[str, Array], dict[str, Array]]:
    solution, dual = results
    solved = jnp.isfinite(solution.sse)
    coef, C, g = known(solution.params[..., int(model.intercept) :]), known(dual.inverse[:, 0]), known(dual.level[:, 0])
    a, centre = jnp.where(solved[..., None], dual.a, 0), Centre(solution.centre[:, 0], known(solution.y_centre))

    def terms(inputs: tuple[Rows, Array]) -> tuple[Array, ...]:
        rows, ridge = inputs
        Z, Y, w = centred(layout.over(rows).tile._replace(present=solved.any(1, keepdims=True)), centre, model)
        Y, total = jnp.where(solved[:, None], Y, 0), w.sum(1)[:, None, None]
        D = jnp.where(w > 0, ridge.astype(w.dtype), 0) / jnp.where(w > 0, w, 1)
        mean = (w[..., None] * Y).sum(1, keepdims=True) / jnp.where(total > 0, total, 1) if model.intercept else 0
        return Z, Y.mT, D, w * D * D, (w[..., None] * (Y - mean) ** 2).sum(1)

    (Z, _, D, loss, sst), (dZ, dY, dD, d_loss, d_sst) = jvp_of(terms, (layout.rows, state.design), moved)
    turned, tilted = _both_sides(a, dZ, coef)
    b = dY - tilted - einsum("fkp,fnp->fkn", turned, Z) - dD[:, None] * a
    da, d_level = einsum("fkn,fnm->fkm", b, C), (b * g[:, None]).sum(-1)
    d_params = turned + einsum("fkn,fnp->fkp", da, Z)
    if model.intercept:
        d_params = with_intercept(d_level, d_params, solution)
    d_sse = (a * (d_loss[:, None] * a + 2 * loss[:, None] * da)).sum(-1)
    dK = einsum("fip,fjp->fij", dZ, Z)
    C_dK = einsum("fij,fjl->fil", C, dK + dK.mT) + C * dD[:, None]
    dC = -einsum("fij,fjl->fil", C_dK, C)
    changes = {
        "params": d_params,
        "level": d_level,
        "sse": d_sse,
        "r2": r2_tangent(solution, d_sse, sst, d_sst),
        "df_resid": (dD * jnp.diagonal(C, 0, 1, 2) + D * jnp.diagonal(dC, 0, 1, 2)).sum(1, keepdims=True),
    }
    return changes, {"a": da, "inverse": dC[:, None], "level": -(C_dK * g[:, None]).sum(-1)[:, None]}
