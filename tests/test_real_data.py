"""Grouped fits of public data, against published results and exact solves."""

import json
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from jaxlsq import Status, fit, fit_groups
from tests.oracle import digits, exact_fit

pytestmark = pytest.mark.optimised


def load(folder, name, x, y, by):
    table = pd.read_csv(folder / f"real/{name}.csv")
    keys, codes = np.unique(table[by], return_inverse=True)
    return table[x].to_numpy(float), table[y].to_numpy(float), codes, list(map(str, keys))


def independent_columns(X):
    """The columns that do not depend on a constant and earlier ones. The data is far from the tolerance."""
    kept = []
    for j in range(X.shape[1]):
        if np.linalg.matrix_rank(X[:, [*kept, j]] - X[0, [*kept, j]]) > len(kept):
            kept.append(j)
    return kept


@pytest.mark.parametrize(
    ("name", "x", "y", "by"),
    [
        ("Grunfeld", ["value", "capital"], "inv", "firm"),
        ("sleepstudy", ["Days"], "Reaction", "Subject"),
        ("gapminder", ["year"], "lifeExp", "country"),
    ],
)
def test_published_coefficients_to_their_last_printed_digit(name, x, y, by, reference_data):
    X, y, codes, keys = load(reference_data, name, x, y, by)
    result = fit_groups(X, y, codes)
    assert result.ok.all()
    published = json.loads((reference_data / "real/published.json").read_text())[name]["coef"]
    for key, values in published.items():
        for param, text in zip(result.params[keys.index(key)], values, strict=True):
            assert Decimal(param).quantize(Decimal(text)) == Decimal(text), key


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "x", "y", "by", "statuses"),
    [
        ("baseball", ["year", "ab", "so"], "rbi", "id", {Status.OK, Status.RANK_DEFICIENT, Status.TOO_FEW_ROWS}),
        ("txhousing", ["date", "listings"], "median", "city", {Status.OK}),
        ("gapminder", ["year", "pop", "gdpPercap"], "lifeExp", "country", {Status.OK}),
    ],
)
def test_every_group_matches_an_exact_solve(name, x, y, by, statuses, reference_data):
    X, y, codes, keys = load(reference_data, name, x, y, by)
    result = fit_groups(X, y, codes, missing="drop")
    assert set(result.status.tolist()) == statuses
    complete = ~np.isnan(X.sum(1) + y)
    for group, key in enumerate(keys):
        rows = complete & (codes == group)
        assert result.nobs[group] == rows.sum(), key
        if not rows.any():
            assert result.status[group] == Status.TOO_FEW_ROWS
            continue
        kept, params = independent_columns(X[rows]), result.params[group]
        assert np.flatnonzero(~np.isnan(params[1:])).tolist() == kept, key
        if np.ptp(y[rows]) == 0:
            assert params[~np.isnan(params)].tolist() == [y[rows][0]] + [0] * len(kept), key
            continue
        exact = exact_fit(X[rows][:, kept], y[rows])
        assert digits(params[~np.isnan(params)], exact) >= 11, key
        np.testing.assert_allclose(result.sse[group], exact.sse, rtol=1e-9, atol=1e-20)


def test_thirty_portfolios_on_one_design(reference_data):
    table = pd.read_csv(reference_data / "real/french.csv")
    X, y = table[["MktRF", "SMB", "HML"]], table.loc[:, "NoDur":]
    result = fit(X, y)
    assert result.ok.tolist() == [True] * 30
    for target in (0, 29):
        assert digits(result.params[target], exact_fit(X, y.iloc[:, target])) >= 11
