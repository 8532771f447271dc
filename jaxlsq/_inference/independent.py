"""The meat of HC0 to HC3."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from jaxlsq._engine.job import Job, summing
from jaxlsq._inference.pointwise import full_leverage
from jaxlsq._inference.scores import GENERAL, Meat, Reading, about_centre, outer_sums, whitened
from jaxlsq._input.types import FLOAT32, Array, Model, Rows
from jaxlsq._kernels.tiles import columns, fused_sums
from jaxlsq._layouts.layout import State

# Up to this many parameters, a CPU whitens a row and adds up its products in one fused kernel.
FUSED_PARAMETERS = 7
# Each squared residual is divided by 1 − h to this power.
POWERS = {"HC0": 0, "HC1": 0, "HC2": 1, "HC3": 2}


def job(name: str) -> Job:
    return summing(_Independent(POWERS[name]))._replace(general=GENERAL)


@dataclasses.dataclass(frozen=True)
class _Independent:
    power: int

    def __call__(self, tile: Rows, state: State, model: Model) -> Meat:
        if model.serial and tile.y[0].shape[-1] == 1 and state.design[1].shape[-1] <= FUSED_PARAMETERS:
            return self._fused(tile, state, model)
        rows = whitened(tile, state, model)
        inflation, flawed = self._inflation(rows, (rows.design * rows.design).sum(-1), model)
        scores = rows.scores()
        flaws = jnp.broadcast_to(flawed.sum(1, keepdims=True), (len(scores), scores.shape[2]))
        return Meat(outer_sums(scores * inflation[..., None, None], scores), flaws)

    def _fused(self, tile: Rows, state: State, model: Model) -> Meat:
        rows, T, coef = about_centre(tile, state, model), state.design[1], state.targets[2]
        design, m = [1] * model.intercept + columns(rows.design), T.shape[-1]
        q = [sum(design[i] * T[..., i, j] for i in range(j + 1)) for j in range(m)]
        r = rows.response[..., 0] - sum(z * coef[..., j] for j, z in enumerate(columns(rows.design)))
        inflation, flawed = self._inflation(rows, sum(part * part for part in q), model)
        scores = [rows.weights * r * part for part in q]
        terms = {(i, j): inflation * scores[i] * scores[j] for i in range(m) for j in range(i, m)}
        flaws, *totals = fused_sums([flawed, *terms.values()])
        sums = dict(zip(terms, totals))
        matrix = jnp.stack([sums[min(i, j), max(i, j)] for i in range(m) for j in range(m)], -1)
        return Meat(matrix.reshape(-1, 1, m, m), flaws[:, None])

    def _inflation(self, rows: Reading, length: Array, model: Model) -> tuple[Array, Array]:
        """And 1 for a row that is fitted by itself alone, whose residual says nothing about its variance."""
        share = jnp.ones_like(rows.weights) if rows.counts is None else 1 / rows.counts
        if self.power == 0:
            return share, jnp.zeros_like(share)
        leverage = share * rows.weights * (length if rows.leverage is None else length + rows.leverage)
        alone = leverage >= full_leverage(float(np.finfo(FLOAT32 if model.work == FLOAT32 else model.result).eps))
        return share / (1 - jnp.where(alone, 0, leverage)) ** self.power, alone.astype(leverage.dtype)
