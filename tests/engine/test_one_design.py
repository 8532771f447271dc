"""Members that differ only in y are solved as targets, and get the fits that they would get apart."""

import jax
import numpy as np
import pytest

from jaxlsq import Status, fit, fit_groups
from tests.problems import assert_same_fits, healthy, plain_params


@pytest.mark.slow
@pytest.mark.parametrize("route", ["numpy", "numpy, dropping", "vmap"])
def test_members_on_one_design(route, rng, float64):
    X, y = healthy(rng, 2, 20, 4, targets=33)
    y, weights = y.mT.copy(), rng.uniform(size=(2, 20))
    y[:, 1], y[:, 2, 5] = X @ [1, 2, 3, 4] + 1e-7 * y[:, 1], np.nan
    missing = "drop" if "dropping" in route else "propagate"

    def solve(X, y, weights):
        return fit(X, y, weights=weights, missing=missing)

    expected = solve(X[:, None].repeat(33, 1), y, weights[:, None].repeat(33, 1))
    assert (expected.status[:, 2] == (Status.OK if missing == "drop" else Status.INVALID_INPUT)).all()
    if route == "vmap":
        found = jax.vmap(jax.vmap(solve, (None, 0, None)))(X, y, weights)
    else:
        found = solve(X[:, None], y, weights[:, None])
    assert_same_fits(found, expected)
    np.testing.assert_allclose(found.stderr, expected.stderr, rtol=1e-9)
    np.testing.assert_allclose(found.predict(X[:, None]), expected.predict(X[:, None]), rtol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("p", [3, 14])
def test_targets_with_their_own_rows(p, engine, variant, rng, float64):
    engine.use(block=1 << 16)
    X, y = healthy(rng, 60, p, targets=40)
    y[rng.random(y.shape) < 0.1], y[:, 1], X[7, 0] = np.nan, np.nan, np.nan
    found = variant(lambda X, y: fit(X, y, missing="drop"))(X, y)
    assert_same_fits(found, fit(X[None].repeat(40, 0), y.T, missing="drop"))


@pytest.mark.slow
@pytest.mark.parametrize("options", ["errors", "ridge"])
def test_derivatives_of_targets_with_their_own_rows(options, rng, float64):
    """They are those of a copy of the design for each, also where the targets' rows are far apart."""
    X, y = healthy(rng, 2, 30, 2, targets=33)
    X[:, 15:] += 1e7
    y[:, 15:, :16], y[:, :15, 16:], y[rng.random(y.shape) < 0.05] = np.nan, np.nan, np.nan
    X[0, 3, 1], X[1, 4, 0], y[1, 4, 1:] = np.nan, np.inf, np.nan  # the infinity spoils one target
    point = X, y, rng.uniform(size=(2, 30)), np.float64(0.3)

    def loss(X, y, weights, ridge, apart):
        settings = {"missing": "drop"} | ({"ridge": ridge, "intercept": False} if options == "ridge" else {})
        if apart:
            result = fit(X[:, None].repeat(33, 1), y.mT, weights=weights[:, None], **settings)
        else:
            result = fit(X, y, weights=weights, **settings)
        fields = result.coef, result.sse, result.r2, *([result.stderr[..., 1:]] if options == "errors" else [])
        return sum(jax.numpy.nansum(jax.numpy.sin(field)) for field in fields)

    def two_orders(apart):
        gradient = jax.grad(lambda point: loss(*point, apart))
        direction = jax.tree.map(lambda leaf: np.cos(np.arange(leaf.size)).reshape(leaf.shape), point)
        return jax.tree.leaves(jax.jit(lambda point: jax.jvp(gradient, (point,), (direction,)))(point))

    if options == "ridge":
        X[:, 15:] -= 1e7  # without an intercept, such offsets leave a derivative few digits
    for found, expected in zip(two_orders(False), two_orders(True)):
        assert np.isfinite(found).all()
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-7 * np.abs(expected).max())


def test_targets_with_their_own_rows_in_scattered_groups(engine, rng):
    X, y = healthy(rng, 40_000, 2, targets=32)
    codes, y[rng.random(y.shape) < 0.1] = rng.integers(3, size=40_000), np.nan
    engine.use(block=1 << 15)
    found = fit_groups(X, y, codes, missing="drop")
    for group, target in (0, 0), (2, 31):
        rows = (codes == group) & ~np.isnan(y[:, target])
        np.testing.assert_allclose(found.params[group, target], plain_params(X[rows], y[rows, target]), rtol=1e-9)
