"""How a series is stored, where narwhals does not say or cannot change it: Arrow's layouts, and categories."""

from typing import Any

import narwhals.stable.v2 as nw
lazy import pyarrow as pa
lazy import pyarrow.compute as pc

type Series = "nw.Series[Any]"


def decoded(series: Series) -> Series:
    """PyArrow's kernels do not take all of its own layouts."""
    if (array := _arrow_data(series)) is None or (plain := _plain_layout(array)) is array:
        return series
    return _rewrapped(plain, series)


def _plain_layout(array: Any) -> Any:
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return _plain_layout(array.cast(kind.storage_type))
    if pa.types.is_run_end_encoded(kind):
        return _plain_layout(pc.run_end_decode(array))
    if plain := {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}.get(kind):
        return array.cast(plain)
    if pa.types.is_decimal(kind) and kind.bit_width < 128:
        return array.cast(pa.decimal128(kind.precision, kind.scale))
    if pa.types.is_dictionary(kind) and pa.types.is_string_view(kind.value_type):
        return array.cast(pa.dictionary(kind.index_type, pa.large_string(), kind.ordered))
    return array


def _arrow_data(series: Series) -> Any:
    """The chunked array that is a PyArrow series, or that a pandas one wraps; else None."""
    native = series.to_native()
    if series.implementation.is_pyarrow():
        return native
    return native.array.__arrow_array__() if hasattr(native.dtype, "pyarrow_dtype") else None


def _rewrapped(array: Any, like: Series) -> Series:
    """A chunked array as a series with the library, name and index of `like`."""
    if like.implementation.is_pandas():
        pd = like.implementation.to_native_namespace()
        array = pd.Series(pd.arrays.ArrowExtensionArray(array), like.to_native().index)
    return nw.from_native(array, series_only=True).alias(like.name)


def cast_arrow(series: Series, arrow_type: Any) -> Series:
    return _rewrapped(_arrow_data(series).cast(arrow_type), series)


def unwrapped(series: Series) -> Series:
    """A PyArrow series in place of a pandas one that wraps it."""
    if not series.implementation.is_pandas() or (array := _arrow_data(series)) is None:
        return series
    return nw.from_native(array, series_only=True).alias(series.name)


def is_arrow_float16(series: Series) -> bool:
    """Few of PyArrow's kernels take this type, and not every narwhals knows it for a float."""
    return (array := _arrow_data(series)) is not None and str(array.type) == "halffloat"


def is_decimal(series: Series) -> bool:
    array = _arrow_data(series)
    return series.dtype.is_decimal() if array is None else str(array.type).startswith("decimal")


def is_categorical(series: Series) -> bool:
    return series.dtype in (nw.Categorical, nw.Enum)


def has_own_order(series: Series) -> bool:
    """Whether the categories were given an order."""
    if (array := _arrow_data(series)) is not None:
        return bool(array.type.ordered)
    return series.dtype == nw.Enum if series.implementation.is_polars() else bool(series.to_native().dtype.ordered)


def without_categories(series: Series) -> Series:
    """The values themselves, if they are stored as codes of categories."""
    if not is_categorical(series):
        return series
    if (array := _arrow_data(series)) is not None:
        return cast_arrow(series, array.type.value_type)
    if series.implementation.is_polars():
        return series.cast(nw.String())
    native = series.to_native()
    categories = native.cat.categories.to_series()
    # These types of NumPy have no missing value.
    categories = categories.convert_dtypes() if categories.dtype.kind in "iub" else categories
    values = categories.array.take(native.array.codes, allow_fill=True)
    return nw.from_native(type(native)(values, native.index, name=native.name), series_only=True)


def storage_type(series: Series) -> Any:
    """Equal for series that their library joins without changing a value."""
    native = series.to_native()
    kind = native.type if series.implementation.is_pyarrow() else native.dtype
    if series.implementation.is_pandas() and hasattr(kind, "categories"):
        return "category", str(kind.categories.dtype)
    return str(kind), series.dtype  # pandas' objects may be text or anything else


def nan_as_null(series: Series) -> Series:
    if is_arrow_float16(series):
        series = cast_arrow(series, "float32")
    return series.fill_nan(None) if series.dtype.is_float() else series
