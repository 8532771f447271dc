"""Expressions and learnt transforms on rows that are missing, absent, infinite or out of range."""

import numpy as np
import pandas as pd
import pytest

from jaxlsq import HAC, Cluster, regress
from tests.tables.helpers import close, convert, panel, values

LEARNERS = ["center({})", "scale({})", "poly({}, 3)", "bs({}, df=3)", "cr({}, df=3)", "cs({}, df=3)", "cc({}, df=3)"]
Z = np.array([np.nan, -1, 2, np.nan, 4, 0.5])
GAP = np.nan


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("np.where(np.isnan(z), 0, z)", [0, -1, 2, 0, 4, 0.5]),
        ("np.where(np.isfinite(z), z, x)", [0, -1, 2, 3, 4, 0.5]),
        ("np.where(z != z, 7, z)", [7, -1, 2, 7, 4, 0.5]),
        ("np.where(x < 3, x, z)", [0, 1, 2, GAP, 4, 0.5]),
        ("np.where(np.isnan(z), 0, center(z))", [0, -2.375, 0.625, 0, 2.625, -0.875]),
        ("center(np.where(np.isnan(z), 0.25, z))", [-0.75, -2, 1, -0.75, 3, -0.5]),
        ("np.nan_to_num(z, nan=9)", [9, -1, 2, 9, 4, 0.5]),
        ("np.fmax(z, 0)", [0, 0, 2, 0, 4, 0.5]),
        ("np.isnan(z)", [1, 0, 0, 1, 0, 0]),
        ("I(np.isnan(z) | (z > 3))", [1, 0, 0, 1, 1, 0]),
        ("I((x > 1) & (z > 3))", [0, 0, 0, GAP, 1, 0]),
        ("np.where(z > 0, 1, 0)", [GAP, 0, 1, GAP, 1, 1]),
        ("np.where(x > 0, x, None)", [GAP, 1, 2, 3, 4, 5]),
        ("I(log(z) > 0)", [GAP, GAP, 1, GAP, 1, 0]),
        ("I(~(z in [2, 4]))", [GAP, 1, 0, GAP, 0, 1]),
        ("I(x * z**0)", [GAP, 1, 2, GAP, 4, 5]),
        ("np.add(x > 0, x > 1)", [0, 1, 2, 2, 2, 2]),
        ("exp(x > 2)", [1, 1, 1, np.e, np.e, np.e]),
        ("I(x * (10000000000 * 10000000000) / 1e20)", [0, 1, 2, 3, 4, 5]),
        ("np.sqrt(center(x))", [GAP, GAP, GAP, 0.5**0.5, 1.5**0.5, 2.5**0.5]),
    ],
)
def test_a_row_is_dropped_only_if_its_value_is_missing(code, expected):
    y = 1 + 2 * np.nan_to_num(expected)
    result = regress(pd.DataFrame({"x": np.arange(6.0), "z": Z, "y": y}), f"y ~ {code}")
    close(result.tidy(), "estimate", [1, 2])
    assert values(result.glance(), "dropped") == [np.isnan(expected).sum()]


@pytest.mark.parametrize(
    ("code", "term"), [("C(z > 1)", "True"), ("C(np.where(z > 1, 2, 1))", "2"), ("np.where(z > 1, 'q', 'p')", "q")]
)
def test_a_computed_factor_has_no_level_for_missing_values(code, term):
    result = regress(pd.DataFrame({"z": Z, "y": [9, 1, 3, 9, 3, 1]}), f"y ~ {code}")
    assert result.terms == ["Intercept", f"{code}[T.{term}]"]
    close(result.augment(), "fitted", [None, 1, 3, None, 3, 1])


