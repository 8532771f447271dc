"""What a table reports when a fit's rows lack a level, or span less than its columns."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

from jaxlsq import regress
from tests.tables.helpers import close, panel, values


def missing_terms(result, **keys):
    table = result.tidy()
    for name, key in keys.items():
        table = table[table[name] == key]
    return table["term"][table["estimate"].isna()].tolist()


@pytest.mark.parametrize("cov", ["classical", "HC1"])
def test_the_table_and_the_fit_agree_without_a_baseline(rng, cov):
    table = panel(rng).query("g != 'firm 1' or s != 'p'")
    result, own = regress(table, "y ~ s + a", by="g", cov=cov), table.query("g == 'firm 1'")
    fit, tidy = result.fit, result.tidy()
    assert missing_terms(result) == missing_terms(result, g="firm 1") == ["Intercept", "s[T.q]", "s[T.r]"]
    reported = [fit.params, fit.stderr, fit.tvalues, fit.pvalues, *np.moveaxis(fit.conf_int(), -1, 0)]
    for name, numbers in zip(tidy.columns[2:], reported, strict=True):
        close(tidy, name, numbers)
    close(tidy, "std_error", np.sqrt(fit.cov.diagonal(0, -2, -1)))
    close(tidy, "estimate", fit.contrast(np.eye(4)).estimate)
    assert np.isnan(fit.intercept[1]) and np.isnan(fit.coef[1, 0])

    expected = smf.ols("y ~ s + a", own).fit(cov_type={"classical": "nonrobust"}.get(cov, cov))
    difference = fit.contrast([0, -1, 1, 0])
    np.testing.assert_allclose(difference.estimate[1], expected.params["s[T.r]"])
    np.testing.assert_allclose(difference.stderr[1], expected.bse["s[T.r]"])
    np.testing.assert_allclose(fit.f_test().statistic[1], expected.fvalue)
    close(result.predict(own), None, expected.fittedvalues)
    X = np.column_stack([own["s"] == "q", own["s"] == "r", own["a"]])
    np.testing.assert_allclose(fit.predict(X, np.ones(len(own), int)), expected.fittedvalues)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("right", "missing"),
    [
        ("a + z + C(s)", ["C(s)[T.r]"]),
        ("0 + a + z + C(s)", ["C(s)[r]"]),
        ("a + s + z", ["z"]),
        ("a + s + region", ["region[T.south]"]),
        ("a + region + s", ["s[T.r]"]),
        ("s * z", ["z", "s[T.q]:z", "s[T.r]:z"]),
    ],
)
def test_what_is_constant_within_levels_aliases_one_term(rng, right, missing):
    table = panel(rng)
    table["z"] = table["s"].map({"p": 2001.5, "q": 2003.0, "r": 2007.0})
    table["region"] = np.where(table["s"] == "r", "south", "north")
    result = regress(table, f"y ~ {right}")
    assert missing_terms(result) == missing
    close(result.predict(table), None, smf.ols("y ~ s" + " + a" * ("a +" in right), table).fit().fittedvalues, 1e-7)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("right", "kept"),
    [
        ("a + C(s, Sum)", ["a"]),
        ("a + z + s", ["a", "z"]),
        ("b + a * s", ["b"]),
        ("0 + u + s + a", ["a"]),
        ("u + s", ["u[T.w]"]),
    ],
)
def test_a_missing_baseline_is_found_in_any_coding(rng, right, kept):
    table = panel(rng).query("g != 'firm 1' or s != 'p'").assign(u=lambda t: np.where(t["t"] % 2, "v", "w"))
    result = regress(table.assign(z=table["s"].map({"p": 1.5, "q": 3.0, "r": 7.0})), f"y ~ {right}", by="g")
    assert [term for term in result.terms if term not in missing_terms(result, g="firm 1")] == kept


@pytest.mark.slow
def test_each_response_and_window_has_its_own_levels():
    table = pd.DataFrame({"s": list("pqpqqq"), "u": [1, 3, 1, 3, 3, 3], "v": [None, 3, None, 3, 3, 3]})
    close(regress(table, "u + v ~ s").tidy(), "estimate", [1, 2, None, None])
    windows = regress(table, "u ~ s", window=3)
    np.testing.assert_allclose(windows.fit.params[2:], [[1, 2]] * 3 + [[np.nan] * 2])
    close(windows.predict(table[:2]), None, [None, 3])


@pytest.mark.parametrize("model", [{"formula": "y ~ x"}, {"y": "y", "x": "x"}], ids=["formula", "columns"])
def test_no_prediction_outside_the_span(make, model):
    result = regress(make({"x": [5.0] * 5, "y": [1, 3, 2, 5, 4]}), **model)
    close(result.predict(make({"x": [5.0, 5000.0]})), None, [3, None])
    assert values(result.predict(make({"x": [5000.0]}), interval="prediction"), "upper") == [None]
    np.testing.assert_allclose(result.fit.predict(np.array([5000.0])), [3])


def test_no_prediction_for_a_cell_never_seen():
    table = pd.DataFrame({"a": [0, 1, 0, 0, 1, 1], "b": [0, 0, 1, 1, 0, 1], "y": [1, 2, 4, 4, 2, None]})
    close(regress(table, "y ~ a * b").augment(), "fitted", [1, 2, 4, 4, 2, None])


def test_no_forecast_outside_the_span_of_the_window():
    result = regress(pd.DataFrame({"x": [5, 5, 5, 5, 6, 7], "y": [1, 1, 1, 1, 3, 5]}), y="y", x="x", window=3)
    close(result.augment(), "forecast", [None, None, None, 1, None, 5])
