"""Where each group's rows are, found on the device."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxlsq._input.types import Array
from jaxlsq._kernels.native import get, loop, put
from jaxlsq._kernels.plan import Plan


class Segments(NamedTuple):
    """Group g holds rows order[start[g] : start[g] + count[g]], in their original order."""

    start: Array  # (..., G)
    count: Array  # (..., G)
    order: Array | None = None  # (..., N); None if the rows are known to be in that order
    is_sorted: Array | None = None  # (..., 1): they turned out to be


def running_total(values: Array, plan: Plan) -> Array:
    if not plan.serial:
        return jnp.cumsum(values, dtype=values.dtype)
    # One native loop; cumsum is a dozen kernels on CPU.
    return lax.scan(lambda total, value: (total + value,) * 2, jnp.zeros((), values.dtype), values)[1]


def _count_below(ascending: Array, limits: Array, key: Callable[[Array], Array] = jnp.asarray) -> Array:
    """`searchsorted`, a binary digit at a time. JAX's own maps a `scan`, which its coming form of that refuses."""
    digits = len(ascending).bit_length()

    def step(digit: Array, count: Array) -> Array:
        more = count + (1 << (digits - 1 - digit))
        below = (more <= len(ascending)) & (key(ascending.at[more - 1].get(mode="clip")) < limits)
        return jnp.where(below, more, count)

    return loop(0, digits, step, jnp.zeros_like(limits))


def segments(codes: Array, num_groups: int, plan: Plan) -> Segments:
    """Sort rows (N,) by code. Codes outside 0 … num_groups − 1 belong to no group."""

    def keys(codes: Array) -> Array:
        """Computed by each reader, since storing them would take longer than finding that they are sorted."""
        key = codes.astype(jnp.int32)
        return jnp.where((key.astype(codes.dtype) == codes) & (key >= 0) & (key < num_groups), key, num_groups)

    def already_sorted(codes: Array) -> tuple[Array, Array]:
        bounds = _count_below(codes, jnp.arange(num_groups + 1, dtype=jnp.int32), keys)
        return bounds, jnp.arange(len(codes), dtype=jnp.int32)

    def sort(codes: Array) -> tuple[Array, Array]:
        if plan.serial:
            return _counting_sort(keys(codes), num_groups + 1, plan)
        key, order = lax.sort_key_val(keys(codes), jnp.arange(len(codes), dtype=jnp.int32))
        return already_sorted(key)[0], order

    is_sorted = (keys(codes[1:]) >= keys(codes[:-1])).all()
    bounds, order = lax.cond(is_sorted, already_sorted, sort, codes)
    return Segments(bounds[:-1], jnp.diff(bounds), order, is_sorted[None])


def find_segments(plan: Plan, num_groups: int, codes: Array) -> Segments:
    """`segments` for codes (*batch, n)."""
    flat = codes.reshape(-1, codes.shape[-1])
    if len(flat) == 1:
        found = segments(flat[0], num_groups, plan)
    else:
        found = lax.map(lambda member: segments(member, num_groups, plan), flat)
    return jax.tree.map(lambda leaf: leaf.reshape(*codes.shape[:-1], leaf.shape[-1]), found)


def _counting_sort(key: Array, size: int, plan: Plan) -> tuple[Array, Array]:
    """XLA:CPU compiles this scalar loop to native code, which is 30 times as fast as its own sort."""
    count = jnp.zeros(size, jnp.int32).at[key].add(1, mode="promise_in_bounds")
    start = running_total(count, plan) - count

    def place(row: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        # The next slot is read after this update, so that XLA updates `free` in place.
        free, order, slot = state
        free = put(free, slot + 1, get(key, row))
        return free, put(order, row, slot), get(free, get(key, row + 1))

    state = (start, jnp.zeros_like(key), start[key[0]])
    return start, loop(0, len(key), place, state)[1]


def locate_tiles(tiles: Array, ends: Array, length: int) -> tuple[Array, Array]:
    """The fit that owns each tile and the tile's first position in it, given the running total of tiles per fit.

    Tiles past the end go to the last fit, at positions beyond its rows.
    """
    owner = jnp.minimum(_count_below(ends, tiles + 1), len(ends) - 1)
    return owner, (tiles - jnp.where(owner > 0, ends[owner - 1], 0)) * length
