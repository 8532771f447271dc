"""The meat of every robust covariance.

In the whitened basis Q = [1, X − centre]·T the bread is the identity. Row i has the score sᵢ = wᵢrᵢqᵢ, and the meat is
Σᵢⱼ Kᵢⱼ sᵢsⱼᵀ. The kinds differ only in K: diagonal for HC, blocks of ones for clusters, and a Bartlett band for HAC.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq._engine.derivatives.thin_products import times
from jaxlsq._engine.job import General, Job, summing
from jaxlsq._engine.run import run
from jaxlsq._inference.covariance import HAC, UNLABELLED, ByPeriod, Cluster, Covariance, Sandwich
from jaxlsq._inference.either import numpy_or_jit
from jaxlsq._inference.pointwise import full_leverage
from jaxlsq._input.arrays import as_array, is_traced, known, namespace, nan_unless
from jaxlsq._input.problem import Problem
from jaxlsq._input.types import FLOAT32, Array, Centre, Model, Rows
from jaxlsq._kernels.lanes import einsum
from jaxlsq._kernels.tiles import centred, columns, fused_sums
from jaxlsq._layouts.layout import State
from jaxlsq._layouts.tiled import Open
from jaxlsq._solve.solution import Solution, Status

# Up to this many parameters, a CPU whitens a row and adds up its products in one fused kernel.
FUSED_PARAMETERS = 7


class Meat(NamedTuple):
    """Sums over tiles or fits."""

    matrix: Array  # (fits, k, m, m)
    flaws: Array  # (fits, k): rows that leave the covariance undefined
    clusters: Array | None = None  # (fits, 1)
    periods: Array | None = None  # (fits, 1)


def check(problem: Problem, cov: Covariance) -> Array | None:
    """Refuse what has no robust covariance, before anything is solved. Returns the rows' labels (*batch, n), if any."""
    if problem.ridge is not None:
        raise ValueError("a ridge fit has no standard errors, so it takes no cov=; leave out one of the two")
    if isinstance(cov, ByPeriod):
        return cov.periods.reshape(*[1] * len(problem.batch), -1)
    if not isinstance(cov, Cluster):
        return None
    if isinstance(cov.ids, str):
        raise TypeError(f"Cluster({cov.ids!r}) names a column, which only regress can look up; pass one label per row")
    ids, shape = as_array(cov.ids, "ids"), (*problem.batch, problem.sizes[0])
    full = ids.reshape(*[1] * len(problem.batch), -1) if ids.shape == shape[-1:] else ids
    if (
        full.ndim != len(shape)
        or full.shape[-1] != shape[-1]
        or any(a not in (1, b) for a, b in zip(full.shape, shape))
    ):
        raise ValueError(f"the cluster ids have shape {ids.shape}; they must hold one label per row: {shape}")
    return full


def sandwich(problem: Problem, solution: Solution, cov: Covariance, ids: Array | None) -> Sandwich:
    """The robust covariance of a solution, with fields (*batch, groups, k or 1, ...)."""
    cov = cov.hac if isinstance(cov, ByPeriod) else cov
    if isinstance(cov, str):
        job = summing(_Independent(power={"HC2": 1, "HC3": 2}.get(cov, 0)))
    else:
        job = Job(_Serial(cov.lags) if isinstance(cov, HAC) else _clustered, rule="open", reads="line")
    job = job._replace(general=General(_widen, _narrow))
    meat = run(job, problem, _state(solution, intercept=problem.model.intercept), ids)
    if ids is not None and not is_traced(meat) and meat.flaws.any():
        raise ValueError("the cluster ids are missing in rows that are fitted; label those rows, or give them weight 0")
    corrected = cov.correction if isinstance(cov, HAC) else cov == "HC1"
    return _scale(meat, solution.nobs, solution.rank, corrected=bool(corrected))


@numpy_or_jit
def _state(solution: Solution, *, intercept: bool) -> State:
    design = (known(solution.centre), namespace(solution).triu(known(solution.factor)))
    coef, solved = known(solution.params[..., int(intercept) :]), solution.status <= Status.ILL_CONDITIONED.value
    return State(design, (known(solution.y_centre), known(solution.level), coef, solved))


def _widen(state: State, _: int, p: int, padded: int, __: Model) -> State:
    def widened(array: np.ndarray, axes: int = 1) -> np.ndarray:
        return np.pad(array, [(0, 0)] * (array.ndim - axes) + [(0, padded - p)] * axes)

    (centre, T), (y_centre, level, coef, solved) = state
    return State((widened(centre), widened(T, 2)), (y_centre, level, widened(coef), solved))


