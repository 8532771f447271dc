"""Hypotheses by name, adjusted p-values, wide tables, subsets, and a right side for many responses."""

import datetime as dt
import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from statsmodels.stats.multitest import multipletests

from jaxlsq import Cluster, Regression, regress
from jaxlsq._tables.restrictions import parse
from tests.tables.helpers import close, convert, names, panel, values

FORMULA = "y ~ a + b + C(s)"


@pytest.fixture
def table(rng):
    table = panel(rng, groups=4, rows=200)
    return table.assign(z=rng.normal(size=200), c=table.t % 11)


def by_group(table, cov="classical"):
    for _, rows in table.groupby("g"):
        options = {"cov_type": "cluster", "cov_kwds": {"groups": rows.c}} if isinstance(cov, Cluster) else {}
        yield smf.ols(FORMULA, rows).fit(**options or {"cov_type": cov.replace("classical", "nonrobust")}, use_t=True)


@pytest.mark.parametrize("cov", ["classical", "HC3", Cluster("c")], ids=["classical", "HC3", "Cluster"])
def test_named_tests_match_statsmodels(table, make, cov):
    result, models = regress(convert(table, make), FORMULA, by="g", cov=cov), list(by_group(table, cov))
    for text in ("a - b", "2 * a + C(s)[T.q] / 4 = Intercept - 1"):
        found, tests = result.contrast(text, level=0.9), [model.t_test(text) for model in models]
        assert names(found) == ["g", "estimate", "std_error", "statistic", "p_value", "conf_low", "conf_high"]
        close(found, "std_error", [test.sd.item() for test in tests])
        close(found, "estimate", [(test.tvalue * test.sd).item() for test in tests])
        close(found, "p_value", [test.pvalue for test in tests])
        close(
            found,
            "conf_high",
            [(test.conf_int(0.1)[0, 1] - test.effect + test.tvalue * test.sd).item() for test in tests],
        )
    levels = "C(s)[T.q] = 0, C(s)[T.r] = 0"
    for text, meaning in [
        ("a = 0, b = 0.1",) * 2,
        ("s", levels),
        (["C(s) = 0", "a"], f"{levels}, a"),
        (None, f"a, b, {levels}"),
    ]:
        found, tests = result.f_test(text), [model.f_test(meaning) for model in models]
        assert names(found) == ["g", "statistic", "df_num", "df_denom", "p_value"]
        for name, field in [
            ("statistic", "fvalue"),
            ("df_num", "df_num"),
            ("df_denom", "df_denom"),
            ("p_value", "pvalue"),
        ]:
            close(found, name, [getattr(test, field) for test in tests])


def test_a_factor_is_tested_on_the_levels_that_each_group_has(table):
    table = table[~((table.g == "firm 1") & (table.s == "p")) & ~((table.g == "firm 2") & (table.s == "q"))]
    result = regress(table, FORMULA, by="g")
    tests = [model.wald_test_terms(scalar=True).table.loc["C(s)"] for model in by_group(table)]
    close(result.f_test("s"), "p_value", [test.pvalue for test in tests])
    assert result.f_test("s").df_num.tolist() == [2, 1, 1, 2]
    assert result.contrast("C(s)[T.r]").estimate.isna().tolist() == [False, True, False, False]


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("a-b", [[0, 0, 1, 0, 0, 0, 0]]),  # a term of that name
        ("a - b", [[1, -1, 0, 0, 0, 0, 0]]),
        ("-(a + 2*b)/4 == 1e-1", [[-0.25, -0.5, 0, 0, 0, 0, 0.1]]),
        ("a = b = 3", [[1, -1, 0, 0, 0, 0, 0], [0, 1, 0, 0, 0, 0, 3]]),
        ("sales (€) − `sales (€)` * 3, I(a, b = 1)", [[0, 0, 0, -2, 0, 0, 0], [0, 0, 0, 0, 1, 0, 0]]),
        ("`0` = 0", [[0, 0, 0, 0, 0, 1, 0]]),
    ],
)
def test_the_grammar(text, rows):
    found = parse(text, ["a", "b", "a-b", "sales (€)", "I(a, b = 1)", "0"], {})
    np.testing.assert_array_equal(np.column_stack([found.R, found.value]), rows)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("valeu - capital", "no term 'valeu'; did you mean 'value'"),
        ("values", "no term 'values'; did you mean 'value'"),
        ("s[T.x] = 0", r"no term 's\[T.x\]'; did you mean 's\[T."),
        ("value * capital", "must be linear"),
        ("value / 0", "finite numbers"),
        ("value - value", "must weigh some term"),
        ("value +", "expected a term"),
        ("", "expected a term"),
        ("2 value", r"expected \+"),
        ("(value", "not closed"),
        ("s - value", "name them one by one"),
        ("(" * 999 + "value", "nests more than 64"),
        ("open('made', 'w')", "no term"),
        ("value, 2 * value", "not linearly independent"),
    ],
)
def test_bad_hypotheses(table, tmp_path, monkeypatch, text, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=message):
        regress(table.rename(columns={"a": "value", "b": "capital"}), "y ~ value + capital + s").f_test(text)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(("adjust", "method"), [("bh", "fdr_bh"), ("holm", "holm")])
