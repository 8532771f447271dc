"""The errors of windows with a half-life, against their formula written out."""

import jax
import numpy as np
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose

from jaxlsq import fit, fit_rolling


def written_out(X, y, w, halflife, intercept):
    """The covariance and the degrees of freedom of the SSE, for the window that holds these rows."""
    d, used = 0.5 ** (np.arange(len(y))[::-1] / halflife), ~np.isnan(y) & (w > 0)
    A, y, w, d = (part[used] for part in (np.column_stack([np.ones(len(y)), X])[:, 1 - intercept :], y, w, d))
    solve = np.linalg.solve(A.T * w * d @ A, A.T * w * d)
    residual = np.eye(len(y)) - A @ solve
    df = np.trace(residual.T * w * d @ residual / w)
    return (w * d) @ (residual @ y) ** 2 / df * (solve / w @ solve.T), df


@pytest.mark.slow
@pytest.mark.parametrize(("window", "intercept", "p"), [(None, True, 2), (90, False, 2), (45, True, 15)])
def test_interleaved_groups_with_weights_and_gaps(window, intercept, p, rng):
    X, Y, w = rng.normal(size=(300, p)) + 3, rng.normal(size=(300, 2)), rng.uniform(0.2, 4, 300)
    Y[::7, 1], w[::11], codes = np.nan, 0, np.arange(300) % 2
    options = {"halflife": 15, "weights": w, "missing": "drop", "intercept": intercept, "multi_target": True}
    result = fit_rolling(X, Y, window, min_obs=3, groups=codes, **options)
    for row, target in [(70, 0), (71, 1), (299, 1)]:
        rows = np.arange(row % 2, row + 1, 2)[-(window or 300) :]
        cov, df = written_out(X[rows], Y[rows, target], w[rows], 15, intercept)
        assert_allclose(result.cov[row, target], cov, rtol=1e-8)
        assert_allclose(result.df_resid[row, target], df, rtol=1e-9)


def test_an_endless_half_life_is_none(rng):
    x, y = rng.normal(size=(2, 30))
    found, expected = fit_rolling(x + 1.7e9, y, halflife=1e15), fit(x + 1.7e9, y)
    for name in ("stderr", "pvalues", "df_resid", "adj_r2"):
        assert_allclose(getattr(found, name)[-1], getattr(expected, name), rtol=1e-9)
    assert found.df_resid[1] == 0 and np.isnan(found.stderr[1]).all()


@pytest.mark.slow
def test_errors_under_jit_and_their_gradient(rng, x64):
    x, y = rng.normal(size=(2, 12)).astype(float if x64 else "f4")
    errors = jax.jit(lambda x, y: fit_rolling(x, y, 8, min_obs=4, halflife=3).stderr[5:])
    assert_allclose(errors(x, y)[-1] ** 2, written_out(x[4:], y[4:], np.ones(8), 3, True)[0].diagonal(), rtol=1e-5)
    check_grads(errors, (x, y), 1, modes=["rev"], eps=1e-6 if x64 else 1e-2)
