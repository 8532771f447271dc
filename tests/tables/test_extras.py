"""`absorb`, `controls`, `counts` and two-way clusters on tables equal dummies, predictors and repeated rows."""

import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from jaxlsq import HAC, Cluster, fit, regress
from tests.tables.helpers import close, convert, names, panel, values

STATISTICS = ("estimate", "std_error", "p_value", "conf_low")


@pytest.fixture
def table(rng):
    table = panel(rng, groups=3, rows=300)
    table["firm"] = rng.choice([f"f{i}" for i in range(8)], 300)
    table["year"], table["n"] = rng.integers(2001, 2006, 300), rng.integers(0, 4, 300)
    table["y"] += table.year % 3 + table.firm.str[1].astype(int) + (table.s == "q")
    table["firm"] = table.firm.astype(object).where(rng.random(300) > 0.03, None)
    table.loc[::37, "b"] = np.nan
    return table


def assert_same_slopes(found, expected):
    tidy = expected.tidy()
    kept = np.isin(values(tidy, "term"), found.terms)
    for name in STATISTICS:
        close(found.tidy(), name, np.array(values(tidy, name), float)[kept])
    for name in ("nobs", "df_resid", "sse", "r2", "adj_r2", "dropped"):
        close(found.glance(), name, values(expected.glance(), name))


@pytest.mark.slow
@pytest.mark.parametrize("cov", ["classical", "HC3", Cluster("s", "t"), HAC(2)], ids=["classical", "HC3", "two", "HAC"])
def test_effects_and_controls_are_dummies_and_predictors(table, make, cov):
    table["t"] //= 9
    data = convert(table, make)
    options = {"by": "g", "weights": "w", "cov": cov, "order_by": "t" if isinstance(cov, HAC) else None}
    expected = regress(data, "y ~ C(firm) + C(year) + s + b + a", **options)
    for found in [
        regress(data, "y ~ a | firm + year", controls=["b", "s"], **options),
        regress(data, y="y", x="a", absorb=["year", "firm"], controls=["s", "b"], **options),
        regress(data, "y ~ a", controls=["firm", "b", "s"], absorb="year", **options),
    ]:
        assert found.terms == ["a"]
        assert_same_slopes(found, expected)
        close(found.augment(), "residual", values(expected.augment(), "residual"), 1e-8)
        close(found.augment(), "fitted", values(expected.augment(), "fitted"), 1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("cov", ["HC3", Cluster("year"), HAC(4)], ids=["HC3", "Cluster", "HAC"])
def test_counts_are_repeated_rows_for_transforms_too(table, cov):
    formula, options = "y + t ~ scale(a) + poly(b, 2)", {"by": "g", "weights": "w", "cov": cov}
    found, repeated = regress(table, formula, counts="n", **options), table.loc[table.index.repeat(table.n)]
    expected = regress(repeated, formula, **options)
    assert_same_slopes(found, expected)
    close(found.augment().loc[repeated.index], "cooks_d_y", values(expected.augment(), "cooks_d_y"))
    assert found.augment().leverage_y[table.n == 0].isna().all()


def test_a_bad_count_makes_only_its_own_fit_invalid(table):
    table["n"] = np.where(table.g == "firm 1", 0.5, 2)
    assert list(regress(table, "y ~ a", counts="n", by="g").glance().status) == ["OK", "INVALID_INPUT", "OK"]


def test_the_effects_are_read_back(table, make):
    data = convert(table, make)
    found, dummies = (
        regress(data, "y + t ~ a | firm + year", by="g"),
        regress(table, "y + t ~ 0 + firm + C(year) + a", by="g"),
    )
    estimate = dummies.fit.params
    assert names(found.effects("firm")) == ["g", "firm", "response", "effect"]
    assert values(found.effects("year"), "year")[:6] == [2001, 2002, 2003, 2004, 2005, 2001]
    close(found.effects("firm"), "effect", estimate[..., :8])
    close(found.effects("year"), "effect", np.pad(estimate[..., 8:12], [(0, 0), (0, 0), (1, 0)]))
    with pytest.raises(ValueError, match="did you mean 'firm'"):
        found.effects("frim")
    with pytest.raises(ValueError, match="absorbed no effects"):
        dummies.effects()


def test_crossed_factors_and_a_model_without_slopes(table):
    found = regress(table, "y ~ 1 | firm:s")
    means = table.groupby(["firm", "s"]).y.mean()
    close(found.effects(), "effect", means)
    assert not len(found.tidy()) and found.glance()["rank"][0] == len(means) and "y ~ 1 | firm:s" in repr(found)


def test_the_dot_leaves_out_what_is_named_elsewhere(table):
    data = table[["y", "a", "b", "firm", "n", "s", "t"]]
    assert regress(data, "y ~ . | firm", controls="b", counts="n", cov=Cluster("s", "t")).terms == ["a"]


def test_a_stored_result_predicts_and_is_missing_for_what_it_has_not_seen(table, make):
    table["size"] = table.firm.str[1].astype(float) ** 2  # which the firms' effects explain
    found = regress(convert(table, make), "y ~ a + size | firm", controls="s", counts="n")
    new = {"a": [1.0] * 5, "size": [4.0, 5, 4, 4, 4], "firm": ["f2", "f2", "f99", None, "f2"], "s": [*"qqqqz"]}
    expected = regress(table, "y ~ a + firm + s", counts="n").predict(pd.DataFrame(new))[0]
    for result in (found, pickle.loads(pickle.dumps(found))):
        assert values(result.predict(make(new))) == [pytest.approx(expected, 1e-9), None, None, None, None]
        assert values(result.tidy(), "estimate")[1] is None
        close(result.augment(), "residual", values(found.augment(), "residual"))


def test_a_level_that_a_group_lacks_does_not_rebase_the_others(table):
    table = table[(table.g != "firm 1") | (table.s != "p")]
    tidy = regress(table, "y ~ s + a | firm", by="g").tidy()
    assert tidy.estimate.isna().tolist() == [False] * 3 + [True, True, False] + [False] * 3


@pytest.mark.parametrize("options", [{"absorb": "firm"}, {"controls": "b"}, {"counts": "n"}], ids=str)
def test_streams_dask_and_windows_refuse_with_the_reason(table, options):
    batches = iter([table])
    for data, more in [(batches, {}), (dd.from_pandas(table, 2), {}), (table, {"window": 20})]:
        with pytest.raises(ValueError, match=f"keeps only sums, but {next(iter(options))}"):
            regress(data, "y ~ a", **options, **more)
    assert next(batches) is table


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ a | log(w)", {}, "names columns"),
        ("y ~ a | 1", {}, "names columns"),
        ("y ~ a | firm | year", {}, "must have the form"),
        ("y ~ a | frim", {}, "did you mean 'firm'"),
        ("y ~ a + b", {"controls": "b"}, "name it once"),
    ],
)
def test_bad_calls(table, formula, options, message):
    with pytest.raises(ValueError, match=message):
        regress(table, formula, **options)


