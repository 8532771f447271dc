"""The terms of the primal rule, from a second read of the rows."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxlsq._engine.derivatives import own_rows
from jaxlsq._engine.derivatives.primal import Changes, Held, solution_tangents
from jaxlsq._engine.derivatives.thin_products import gathered, times
from jaxlsq._engine.derivatives.trees import jvp_of, with_tangents
from jaxlsq._engine.devices import map_batch
from jaxlsq._engine.sealed import lenient
from jaxlsq._engine.unsealed import over_batch
from jaxlsq._input.types import Array, Centre, Model, Rows
from jaxlsq._kernels.lanes import einsum
from jaxlsq._kernels.tiles import centred
from jaxlsq._layouts.layout import State, Terms
from jaxlsq._layouts.tiled import Open
from jaxlsq._solve.solution import Solution


def tangents(model: Model, rows: Rows, codes: Array | None, state: State, solution: Solution, moved: Any) -> Solution:
    if not own_rows.suits(model, rows, codes):
        return with_tangents(solution, tangents_of((_member_tangents, model), rows, codes, state, solution, moved))
    # The last batch axis takes the place of that of the groups.
    axis = rows.X[0].ndim - 3
    moved = {i: leaf if i < len(jax.tree.leaves(rows)) else leaf.squeeze(axis + 1) for i, leaf in moved.items()}
    state, by_target = jax.tree.map(lambda leaf: leaf.squeeze(axis + 1), (state, solution))
    found = _own_rows_tangents(model, rows, state, by_target, moved)
    return with_tangents(solution, {name: jnp.expand_dims(leaf, axis + 1) for name, leaf in found.items()})


@lenient
def _own_rows_tangents(model: Model, rows: Rows, *others: Any) -> dict[str, Array]:
    return map_batch(functools.partial(_from_terms, model, own_rows.terms), rows.X[0].ndim - 3, rows, *others)


@lenient
def tangents_of(options: tuple[Any, Model], *arguments: Any) -> Any:
    """Apply a rule for one member of the batch to all; `arguments` are those of `over_batch`."""
    rule, model = options
    return over_batch(functools.partial(rule, model), model, *arguments)


def _member_tangents(model: Model, layout: Open, *others: Any) -> dict[str, Array]:
    return _from_terms(model, lambda rows, *state: layout.over(rows).sum(_terms, *state), layout.rows, *others)


def _from_terms(
    model: Model, summed: Terms, rows: Rows, given: State, solution: Solution, moved: dict[int, Array]
) -> dict[str, Array]:
    held, centre = Held.of(solution, model.intercept), Centre(solution.centre[:, 0], solution.y_centre)

    def residual_sums(rows: Rows) -> Changes:
        gradient, sse, identity, weight, y_sum, y_squares = summed(rows, (centre, held), model)
        sst = y_squares - y_sum**2 / jnp.where(weight > 0, weight, 1) if model.intercept else y_squares
        return Changes(gradient, sse, identity, sst)

    # The penalty is the first leaf after those of the rows.
    penalty = len(jax.tree.leaves(rows))
    sums, changes = jvp_of(residual_sums, rows, {i: leaf for i, leaf in moved.items() if i < penalty})
    ridge = given.design.ridge
    ridge, d_ridge = jax.tree.map(lambda leaf: leaf[:, 0], (ridge, None if ridge is None else moved.get(penalty)))
    return solution_tangents(solution, held, changes, sums.sst, ridge, d_ridge, model.unpenalised)


def _terms(tile: Rows, state: tuple[Centre, Held], model: Model) -> tuple[Array, ...]:
    centre, (level, coef, T, solved) = state
    # The rows of a bad fit are replaced before any arithmetic, since 0 × NaN would spoil every shared gradient.
    present = solved.any(1, keepdims=True) & (True if tile.present is None else tile.present)
    Z, Y, w = centred(tile._replace(present=present), centre, model)
    Y, w = jnp.where(solved[:, None], Y, 0), w[..., None]
    r = Y - level[:, None] - times(Z, coef)
    wr, first = w * r, int(model.intercept)
    gradient = gathered(wr, Z)
    Q = einsum("tni,tij->tnj", Z, T[:, first:])
    if model.intercept:
        gradient, Q = jnp.concatenate([wr.sum(1)[..., None], gradient], -1), Q + T[:, :1]
    return gradient, (wr * r).sum(1), einsum("tni,tnj->tij", w * Q, Q), w.sum(1), (w * Y).sum(1), (w * Y * Y).sum(1)
