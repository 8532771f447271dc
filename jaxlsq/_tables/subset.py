"""Some of the fits of a regression: `result[key]`."""

import copy
from collections.abc import Iterable
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from jaxlsq._input.numeric import python_values
from jaxlsq._tables.frames import Series, new_series, suggestion, take
from jaxlsq._tables.table_rows import TableRows
lazy from jaxlsq._tables.result import Regression


def select(result: Regression, key: Any) -> Regression:
    series = nw.from_native(key, series_only=True) if nw.dependencies.is_into_series(key) else None
    several = series is not None or (isinstance(key, Iterable) and not isinstance(key, str | bytes | tuple))
    keys = python_values(series) if series is not None else list(key) if several else [key]
    if isinstance(key, slice):
        raise TypeError("index a regression with a key or a list of some; result.fit takes positions and slices")
    responses = {name: place for place, name in enumerate(result._variables.responses)}
    if keys and all(isinstance(own, bool | np.bool_) for own in keys) and not _has_boolean_key(result):
        return _masked(result, np.array(keys), several)
    are_responses = bool(keys) and all(own in responses for own in keys)
    if result._keys:
        try:
            return _groups(result, np.unique(find_groups(result, keys, series)))
        except KeyError:
            if not are_responses:
                raise
    if not are_responses:
        unknown = next((own for own in keys if own not in responses), None)
        raise KeyError(f"there is no response {unknown!r}; {suggestion(unknown, list(responses))}")
    return with_responses(result, list(dict.fromkeys(responses[own] for own in keys)), several)


def _has_boolean_key(result: Regression) -> bool:
    return len(result._keys) == 1 and isinstance(
        next(iter(python_values(result._keys[0].head(1))), None), bool | np.bool_
    )


def _masked(result: Regression, mask: np.ndarray, several: bool) -> Regression:
    size, noun = (len(result._keys[0]), "group") if result._keys else (len(result._variables.responses), "response")
    if not several or len(mask) != size or not (result._keys or mask.any()):
        raise KeyError(f"a mask must have a flag for each {noun}, {size:,} in all, and pick at least one response")
    places = np.flatnonzero(mask)
    return _groups(result, places) if result._keys else with_responses(result, places.tolist(), True)


def find_groups(result: Regression, keys: list[Any], series: Series | None = None) -> np.ndarray:
    """The code of each key, which is a tuple if there are several key columns. A `series` of them is more exact."""
    names, parts = [key.name for key in result._keys], [key if isinstance(key, tuple) else (key,) for key in keys]
    if odd := [key for key, own in zip(keys, parts) if len(own) != len(names)]:
        raise KeyError(f"a key must be a tuple with a value for each of by={names}, not {odd[0]!r}")
    if not names or not keys:
        return np.zeros(len(keys), np.int32)
    try:
        exact = series is not None and len(names) == 1
        codes = result._index.find([series] if exact else [_as_series(own, result) for own in zip(*parts)])  # type: ignore[list-item]
    except TypeError as error:  # such as numbers for keys that are text
        raise KeyError(f"no group has the key {keys[0]!r}: {error}") from None
    if (codes < 0).any():
        key, known = keys[int((codes < 0).argmax())], python_values(result._keys[0].head(10_000))
        advice = suggestion(key, known) if isinstance(key, str) else "glance() lists the keys"
        raise KeyError(f"no group has the key {key!r}; {advice}")
    return codes


def _as_series(values: tuple[Any, ...], result: Regression) -> Series:
    if (
        all(isinstance(value, int | np.number | np.datetime64) for value in values)
        and (array := np.array(values)).dtype != object
    ):
        unit = np.promote_types(array.dtype, "M8[ms]") if array.dtype.kind == "M" else array.dtype
        return new_series("", array.astype(unit), result._backend)
    return nw.new_series(
        "", [str(value) if isinstance(value, str) else value for value in values], backend=result._backend
    )


def _groups(result: Regression, codes: np.ndarray) -> Regression:
    keys, rows, fits = [take(key, codes) for key in result._keys], result._rows, codes
    if isinstance(rows, TableRows):
        rows.check_unchanged()
        renumbered = np.full(rows.groups, -1, np.int32)
        renumbered[codes] = np.arange(len(codes))
        kept = renumbered[rows.codes] >= 0
        if result.fit._kind.rolling:
            fits = np.flatnonzero(kept[rows.order])
        order = rows.order if isinstance(rows.order, slice) else (np.cumsum(kept) - 1)[rows.order[kept[rows.order]]]
        rows = rows._replace(
            frame=rows.frame[np.flatnonzero(kept)], keys=keys, codes=renumbered[rows.codes[kept]], order=order,
            excluded=None if rows.excluded is None else rows.excluded[kept], checksums=None,
            totals=None if rows.totals is None else rows.totals[fits],
        )  # fmt: skip
    else:
        rows = rows[codes]
    return Regression(result.fit[fits], result._variables, keys, result._backend, rows, result._window, result._extras)


def with_responses(result: Regression, places: list[int], several: bool) -> Regression:
    variables, fit = copy.copy(result._variables), result.fit
    if variables.multi_target:
        fit = fit[..., places if several else places[0]]
        variables.keep_responses(places, several)
    return Regression(fit, variables, result._keys, result._backend, result._rows, result._window, result._extras)
