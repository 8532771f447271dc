"""The moments of windows that differ in their number of rows, as windows in time do, from additions alone.

The rows are cut into segments, such that every window is the end of one segment and the start of the next. Both are
running sums, one backwards and one forwards. As for `windows`, each chunk of rows is a lane, and starts from the sums
of the chunks before it.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxlsq._input.types import Array, Model, Rows
from jaxlsq._kernels.interface import across_fits
from jaxlsq._kernels.lanes import lanes_first, lanes_last
from jaxlsq._kernels.native import get, loop
from jaxlsq._kernels.sums import Sums, add_about, joint_mean
from jaxlsq._solve import windows
from jaxlsq._solve.windows import Sides, Window


class Course(NamedTuple):
    """Rows in the order in which they are added, as (n, ...) or as chunks (lanes, C, ...)."""

    rows: Rows
    position: Array  # in its segment
    step: Array | None  # the decay of the sums so far, on reaching this row
    fade: Array | None  # the decay of this row itself


class Start(NamedTuple):
    """Where each row's window starts among the backward sums."""

    lane: Array
    slot: Array
    joined: Array  # it starts in the segment before the row's own
    decay: Array | None  # from the end of that segment to the row


class Carry(NamedTuple):
    """Of each chunk's last segment, (lanes, ...)."""

    sums: Sums
    position: Array  # of the chunk's last row
    step: Array  # the decay across the chunk


def chunk_carries(model: Model, chunks: Course) -> Carry:
    steps = jnp.ones(chunks.position.shape, model.work) if chunks.step is None else chunks.step.astype(model.work)
    onwards = lax.cumprod(steps, 1, reverse=True)
    decay = chunks.fade if chunks.step is None else jnp.pad(onwards[:, 1:], [(0, 0), (0, 1)], constant_values=1)
    sums = windows.chunk_totals(
        chunks.rows, chunks.position, None if decay is None else decay.astype(model.work), model
    )
    return Carry(lanes_first(sums), chunks.position[:, -1], onwards[:, 0])


def sums_before(length: int, carries: Carry, doublings: Array) -> Sums:
    """For each chunk of `length` rows, the sums that the segment has reached at the row before it."""

    def double(number: Array, state: tuple[Sums, Array]) -> tuple[Sums, Array]:
        (run, step), lag = state, 1 << number
        earlier, earlier_step = jax.tree.map(lambda leaf: jnp.roll(leaf, lag, -1), state)
        earlier = windows.carried(earlier, lag * length <= carries.position, step)
        return add_about(earlier, run, joint_mean(earlier, run)), step * earlier_step

    run = loop(0, doublings, double, (lanes_last(carries.sums), carries.step))[0]
    return lanes_first(jax.tree.map(lambda leaf: jnp.roll(leaf, 1, -1), run))


def each_span(
    options: tuple[Callable[..., Any], Model],
    earlier: tuple[Course, Sums],
    later: tuple[Course, Sums],
    starts: Start,
    extra: Any,
    window: Window,
) -> Any:
    """`finish(sides, extra, window, model)` for each row of the `later` chunks, as a pytree (rows, ...).

    Each course comes with the sums that its chunks start from. The `earlier` one runs backwards.
    """
    finish, model = options
    p, k = later[1].second.shape[1], later[1].squares.shape[1]

    def by_slot(course: Course) -> Any:
        fade = 1 if course.fade is None else course.fade.astype(model.work)
        step = None if course.step is None else course.step.T.astype(model.work)
        return windows.in_lanes(course.rows, course.position >= 0, fade, model), course.position.T, step

    def advance(sums: Sums, row: windows.Row, position: Array, step: Array | None) -> Sums:
        return windows.add_row(windows.carried(sums, position > 0, 1 if step is None else step), row)

    def backwards(sums: Sums, row: Any) -> tuple[Sums, Sums]:
        return (across_fits(advance, model, p, k, sums, *row, axis=-1),) * 2

    suffixes = lax.scan(backwards, lanes_last(earlier[1]), by_slot(earlier[0]))[1]
    given = by_slot(later[0]), jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), (starts, extra))

    @jax.jit  # traced once, for its shapes and for the loop
    def at_slot(prefix: Sums, slot: Array) -> tuple[Sums, Any]:
        row, (start, own) = jax.tree.map(lambda leaf: get(leaf, slot), given)

        def suffix(leaf: Array) -> Array:
            size, lanes = math.prod(leaf.shape[1:-1]), leaf.shape[-1]
            place = (start.slot * size + jnp.arange(size, dtype=jnp.int32)[:, None]) * lanes + start.lane
            return (
                leaf.ravel()
                .at[place]
                .get(mode="clip", wrap_negative_indices=False)
                .reshape(*leaf.shape[1:-1], len(start.lane))
            )

        prefix = across_fits(advance, model, p, k, prefix, *row, axis=-1)
        decay = None if start.decay is None else start.decay.astype(model.work)
        sides = Sides(jax.tree.map(suffix, suffixes), prefix, start.joined, decay)
        return prefix, lanes_first(finish(sides, own, window, model))

    return windows.over_slots(at_slot, lanes_last(later[1]), later[0].position)
