import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot as plt

from jaxlsq import regress
from jaxlsq._tables.plots import series
from tests.tables.helpers import TWO, panel

matplotlib.use("agg")
XY = {"y": "y", "x": "x"}
BAD_MATHTEXT = r"_$\frac$"


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def responses():
    """The response `y{j}` has j times the slopes of `y`: 1.6 in group a, and 0.8 in group b."""
    data = pd.DataFrame(TWO | {f"y{j}": j * TWO["y"] for j in range(1, 22)})
    return data, list(data.columns[3:])


def texts(labels):
    return [label.get_text() for label in labels]


def test_one_fit_is_a_forest_that_shows_zero():
    result = regress(pd.DataFrame(TWO).query("g == 'b'"), **XY)
    (axes,) = result.plot().axes
    assert texts(axes.get_yticklabels()) == result.terms
    np.testing.assert_allclose(axes.lines[0].get_xdata(), result.fit.params)
    np.testing.assert_allclose(np.array(axes.collections[0].get_segments())[..., 0], result.fit.conf_int())
    (axes,) = result.plot(terms="x", level=0.1).axes
    assert axes.get_xlim()[0] < 0


def test_a_few_responses_are_all_named(responses):
    data, names = responses
    result = regress(data, y=names[:2], x="x", by="g")
    (axes,) = result.plot(terms="x").axes
    assert texts(axes.get_yticklabels()) == ["a: y1", "a: y2", "b: y1", "b: y2"]
    np.testing.assert_allclose(axes.lines[0].get_xdata(), [1.6, 3.2, 0.8, 1.6])
    (axes,) = result.plot(terms="x", response="y2").axes
    np.testing.assert_allclose(np.array(axes.collections[0].get_segments())[..., 0], result.fit.conf_int()[:, 1, 1])
    assert [axes.get_ylabel() for axes in result.plot("b").axes] == ["y1", "residual", "y2", "residual"]
    windows = regress(data, y=names[:2], x="x", by="g", window=3).plot(terms="x")
    assert texts(windows.legends[0].get_texts()) == ["a: y1", "a: y2", "b: y1", "b: y2"]


@pytest.mark.slow
def test_many_responses_give_an_overview(responses):
    data, names = responses
    result, slopes = regress(data, y=names, x="x", by="g"), 0.8 * np.arange(1, 22)
    (axes,) = result.plot(terms="x").axes
    np.testing.assert_allclose(axes.lines[0].get_ydata(), np.sort([*slopes, *2 * slopes]))
    (axes,) = result.plot("b", terms="x").axes
    assert texts(axes.get_yticklabels()) == names
    np.testing.assert_allclose(axes.lines[0].get_xdata(), slopes)


def test_few_groups_are_named_with_their_intervals(make):
    result = regress(make(TWO), **XY, by="g")
    intercepts, slopes = result.plot(level=0.8).axes
    assert [label.get_text() for label in intercepts.get_yticklabels()] == ["a", "b"]
    np.testing.assert_allclose(slopes.lines[0].get_xdata(), [1.6, 0.8])
    np.testing.assert_allclose(np.array(slopes.collections[0].get_segments())[..., 0], result.fit.conf_int(0.8)[:, 1])


def test_many_groups_are_ranked_on_the_scale_of_the_bulk():
    slopes = np.append(np.linspace(2, 1, 99), 1e6)
    data = pd.DataFrame({"g": np.repeat(range(100), 2), "x": [0, 1] * 100})
    (axes,) = regress(data.assign(y=data["x"] * slopes.repeat(2)), **XY, by="g").plot(terms="x").axes
    np.testing.assert_allclose(axes.lines[0].get_ydata(), np.sort(slopes))
    assert axes.get_ylim()[1] < 3 and axes.get_xlabel() == "100 groups, by estimate; 1 off the scale"


def test_one_group_shows_its_fit_and_residuals(make):
    fit, residuals = regress(make(TWO), **XY, by="g").plot("b").axes
    np.testing.assert_allclose(fit.lines[1].get_ydata(), 1.4 + 0.8 * np.arange(5))
    np.testing.assert_allclose(np.sort(residuals.lines[0].get_ydata()), [-1, -0.6, -0.4, 0.8, 1.2])


