"""A layout spreads per-fit state to tiles of rows, and reduces sums over tiles to fits."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jaxlsq._reduce import short_sums
from jaxlsq._reduce.ordering import locate_tiles, running_total
from jaxlsq._reduce.plan import Plan
from jaxlsq._rows.types import Array, Model, Rows

# Maps tiles (tiles, n, ...) and their fits' state (tiles, ...) to a pytree of sums (tiles, ...).
Terms: TypeAlias = Callable[[Rows, Any, Model], Any]
# Maps a layout and a pytree (fits, ...) to another such pytree.
Kernel: TypeAlias = Callable[[Any, Any, Model], Any]


class Layout(abc.ABC):
    """The rows of a set of fits."""

    complete = True  # all of them are on this device

    @abc.abstractmethod
    def sum(self, terms: Terms, state: Any, model: Model) -> Any:
        """`terms` added up over the tiles of each fit."""

    @abc.abstractmethod
    def sample(self) -> list[Rows]:
        """The first, middle and last row of each fit, usable or not."""

    @abc.abstractmethod
    def depth(self) -> Array:
        """(fits,): the longest chain of additions in `sum`, which sets its rounding error."""

    def repeat(self, unfinished: Callable[[Any], Array], step: Callable[[Any], Any], state: Any) -> Any:
        """A loop whose step may call `sum`."""
        return lax.while_loop(unfinished, step, state)


@dataclasses.dataclass
class Whole(Layout):
    """All the rows of each fit are at hand, as one tile."""

    tile: Rows
    samples: list[Rows]

    def sum(self, terms: Terms, state: Any, model: Model) -> Any:
        return sum_whole(terms, self.tile, state, model)

    def sample(self) -> list[Rows]:
        return self.samples

    def depth(self) -> Array:
        fits, rows, _ = self.tile.y[0].shape
        return jnp.full(fits, short_sums.depth(rows), jnp.int32)


@dataclasses.dataclass
class Tiled(Layout):
    """Each fit is cut into tiles of `length` rows, so the work follows the rows however they are spread."""

    fetch: Callable[[Array, Array], Rows]  # from the owners of tiles and their first positions
    samples: list[Rows]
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
            sums = terms(self.fetch(owner, position), jax.tree.map(lambda leaf: leaf[owner], state), model)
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
        return self.samples

    def depth(self) -> Array:
        tiles, in_tile = self._tiles(), jnp.minimum(self.count, self.length)
        if self.plan.in_pairs:  # a tree within each step, and the rounding of two additions for all the steps
            return in_tile + (32 - lax.clz(tiles)) + 2
        return in_tile + jnp.minimum(tiles, self.per_step) + tiles // self.per_step

    def _tiles(self) -> Array:
        return (self.count + (self.length - 1)) // self.length


@dataclasses.dataclass
class Sharded(Layout):
    """Each device holds some rows of every fit. They exchange sums and nothing else."""

    local: Layout
    axes: tuple[tuple[str, int], ...]
    complete = False

    def sum(self, terms: Terms, state: Any, model: Model) -> Any:
        return lax.psum(self.local.sum(terms, state, model), tuple(dict(self.axes)))

    def sample(self) -> list[Rows]:
        return self.local.sample()

    def depth(self) -> Array:
        return lax.pmax(self.local.depth(), tuple(dict(self.axes))) + sum(size for _, size in self.axes)


def sum_whole(terms: Terms, tile: Rows, state: Any, model: Model) -> Any:
    """`terms` of fits that are one tile each, however long."""
    fits, rows, _ = tile.y[0].shape
    if rows > short_sums.LONGEST_CHAIN and tile.present is None:  # so that padding is marked as absent
        tile = tile._replace(present=jnp.ones_like(tile.y[0][..., 0], bool))

    def of_pieces(pieces: Rows) -> Any:
        each = len(pieces.y[0]) // fits
        return terms(pieces, state if each == 1 else jax.tree.map(lambda leaf: leaf.repeat(each, 0), state), model)

    return short_sums.over_rows(of_pieces, tile)