def _narrow(meat: Meat, p: int, padded: int) -> Meat:
    return meat._replace(matrix=meat.matrix[..., : p - padded or None, : p - padded or None])


@numpy_or_jit
def _scale(meat: Meat, nobs: Array, rank: Array, *, corrected: bool) -> Sandwich:
    """Apply the small-sample factor."""
    xp, dtype = namespace(meat, nobs), meat.matrix.dtype
    n, df = nobs.astype(dtype), (nobs - rank).astype(dtype)
    factor = n / xp.maximum(df, 1) if corrected else xp.ones_like(df)
    if meat.clusters is not None:
        clusters = meat.clusters.astype(dtype)
        factor = clusters / xp.maximum(clusters - 1, 1) * (n - 1) / xp.maximum(df, 1)
        df = xp.maximum(clusters - 1, 0)
    if meat.periods is not None:
        df = xp.minimum(df, xp.maximum(meat.periods.astype(dtype) - 1, 0))
    defined = (df > 0) & (meat.flaws == 0)
    return Sandwich(nan_unless(defined[..., None, None], meat.matrix * factor[..., None, None]), df)


def _centred(tile: Rows, state: State, model: Model) -> tuple[Array, Array, Array]:
    """X − centre, y less its centre and level, and the weights. A bad fit has zeros, which keep gradients finite."""
    (centre, _), (y_centre, level, _, solved) = state
    present = solved.any(1, keepdims=True) & (True if tile.present is None else tile.present)
    Z, Y, w = centred(tile._replace(present=present), Centre(centre[:, 0], y_centre), model)
    return Z, jnp.where(solved[:, None], Y - level[:, None], 0), w


def _whitened(tile: Rows, state: State, model: Model) -> tuple[Array, Array, Array]:
    """q (tiles, n, m), r (tiles, n, k) and w (tiles, n)."""
    (Z, Y, w), T = _centred(tile, state, model), state.design[1][:, 0]
    q = einsum("tni,tij->tnj", Z, T[:, int(model.intercept) :])
    return q + T[:, :1] if model.intercept else q, Y - times(Z, state.targets[2]), w


def _scores(q: Array, weighted_residuals: Array) -> Array:
    """(tiles, n, k, m)"""
    return weighted_residuals[..., None] * q[:, :, None]


def _outer_sums(left: Array, right: Array) -> Array:
    return einsum("tnki,tnkj->tkij", left, right)


@dataclasses.dataclass(frozen=True)
class _Independent:
    """The terms of HC0 to HC3, which divide each squared residual by (1 − h) to this power."""

    power: int

    def __call__(self, tile: Rows, state: State, model: Model) -> Meat:
        if model.serial and tile.y[0].shape[-1] == 1 and state.design[1].shape[-1] <= FUSED_PARAMETERS:
            return self._fused(tile, state, model)
        q, r, w = _whitened(tile, state, model)
        inflation, flawed = self._inflation(w * (q * q).sum(-1), model)
        scores = _scores(q, w[..., None] * r)
        flaws = jnp.broadcast_to(flawed.sum(1, keepdims=True), (len(r), r.shape[-1]))
        return Meat(_outer_sums(scores * inflation[..., None, None], scores), flaws)

    def _fused(self, tile: Rows, state: State, model: Model) -> Meat:
        (Z, Y, w), T, coef = _centred(tile, state, model), state.design[1], state.targets[2]
        design, m = [1] * model.intercept + columns(Z), T.shape[-1]
        q = [sum(design[i] * T[..., i, j] for i in range(j + 1)) for j in range(m)]
        r = Y[..., 0] - sum(z * coef[..., j] for j, z in enumerate(columns(Z)))
        inflation, flawed = self._inflation(w * sum(part * part for part in q), model)
        scores = [w * r * part for part in q]
        terms = {(i, j): inflation * scores[i] * scores[j] for i in range(m) for j in range(i, m)}
        flaws, *totals = fused_sums([flawed, *terms.values()])
        sums = dict(zip(terms, totals))
        matrix = jnp.stack([sums[min(i, j), max(i, j)] for i in range(m) for j in range(m)], -1)
        return Meat(matrix.reshape(-1, 1, m, m), flaws[:, None])

    def _inflation(self, leverage: Array, model: Model) -> tuple[Array, Array]:
        """And 1 for a row that is fitted by itself alone, whose residual says nothing about its variance."""
        if self.power == 0:
            return jnp.ones_like(leverage), jnp.zeros_like(leverage)
        alone = leverage >= full_leverage(float(np.finfo(FLOAT32 if model.work == FLOAT32 else model.result).eps))
        return 1 / (1 - jnp.where(alone, 0, leverage)) ** self.power, alone.astype(leverage.dtype)


