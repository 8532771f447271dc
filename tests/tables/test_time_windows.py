"""Windows and half-lives in time equal direct fits of the rows that Polars finds in range."""

import datetime as dt
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from jaxlsq import regress
from tests.tables.helpers import close, values


def irregular(rng, start, hours, rows=900, zone=None, grid=30):
    """Shuffled rows of three series, with ties, a long gap, missing values and an outlier."""
    minutes = rng.integers(0, hours * 60 // grid, rows) * grid
    minutes = np.where(rng.random(rows) < 0.1, minutes + hours * 600, minutes)
    time = pl.Series(np.datetime64(start, "ms") + minutes.astype("m8[m]"))
    x = 1e6 + rng.normal(size=rows)
    x[5] = 1e9
    table = pl.DataFrame(
        {
            "g": rng.choice(["a", "b", "c"], rows, p=[0.8, 0.19, 0.01]),
            "t": time.dt.replace_time_zone("UTC").dt.convert_time_zone(zone) if zone else time,
            "x": x,
            "w": rng.uniform(0.5, 2, rows),
            "y": np.where(rng.random(rows) < 0.05, np.nan, 2 * (x % 1000) + rng.normal(size=rows)),
            "z": np.where(rng.random(rows) < 0.05, np.nan, rng.normal(size=rows)),
        }
    )
    return table.with_columns(t=pl.when(pl.int_range(rows) % 97 > 0).then("t"))


def direct(table, window, half=None, response="z"):
    """For each window in order: its rows, those that are usable, the slope and its error."""
    table = table.drop_nulls("t").sort("g", "t", maintain_order=True)
    g, x, y, w = (table[name].to_numpy() for name in ("g", "x", response, "w"))
    t = table["t"].dt.epoch("ms").to_numpy()
    bound = table["t"].dt.offset_by(f"-{window}").dt.epoch("ms").to_numpy() if window else 0 * t - 2**62
    found = np.full((len(t), 4), np.nan)
    for row in range(len(t)):
        inside = (g == g[row]) & (t > bound[row]) & (t <= t[row])
        used = inside & ~np.isnan(y)
        found[row, :2] = inside.sum(), used.sum()
        if used.sum() > 2:
            d = 0.5 ** ((t[row] - t[used]) / (half / dt.timedelta(milliseconds=1))) if half else np.ones(used.sum())
            root = np.sqrt(d * w[used])
            A = np.column_stack([root, root * (x[used] - np.average(x[used], weights=root**2))])
            inverse = np.linalg.pinv(A, 0)
            r = root * y[used] - A @ inverse @ (root * y[used])
            variance = r @ r / (d * (1 - np.einsum("ij,ji->i", A, inverse))).sum()
            found[row, 2:] = inverse[1] @ (root * y[used]), np.sqrt(variance * (inverse[1] ** 2 * d).sum())
    return found.T


def assert_direct(result, expected):
    (rows, used, slope, error), fit = expected, result.fit
    np.testing.assert_array_equal(fit.nobs, used)
    close(result.glance(), "dropped", rows - used)
    sound = (used > 2) & fit.ok
    assert (fit.status[used < 2] == 3).all() and sound.sum() > 0.9 * (used > 2).sum()
    assert (abs(fit.coef[:, 0] - slope) <= 1e-9 * np.maximum(abs(slope), error))[sound].all()
    np.testing.assert_allclose(fit.stderr[sound & (used > 5), 1], error[sound & (used > 5)], 1e-6)


@pytest.mark.parametrize(
    ("start", "hours", "zone", "window"),
    [
        ("2024-01-01", 4000, None, "9d"),
        ("2024-01-01", 100, None, "1h30m"),
        ("2024-01-01", 4000, None, "100y"),
        ("2024-01-27", 1600, None, "1mo"),  # several days reach back to the end of February
        ("2023-02-20", 9500, "Asia/Tokyo", "1y"),
        ("2024-03-08", 100, "America/New_York", "1d"),
        ("2024-03-08", 100, "America/New_York", "24h"),
        ("2024-11-01", 120, "America/New_York", "2d"),
        ("2018-02-08", 500, "America/Sao_Paulo", "1w"),  # whose clocks changed at midnight
    ],
)
def test_windows(rng, engine, start, hours, zone, window):
    table = irregular(rng, start, hours, zone=zone)
    engine.use(block=1 << 15)
    assert_direct(regress(table, "z ~ x", by="g", order_by="t", weights="w", window=window), direct(table, window))


@pytest.mark.slow
@pytest.mark.parametrize("window", [None, "20d"])
def test_half_lives_for_responses_that_miss_their_own_rows(rng, window):
    table, half = irregular(rng, "2024-03-01", 2000, zone="Europe/Paris"), dt.timedelta(days=30)
    result = regress(table, y=["y", "z"], x="x", by="g", order_by="t", weights="w", window=window, halflife="30d")
    assert_direct(result["z"], direct(table, window, half))


@pytest.mark.slow
@pytest.mark.parametrize(("window", "halflife"), [("50d", 7), (50, "1w"), (dt.timedelta(50), np.timedelta64(7, "D"))])
def test_on_a_row_a_day_they_are_those_in_rows(rng, window, halflife):
    table = pd.DataFrame(
        {"t": pd.date_range("2020", periods=300).date, "x": rng.normal(size=300), "y": rng.normal(size=300)}
    )
    found, expected = (
        regress(table, "y ~ x", order_by="t", window=length, halflife=half, min_obs=5)
        for length, half in [(window, halflife), (50, 7)]
    )
    for name in ("estimate", "std_error", "p_value"):
        close(found.tidy(), name, values(expected.tidy(), name))


def test_every_library_finds_the_same_windows(rng, load):
    table = irregular(rng, "2024-11-01", 120, rows=200, zone="America/New_York")
    expected = direct(table, "1d")[1]
    found = regress(load(table.to_arrow()), y="z", x="x", by="g", order_by="t", weights="w", window="1d")
    np.testing.assert_array_equal(found.fit.nobs, expected)


DAYS = [dt.date(2024, 1, day) for day in (1, 2, 3, 3, 4, 20)]
STEPS = {"g": ["a"] * 6, "t": DAYS, "y": [1.0, 2, 3, 5, 8, 13]}


def test_predictions_never_see_their_own_time_or_a_later_one(make):
    result = regress(make(STEPS), y="y", x=[], by="g", order_by="t", window="2d")
    close(result.augment(), "fitted", [1, 1.5, 10 / 3, 10 / 3, 16 / 3, 13])
    close(result.augment(), "forecast", [None, 1, 1.5, 1.5, 10 / 3, 16 / 3])
    times = [dt.datetime(2024, 1, *parts) for parts in [(1,), (3,), (3, 1), (19,), (31,), (31,)]]
    new = make({"g": [*"aaaaab", "a"], "t": [*times, None]})
    for fitted in (result, pickle.loads(pickle.dumps(result))):
        close(fitted.predict(new), None, [None, 1.5, 1.5, 16 / 3, 13, None, None])
    close(result.predict(make({"g": ["a"]})), None, [13])


@pytest.mark.parametrize(
    "times",
    [
        [10, 20, 30, 40],
        ["2024-01", "2024-02", "2024-03", "2024-04"],
        pd.Categorical(["jan", "feb", "mar", "apr"], ["jan", "feb", "mar", "apr"], ordered=True),
        pd.period_range("2024-01", periods=4, freq="M"),
    ],
    ids=["numbers", "text", "categories", "periods"],
)
def test_windows_in_rows_predict_as_of_any_kind_of_time(times):
    table = pd.DataFrame({"t": times, "y": [1.0, 2, 4, 8]})
    close(regress(table.iloc[[0, 2]], y="y", x=[], order_by="t", window=1).predict(table[::-1]), None, [4, 1, 1, None])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"window": "90D"}, ValueError, "such as '90d'"),
        ({"window": "0d"}, ValueError, "positive length"),
        ({"halflife": dt.timedelta(-1)}, ValueError, "positive length"),
        ({"window": "1mo2d"}, ValueError, "takes no other unit"),
        ({"window": "2d", "order_by": None}, ValueError, "needs order_by"),
        ({"window": "2d", "order_by": "y"}, TypeError, "needs dates or times in order_by, but 'y' holds"),
        ({"window": "2d", "halflife": -1}, ValueError, "must be positive"),
    ],
)
def test_bad_calls(options, error, message):
    with pytest.raises(error, match=message):
        regress(pa.table(STEPS), y="y", x=[], **{"order_by": "t"} | options)


