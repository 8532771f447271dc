"""Many targets that each miss their own rows get the fits that they would get alone."""

import jax
import numpy as np
import pytest

from jaxlsq import Status, fit, fit_groups
from tests.oracle import digits, exact_fit
from tests.problems import healthy, jit_fit, jit_fit_groups, plain_params

N, K = 27, 40


def troubled(rng, *batch):
    """Only target 0 has the rows that hold an outlier and an infinity. The next ones are hard in other ways."""
    X, y = healthy(rng, *batch, N, 2, targets=K)
    X += [2000, 0]
    y[rng.random(y.shape) < 0.2] = np.nan
    X[..., 3:9, 1] = 5
    X[..., 9, 0] = np.nan
    y[..., :2, 1:] = np.nan
    y[..., :2, 0] = 1
    y[..., 1] = np.nan
    y[..., 9:, 2] = y[..., 2, 2] = np.nan  # a constant column
    y[..., 3] = 0.1 + 0 * y[..., 3]
    y[..., 4] = X @ [2, 3] + 1e-9 * y[..., 4]
    y[..., 10, 5] = np.inf
    return X, y


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize("solve", [fit, jit_fit], ids=["numpy", "jit"])
def test_each_target_keeps_the_promise_whatever_the_others_rows_hold(solve, rng, float64):
    X, y = troubled(rng, 3)
    X[1, 0, 0], X[2, 1, 1] = 1e30, np.inf
    result = jax.tree.map(np.asarray, solve(X, y, missing="drop"))
    assert (result.status[:, 1:6] == [Status.TOO_FEW_ROWS, Status.RANK_DEFICIENT, 0, 0, Status.INVALID_INPUT]).all()
    assert result.status[2, 0] == Status.INVALID_INPUT
    assert result.ok[:, 6:].all()
    for member, target in np.ndindex(3, 10):
        rows = ~np.isnan(y[member, :, target] + X[member].sum(1))
        assert result.nobs[member, target] == rows.sum()
        if target == 4 or target > 5:
            exact = exact_fit(X[member, rows], y[member, rows, target])
            assert digits(result.params[member, target], exact) >= 11
            np.testing.assert_allclose(result.sse[member, target], exact.sse, rtol=1e-9)
    alone = fit(X, y[..., 7], missing="drop")
    np.testing.assert_allclose(result.stderr[:, 7], alone.stderr, rtol=1e-9)
    np.testing.assert_allclose(result.predict(X[:, 2:])[..., 7], alone.predict(X[:, 2:]), rtol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("solve", [fit_groups, jit_fit_groups], ids=["numpy", "jit"])
def test_groups_with_weights_and_a_penalty(solve, rng, float64):
    X, y = (array.reshape(2 * N, -1) for array in troubled(rng, 2))
    codes, weights = np.arange(2 * N) % 2, rng.uniform(size=2 * N) * (np.arange(2 * N) != 12)
    y[12] = np.inf
    options = {"num_groups": 2, "weights": weights, "ridge": 0.5, "intercept": False, "missing": "drop"}
    result = jax.tree.map(np.asarray, solve(X, y, codes, **options))
    for target in (0, 1, 5, K - 1):
        alone = fit_groups(X, y[:, target], codes, **options)
        np.testing.assert_array_equal(result.status[:, target], alone.status)
        np.testing.assert_allclose(result.params[:, target], alone.params, rtol=1e-9)
        np.testing.assert_allclose(result.df_resid[:, target], alone.df_resid, rtol=1e-9)


@pytest.mark.filterwarnings("error")
def test_a_design_longer_than_a_block(engine, rng):
    engine.use(block=1 << 15)
    X, y = healthy(rng, 4000, 1, targets=K)
    y[rng.random(y.shape) < 0.2], y[:, 1] = np.nan, np.nan
    result = fit(X, y, missing="drop")
    assert engine.host_blocks[0] < len(X) / 2
    assert result.status[1] == Status.TOO_FEW_ROWS
    rows = ~np.isnan(y[:, 0])
    np.testing.assert_allclose(result.params[0], plain_params(X[rows], y[rows, 0]), rtol=1e-10)
