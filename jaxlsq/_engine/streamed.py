"""The layout of fits whose rows do not come in one block: a long fit, or groups that are spread all over a table."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxlsq._engine import host_block
from jaxlsq._engine.blocks import call, padded
from jaxlsq._engine.host_block import Shape
from jaxlsq._engine.staging import HostRows
from jaxlsq._input.types import Array, Model, Rows
from jaxlsq._kernels.centres import MOST_MOVES, moved
from jaxlsq._kernels.sums import Sums
from jaxlsq._kernels.workers import MAX_WORKERS, in_parallel
from jaxlsq._layouts.layout import Kernel, Solvable, Summed, Terms

# The sums of up to so many blocks, and so many fits, are held at a time.
HELD_BLOCKS, HELD_FITS = 4 * MAX_WORKERS, 1 << 17
# The fewest rows that a fit's first centre is taken from.
SAMPLED = 4


@dataclasses.dataclass
class Streamed(Solvable):
    """Its steps run one by one, from Python. Every result is padded to `shape.fits`."""

    data: HostRows
    fits: np.ndarray
    cuts: np.ndarray  # (blocks + 1, fits): the row of each fit at which each block starts, and then its end
    targets: slice | np.ndarray
    shape: Shape

    def sum(self, terms: Terms, state: Any, model: Model) -> Any:
        state = jax.tree.map(np.asarray, state)
        return self._add_blocks(lambda skip, count: self._block(Summed(terms), state, model, skip, count))

    def products(self, centre: Array | None, model: Model) -> Sums:
        """The first centre is that of a few rows from the middle. Fits whose sums show it to be poor are read again."""
        moves, count = MOST_MOVES if centre is None and model.intercept else 0, self.cuts[-1]
        if centre is None:
            few = np.minimum(count, max(self.shape.length // len(count), SAMPLED))
            centre = self._block(_products, None, model, (count - few) // 2, few).centre
        sums = self._about(np.asarray(centre), model)
        for _ in range(moves):
            better = self.per_fit(_moved, model, sums._replace(count=None, depth=None))
            poor = np.flatnonzero((better != sums.centre).any(1))
            if not len(poor):
                break
            again = self._only(poor)._about(padded(better[poor], len(better)), model)
            for whole, part in zip(*map(jax.tree.leaves, (sums, again))):
                whole[poor] = part[: len(poor)]
        return sums

    def sample(self) -> list[Rows]:
        count, size = self.cuts[-1], self.shape.fits

        def row(position: np.ndarray) -> Rows:
            block, _ = self.data.stage(self.fits, position.clip(0), count.clip(max=1), self.targets, size)
            place = padded(np.cumsum(count > 0) - 1, size)
            X, y, weights, _ = jax.tree.map(
                lambda strips: np.array(strips.run(np.int32(0), size))[place, None], host_block.as_rows(block, size)
            )
            return Rows(X, y, None if weights is None else weights[..., 0], padded(count > 0, size)[:, None])

        return [row(position) for position in (0 * count, count // 2, count - 1)]

    def depth(self) -> Array:
        tiles = math.ceil(np.diff(self.cuts, axis=0).max() / self.shape.length)
        over_tiles = tiles.bit_length() if self.shape.plan.in_pairs else tiles
        return np.full(self.shape.fits, self.shape.length + over_tiles + self._tree_height, np.int32)

    def repeat(self, unfinished: Callable[[Any], Array], step: Callable[[Any], Any], state: Any) -> Any:
        while unfinished(state):
            state = step(state)
        return state

    def per_fit(self, function: Callable[..., Any], model: Model, *arguments: Any) -> Any:
        return call(_with_model, (function, model), *arguments)

    @property
    def _tree_height(self) -> int:
        return (len(self.cuts) - 1).bit_length()

    def _only(self, some: np.ndarray) -> Streamed:
        """Some of the fits, in as few blocks as hold them."""
        cuts, kept = self.cuts[:, some], [0]
        rows = cuts.sum(1)
        while kept[-1] < len(cuts) - 1:
            kept.append(int(np.searchsorted(rows, rows[kept[-1]] + self.shape.rows, "right")) - 1)
        return dataclasses.replace(self, fits=self.fits[some], cuts=cuts[kept])

    def _about(self, centre: np.ndarray, model: Model) -> Sums:
        depths = []

        def block(skip: np.ndarray, count: np.ndarray) -> Sums:
            sums = self._block(_products, centre, model, skip, count)
            depths.append(np.array(sums.depth))
            return sums._replace(centre=None, depth=None)

        sums = self._add_blocks(block)._replace(centre=centre, depth=np.max(depths, 0) + np.int32(self._tree_height))
        return jax.tree.map(functools.partial(np.require, requirements="W"), sums)

    def _block(self, kernel: Kernel, state: Any, model: Model, skip: np.ndarray, count: np.ndarray) -> Any:
        return host_block.run(kernel, self.data, self.fits, skip, count, self.targets, state, self.shape, model)

    def _add_blocks(self, block: Callable[[np.ndarray, np.ndarray], Any]) -> Any:
        """As a tree, holding one partial sum for each binary digit of the number of blocks so far."""

        def numbered(number: int) -> Any:
            return block(self.cuts[number], self.cuts[number + 1] - self.cuts[number])

        partial: list[Any] = []
        numbers, held = range(len(self.cuts) - 1), min(HELD_BLOCKS, 2 * math.ceil(HELD_FITS / 2 / self.shape.fits))
        for first in numbers[::held]:
            for count, part in enumerate(in_parallel(numbered, numbers[first : first + held]), first + 1):
                while count % 2 == 0:
                    part, count = _add(partial.pop(), part), count // 2
                partial.append(part)
        return functools.reduce(_add, reversed(partial))


def _products(layout: Solvable, centre: Any, model: Model) -> Sums:
    return layout.products(centre, model)


def _with_model(options: tuple[Callable[..., Any], Model], *arguments: Any) -> Any:
    function, model = options
    return function(*arguments, model)


def _moved(sums: Sums, model: Model) -> Array:
    return jax.vmap(lambda one: moved(one.centre, one.weight, one.first, one.diagonal, model))(sums)


def _add(a: Any, b: Any) -> Any:
    with np.errstate(all="ignore"):
        return jax.tree.map(np.add, a, b)
