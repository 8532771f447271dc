"""The host edge: NumPy data reaches the device in blocks of a few fixed shapes.

Nothing is copied whole, any stride or type works, and a call on slightly different sizes compiles nothing.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq._reduce.layouts import Kernel, Layout, Terms
from jaxlsq._reduce.ordering import Segments
from jaxlsq._reduce.plan import Plan, group_tile, longest_tile
from jaxlsq._reduce.source import Choice, Source, Window
from jaxlsq._rows.types import Array, Model, Rows
from jaxlsq._run.blocks import fits_per_block
from jaxlsq._run.packed import Packed, pack
from jaxlsq._run.sealed import own_settings
from jaxlsq._run.staging import Format, HostRows
from jaxlsq._run.workers import in_parallel

# Below this many elements a kernel takes less time than its dispatch, so all smaller calls may as well share it.
SMALL = 1 << 10


class Shape(NamedTuple):
    """What a block is compiled for."""

    fits: int
    rows: int
    length: int  # rows per tile
    single: bool
    plan: Plan


def bucket(size: int, steps: int = 1) -> int:
    """`size` rounded up to a power of two, or to one of `steps` even steps from the power before."""
    unit = max(1, (1 << max(size - 1, 0).bit_length()) // (2 * steps))
    return max(1, -(-size // unit) * unit)


def apply(
    kernel: Kernel, data: HostRows, fits: np.ndarray, targets: slice | np.ndarray, state: Any, plan: Plan, block: int
) -> Any:
    """Run `kernel` on `fits`, in ascending order, for a range of targets or one each. `state` is per fit."""
    count, plan = data.count(fits), plan.working_as(data.model)
    shape = _shape(count, data.p, targets.stop - targets.start if isinstance(targets, slice) else 1, plan, block)
    results: list[Any] = []

    def run(part: slice) -> None:
        own_targets = targets if isinstance(targets, slice) else targets[part]
        own_state = jax.tree.map(lambda leaf: leaf[part], state)
        if count[part.start] > shape.rows:
            layout = Streamed(data, fits[part], own_targets, shape._replace(fits=1))
            with own_settings(), jax.core.eval_context():
                leaves, tree = jax.tree.flatten(jax.tree.map(np.array, kernel(layout, own_state, data.model)))
        else:
            leaves, tree = _run_block(kernel, data, fits[part], 0, count[part], own_targets, own_state, shape)
        if part.stop - part.start == len(fits):
            results.append((tree, [leaf[: len(fits)].copy() for leaf in leaves]))
            return
        if not results:  # if two threads get here, both use the first
            results.append((tree, [np.empty((len(fits), *leaf.shape[1:]), leaf.dtype) for leaf in leaves]))
        for whole, leaf in zip(results[0][1], leaves):
            whole[part] = leaf[: part.stop - part.start]

    parts = list(_parts(count, shape))
    list(in_parallel(run, [part for part in parts if count[part.start] <= shape.rows]))
    for part in parts:  # a long fit shares its own rows out among the workers
        if count[part.start] > shape.rows:
            run(part)
    return jax.tree.unflatten(*results[0])


def _shape(count: np.ndarray, p: int, k: int, plan: Plan, block: int) -> Shape:
    rows, longest, width = int(count.sum()), int(count.max()), p + k
    if plan.whole or (longest <= longest_tile(width) and longest * len(count) <= 2 * rows + SMALL):
        length = bucket(max(longest, 32 if rows * width < SMALL else 1), 1 if rows * width < block // 8 else 4)
        fits = min(bucket(len(count)), fits_per_block(length, True, p, k, block, plan.whole))
        return Shape(fits, fits * length, length, True, plan)
    length = group_tile(rows, len(count), width)
    capacity = min(bucket(rows), max(bucket(block // width, 4), length))
    fits = min(bucket(len(count) * capacity // max(rows, 1) + 1), bucket(len(count)))
    return Shape(min(fits, fits_per_block(length, False, p, k, 4 * block)), max(capacity, length), length, False, plan)


def _parts(count: np.ndarray, shape: Shape) -> Iterator[slice]:
    """Runs of fits that fill a block. A fit that is longer than a block stands alone."""
    ends = None if shape.single else np.cumsum(count)
    first = 0
    while first < len(count):
        stop = min(first + shape.fits, len(count))
        if ends is not None:
            room = ends[first] - count[first] + shape.rows
            stop = max(first + 1, min(stop, int(np.searchsorted(ends, room, "right"))))
        yield slice(first, stop)
        first = stop


def _run_block(
    kernel: Kernel, data: HostRows, fits: Array, skip: int, count: Array, targets: Any, state: Any, shape: Shape
) -> tuple[list[np.ndarray], Any]:
    """Run `kernel` on `count` rows of each fit, from row `skip` on. Returns the flattened results."""
    block = data.stage(fits, skip, count, targets, shape.rows)
    places = np.zeros(shape.fits + 1 + len(block.offsets), np.int32)
    np.cumsum(count, out=places[1 : len(count) + 1])
    places[len(count) + 1 :] = places[len(count)]
    places[shape.fits + 1 :] = block.offsets

    def pad(leaf: np.ndarray) -> np.ndarray:
        return np.concatenate([leaf, np.zeros((shape.fits - len(leaf), *leaf.shape[1:]), leaf.dtype)])

    with own_settings(), jax.core.eval_context():
        result = _on_block(kernel, data.model, shape, block.formats, block.words, places, jax.tree.map(pad, state))
    return result.leaves(), result.tree  # waits, so the buffers are free again


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _on_block(
    kernel: Kernel, model: Model, shape: Shape, formats: tuple[Format, ...], words: Any, places: Array, state: Any
) -> Packed:
    """`places` holds the bounds of the fits, and then the offset of each matrix."""
    bounds, offsets = places[: shape.fits + 1], places[shape.fits + 1 :]
    X, y, *weights = (
        tuple(Window(flat, offset, (shape.rows, form.columns), form.by_column) for flat in flats)
        for flats, offset, form in zip(words, offsets, formats)
    )
    rows = Rows(X, y, weights[0][0] if weights else None)
    source = Source(rows, Segments(bounds[:-1], jnp.diff(bounds)), (), shape.length, shape.single, shape.plan)
    everything = Choice(jnp.int32(0), shape.fits, jnp.int32(0), formats[1].columns)
    return pack(kernel(source.layout(everything, shape.plan.block), state, model))


@dataclasses.dataclass(frozen=True)
class _Sum:
    terms: Terms

    def __call__(self, layout: Layout, state: Any, model: Model) -> Any:
        return layout.sum(self.terms, state, model)


@dataclasses.dataclass
class Streamed(Layout):
    """One fit that is longer than a block. Its steps run one by one, from Python."""

    data: HostRows
    fit: np.ndarray  # (1,)
    targets: slice | np.ndarray
    shape: Shape

    def __post_init__(self) -> None:
        self._rows = int(self.data.count(self.fit)[0])

    def sum(self, terms: Terms, state: Any, model: Model) -> Any:
        state = jax.tree.map(np.asarray, state)

        def part(skip: int) -> Any:
            count = np.array([min(self.shape.rows, self._rows - skip)])
            leaves, tree = _run_block(_Sum(terms), self.data, self.fit, skip, count, self.targets, state, self.shape)
            return jax.tree.unflatten(tree, leaves)

        return _add_in_pairs(in_parallel(part, range(0, self._rows, self.shape.rows)))

    def sample(self) -> list[Rows]:
        def row(position: int) -> Rows:
            X, y, *weights = (
                tuple(flat[None, None, offset : offset + form.columns].copy() for flat in flats)
                for flats, offset, form in zip(*self.data.stage(self.fit, position, np.array([1]), self.targets, 1))
            )
            return Rows(X, y, weights[0][0][..., 0] if weights else None)

        return [row(position) for position in (0, self._rows // 2, self._rows - 1)]

    def depth(self) -> Array:
        blocks, tiles = math.ceil(self._rows / self.shape.rows), math.ceil(self.shape.rows / self.shape.length)
        over_tiles = tiles.bit_length() if self.shape.plan.in_pairs else tiles
        return np.array([self.shape.length + over_tiles + blocks.bit_length()], np.int32)

    def repeat(self, unfinished: Callable[[Any], Array], step: Callable[[Any], Any], state: Any) -> Any:
        while unfinished(state):
            state = step(state)
        return state


def _add_in_pairs(parts: Iterator[Any]) -> Any:
    """The sum as a tree, holding one partial sum for each binary digit of the number of parts so far."""
    partial: list[Any] = []
    for count, part in enumerate(parts, 1):
        while count % 2 == 0:
            part, count = _add(partial.pop(), part), count // 2
        partial.append(part)
    return functools.reduce(_add, reversed(partial))


def _add(a: Any, b: Any) -> Any:
    with np.errstate(all="ignore"):
        return jax.tree.map(np.add, a, b)
