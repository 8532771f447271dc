"""Which kernels solve a call: those for targets that share their rows, or those for targets that miss their own.

Targets that miss different rows of one design still share its products. A matmul with their masks gives every Gram
matrix, about one centre for all. That centre may suit a target badly, and a bad row spoils the whole matmul, so any
target that does not come out OK starts again alone.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq._reduce.layouts import Layout
from jaxlsq._reduce.tiles import (
    THIN,
    Sums,
    centred,
    centred_targets,
    column_sums,
    einsum,
    sums_by_target,
    target_terms,
    weighted_design,
)
from jaxlsq._rows.types import Array, Centre, Model, Rows
from jaxlsq._solve.first_pass import first_pass, solve_sums, storable
from jaxlsq._solve.promise import promise_for
from jaxlsq._solve.repair import repair
from jaxlsq._solve.solution import Solution, Status

# Fewer targets than this do not repay forming the products of every two columns.
MANY_TARGETS = 32


class Passes(NamedTuple):
    first: Callable[[Layout, Array | None, Model], Solution]
    # For the targets that `first` left ILL_CONDITIONED, one each. Its state is their solution and ridge.
    again: Callable[[Layout, tuple[Solution, Array | None], Model], Solution]
    changed: tuple[str, ...]  # the fields that `again` may change


def suits_own_rows(p: int, k: int) -> bool:
    return p < THIN and k >= MANY_TARGETS


def _repair(layout: Layout, state: tuple[Solution, Array | None], model: Model) -> Solution:
    return repair(layout, *state, model)


def _start_again(layout: Layout, state: tuple[Solution, Array | None], model: Model) -> Solution:
    first = first_pass(layout, state[1], model)

    def pick(repaired: Array, kept: Array) -> Array:
        short = jnp.expand_dims(first.status == Status.ILL_CONDITIONED, range(2, kept.ndim))
        return jnp.where(short, repaired, kept)

    return jax.tree.map(pick, repair(layout, first, state[1], model), first)


def _first_pass_by_target(layout: Layout, ridge: Array | None, model: Model) -> Solution:
    row = layout.sample()[0]
    centre = Centre(*(jnp.zeros_like(words[0][:, 0], model.work) for words in (row.X, row.y)))
    fits, k = centre.y.shape
    if model.intercept:
        x, y = map(jnp.asarray, layout.sum(_first_moments, centre, model))  # NumPy would warn of an empty target
        centre = Centre(storable(x[:, 1:] / x[:, :1], model), storable(y[:, 1] / y[:, 0], model))
    sums = jax.tree.map(lambda leaf: leaf.reshape(fits * k, *leaf.shape[2:]), layout.sum(_products, centre, model))
    x, ridge, depth = jax.tree.map(lambda leaf: jnp.repeat(leaf, k, 0), (centre.X, ridge, layout.depth()))
    solution = solve_sums(sums, Centre(x, centre.y.reshape(-1, 1)), ridge, depth, model, promise_for(model))
    settled = (solution.status == Status.OK) | (solution.status == Status.TOO_FEW_ROWS)
    solution = solution._replace(status=jnp.where(settled, solution.status, np.int8(Status.ILL_CONDITIONED)))
    return jax.tree.map(lambda leaf: leaf.reshape(fits, k, *leaf.shape[2:]), solution)


def _design(tile: Rows, centre: Centre, model: Model) -> tuple[Array, Array]:
    """X − centre and the weights, in the rows that exist whatever y holds."""
    blank = tile._replace(y=(jnp.zeros_like(tile.y[0][..., :1]),))
    Z, _, w = centred(blank, Centre(centre.X, centre.y[:, :1]), model)
    return Z, w


def _first_moments(tile: Rows, origin: Centre, model: Model) -> tuple[Array, Array]:
    """The weighted sums of [1, X], and (tiles, 2, k) of 1 and y."""

    def terms(factors: list[Array], y: Array) -> list[Array]:
        keep = (factors[0] != 0) & ~jnp.isnan(y)
        return [jnp.where(keep, factors[0], 0), jnp.where(keep, factors[0] * y, 0)]

    Z, w = _design(tile, origin, model)
    of_y = sums_by_target(terms, weighted_design(Z, w)[:, :1], tile.y[0].astype(w.dtype))
    return column_sums(w[..., None], w[..., None] * Z), of_y


def _products(tile: Rows, centre: Centre, model: Model) -> Sums:
    """The sums of each target, (tiles, k, ...)."""

    def terms(factors: list[Array], y: Array) -> list[Array]:
        return target_terms(factors, jnp.where((factors[0] != 0) & ~jnp.isnan(y), y, 0))

    (Z, w), present = _design(tile, centre, model), ~jnp.isnan(tile.y[0])
    design, m = weighted_design(Z, w), Z.shape[-1] + 1
    pairs = [design, *(design[:, i:] * Z[:, None, :, i - 1] for i in range(1, m)), (w != 0).astype(w.dtype)[:, None]]
    masked = einsum("tqn,tnk->tqk", jnp.concatenate(pairs, 1), present.astype(w.dtype))
    of_y, place = sums_by_target(terms, design, centred_targets(tile, centre)), np.zeros((m, m), int)
    place[np.triu_indices(m)] = np.arange(m * (m + 1) // 2)
    entries = [[*(masked[:, q] for q in row), of_y[:, i]] for i, row in enumerate(np.maximum(place, place.T))]
    products = jnp.moveaxis(jnp.stack([jnp.stack(row) for row in entries]), (0, 1), (2, 3))
    return Sums(masked[:, -1].astype(jnp.int32), products, of_y[:, -1, :, None])


SHARED_ROWS = Passes(first_pass, _repair, ("params", "level", "sse", "r2", "status", "factor", "rank"))
OWN_ROWS = Passes(_first_pass_by_target, _start_again, (*SHARED_ROWS.changed, "centre", "y_centre"))
