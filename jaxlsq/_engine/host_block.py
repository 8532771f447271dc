"""One block of NumPy rows on the device, and the layout of a fit that is longer than a block."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq._engine.blocks import call, padded
from jaxlsq._engine.staging import Block, Format, HostRows
from jaxlsq._input.types import Array, Model, Rows
from jaxlsq._kernels.centres import MOST_MOVES, moved
from jaxlsq._kernels.plan import Plan
from jaxlsq._kernels.sums import Sums
from jaxlsq._kernels.workers import MAX_WORKERS, in_parallel
from jaxlsq._layouts.layout import Kernel, Solvable, Summed, Terms
from jaxlsq._layouts.ordering import Segments
from jaxlsq._layouts.source import Choice, Source, Strip, Strips

# The blocks of a long fit whose sums are held at a time.
HELD = 4 * MAX_WORKERS


class Shape(NamedTuple):
    """What a block is compiled for."""

    fits: int
    rows: int
    length: int  # rows per tile
    single: bool
    plan: Plan


def run(
    kernel: Kernel,
    data: HostRows,
    fits: Array,
    skip: int,
    count: Array,
    targets: Any,
    state: Any,
    shape: Shape,
    model: Model,
) -> Any:
    """Run `kernel` on `count` rows of each fit, from row `skip` on."""
    block, early = data.stage(fits, skip, count, targets, shape.rows)
    places = np.zeros(shape.fits + 1 + len(block.offsets), np.int32)
    np.cumsum(count, out=places[1 : len(count) + 1])
    places[len(count) + 1 :] = places[len(count)]
    places[: shape.fits + 1] += early
    places[shape.fits + 1 :] = block.offsets
    state = jax.tree.map(lambda leaf: padded(leaf, shape.fits), state)
    return call(_on_block, (kernel, model, shape, block.formats), block.words, places, state)


def _on_block(options: tuple[Kernel, Model, Shape, tuple[Format, ...]], words: Any, places: Array, state: Any) -> Any:
    """`places` holds the bounds of the fits, and then the offset of each strip."""
    kernel, model, shape, formats = options
    bounds, rows = places[: shape.fits + 1], _rows(Block(words, list(places[shape.fits + 1 :]), formats), shape.rows)
    source = Source(rows, Segments(bounds[:-1], jnp.diff(bounds)), (), shape.length, shape.single, shape.plan)
    everything = Choice(jnp.int32(0), shape.fits, jnp.int32(0), rows.y[0].shape[-1])
    return kernel(source.layout(everything, shape.plan.block), state, model)


def _rows(block: Block, capacity: int) -> Rows:
    def words(matrix: int) -> tuple[Strips, ...]:
        strips = [
            [Strip(flat, offset, form.columns, form.by_column) for flat in flats]
            for flats, offset, form in zip(*block)
            if form.matrix == matrix
        ]
        return tuple(Strips(list(parts), capacity) for parts in zip(*strips))

    return Rows(words(0), words(1), *words(2))


def _products(layout: Solvable, centre: Any, model: Model) -> Sums:
    return layout.products(centre, model)


@dataclasses.dataclass
class Streamed(Solvable):
    """One fit that is longer than a block. Its steps run one by one, from Python."""

    data: HostRows
    fit: np.ndarray  # (1,)
    targets: slice | np.ndarray
    shape: Shape

    def __post_init__(self) -> None:
        self._rows = int(self.data.count(self.fit)[0])
        self._starts = range(0, self._rows, self.shape.rows)

    def sum(self, terms: Terms, state: Any, model: Model) -> Any:
        return self._add_blocks(functools.partial(self._block, Summed(terms), jax.tree.map(np.asarray, state), model))

    def products(self, centre: Array | None, model: Model) -> Sums:
        """The first centre is that of a few rows from the middle. If the sums show that it is poor, it moves."""
        moves = MOST_MOVES if centre is None and model.intercept else 0
        if centre is None:
            centre = self._block(_products, None, model, self._rows // 2, self.shape.length).centre
        sums = self._about(np.asarray(centre), model)
        for _ in range(moves):
            better = call(_moved, model, sums._replace(count=None, depth=None))
            if np.array_equal(better, sums.centre):
                break
            sums = self._about(better, model)
        return sums

    def _about(self, centre: np.ndarray, model: Model) -> Sums:
        depths = []

        def block(start: int) -> Sums:
            sums = self._block(_products, centre, model, start)
            depths.append(sums.depth)
            return sums._replace(centre=None, depth=None)

        sums = self._add_blocks(block)
        return sums._replace(centre=centre, depth=np.max(depths, 0) + np.int32(len(self._starts).bit_length()))

    def sample(self) -> list[Rows]:
        def row(position: int) -> Rows:
            rows = _rows(self.data.stage(self.fit, position, np.array([1]), self.targets, 1)[0], 1)
            X, y, weights, _ = jax.tree.map(lambda strips: np.array(strips.run(np.int32(0), 1))[None], rows)
            return Rows(X, y, None if weights is None else weights[..., 0])

        return [row(position) for position in (0, self._rows // 2, self._rows - 1)]

    def depth(self) -> Array:
        tiles = math.ceil(self.shape.rows / self.shape.length)
        over_tiles = tiles.bit_length() if self.shape.plan.in_pairs else tiles
        return np.array([self.shape.length + over_tiles + len(self._starts).bit_length()], np.int32)

    def repeat(self, unfinished: Callable[[Any], Array], step: Callable[[Any], Any], state: Any) -> Any:
        while unfinished(state):
            state = step(state)
        return state

    def _block(self, kernel: Any, state: Any, model: Model, start: int, most: int | None = None) -> Any:
        count = np.array([min(most or self.shape.rows, self._rows - start)])
        return run(kernel, self.data, self.fit, start, count, self.targets, state, self.shape, model)

    def _add_blocks(self, block: Callable[[int], Any]) -> Any:
        """As a tree, holding one partial sum for each binary digit of the number of blocks so far."""
        partial: list[Any] = []
        for first in range(0, len(self._starts), HELD):
            for count, part in enumerate(in_parallel(block, self._starts[first : first + HELD]), first + 1):
                while count % 2 == 0:
                    part, count = _add(partial.pop(), part), count // 2
                partial.append(part)
        return functools.reduce(_add, reversed(partial))


def _moved(model: Model, sums: Sums) -> Array:
    return jax.vmap(lambda one: moved(one.centre, one.weight, one.first, one.diagonal, model))(sums)


def _add(a: Any, b: Any) -> Any:
    with np.errstate(all="ignore"):
        return jax.tree.map(np.add, a, b)