def _in_line(layout: Open, state: State, model: Model) -> tuple[Array, Array, Array]:
    """The scores, and for the rows of all tiles end to end, whether each is used and the fit that it belongs to."""
    q, r, w = _whitened(layout.tile, layout.spread(state), model)
    owner = layout.spread(jnp.arange(layout.fits, dtype=jnp.int32))
    return _scores(q, w[..., None] * r), (w != 0).ravel(), jnp.repeat(owner, w.shape[1])


def _clustered(layout: Open, state: State, model: Model) -> Meat:
    scores, used, owner = _in_line(layout, state, model)
    ids, slot = layout.tiles(layout.labels).ravel(), jnp.arange(len(used), dtype=jnp.int32)
    unlabelled = used & ((ids != ids) | (ids == UNLABELLED if ids.dtype == np.int32 else False))
    # Sorting by owner first keeps each fit in its own tiles. A cluster is added up in the first slot of its run.
    _, ids, order = lax.sort((owner, ids, slot), num_keys=2, is_stable=False)
    starts = (ids != jnp.roll(ids, 1)) | (owner != jnp.roll(owner, 1))
    home = jnp.zeros_like(slot).at[order].set(lax.cummax(jnp.where(starts, slot, 0)), unique_indices=True)
    totals = jax.ops.segment_sum(scores.reshape(len(slot), -1), home, len(slot)).reshape(scores.shape)
    occupied = jax.ops.segment_sum(used.astype(jnp.int32), home, len(slot)) > 0
    return layout.reduce(Meat(_outer_sums(totals, totals), _count(unlabelled, scores), _count(occupied, scores)))


def _count(flags: Array, scores: Array) -> Array:
    """(tiles, 1), from flags for the rows of all tiles end to end."""
    return flags.reshape(scores.shape[:2]).sum(1, keepdims=True, dtype=jnp.int32)


@dataclasses.dataclass(frozen=True)
class _Serial:
    lags: int

    def __call__(self, layout: Open, state: State, model: Model) -> Meat:
        (scores, used, owner), periods = _in_line(layout, state, model), layout.labels
        flat = scores.reshape(len(used), -1)
        # Close the gaps that rows which do not exist would leave.
        opens = used if periods is None else _opens_period(used, owner, layout.tiles(periods).ravel())
        place = jnp.where(used, jnp.cumsum(opens, dtype=jnp.int32) - 1, len(used))
        totals = jnp.zeros_like(flat).at[place].add(flat, mode="drop")
        owner = jnp.zeros_like(owner).at[place].set(owner, mode="drop")
        past = (_bartlett(totals, owner, self.lags + 1) - totals / 2).at[place].get(mode="fill", fill_value=0)
        half = _outer_sums(scores, past.reshape(scores.shape))
        count = None if periods is None else _count(opens, scores)
        return layout.reduce(Meat(half + half.mT, jnp.zeros_like(half[..., 0, 0]), periods=count))


def _opens_period(used: Array, owner: Array, periods: Array) -> Array:
    """Whether each row is the first of its period that its fit uses."""
    slot = jnp.arange(len(used), dtype=jnp.int32)
    before = jnp.where(slot > 0, jnp.roll(lax.cummax(jnp.where(used, slot, -1)), 1), -1)
    return used & ((before < 0) | (owner != owner[before]) | (periods != periods[before]))


def _bartlett(scores: Array, owner: Array, width: int) -> Array:
    """Σ (1 − l/width)·scores[i − l] over 0 ≤ l < width within each owner, in log(width) steps and no subtraction."""

    def earlier(values: Array, lag: int) -> Array:
        if lag >= len(values):
            return jnp.zeros_like(values)
        same = (owner[lag:] == owner[:-lag])[:, None]
        return jnp.pad(jnp.where(same, values[:-lag], 0), ((lag, 0), (0, 0)))

    # Over the last `span` rows, `box` has weights of 1 and `ramp` has span − l.
    box, ramp, span = scores, scores, 1
    for bit in f"{width:b}"[1:]:
        box, ramp, span = box + earlier(box, span), ramp + float(span) * box + earlier(ramp, span), 2 * span
        if bit == "1":
            box = box + earlier(scores, span)
            ramp, span = ramp + box, span + 1
        box, ramp = lax.optimization_barrier((box, ramp))  # fused, each step would compute the one before it twice
    return ramp / float(width)
