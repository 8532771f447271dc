"""The products of the rows on a CPU: one native call over any number of fits, whose bounds are values.

Each step centres a run of rows into scratch, and adds their outer products to a lower triangle that is cut into panels.
A row is a vector, scaled by the root of its weight and padded with ones, whose products are the plain sums.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxlsq._input.types import Array, Centre, Model, Rows
from jaxlsq._kernels.centres import MOST_MOVES, median, moved
from jaxlsq._kernels.native import added, get, loop, native, put, stored
from jaxlsq._kernels.short_sums import add_compensated
from jaxlsq._kernels.sums import Sums
from jaxlsq._kernels.tiles import centred, is_filtered, row_weights, usable

# The floats in a 256-bit and in a 512-bit vector.
SHORT_VECTOR, VECTOR = 4, 8
# Longer rows than this gain more from starting on a cache line than they lose to padding.
WIDE = 40
# Each panel is compiled apart.
MOST_PANELS = 9
# The rows of a run are held in vector registers.
RUN = 16
# A fit of more runs than this is summed in stretches, and those are added with compensation.
STRETCH = 32


@dataclasses.dataclass
class Ragged:
    """Fits whose rows lie in runs that can be read one after another."""

    read: Callable[[Array, Array, int], Rows]  # for a member of the batch, a first row and a length: one tile
    member: Array  # (fits,)
    start: Array  # (fits,) within the member
    count: Array  # (fits,)
    rows: int  # of each member
    longest: int  # no fit has more rows
    typical: int  # about the rows of one fit


def products(fits: Ragged, centre: Array | None, model: Model) -> Sums:
    """The sums about `centre` (fits, p + k), or else about a point near each fit's rows."""
    probe = fits.read(jnp.int32(0), jnp.int32(0), 1)
    p, k = probe.X[0].shape[-1], probe.y[0].shape[-1]
    run = min(RUN if fits.typical > RUN // 2 else RUN // 2, fits.rows)
    kernel = _Kernel(fits, p, p + k, run, is_filtered(probe, model), model)
    # One table in and one out, since reads and writes of large arrays must form a chain.
    table = jnp.stack([fits.member, fits.start, fits.count], 1).astype(model.work)
    table = table if centre is None else jnp.concatenate([table, centre], 1)
    room = jnp.zeros((len(table), kernel.width + 3, kernel.padded), model.work)

    def one(fit: Array, results: Array) -> Array:
        entry = stored(get(table, fit))
        return put(results, kernel.of_fit(entry[:3].astype(jnp.int32), None if centre is None else entry[3:]), fit)

    found, width = native(lambda: loop(0, len(table), one, room)), kernel.width
    lower = found[:, :width, :width]
    full = lower if len(kernel.panels) == 1 else jnp.where(jnp.tri(width, dtype=bool), lower, lower.mT)
    runs = (fits.count + (run - 1)) // run
    return Sums(
        count=found[:, -1, 0].astype(jnp.int32),
        weight=found[:, -1, 1],
        centre=found[:, -2, :width],
        first=found[:, -3, :width],
        second=full[:, :p],
        squares=jnp.stack([lower[:, j, j] for j in range(p, width)], 1),
        depth=jnp.minimum(fits.count, run) + jnp.minimum(runs, STRETCH + 2) + 2 * kernel.filtered,
    )


def _in_two_chains(terms: Iterable[Array]) -> Array:
    """Each addition of a chain waits for the one before, and one chain leaves the processor half idle."""
    listed = list(terms)
    return added(added(half) for half in (listed[::2], listed[1::2]) if half)


def _only_rows(z: Array, first: Array, stop: Array) -> Array:
    """Zero the rows from `stop` on, and then, wrapping round, those before `first`."""
    size, zeros = jnp.int32(len(z)), jnp.zeros_like(z[0])
    return loop(jnp.minimum(stop, size), size + first, lambda i, z: put(z, zeros, lax.rem(i, size)), z)


@dataclasses.dataclass
class _Kernel:
    fits: Ragged
    p: int
    width: int  # p + k
    run: int
    filtered: bool
    model: Model

    @property
    def padded(self) -> int:
        """Four columns fill a short vector, so their plain sums are added apart."""
        unit = VECTOR if self.width > WIDE else SHORT_VECTOR
        return SHORT_VECTOR if self.width <= SHORT_VECTOR else (self.width // unit + 1) * unit

    @property
    def panels(self) -> list[tuple[int, int, int]]:
        """The first row, the end and the columns of each. XLA does not vectorise a panel of one row."""
        rows = min(self.width + 1, self.padded)
        height = VECTOR * math.ceil(rows / (VECTOR * MOST_PANELS))
        return [
            (top, max(min(top + height, rows), top + 2), min(top + height, self.padded))
            for top in range(0, rows, height)
        ]

    def of_fit(self, place: Array, centre: Array | None) -> Array:
        """(width + 3, padded): the products, the plain sums, the centre, and then the count and the weight."""
        if centre is not None or not self.model.intercept:
            return self._about(place, jnp.zeros(self.width, self.model.work) if centre is None else centre)
        centre, width = self._sampled_centre(place), self.width
        if not self.filtered:
            return self._about(place, centre)

        # The rows sampled may be absent or weigh little. If the sums show that, they are taken again.
        def attempt(state: tuple[Array, ...]) -> tuple[Array, ...]:
            moves_left, centre, _ = state
            found = stored(self._about(place, centre))
            squares = jnp.stack([found[j, j] for j in range(width)])
            better = stored(moved(centre, found[-1, 1], found[-3, :width], squares, self.model))
            settled = added(list((better != centre).astype(jnp.int32))) == 0
            return jnp.where(settled, -1, moves_left - 1), better, found

        start = jnp.int32(MOST_MOVES), centre, jnp.zeros((width + 3, self.padded), self.model.work)
        return lax.while_loop(lambda state: state[0] >= 0, attempt, start)[2]

    def _sampled_centre(self, place: Array) -> Array:
        member, start, count = place

        def sample(i: Array, rows: Array) -> Array:
            """The first, the middle or the last row, and then whether it is usable."""
            row = self.fits.read(
                member, jnp.clip(start + jnp.where(i < 2, (count >> 1) * i, count - 1), 0, self.fits.rows - 1), 1
            )
            keep = usable(row._replace(present=(count > 0)[None, None]), self.model)
            assert keep is not None
            parts = row.X[0][0, 0], row.y[0][0, 0], keep[0]
            return put(rows, jnp.concatenate([part.astype(self.model.work) for part in parts]), i)

        # In a loop, so that the reads form a chain.
        rows = loop(0, 3, sample, jnp.zeros((3, self.width + 1), self.model.work))
        spare = jnp.zeros_like(rows[0, :-1])
        for row in rows if self.filtered else ():
            spare = jnp.where(row[-1] > 0, row[:-1], spare)
        a, b, c = (jnp.where(row[-1] > 0, row[:-1], spare) for row in rows)
        return stored(median(a, b, c, self.model))

    def _about(self, place: Array, centre: Array) -> Array:
        (member, start, count), work = place, self.model.work
        runs = lax.div(count + (self.run - 1), jnp.int32(self.run))
        shapes = [*((end - top, columns) for top, end, columns in self.panels), (self.padded,), (), ()]
        zeros = [jnp.zeros(shape, work) for shape in shapes]

        def add_run(number: Array, sums: list[Array]) -> list[Array]:
            terms = self._terms(member, start + number * self.run, start + count, centre)
            return [total if term is None else total + term for total, term in zip(sums, terms)]

        def add_stretch(number: Array, sums: Any) -> Any:
            part = loop(number * STRETCH, jnp.minimum((number + 1) * STRETCH, runs), add_run, zeros)
            return add_compensated(sums[0], sums[1], part)

        if self.fits.longest <= STRETCH * self.run:
            *panels, plain, used, weight = loop(0, runs, add_run, zeros)
        else:
            stretches = lax.div(runs + (STRETCH - 1), jnp.int32(STRETCH))
            *panels, plain, used, weight = loop(0, stretches, add_stretch, (zeros, zeros))[0]

        def widened(rows: Array) -> Array:
            return jnp.pad(rows, [(0, 0), (0, self.padded - rows.shape[1])])

        triangle, used = jnp.concatenate(list(map(widened, panels))), used if self.filtered else count.astype(work)
        if self.padded > self.width:
            plain, weight = triangle[self.width], triangle[self.width, self.width]
        totals = jnp.stack([used, weight if self.filtered else used])
        return jnp.concatenate([triangle[: self.width], *(widened(row[None]) for row in (plain, centre, totals))])

    def _terms(self, member: Array, first: Array, stop: Array, centre: Array) -> list[Array | None]:
        """What one run adds to each panel, and to the plain sums, the count and the weight where those are apart."""
        # A slice cannot overhang the array, so the last one starts early and masks the rows it gains.
        row = jnp.minimum(first, self.fits.rows - self.run)
        position = row + jnp.arange(self.run, dtype=jnp.int32)
        tile = self.fits.read(member, row, self.run)
        root, weighted = None, tile.weights is not None
        if self.filtered:
            tile = tile._replace(present=((position >= first) & (position < stop))[None])
            weights = row_weights(tile, usable(tile, self.model), centre.dtype)[0]
            root = stored(jnp.sqrt(weights) if weighted else weights)
            tile = Rows(tile.X, tile.y, None, root[None] != 0)
        about = Centre.split(centre[None], self.p)
        Z, Y, ones = centred(tile, about, self.model._replace(drop=False))
        z = jnp.concatenate([Z[0], Y[0], jnp.broadcast_to(ones.T, (self.run, self.padded - self.width))], 1)
        z = stored(z * root[:, None] if weighted and root is not None else z)
        if not self.filtered:  # most runs gain no row, and a mask would cost them a fifth of their time
            z = _only_rows(z, first - row, stop - row)

        panels = [_in_two_chains(row[top:end, None] * row[:columns] for row in z) for top, end, columns in self.panels]
        apart = self.padded == self.width
        if root is None:
            return [*panels, added(z) if apart else None, None, None]
        used = added((root != 0).astype(z.dtype))
        if not apart:
            return [*panels, None, used, None]
        return [*panels, added(z * root[:, None] if weighted else z), used, added(root * root)]
