"""The meat of errors by cluster."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq._engine.blocks import slices
from jaxlsq._engine.in_line import LongFit
from jaxlsq._engine.job import Job
from jaxlsq._inference.scores import GENERAL, Meat, all_tiles, count_by_tile, outer_sums
from jaxlsq._input.types import Array, Model
from jaxlsq._kernels.workers import in_parallel
from jaxlsq._layouts import cells
from jaxlsq._layouts.layout import State
from jaxlsq._layouts.tiled import Open

# The stretches of a long fit that are read at once. Their scores are then added in order, whatever the threads did.
STRETCHES = 8


def _whole_fits(layout: Open, state: State, model: Model) -> Meat:
    rows, ids = all_tiles(layout, state, model), layout.tiles(layout.labels).ravel()
    scores, used, slot = rows.scores(), (rows.weights != 0).ravel(), jnp.arange(len(ids), dtype=jnp.int32)
    # A cluster is added up in the slot of its first row, which lies in its own fit's tiles.
    cell = jnp.where(used & (ids >= 0), ids, len(slot))
    home = (
        jnp.full_like(slot, len(slot)).at[cell].min(slot, mode="drop").at[cell].get(mode="fill", fill_value=len(slot))
    )
    totals = jax.ops.segment_sum(scores.reshape(len(slot), -1), home, len(slot)).reshape(scores.shape)
    counts = (count_by_tile(flags, scores) for flags in (used & (ids < 0), home == slot))
    return layout.reduce(Meat(outer_sums(totals, totals), *counts))


def _scores(layout: Open, state: State, model: Model) -> tuple[Array, Array]:
    """(1, k, m, n), and (1, n) flags for the rows that are used."""
    rows = all_tiles(layout, state, model)
    return jnp.moveaxis(rows.scores(), 1, -1), rows.weights != 0


def _by_stretches(fit: LongFit) -> Meat:
    ids, owner, _ = cells.on_host(None, fit.labels, 1)
    (_, k), m, spare = fit.state.targets[0].shape, fit.state.design[1].shape[-1], len(owner)
    totals, occupied = np.zeros((k * m, spare + 1)), np.zeros(spare + 1, bool)
    parts = [part for (part,) in slices(len(ids), fit.stretch)]

    def read(part: slice) -> tuple[Array, Array]:
        scores, used = fit.read(_scores, part, labelled=False)
        cell, used = np.where(ids[part] < 0, np.intp(spare), ids[part]), used[0, : part.stop - part.start]
        occupied[cell if used.all() else cell[used]] = True
        return cell, scores.reshape(k * m, -1)[:, : len(cell)].astype(float, copy=False)

    for (some,) in slices(len(parts), STRETCHES):
        for cell, scores in in_parallel(read, parts[some]):
            for total, column in zip(totals, scores):
                np.add.at(total, cell, column)
    totals = totals[:, :spare].reshape(1, k, m, spare)
    flaws, clusters = (np.full((1, 1), count, np.int32) for count in (occupied[spare], occupied[:spare].sum()))
    return Meat(totals @ totals.mT, flaws, clusters)


JOB = Job(_whole_fits, rule="open", reads="line", general=GENERAL, by_stretches=_by_stretches)
