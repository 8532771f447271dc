"""Windows and half-lives in time, and the window that a new row may use."""

import bisect
import re
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from jaxlsq._engine.blocks import slices
from jaxlsq._input.encodings import has_own_order, without_categories
from jaxlsq._input.numeric import as_numbers, python_values
from jaxlsq._kernels.workers import in_parallel
from jaxlsq._layouts.spans import Spans
from jaxlsq._tables.durations import DAY, Times, as_duration, tick_of
from jaxlsq._tables.frames import Series, take
from jaxlsq._tables.keys import check_comparable, code_keys, comparable
from jaxlsq._tables.table_rows import absent_rows, time_ranks

# The rows whose windows one worker finds at a time.
STEP = 1 << 14


def spans_of(time: Series, ranks: np.ndarray, order: Any, codes: np.ndarray, window: Any, halflife: Any) -> Spans:
    """For the rows in `order`, which is by group and time. One of the lengths may count rows, or be None."""
    length, half = as_duration(window, "window"), as_duration(halflife, "halflife")
    distinct, ranks, codes = _distinct(time, ranks), ranks[order], codes[order].astype(np.int64)
    times, row = (
        Times(distinct, "a window in time" if length else "a half-life in time"),
        np.arange(len(ranks), dtype=np.int32),
    )
    if not len(row):
        return Spans(row, row, row > 0, None, None)
    opens, keys = _changes(codes), codes * len(distinct) + ranks
    last = row
    if length is not None:
        earliest, period = times.windows(length)

        def search(part: slice) -> np.ndarray:  # within these rows' own reach, which stays in the cache
            bounds = keys[part] + (earliest[ranks[part]] - ranks[part])
            start = np.searchsorted(keys, bounds.min())
            return (start + np.searchsorted(keys[start : part.stop], bounds)).astype(np.int32)

        first = np.concatenate(in_parallel(search, [part for (part,) in slices(len(row), STEP)]))
        opens |= _changes(period[ranks])
    else:
        first = np.maximum.accumulate(np.where(opens, row, 0))
    if window is not None and length is None:
        size = min(window, len(row))
        first, opens = np.maximum(first, row - (size - 1)), (row - first) % size == 0
    elif not (is_last := np.roll(_changes(keys), -1)).all():
        last = np.minimum.accumulate(np.where(is_last, row, len(row))[::-1])[::-1]
    if half is not None:
        return Spans(first, last, opens, times.ticks[ranks], times.tick / half.length)
    return Spans(
        first, last, opens, *((None, None) if halflife is None else (row.astype(np.int64), 1 / float(halflife)))
    )


def _changes(values: np.ndarray) -> np.ndarray:
    return np.concatenate([[True], values[1:] != values[:-1]])


def _distinct(time: Series, ranks: np.ndarray) -> Series:
    """The time of each rank. A missing one, which would be last, is left out."""
    examples = np.zeros(ranks.max(initial=-1) + 1, np.intp)
    examples[ranks] = np.arange(len(ranks))
    absent = absent_rows(distinct := take(time, examples))
    return distinct if absent is None else take(distinct, np.flatnonzero(~absent))


def latest_before(time: Series, order: Any, codes: np.ndarray, new_time: Series, new_codes: np.ndarray) -> np.ndarray:
    """For each new row, the place in `order` of the last row of its group that is earlier than it, or −1."""
    ranks, new = time_ranks(time), code_keys([new_time])
    distinct, wanted = _distinct(time, ranks), take(new_time, new.examples)
    size, absent = len(distinct) + 1, absent_rows(wanted)
    earlier = np.zeros(len(wanted), np.int64)
    if len(distinct) and len(present := np.arange(len(wanted)) if absent is None else np.flatnonzero(~absent)):
        earlier[present] = _count_earlier(distinct, take(wanted, present))
    group = new_codes.astype(np.int64) * size
    keys = codes[order].astype(np.int64) * size + ranks[order]
    place = np.searchsorted(keys, group + earlier[new.codes]) - 1
    return np.where((new_codes >= 0) & (place >= np.searchsorted(keys, group)), place, -1)


def _count_earlier(distinct: Series, wanted: Series) -> Any:
    """How many of the ascending `distinct` times are earlier than each of `wanted`."""
    if distinct.dtype in (nw.Categorical, nw.Enum) and has_own_order(distinct):
        places = {key: place for place, key in enumerate(comparable(distinct.cat.get_categories()))}
        if unknown := set(comparable(wanted)) - places.keys():
            raise ValueError(f"{min(map(repr, unknown))} is not among the ordered categories of {distinct.name!r}")
        return np.searchsorted(
            [places[key] for key in comparable(distinct)], [places[key] for key in comparable(wanted)]
        )
    check_comparable(distinct.name, comparable(distinct.head(1)), comparable(wanted.head(1)))
    if _form(distinct) != _form(wanted):
        raise TypeError(
            f"column {distinct.name!r} was fitted as {_form(distinct)} but holds {_form(wanted)} here, so which is "
            "earlier is ambiguous; cast it to the fitted form"
        )
    if isinstance(comparable(distinct.head(1))[0], str):
        time_ranks(wanted)  # which refuses text that does not sort as time
        texts = comparable(distinct)
        return [bisect.bisect_left(texts, text) for text in comparable(wanted)]
    known, new = (np.ma.getdata(as_numbers(without_categories(series))) for series in (distinct, wanted))
    if known.dtype.kind in "mM" and known.dtype != new.dtype:
        # In Python's integers, since neither unit need reach the other's times. A date has not ended during its day.
        whole_days = distinct.dtype == nw.Date or np.datetime_data(known.dtype)[0] == "D"
        known, new = (times.astype(np.int64).astype(object) * tick_of(times.dtype) for times in (known, new))
        new = new // DAY * DAY if whole_days else new
    return np.searchsorted(known, new)


def _form(time: Series) -> str:
    """What two columns of times must share to be compared."""
    first, storage = python_values(time.head(1))[0], getattr(time.to_native(), "dtype", None)
    if isinstance(first, str):
        return f"text like {re.sub('[0-9]', '0', first)!r:.40}"
    if hasattr(storage, "freq"):
        return str(storage)
    return "times with a zone" if getattr(first, "tzinfo", None) else "values without a time zone"