def test_no_row_has_a_time():
    table = pl.DataFrame(STEPS).with_columns(t=pl.lit(None, pl.Date))
    assert not len(regress(table, y="y", x=[], order_by="t", window="2d").glance())


@pytest.mark.parametrize(
    ("fitted", "new"),
    [
        (["2020-01-01", "2020-01-20"], ["2020/01/10"]),
        (["2020-09", "2020-10"], ["2020-10-15"]),
        (pd.date_range("2020", periods=2, tz="Asia/Tokyo"), pd.date_range("2020", periods=1)),
        (pd.period_range("2021", periods=2, freq="Q"), pd.period_range("2021-02", periods=1, freq="M")),
    ],
    ids=["separators", "width", "zone", "frequency"],
)
def test_a_time_in_another_form_is_refused(fitted, new):
    with pytest.raises(TypeError, match="which is earlier is ambiguous"):
        regress(pd.DataFrame({"t": fitted, "y": [1.0, 2]}), y="y", x=[], order_by="t", window=1).predict(
            pd.DataFrame({"t": new})
        )


def test_times_beyond_the_fitted_unit_are_compared():
    result = regress(
        pd.DataFrame({"t": np.array([1, 2], "M8[ns]"), "y": [1.0, 2]}), y="y", x=[], order_by="t", window=1
    )
    close(result.predict(pd.DataFrame({"t": np.array(["9999-12-31", "1000-01-01"], "M8[us]")})), None, [2, None])
