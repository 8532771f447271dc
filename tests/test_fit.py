"""`fit`: layouts, weights, missing values, ridge and statuses."""

import jax.numpy as jnp
import numpy as np
import pytest

from jaxlsq import Status, fit
from tests.oracle import D_X, D_Y
from tests.problems import STATIC, assert_same_fits, healthy, in_float64, jit_fit, plain_params


@pytest.fixture
def solve(variant):
    """`fit` through the host edge, and traced."""
    return in_float64(variant(fit, static_argnames=STATIC))


def test_five_points(solve):
    result = solve(D_X, D_Y)
    np.testing.assert_allclose(result.params, [1.4, 0.8])
    np.testing.assert_allclose([result.sse, result.r2, result.adj_r2], [3.6, 0.64, 0.52])
    assert (result.nobs, result.rank, result.df_resid, result.status, result.ridge) == (5, 2, 3, Status.OK, 0)


def test_r2_is_uncentred_through_the_origin():
    result = fit(D_X, D_Y, intercept=False)
    np.testing.assert_allclose(result.params, [1.266667], atol=1e-6)
    np.testing.assert_allclose([result.r2, result.adj_r2], [0.875152, 1 - 0.124848 * 5 / 4], atol=1e-6)
    assert (result.intercept, result.rank, result.df_resid) == (0, 1, 4)


def test_no_columns_fit_the_mean(solve):
    result = solve(np.zeros((5, 0)), D_Y)
    np.testing.assert_allclose([*result.params, result.sse, result.r2], [3, 10, 0], atol=1e-14)
    assert result.ok
    np.testing.assert_allclose(result.predict(np.zeros((2, 0))), [3, 3])


def test_hundreds_of_columns(rng):
    X, y = healthy(rng, 2, 400, 250)
    result = fit(X, y)
    assert result.ok.all()
    np.testing.assert_allclose(result.params, [plain_params(*member) for member in zip(X, y)], atol=1e-10)


@pytest.mark.slow
def test_leading_axes_of_every_argument_broadcast(solve, rng):
    X, y = rng.normal(size=(2, 1, 1, 12, 3)), rng.normal(size=(1, 3, 1, 12))
    weights, ridge = rng.random((2, 1, 4, 12)), rng.random((1, 3, 4))
    result = solve(X, y, weights=weights, ridge=ridge)
    assert result.params.shape == (2, 3, 4, 4)
    for i, j, k in np.ndindex(2, 3, 4):
        expected = plain_params(X[i, 0, 0], y[0, j, 0], weights[i, 0, k], ridge[0, j, k])
        np.testing.assert_allclose(result.params[i, j, k], expected, atol=1e-12)
        assert result.ridge[i, j, k] == ridge[0, j, k]


def test_as_many_targets_as_rows_are_still_targets():
    result = fit(D_X, D_Y[:, None] * np.arange(1, 6))
    np.testing.assert_allclose(result.params, np.outer(np.arange(1, 6), [1.4, 0.8]))


def test_multi_target_settles_equal_shapes(rng):
    X, y = healthy(rng, 12, 3, targets=3)
    np.testing.assert_allclose(fit(X, y, multi_target=True).params, [plain_params(X, column) for column in y.T])


@pytest.mark.slow
def test_targets_share_a_design_but_not_their_fate(solve, rng):
    X, y = healthy(rng, 2, 300, 3, targets=2001)
    y[0, 3, 0] = np.nan
    y[1, :, -1] = X[1].sum(-1) + 1e-9 * y[1, :, -1]
    result = solve(X, y)
    assert np.argwhere(~result.ok).tolist() == [[0, 0]]
    assert_same_fits(result, fit(X[:, None], y.mT))
    np.testing.assert_allclose(result.sse[1, -1], fit(X[1], y[1, :, -1]).sse, rtol=1e-8)


@pytest.mark.slow
def test_weights_and_ridge_may_differ_by_target(solve, rng):
    X, y = healthy(rng, 3, 12, 3, targets=2)
    weights, ridge = rng.random((3, 12, 2)), np.array([[0.0, 2.0]])
    result = solve(X, y, weights=weights, ridge=ridge)
    for i, j in np.ndindex(3, 2):
        np.testing.assert_allclose(result.params[i, j], plain_params(X[i], y[i, :, j], weights[i, :, j], ridge[0, j]))


def test_weighted_statistics(rng):
    X, y = healthy(rng, 24, 3)
    weights = rng.random(24) * (np.arange(24) % 4 > 0)
    result, params = fit(X, y, weights=weights), plain_params(X, y, weights)
    sse = weights @ (y - params[0] - X @ params[1:]) ** 2
    r2 = 1 - sse / (weights @ (y - np.average(y, weights=weights)) ** 2)
    assert (result.nobs, result.df_resid) == (18, 14)
    np.testing.assert_allclose([result.sse, result.r2, result.adj_r2], [sse, r2, 1 - (1 - r2) * 17 / 14], rtol=1e-11)


