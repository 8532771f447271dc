"""Some of the fits of a regression: `result[key]`."""

import copy
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from jaxlsq._input.numeric import python_values
from jaxlsq._tables.frames import suggestion, take
from jaxlsq._tables.table_rows import TableRows
lazy from jaxlsq._tables.result import Regression


def select(result: Regression, key: Any) -> Regression:
    several = isinstance(key, list | np.ndarray | set | range) or nw.dependencies.is_into_series(key)
    keys = python_values(nw.from_native(key, series_only=True)) if nw.dependencies.is_into_series(key) else key
    keys = list(keys) if several else [key]
    if isinstance(key, slice) or not keys:
        raise TypeError("index a regression with a key or a list of some; result.fit takes positions and slices")
    responses = {name: place for place, name in enumerate(result._variables.responses)}
    are_responses = all(own in responses for own in keys)
    try:
        codes = find_groups(result, keys) if result._keys else None
    except KeyError, TypeError:
        if not are_responses:
            raise
        codes = None
    if codes is not None:
        return _groups(result, np.unique(codes))
    if not are_responses:
        unknown = next(own for own in keys if own not in responses)
        raise KeyError(f"there is no response {unknown!r}; {suggestion(unknown, list(responses))}")
    return with_responses(result, list(dict.fromkeys(responses[own] for own in keys)), several)


def find_groups(result: Regression, keys: list[Any]) -> np.ndarray:
    """The code of each key, which is a tuple if there are several key columns."""
    names, parts = [key.name for key in result._keys], [key if isinstance(key, tuple) else (key,) for key in keys]
    if odd := [key for key, own in zip(keys, parts) if len(own) != len(names)]:
        raise KeyError(f"a key must be a tuple with a value for each of by={names}, not {odd[0]!r}")
    if not names:
        return np.zeros(len(keys), np.int32)
    columns = (
        [value.item() if isinstance(value, np.number | np.str_) else value for value in own] for own in zip(*parts)
    )
    codes = result._index.find([nw.new_series("", values, backend=result._backend) for values in columns])
    if (codes < 0).any():
        key, known = keys[int((codes < 0).argmax())], python_values(result._keys[0].head(10_000))
        advice = suggestion(key, known) if isinstance(key, str) else "glance() lists the keys"
        raise KeyError(f"no group has the key {key!r}; {advice}")
    return codes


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
