"""The point that each fit subtracts from its rows before any product is taken."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq._input.types import Array, Model

# The rounding error of a long mean, in epsilons.
SNAP = 32
# A centre is poor if its distance from the mean makes up this share of a column's squares: about 2.6 deviations.
POOR = 7 / 8
# From any start, one move finds the mean to within rounding, and another makes a constant column exactly zero.
MOST_MOVES = 2


def storable(centre: Array, model: Model) -> Array:
    """The nearest finite centre that the result's type holds exactly, in working precision."""
    centre = centre.astype(model.work)
    if model.result != model.work:  # XLA may skip a pair of casts, but not this
        kind = np.finfo(model.result)
        centre = lax.reduce_precision(centre, kind.nexp, kind.nmant)
    return jnp.where(jnp.isfinite(centre), centre, 0)


def median(a: Array, b: Array, c: Array, model: Model) -> Array:
    """That of three rows costs nothing, ignores one outlier and makes a constant column exactly zero."""
    # Written as selections, which are one instruction each; `minimum` must also propagate NaN.
    low, high = jnp.where(a < b, a, b), jnp.where(a > b, a, b)
    high = jnp.where(high < c, high, c)
    return storable(jnp.where(low > high, low, high), model)


def snapped_mean(sums: Array, rows: list[Array], model: Model) -> Array:
    """From the sums of [1, X, y]. A mean within rounding of a row becomes that row, so a constant column is zero."""
    mean = sums[:, 1:] / sums[:, :1]
    for row in rows:
        mean = jnp.where(jnp.abs(mean - row) <= SNAP * float(np.finfo(mean.dtype).eps) * jnp.abs(mean), row, mean)
    return storable(mean, model)


def moved(centre: Array, weight: Array, first: Array, squares: Array, model: Model) -> Array:
    """The centre, moved to the mean in just those columns where the sums about it show that it was poor."""
    offset = first / weight
    poor = (first * offset >= POOR * squares) & jnp.isfinite(centre + offset)
    return jnp.where(poor, storable(centre + offset, model), centre)
