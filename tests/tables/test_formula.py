import pickle

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf

from jaxlsq import regress
from tests.tables.helpers import TWO, close, convert, panel, values


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ a + C(s)",
        "y ~ 0 + s + np.log(w)",
        "y ~ a + C(s, Sum)",
        "y ~ a + C(s, Treatment('q'))",
        "y ~ a:s",
        "np.exp(y / 10) ~ a * b",
        "y ~ center(a) + I(b**2) + I(t % 7)",
        "y ~ bs(a, df=3)",
    ],
)
def test_formulas_match_statsmodels(make, formula, rng):
    table = panel(rng)
    result, expected = regress(convert(table, make), formula), smf.ols(formula, table).fit()
    np.testing.assert_allclose(np.sort(values(result.tidy(), "estimate")), np.sort(expected.params), 1e-8)
    close(result.predict(convert(table[:4], make)), None, expected.fittedvalues[:4], 1e-8)


def test_names_responses_and_the_dot(rng):
    table = panel(rng).rename(columns={"a": "área (m²)", "b": "log"})
    result = regress(table, "y + w ~ `área (m²)` + exp(`área (m²)`) + I(log - 1) + I(s == 'p')", by="g")
    assert result.terms == ["Intercept", "área (m²)", "exp(`área (m²)`)", "I(log - 1)", "I(s == 'p')"]
    assert result.fit.params.shape == (5, 2, 5) and result.fit.ok.all()
    assert regress(table[["g", "y", "w", "t", "log"]], "y ~ .", by="g", weights="w").terms == ["Intercept", "t", "log"]
    assert regress(table, "y ~ t", intercept=False).terms == ["t"]
    assert regress(table, "y ~ 1").terms == ["Intercept"]


def test_missing_values_drop_their_rows_and_nothing_else(make, rng):
    table = panel(rng).astype({"s": object})
    table.loc[0, "a"], table.loc[1, "s"], table.loc[2, "b"], table.loc[3, "w"] = np.nan, None, np.nan, -1
    result = regress(convert(table, make), "y ~ center(a) + s + I(b > 0) + scale(log(w))")
    expected = smf.ols("y ~ a + s + I(b > 0) + np.log(w)", table[4:]).fit()
    close(result.augment(), "fitted", [None] * 4 + expected.fittedvalues.tolist())
    assert values(result.glance(), "dropped") == [4]


def test_a_group_without_a_level_is_not_rebased(make):
    level = {"p": 10, "q": 12, "r": 17}
    groups = {"all": "pqr", "no baseline": "qr", "no r": "pq", "only q": "q"}
    rows = [(g, s, x, level[s] + 2 * x) for g, present in groups.items() for s in present for x in (0.3, 1.1, 2.9)]
    result = regress(make(dict(zip("gsxy", map(list, zip(*rows))))), "y ~ s + x", by="g")
    assert result.terms == ["Intercept", "s[T.q]", "s[T.r]", "x"]
    close(result.tidy(), "estimate", [10, 2, 7, 2, None, None, None, 2, 10, 2, None, 2, None, None, None, 2])
    assert values(result.tidy(), "std_error")[4:7] == [None] * 3
    new = [(g, s) for g in groups for s in ("p", "q", "r", "new", None)]
    predicted = result.predict(make({"g": [g for g, _ in new], "s": [s for _, s in new], "x": [1.0] * len(new)}))
    close(predicted, None, [level[s] + 2 if s in set(groups[g]) else None for g, s in new])


def test_an_empty_cell_of_an_interaction(rng):
    table = panel(rng).query("s != 'p'").assign(s=lambda t: t["s"].where(t["g"] != "firm 0", "p"))
    result = regress(table, "y ~ b + s * a", by="g")
    assert result.tidy().dropna().query("g == 'firm 1'")["term"].tolist() == ["b"]
    assert result.augment()["fitted"].notna().all()


