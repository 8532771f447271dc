"""The moments of every window, from additions alone and at a cost that does not depend on the window.

All series stand end to end and are cut into chunks of C rows. For a window of W = (q + 1)·C + r rows, the one that ends
at row i of a chunk is

    the last C − 1 − i rows of an earlier run | r rows | q whole chunks | rows 0 … i of the chunk
    ─────────────────────── suffix, grown backwards ─────────────────── | ─── prefix, grown forwards

Neither side ever holds a row from outside the window, not even in its centre. Each chunk is a lane, so one long series
is as much vector work as many short ones.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq._input.arrays import known
from jaxlsq._input.types import Array, Centre, Model, Rows, Words
from jaxlsq._input.words import minus, unflushed
from jaxlsq._kernels.array_products import cross_products
from jaxlsq._kernels.interface import across_fits, inner
from jaxlsq._kernels.lanes import first_least, lanes_first, lanes_last
from jaxlsq._kernels.native import get, put
from jaxlsq._kernels.sums import Sums, add_about, heavier_centre, joint_mean, mean, shift
from jaxlsq._kernels.tiles import columns, fused_sums, only, row_weights, usable
from jaxlsq._solve.moments import result_centre, solve_final
from jaxlsq._solve.solution import Solution

# Longer chunks leave fewer to merge as wholes, but their running sums outgrow the cache.
LONGEST_CHUNK = 40
# Additions behind any window: those of one chunk, a remainder, and a tree over up to 2³¹ rows.
DEPTH = 96


class Window(NamedTuple):
    """Traced on the host, so that all windows with one chunk length share their compiled code."""

    rows: Any
    min_obs: Any
    rate: Any  # halvings of a row's weight per position; None without decay

    def decay(self, distance: Array, dtype: np.dtype) -> Array:
        return 1 if self.rate is None else jnp.exp2(-distance.astype(dtype) * jnp.asarray(self.rate, dtype))


class Row(NamedTuple):
    """One row in each lane, or with a first axis several. A row that does not exist is all zeros."""

    values: Words  # (p + k, lanes)
    weight: Array  # (lanes,)
    count: Array  # (lanes,)


class Sides(NamedTuple):
    """The two parts of each window, in lanes."""

    suffix: Sums
    prefix: Sums
    joined: Array  # both belong to one series
    decay: Array | None  # of the suffix, up to the window's end

    def total(self, place: Callable[[Array], Array]) -> Sums:
        """The window's part, about the centre that `place` makes of its mean or a point near that."""
        suffix = carried(self.suffix, self.joined, 1 if self.decay is None else self.decay)
        return add_about(suffix, self.prefix, place(heavier_centre(suffix, self.prefix)))


