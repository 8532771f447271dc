"""The rows of a table in memory: which group each is in, and in what order they are fitted."""

from collections.abc import Sequence
from typing import NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

from jaxlsq._input.encodings import has_own_order, nan_as_null, unwrapped, without_categories
from jaxlsq._layouts.grouping import group_rows
from jaxlsq._tables import edits
from jaxlsq._tables.frames import Frame, Name, Series, column, new_series, take
from jaxlsq._tables.keys import code_keys, distinct_keys


class TableRows(NamedTuple):
    frame: Frame
    weights: Name | None
    keys: list[Series]  # of each group; none if there is one fit
    codes: np.ndarray  # (rows,)
    order_by: Name | None
    order: np.ndarray | slice  # the rows as they are fitted
    excluded: np.ndarray | None  # (rows,): the row lacks a time, a cluster, a level or a control, or has no count
    clusters: Name | None = None
    checksums: dict[Name, int] | None = None  # of the fitted columns that may lie in the caller's memory
    second_clusters: Name | None = None
    totals: np.ndarray | None = None  # the rows that each group's counts stand for, or those of each window in time

    def check_unchanged(self) -> None:
        """Raise unless the frame still holds the values that were fitted."""
        edits.check_unchanged(self.frame, self.checksums or {})

    @property
    def groups(self) -> int:
        return len(self.keys[0]) if self.keys else 1

    def counts(self) -> np.ndarray:
        return np.bincount(self.codes, minlength=self.groups)

    def ordered_rows(self) -> np.ndarray:
        return np.arange(len(self.codes))[self.order]

    def window_labels(self, windows: slice) -> list[Series]:
        """The key and the time of each window's last row, or the row's number if there is no time."""
        rows = self.ordered_rows()[windows]
        keys = [take(key, self.codes[rows]) for key in self.keys]
        if self.order_by is not None:
            return [*keys, take(column(self.frame, self.order_by), rows)]
        name = "row"
        while name in [key.name for key in keys]:
            name += "_"
        return [*keys, new_series(name, rows, self.frame.implementation)]

    def window_starts(self) -> np.ndarray:
        """(groups + 1,): where each group's rows start, in the order fitted."""
        return np.searchsorted(self.codes[self.order], np.arange(self.groups + 1))


def group(frame: Frame, by: Sequence[Name]) -> tuple[list[Series], np.ndarray]:
    """The distinct keys, and each row's code."""
    if not by:
        return [], np.broadcast_to(np.int32(0), len(frame))
    columns = [column(frame, name) for name in by]
    coded = code_keys(columns)
    return distinct_keys(columns, coded), coded.codes


def in_order(codes: np.ndarray, ranks: np.ndarray | None, absent: np.ndarray | None) -> np.ndarray | slice:
    """The rows by group and then by the rank of their time; ties keep their order, and `absent` rows are left out."""
    order = _sorted(codes)
    if ranks is None:
        return order
    # Panels mostly come by group and time or by time and group, and then sorting by group is enough.
    times, owners = ranks[order], codes[order]
    if ((times[1:] < times[:-1]) & (owners[1:] == owners[:-1])).any():
        by_time = np.arange(len(codes))[_sorted(ranks)]
        order = by_time[_sorted(codes[by_time])]
    return order if absent is None else np.arange(len(codes))[order][~absent[order]]


def _sorted(codes: np.ndarray) -> np.ndarray | slice:
    order = group_rows(codes, 0).order
    return slice(None) if order is None else order


def time_ranks(time: Series) -> np.ndarray:
    """Codes that grow with the time, and are equal for ties."""
    coded = code_keys([time])
    distinct = take(time, coded.examples)
    if time.dtype != nw.Categorical or has_own_order(time):
        _check_sortable(distinct)
        return coded.codes
    # The order of such categories is an accident of how they were read.
    return time_ranks(without_categories(distinct))[coded.codes]


def absent_rows(series: Series) -> np.ndarray | None:
    """Flags for null and NaN, or None if there is neither."""
    series = nan_as_null(unwrapped(series))
    return series.is_null().to_numpy() if series.null_count() else None


def _check_sortable(time: Series) -> None:
    """Text sorts as time only if it is a fixed-width date that starts with the year."""
    if time.dtype != nw.String or not len(values := time.drop_nulls()):
        return
    lengths = values.str.len_chars()
    if len(odd := values.filter(~values.str.contains(r"^\d{4}\D?[A-Z]?\d") | (lengths != lengths[0]))):
        raise TypeError(
            f"order_by column {time.name!r} holds text, such as {odd[0]!r:.60}, whose alphabetical order need not be "
            "its order in time; cast it to dates or numbers"
        )
