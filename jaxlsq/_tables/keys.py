"""Key columns to group codes: 0 for the smallest key, with the missing key last."""

import datetime
import numbers
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
lazy import pyarrow as pa
lazy import pyarrow.compute as pc

from jaxlsq._input.encodings import is_arrow_float16, nan_as_null, unwrapped, without_categories
from jaxlsq._input.numeric import as_numbers, from_objects, python_values
from jaxlsq._kernels.workers import in_parallel
from jaxlsq._layouts.grouping import PROBE_ROWS
from jaxlsq._tables.frames import Name, Series, new_series, take

# Coding only the first row of each run of equal keys pays from about this length of run.
MIN_RUN = 4
# Rows that one worker searches for the ends of runs.
RUN_BLOCK = 1 << 20
# Shuffled keys have usually all appeared after so many rows.
SEARCH_ROWS = 1 << 17


class Coded(NamedTuple):
    codes: np.ndarray  # (rows,)
    examples: np.ndarray  # (groups,): a row of each group


def code_keys(columns: Sequence[Series]) -> Coded:
    coded = _code_column(columns[0])
    for series in columns[1:]:
        inner = _code_column(series)
        pairs = coded.codes.astype(np.int64) * len(inner.examples) + inner.codes
        coded = _code_column(new_series("", pairs, series.implementation))
    return coded


def distinct_keys(columns: Sequence[Series], coded: Coded) -> list[Series]:
    """The key of each group, in the types that the keys came in."""
    return [nan_as_null(take(series, coded.examples)) for series in columns]


def _code_column(series: Series) -> Coded:
    if series.dtype.is_nested():
        raise TypeError(f"column {series.name!r} holds {series.dtype} values, which cannot be keys; split it up first")
    if series.dtype == nw.Object and series.implementation.is_polars():
        raise TypeError(f"column {series.name!r} holds Python objects, which Polars cannot compare; cast them first")
    if len(series) == 0:
        return Coded(np.zeros(0, np.int32), np.zeros(0, np.intp))
    series = unwrapped(series)
    if series.dtype.is_float() or is_arrow_float16(series):  # NaN joins null, and −0 joins 0
        series = new_series(series.name, as_numbers(series) + np.float32(0), series.implementation)
    head = series.head(PROBE_ROWS)
    if len(series) > PROBE_ROWS and not head.null_count() and len(_run_starts(head)) * MIN_RUN <= PROBE_ROWS:
        starts = _run_starts(series)
        runs = _code_values(series[starts])
        return Coded(np.repeat(runs.codes.astype(np.int32), np.diff(starts, append=len(series))), starts[runs.examples])
    return _code_values(series)


def _run_starts(series: Series) -> np.ndarray:
    # Integers are compared in NumPy: the frame libraries give packed bits, which would have to be unpacked.
    keys: Any = as_numbers(series) if series.dtype in (nw.Int32, nw.Int64) and not series.null_count() else series

    def starts(first: int) -> np.ndarray:
        part = keys[first - 1 : first + RUN_BLOCK]
        changes = part[1:] != part[:-1]
        return first + np.flatnonzero(changes if keys is not series else changes.fill_null(True).to_numpy())

    return np.concatenate([[0], *in_parallel(starts, range(1, len(series), RUN_BLOCK))])


def _code_values(series: Series) -> Coded:
    ids = _identify(series)
    size = int(ids.max()) + 1
    example, step = np.full(size, -1), max(SEARCH_ROWS, size)
    for start in range(0, len(ids), step):
        part = ids[start : start + step]
        example[part] = np.arange(start, start + len(part))
        if example.min() >= 0:
            break
    used = np.flatnonzero(example >= 0)
    code = np.zeros(size, np.int32)
    if len(used) > 1:
        distinct = series[example[used]]
        if _holds_date_objects(distinct):  # Python neither equates nor orders dates and times with and without a zone
            instants = _code_values(new_series("", as_numbers(distinct), series.implementation))
            code[used] = instants.codes
            return Coded(code[ids], example[used[instants.examples]])
        used = used[_sort_order(distinct)]
    if np.array_equal(used, np.arange(size)):
        return Coded(ids, example)
    code[used] = np.arange(len(used))
    return Coded(code.take(ids, mode="clip"), example[used])


def _holds_date_objects(series: Series) -> bool:
    is_object = series.implementation.is_pandas() and series.to_native().dtype == object
    return is_object and all(isinstance(value, datetime.date) for value in series.drop_nulls())


def _identify(series: Series) -> np.ndarray:
    """Small integers from 0, equal where the keys are equal, in no order and perhaps with gaps.

    A result keeps them, so they are never a view of the caller's array.
    """
    dtype, backend, native = series.dtype, series.implementation, series.to_native()
    if dtype.is_integer() and dtype not in (nw.Int128, nw.UInt128) and not series.null_count():
        values = as_numbers(series)
        low, high = values.min(), values.max()
        if int(high) - int(low) < len(values):
            return np.subtract(values, low, dtype=np.int32, casting="unsafe")  # the difference fits 32 bits
    library = backend.to_native_namespace()
    if backend.is_polars():
        return _identify_polars(library, native)
    if backend.is_pyarrow():
        return _identify_arrow(library, native.unify_dictionaries().combine_chunks())
    ids = (
        native.array.codes.copy()
        if isinstance(native.dtype, library.CategoricalDtype)
        else library.factorize(native)[0]
    )
    return ids if ids.min() >= 0 else ids.astype(np.int64) + 1


