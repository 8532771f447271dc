"""Guarding against a caller who writes to the memory that a frame wraps, after handing the frame over.

Copying a large table's numbers would double its memory, so for such a table a result keeps their checksums instead.
"""

import zlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from jaxlsq._input.numeric import as_numbers
from jaxlsq._input.types import FLOAT64
from jaxlsq._kernels.workers import in_parallel
from jaxlsq._tables.frames import Frame, Name, Series, column

# A block of 8-byte words that stays in the cache. Its sides are odd, so flipping every sign does not cancel in a sum.
BLOCK = (127, 511)
# A frame of up to this many cells is copied, which takes under a millisecond.
COPIED_CELLS = 1 << 20
# Polars and PyArrow are copied a column at a time, which for thousands of responses would take longer than the fit.
COPIED_COLUMNS = 256


def with_own_copies(frame: Frame, names: Iterable[Name]) -> Frame:
    """The frame, with these columns in memory that nobody else can write to."""
    native, backend = frame.to_native(), frame.implementation
    if backend.is_polars():  # only numbers can wrap foreign memory, and `clone` would share it
        numbers = [name for name in names if _holds_numbers(frame.get_column(name))]
        native = native.with_columns([_polars_copy(native[name]) for name in numbers])
    elif backend.is_pyarrow():
        pa = backend.to_native_namespace()
        for index in map(native.column_names.index, names):
            array = native.column(index)
            copy = pa.chunked_array([pa.concat_arrays([chunk]) for chunk in array.chunks], array.type)
            native = native.set_column(index, native.field(index), copy)
    else:
        native = native.copy(deep=False)
        for index in map(native.columns.tolist().index, names):
            native.isetitem(index, native.iloc[:, index].copy())
    return nw.from_native(native)


def _polars_copy(series: Any) -> Any:
    # Joining two chunks copies several times as fast as gathering.
    return series.head(1).append(series.slice(1)).rechunk() if len(series) > 1 else series.gather(range(len(series)))


def guard(frame: Frame, names: Collection[Name], read: Mapping[Name, np.ndarray]) -> tuple[Frame, dict[Name, int]]:
    """A frame to keep, and the checksums of the named columns that it may still share. Some are `read` already."""
    if len(frame) * len(frame.columns) <= COPIED_CELLS:
        if frame.implementation.is_pandas():
            return nw.from_native(frame.to_native().copy()), {}
        if len(names) <= COPIED_COLUMNS:
            return with_own_copies(frame, names), {}
    others = {name: column(frame, name) for name in names if name not in read}
    numbers = {**read, **{name: as_numbers(series) for name, series in others.items() if _holds_numbers(series)}}
    if frame.implementation.is_pandas():  # the text and categories of the other libraries cannot be written to
        frame = with_own_copies(frame, [name for name in others if name not in numbers])
    return frame, dict(zip(numbers, in_parallel(checksum, list(numbers.values()))))


def check_unchanged(frame: Frame, checksums: Mapping[Name, int]) -> None:
    for name, expected in checksums.items():
        if checksum(as_numbers(column(frame, name))) != expected:
            raise ValueError(
                f"column {name!r} has been changed in place since it was fitted, and a result does not copy the rows; "
                "call regress again, or give it a copy of the data"
            )


def _holds_numbers(series: Series) -> bool:
    dtype = series.dtype
    if dtype in (nw.Int128, nw.UInt128):  # NumPy has no such type to lend its memory in
        return False
    return dtype.is_integer() or dtype.is_float() or dtype in (nw.Boolean, nw.Date, nw.Datetime, nw.Duration)


def checksum(values: np.ndarray) -> int:
    """The CRC of each block's row and column sums, which take a quarter of the time of the CRC of all its bytes."""
    if isinstance(values, np.ma.MaskedArray):
        return checksum(values.data) ^ checksum(np.flatnonzero(values.mask))
    if values.itemsize > FLOAT64.itemsize:  # a long double has bytes of padding, which may hold anything
        values = values.astype(FLOAT64)
    step, result = BLOCK[0] * BLOCK[1] * 8 // values.itemsize, 0
    for start in range(0, len(values), step):
        part = np.ascontiguousarray(values[start : start + step])
        if len(part) == step:
            block = part.view(np.uint64).reshape(BLOCK)
            part = np.concatenate([block.sum(0), block.sum(1)])
        result = zlib.crc32(part.view(np.uint8).data, result)
    return result