@pytest.mark.parametrize(
    ("change", "options"),
    [
        ({"w": 0.0}, {}),
        ({"w": None}, {}),
        ({"y": None}, {}),
        ({"b": None}, {}),
        ({"b": -99.0}, {}),
        ({"u": None}, {}),
        ({"u": "unlisted"}, {}),
        ({"g": None}, {"cov": Cluster("g")}),
        ({"t": None}, {"cov": HAC(1), "order_by": "t"}),
    ],
    ids=str,
)
def test_a_row_that_is_not_fitted_does_not_exist(make, rng, change, options):
    table = panel(rng).assign(u=rng.choice(["v", "w"], 120))
    extra = table.iloc[0].to_dict() | {"a": 1000.0, "s": "first", "y": 500.0} | change
    longer = make({name: [*table[name].tolist(), extra[name]] for name in table})
    formula = "scale(y) ~ bs(a, df=4) + s + I(center(w) + log(b + 9)) + C(u, levels=['v', 'w'])"
    result, expected = (regress(data, formula, weights="w", **options) for data in (longer, convert(table, make)))
    assert result.terms == expected.terms and result.fit.ok
    np.testing.assert_allclose(result.fit.params, expected.fit.params, 1e-9)
    close(result.augment(), "fitted", [*values(expected.augment(), "fitted"), None])


def test_a_row_of_weight_zero_does_not_move_the_centre():
    table = pd.DataFrame({"x": [0, 1, 2, 3, 4, 1000], "y": [1, 3, 2, 5, 4, 0], "w": [1, 1, 1, 1, 1, 0]})
    close(regress(table, "y ~ center(x)", weights="w").tidy(), "estimate", [3, 0.8])


def test_a_row_exists_if_any_response_has_it():
    table = pd.DataFrame({"x": [0, 1, 2, 5, 1000], "u": [0, 1, 2, None, None], "v": [None, 1, 2, 5, None]})
    close(regress(table, "u + v ~ center(x)").tidy(), "estimate", [2, 1, 2, 1])


@pytest.mark.parametrize(
    "right", [*(code.format("log(w)") for code in LEARNERS), "log(w):s", "I(w * log(w))", "center(w * log(w))"]
)
def test_an_infinity_spoils_its_own_group_alone(rng, right):
    table = panel(rng)
    table.loc[0, ["g", "w"]] = "firm 0", 0.0
    result, expected = (regress(data, f"y ~ 0 + {right}", by="g") for data in (table, table[1:]))
    assert values(result.glance(), "status") == ["INVALID_INPUT"] + ["OK"] * 4
    np.testing.assert_allclose(result.fit.params[1:], expected.fit.params[1:], 1e-9)
    close(result.predict(table[:1].assign(g="firm 1")), None, [None])


@pytest.mark.parametrize(
    ("options", "beyond"),
    [("", None), (", extrapolation='na'", None), (", extrapolation='clip'", 5.0), (", extrapolation='extend'", 5.5)],
)
def test_a_spline_beyond_its_range(options, beyond):
    x, y = np.arange(6.0), [1, 3, 2, 5, 4, 7]
    result = regress(pd.DataFrame({"x": x, "y": y}), f"y ~ bs(x, df=3{options})")
    expected = [3.40625, beyond and np.polyval(np.polyfit(x, y, 3), beyond), None]
    close(result.predict(pd.DataFrame({"x": [2.5, 5.5, None]}), interval="confidence"), "fitted", expected)


@pytest.mark.parametrize(
    ("code", "x", "rank"), [("scale(x)", [3] * 6, 1), ("standardize(x)", [3] * 6, 1), ("poly(x, 3)", [0, 1] * 3, 2)]
)
def test_a_transform_that_cannot_vary_is_aliased(code, x, rank):
    result = regress(pd.DataFrame({"x": x, "y": [1, 3, 2, 2, 3, 1]}), f"y ~ {code}")
    assert (values(result.glance(), "status"), result.fit.nobs, result.fit.rank) == (["RANK_DEFICIENT"], 6, rank)
    close(result.predict(pd.DataFrame({"x": [x[0], 0.5]})), None, [2, None])
