"""Lengths of time, such as "90d", and the times that lie so long before others."""

import datetime
import re
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

from jaxlsq._input.numeric import as_numbers
from jaxlsq._tables.frames import Series, new_series

SECOND = 10**9
DAY = 86_400 * SECOND
# The mean of the calendar, for a half-life.
MONTH = 2_629_746 * SECOND
# Each unit's field of `Duration`, and its size there.
UNITS = {
    **{
        "ns": (2, 1),
        "us": (2, 1000),
        "ms": (2, 10**6),
        "s": (2, SECOND),
        "m": (2, 60 * SECOND),
        "h": (2, 3600 * SECOND),
    },
    **{"d": (1, 1), "w": (1, 7), "mo": (0, 1), "q": (0, 3), "y": (0, 12)},
}
PART = re.compile(r"([0-9]{1,18})(ns|us|ms|mo|[smhdwqy])")


class Duration(NamedTuple):
    months: int
    days: int  # of the calendar, which a change of daylight saving makes shorter or longer
    nanoseconds: int

    @property
    def length(self) -> int:
        """In nanoseconds."""
        return self.months * MONTH + self.days * DAY + self.nanoseconds


def as_duration(value: Any, name: str) -> Duration | None:
    """None if the value is not a length of time, as a number of rows is not."""
    fields = [0, 0, 0]
    if isinstance(value, str):
        if not value or PART.sub("", value):
            raise ValueError(
                f"{name} is {value!r:.60}; write whole numbers of s, m, h, d, w, mo or y, such as '90d', '6mo' or "
                "'1h30m', or give a number of rows as an integer"
            )
        for count, unit in PART.findall(value):
            fields[UNITS[unit][0]] += int(count) * UNITS[unit][1]
    elif isinstance(value, datetime.timedelta):  # pandas' own has nanoseconds too
        fields[2] = (
            value.days * DAY + value.seconds * SECOND + value.microseconds * 1000 + getattr(value, "nanoseconds", 0)
        )
    elif isinstance(value, np.timedelta64):
        if np.isnat(value) or (unit := np.datetime_data(value.dtype)[0]) == "generic":
            raise ValueError(f"{name} is {value!r}, which is no length of time")
        field, size = UNITS.get({"M": "mo", "Y": "y"}.get(unit, "")) or (2, tick_of(value.dtype))
        fields[field] = int(value.astype(np.int64)) * size
    else:
        return None
    if (duration := Duration(*fields)).length <= 0:
        raise ValueError(f"{name} must be a positive length of time, not {value!r}")
    return duration


def tick_of(dtype: np.dtype) -> int:
    """The nanoseconds in one unit of NumPy's times."""
    unit, count = np.datetime_data(dtype)
    return int(np.timedelta64(count, unit) // np.timedelta64(1, "ns"))  # type: ignore[call-overload]


class Times:
    """Distinct times in ascending order, as whole ticks of at most a second."""

    def __init__(self, series: Series, purpose: str) -> None:
        if series.implementation.is_pandas():  # objects that share a zone become a column in that zone
            series = nw.from_native(series.to_native().infer_objects(), series_only=True)
        is_text = series.dtype in (nw.String, nw.Categorical, nw.Enum)
        if is_text or (values := as_numbers(series)).dtype.kind not in "mM":
            raise TypeError(
                f"{purpose} needs dates or times in order_by, but {series.name!r} holds {series.dtype}; cast it, or "
                "give a number of rows"
            )
        self._series, self._values = series, values.astype(np.promote_types(values.dtype, f"{values.dtype.kind}8[s]"))
        self.ticks, self.tick = self._values.astype(np.int64), tick_of(self._values.dtype)
        self._zone = None if (zone := getattr(series.dtype, "time_zone", None)) in ("UTC", None) else str(zone)

    def windows(self, window: Duration) -> tuple[np.ndarray, np.ndarray]:
        """For each time t, the first that is later than t − window, and a period that t − window lies just before."""
        by_calendar = window.months or (window.days and self._zone)
        if by_calendar and (sum(map(bool, window)) > 1 or self._values.dtype.kind == "m"):
            raise ValueError(
                "a window of calendar months, or of days in a time zone, has no fixed length, so it needs dates and "
                "takes no other unit; write '18mo', '45d' or '36h'"
            )
        if by_calendar:
            bound, period = self._by_calendar(window)
            return np.searchsorted(self.ticks, bound, "right"), period
        elapsed = (self.ticks - self.ticks[0]).view(np.uint64)
        size = np.uint64(min(-(-window.length // self.tick), int(elapsed[-1]) + 1))
        return np.where(elapsed < size, 0, np.searchsorted(elapsed, elapsed - size, "right")), elapsed // size

    def _by_calendar(self, window: Duration) -> tuple[np.ndarray, np.ndarray]:
        """Periods start at noon, in mid-month for months, where no clock is changed and no month ends."""
        per_day, offset = DAY // self.tick, self._offset(self.ticks)
        day, clock = np.divmod(self.ticks + offset, per_day)
        since_noon, span = day - (clock < per_day // 2), int(day[-1] - day[0]) + 3
        if window.months:
            dates, months = day.astype("M8[D]"), min(window.months, span // 28 + 2)
            month = dates.astype("M8[M]") - np.timedelta64(months, "M")
            end = (month + np.timedelta64(1, "M")).astype("M8[D]") - np.timedelta64(1, "D")
            earlier = np.minimum(month.astype("M8[D]") + (dates - dates.astype("M8[M]")), end).astype(np.int64)
            period = (since_noon - 14).astype("M8[D]").astype("M8[M]").astype(np.int64) // months
        else:
            earlier, period = day - min(window.days, span), since_noon // min(window.days, span)
        wall = np.maximum(earlier, day[0] - 3) * per_day + clock
        # Where that time of day does not exist or occurs twice, the result keeps t's own offset, as in Polars.
        before, after = self._offset(wall - per_day), self._offset(wall + per_day)
        fits_before, fits_after = (self._offset(wall - guess) == guess for guess in (before, after))
        return wall - np.where(
            np.where(fits_before == fits_after, (after == offset) == fits_after, fits_after), after, before
        ), period

    def _offset(self, ticks: np.ndarray) -> np.ndarray:
        """How far the zone's clocks are ahead of UTC at these instants."""
        if self._zone is None:
            return np.zeros_like(ticks)
        instants = ticks.view(self._values.dtype).astype(np.promote_types(self._values.dtype, "M8[ms]"))
        utc = new_series("", instants, self._series.implementation).dt.replace_time_zone("UTC")
        wall = as_numbers(utc.dt.convert_time_zone(self._zone).dt.replace_time_zone(None))
        return wall.astype(self._values.dtype).astype(np.int64) - ticks