def chunk_length(window: int) -> int:
    """The length that leaves the smallest remainder, which every chunk has to add row by row."""
    longest = min(window, LONGEST_CHUNK)
    return min(range(longest, longest // 2, -1), key=lambda length: window % length)


def in_lanes(rows: Rows, present: Array, decay: Array, model: Model) -> Row:
    """From rows (lanes, C, ...) to (C, ..., lanes), or from one row (lanes, ...)."""
    keep, work = usable(rows._replace(present=present), model), np.dtype(model.work)
    assert keep is not None
    weight, rows = row_weights(rows, keep, work) * decay, rows._replace(y=(unflushed(rows.y[0], work), *rows.y[1:]))
    keep, weight = lanes_last((keep, weight))

    def columns(words: Words) -> Words:
        return tuple(jnp.where(keep[..., None, :], lanes_last(word).astype(work), 0) for word in words)

    pairs = itertools.zip_longest(columns(rows.X), columns(rows.y))
    blank = [jnp.zeros_like(columns(words)[0]) for words in (rows.X, rows.y)]
    values = (jnp.concatenate([b if a is None else a for a, b in zip(pair, blank)], -2) for pair in pairs)
    return Row(tuple(values), weight, keep.astype(jnp.int32))


def add_row(part: Sums, row: Row) -> Sums:
    """`merge` with the part of a single row."""
    alone = Sums(row.count, row.weight, row.values[0], row.weight * sum(row.values[1:]), None, None)
    part = shift(part, lax.stop_gradient(joint_mean(part, alone)))
    p, z = len(part.second), minus(row.values, part.centre)
    weighted = row.weight * z
    return Sums(
        part.count + row.count,
        part.weight + row.weight,
        part.centre,
        part.first + weighted,
        part.second + z[:p, None] * weighted,
        part.squares + z[p:] * weighted[p:],
    )


def carried(part: Sums, keep: Array, decay: Array) -> Sums:
    """`part` with its weights times `decay`, or no rows at all where it belongs to another series."""
    sums = {name: getattr(part, name) * decay for name in ("weight", "first", "second", "squares")}
    return jax.tree.map(lambda leaf: jnp.where(keep, leaf, 0), part._replace(**sums))


def no_rows(like: Array, p: int, k: int, dtype: Any) -> Sums:
    """Empty parts in the lanes of `like`."""
    shapes = (), (p + k,), (p + k,), (p, p + k), (k,)
    sums = (jnp.zeros_like(like, dtype, shape=(*shape, len(like))) for shape in shapes)
    return Sums(jnp.zeros_like(like, jnp.int32), *sums)


def chunk_totals(rows: Rows, position: Array, decay: Array | None, model: Model) -> Sums:
    """For rows, their positions and their decay (lanes, C): the sums of each chunk's last series."""
    work, age = np.dtype(model.work), np.arange(position.shape[1], dtype=np.int32)[::-1]
    keep = usable(rows._replace(present=age <= position[:, -1:]), model)
    assert keep is not None
    weights = row_weights(rows, keep, work) * (1 if decay is None else decay)
    tile = Rows(*(tuple(only(keep, word) for word in words) for words in (rows.X, rows.y)))

    # The mean is found as a step from the heaviest row, so a column that is constant has sums of exactly zero.
    heaviest = first_least(-weights)[:, None, None]
    start = [known(jnp.take_along_axis(words[0], heaviest, 1, mode="clip")[:, 0].astype(work)) for words in tile[:2]]

    def about(centre: Array) -> list[Array]:
        p = start[0].shape[1]
        return columns(minus(tile.X, centre[:, None, :p])) + columns(minus(tile.y, centre[:, None, p:]))

    origin = jnp.concatenate(start, 1)
    weight, *first = fused_sums([weights, *(weights * z for z in about(origin))])
    centre = lax.stop_gradient(mean(origin, jnp.stack(first, 1), weight[:, None]))
    p = start[0].shape[1]
    weighted = rows.weights is not None or decay is not None
    tile = Rows(rows.X, rows.y, weights if weighted else None, keep)
    sums = cross_products(tile, Centre.split(centre, p), model._replace(drop=False))
    return lanes_last(sums._replace(count=keep.sum(1, dtype=jnp.int32), centre=centre))


def doubling_steps(window: int) -> np.ndarray:
    """(steps, 2): how one chunk grows to the q of a window. Each step has the rows so far, and 1 if it doubles them."""
    chunk = chunk_length(window)
    steps, length = [], chunk
    for bit in bin(window // chunk - 1)[3:]:
        steps += [(length, 1)] + [(2 * length, 0)] * int(bit)
        length = 2 * length + int(bit) * chunk
    return np.array(steps, np.int32).reshape(-1, 2)


def whole_chunks(totals: Sums, last_position: Array, steps: Array, chunk: Any, window: Window) -> Sums:
    """For each chunk, the merged totals of the run of chunks before it."""

    def step(run: Sums, step: Array) -> tuple[Sums, None]:
        length, doubles = step
        earlier = jax.tree.map(lambda a, b: jnp.roll(jnp.where(doubles == 1, a, b), length // chunk, -1), run, totals)
        earlier = carried(earlier, length <= last_position, window.decay(length, run.weight.dtype))
        return add_about(earlier, run, lax.stop_gradient(joint_mean(earlier, run))), None

    # On JAX 0.11, the derivative of a loop of no steps crashes the compiler under `shard_map`.
    run = lax.scan(step, totals, steps)[0] if len(steps) else totals
    return jax.tree.map(lambda leaf: jnp.roll(leaf, 1, -1), run)


def each_window(
    finish: Callable[[Sides, Any, Window, Model], Any],
    rows: Rows,
    earlier: Rows,
    position: Array,
    middle: Sums,
    extra: Any,
    window: Window,
    model: Model,
) -> Any:
    """`finish(sides, extra, window, model)` for every row, as a pytree (rows, ...). `finish` returns its lanes last.

    `rows`, `position` and `extra` are (lanes, C, ...). `earlier` (lanes + 1, C, ...) starts with the first row of the
    window that ends just before them.
    """
    length, work = position.shape[1], np.dtype(model.work)
    slot = np.arange(length, dtype=np.int32)

    def before(rows: Rows, distance: Array, start: Array) -> Row:
        """Rows that lie `distance` before each chunk's first, weighted as of the row before that first."""
        return in_lanes(rows, distance <= start, window.decay(jnp.maximum(distance - 1, 0), work), model)

    def add_remainder(i: Array, part: Sums) -> Sums:
        row = jax.tree.map(lambda leaf: lax.dynamic_index_in_dim(leaf, i, 1, keepdims=False)[1:], earlier)
        return add_row(part, before(row, window.rows - length - i, position[:, 0]))

    if isinstance(window.rows, jax.Array) or window.rows % length:  # no empty loop, as in `whole_chunks`
        middle = lax.fori_loop(0, window.rows % length, add_remainder, middle)
    # The window that ends at slot i starts at slot i + 1 of `earlier`, so the last suffix gains a row that is absent.
    distance = jnp.where(slot > 0, window.rows - slot, np.iinfo(np.int32).max)
    head = before(jax.tree.map(lambda leaf: leaf[:-1], earlier), distance, position[:, :1])
    p, k = len(middle.second), len(middle.squares)

    def grow_backwards(suffix: Sums, i: Array) -> tuple[Sums, Sums]:
        row = jax.tree.map(lambda leaf: get(leaf, (i + 1) % length), head)
        return (across_fits(add_row, model, p, k, suffix, row, axis=-1),) * 2

    def advance(prefix: Sums, row: Row, position: Array) -> Sums:
        return add_row(carried(prefix, position > 0, window.decay(jnp.int32(1), work)), row)

    @jax.jit  # traced once, for its shapes and for the loop
    def at_slot(prefix: Sums, i: Array) -> tuple[Sums, Any]:
        suffix, row, place, given = jax.tree.map(lambda leaf: get(leaf, i), by_slot)
        prefix = across_fits(advance, model, p, k, prefix, row, place, axis=-1)
        decay = None if window.rate is None else jnp.broadcast_to(window.decay(i + 1, work), place.shape)
        return prefix, lanes_first(finish(Sides(suffix, prefix, place > i, decay), given, window, model))

    suffixes = lax.scan(grow_backwards, middle, slot, reverse=True)[1]
    own = in_lanes(rows, position >= 0, 1, model)
    by_slot = suffixes, own, position.T, jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), extra)
    return over_slots(at_slot, jax.tree.map(jnp.zeros_like, middle), position)


def over_slots(at_slot: Any, prefix: Sums, position: Array) -> Any:
    """Grow the prefix of chunks (lanes, C), and gather as (rows, ...) what the jitted `at_slot` finds on the way."""
    slots = np.arange(position.shape[1], dtype=np.int32)

    def grow_forwards(state: tuple[Sums, Any], i: Array) -> tuple[tuple[Sums, Any], None]:
        prefix, found = at_slot(state[0], i)
        return (prefix, jax.tree.map(lambda whole, part: put(whole, part, i, axis=1), state[1], found)), None

    room = jax.tree.map(
        lambda leaf: jnp.zeros_like(position, leaf.dtype, shape=position.shape + leaf.shape[1:]),
        at_slot.eval_shape(prefix, slots[0])[1],
    )
    results = lax.scan(grow_forwards, (prefix, room), slots)[0][1]
    return jax.tree.map(lambda leaf: leaf.reshape(position.size, *leaf.shape[2:]), results)


def window_part(sides: Sides, *_: Any) -> Sums:
    return sides.total(lambda centre: centre)


def window_solution(sides: Sides, ridge: Array | None, window: Window, model: Model) -> Solution:
    def solve(sides: Sides, count: Array, ridge: Array | None) -> Solution:
        sums = sides.total(lambda near: result_centre(near, model))
        return solve_final(sums._replace(count=count, depth=jnp.full_like(count, DEPTH)), ridge, model)

    count = jnp.where(sides.joined, sides.suffix.count, 0) + sides.prefix.count
    arguments = (sides, jnp.where(count >= window.min_obs, count, 0), ridge)
    solution = across_fits(solve, model, len(sides.prefix.second), len(sides.prefix.squares), *arguments, axis=-1)
    return solution._replace(nobs=count[None])


def window_overlap(sides: Sides, basis: tuple[Array, Array], window: Window, model: Model) -> Array:
    """The Gram matrix of each window's design, in the whitened basis that a centre and a factor T give."""

    def whiten(sides: Sides, centre: Array, T: Array) -> Array:
        part = sides.total(lambda near: jnp.concatenate([centre, near[len(centre) :]]))
        gram = known(part.products()[model.first :, model.first : len(centre) + 1])
        return inner(T, inner(gram, T, model), model)

    centre, T = (leaf.astype(model.work) for leaf in lanes_last(basis))
    return across_fits(whiten, model, len(centre), 1, sides, centre, T, axis=-1).astype(model.result)