def test_windows_run_along_their_time(rng):
    table = panel(rng)
    result = regress(table, y="y", x="a", by="g", order_by="t", window=6)
    expected = result.tidy().query("g == 'firm 2' and term == 'a'").dropna()
    for line in (result.plot().axes[1].lines[2], result.plot("firm 2").axes[1].lines[0]):
        drawn = line.get_xydata()
        np.testing.assert_allclose(drawn[~np.isnan(drawn[:, 1])], expected[["t", "estimate"]])


@pytest.mark.parametrize("as_text", [False, True])
def test_lines_break_at_gaps_and_stay_in_sight(as_text):
    months = np.datetime64("2020-01") + np.array([*range(20), 40, *range(60, 79)], "m8[M]")
    time = months.astype(str) if as_text else months.astype("M8[s]")
    data = pd.DataFrame({"t": time, "y": np.where(np.arange(40) == 20, 1e6, np.arange(40))})
    (axes,) = regress(data, y="y", x=[], order_by="t", window=1).plot().axes
    line = axes.lines[0]
    assert np.flatnonzero(np.isnan(line.get_ydata())).tolist() == [20, 22]
    np.testing.assert_allclose(line.get_ydata()[line.get_markevery()], [1e6])
    assert axes.get_ylim()[0] < 0 and axes.get_ylim()[1] > 1e6


def test_what_is_a_gap():
    def gaps(days):
        return np.flatnonzero(series.after_gap(np.array(days, float), True)).tolist()

    weekdays = [day for day in range(200) if day % 7 < 5 and not 70 <= day < 77]  # with a week's holiday
    assert gaps(weekdays) == gaps(np.repeat(weekdays, 30)) == gaps([0, 31, 59, 90, 120]) == gaps([5, 5]) == []
    assert gaps([*weekdays, 230, 231]) == [len(weekdays)]
    assert gaps([0, 1, 50, 51, 52, 100, 101]) == [2, 5]


def test_thinning_keeps_breaks_and_extremes(rng):
    estimate, gaps = rng.normal(size=100_000), np.isin(np.arange(100_000), [500, 501])
    estimate[[777, 60_001]] = np.nan, 50
    first, last = series.stretches(estimate, gaps)
    assert (first.tolist(), last.tolist()) == ([0, 500, 501, 778], [499, 500, 776, 99_999])
    points = series.outline(estimate, first, last)
    assert len(points) < 2100 and {*first, *last, 60_001} <= set(points)


def test_long_labels_stay_text_and_fit():
    name = BAD_MATHTEXT + "W" * 60
    data = pd.DataFrame(TWO).replace({"g": {"a": name}}).rename(columns={"x": name, "y": name + "y"})
    model = {"y": name + "y", "x": name}
    result, windows = regress(data, **model, by="g"), regress(data, **model, by="g", window=3, order_by=name)
    for figure in (regress(data, **model).plot(), result.plot(), result.plot(name), windows.plot()):
        figure.draw_without_rendering()  # raises if the name is read as mathematics
        labels = [label for axes in figure.axes for label in (axes.title, axes.xaxis.label, axes.yaxis.label)]
        for text in (*figure.texts, *figure.legends, *(label for label in labels if label.get_text())):
            assert all(figure.bbox.contains(*corner) for corner in text.get_window_extent().corners())
    assert figure.legends[0].get_texts()[0].get_text().startswith(BAD_MATHTEXT)


def test_odd_results_still_draw():
    data = pd.DataFrame(TWO)
    regress(data[:0], **XY, by="g").plot()
    regress(data, **XY).plot(())
    assert texts(regress(data.assign(y=np.nan), **XY).plot().axes[0].texts) == ["no estimate"] * 2
    assert texts(regress(data.assign(y=np.nan), **XY, window=3).plot().axes[0].texts) == ["no estimates"]
    assert texts(regress(data, "y ~ x | g").plot().axes[0].get_yticklabels()) == ["x"]
    assert not any(map(len, regress(data, **XY, ridge=1).plot().axes[0].collections[0].get_segments()))


def test_bad_requests():
    result = regress(pd.DataFrame(TWO), **XY, by="g")
    with pytest.raises(ValueError, match="no group has the key 'c'"):
        result.plot("c")
    with pytest.raises(ValueError, match="no term 'intercept'; did you mean 'Intercept'"):
        result.plot(terms="intercept")
    with pytest.raises(ValueError, match="a value for each of by"):
        result.plot(("a", 1))
    with pytest.raises(ValueError, match="the model has no terms"):
        regress(pd.DataFrame(TWO), "y ~ 1 | g").plot()
