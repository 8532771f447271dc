"""The meat of errors that allow for serial correlation. Rows that do not exist leave no gap."""

import dataclasses
import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq._engine.in_line import LongFit
from jaxlsq._engine.job import Job
from jaxlsq._inference.scores import GENERAL, Meat, all_tiles, count_by_tile, outer_sums
from jaxlsq._input.row_weights import weigh
from jaxlsq._input.types import Array, Model
from jaxlsq._kernels.workers import in_parallel
from jaxlsq._layouts.layout import State
from jaxlsq._layouts.tiled import Open


def job(lags: int) -> Job:
    kernel = _Serial(lags)
    return Job(kernel, rule="open", reads="line", general=GENERAL, by_stretches=kernel.by_stretches)


@dataclasses.dataclass(frozen=True)
class _Serial:
    lags: int

    def __call__(self, layout: Open, state: State, model: Model) -> Meat:
        rows, periods = all_tiles(layout, state, model), layout.labels
        scores, used = rows.scores(), (rows.weights != 0).ravel()
        owner = jnp.repeat(layout.spread(jnp.arange(layout.fits, dtype=jnp.int32)), scores.shape[1])
        flat = scores.reshape(len(used), -1)
        opens = used if periods is None else _opens_period(used, owner, layout.tiles(periods).ravel())
        place = jnp.where(used, jnp.cumsum(opens, dtype=jnp.int32) - 1, len(used))
        totals = jnp.zeros_like(flat).at[place].add(flat, mode="drop")
        owner = jnp.zeros_like(owner).at[place].set(owner, mode="drop")
        if rows.counts is None or periods is not None:
            past = _bartlett(totals, owner, self.lags + 1) - totals / 2
        else:
            counts = jnp.ones_like(totals[:, 0]).at[place].set(rows.counts.ravel(), mode="drop")
            past = _bartlett_of_runs(totals, owner, counts[:, None], self.lags + 1)
        half = outer_sums(scores, past.at[place].get(mode="fill", fill_value=0).reshape(scores.shape))
        count = None if periods is None else count_by_tile(opens, scores)
        return layout.reduce(Meat(half + half.mT, jnp.zeros_like(half[..., 0, 0]), periods=count))

    def by_stretches(self, fit: LongFit) -> Meat:
        """Each stretch is read with the periods that its lags reach back to, and their own meat is then taken off."""
        weights, n = weigh(fit.problem).weights, fit.problem.sizes[0]
        used = None if weights is None or (weights != 0).all() or not weights.any() else np.flatnonzero(weights)
        n, opens = n if used is None else len(used), None
        if fit.labels is not None:
            periods = fit.labels if used is None else fit.labels[used]
            opens = np.concatenate([[0], np.flatnonzero(periods[1:] != periods[:-1]) + 1, [n]])

        reads, start = list[tuple[int, int, int]](), 0
        while start < n:
            first = start - self.lags if opens is None else opens[max(int(opens.searchsorted(start)) - self.lags, 0)]
            first = max(first, 0)
            stop = min(max(first + fit.stretch, 2 * start - first), n)
            stop = stop if opens is None else opens[np.searchsorted(opens, stop)]
            reads, start = [*reads, (first, stop, 1), *[(first, start, -1)] * int(first < start)], stop

        def read(what: tuple[int, int, int]) -> Meat:
            meat = fit.read(self, slice(*what[:2]) if used is None else used[slice(*what[:2])], brief=what[2] < 0)
            return jax.tree.map(lambda leaf: what[2] * leaf, meat._replace(matrix=meat.matrix.astype(float)))

        return functools.reduce(functools.partial(jax.tree.map, operator.add), in_parallel(read, reads))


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


def _bartlett_of_runs(scores: Array, owner: Array, counts: Array, width: int) -> Array:
    """`_bartlett` less half the scores, where each row stands for a run of `counts` copies that share its score.

    A pair of runs gets the mean of the weights of all pairs of their copies.
    """
    size, slot = float(width), jnp.arange(len(owner), dtype=jnp.int32)

    def beyond(distance: Array) -> Array:
        """The weights of all pairs between two endless runs, whose nearest copies are so far apart."""
        reach = jnp.maximum(size - distance, 0)
        return reach * (reach + 1) * (reach + 2) / (6 * size)

    def add_lag(state: tuple[Array, Array], lag: Array) -> tuple[tuple[Array, Array], None]:
        past, nearest = state
        other, same = jnp.roll(counts, lag, 0), (slot >= lag) & (owner == jnp.roll(owner, lag))
        pairs = beyond(nearest) - beyond(nearest + counts) - beyond(nearest + other) + beyond(nearest + counts + other)
        past += jnp.where(same[:, None], pairs / (counts * other) * jnp.roll(scores, lag, 0), 0)
        return (past, nearest + other), None

    last = jnp.minimum(counts, size) - 1
    within = last * (counts - (last + 1) / size * ((counts + size) / 2 - (2 * last + 1) / 6))
    start = (counts / 2 + within) / counts**2 * scores, jnp.ones_like(counts)
    return lax.scan(add_lag, start, jnp.arange(1, min(width, len(owner)), dtype=jnp.int32))[0][0]
