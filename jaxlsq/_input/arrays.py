"""Turning what callers pass into arrays of real numbers, without copying or rounding them."""

import functools
import numbers
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq._input.labels import column_names, library_of
from jaxlsq._input.objects import LONG_INTEGER, real_numbers
from jaxlsq._input.types import FLOAT32, FLOAT64, Array, Words
from jaxlsq._input.words import is_float, to_words, word_count
lazy from jaxlsq._input.numeric import frame_as_arrays, series_as_array  # plain arrays need no narwhals

# Arrays (..., n, columns) that stand side by side. Each keeps its own type.
type Pieces = tuple[Array, ...]


class Columns(tuple):  # type: ignore[type-arg]
    """One or more NumPy arrays (n,), each with its own type, that stand for a matrix (n, p) without being copied."""


def as_array(values: Any, name: str) -> Array:
    """A JAX array as it is, and anything else as a NumPy array of numbers or times, masked if it was."""
    return side_by_side(as_pieces(values, name)[0])


def as_pieces(values: Any, name: str) -> tuple[Pieces, tuple[int, ...]]:
    """The pieces, and the shape that they stand for."""
    if column_names(values):
        values = frame_as_arrays(values)
    if isinstance(values, Columns):
        return tuple(_numeric(column, name)[:, None] for column in values), (len(values[0]), len(values))
    array = _numeric(values, name)
    return (array,), array.shape


def as_labels(values: Any) -> np.ndarray:
    """Values of any type as a NumPy array, in which none has changed and what is missing still shows."""
    array = _as_numpy(values)
    if isinstance(values, list | tuple) and array.dtype.kind in "UST" and not np.ma.isMaskedArray(array):
        return np.asarray(values, object)  # NumPy turns a NaN among text into "nan"
    return array


def _as_numpy(values: Any) -> np.ndarray:
    """`np.asarray`, but for its habits of dropping masks and of rounding integers beside a float or a null."""
    if library_of(values):
        return series_as_array(values)
    if _holds_masks(values):
        gap = np.ma.array(False, mask=True)  # `np.ma.masked` is a float, and would make floats of the others
        return np.ma.stack([gap if part is np.ma.masked else _as_numpy(part) for part in values])
    array = np.asanyarray(values)
    if isinstance(values, list | tuple) and array.dtype == FLOAT64 and (abs(array) >= LONG_INTEGER).any():
        objects = np.asarray(values, object)
        return objects if any(isinstance(value, numbers.Integral) for value in objects.flat) else array
    return array if np.ma.isMaskedArray(array) else np.asarray(array)


def _holds_masks(values: Any) -> bool:
    if not isinstance(values, list | tuple):
        return False
    types = set(map(type, values))
    nested = not types.isdisjoint((list, tuple))
    return any(issubclass(kind, np.ma.MaskedArray) for kind in types) or (nested and any(map(_holds_masks, values)))


def _numeric(values: Any, name: str) -> Array:
    if not isinstance(values, jax.Array):
        if hasattr(values, "toarray"):
            raise TypeError(f"{name} is a sparse matrix, but jaxlsq fits dense data; pass {name}.toarray()")
        try:
            values = _as_numpy(values)
        except jax.errors.TracerArrayConversionError:
            values = jnp.asarray(values)
        except ValueError as error:
            if library_of(values):
                raise
            raise ValueError(
                f"{name} is ragged; give fit_groups one long array and a group code per row, or pad with weights of 0"
            ) from error
    kind = values.dtype.kind
    if kind in "fiubmM" or is_float(values.dtype):
        return values
    if kind == "O":
        return real_numbers(values, name)
    if kind == "c":
        raise TypeError(f"{name} is complex, but jaxlsq fits real numbers; pass its real and imaginary parts apart")
    what = "text" if kind in "UST" else f"values of type {values.dtype}"
    raise TypeError(f"{name} holds {what}, not numbers; convert it first, as with {name}.astype(float)")


def side_by_side(pieces: Pieces) -> Array:
    """The pieces as one array. Those of unlike types become floats, with NaN for what is missing and times in days."""
    if len(pieces) == 1:
        return pieces[0]
    if len({piece.dtype for piece in pieces}) == 1:
        return (np.ma if any(map(np.ma.isMaskedArray, pieces)) else np).concatenate(pieces, axis=-1)
    # NumPy's own promotion would round long integers beside floats, and refuse dates.
    words = joined_words(pieces, exact_type(pieces))
    return functools.reduce(np.add, words[1:], words[0].astype(np.longdouble)) if len(words) > 1 else words[0]


def broadcast_pieces(pieces: Pieces) -> Pieces:
    """With one batch shape. NumPy's are not copied."""
    batch = np.broadcast_shapes(*(piece.shape[:-2] for piece in pieces))

    def whole(piece: Array) -> Array:
        if isinstance(piece, np.ma.MaskedArray):
            return np.ma.array(whole(piece.data), mask=whole(np.ma.getmaskarray(piece)))
        return namespace(piece).broadcast_to(piece, batch + piece.shape[-2:])

    return tuple(piece if piece.shape[:-2] == batch else whole(piece) for piece in pieces)


def width(pieces: Pieces) -> int:
    return sum(piece.shape[-1] for piece in pieces)


def is_jax(*values: Any) -> bool:
    return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(values))


def is_traced(*values: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def namespace(*values: Any) -> Any:
    """`jax.numpy` if any array among these is JAX's, else `numpy`."""
    return jnp if is_jax(values) else np


def known(values: Array) -> Array:
    """Zeros in place of what is aliased or invalid. Masking only the result would leave NaN in gradients."""
    xp = namespace(values)
    return xp.where(xp.isfinite(values), values, 0)


def nan_unless(defined: Array, values: Array) -> Array:
    return _nan_unless(defined, values) if is_jax(defined, values) else np.where(defined, values, np.nan)


@jax.jit  # jax_debug_nans would stop at the constant
def _nan_unless(defined: Array, values: Array) -> Array:
    return jnp.where(defined, values, jnp.nan)


def exact_type(arrays: Iterable[Array]) -> np.dtype:
    """float32 if every array holds floats that are no wider, else float64."""
    return FLOAT32 if all(is_float(array.dtype) and array.dtype.itemsize <= 4 for array in arrays) else FLOAT64


def result_type(arrays: Iterable[Array], jax_result: bool) -> np.dtype:
    """The float type of what is computed from `arrays`: JAX's promotion for a JAX result, and at least float32."""
    if not jax_result:
        return exact_type(arrays)
    floats = [array for array in arrays if is_float(array.dtype)]
    return np.dtype(jax.dtypes.canonicalize_dtype(exact_type(floats) if floats else FLOAT64))


def joined_words(pieces: Pieces, word: np.dtype) -> Words:
    """The pieces as one matrix in words of type `word`. A narrower float stays as it is, to be widened when read."""
    if len(pieces) == 1 and isinstance(pieces[0], jax.Array) and _is_narrower(pieces[0].dtype, word):
        return pieces
    count = max(word_count(piece, word) for piece in pieces)
    split = [to_words(piece, word, count) for piece in pieces]
    concatenate = functools.partial(namespace(pieces).concatenate, axis=-1)
    return split[0] if len(split) == 1 else tuple(map(concatenate, zip(*split)))


def _is_narrower(dtype: np.dtype, word: np.dtype) -> bool:
    return is_float(dtype) and dtype.itemsize <= word.itemsize
