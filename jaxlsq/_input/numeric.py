"""A column as a NumPy array of numbers or times, unrounded, and not copied if it can be read in place."""

import datetime
import numbers
import re
from decimal import Decimal
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from jaxlsq._input.arrays import Columns, as_labels
from jaxlsq._input.encodings import Series, is_arrow_float16, is_decimal, unwrapped
from jaxlsq._input.labels import library_of
from jaxlsq._input.objects import is_sharp, real_numbers
from jaxlsq._input.types import FLOAT64
from jaxlsq._input.words import to_words, word_count


def as_numbers(series: Series) -> np.ndarray:
    """The values in their own type. What is missing is NaN, NaT or masked."""
    name, storage = series.name, getattr(series.to_native(), "dtype", None)
    if isinstance(storage, np.dtype) and storage.kind in "fiubmM":
        return series.to_native().to_numpy()
    if hasattr(storage, "freq"):  # a period of pandas counts from its start
        return series.to_native().dt.start_time.to_numpy()
    series = unwrapped(series)  # pandas would convert Arrow's values one by one
    dtype, native = series.dtype, series.to_native()
    if is_arrow_float16(series):
        return native.to_numpy()
    if is_decimal(series) or dtype in (nw.Int128, nw.UInt128):
        return _long_numbers(series)
    if dtype == nw.Time:  # Python's times stop at microseconds
        ticks = native.to_physical() if series.implementation.is_polars() else native.cast("time64[ns]").cast("int64")
        return np.ma.filled(as_numbers(nw.from_native(ticks, series_only=True)), _NAT).view("datetime64[ns]")
    if dtype.is_float() or dtype in (nw.Date, nw.Datetime, nw.Duration):
        return series.to_numpy()
    if dtype.is_integer() or dtype == nw.Boolean:
        if not series.null_count():
            return series.to_numpy()
        filled = series.fill_null(False if dtype == nw.Boolean else 0)
        return np.ma.array(filled.to_numpy(), mask=series.is_null().to_numpy())
    if dtype in (nw.String, nw.Categorical, nw.Enum) and series.null_count() < len(series):
        raise _not_a_number(name, series.drop_nulls().to_list(), categorical=dtype != nw.String)
    return from_objects(python_values(series), name)


def _long_numbers(series: Series) -> np.ndarray:
    """Decimals or 128-bit integers: as float64 if that blurs nothing, and else one by one."""
    rounded = series.cast(nw.Float64()).to_numpy()
    low, high = np.fmin.reduce(rounded, initial=np.inf), np.fmax.reduce(rounded, initial=-np.inf)
    if low > high or is_sharp(low, high):
        return rounded
    return from_objects(series.to_list(), series.name)


def series_as_array(values: Any, masked: bool = False) -> np.ndarray:
    """A pandas, Polars or PyArrow series that was passed as an array. It may hold text, as labels do.

    Integers with nulls stay integers if they may be `masked`.
    """
    if nw.dependencies.is_pandas_index(values) or (hasattr(values, "isna") and not hasattr(values, "index")):
        values = nw.dependencies.get_pandas().Series(values)
    elif (pa := nw.dependencies.get_pyarrow()) and isinstance(values, pa.Array):
        values = pa.chunked_array([values])
    series = nw.from_native(values, series_only=True, pass_through=True)
    if not isinstance(series, nw.Series):
        return np.asarray(values)
    series = unwrapped(series)
    if not (series.dtype.is_numeric() or series.dtype.is_temporal() or is_decimal(series)):
        return np.asarray(values)
    array = as_numbers(series)
    # A null is a NaN wherever floats lose nothing, so that it means the same in a column of any type.
    return as_floats(array) if not masked and np.ma.isMaskedArray(array) and word_count(array, FLOAT64) == 1 else array


def frame_as_arrays(data: Any) -> np.ndarray | Columns:
    """A frame that was passed as a matrix. Columns of unlike types stay apart, as one common type would round some."""
    if library_of(data) == "pandas" and len(types := set(data.dtypes)) == 1 and isinstance(types.pop(), np.dtype):
        return np.asarray(data)
    return Columns(map(series_as_array, columns_of(data)))


def columns_of(data: Any) -> list[Any]:
    """Those of a frame, as its library's series."""
    if library_of(data) == "pandas":
        return [values for _, values in data.items()]
    return data.columns if library_of(data) == "pyarrow" else data.get_columns()


def python_values(series: Series) -> list[Any]:
    """The values as Python objects, with None for every kind of missing value."""
    nulls = series.is_null().to_list()
    return [None if null or value != value else value for value, null in zip(series.to_list(), nulls)]


def from_objects(values: list[Any], name: Any) -> np.ndarray:
    types = set(map(type, values)) - {type(None)}

    def all_are(kind: Any) -> bool:
        return all(issubclass(found, kind) for found in types)

    if all_are(numbers.Real | Decimal | np.bool_):
        filled = as_labels([0 if value is None else value for value in values])
        if filled.dtype == object:
            return real_numbers(np.array(values, object), f"column {name!r}")
        return np.ma.array(filled, mask=_are_none(values))
    if all_are(datetime.date):
        return np.array([_in_utc(value) for value in values], "datetime64")
    if all_are(datetime.timedelta):
        return np.array([getattr(value, "asm8", value) for value in values], "timedelta64")  # pandas' own is finer
    if all_are(datetime.time):
        return from_objects([value and datetime.datetime.combine(_EPOCH, value) for value in values], name)
    raise _not_a_number(name, [v for v in values if v is not None and not isinstance(v, numbers.Real | Decimal)])


_NAT = np.iinfo(np.int64).min
_EPOCH = datetime.date(1970, 1, 1)
_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?")


def _are_none(values: list[Any]) -> np.ndarray:
    return np.array([value is None for value in values], bool)


def _in_utc(value: Any) -> Any:
    if hasattr(value, "to_datetime64"):  # pandas' own, which has nanoseconds
        return value.to_datetime64()
    return value.astimezone(datetime.UTC).replace(tzinfo=None) if getattr(value, "tzinfo", None) else value


def _not_a_number(name: Any, values: list[Any], categorical: bool = False) -> TypeError:
    """The example is the first value that a cast would trip over, since that is what made the column text."""
    value = next((value for value in values if not _NUMBER.fullmatch(str(value))), values[0])
    what = "categories" if categorical else "text" if isinstance(value, str) else f"{type(value).__name__} values"
    return TypeError(
        f"column {name!r} holds {what}, such as {value!r:.60}, where numbers are expected; cast it to numbers "
        f'or dates, or use it as a factor in a formula, as in "y ~ C({name})"'
    )


def as_floats(values: np.ndarray) -> np.ndarray:
    """float64, with NaN for what is missing and times in days."""
    return to_words(values, FLOAT64, 1)[0]


def is_missing(values: np.ndarray) -> np.ndarray:
    return np.ma.getmaskarray(values) | np.isnan(np.ma.getdata(values))


def has_missing(values: np.ndarray) -> bool:
    # The minimum of floats or times is NaN if any is, and needs no array of flags.
    return np.ma.is_masked(values) or (values.dtype.kind in "fmM" and values.size > 0 and bool(np.isnan(values.min())))
