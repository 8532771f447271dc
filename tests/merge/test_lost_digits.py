"""Moments and windows cannot read their rows again, so what their sums have lost must be missing."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxlsq import Status, fit, fit_rolling, moments

pytestmark = pytest.mark.optimised


def from_sums(route, X, y):
    """The fits of a stack, from two parts or as each series' last window."""
    if route == "moments":
        return (moments(X[:, :100], y[:, :100]) + moments(X[:, 100:], y[:, 100:])).solve()
    return jax.tree.map(lambda leaf: leaf[:, -1], fit_rolling(X, y))


@pytest.mark.slow
@pytest.mark.parametrize("route", ["moments", "windows"])
def test_errors_are_right_or_missing_as_the_noise_vanishes(route, rng):
    noise = np.array([1e2, 1, 1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-8])[:, None]
    X = np.stack(np.broadcast_arrays(np.arange(5000.0), rng.normal(size=(8, 5000))), -1)
    y = 3 * X[..., 0] + noise * rng.normal(size=(8, 5000))
    found, expected = from_sums(route, X, y), fit(X, y)
    kept = ~np.isnan(found.sse)
    assert kept[:3].all() and not kept[-2:].any()
    assert_allclose(found.sse[kept], expected.sse[kept], rtol=1e-3)
    assert_allclose(found.stderr[kept], expected.stderr[kept], rtol=1e-3)
    for field in (found.stderr, found.pvalues, found.conf_int(), found.f_test().pvalue):
        assert np.isnan(field[~kept]).all()
    assert_allclose(found.contrast([0, 1, 0]).estimate, expected.coef[:, 0])
    assert_allclose(found.r2, expected.r2)


@pytest.mark.slow
@pytest.mark.parametrize("route", ["moments", "windows"])
def test_a_column_that_the_sums_cannot_resolve_is_not_called_dependent(route, rng):
    start = 1.7e9 + rng.uniform(0, 3.2e7, (8, 5000))
    duration = rng.uniform(0, 1, (8, 5000))
    y = 2 * duration + 0.05 * rng.normal(size=(8, 5000))
    second = np.concatenate([(start + duration)[:4], [start[4], 3 * start[5], start[6] / 7 + 5, 0 * start[7] + 0.1]])
    found = from_sums(route, np.stack([start, second], -1), y)
    assert found.status.tolist() == [Status.ILL_CONDITIONED] * 4 + [Status.RANK_DEFICIENT] * 4