def _identify_polars(pl: Any, series: Any) -> np.ndarray:
    if series.null_count() == len(series):
        return np.zeros(len(series), np.int32)
    if series.dtype == pl.String:
        # Categories of their own, so that the keys stay out of the process-wide ones that Polars 1.32 brought.
        own = pl.Categorical(pl.Categories.random()) if hasattr(pl, "Categories") else pl.Categorical
        ids = series.cast(own).to_physical()
    elif series.dtype in (pl.Categorical, pl.Enum):
        ids = series.to_physical()
    elif series.dtype == pl.Decimal:  # which early versions cannot hash
        return _identify_polars(pl, series.cast(pl.String))
    else:
        distinct = series.to_physical().drop_nulls().unique()
        ids = series.to_physical().replace_strict(distinct, pl.int_range(len(distinct), dtype=pl.Int32, eager=True))
    return (ids.cast(pl.Int64).fill_null(-1) + 1 if ids.null_count() else ids).to_numpy()


def _identify_arrow(pa: Any, array: Any) -> np.ndarray:
    if array.null_count == len(array):
        return np.zeros(len(array), np.int32)
    if not pa.types.is_dictionary(array.type):
        return array.dictionary_encode(null_encoding="encode").indices.to_numpy()
    # A dictionary may hold a value twice, or hold the null itself.
    values = pa.concat_arrays([array.dictionary, pa.nulls(1, array.dictionary.type)])
    return _identify_arrow(pa, values)[array.indices.cast(pa.int32()).fill_null(len(values) - 1).to_numpy()]


def _sort_order(keys: Series) -> np.ndarray:
    """The order of distinct keys. Categories that have an order of their own keep it."""
    backend, native = keys.implementation, keys.to_native()
    if backend.is_polars():
        # Before Polars 1.32, categories sort in the order in which they were first read.
        plain = without_categories(keys) if keys.dtype == nw.Categorical else keys
        return plain.to_native().arg_sort(nulls_last=True).to_numpy()
    if backend.is_pyarrow():
        array = native.unify_dictionaries().combine_chunks()
        if pa.types.is_dictionary(array.type):
            array = array.indices if array.type.ordered else array.dictionary_decode()
        return pc.sort_indices(array).to_numpy()
    rank = backend.to_native_namespace().factorize(native, sort=True)[0]
    return np.argsort(np.where(rank < 0, len(rank), rank))


_TIMES = (datetime.date, datetime.time, datetime.timedelta)


class Instant(NamedTuple):
    """A date or time as a key. Python's own types stop at microseconds, and do not equate a date with its midnight."""

    nanoseconds: int


def comparable(series: Series) -> list[Any]:
    """Keys as Python values that are equal whatever library, width, unit or time zone they were stored in."""
    values = python_values(series)
    first = next((value for value in values if isinstance(value, _TIMES)), None)
    if first is None:
        return values
    series = without_categories(series)
    times = as_numbers(series) if series.dtype.is_temporal() else from_objects(values, series.name)
    tick = int(np.timedelta64(1, np.datetime_data(times.dtype)[0]) / np.timedelta64(1, "ns"))  # type: ignore[call-overload]
    ticks = times.astype(np.int64).tolist()
    if isinstance(first, datetime.date):
        return [None if value is None else Instant(count * tick) for value, count in zip(values, ticks)]
    # A duration or a time of day stands for itself, unless it is finer than Python's own.
    kind = "time" if isinstance(first, datetime.time) else "duration"
    return [(kind, n * tick) if value is not None and n * tick % 1000 else value for value, n in zip(values, ticks)]


def check_comparable(name: Name, known: Iterable[Any], given: Iterable[Any]) -> None:
    """Raise if keys could never match, like 7 and "7"."""

    def kinds(values: Iterable[Any]) -> set[str]:
        words = {str: "text", Instant: "dates", numbers.Number: "numbers", np.bool_: "numbers", object: "objects"}
        types = set(map(type, values)) - {type(None)}
        return {next(word for kind, word in words.items() if issubclass(found, kind)) for found in types}

    before, now = kinds(known), kinds(given)
    if before and now and before.isdisjoint(now):
        raise TypeError(f"column {name!r} holds {min(now)} here but {min(before)} elsewhere; cast it to one type")


class KeyIndex:
    """Finds the group of a key."""

    def __init__(self, names: Sequence[Name], keys: Sequence[list[Any]]) -> None:
        self.names, self._keys = names, keys
        self._groups = {key: group for group, key in enumerate(zip(*keys))}

    def find(self, columns: Sequence[Series]) -> np.ndarray:
        """The group of each row, or −1."""
        coded = code_keys(columns)
        keys = [comparable(key) for key in distinct_keys(columns, coded)]
        for name, known, given in zip(self.names, self._keys, keys):
            check_comparable(name, known, given)
        return np.array([self._groups.get(key, -1) for key in zip(*keys)], np.int32)[coded.codes]
