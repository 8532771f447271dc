"""A layout in ordinary JAX operations, for sums that are to be differentiated."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxlsq._reduce.layouts import Terms, sum_whole
from jaxlsq._reduce.ordering import find_segments, locate_tiles, running_total
from jaxlsq._reduce.plan import Plan, group_tile
from jaxlsq._reduce.short_sums import add_in_runs
from jaxlsq._rows.types import FLOAT32, Array, Model, Rows
from jaxlsq._run.devices import map_batch
from jaxlsq._run.sealed import sealed


class TileTable(NamedTuple):
    """All the tiles of grouped rows, in order of group and then of row."""

    rows: Array  # (tiles, length)
    present: Array  # (tiles, length)
    owner: Array  # (tiles,)


class Open(NamedTuple):
    """The fits of one member of the batch: its groups, or without a table the member itself."""

    table: TileTable | None
    fits: int

    def tiles(self, rows: Any) -> Any:
        """A pytree of arrays (n, ...) as (tiles, length, ...). Padding repeats some row."""
        index = None if self.table is None else self.table.rows
        return jax.tree.map(lambda leaf: leaf[None] if index is None else leaf.at[index].get(mode="clip"), rows)

    def tile_rows(self, rows: Rows) -> Rows:
        return self.tiles(rows)._replace(present=None if self.table is None else self.table.present)

    def spread(self, state: Any) -> Any:
        """From (fits, ...) to (tiles, ...)."""
        owner = None if self.table is None else self.table.owner
        return state if owner is None else jax.tree.map(lambda leaf: leaf.at[owner].get(mode="clip"), state)

    def reduce(self, sums: Any) -> Any:
        """From (tiles, ...) to (fits, ...)."""
        return sums if self.table is None else add_in_runs(sums, self.table.owner, self.fits)

    def sum(self, terms: Terms, rows: Rows, state: Any, model: Model) -> Any:
        if self.table is None and FLOAT32 in (model.result, model.work):  # float64 has digits to spare for a long chain
            return sum_whole(terms, self.tile_rows(rows), state, model)
        return self.reduce(terms(self.tile_rows(rows), self.spread(state), model))


def over_batch(function: Callable[..., Any], model: Model, rows: Rows, codes: Array | None, *others: Any) -> Any:
    """Map `function(layout, rows, *others)` over the batch axes, which every array has and which broadcast."""
    n, p = rows.X[0].shape[-2:]
    table = None
    if codes is not None and model.num_groups is not None:
        length = group_tile(n, model.num_groups, p + 1)
        table = sealed(_tile_table, (model.num_groups, length), codes, batch=codes.ndim - 1)

    def member(table: TileTable | None, *arguments: Any) -> Any:
        return function(Open(table, model.num_groups or 1), *arguments)

    return map_batch(member, rows.X[0].ndim - 2, table, rows, *others)


def _tile_table(plan: Plan, options: tuple[int, int], codes: Array) -> TileTable:
    groups, length = options
    n = codes.shape[-1]
    most = min(n, math.ceil(n / length) + groups)

    def table(start: Array, count: Array, order: Array) -> TileTable:
        ends = running_total((count + (length - 1)) // length, plan)
        owner, first = locate_tiles(jnp.arange(most, dtype=jnp.int32), ends, length)
        position = first[:, None] + jnp.arange(length, dtype=jnp.int32)
        return TileTable(order.at[start[owner, None] + position].get(mode="clip"), position < count[owner, None], owner)

    return functools.reduce(lambda f, _: jax.vmap(f), codes.shape[:-1], table)(*find_segments(plan, groups, codes))
