import json
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.api as sm
from statsmodels.stats.outliers_influence import OLSInfluence

from jaxlsq import HAC, Cluster, regress
from tests.oracle import D_X, D_Y
from tests.tables.helpers import TWO, close, convert, names, panel, values

XY = {"y": "y", "x": "x"}
STATISTICS = ["estimate", "std_error", "statistic", "p_value", "conf_low", "conf_high"]


def by_statsmodels(table, weights=None, **options):
    def fit(rows):
        data = rows["y"], sm.add_constant(rows[["a", "b"]])
        model = sm.WLS(*data, rows[weights]) if weights else sm.OLS(*data)
        return model.fit(use_t=True, **{name: v(rows) if callable(v) else v for name, v in options.items()})

    return [fit(rows) for _, rows in table.groupby("g")]


def test_tidy_and_glance_match_statsmodels(make, rng):
    table = panel(rng)
    data = convert(table, make)
    result, expected = regress(data, y="y", x=["a", "b"], by="g", weights="w"), by_statsmodels(table, "w")
    tidy, glance = result.tidy(level=0.9), result.glance()
    assert type(tidy) is type(glance) is type(data)
    assert names(tidy) == ["g", "term", *STATISTICS]
    assert names(glance) == ["g", "nobs", "rank", "df_resid", "sse", "r2", "adj_r2", "status", "dropped"]
    assert values(tidy, "g") == [f"firm {code}" for code in range(5) for _ in range(3)]
    assert values(tidy, "term") == ["Intercept", "a", "b"] * 5
    for name, field in zip(STATISTICS, ["params", "bse", "tvalues", "pvalues"]):
        close(tidy, name, [getattr(fit, field) for fit in expected])
    close(tidy, "conf_low", [fit.conf_int(0.1)[0] for fit in expected])
    close(tidy, "conf_high", [fit.conf_int(0.1)[1] for fit in expected])
    for name, field in {"nobs": "nobs", "sse": "ssr", "r2": "rsquared", "adj_r2": "rsquared_adj"}.items():
        close(glance, name, [getattr(fit, field) for fit in expected])
    assert values(glance, "status") == ["OK"] * 5


def test_augment_keeps_rows_and_matches_statsmodels(make, rng):
    table = panel(rng)
    table.loc[3, "a"] = table.loc[8, "y"] = np.nan
    augmented = regress(convert(table, make), y="y", x=["a", "b"], by="g").augment()
    assert names(augmented) == [*table, "fitted", "residual", "leverage", "cooks_d"]
    assert values(augmented, "t") == table["t"].tolist()
    fits = by_statsmodels(table.dropna())
    frames = pd.concat([OLSInfluence(fit).summary_frame() for fit in fits]).reindex(table.index)
    close(augmented, "residual", pd.concat([fit.resid for fit in fits]).reindex(table.index))
    close(augmented, "leverage", frames["hat_diag"])
    close(augmented, "cooks_d", frames["cooks_d"])
    assert values(augmented, "fitted")[3] is None and values(augmented, "fitted")[8] is not None


@pytest.mark.parametrize(
    ("options", "theirs"),
    [
        ({"cov": "HC3"}, {"cov_type": "HC3"}),
        ({"cov": Cluster("s")}, {"cov_type": "cluster", "cov_kwds": lambda r: {"groups": r["s"].factorize()[0]}}),
        ({"cov": HAC(2), "order_by": "t"}, {"cov_type": "HAC", "cov_kwds": {"maxlags": 2}}),
    ],
)
def test_robust_errors_drop_rows_without_a_cluster_or_a_time(options, theirs, rng):
    table = panel(rng)
    if options["cov"] != "HC3":
        table.loc[5, ["s", "t"]] = None
    result = regress(table, y="y", x=["a", "b"], by="g", **options)
    close(result.tidy(), "std_error", [fit.bse for fit in by_statsmodels(table.dropna().sort_values("t"), **theirs)])
    assert result.glance()["dropped"].sum() == result.augment()["leverage"].isna().sum() == table["t"].isna().sum()


def test_prediction_is_by_key(make):
    result = regress(make(TWO), **XY, by="g")
    new = {"g": ["b", "z", "a", None, "a"], "x": [5, 5, 5, 5, None]}
    for other in (make, pl.DataFrame, pd.DataFrame):
        close(result.predict(other(new)), None, [5.4, None, 10.8, None, None])
    assert values(result.predict(make(new)))[1] is None
    limits = result.predict(make(new), interval="prediction", level=0.9)
    expected = sm.OLS(D_Y, sm.add_constant(D_X)).fit().get_prediction([1, 5]).conf_int(obs=True, alpha=0.1)[0]
    assert names(limits) == ["fitted", "lower", "upper"]
    close(limits, "upper", [expected[1], None, 2 * expected[1], None, None])
    with pytest.raises(TypeError, match="'g' holds numbers here but text elsewhere"):
        result.predict(make({"g": [1], "x": [5]}))