def test_numbers_read_as_text_are_not_taken_for_a_factor(table):
    with pytest.raises(TypeError, match="'w' holds text that is mostly numbers"):
        regress(table.assign(w=table.w.astype(str)), "y ~ a", controls="w")


def test_pandas_arguments_must_be_aligned(table):
    found = fit(table[["a"]], table.y, absorb=table[["year", "n"]], controls=table[["w", "t"]])
    for name, shuffled in [
        ("absorb", (table.year, table.n[::-1])),
        ("controls", table[["w"]][::-1]),
        ("counts", table.n[::-1]),
    ]:
        with pytest.raises(ValueError, match=f"labels of {name}"):
            fit(table[["a"]], table.y, **{name: shuffled})
    with pytest.raises(ValueError, match="select them in that order"):
        found.predict(table[["a"]], absorb=table[["year", "n"]], controls=table[["t", "w"]])


def test_frames_and_series_with_nulls_are_codes_and_counts(table):
    table["c"], used = table.t % 7, (table.t >= 9) & (table.t <= 290)
    rows = table[used]
    expected = fit(rows.a, rows.y, absorb=(rows.year, rows.c), counts=rows.n).stderr
    np.testing.assert_allclose(fit(rows.a, rows.y, absorb=rows[["year", "c"]], counts=rows.n).stderr, expected, 1e-10)
    gaps = table[["year", "c", "n"]].astype("Int64").mask(np.column_stack([table.t < 9, table.t < 0, table.t > 290]))
    for data in (gaps, pa.table(gaps), pl.from_pandas(gaps)):
        found = fit(table.a, table.y, absorb=(data["year"], data["c"]), counts=data["n"], missing="drop")
        np.testing.assert_allclose(found.stderr, expected, 1e-10)


def test_effects_stand_for_the_intercept_that_a_formula_removes(table):
    assert_same_slopes(regress(table, "y ~ 0 + s + a | firm"), regress(table, "y ~ s + a | firm"))
