"""`Sums` as one row of 64-bit patterns, which keep every digit in a `scan` carry even when x64 is off."""

import functools
import itertools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq._input.arrays import known
from jaxlsq._input.types import FLOAT32, FLOAT64, NAN, Array
from jaxlsq._kernels import double_word as dw
from jaxlsq._kernels.sums import Sums

# What turning a float32 into a float64 adds to its exponent field, and to the length of its fraction.
_EXTRA_BIAS, _EXTRA_BITS = 1023 - 127, 52 - 23


class Packing(NamedTuple):
    """The slots of a row, which pickles store, are the fields of `Sums` in order. Only the count is an integer."""

    p: int
    k: int

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        p, k = self
        return (), (), (p + k,), (p + k,), (p, p + k), (k,), (), (p,)

    @property
    def size(self) -> int:
        return sum(int(np.prod(shape)) for shape in self.shapes)

    def split(self, rows: Array) -> Sums:
        """The fields (..., *shape) of rows (..., size)."""
        ends = list(itertools.accumulate(int(np.prod(shape)) for shape in self.shapes))
        fields = [
            rows[..., start:end].reshape((*rows.shape[:-1], *shape))
            for start, end, shape in zip([0, *ends], ends, self.shapes)
        ]
        return Sums(*fields)

    def join(self, sums: Sums) -> Array:
        """The inverse of `split`, for fields of one type."""
        lead, fields = sums.depth.shape, zip(sums, self.shapes)
        return jnp.concatenate([field.reshape(*lead, int(np.prod(shape))) for field, shape in fields], -1)

    def decode(self, bits: Array, work: np.dtype) -> Sums:
        return self.split(_to_floats(bits, work))._replace(count=bits[..., 0])

    def encode(self, sums: Sums) -> Array:
        return self.join(Sums(sums.count.astype(jnp.int64), *map(_to_bits, sums[1:])))

    def slots_of(self, *names: str) -> np.ndarray:
        """(size,): whether each slot belongs to one of these fields."""
        slots = np.arange(self.size)
        return np.isin(slots, np.concatenate([getattr(self.split(slots), name).ravel() for name in names]))

    def by_target(self) -> np.ndarray:
        """(k, size of one target's row): the slots that each target needs to stand alone."""
        slots = self.split(np.arange(self.size))
        rows = []
        for target in range(self.k):
            own = np.array([*range(self.p), self.p + target])
            columns = (slots.centre[own], slots.first[own], slots.second[:, own], slots.squares[target])
            rows.append(np.concatenate([np.ravel(field) for field in (*slots[:2], *columns, *slots[-2:])]))
        return np.array(rows, int).reshape(self.k, Packing(self.p, 1).size)


def add_patterns(*terms: Array) -> Array:
    """The sum of float64 patterns to about 48 bits, in float32 arithmetic."""

    def last_bit(high: Array) -> Array:
        """The signed value of the last bit of a float64 of this size."""
        return jnp.sign(high) * dw.power_of_two(jnp.abs(high)) * np.float32(2**-52)

    def to_pair(bits: Array) -> dw.Pair:
        high = _to_floats(bits, FLOAT32)
        return high, (bits & (2**_EXTRA_BITS - 1)).astype(jnp.int32).astype(FLOAT32) * last_bit(high)

    high, low = dw.exact_sum(*functools.reduce(dw.add, map(to_pair, terms)))
    steps = known(low / last_bit(high))
    # Just below a power of two, floats are twice as dense.
    steps = jnp.where((steps < 0) & (jnp.abs(high) == dw.power_of_two(jnp.abs(high))), 2 * steps, steps)
    return _to_bits(high) + steps.astype(jnp.int32)


def _to_bits(values: Array) -> Array:
    """The float64 pattern of each value. A TPU has no float64, so float32 is widened as an integer."""
    if values.dtype == FLOAT64:
        return lax.bitcast_convert_type(values, jnp.int64)
    bits = lax.bitcast_convert_type(values, jnp.int32).astype(jnp.int64)
    exponent, fraction = (bits >> 23) & 0xFF, bits & (2**23 - 1)
    magnitude = (jnp.where(exponent == 0xFF, 0x7FF, exponent + _EXTRA_BIAS) << 52) | (fraction << _EXTRA_BITS)
    return jnp.where(exponent == 0, 0, magnitude | ((bits >> 31) << 63))


def _to_floats(bits: Array, work: np.dtype) -> Array:
    if work == FLOAT64:
        return lax.bitcast_convert_type(bits, FLOAT64)
    magnitude = bits & (2**63 - 1)
    narrowed = jnp.clip((magnitude >> _EXTRA_BITS) - (_EXTRA_BIAS << 23), 0, 0xFF << 23).astype(jnp.int32)
    values = jnp.where(magnitude > 0x7FF << 52, NAN, lax.bitcast_convert_type(narrowed, work))
    return jnp.where(bits < 0, -values, values)
