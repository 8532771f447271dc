import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from jaxlsq import regress
from tests.oracle import D_X, D_Y
from tests.tables.helpers import TWO, close, convert, names, panel, values

XY = {"y": "y", "x": "x"}


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"window": 6, "min_obs": 4}, {"min_obs": 4}, {"halflife": 3, "min_obs": 4}])
def test_windows_on_a_ragged_panel(make, options, rng):
    table = panel(rng)
    table.loc[7, "y"] = table.loc[11, "t"] = np.nan
    result = regress(convert(table, make), y="y", x="a", by="g", order_by="t", weights="w", **options)

    ordered = table.dropna(subset="t").sort_values(["g", "t"])
    params, dropped = pd.DataFrame(np.nan, ordered.index, ["level", "slope"]), []
    for _, rows in ordered.groupby("g"):
        for stop in range(1, len(rows) + 1):
            window = rows[max(0, stop - options.get("window", stop)) : stop]
            decay = 0.5 ** (np.arange(len(window))[::-1] / options.get("halflife", np.inf))
            used = window.assign(w=window["w"] * decay).dropna()
            dropped.append(len(window) - len(used))
            if len(used) >= 4:
                params.loc[window.index[-1]] = np.polyfit(used["a"], used["y"], 1, w=used["w"] ** 0.5)[::-1]

    tidy, glance, augmented = result.tidy(), result.glance(), result.augment()
    assert names(tidy)[:3] == ["g", "t", "term"]
    assert values(glance, "g") == ordered["g"].tolist() and values(glance, "t") == ordered["t"].tolist()
    assert values(glance, "dropped") == dropped
    close(tidy, "estimate", params)
    for name, fits in {"fitted": params, "forecast": params.groupby(ordered["g"]).shift()}.items():
        close(augmented, name, fits["level"] + fits["slope"] * table["a"])
    last = params.loc[ordered.groupby("g").tail(1).index].sum(axis=1).tolist()
    close(result.predict(make({"g": ["firm 4", "firm 0", "new"], "a": [1, 1, 1]})), None, [last[4], last[0], None])


def test_rows_count_as_given_without_a_time(make):
    result = regress(make({"x": D_X, "y": D_Y}), **XY, window=3, min_obs=2)
    close(result.tidy(), "estimate", [None, None, 1, 2, 1.5, 0.5, 4 / 3, 1, 2 / 3, 1])
    assert values(result.glance(), "row") == [0, 1, 2, 3, 4]
    assert "5 windows: 4 OK, 1 TOO_FEW_ROWS" in repr(result)


def test_text_dates_formulas_and_several_responses():
    data = pd.DataFrame(TWO).assign(month=lambda t: [f"2020-0{int(x) + 1}" for x in t["x"]], z=lambda t: -t["y"])
    result = regress(data, "y + z ~ I(2 * x)", by="g", order_by="month", window=5)
    last = result.tidy().dropna().query("term != 'Intercept'")
    assert last["month"].tolist() == ["2020-05"] * 4
    close(last, "estimate", [0.8, -0.8, 0.4, -0.4])
    close(last[2:], "std_error", [0.173205] * 2, 1e-6)


def test_no_rows(make):
    result = regress(make(TWO)[:0], **XY, by="g", order_by="x", window=3)
    assert values(result.glance(), "x") == values(result.augment(), "forecast") == []
    assert values(result.predict(make(TWO))) == [None] * 10


@pytest.mark.parametrize("load", [pd.DataFrame, pa.table, pl.DataFrame])
def test_categories_without_an_order_are_ordered_as_their_values(load):
    def by(times):
        data = pd.DataFrame({"x": D_X, "y": D_Y, "t": pd.Categorical(times, times[::-1])})
        return regress(load(data), **XY, order_by="t", window=3, min_obs=2)

    np.testing.assert_allclose(by([f"2020-0{m}" for m in range(1, 6)]).fit.coef[1:, 0], [2, 0.5, 1, 1])
    with pytest.raises(TypeError, match="alphabetical order"):
        by(["Jan", "Feb", "Mar", "Apr", "May"])


@pytest.mark.parametrize("layout", [["g", "t"], ["t", "g"]])
def test_the_order_of_the_rows_does_not_matter(layout, rng):
    table, model = panel(rng), {"y": "y", "x": "a", "by": "g", "order_by": "t", "window": 6, "weights": "w"}
    pd.testing.assert_frame_equal(regress(table.sort_values(layout), **model).tidy(), regress(table, **model).tidy())
