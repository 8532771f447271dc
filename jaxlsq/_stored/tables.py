"""The plain form of a `Regression`. Its frames and series are those of the caller's own library."""

import dataclasses
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from jaxlsq._stored.plain import as_fields, from_fields
from jaxlsq._tables.design import Variables
from jaxlsq._tables.extra_columns import ExtraColumns
from jaxlsq._tables.frames import Frame, Name, Series, column
from jaxlsq._tables.result import Regression
from jaxlsq._tables.table_rows import TableRows
lazy from jaxlsq._tables.formula import FormulaVariables  # needs an extra


def store_regression(result: Regression) -> dict[str, Any]:
    variables, rows, extras = result._variables, result._rows, result._extras
    return {
        "fit": result.fit,
        "variables": variables.as_plain() if hasattr(variables, "as_plain") else dataclasses.asdict(variables),
        "keys": _store_keys(result._keys),
        "library": str(result._backend),
        "rows": _store_rows(rows, variables, extras) if isinstance(rows, TableRows) else rows,
        "window": result._window,
        "extras": extras and as_fields(extras) | {"levels": list(map(_store_keys, extras.levels.values()))},
    }


def _store_keys(keys: list[Series]) -> list[tuple[Name, Any]]:
    return [(key.name, _alone(key)) for key in keys]


def _restore_keys(plain: list[tuple[Name, Any]]) -> list[Series]:
    return [nw.from_native(native, series_only=True).alias(name) for name, native in plain]


def restore_regression(plain: dict[str, Any]) -> Regression:
    keys, extras = _restore_keys(plain["keys"]), plain.get("extras")
    if extras is not None:
        levels = {tuple(name for name, _ in own): _restore_keys(own) for own in extras["levels"]}
        extras = from_fields(ExtraColumns, extras | {"levels": levels})
    if isinstance(rows := plain["rows"], dict):
        rows = from_fields(TableRows, rows | {"frame": nw.from_native(rows["frame"], eager_only=True), "keys": keys})
    library = nw.Implementation.from_backend(plain["library"])
    return Regression(
        plain["fit"], _restore_variables(plain["variables"]), keys, library, rows, plain["window"], extras
    )


def _restore_variables(plain: dict[str, Any]) -> Variables:
    if "right" not in plain:
        return from_fields(Variables, plain)
    return FormulaVariables.from_plain(plain)


def _store_rows(rows: TableRows, variables: Variables, extras: ExtraColumns | None) -> dict[str, Any]:
    named = {*variables.columns, *(extras.columns if extras else ()), *(key.name for key in rows.keys)}
    named |= {rows.weights, rows.order_by, rows.clusters, rows.second_clusters} - {None}
    fields = {name: value for name, value in rows._asdict().items() if name != "keys"}
    return fields | {"frame": _only(rows.frame, [name for name in rows.frame.columns if name in named])}


def _only(frame: Frame, names: list[Name]) -> Any:
    """A new native frame. A selection would keep the metadata, which can describe the other columns too."""
    library, columns = frame.implementation.to_native_namespace(), [_alone(column(frame, name)) for name in names]
    if frame.implementation.is_pyarrow():
        return library.table(columns, names=names)
    if frame.implementation.is_polars():
        return library.DataFrame(columns)
    index, table = frame.to_native().index, library.concat(columns, axis=1)
    # A slice of a MultiIndex keeps its parent's labels.
    table.index = index.remove_unused_levels() if index.nlevels > 1 else index
    return table.rename_axis(columns=frame.to_native().columns.names)


def _alone(series: Series) -> Any:
    """A native series that holds its own values and no more. A slice would bring all of its parent's buffers."""
    library, native = series.implementation.to_native_namespace(), series.to_native()
    if series.implementation.is_pyarrow():
        return native.take(np.arange(len(native)))
    if series.implementation.is_polars():
        # Older versions write out every buffer that text points into. Joining makes new ones.
        return native + "" if series.dtype == nw.String else native
    return library.Series(native.array.take(np.arange(len(native))), name=series.name, dtype=native.dtype)
