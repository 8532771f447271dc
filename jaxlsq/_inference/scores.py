"""The scores of rows, from which every robust covariance is made.

In the whitened basis Q = [1, X − centre]·T the bread is the identity. Row i has the score sᵢ = wᵢrᵢqᵢ, and the meat is
Σᵢⱼ Kᵢⱼ sᵢsⱼᵀ. The kinds differ only in K: diagonal for HC, blocks of ones for clusters, and a Bartlett band for HAC.

What else a kind must know of each row comes as the first columns of X: its count, and then its leverage per unit of
weight from what has been partialled out. The weight of a row includes its count.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxlsq._engine.derivatives.thin_products import times
from jaxlsq._engine.job import General
from jaxlsq._inference.either import numpy_or_jit
from jaxlsq._input.arrays import known, namespace
from jaxlsq._input.types import Array, Centre, Model, Rows
from jaxlsq._kernels.lanes import einsum
from jaxlsq._kernels.tiles import centred
from jaxlsq._layouts.layout import State
from jaxlsq._layouts.tiled import Open
from jaxlsq._solve.solution import Solution, Status


class Meat(NamedTuple):
    """Sums over tiles or fits."""

    matrix: Array  # (fits, k, m, m)
    flaws: Array  # (fits, k): rows that leave the covariance undefined
    clusters: Array | None = None  # (fits, 1)
    periods: Array | None = None  # (fits, 1)


class Reading(NamedTuple):
    """Some tiles. A bad fit has zeros, which keep gradients finite."""

    design: Array  # (tiles, n, ·): X − centre, or the whitened rows q
    response: Array  # (tiles, n, k): y less its centre and level, or the residuals
    weights: Array  # (tiles, n)
    counts: Array | None  # (tiles, n); 1 for a row that is not used
    leverage: Array | None  # (tiles, n)

    def scores(self) -> Array:
        """(tiles, n, k, m), of whitened rows."""
        return (self.weights[..., None] * self.response)[..., None] * self.design[:, :, None]


@numpy_or_jit
def state_of(solution: Solution, *, intercept: bool, carried: int) -> State:
    """`carried` columns come before those of X."""
    xp = namespace(solution)
    centre = xp.pad(known(solution.centre), [*[(0, 0)] * solution.sse.ndim, (carried, 0)])
    coef, solved = known(solution.params[..., int(intercept) :]), solution.status <= Status.ILL_CONDITIONED.value
    return State(
        (centre, xp.triu(known(solution.factor))), (known(solution.y_centre), known(solution.level), coef, solved)
    )


def _widen(state: State, _: int, p: int, padded: int, __: Model) -> State:
    def widened(array: np.ndarray, axes: int = 1) -> np.ndarray:
        return np.pad(array, [(0, 0)] * (array.ndim - axes) + [(0, padded - p)] * axes)

    (centre, T), (y_centre, level, coef, solved) = state
    return State((widened(centre), widened(T, 2)), (y_centre, level, widened(coef), solved))


def _narrow(meat: Meat, p: int, padded: int) -> Meat:
    return meat._replace(matrix=meat.matrix[..., : p - padded or None, : p - padded or None])


GENERAL = General(_widen, _narrow)


def about_centre(tile: Rows, state: State, model: Model) -> Reading:
    (centre, _), (y_centre, level, coef, solved) = state
    present = solved.any(1, keepdims=True) & (True if tile.present is None else tile.present)
    Z, Y, w = centred(tile._replace(present=present), Centre(centre[:, 0], y_centre), model)
    carried = Z.shape[-1] - coef.shape[-1]
    counts, leverage = jnp.maximum(Z[..., 0], 1) if carried else None, Z[..., 1] if carried > 1 else None
    return Reading(Z[..., carried:], jnp.where(solved[:, None], Y - level[:, None], 0), w, counts, leverage)


def whitened(tile: Rows, state: State, model: Model) -> Reading:
    rows, T = about_centre(tile, state, model), state.design[1][:, 0]
    q = einsum("tni,tij->tnj", rows.design, T[:, int(model.intercept) :])
    residuals = rows.response - times(rows.design, state.targets[2])
    return rows._replace(design=q + T[:, :1] if model.intercept else q, response=residuals)


def all_tiles(layout: Open, state: State, model: Model) -> Reading:
    return whitened(layout.tile, layout.spread(state), model)


def outer_sums(left: Array, right: Array) -> Array:
    return einsum("tnki,tnkj->tkij", left, right)


def count_by_tile(flags: Array, scores: Array) -> Array:
    """(tiles, 1), from flags for the rows of all tiles end to end."""
    return flags.reshape(scores.shape[:2]).sum(1, keepdims=True, dtype=jnp.int32)
