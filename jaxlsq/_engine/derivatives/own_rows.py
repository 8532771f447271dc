"""The terms of the primal rule for targets that share a design but miss their own rows.

Each has a centre and a factor of its own, so each is a fit. Taken one by one, each would also have a copy of the design
and of its tangent. Here the tangent meets all targets in a matmul, and the centred design exists only within a kernel.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxlsq._engine.derivatives.primal import Held
from jaxlsq._engine.one_design import MANY_TARGETS, MOST_COLUMNS
from jaxlsq._input.arrays import known
from jaxlsq._input.types import FLOAT64, Array, Centre, Model, Rows
from jaxlsq._kernels.lanes import einsum
from jaxlsq._kernels.native import added, stored
from jaxlsq._kernels.short_sums import LONGEST_CHAIN
from jaxlsq._kernels.tiles import centred_targets, row_weights, usable


def suits(model: Model, rows: Rows, codes: Array | None) -> bool:
    """Whether the members of the last batch axis are such targets."""
    (n, p), y = rows.X[0].shape[-2:], rows.y[0]
    if codes is not None or y.ndim < 3 or len(rows.X) > 1 or any(jax.typeof(y).sharding.spec):
        return False
    shared = all(leaf.shape[y.ndim - 3] == 1 for leaf in jax.tree.leaves((rows.X, rows.weights)))
    short = n <= LONGEST_CHAIN or model.result == FLOAT64
    return shared and short and y.shape[-1] == 1 and y.shape[-3] >= MANY_TARGETS and 0 < p <= MOST_COLUMNS


def terms(rows: Rows, state: tuple[Centre, Held], model: Model) -> tuple[Any, ...]:
    """As `from_rows._terms`, for X (1, n, p), y (fits, n, 1) and weights (1, n)."""
    (centre, (level, coef, T, solved)), first = state, int(model.intercept)
    design = rows._replace(y=(jnp.zeros_like(rows.X[0][..., :1]),))
    w = row_weights(design, usable(design, model), T.dtype).T
    Y = centred_targets(Rows(rows.X, tuple(word.T for word in rows.y)), Centre(centre.X, centre.y.T))[0]
    used = (w != 0) & solved.T & ~jnp.isnan(Y)
    X, Y, w = known(rows.X[0][0].astype(T.dtype)), jnp.where(used, Y, 0), jnp.where(used, w, 0)

    # X is its value, which is centred for each target, plus a zero that carries its tangent.
    value = lax.stop_gradient(X)
    zero, (centres, slopes) = X - value, stored((known(centre.X).T, coef[:, 0].T))
    Z = [value[:, j, None] - centres[j] for j in range(len(centres))]
    fitted = added(z * slope for z, slope in zip(Z, slopes)) + einsum("ni,ik->nk", zero, slopes)
    r = jnp.where(used, Y - level.T - fitted, 0)
    wr = w * r
    gradient = jnp.stack([(z * wr).sum(0) for z in Z]) + einsum("ni,nk->ik", zero, wr)
    Q = einsum("kni,kij->knj", jnp.where(used.T[..., None], X - centres.T[:, None], 0), T[:, first:])
    if model.intercept:
        gradient, Q = jnp.concatenate([wr.sum(0)[None], gradient]), Q + T[:, :1]
    sse, *others = (term.sum(0)[:, None] for term in (wr * r, w, w * Y, w * Y * Y))
    return gradient.T[:, None], sse, einsum("kni,knj->kij", w.T[..., None] * Q, Q), *others
