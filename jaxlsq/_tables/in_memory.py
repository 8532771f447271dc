"""Fitting a frame that is in memory."""

from typing import Any, NamedTuple

import numpy as np

from jaxlsq._api.fit import fit, fit_groups
from jaxlsq._api.rolling import check_rows, fit_rolling, fit_spans
from jaxlsq._inference.covariance import HAC, ByPeriod, Cluster, Covariance
from jaxlsq._input.labels import check_aligned
from jaxlsq._tables import edits, in_time, table_rows
from jaxlsq._tables.design import Observations, Variables, read_observations, read_weights
from jaxlsq._tables.durations import as_duration
from jaxlsq._tables.extra_columns import ExtraColumns, any_of, in_rows, incomplete_rows
from jaxlsq._tables.frames import Frame, Name, column
from jaxlsq._tables.keys import code_keys
from jaxlsq._tables.result import Regression
from jaxlsq._tables.table_rows import TableRows


class Windows(NamedTuple):
    window: Any
    min_obs: Any
    halflife: Any

    @property
    def in_rows(self) -> Windows:
        """Without the lengths of time."""
        timed = [name for name in ("window", "halflife") if as_duration(getattr(self, name), name)]
        return self._replace(**dict.fromkeys(timed))

    @property
    def in_time(self) -> bool:
        return any(given is not rows for given, rows in zip(self, self.in_rows))

    def checked(self, order_by: Name) -> Windows:
        check_rows(*self.in_rows)
        if order_by is None and self.in_time:
            raise ValueError("a window or a half-life in time needs order_by, the column of dates or times")
        return self


class Request(NamedTuple):
    """The arguments of `regress` that are not its model."""

    by: list[Name]
    weights: Name
    order_by: Name
    cov: Covariance
    windows: Windows | None
    options: dict[str, Any]  # for the array interface


def cluster_columns(cov: Covariance) -> list[Name]:
    return [ids for ids in cov.ways if isinstance(ids, str)] if isinstance(cov, Cluster) else []


def fit_frame(frame: Frame, variables: Variables, extras: ExtraColumns | None, request: Request) -> Regression:
    by, weights, order_by, cov, windows, options = request
    labels, arrays, counts = [*cluster_columns(cov), *([] if order_by is None else [order_by])], {}, None
    absent = [table_rows.absent_rows(column(frame, name)) for name in labels]
    if extras is not None:
        arrays, counts = extras.learn(frame, variables), read_weights(frame, extras.counts)
        absent += [incomplete_rows(arrays), None if counts is None or counts.all() else counts == 0]
    excluded = any_of(absent)
    observed = read_observations(frame, variables, weights, excluded, counts)
    if extras is not None:
        extras.check_apart(variables)
    keys, codes = table_rows.group(frame, by)
    ranks = None if order_by is None else table_rows.time_ranks(column(frame, order_by))
    order = table_rows.in_order(codes, ranks, excluded) if windows or ranks is not None else slice(None)

    if windows and order_by is not None:  # later tables show this column, so it must not change
        frame = edits.with_own_copies(frame, [order_by])
    others = [*by, *labels, *(extras.columns if extras else ()), *([] if weights is None else [weights])]
    frame, checksums = _guarded(frame, variables, observed, others)
    first, second = (name if isinstance(name := getattr(cov, way, None), str) else None for way in ("ids", "second"))
    rows = TableRows(frame, weights, keys, codes, order_by, order, excluded, first, checksums, second)

    arguments = observed.without(excluded).arguments(order) | options | in_rows(arrays, order)
    arguments |= {"intercept": variables.intercept, "multi_target": variables.multi_target}
    if windows:
        return _fit_windows(arguments, variables, rows, ranks, windows)
    if isinstance(cov, Cluster):
        cov = _coded(cov, frame, dict(zip(extras.absorb, arrays["absorb"])) if extras else {})
    elif isinstance(cov, HAC) and ranks is not None:
        cov = ByPeriod(cov, ranks[order])
    arguments |= {"cov": cov, "counts": None if counts is None else counts[order]}
    fitted = fit_groups(**arguments, groups=codes[order], num_groups=rows.groups) if by else fit(**arguments)
    if counts is not None:
        totals = np.bincount(codes, np.where(np.isfinite(counts) & (counts > 0), counts, 0), rows.groups)
        rows = rows._replace(totals=totals.clip(max=2.0**62).astype(np.int64))
    return Regression(fitted, variables, keys, frame.implementation, rows, extras=extras)


def _guarded(frame: Frame, variables: Variables, observed: Observations, others: list[Name]) -> tuple[Frame, Any]:
    # Plain columns are checksummed from the arrays at hand. A formula's arrays are computed, so they cannot serve.
    read = dict(zip(variables.columns, [*observed.y, *observed.X.columns])) if type(variables) is Variables else {}
    return edits.guard(frame, dict.fromkeys([*variables.columns, *others]), read)


def _coded(cov: Cluster, frame: Frame, known: dict[tuple[Name, ...], np.ndarray]) -> Cluster:
    """With codes in place of the names of columns. Those of absorbed factors are `known` already."""
    check_aligned(frame.to_native(), multi_target=False, others={"the cluster ids": cov.axes}, name="the frame")

    def codes(name: Name) -> np.ndarray:
        return known[name,] if (name,) in known else code_keys([column(frame, name)]).codes

    ways = [codes(ids) if isinstance(ids, str) else ids for ids in cov.ways]
    return Cluster.tree_unflatten((None,) * len(ways), ways)  # the constructor would copy them


def _fit_windows(
    arguments: dict[str, Any], variables: Variables, rows: TableRows, ranks: Any, windows: Windows
) -> Regression:
    groups, length = rows.codes[rows.order] if rows.keys else None, windows.in_rows.window
    if windows.in_time:
        time = column(rows.frame, rows.order_by)
        spans = in_time.spans_of(time, ranks, rows.order, rows.codes, windows.window, windows.halflife)
        fitted = fit_spans(**arguments, spans=spans, min_obs=windows.min_obs or length, groups=groups)
        rows = rows if length else rows._replace(totals=spans.last - spans.first + 1)
    else:
        fitted = fit_rolling(**arguments, **windows._asdict(), groups=groups)
    return Regression(fitted, variables, rows.keys, rows.frame.implementation, rows, length)
