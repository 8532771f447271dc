"""Putting the parts of a stream one under another, though their types may differ."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from jaxlsq._input.encodings import cast_arrow, is_decimal, storage_type, without_categories
from jaxlsq._input.numeric import as_floats, as_numbers
from jaxlsq._input.objects import LONG_INTEGER
from jaxlsq._tables.frames import Frame, Series, new_series
from jaxlsq._tables.keys import Instant, check_comparable, comparable

# The days before and after 1970 that 64 bits of nanoseconds reach.
NANOSECOND_DAYS = 106_751


def stacked(frames: Sequence[Frame]) -> Frame:
    """One frame under another. A column may change type between them, as from integers to floats."""
    backend, natives = frames[0].implementation, [frame.to_native() for frame in frames]
    if len(frames) == 1:
        return frames[0]
    if backend.is_polars():
        options: dict[str, Any] = {"how": "vertical_relaxed"}
    elif backend.is_pyarrow():
        return nw.from_native(backend.to_native_namespace().concat_tables(natives, promote_options="permissive"))
    else:
        options = {"ignore_index": True}
    return nw.from_native(backend.to_native_namespace().concat(natives, **options))


def stacked_keys(parts: Sequence[Series]) -> Series:
    """The keys of several parts as one column, in which equal keys are equal however each part stored them."""
    name = parts[0].name
    examples = [comparable(keys.drop_nulls().head(1)) for keys in parts]
    for index, example in enumerate(examples):  # the libraries would turn 7 into "7", or keep the two apart
        check_comparable(name, itertools.chain(*examples[:index]), example)
    filled = [index for index, example in enumerate(examples) if example] or [0]
    alike = dict(zip(filled, _in_one_type([parts[index] for index in filled], examples[filled[0]])))
    parts = [alike[i] if i in alike else _nulls(len(keys), alike[filled[0]]) for i, keys in enumerate(parts)]
    if any(keys.dtype.is_float() for keys in parts):
        _check_not_rounded(parts)
    joined = stacked([keys.to_frame() for keys in parts]).get_column(name)
    if joined.dtype.is_float():  # joining signed and unsigned integers may give floats
        _check_not_rounded(parts)
    return joined


def _nulls(count: int, like: Series) -> Series:
    """A column without a value has whatever type its reader guessed."""
    native, backend = like.to_native(), like.implementation
    if backend.is_pandas():
        nulls = native.head(0).reset_index(drop=True).reindex(range(count))
    elif backend.is_polars():
        nulls = native.clear(count)
    else:
        pa = backend.to_native_namespace()
        nulls = pa.chunked_array([pa.nulls(count, native.type)])
    return nw.from_native(nulls, series_only=True).alias(like.name)


def _in_one_type(parts: Sequence[Series], example: list[Any]) -> Sequence[Series]:
    """Settle the differences that the libraries refuse, or settle wrongly."""
    backend = parts[0].implementation
    if len(set(map(storage_type, parts))) > 1:
        parts = [without_categories(keys) for keys in parts]
    if len(set(map(storage_type, parts))) == 1:
        return parts
    if isinstance(example[0], Instant):
        return _in_one_zone(parts)
    if backend.is_pandas():  # pandas joins unlike types as objects, which changes no value
        return parts
    if any(keys.dtype.is_numeric() for keys in parts):
        parts = [keys.cast(nw.Int8()) if keys.dtype == nw.Boolean else keys for keys in parts]
    if backend.is_pyarrow() and any(map(is_decimal, parts)):  # PyArrow would give the integers too few digits
        whole = backend.to_native_namespace().decimal128(20)
        parts = [cast_arrow(keys, whole) if keys.dtype.is_integer() else keys for keys in parts]
    return parts


def _in_one_zone(parts: Sequence[Series]) -> list[Series]:
    """Dates and times in the finest of their units, and in UTC if their zones differ."""
    name, backend, times = parts[0].name, parts[0].implementation, [as_numbers(keys) for keys in parts]
    unit = functools.reduce(np.promote_types, [values.dtype for values in times], np.dtype("datetime64[ms]"))
    coarser = (values for values in times if values.dtype != unit)
    if unit == "datetime64[ns]" and any((abs(as_floats(values)) > NANOSECOND_DAYS).any() for values in coarser):
        raise TypeError(
            f"column {name!r} holds nanoseconds in one batch, and in another dates beyond their range of 1678 to "
            "2261; cast it to one unit"
        )
    zones = {getattr(keys.dtype, "time_zone", None) for keys in parts}
    parts = [new_series(name, values.astype(unit), backend) for values in times]
    if zones == {None}:
        return parts
    zone = str(zones.pop()) if len(zones) == 1 else "UTC"
    return [keys.dt.replace_time_zone("UTC").dt.convert_time_zone(zone) for keys in parts]


def _check_not_rounded(parts: Sequence[Series]) -> None:
    for keys in (keys.drop_nulls() for keys in parts if keys.dtype.is_integer() or is_decimal(keys)):
        if len(keys) and max(-int(keys.min()), int(keys.max())) > LONG_INTEGER:
            raise TypeError(
                f"column {keys.name!r} changes type between batches, and holds integers that floats would round; "
                'read it as text or as nullable integers, such as "Int64" in pandas'
            )
