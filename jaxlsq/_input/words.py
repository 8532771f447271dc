"""Exact conversion of any numeric type to the floats that the solver reads."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq._input.types import FLOAT32, FLOAT64, Array, Words

# Integers and dates are exact; this is the resolution of the widest of them.
EXACT_EPSILON = 2.0**-64
_FAINT = 2.0**-110


def is_float(dtype: np.dtype) -> bool:
    """True for every real float type, bfloat16 included."""
    return dtype.kind == "f" or (dtype.kind == "V" and jnp.issubdtype(dtype, jnp.floating))


def epsilon(dtype: np.dtype) -> float:
    """The relative spacing of the values that a column of this type can hold."""
    if not is_float(dtype):
        return EXACT_EPSILON
    return max(float((np.finfo if dtype.kind == "f" else jnp.finfo)(dtype).eps), EXACT_EPSILON)


def word_count(array: Array, word: np.dtype) -> int:
    """How many floats of type `word` hold every value of `array` exactly."""
    dtype = array.dtype
    if dtype.itemsize <= 2 or (dtype.itemsize <= word.itemsize and dtype.kind not in "iumM"):
        return 1
    if dtype.kind in "iu":
        limit = 2 ** (np.finfo(word).nmant + 1)
        if dtype.itemsize < word.itemsize:
            return 1
        if isinstance(array, np.ndarray):
            values = np.ma.getdata(array)
            if -limit <= int(values.min(initial=0)) and int(values.max(initial=0)) <= limit:
                return 1
    return 3 if word == FLOAT32 and dtype.itemsize > 4 else 2


def to_words(array: Array, word: np.dtype, count: int) -> Words:
    """`array` as `count` floats that add up to it. Masked entries and NaT become NaN; dates count in days."""
    if isinstance(array, np.ma.MaskedArray):
        mask = np.ma.getmaskarray(array)
        return tuple(np.where(mask, word.type(np.nan), part) for part in to_words(array.data, word, count))
    xp = np if isinstance(array, np.ndarray) else jnp
    rest = None
    if array.dtype.kind in "mM":
        array, rest = _days(array)
    if word == FLOAT32 and array.dtype == FLOAT64:  # what would underflow stays other than zero, to be noticed
        array = xp.where(xp.abs(array) < _FAINT, xp.sign(array) * _FAINT, array)
    words = []
    with np.errstate(invalid="ignore", over="ignore"):
        for _ in range(count - 1):
            head = array.astype(word, copy=False)
            if is_float(array.dtype):
                array = xp.where(xp.isfinite(head), array - head.astype(array.dtype), 0)
            else:
                # The largest integers round up to a float that is out of their range.
                head = xp.minimum(head, np.nextafter(word.type(np.iinfo(array.dtype).max), word.type(0)))
                array = (array - head.astype(array.dtype)).astype(f"i{array.dtype.itemsize}")
            if rest is not None:
                array, rest = array + rest, None
            words.append(head)
        return (*words, array.astype(word, copy=False))


def narrow_codes(codes: Array | None) -> Array | None:
    """Codes that JAX can take as they are. It would wrap NumPy's large negative ones around."""
    return np.maximum(codes.astype(np.int64), -1).astype(np.int32) if isinstance(codes, np.ndarray) else codes


def _days(times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Days since 1970, or the length in days, as a float64 and its rounding error."""
    if np.datetime_data(times.dtype)[0] in ("Y", "M", "W"):
        times = times.astype(f"{times.dtype.kind}8[D]")
    unit, step = np.datetime_data(times.dtype)
    per_day = int(np.timedelta64(1, "D") / np.timedelta64(1, unit))  # type: ignore[call-overload]
    whole, ticks = np.divmod(times.astype(np.int64) * step, per_day)
    # Towards zero, so that a short negative duration keeps its digits.
    negative = whole < 0
    whole, ticks = (whole + negative).astype(FLOAT64), ticks - negative * per_day
    fraction = ticks / per_day
    # What that division rounded away. `per_day` has at most 31 significant bits, so parts of 21 multiply exactly.
    high = np.round(fraction * 2.0**21) / 2.0**21
    middle = np.round((fraction - high) * 2.0**42) / 2.0**42
    lost = (ticks - high * per_day - middle * per_day - (fraction - high - middle) * per_day) / per_day
    days = np.where(np.isnat(times), np.nan, whole + fraction)
    return days, fraction - (days - whole) + lost


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def unflushed(values: Array, work: np.dtype) -> Array:
    """`values` in the type `work`. XLA reads a subnormal number as zero, which would give a wrong fit that looks right.

    So its bits are read. If it is subnormal in `work` too, it becomes a tiny normal one, which is noticed.
    """
    if values.dtype.itemsize < 4:
        values = values.astype(FLOAT32)
    kind, integer = np.finfo(values.dtype), np.dtype(f"i{values.dtype.itemsize}")
    bits = lax.bitcast_convert_type(values, integer)
    size = bits & np.iinfo(integer).max
    if kind.bits < 8 * work.itemsize:
        small = jnp.where(bits < 0, -size, size).astype(work) * float(kind.smallest_subnormal)
        return jnp.where(size < 1 << kind.nmant, small, values.astype(work))
    # Large enough to outlast a weight below 1, yet lost in the rounding of any data that is not refused as faint.
    stand_in = np.asarray(np.finfo(work).tiny * 2 ** (np.finfo(work).nmant // 3), values.dtype).view(integer)
    # Chosen among integers, which a CPU does while it is busy with floats.
    bits = jnp.where((size > 0) & (size < 1 << kind.nmant), stand_in, bits)
    return lax.bitcast_convert_type(bits, values.dtype).astype(work)


unflushed.defjvp(lambda work, primals, tangents: (unflushed(primals[0], work), tangents[0].astype(work)))


def minus(words: Words, centre: Array) -> Array:
    """The data less `centre`, in the type of `centre`, rounded only after the subtraction."""
    difference = words[0].astype(centre.dtype, copy=False) - centre
    for word in words[1:]:
        difference = difference + word.astype(centre.dtype, copy=False)
    return difference
