"""Ways to add many terms without a long chain of additions, whose rounding error would grow with its length.

XLA promises no order for a reduction or a scatter, and on a CPU some are one chain. In float32 such a chain is 1% off
after a million terms, so the order is set here.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxlsq._input.types import FLOAT32, Array

# A chain of this many additions keeps five digits in float32. It is no shorter than the longest tile.
LONGEST_CHAIN = 4096
# The most rows in each piece of a longer sum, and the pieces that are then added at a time.
PIECE, RUN = 512, 64


def over_rows(function: Callable[[Any], Any], rows: Any) -> Any:
    """A function that sums over the rows of a pytree (fits, n, ...). It may get pieces of fits, padded with zeros."""
    fits, n = jax.tree.leaves(rows)[0].shape[:2]
    if n <= LONGEST_CHAIN:
        return function(rows)
    # A power of two, so that rows which are split among devices can stay where they are.
    pieces = 1 << ((n - 1) // PIECE).bit_length()

    def cut(values: Array) -> Array:
        padded = jnp.pad(values, [(0, 0), (0, -n % pieces), *[(0, 0)] * (values.ndim - 2)])
        return padded.reshape(fits * pieces, math.ceil(n / pieces), *values.shape[2:])

    def add(sums: Array) -> Array:
        while len(sums) > fits:  # without the barrier, XLA may join the reductions into one
            run = min(RUN, len(sums) // fits)
            sums = lax.reduce_sum(lax.optimization_barrier(sums).reshape(len(sums) // run, run, *sums.shape[1:]), (1,))
        return sums

    return jax.tree.map(add, function(jax.tree.map(cut, rows)))


def depth(rows: int) -> int:
    """The longest chain of additions in `over_rows`."""
    return rows if rows <= LONGEST_CHAIN else PIECE + RUN * math.ceil(math.log(rows / PIECE, RUN))


def add_in_turn(sums: Any, owner: Array, fits: int) -> Any:
    """Add up the sums of tiles, whose owners are in order, into their fits. Each fit is one chain."""
    return jax.tree.map(lambda leaf: jax.ops.segment_sum(leaf, owner, fits, indices_are_sorted=True), sums)


def add_in_runs(sums: Any, owner: Array, fits: int) -> Any:
    """`add_in_turn`, with many float32 tiles first added in runs of √tiles. It can be differentiated."""
    tiles = len(owner)
    if tiles <= LONGEST_CHAIN or all(leaf.dtype != FLOAT32 for leaf in jax.tree.leaves(sums)):
        return add_in_turn(sums, owner, fits)
    length = math.isqrt(tiles)
    run, runs = owner + jnp.arange(tiles, dtype=owner.dtype) // length, fits + tiles // length
    # A number that is no run has a sum of zero, so any owner will do for it.
    run_owner = jnp.zeros_like(owner, shape=runs).at[run].set(owner, indices_are_sorted=True)
    return jax.tree.map(lambda leaf: jax.ops.segment_sum(leaf, run_owner, fits), add_in_turn(sums, run, runs))


def add_in_pairs(sums: Any, owner: Array, start: Array, stop: Array) -> Any:
    """The sums of tiles `start` to `stop` for each fit, as a tree. Unlike a scatter, it is deterministic on a GPU."""
    tile = jnp.arange(len(owner), dtype=jnp.int32)

    def take(sums: Any, index: Array, wanted: Array) -> Any:
        def one(leaf: Array) -> Array:
            taken = leaf.at[index].get(mode="clip")
            return jnp.where(jnp.expand_dims(wanted, range(1, leaf.ndim)), taken, jnp.zeros_like(taken))

        return jax.tree.map(one, sums)

    def double(carry: tuple[Array, Any]) -> tuple[Array, Any]:
        """Each tile holds the sum of the `span` tiles of its fit that start with it."""
        span, sums = carry
        return 2 * span, jax.tree.map(jnp.add, sums, take(sums, tile + span, tile + span < stop[owner]))

    longest = (stop - start).max()
    return take(lax.while_loop(lambda carry: carry[0] < longest, double, (jnp.int32(1), sums))[1], start, start < stop)


def add_compensated(total: Any, lost: Any, part: Any) -> tuple[Any, Any]:
    """A step of Kahan's summation: the new total, and what rounding has kept out of it."""

    def loss(old: Array, new: Array, term: Array) -> Array:
        return jnp.where(jnp.isfinite(new), term - (new - old), jnp.zeros_like(new))

    term = jax.tree.map(jnp.add, part, lost)
    new = jax.tree.map(jnp.add, total, term)
    return new, jax.tree.map(loss, total, new, term)
