"""What a fit keeps of its absorbed effects and controls, and looking up the effect of a level."""

import math
from typing import NamedTuple

import jax
import numpy as np

from jaxlsq._input.arrays import is_jax, namespace
from jaxlsq._input.types import Array


class LevelTable(NamedTuple):
    """The levels of one factor in all fits. Each field has the axes of the batch, any of size 1, and then the levels.

    Groups have their levels end to end on that last axis, as they may have very different numbers of them.
    """

    code: Array  # ascending within a fit
    effect: Array  # NaN for a level without rows
    # Levels in different components have no joint effect. The first factor has one for each of the others.
    components: tuple[Array, ...]


class Effects(NamedTuple):
    start: Array  # (...): where each fit's levels lie in its row of the table
    stop: Array
    table: LevelTable

    def in_one_row(self, rank: int) -> Effects:
        """With a table that all fits share, for a batch of `rank` axes, so that they can be rearranged freely."""
        xp, shape = namespace(self), np.broadcast_shapes(*(leaf.shape for leaf in jax.tree.leaves(self.table)))
        if len(shape) != self.start.ndim + 1 or any(a not in (1, b) for a, b in zip(shape, self.start.shape)):
            raise ValueError("this fit's effects no longer match its batch; pick members with fit[index]")
        offset = np.arange(math.prod(shape[:-1]), dtype=np.int32).reshape(shape[:-1]) * np.int32(shape[-1])
        table = jax.tree.map(
            lambda leaf: xp.broadcast_to(leaf, shape).reshape(*[1] * rank, math.prod(shape)), self.table
        )
        return Effects(self.start + offset, self.stop + offset, table)


class Nuisance(NamedTuple):
    """ŷ gains (z − centre)·coef from the controls z, and the effect of each of its levels."""

    within_r2: Array
    coef: Array | None = None  # (..., c); NaN if aliased
    centre: Array | None = None  # (..., c)
    effects: tuple[Effects, ...] = ()


def look_up(effects: Effects, codes: Array, groups: Array | None) -> tuple[Array, Array, list[Array]]:
    """For fits (..., k), or (..., groups, k), and codes (..., n): whether each was seen, its effect and its components.

    Each is (..., n, k), and the effect is finite.
    """
    xp, (start, stop, table), codes = namespace(effects, codes, groups), effects.in_one_row(0), codes[..., None]
    if groups is None:
        start, stop = start[..., None, :], stop[..., None, :]
    else:
        count, padding = start.shape[-2], [*[(0, 0)] * (start.ndim - 2), (0, 1), (0, 0)]
        groups = xp.where((groups >= 0) & (groups < count), groups, count)
        start, stop = (xp.take(xp.pad(ends, padding), groups, -2) for ends in (start, stop))
    table = jax.tree.map(lambda leaf: xp.pad(leaf, (0, 1)), table)

    def at(values: Array, place: Array) -> Array:
        return xp.take(values, place, mode="clip")

    def holds(place: Array) -> Array:
        return (place >= start) & (place < stop) & (at(table.code, place) == codes)

    place = start + codes - at(table.code, start)  # right if the codes have no gaps
    if is_jax(place) or not holds(place).all():
        place = start + 0 * codes
        for digit in reversed(
            range((len(table.code) if is_jax(place) else int((stop - start).max(initial=0))).bit_length())
        ):
            further = place + (1 << digit)
            place = xp.where((further < stop) & (at(table.code, further) <= codes), further, place)
    effect = at(table.effect, place)
    seen = holds(place) & (codes >= 0) & xp.isfinite(effect)
    return seen, xp.where(seen, effect, 0), [at(component, place) for component in table.components]
