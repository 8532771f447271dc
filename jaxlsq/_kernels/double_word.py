"""Arithmetic on pairs of floats (high, low), with about twice the digits of one."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq._input.types import Array, Words
from jaxlsq._input.words import unflushed

type Pair = tuple[Array, Array]

# Additions in a row that LLVM unrolls, with the products that feed them.
RUN = 4


def exact_sum(a: Array, b: Array) -> Pair:
    """a + b and its rounding error. Neither may be a constant, which older XLA would reassociate."""
    rounded = a + b
    b_part = rounded - a
    return rounded, (a - (rounded - b_part)) + (b - b_part)


def add(a: Pair, b: Pair) -> Pair:
    high, error = exact_sum(a[0], b[0])
    return high, error + (a[1] + b[1])


def multiply(a: Pair, b: Pair) -> Pair:
    """Built from products of half-words. They are exact, so a fused multiply-add cannot change them."""
    half = (np.finfo(a[0].dtype).nmant + 2) // 2
    a_head, b_head = _clear_bits(a[0], half), _clear_bits(b[0], half)
    a_tail, b_tail = a[0] - a_head, b[0] - b_head
    middle, middle_error = exact_sum(a_head * b_tail, a_tail * b_head)
    head = a_head * b_head
    high = head + middle
    return high, (middle - (high - head)) + (middle_error + a_tail * b_tail + (a[0] * b[1] + a[1] * b[0]))


def sum_along(pair: Pair, axis: int) -> Pair:
    zero = np.zeros((), pair[0].dtype)
    return exact_sum(*lax.reduce(tuple(jnp.broadcast_arrays(*pair)), (zero, zero), add, (axis,)))


def sum_rows(pair: Pair) -> Pair:
    """`sum_along` the last axis. LLVM vectorises a few additions across many outputs, but not one long chain."""
    *lead, n = pair[0].shape
    length = n // RUN
    if length < RUN:
        return sum_along(pair, len(lead))
    high, low = (word[..., : RUN * length].reshape(*lead, RUN, length) for word in pair)
    runs = sum_along((high, low), len(lead))
    high, low = (jnp.concatenate([run, word[..., RUN * length :]], -1) for run, word in zip(runs, pair))
    return sum_along((high, low), len(lead))


def exact_minus(words: Words, centre: Array) -> Pair:
    """The data less `centre`, with nothing rounded away."""
    pair = exact_sum(unflushed(words[0], centre.dtype), -centre)
    for word in words[1:]:
        high, error = exact_sum(pair[0], word.astype(centre.dtype))
        pair = exact_sum(high, error + pair[1])
    return pair


def on_grid(pair: Pair, bound: Array) -> Pair:
    """The same number, with a high word that adds exactly to others like it while their sum stays under `bound`.

    A layout, which knows only plain sums, can then add such pairs in any order.
    """
    spacing = power_of_two(bound) * (4 * float(np.finfo(bound.dtype).eps))
    high = jnp.round(pair[0] / spacing) * spacing
    return high, (pair[0] - high) + pair[1]


def power_of_two(values: Array) -> Array:
    """The largest power of two up to each value, or 1 where there is none. Scaling by it is exact."""
    power = _clear_bits(values, np.finfo(values.dtype).nmant)
    return jnp.where((power > 0) & jnp.isfinite(power), power, 1)


def _clear_bits(values: Array, bits: int) -> Array:
    integer = np.dtype(f"i{values.dtype.itemsize}")
    cleared = lax.bitcast_convert_type(values, integer) & integer.type(-(1 << bits))
    return lax.bitcast_convert_type(cleared, values.dtype)