def test_one_fit_without_keys(make):
    result = regress(make({"x": D_X, "y": D_Y}), **XY)
    assert result.fit.params.shape == (2,)
    close(result.tidy(), "std_error", [0.848528, 0.346410], 1e-6)
    close(result.glance(), "r2", [0.64])
    close(result.augment(), "leverage", [0.6, 0.3, 0.2, 0.3, 0.6])
    close(result.predict(make({"x": [5]})), None, [5.4])


def test_several_responses_drop_rows_one_by_one(make):
    result = regress(make(TWO | {"z": np.where(TWO["x"] == 4, np.nan, TWO["x"] * 3)}), y=["y", "z"], x="x", by="g")
    assert values(result.tidy(), "response") == ["y", "y", "z", "z"] * 2
    close(result.tidy(), "estimate", [2.8, 1.6, 0, 3, 1.4, 0.8, 0, 3])
    assert values(result.glance(), "dropped") == [0, 1, 0, 1]
    close(result.augment(), "fitted_z", TWO["x"] * 3)
    assert names(result.predict(make(TWO))) == ["fitted_y", "fitted_z"]


def test_bad_groups_are_data(make):
    data = {"g": [0] * 5 + [1] + [2] * 2 + [3, 4], "x": [*D_X, 1.0, 0.0, 1.0, None, np.inf]}
    data["y"] = np.r_[D_Y, 1, 1, 3, 1, 1]
    result = regress(make(data), **XY, by="g")
    assert values(result.glance(), "status") == ["OK", "RANK_DEFICIENT", "OK", "TOO_FEW_ROWS", "INVALID_INPUT"]
    close(result.tidy(), "estimate", [1.4, 0.8, 1, None, 1, 2, None, None, None, None])
    assert values(result.tidy(), "p_value")[2:] == [None] * 8


def test_a_missing_weight_drops_its_row(make):
    for weights in ([1, 1, 1, 1, 1, None, 0], [1.0] * 5 + [np.nan, None]):
        result = regress(make({"x": np.r_[D_X, 9, 9], "y": np.r_[D_Y, 0, 0], "w": weights}), **XY, weights="w")
        close(result.tidy(), "estimate", [1.4, 0.8])
        assert values(result.glance(), "dropped") == [2]


def test_ridge_mean_and_origin():
    data = pl.DataFrame({"x": D_X, "y": D_Y + 100})
    shrunk = regress(data, **XY, ridge=10)
    close(shrunk.tidy(), "estimate", [102.2, 0.4])
    assert shrunk.tidy()["std_error"].null_count() == 2 and "no errors" in repr(shrunk)
    close(shrunk.augment(), "fitted", 102.2 + 0.4 * D_X)
    close(regress(data, y="y", x=[]).augment(), "fitted", [103] * 5)
    close(regress(data.with_columns(y=D_Y), **XY, intercept=False).tidy(), "estimate", [38 / 30])


@pytest.mark.parametrize("by", ["g", None])
def test_no_rows(make, by):
    empty = make(TWO)[:0]
    result = regress(empty, **XY, by=by)
    assert values(result.tidy(), "estimate") == ([] if by else [None, None])
    assert values(result.glance(), "status") == ([] if by else ["TOO_FEW_ROWS"])
    assert values(result.augment(), "cooks_d") == []
    assert values(result.predict(make(TWO))) == [None] * 10
    assert values(regress(make(TWO), **XY, by=by).predict(empty)) == []
    assert "Regression" in repr(result)


def test_the_callers_names_win(make):
    result = regress(make({"term": TWO["g"], "größe (m²)": TWO["x"], "fitted": TWO["y"]}), y="fitted",
                     x="größe (m²)", by="term")  # fmt: skip
    assert values(result.tidy(), "term") == ["a", "a", "b", "b"]
    assert values(result.tidy(), "term_") == ["Intercept", "größe (m²)"] * 2
    close(result.augment(), "fitted", TWO["y"])
    close(result.predict(result.augment()), None, values(result.augment(), "fitted_"))


