"""Checking `absorb`, `controls` and `counts`, which change a model and have no parameters in it."""

from collections.abc import Sized
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlsq._input.arrays import Pieces, as_array, as_labels, as_pieces, is_jax, is_traced, width
from jaxlsq._input.labels import column_names, library_of, pandas_axes
from jaxlsq._input.types import Array
from jaxlsq._input.words import narrow_codes
lazy from jaxlsq._input.numeric import columns_of, is_missing, series_as_array  # plain arrays need no narwhals

# Every two factors are searched for the levels that connect them.
MAX_FACTORS = 8
LARGEST_CODE = np.iinfo(np.int32).max


class Extras(NamedTuple):
    """Every array starts with the batch axes, and those of size 1 broadcast."""

    factors: tuple[Array, ...] = ()  # (*batch, n) integers; negative where the level is missing
    controls: Pieces = ()  # (*batch, n, columns)
    counts: Array | None = None  # (*batch, n)

    @property
    def given(self) -> bool:
        return bool(self.factors or self.controls) or self.counts is not None

    def batch_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = {f"absorb[{i}]": codes.shape[:-1] for i, codes in enumerate(self.factors)}
        shapes |= {"controls": self.controls[0].shape[:-2]} if self.controls else {}
        return shapes if self.counts is None else shapes | {"counts": self.counts.shape[:-1]}


def as_extras(absorb: Any, controls: Any, counts: Any, rank: int, n: int) -> Extras:
    """For `rank` batch axes of `n` rows."""
    factors = tuple(_per_row(codes, "absorb", rank, n) for codes in as_factors(absorb, rank))
    if counts is not None:
        if library_of(counts) and not column_names(counts):  # a null, which pandas cannot tell from a NaN
            counts = np.ma.masked_where(is_missing(values := as_array(counts, "counts")), values)
        if (counts := as_array(counts, "counts")).dtype.kind in "mM":
            raise TypeError("counts are dates or durations; they must say how many times each row occurs")
        counts = _per_row(counts.filled(0) if isinstance(counts, np.ma.MaskedArray) else counts, "counts", rank, n)
    return Extras(factors, as_controls(controls, rank, n), counts)


def axes_of(absorb: Any, controls: Any, counts: Any) -> dict[str, list[Any]]:
    """The pandas labels of each argument's rows."""
    factors = absorb if isinstance(absorb, tuple | list) and len(absorb) <= MAX_FACTORS else [absorb]
    axes = {f"absorb[{i}]": pandas_axes(codes)[:1] for i, codes in enumerate(factors)}
    return axes | {"controls": pandas_axes(controls)[:1], "counts": pandas_axes(counts)}


def as_factors(absorb: Any, rank: int) -> tuple[Array, ...]:
    """One array of codes, a tuple of them, or a frame's columns. For a batch, a nested list is one array."""
    if absorb is None:
        return ()
    if column_names(absorb) and not rank:
        absorb = tuple(columns_of(absorb))
    several = isinstance(absorb, tuple if rank else tuple | list) and (not absorb or _has_rows(absorb[0]))
    if several and len(absorb) > MAX_FACTORS:
        raise ValueError(
            f"absorb has {len(absorb):,} factors, above the limit of {MAX_FACTORS}; each is a code per row"
        )
    return tuple(map(as_level_codes, absorb if several else [absorb]))


def _has_rows(value: Any) -> bool:
    return isinstance(value, Sized) and not isinstance(value, str) and getattr(value, "shape", None) != ()


def as_level_codes(given: Any) -> Array:
    if library_of(given) and not column_names(given):
        given = series_as_array(given, masked=True)
    codes = given if isinstance(given, jax.Array) else jax.numpy.asarray(given) if is_jax(given) else as_labels(given)
    if codes.dtype.kind == "b" or codes.size == 0:
        codes = codes.astype(np.int32)
    if codes.dtype.kind not in "iu":
        raise TypeError(
            f"absorb must hold integer codes, not {codes.dtype}; get them with np.unique(labels, return_inverse=True), "
            "or use regress(..., absorb=). A column of numbers belongs in controls"
        )
    if isinstance(codes, np.ma.MaskedArray):
        codes = np.where(np.ma.getmaskarray(codes), -1, np.minimum(codes.data, np.uint64(2**31)).astype(np.int64))
    if codes.dtype == np.int32:
        return codes
    if is_traced(codes):  # a code that 32 bits cannot hold is missing, and is not taken for another
        narrow = codes.astype(np.int32)
        return jax.numpy.where(narrow.astype(codes.dtype) == codes, narrow, np.int32(-1))
    if (top := int(codes.max())) > LARGEST_CODE:
        raise ValueError(
            f"absorb holds the code {top:,}, above the limit of {LARGEST_CODE:,}; number the levels with "
            "np.unique(ids, return_inverse=True)"
        )
    return narrow_codes(codes) if isinstance(codes, np.ndarray) else codes.clip(min=-1).astype(np.int32)


def _per_row(values: Array, name: str, rank: int, n: int) -> Array:
    if values.shape[-1:] != (n,) or values.ndim not in (1, rank + 1):
        per_fit = f", or {rank} batch axes before that" if rank else ""
        several = "; pass several factors as a tuple" if name == "absorb" and values.ndim > 1 else ""
        raise ValueError(f"{name} has shape {values.shape} but X has {n} rows; it must be ({n},){per_fit}{several}")
    return values.reshape(*[1] * (rank + 1 - values.ndim), *values.shape)


def as_controls(controls: Any, rank: int, n: int) -> Pieces:
    if controls is None:
        return ()
    pieces, shape = as_pieces(controls, "controls")
    if len(shape) == 1:
        pieces = (pieces[0][:, None],)
    if not shape or pieces[0].shape[-2] != n or pieces[0].ndim not in (2, rank + 2):
        per_fit = f", or {rank} batch axes before that" if rank else ""
        raise ValueError(f"controls has shape {shape} but X has {n} rows; it must be ({n}, columns){per_fit}")
    return tuple(piece[(None,) * (rank + 2 - piece.ndim)] for piece in pieces) if width(pieces) else ()
