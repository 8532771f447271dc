"""The moments of windows that differ in their number of rows, as windows in time do, from additions alone.

The rows are cut into segments, such that every window is the end of one segment and the start of the next. Both are
running sums, one backwards and one forwards. As for `windows`, each chunk of rows is a lane, and starts from the sums
of the chunks before it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxlsq._input.types import Array, Model, Rows
from jaxlsq._kernels.interface import across_fits
from jaxlsq._kernels.lanes import lanes_first, lanes_last
from jaxlsq._kernels.native import loop
from jaxlsq._kernels.sums import Sums, add_about, joint_mean
from jaxlsq._solve import windows
from jaxlsq._solve.windows import Sides, Window


class Course(NamedTuple):
    """Rows in the order in which they are added, as (n, ...) or as chunks (lanes, C, ...)."""

    rows: Rows
    position: Array  # in its segment
    step: Array | None  # the decay of the sums so far, on reaching this row
    fade: Array | None  # the decay of this row itself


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


def running(
    options: tuple[Callable[..., Any] | None, Model], chunks: Course, before: Sums, given: Any, window: Window
) -> Any:
    """Each row's running sums (rows, ...); or `finish` of its window, `given` the rest of `Sides` and its extra."""
    (finish, model), (p, k) = options, (before.second.shape[1], before.squares.shape[1])
    fade, step = (None if decay is None else decay.astype(model.work) for decay in (chunks.fade, chunks.step))
    rows = windows.in_lanes(chunks.rows, chunks.position >= 0, 1 if fade is None else fade, model)

    def advance(sums: Sums, row: windows.Row, position: Array, step: Array | None) -> Sums:
        return windows.add_row(windows.carried(sums, position > 0, 1 if step is None else step), row)

    def at_slot(sums: Sums, slot: Any) -> tuple[Sums, Any]:
        sums = across_fits(advance, model, p, k, sums, *slot[:3], axis=-1)
        if finish is None:
            return sums, lanes_first(sums)
        suffix, joined, decay, extra = slot[3]
        sides = Sides(lanes_last(suffix), sums, joined, None if decay is None else decay.astype(model.work))
        return sums, lanes_first(finish(sides, extra, window, model))

    by_slot = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), (chunks.position, step, given))
    results = lax.scan(at_slot, lanes_last(before), (rows, *by_slot))[1]
    return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1).reshape(chunks.position.size, *leaf.shape[2:]), results)
