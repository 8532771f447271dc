"""The derivative rule, against finite differences of the eager solver, which shares no code with it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlsq import Status, fit, fit_groups
from tests.derivatives import check_two_orders
from tests.problems import healthy

pytestmark = pytest.mark.usefixtures("float64")

FIELDS = ("params", "sse", "r2", "adj_r2", "df_resid", "ridge")


def fields(result, predictions):
    return {name: getattr(result, name) for name in FIELDS} | {"predict": predictions}


def troubled_members(rng):
    """Members that are random, orthogonal, padded with NaN, empty, rank deficient, invalid and penalised."""
    X, y = healthy(rng, 7, 8, 2)
    weights, ridge = rng.uniform(0.5, 2, (7, 8)), np.array([0, 0, 0, 0.3, 0, 0.5, 0.7])
    X[1], weights[1] = np.c_[np.tile([1, -1], 4), np.repeat([1, -1], 4)], 1
    X[2, 5:], y[2, 5:], weights[2, 5:] = np.nan, np.inf, 0
    X[3], weights[3] = np.nan, 0
    X[4, :, 0] = 0
    y[5, 3] = np.nan
    return {"X": X, "y": y, "weights": weights, "ridge": ridge, "new": rng.normal(size=(7, 2, 2))}


@pytest.mark.slow
def test_weighted_stack_with_troubled_members(rng):
    def function(inputs):
        result = fit(inputs["X"], inputs["y"], weights=inputs["weights"], ridge=inputs["ridge"])
        return fields(result, result.predict(inputs["new"]))

    value, gradient = check_two_orders(function, troubled_members(rng))
    assert np.isfinite(value["params"]).sum(1).tolist() == [3, 3, 3, 0, 2, 0, 3]
    for name in ("X", "y", "weights"):
        assert not gradient[name][2, 5:].any() and not gradient[name][3].any() and not gradient[name][5].any()


def test_shuffled_groups_with_troubled_members(rng):
    members, order = troubled_members(rng), rng.permutation(56)
    rows = {name: members[name].reshape(56, *members[name].shape[2:])[order] for name in ("X", "y", "weights")}
    codes = np.where(order == 50, -1, order // 8)
    rows["X"][codes < 0] = np.nan

    def function(inputs):
        result = fit_groups(inputs["X"], inputs["y"], codes, weights=inputs["weights"], ridge=inputs["ridge"])
        return fields(result, result.residuals(inputs["X"], inputs["y"], groups=codes))

    check_two_orders(function, rows | {"ridge": members["ridge"]})


@pytest.mark.slow
def test_many_targets_on_a_broadcast_design_without_an_intercept(rng):
    X, y = rng.normal(size=(1, 30, 14)), rng.normal(size=(2, 30, 3))
    y[1, 4, 2] = np.nan

    def function(inputs):
        result = fit(*inputs, intercept=False)
        return fields(result, result.predict(inputs[0]))

    check_two_orders(function, (X, y))


def test_rows_dropped_per_target(rng):
    X, y = healthy(rng, 9, 1, targets=2)
    X[0], y[3, 1] = np.nan, np.nan

    def function(inputs):
        result = fit(*inputs, missing="drop")
        return fields(result, result.predict(inputs[0]))

    check_two_orders(function, (X, y))


def test_ridge_with_more_columns_than_rows(rng):
    """Members that are plain, barely penalised, padded with NaN, empty and invalid."""
    X, y = healthy(rng, 5, 5, 20, targets=2)
    weights, ridge = rng.uniform(0.5, 2, (5, 5)), np.array([2, 1e-7, 2, 2, 2])[:, None]
    X[2, 3:], y[2, 3:], weights[2, 3:], weights[3], X[4, 0, 0] = np.nan, np.nan, 0, 0, np.nan

    def function(inputs):
        X, y, weights, ridge, new = inputs
        result = fit(X, y, weights=weights, ridge=ridge)
        return fields(result, result.predict(new))

    value, _ = check_two_orders(function, (X, y, weights, ridge, rng.normal(size=(5, 3, 20))))
    assert np.isfinite(value["sse"]).all(1).tolist() == [True, True, True, False, False]


def test_the_dual_form_with_many_targets(rng):
    X, y = healthy(rng, 5, 20, targets=9)

    def by_hand(X):
        Z = X - X.mean(0)
        return ((Z.T @ jnp.linalg.solve(Z @ Z.T + np.eye(5), y)) ** 3).sum()

    gradient = jax.jit(jax.grad(lambda X: (fit(X, y, ridge=1.0).coef ** 3).sum()))(X)
    np.testing.assert_allclose(gradient, jax.jit(jax.grad(by_hand))(X), rtol=1e-8, atol=1e-12)


def test_gradient_on_an_orthogonal_design():
    X, y = np.array([[1.0, 1], [1, -1], [1, 1], [1, -1]]), np.array([1.0, 2, 3, 5])
    gradient = jax.jit(jax.grad(lambda X: fit(X, y, intercept=False).params.sum()))(X)
    np.testing.assert_allclose(gradient, [[-1.625, 0.125], [-0.375, -0.375], [-1.125, 0.625], [0.375, 0.375]])


def test_a_shared_parameter_gets_the_gradient_of_the_good_members(rng):
    X, y = healthy(rng, 5, 12, 2)
    weights = np.ones((5, 12))
    y[1, 0], weights[2], weights[3, 0], X[4, :, 1] = np.inf, 0, -1, X[4, :, 0]

    def loss(scale):
        result = fit(X * scale, y, weights=weights)
        return jnp.where(result.ok, (result.coef**2).sum(-1), 0).sum(), result

    gradient, result = jax.jit(jax.grad(loss, has_aux=True))(np.ones(2))
    assert (result.status == Status.OK).tolist() == [True] + [False] * 4
    np.testing.assert_allclose(gradient, -2 * result.coef[0] ** 2)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "closeness", "tolerance"), [(np.float64, 1e-7, 1e-7), (np.float32, 1, 1e-5)])
def test_gradient_in_y_on_years_and_on_a_repaired_fit(dtype, closeness, tolerance, rng):
    years = 1990.0 + np.arange(24)
    X = np.c_[years, years + closeness * rng.normal(size=24)].astype(dtype)
    with jax.enable_x64(dtype == np.float64):
        gradient = jax.jit(jax.grad(lambda y: fit(X, y).coef[1]))(rng.normal(size=24).astype(dtype))
    # The fit is linear in y, so its gradient is the fit of the unit vectors.
    expected = fit(X, np.eye(24)).coef[:, 1]
    np.testing.assert_allclose(gradient, expected, atol=tolerance * np.abs(expected).max())