def test_levels_are_those_that_occur():
    data = pd.DataFrame({"s": pd.Categorical(list("bbcc"), ["a", "c", "b"]), "n": [1, 1, 2, 2], "y": [1, 1, 4, 4]})
    result = pickle.loads(pickle.dumps(regress(data, "y ~ s")))
    assert result.terms == ["Intercept", "s[T.b]"]
    close(result.predict(pl.DataFrame({"s": ["a", "b"]})), None, [None, 1])
    close(regress(data, "y ~ C(n, levels=[2, 1])").tidy(), "estimate", [4, -3])
    close(regress(data[:2], "y ~ s").predict(data), None, [1, 1, None, None])
    assert len(regress(data[:0], "y ~ s + center(n)", by="n").tidy()) == 0


@pytest.mark.parametrize("dtype", [pl.Datetime("ns"), pl.Duration("ns"), pl.Time], ids=str)
def test_levels_a_nanosecond_apart(dtype):
    data = pl.DataFrame({"k": pl.Series([1000, 1001, 1000, 1001]).cast(dtype), "y": [1, 4, 1, 4]})
    close(regress(data, "y ~ C(k)").predict(data), None, data["y"])


def test_integer_arithmetic_does_not_wrap():
    data = pl.DataFrame({"x": pl.Series([10, 50, 120], dtype=pl.Int8), "z": pl.Series([3, 90, 99], dtype=pl.Int8)})
    for formula in ("y ~ x:z", "y ~ I(x * z)"):
        close(regress(data.with_columns(y=np.array([31, 4501, 11881])), formula).tidy(), "estimate", [1, 1])


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ log(xx)", "no column 'xx'; did you mean 'x'"),
        ("y ~ TWO", "no column 'TWO'"),
        ("y ~ I(len)", "no column 'len'"),
        ("y ~ abs(x)", "cannot call abs; did you mean 'np.abs'"),
        ("y ~ np.load('a')", "cannot call np.load"),
        ("y ~ I(x.__class__)", "cannot hold"),
        ("y ~ I([v for v in x])", "cannot hold"),
        ("y ~ center(x, _state=1)", "cannot hold"),
        ("y ~ lag(x)", "from one group into the next"),
        ("y ~ I(1)", "one value per row"),
        ("y ~ x +* 2", "cannot read the formula"),
        ("x", "must have the form"),
        ("y ~ x | g | g", "must have the form"),
    ],
)
def test_bad_formulas(formula, message):
    with pytest.raises(ValueError, match=message):
        regress(pl.DataFrame(TWO), formula)


def test_nothing_is_evaluated_while_parsing(tmp_path):
    marker = tmp_path / "marker"
    with pytest.raises(ValueError, match="cannot call"):
        regress(pl.DataFrame(TWO), f"{{open({str(marker)!r}, 'w').close()()}} ~ x")
    assert not marker.exists()


def test_a_factor_of_too_many_levels_is_refused():
    with pytest.raises(ValueError, match=r"C\(id\) makes 5,000 columns.*by="):
        regress(pl.DataFrame({"id": range(5000), "y": range(5000)}), "y ~ C(id)")


@pytest.mark.parametrize(
    "cells", [["−1.5", "−2", "(3)"], ["1\u00a0200", "2\u00a0400", "3'600"], ["-"] * 1000 + ["1", "2"]]
)
def test_numbers_as_text_do_not_become_a_factor(make, cells):
    with pytest.raises(TypeError, match="'x' holds text"):
        regress(make({"x": cells, "y": np.ones(len(cells))}), "y ~ x")


def test_the_plain_form_rebuilds_the_design_and_names_no_class_of_a_formula(rng):
    table = panel(rng).assign(day=lambda t: pd.to_datetime(t["t"] % 3, unit="D"), **{"b (m)": lambda t: t["b"]})
    formula = "scale(y) ~ C(s, Sum) * poly(a, 2) + C(day) + bs(`b (m)`, df=4) + cr(w, df=3, constraints='center')"
    variables = regress(table, formula)._variables
    stored = pickle.dumps(variables.as_plain())
    assert not any(name in stored for name in (b"jaxlsq", b"formulaic", b"narwhals"))
    rebuilt, frame = type(variables).from_plain(pickle.loads(stored)), nw.from_native(table[:7])
    np.testing.assert_array_equal(rebuilt.predictors(frame).columns, variables.predictors(frame).columns)
    np.testing.assert_array_equal(rebuilt.targets(frame), variables.targets(frame))
    assert rebuilt.parameters == variables.parameters
