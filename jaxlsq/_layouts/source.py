"""Rows on the device, from which any set of fits can be laid out without copying them."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq._input.types import Array, Rows
from jaxlsq._kernels.cpu_products import Ragged
from jaxlsq._kernels.native import cut, stored
from jaxlsq._kernels.plan import Plan
from jaxlsq._layouts.layout import Sharded, Solvable
from jaxlsq._layouts.ordering import Segments
from jaxlsq._layouts.tiled import InPlace, Tiled, Whole


class Choice(NamedTuple):
    """Some fits, and `targets` neighbouring columns of y for each."""

    fits: Array  # (size,) flat indices, or a scalar: the first of `size` neighbours
    size: int
    first_target: Array  # a scalar, or (size,)
    targets: int

    def indices(self) -> Array:
        return self.fits if self.fits.ndim else self.fits + jnp.arange(self.size, dtype=jnp.int32)


class Strip(NamedTuple):
    """Neighbouring columns that start somewhere in a flat array. XLA reads them in place, in either order."""

    flat: Array
    offset: Array
    columns: int
    by_column: bool  # and then they start at the beginning


@dataclasses.dataclass
class Strips:
    """A matrix of strips side by side, as the columns of a frame are."""

    parts: list[Strip]
    rows: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, sum(strip.columns for strip in self.parts)

    def run(self, row: Array, length: int) -> Array:
        """(length, columns), from `row` on."""

        def of(flat: Array, offset: Array, columns: int, by_column: bool) -> Array:
            if by_column:
                return _slice(flat.reshape(columns, self.rows), (jnp.int32(0), row), (columns, length)).T
            return _slice(flat, (offset + row * columns,), (length * columns,)).reshape(length, columns)

        return jnp.concatenate([of(*strip) for strip in self.parts], 1)


@dataclasses.dataclass
class Source:
    """Fits are numbered by member of `batch`, then by group. A stack has no segments and one fit per member."""

    rows: Rows  # of arrays, or of strips with segments but no batch
    segments: Segments | None
    batch: tuple[int, ...]
    length: int  # rows per tile
    single: bool  # no fit is longer than a tile
    plan: Plan

    def __post_init__(self) -> None:
        # Loops close over flat arrays. Given an axis of size 1, XLA may choose another layout and copy all the data.
        self._flat = jax.tree.map(lambda leaf: leaf if isinstance(leaf, Strips) else leaf.ravel(), self.rows)

    @property
    def groups(self) -> int:
        return 1 if self.segments is None else self.segments.start.shape[-1]

    def layout(self, choice: Choice, block: int, live: Array | None = None) -> Solvable:
        """Lay out the chosen fits to be read `block` elements at a time. Fits that are not `live` may be skipped."""
        (n, p), fits = self.rows.X[0].shape[-2:], choice.indices()
        start, count = jnp.zeros_like(fits), jnp.full_like(fits, n)
        if self.segments is not None:
            start, count = self.per_fit(self.segments.start, fits), self.per_fit(self.segments.count, fits)
        if live is not None and not self.single:
            count = jnp.where(live, count, 0)
        layout = self._tiled(choice, start, count, block)
        every_target = choice.targets == self.rows.y[0].shape[-1] and not self.plan.whole
        if every_target and self.plan.reads_in_place(p, choice.targets, not self.single, self.rows.weights is not None):
            longest = self.length if self.single else n
            ragged = Ragged(self._run, fits // self.groups, start, count, n, longest, self.length)
            is_sorted = None if self.segments is None else self.segments.is_sorted
            layout = InPlace(layout, ragged, None if is_sorted is None else is_sorted.all())
        return Sharded(layout, dict(self.plan.row_axes)) if self.plan.row_axes else layout

    def _tiled(self, choice: Choice, start: Array, count: Array, block: int) -> Solvable:
        (n, p), fits = self.rows.X[0].shape[-2:], choice.indices()
        member, target = fits // self.groups, jnp.broadcast_to(choice.first_target, fits.shape)
        if self.segments is None and self.single:
            return Whole(lambda _, row, length: self._same_rows(choice, target, row, length), n, n)

        def fetch(owner: Any, position: Any, length: int) -> Rows:
            first, end = start[owner] + position, start[owner] + count[owner]
            return self._tiles(member[owner], first, end, length, target[owner], choice.targets)

        if self.single:
            return Whole(fetch, count, self.length)
        members = choice.size if self.segments is None else min(choice.size, math.prod(self.batch))
        most_tiles = members * math.ceil(n / self.length) + (0 if self.segments is None else choice.size)
        copies = 1 if self.segments is None or self.segments.order is None else 2  # rows out of order are gathered
        per_step = min(most_tiles, max(1, block // (copies * self.length * (p + choice.targets))))
        return Tiled(fetch, count, self.length, per_step, self.plan)

    def _run(self, member: Array, row: Array, length: int) -> Rows:
        """One tile of whole rows as they lie, which a native call can read."""

        def take(flat: Array, array: Array) -> Array:
            if isinstance(flat, Strips):
                return flat.run(row, length)[None]
            rank = len(self.batch)
            first = _flat_index(member, self.batch, array.shape[:rank]).astype(jnp.int64) * array.shape[rank] + row
            size = math.prod(array.shape[rank + 1 :])
            return cut(flat, first * size, length * size).reshape(1, length, size)

        X, y, weights, _ = jax.tree.map(take, self._flat, self.rows)
        return Rows(X, y, None if weights is None else weights[..., 0])

    def per_fit(self, values: Array | None, fits: Array) -> Array:
        """Pick from `values` (*batch, groups, ...), whose axes may have size 1."""
        if values is None:
            return None
        full = (*self.batch, self.groups)
        return values.reshape(-1, *values.shape[len(full) :])[_flat_index(fits, full, values.shape[: len(full)])]

    def _same_rows(self, choice: Choice, target: Array, row: int, length: int) -> Rows:
        def take(array: Array, column: Array, width: int) -> Array:
            if choice.fits.ndim or array.shape[:-2] != self.batch:
                return self._slices(array, choice.indices(), row, length, column, width)
            flat = array.reshape(math.prod(self.batch), *array.shape[-2:])
            return _slice(flat, (choice.fits, jnp.int32(row), column[0]), (choice.size, length, width))

        return self._gather(take, target, choice.targets)

    def _tiles(self, member: Array, first: Array, end: Array, length: int, target: Array, targets: int) -> Rows:
        # A slice cannot overhang the array, so the last ones start early and mask the rows they gain.
        start = jnp.clip(first, 0, self.rows.X[0].shape[-2] - length)
        position = start[:, None] + jnp.arange(length, dtype=jnp.int32)
        order = None if self.segments is None else self.segments.order

        def take(array: Array, column: Array, width: int) -> Array:
            if order is None:
                return self._slices(array, member, start, length, column, width)
            rows = self._slices(order[..., None], member, start, length, jnp.zeros_like(member), 1)[..., 0]
            gathered = jax.vmap(lambda row: self._slices(array, member, row, 1, column, width)[:, 0], 1, 1)(rows)
            # A CPU waits for many cache misses at once only in a loop that does nothing else.
            return stored(gathered) if self.plan.serial else gathered

        present = (position >= first[:, None]) & (position < end[:, None])
        return self._gather(take, target, targets)._replace(present=present)

    def _gather(self, take: Callable[[Array, Array, int], Array], target: Array, targets: int) -> Rows:
        def restore(flat: Array, shape: tuple[int, ...]) -> Array:
            return flat if isinstance(flat, Strips) else flat.reshape(shape)

        X, y = jax.tree.map(lambda flat, array: restore(flat, array.shape), self._flat[:2], self.rows[:2])
        weights = None if self.rows.weights is None else restore(self._flat.weights, (*self.rows.weights.shape, 1))
        zero = jnp.zeros_like(target)
        return Rows(
            tuple(take(word, zero, word.shape[-1]) for word in X),
            tuple(take(word, target, targets) for word in y),
            None if weights is None else take(weights, zero, 1)[..., 0],
        )

    def _slices(self, array: Array, member: Array, row: Array, length: int, column: Array, width: int) -> Array:
        """(tiles, length, width) out of `array` (*batch, n, columns)."""
        if isinstance(array, Strips):
            return jax.vmap(lambda first: array.run(first, length))(row)
        *batch, n, size = array.shape
        row = _flat_index(member, self.batch, tuple(batch)) * n + row
        flat = array.reshape(math.prod(batch) * n, size)
        if width == size:
            return jax.vmap(lambda i: lax.dynamic_slice_in_dim(flat, i, length, allow_negative_indices=False))(row)
        return jax.vmap(lambda i, j: _slice(flat, (i, j), (length, width)))(row, column)


def _slice(array: Array, start: tuple[Array, ...], size: tuple[int, ...]) -> Array:
    return array if size == array.shape else lax.dynamic_slice(array, start, size, allow_negative_indices=False)


def _flat_index(index: Array, full: tuple[int, ...], shape: tuple[int, ...]) -> Array:
    """Where flat `index` of an array broadcast to `full` lies in the array of `shape` itself."""
    if shape == full:
        return index
    result = jnp.zeros_like(index)
    for axis in np.flatnonzero(np.array(shape) > 1):
        result = result * shape[axis] + index // math.prod(full[axis + 1 :]) % full[axis]
    return result