def test_ridge_leaves_the_intercept_free():
    result = fit(D_X, D_Y + 100, ridge=10)
    np.testing.assert_allclose(result.params, [102.2, 0.4])
    np.testing.assert_allclose([result.sse, result.df_resid, result.ridge], [5.2, 3.5, 10])
    np.testing.assert_allclose(fit(D_X, D_Y, weights=[1, 2, 1, 3, 1], ridge=2).params, [1.857143, 0.773109], atol=1e-6)


def test_rows_are_dropped_per_target(solve):
    y = np.where(np.arange(5)[:, None] < [5, 2, 1, 0], D_Y[:, None], np.nan)
    result = solve(D_X, y, missing="drop")
    assert result.status.tolist() == [Status.OK, Status.OK, Status.RANK_DEFICIENT, Status.TOO_FEW_ROWS]
    assert result.nobs.tolist() == [5, 2, 1, 0]
    np.testing.assert_allclose(result.params, [[1.4, 0.8], [1, 2], [1, np.nan], [np.nan, np.nan]])
    np.testing.assert_allclose(result.sse, [3.6, 0, 0, np.nan])
    np.testing.assert_allclose(result.adj_r2, [0.52, np.nan, np.nan, np.nan])


def test_dropping_a_row_is_deleting_it(rng):
    X, y = healthy(rng, 40, 20)
    X[[0, 20], [0, 19]], y[-1] = np.nan, np.nan
    expected = plain_params(np.delete(X, [0, 20, 39], 0), np.delete(y, [0, 20, 39]))
    np.testing.assert_allclose(fit(X, y, missing="drop").params, expected, atol=1e-11)


@pytest.mark.parametrize(
    ("solve", "missing", "p"),
    [("numpy", "propagate", 3), ("jit", "drop", 3), ("jit", "propagate", 20)],
    indirect=["solve"],
)
def test_bad_members_get_a_status_and_leave_the_others_untouched(solve, missing, p, rng):
    X, y = healthy(rng, 14, 40, p)
    weights = rng.random((14, 40))
    clean = solve(X, y, weights=weights, missing=missing)
    X[0, 5, 1], y[1, 0] = np.nan, np.nan
    X[2, 0, 0], y[3, 7], y[4, :2] = np.inf, -np.inf, (np.inf, -np.inf)
    weights[5, 3], weights[6, 3], weights[7, 3] = -1, np.nan, np.inf
    weights[8], weights[9, 2:], X[10, :, 1] = 0, 0, X[10, :, 0]
    result = solve(X, y, weights=weights, missing=missing)

    with_nan = Status.OK if missing == "drop" else Status.INVALID_INPUT
    expected = [with_nan] * 2 + [Status.INVALID_INPUT] * 6 + [Status.TOO_FEW_ROWS] + [Status.RANK_DEFICIENT] * 2
    assert result.status.tolist() == expected + [Status.OK] * 3
    for name in ("params", "sse", "r2", "adj_r2"):
        assert np.isnan(getattr(result, name)[2:9]).all(), name
        np.testing.assert_array_equal(getattr(result, name)[11:], getattr(clean, name)[11:])


def test_a_bad_traced_penalty_is_invalid_input(float64):
    result = jit_fit(np.tile(D_X, (5, 1))[..., None], D_Y[None], ridge=jnp.array([0, 10, -1, np.nan, np.inf]))
    assert result.status.tolist() == [Status.OK] * 2 + [Status.INVALID_INPUT] * 3
    np.testing.assert_allclose(result.coef[:, 0], [0.8, 0.4, np.nan, np.nan, np.nan])


@pytest.mark.parametrize(
    ("X_shape", "y_shape", "batch"),
    [((0, 2), (0,), ()), ((3, 0, 2), (3, 0, 4), (3, 4)), ((0, 5, 2), (0, 5), (0,)), ((5, 2), (5, 0), (0,))],
)
def test_empty_shapes(solve, X_shape, y_shape, batch):
    result = solve(np.zeros(X_shape), np.zeros(y_shape))
    assert result.params.shape == (*batch, 3)
    for name in ("sse", "r2", "adj_r2", "nobs", "rank", "df_resid", "status", "ridge"):
        assert getattr(result, name).shape == batch
    assert (result.status == Status.TOO_FEW_ROWS).all()
    assert np.isnan(result.params).all()
    assert result.predict(np.zeros(X_shape)).shape == y_shape
