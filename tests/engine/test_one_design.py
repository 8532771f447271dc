"""Members that differ only in y are solved as targets, and get the fits that they would get apart."""

import jax
import numpy as np
import pytest

from jaxlsq import Status, fit
from tests.problems import assert_same_fits, healthy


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
