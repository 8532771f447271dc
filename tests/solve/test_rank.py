"""The rank decision: a column that depends on earlier ones is aliased, in any units and at any length."""

import numpy as np
import pytest

from jaxlsq import Status, fit
from tests.oracle import D_X, D_Y, digits, exact_fit
from tests.problems import ROUTES, healthy, solve_by

pytestmark = pytest.mark.optimised


def dependent_last_column(rng, fits, n, p, dtype):
    """Designs whose last column depends on the others, in one of six ways, up to rounding in `dtype`."""
    X = (rng.normal(size=(fits, n, p)) + 10 ** rng.uniform(0, 3, (fits, 1, p))).astype(dtype)
    X *= 10 ** rng.uniform(-6, 6, (fits, 1, 1)).astype(dtype)
    X[0::6, :, -1] = X[0::6, :, 0]
    X[1::6, :, -1] = X[1::6, :, 0] + X[1::6, :, 1]
    X[2::6, :, -1] = X[2::6, :, 0] * dtype(0.3) - X[2::6, :, 1] / dtype(7)
    X[3::6, :, -1] = X[3::6, :1, 0]
    X[4::6, :, -3:] = np.eye(3)[rng.permutation(n) % 3]
    X[5::6, :, -1] = X[5::6, :, :-1].sum(-1)
    return X


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "dtype", "route"),
    [
        *(((240, 24, 3), np.float32, route) for route in ROUTES),
        ((240, 24, 3), np.float64, "stack"),
        ((24, 32, 10), np.float32, "jit-stack"),
        ((12, 48, 14), np.float64, "jit-groups"),
        ((12, 1100, 3), np.float64, "stack"),
    ],
    ids=str,
)
def test_dependent_columns_are_aliased_and_the_rest_is_the_model_without_them(shape, dtype, route, rng):
    X = dependent_last_column(rng, *shape, dtype)
    y = rng.normal(size=shape[:2]).astype(dtype)
    result = solve_by(route, X, y)
    assert (result.status == Status.RANK_DEFICIENT).all()
    assert (result.rank == shape[2]).all()
    assert (result.df_resid == shape[1] - shape[2]).all()
    assert np.isnan(result.coef[:, -1]).all()
    for member in range(6):
        exact = exact_fit(X[member, :, :-1], y[member])
        assert digits(result.params[member, :-1], exact) >= (11 if dtype == np.float64 else 6)
        np.testing.assert_allclose(result.sse[member], exact.sse, rtol=1e-6)


def test_the_tolerance_follows_the_precision_that_a_column_came_in(rng):
    a, b, y = rng.normal(size=(3, 24)).astype(np.float32)
    X = np.c_[a, b, a + b]
    assert fit(X, y.astype(float)).rank == 3
    assert fit(X.astype(float), y.astype(float)).rank == 4


def test_a_duplicated_column_is_aliased_alone_and_among_healthy_fits(rng):
    X, y = healthy(rng, 7, 5, 2)
    X[3], y[3] = np.c_[D_X, 2 * D_X], D_Y
    for result, member in [(fit(X, y), 3), (fit(X[3], y[3]), ...)]:
        assert (result.rank[member], result.status[member]) == (2, Status.RANK_DEFICIENT)
        np.testing.assert_allclose(result.params[member], [1.4, 0.8, np.nan])
        np.testing.assert_allclose(result.sse[member], 3.6)


@pytest.mark.parametrize("repeats", [1, 10_000])
def test_rank_depends_on_neither_units_nor_row_count(repeats, rng):
    X = np.tile(rng.normal(size=(10, 2)) * [1e7, 1], (repeats, 1))
    result = fit(X, X @ [1e-7, 2])
    assert result.ok
    np.testing.assert_allclose(result.coef, [1e-7, 2], rtol=1e-12)


def test_columns_after_an_aliased_one_are_kept(rng):
    X, y = healthy(rng, 64, 40)
    aliased = [1, 15, 16, 33]
    X[:, aliased] = np.c_[X[:, 0], np.full(64, 7.0), X[:, 2] - X[:, 14], X[:, 20] + X[:, 5]]
    result = fit(X, y)
    assert (result.status, result.rank) == (Status.RANK_DEFICIENT, 37)
    assert np.flatnonzero(np.isnan(result.coef)).tolist() == aliased
    assert digits(result.params[~np.isnan(result.params)], exact_fit(np.delete(X, aliased, 1), y)) >= 11


@pytest.mark.parametrize(("n", "p"), [(2, 3), (5, 40)])
def test_with_more_columns_than_rows_the_first_ones_interpolate(n, p, rng):
    X, y = healthy(rng, n, p)
    result = fit(X, y)
    assert (result.status, result.rank, result.df_resid, result.sse) == (Status.RANK_DEFICIENT, n, 0, 0)
    assert np.isnan(result.params[n:]).all()
    np.testing.assert_allclose(result.predict(X), y, rtol=1e-11)


def test_a_constant_column_is_aliased_only_beside_an_intercept():
    np.testing.assert_allclose(fit(np.full(5, 2.0), D_Y).params, [3, np.nan])
    np.testing.assert_allclose(fit(np.full(5, 2.0), D_Y, intercept=False).params, [1.5])
    zero = fit(np.zeros(5), D_Y, intercept=False)
    assert (zero.status, zero.rank, zero.sse) == (Status.RANK_DEFICIENT, 0, 55)


def test_a_column_that_varies_only_in_rows_without_weight_is_aliased():
    result = fit([9, 0.1, 9, 0.1, 9], D_Y, weights=[0, 1 / 3, 0, 1 / 3, 0])
    assert result.status == Status.RANK_DEFICIENT
    np.testing.assert_allclose(result.params, [4, np.nan])


@pytest.mark.parametrize("ridge", [1e-7, 1.0])
def test_a_positive_penalty_aliases_nothing(ridge):
    X = np.c_[D_X, D_X, np.ones(5)]
    result = fit(X, D_Y, ridge=ridge)
    assert (result.status, result.rank) == (Status.OK, 4)
    slope = 8 / (20 + ridge)
    np.testing.assert_allclose(result.params, [3 - 4 * slope, slope, slope, 0], rtol=1e-11, atol=1e-15)
    np.testing.assert_allclose(result.df_resid, 4 - 20 / (20 + ridge), rtol=1e-8)
