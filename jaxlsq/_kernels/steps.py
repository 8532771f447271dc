"""The two loops of a compiled program over its fits: a block at a time, and the queue of those to do again."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxlsq._input.types import Array
from jaxlsq._kernels.native import get, loop, put


def whole_shape(part: tuple[int, ...], totals: Sequence[int], sizes: Sequence[int]) -> tuple[int, ...]:
    """The shape of all blocks together. An axis of size 1 where a block has more is shared by all, and stays so."""
    return (*(total if own == size else own for own, total, size in zip(part, totals, sizes)), *part[len(totals) :])


def in_steps(
    block: Callable[..., Any], totals: Sequence[int], sizes: Sequence[int], last: bool = False, steps: Array = None
) -> Any:
    """Join the pytrees (*sizes, ...) that `block(*starts)` gives into one of (*totals, ...), or on the `last` axes.

    The last block along each axis overlaps its neighbour, so nothing is padded. Blocks beyond `steps` are zeros.
    """
    zero, counts = jnp.int32(0), [math.ceil(total / size) for total, size in zip(totals, sizes)]
    if math.prod(counts) == 1:
        return block(*[zero] * len(totals))
    block = jax.jit(block)  # traced once, for its shapes and for the loop

    def step(number: Array, results: Any) -> Any:
        starts: list[Array] = []
        for count, total, size in reversed([*zip(counts, totals, sizes)]):
            starts.insert(
                0, zero if count == 1 else jnp.minimum(lax.rem(number, jnp.int32(count)) * size, total - size)
            )
            number = lax.div(number, jnp.int32(count))

        def paste(whole: Array, part: Array) -> Array:  # along a shared axis the start is clamped to 0
            rest = [zero] * (part.ndim - len(starts))
            return lax.dynamic_update_slice(
                whole, part, rest + starts if last else starts + rest, allow_negative_indices=False
            )

        return jax.tree.map(paste, results, block(*starts))

    def room(part: Any) -> Array:
        shape = (*part.shape[: -len(totals)], *totals) if last else whole_shape(part.shape, totals, sizes)
        return jnp.zeros(shape, part.dtype)

    return loop(
        0,
        math.prod(counts) if steps is None else steps,
        step,
        jax.tree.map(room, block.eval_shape(*[zero] * len(totals))),
    )


def pick(results: Any, fit: Array, target: Array) -> Any:
    """From fields (fits, k or 1, ...), those of one target of each fit."""
    return jax.tree.map(lambda leaf: leaf[fit, target % leaf.shape[1]], results)


def redo(flags: Array, again: Callable[[Array, Array, Array, Any], Any], results: Any, size: int, serial: bool) -> Any:
    """Replace the results (fits, k or 1, ...) of the targets that `flags` (fits, k) marks, `size` at a time.

    `again(fit, target, live, old)` gives theirs as (size, ...). Those that are not `live` only fill the last step.
    """
    (fits, k), flags = flags.shape, flags.ravel()
    pending = flags.sum(dtype=jnp.int32)
    queue = lax.cond(pending > 0, lambda: _true_indices(flags, serial), lambda: jnp.zeros(len(flags), jnp.int32))

    def step(number: Array, results: Any) -> Any:
        slot = number * size + jnp.arange(size, dtype=jnp.int32)
        live = slot < pending
        fit, target = jnp.divmod(queue[jnp.where(live, slot, slot[0])], k)

        def replace(whole: Array, part: Array) -> Array:
            return whole.at[jnp.where(live, fit, fits), target % whole.shape[1]].set(part, mode="drop")

        return jax.tree.map(replace, results, again(fit, target, live, pick(results, fit, target)))

    return loop(0, (pending + size - 1) // size, step, results)


def _true_indices(flags: Array, serial: bool) -> Array:
    """The indices at which `flags` is true, in order, then arbitrary ones."""
    if not serial:
        return jnp.flatnonzero(flags, size=len(flags)).astype(jnp.int32)

    def place(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        found, slot = state
        return put(found, index, slot), slot + get(flags, index)

    return loop(0, len(flags), place, (jnp.zeros(len(flags), jnp.int32), jnp.int32(0)))[0]
