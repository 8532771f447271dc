"""Frames in and out, whichever library they belong to."""

import collections
import difflib
import itertools
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from jaxlsq._input.encodings import Series, decoded, nan_as_null
from jaxlsq._input.labels import library_of

type Frame = "nw.DataFrame[Any]"
# A pandas, Polars or PyArrow frame or series, in the library that the data came in.
type NativeFrame = Any
type NativeSeries = Any
# A column's name: a string, or in pandas anything hashable.
type Name = Any
# A frame's `implementation`. narwhals types that more widely than the `backend` that its constructors take.
type Backend = Any


def as_frame(data: Any) -> Frame | None:
    """`data` as a frame in memory, or None if it is not one."""
    if library_of(data) == "polars":
        _check_polars(nw.dependencies.get_polars().__version__)
    if (pa := nw.dependencies.get_pyarrow()) and isinstance(data, pa.RecordBatch):
        data = pa.Table.from_batches([data])
    elif nw.dependencies.is_polars_lazyframe(data):
        data = data.collect()
    elif nw.dependencies.is_pandas_dataframe(data):
        data = data.copy(deep=False)  # a result keeps its frame, and must not see the caller's later edits
    elif nw.dependencies.is_polars_dataframe(data):
        data = data.clone()
    frame = nw.from_native(_with_distinct_names(data), eager_only=True, pass_through=True)
    return frame if isinstance(frame, nw.DataFrame) else None


def _check_polars(version: str) -> None:
    """Earlier versions crash the process when they hand dates to NumPy 2."""
    if version.startswith(("0.", "1.0.")):
        raise ImportError(f"jaxlsq needs Polars 1.1 or newer, and this is {version}: pip install --upgrade polars")


def _with_distinct_names(data: Any) -> Any:
    """Columns that share a name are numbered, as in "z (1)", so that none is taken for another."""
    is_arrow = nw.dependencies.is_pyarrow_table(data)
    if not is_arrow and not nw.dependencies.is_pandas_dataframe(data):
        return data
    names = data.column_names if is_arrow else data.columns.tolist()
    if len(counts := collections.Counter(names)) == len(names):
        return data
    numbers = collections.defaultdict[Name, Any](lambda: itertools.count(1))
    names = [name if counts[name] == 1 else f"{name} ({next(numbers[name])})" for name in names]
    return data.rename_columns(names) if is_arrow else data.set_axis(names, axis=1)


def require_frame(data: Any, what: str) -> Frame:
    if (frame := as_frame(data)) is None:
        raise TypeError(f"{what} must be a pandas, Polars or PyArrow frame, not a {type(data).__name__}")
    return frame


def as_names(names: Any, argument: str) -> list[Name]:
    """One column name, several or None, as a list."""
    if names is None:
        return []
    not_names = TypeError(f"{argument} must name columns of the frame; add values or an expression to it as a column")
    if nw.dependencies.is_into_series(names) and not nw.dependencies.is_pandas_index(names):
        raise not_names
    found = [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    try:
        distinct = set(found)
    except TypeError:
        raise not_names from None
    if isinstance(names, np.ndarray) and not all(isinstance(name, str) for name in found):
        raise not_names
    if len(distinct) < len(found):
        twice = next(name for name in found if found.count(name) > 1)
        raise ValueError(f"{argument} names {twice!r} twice; give each column once")
    return found


def one_name(name: Any, argument: str) -> Name | None:
    names = as_names(name, argument)
    if len(names) > 1:
        raise ValueError(f"{argument} must name one column of the frame, but has {len(names)} entries")
    return names[0] if names else None


def suggestion(name: Name, known: Sequence[Name]) -> str:
    """The end of an error about a name that is not among `known`."""
    for other in known:
        if isinstance(name, str) and unicodedata.normalize("NFKC", str(other)) == unicodedata.normalize("NFKC", name):
            return f"did you mean {other!a}?"  # the two look the same unless spelt out
    folded = {str(other).casefold(): other for other in known}
    if near := difflib.get_close_matches(str(name).casefold(), folded, n=1, cutoff=0.5):
        return f"did you mean {folded[near[0]]!r}?"
    return "the choices are " + ", ".join(map(repr, known[:12])) + (", …" if len(known) > 12 else "")


def column(frame: Frame, name: Name) -> Series:
    if _has_column(frame, name):
        return decoded(frame.get_column(name))
    if (index := nw.maybe_get_index(frame)) is not None and name in index.names:
        raise ValueError(f"{name!r} is in the frame's index, not a column; call reset_index() first")
    raise ValueError(f"the frame has no column {name!r}; {suggestion(name, frame.columns)}")


def _has_column(frame: Frame, name: Name) -> bool:
    """Without listing the names, which for each of thousands of columns would take longer than fitting them."""
    native = frame.to_native()
    if frame.implementation.is_polars():
        return isinstance(name, str) and native.get_column(name, default=None) is not None
    if frame.implementation.is_pyarrow():
        return isinstance(name, str) and native.schema.get_field_index(name) >= 0
    # pandas also finds the first level of a name, and the text of a date.
    return name in native.columns and np.isscalar(at := native.columns.get_loc(name)) and native.columns[at] == name


def select(frame: Frame, names: Iterable[Name]) -> Frame:
    """These columns alone, each once."""
    columns = [nw.maybe_reset_index(column(frame, name)) for name in dict.fromkeys(names)]
    return new_frame(columns, {}, frame.implementation)


def take(series: Series, rows: np.ndarray) -> Series:
    return nw.maybe_reset_index(series[rows])


def new_series(name: Name, values: np.ndarray, backend: Backend) -> Series:
    """A series in which NaN has become the library's own missing value."""
    series = nw.new_series(name, np.ascontiguousarray(values), backend=backend)
    return nan_as_null(series) if values.dtype.kind == "f" and np.isnan(values).any() else series


def labels(names: Sequence[Name], codes: np.ndarray, backend: Backend) -> Series:
    """The text `names[code]` for each code."""
    return take(nw.new_series("", [str(name) for name in names], nw.String(), backend=backend), codes)


def own_columns(values: dict[str, Any], taken: Iterable[Name], backend: Backend) -> list[Series]:
    """Arrays or series as named series. A name that one of the caller's columns has gains an underscore."""
    taken, result = set(taken), []
    for name, series in values.items():
        while name in taken:
            name += "_"
        taken.add(name)
        result.append(new_series(name, series, backend) if isinstance(series, np.ndarray) else series.alias(name))
    return result


def new_frame(keys: Sequence[Series], values: dict[str, Any], backend: Backend) -> Frame:
    first, *others = *keys, *own_columns(values, (key.name for key in keys), backend)
    return first.to_frame().with_columns(others)  # `from_dict` would lose the types


def beside(frame: Frame, values: dict[str, Any]) -> Frame:
    """`frame` and more columns, matched by position."""
    return frame.with_columns(own_columns(values, frame.columns, frame.implementation))