def test_p_values_are_adjusted_per_term_across_groups_and_responses(table, adjust, method):
    table.loc[table.g == "firm 3", "z"] = np.nan
    result = regress(table, "y + z ~ a + b", by="g")
    families = [result.f_test("b", adjust=adjust), *(rows for _, rows in result.tidy(adjust=adjust).groupby("term"))]
    families += [rows for _, rows in result.contrast("a + b, b", adjust=adjust).groupby("contrast")]
    for rows in families:
        assert rows.p_adjusted.isna().tolist() == [False] * 7 + [True]
        close(rows[:7], "p_adjusted", multipletests(rows.p_value[:7], method=method)[1])
    with pytest.raises(ValueError, match="adjust must be"):
        result.tidy(adjust="fdr")


def test_coefficients(table, make):
    result = regress(convert(table.assign(response=table.b), make), "y + z ~ a + response", by="g")
    assert names(result.coefficients()) == ["g", "response", "Intercept", "a", "response_"]
    close(result.coefficients(), "a", values(result.tidy(), "estimate")[1::3])


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"window": 10, "order_by": "t"}, {"absorb": "s", "counts": "c"}],
    ids=["groups", "windows", "effects"],
)
def test_some_of_the_fits_are_those_of_their_rows(table, make, options):
    table["day"] = [dt.date(2024, 1, 1 + t % 2) for t in table.t]
    table.loc[3, "t"] = None
    keys = [("firm 2", dt.date(2024, 1, 1)), ("firm 0", dt.date(2024, 1, 2))]

    def fitted(rows, formula="y + z ~ a"):
        return regress(convert(rows, make), formula, by=["g", "day"], **options)

    own, result = pd.MultiIndex.from_frame(table[["g", "day"]]), fitted(table)
    for found, expected in [
        (result[keys], fitted(table[own.isin(keys)])),
        (pickle.loads(pickle.dumps(result[keys[0]]["z"])), fitted(table[own.isin(keys[:1])], "z ~ a")),
    ]:
        assert type(found) is Regression and found.terms == expected.terms
        for method in ("tidy", "glance", "augment"):
            a, b = getattr(found, method)(), getattr(expected, method)()
            for name in set(names(b)) - set(table) | {"g", "day"}:
                near = [pytest.approx(value, 1e-9) if isinstance(value, float) else value for value in values(b, name)]
                assert values(a, name) == near, name
    assert repr(found).startswith("Regression: z ~ a")


def test_an_unknown_key_names_the_nearest(table):
    with pytest.raises(KeyError, match="did you mean 'firm 3'"):
        regress(table, "y ~ a", by="g")["Firm 3"]
    with pytest.raises(KeyError, match="no response 'Z'; did you mean 'z'"):
        regress(table, "y + z ~ a")["Z"]
    stream = regress(iter([table[:50], table[50:]]), "y ~ a", by="c")[np.int64(3)]
    assert stream.glance().nobs.tolist() == [(table.c == 3).sum()]


def test_a_right_side_takes_a_list_of_responses(table, make):
    table.loc[::9, "z"] = np.nan
    data = convert(table[["y", "z", "a", "s"]], make)
    expected = regress(data, "z + y ~ a + s").tidy()
    for formula in ("~ a + s", " ~ ."):
        found = regress(data, formula, y=["z", "y"]).tidy()
        assert values(found, "response") == values(expected, "response")
        close(found, "p_value", values(expected, "p_value"))
    assert "response" in names(regress(data, "~ a | s", y=["y"]).tidy())
    assert "response" not in names(regress(data, "~ a", y="y").tidy())
    for formula, y in [("y ~ a", "z"), ("~ a", None)]:
        with pytest.raises(ValueError, match="name the responses once"):
            regress(data, formula, y=y)


def test_more_responses_than_a_formula_may_have_terms(rng):
    table = pd.DataFrame(rng.normal(size=(12, 5000))).assign(batch=list("abc") * 4)
    result = regress(table, "~ C(batch)", y=list(range(5000)))
    np.testing.assert_allclose(result[4999].fit.intercept, table[4999][::3].mean())
    spelt = regress(table.rename(columns="g{}".format), " + ".join(map("g{}".format, range(5000))) + " ~ gbatch")
    np.testing.assert_allclose(spelt.fit.params, result.fit.params)
    assert repr(result).startswith("Regression: 5,000 responses ~ C(batch)")


def test_masks_and_any_collection_of_keys(table, make):
    table["when"] = pd.Timestamp("2024") + pd.to_timedelta(table.c % 3, "ns")
    result = regress(convert(table, make), "y ~ a", by="c")
    assert values(result[np.arange(11) > 8].glance(), "c") == [9, 10]
    assert not len(result[np.zeros(11, bool)].tidy())
    assert values(result[{4: 0, 2: 0}.keys()].glance(), "c") == values(result[pd.Index([2, 4])].glance(), "c") == [2, 4]
    for key in ("4", True, [True, False]):
        with pytest.raises(KeyError):
            result[key]
    assert len(regress(table, "y ~ a", by="g")[table.g.unique()[:2]].glance()) == 2
    assert regress(table, "y + z ~ a")[[False, True]].glance().response.tolist() == ["z"]
    timed = regress(make({name: table[name].to_numpy() for name in ("when", "y", "a")}), "y ~ a", by="when")
    assert (
        len(timed[timed.glance()["when"][1:]].glance()) == 2 and len(timed[np.datetime64("2024-01-01")].glance()) == 1
    )


def test_a_term_may_be_spelt_as_in_the_formula(table):
    result = regress(table, "y ~ I(a**2) + C(s,Sum) + b:s")
    for text, name in [("I(a**2)", "I(a ** 2)"), ("C(s,Sum)", "s"), ("s:b", "b:s")]:
        close(result.f_test(f"{text} = 0"), "statistic", result.f_test(name).statistic)