def test_pandas_index_is_kept_and_never_aligned_on():
    data = pd.DataFrame(TWO, index=[3, 3, 1, 1, 0, 9, 9, 2, 2, 2]).rename(columns={"x": 0})
    before = data.copy()
    result = regress(data, y="y", x=0, by="g")
    pd.testing.assert_frame_equal(data, before)
    expected = (1.4 + 0.8 * TWO["x"]) * np.where(data["g"] == "a", 2, 1)
    data.iloc[0, 1] = 1e6
    pd.testing.assert_series_equal(result.predict(before), pd.Series(expected, before.index, name="fitted"))
    pd.testing.assert_frame_equal(result.augment()[["g", 0, "y"]], before)
    close(result.augment(), "fitted", expected)
    assert result.tidy().index.tolist() == [0, 1, 2, 3] and result.glance().index.tolist() == [0, 1]


def test_writing_to_a_table_leaves_the_fit_alone():
    result = regress(pd.DataFrame(TWO), **XY, by="g")
    tidy, glance = result.tidy(), result.glance()
    tidy.loc[0, ["estimate", "std_error"]] = glance.loc[0, ["sse", "r2"]] = 7
    assert 7 not in (result.fit.params[0, 0], result.fit.sse[0], result.fit.r2[0])


def test_lazy_frames_batches_and_pickles(make):
    for data in (pl.LazyFrame(TWO), pa.record_batch(TWO), make(TWO)):
        result = pickle.loads(pickle.dumps(regress(data, **XY, by="g")))
        close(result.tidy(), "estimate", [2.8, 1.6, 1.4, 0.8])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"y": "Y", "x": "x"}, ValueError, "no column 'Y'; did you mean 'y'"),
        (XY | {"by": "gg"}, ValueError, "did you mean 'g'"),
        (XY | {"weights": "mass"}, ValueError, "choices are 'g', 'x', 'y'"),
        (XY | {"cov": Cluster("gg")}, ValueError, "did you mean 'g'"),
        ({"y": "y", "x": "g"}, TypeError, "column 'g' holds text, such as 'a'"),
        ({"y": "y", "x": ["x", "x"]}, ValueError, "'x' twice"),
        ({"y": "y"}, TypeError, "either a formula"),
        ({"formula": "y ~ x", "x": "x"}, TypeError, "either a formula"),
        (XY | {"weights": np.ones(10)}, TypeError, "must name columns"),
        (XY | {"by": pd.Series(TWO["g"])}, TypeError, "must name columns"),
        ({"y": "y", "x": pl.col("x")}, TypeError, "must name columns"),
        (XY | {"cov": "robust"}, ValueError, "cov must be"),
        (XY | {"order_by": "x"}, ValueError, "order_by matters only"),
        (XY | {"window": 3, "cov": "HC1"}, ValueError, "classical errors only"),
        (XY | {"window": 3, "order_by": "g"}, TypeError, "alphabetical order"),
    ],
)
def test_bad_calls(make, options, error, message):
    with pytest.raises(error, match=message):
        regress(make(TWO), **options)


def test_bad_data():
    for data in (TWO, np.ones((3, 2)), "table.csv", None, pd.Series([1.0]), pd.DataFrame(TWO).groupby("g")):
        with pytest.raises(TypeError, match="data must be a pandas"):
            regress(data, **XY)
    with pytest.raises(ValueError, match="reset_index"):
        regress(pd.DataFrame(TWO).set_index("g"), **XY, by="g")


def test_summaries_show_text_as_text(make):
    key = "<script>$a$\x1b[2J\n"
    result = regress(make({"<b>": [key] * 5, "x": D_X, "y": D_Y}), **XY, by="<b>")
    text, page = repr(result), result._repr_html_()
    assert "1 fit: 1 OK; 5 rows used, 0 dropped" in text and "0.3464" in text and "0.3464" in page
    assert "\x1b" not in text and len(text.splitlines()) == 7
    assert "<script>" not in page and "<b>" not in page and "&lt;script&gt;" in page


def test_a_summary_stays_short(rng):
    text = repr(regress(panel(rng, groups=12), y="y", x=["a", "b"], by="g"))
    assert len(text.splitlines()) == 22 and text.endswith("18 more in tidy()")


def test_published_results(reference_data):
    published = json.loads((reference_data / "real/published.json").read_text())["Grunfeld"]["coef"]
    result = regress(pl.read_csv(reference_data / "real/Grunfeld.csv"), "inv ~ value + capital", by="firm")
    close(result.tidy(), "estimate", [published[str(firm)] for firm in range(1, 11)], 1e-6)
