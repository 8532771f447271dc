"""Windows under JAX's transformations, against the NumPy route, which `test_rolling` checks against exact solves."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlsq import Status, fit_rolling
from tests.derivatives import check_two_orders
from tests.merge.test_rolling import exact_window, timestamps
from tests.oracle import D_X, D_Y, digits


def assert_same(found, expected, rtol):
    np.testing.assert_array_equal(found.status, expected.status)
    np.testing.assert_array_equal(found.nobs, expected.nobs)
    for name in ("params", "sse", "stderr"):
        np.testing.assert_allclose(getattr(found, name), getattr(expected, name), rtol=rtol, err_msg=name)


def test_many_blocks_under_jit(engine, rng, float64):
    engine.use(block=1 << 13)
    x, y = timestamps(rng, 2, 17_001)
    found = jax.jit(lambda x, y: fit_rolling(x, y, 290))(x[..., None], y)
    assert_same(found, fit_rolling(x[..., None], y, 290), 1e-7)
    assert digits(found.params[1, -1], exact_window(x[1], y[1], 17_000, 290)) > 11


def test_vmap_and_traced_groups_keep_six_digits_of_years_with_x64_off(rng):
    x = (1990 + np.arange(200) / 12).astype(np.float32)
    Y, codes = (x + rng.normal(size=(3, 200))).astype(np.float32), rng.integers(-1, 2, 200)

    def forecast(y, codes):
        fit = fit_rolling(x, y, 40, groups=codes)
        return fit, fit.predict(x, codes, lag=1)

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        fit, predicted = jax.jit(jax.vmap(forecast, (0, None)))(Y, codes)
    assert fit.params.dtype == np.float32
    for series, y in enumerate(Y.astype(float)):
        expected = fit_rolling(x.astype(float), y, 40, groups=codes)
        np.testing.assert_array_equal(fit.status[series], expected.status)
        np.testing.assert_allclose(fit.coef[series], expected.coef, rtol=1e-6)
        np.testing.assert_allclose(predicted[series], expected.predict(x, codes, lag=1), rtol=1e-6)


def test_jax_in_gives_jax_out(x64):
    fit = fit_rolling(jnp.asarray(D_X), D_Y, 5)
    assert isinstance(fit.params, jax.Array) and fit.params.dtype == (np.float64 if x64 else np.float32)
    np.testing.assert_allclose(fit.params[-1], [1.4, 0.8], rtol=1e-6)


@pytest.mark.slow
def test_two_orders_of_derivatives_beside_bad_windows(rng, float64):
    x, y = timestamps(rng, 2, 140)
    x, weights = (x - 1.7e9) / 3000, rng.uniform(0.5, 2, (2, 140))
    y[0, 30], x[0, 90], weights[0, 90], weights[1, 20:] = np.inf, np.nan, 0, 0
    point = x, y, weights, np.array(0.3)

    def windows(x, y, weights, ridge):
        return fit_rolling(x[..., None], y, 83, min_obs=10, halflife=30, weights=weights, ridge=ridge)

    def outputs(point):
        fit = windows(2000 + point[0], *point[1:])
        return fit.coef, fit.sse, fit.r2, fit.df_resid, fit.predict(2000 + point[0][..., None])

    assert set(windows(*point).status.ravel()) == {Status.OK, Status.TOO_FEW_ROWS, Status.INVALID_INPUT}
    check_two_orders(outputs, point, tolerance=2e-6)


def test_the_gradient_of_a_window_is_zero_outside_it_with_x64_off(rng):
    x, y = (1990 + np.arange(100) / 12).astype(np.float32), rng.normal(size=100).astype(np.float32)
    x[5], y[90] = 1e30, 1e30
    gradient = jax.jit(jax.grad(lambda x, y: fit_rolling(x, y, 40).coef[70, 0], (0, 1)))(x, y)
    centred, outside = x[31:71] - x[31:71].mean(dtype=float), np.r_[:31, 71:100]
    np.testing.assert_allclose(gradient[1][31:71], centred / (centred @ centred), atol=1e-6)
    assert not np.asarray(gradient)[:, outside].any()
