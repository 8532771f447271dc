"""The layouts of rows on one device. A tile is up to a fixed number of rows of one fit."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxlsq._input.types import FLOAT32, Array, Model, Rows
from jaxlsq._kernels import cpu_products, short_sums
from jaxlsq._kernels.plan import Plan
from jaxlsq._kernels.sums import Sums
from jaxlsq._layouts.layout import Layout, Solvable, Terms
from jaxlsq._layouts.ordering import locate_tiles, running_total


@dataclasses.dataclass
class Whole(Solvable):
    """All the rows of each fit are at hand, as one tile."""

    fetch: Callable[[Any, Any, int], Rows]  # as for `Tiled`
    count: Any  # of rows: (fits,), or one number for all
    length: int

    @property
    def tile(self) -> Rows:
        return self.fetch(..., 0, self.length)

    def sum(self, terms: Terms, state: Any, model: Model) -> Any:
        return sum_whole(terms, self.tile, state, model)

    def sample(self) -> list[Rows]:
        # They are sliced apart from the tile, which XLA would otherwise copy for its two readers.
        return [self.fetch(..., row, 1) for row in (0, self.count // 2, self.count - 1)]

    def depth(self) -> Array:
        return jnp.full(len(self.tile.y[0]), short_sums.depth(self.length), jnp.int32)


@dataclasses.dataclass
class Tiled(Solvable):
    """Each fit is cut into tiles of `length` rows, so the work follows the rows however they are spread."""

    fetch: Callable[[Any, Any, int], Rows]  # from the owners of tiles, their first positions and their length
    count: Array  # (fits,) rows
    length: int
    per_step: int
    plan: Plan

    def sum(self, terms: Terms, state: Any, model: Model) -> Any:
        tiles = self._tiles()
        ends = running_total(tiles, self.plan)

        @jax.jit  # traced once, for its shapes and for the loop
        def part(first: Array) -> Any:
            owner, position = locate_tiles(first + jnp.arange(self.per_step, dtype=jnp.int32), ends, self.length)
            sums = terms(self.fetch(owner, position, self.length), jax.tree.map(lambda leaf: leaf[owner], state), model)
            if not self.plan.in_pairs:
                return short_sums.add_in_turn(sums, owner, len(ends))
            start, stop = (jnp.clip(bound - first, 0, self.per_step) for bound in (ends - tiles, ends))
            return short_sums.add_in_pairs(sums, owner, start, stop)

        def step(carry: tuple[Array, Any, Any]) -> tuple[Array, Any, Any]:
            first, total, lost = carry
            if lost is None:
                return first + self.per_step, jax.tree.map(jnp.add, total, part(first)), None
            return first + self.per_step, *short_sums.add_compensated(total, lost, part(first))

        zeros = jax.tree.map(jnp.zeros_like, part.eval_shape(jnp.int32(0)))
        start = jnp.int32(0), zeros, zeros if self.plan.in_pairs else None
        return lax.while_loop(lambda carry: carry[0] < ends[-1], step, start)[1]

    def sample(self) -> list[Rows]:
        return [self.fetch(..., row, 1) for row in (0, self.count // 2, self.count - 1)]

    def depth(self) -> Array:
        tiles, in_tile = self._tiles(), jnp.minimum(self.count, self.length)
        if self.plan.in_pairs:  # a tree within each step, and the rounding of two additions for all the steps
            return in_tile + (32 - lax.clz(tiles)) + 2
        return in_tile + jnp.minimum(tiles, self.per_step) + tiles // self.per_step

    def _tiles(self) -> Array:
        return (self.count + (self.length - 1)) // self.length


@dataclasses.dataclass
class InPlace(Solvable):
    """`tiles`, whose products a CPU forms in native loops, from the rows where they lie."""

    tiles: Solvable
    fits: cpu_products.Ragged
    # For groups whose order only the running program knows. Rows out of order are gathered into tiles.
    is_sorted: Array | None = None

    def sum(self, terms: Terms, state: Any, model: Model) -> Any:
        return self.tiles.sum(terms, state, model)

    def sample(self) -> list[Rows]:
        return self.tiles.sample()

    def depth(self) -> Array:
        return self.tiles.depth()

    def products(self, centre: Array | None, model: Model) -> Sums:
        in_place = functools.partial(cpu_products.products, self.fits, centre, model)
        if self.is_sorted is None:
            return in_place()
        return lax.cond(self.is_sorted, in_place, lambda: self.tiles.products(centre, model))


class TileTable(NamedTuple):
    """All the tiles of grouped rows, in order of group and then of row."""

    rows: Array  # (tiles, length)
    present: Array  # (tiles, length)
    owner: Array  # (tiles,)


@dataclasses.dataclass
class Open(Layout):
    """All tiles at once, in operations that JAX can differentiate: of groups, or without a table of one fit."""

    rows: Rows  # (n, ...)
    table: TileTable | None
    fits: int
    labels: Array | None = None  # (n,): each row's cell, which is below n; negative if it has none

    def over(self, rows: Rows) -> Open:
        return dataclasses.replace(self, rows=rows)

    def tiles(self, rows: Any) -> Any:
        """A pytree of arrays (n, ...) as (tiles, length, ...). Padding repeats some row."""
        index = None if self.table is None else self.table.rows
        return jax.tree.map(lambda leaf: leaf[None] if index is None else leaf.at[index].get(mode="clip"), rows)

    @property
    def tile(self) -> Rows:
        return self.tiles(self.rows)._replace(present=None if self.table is None else self.table.present)

    def spread(self, state: Any) -> Any:
        """From (fits, ...) to (tiles, ...)."""
        owner = None if self.table is None else self.table.owner
        return state if owner is None else jax.tree.map(lambda leaf: leaf.at[owner].get(mode="clip"), state)

    def reduce(self, sums: Any) -> Any:
        """From (tiles, ...) to (fits, ...)."""
        return sums if self.table is None else short_sums.add_in_runs(sums, self.table.owner, self.fits)

    def sum(self, terms: Terms, state: Any, model: Model) -> Any:
        if self.table is None and FLOAT32 in (model.result, model.work):  # float64 has digits to spare for a long chain
            return sum_whole(terms, self.tile, state, model)
        return self.reduce(terms(self.tile, self.spread(state), model))


def sum_whole(terms: Terms, tile: Rows, state: Any, model: Model) -> Any:
    """`terms` of fits that are one tile each, however long."""
    fits, rows, _ = tile.y[0].shape
    if rows > short_sums.LONGEST_CHAIN and tile.present is None:  # so that padding is marked as absent
        tile = tile._replace(present=jnp.ones_like(tile.y[0][..., 0], bool))

    def of_pieces(pieces: Rows) -> Any:
        each = len(pieces.y[0]) // fits
        return terms(pieces, state if each == 1 else jax.tree.map(lambda leaf: leaf.repeat(each, 0), state), model)

    return short_sums.over_rows(of_pieces, tile)
