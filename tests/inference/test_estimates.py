import json
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxlsq import fit, fit_groups, fit_rolling, moments
from tests.derivatives import check_gradient
from tests.inference.references import noisy, reference
from tests.oracle import D_X, D_Y, exact_fit


def test_five_points():
    result = fit(D_X, D_Y)
    assert_allclose(result.stderr, [0.848528, 0.346410], atol=1e-6)
    assert_allclose(result.pvalues[1], 0.104088, atol=1e-6)
    assert type(result.pvalues) is np.ndarray and result.pvalues.dtype == np.float64


def test_bad_groups_are_nan_and_leave_the_others():
    """Beside the five points: no degrees of freedom, a constant x, a NaN, and no rows."""
    x, y = np.r_[D_X, 0, 1, [2] * 5, D_X], np.r_[D_Y, 1, 3, D_Y, np.nan, D_Y[1:]]
    result = fit_groups(x, y, np.repeat(range(4), [5, 2, 5, 5]), num_groups=5)
    assert_allclose(result.pvalues[0, 1], 0.104088, atol=1e-6)
    assert_allclose(result.stderr[2], [np.sqrt(0.5), np.nan])
    assert_allclose(result.cov[2], [[0.5, np.nan], [np.nan, np.nan]])
    for field in (result.stderr, result.tvalues, result.pvalues, result.cov, result.conf_int(), result.f_test().pvalue):
        assert np.isnan(field[[1, 3, 4]]).all()


def test_an_exact_fit_has_no_error():
    result = fit(D_X, 1 + 2 * D_X)
    assert (result.stderr < 1e-15).all() and (result.pvalues < 1e-40).all() and result.f_test().pvalue < 1e-40
    flat = fit(D_X, np.ones(5))
    assert flat.tvalues[0] == np.inf and np.isnan(flat.tvalues[1]) and np.isnan(flat.f_test().statistic)


@pytest.mark.parametrize("intercept", [True, False])
def test_against_statsmodels(rng, intercept):
    X, y, w = noisy(rng, 2, 30, 2, targets=3)
    result = fit(X, y, weights=w, intercept=intercept)
    for i, k in np.ndindex(2, 3):
        expected = reference(X[i], y[i, :, k], w[i], intercept=intercept)
        assert_allclose(result.cov[i, k], expected.cov_params(), rtol=1e-10)
        assert_allclose(result.tvalues[i, k], expected.tvalues, rtol=1e-10)
        assert_allclose(result.pvalues[i, k], expected.pvalues, rtol=1e-9)
        assert_allclose(result.conf_int(0.9)[i, k], expected.conf_int(0.1), rtol=1e-9)


def test_nist_certified_errors(reference_data):
    for name, problem in json.loads((reference_data / "nist/nist.json").read_text()).items():
        X, y = np.array(problem["x"], float).T, np.array(problem["y"], float)
        if problem["degree"]:
            X = X ** np.arange(1, problem["degree"] + 1)
        result, certified = fit(X, y, intercept=problem["intercept"]), np.array(problem["stderr"], float)
        exact = 0 if certified.any() else 1e-13 * np.abs(result.params).max()
        assert_allclose(result.stderr, certified, rtol=1e-6 if name == "Filip" else 1e-10, atol=exact, err_msg=name)


@pytest.mark.parametrize(
    ("dtype", "scale", "offset", "rtol"),
    [
        (np.float64, 1, 1.7e9, 1e-10),
        (np.float64, 1e-170, 0, 1e-10),
        (np.float32, 1e22, 0, 1e-5),
        (np.float32, 1, 2e3, 1e-5),
    ],
)
def test_offsets_and_units_cost_no_digits(rng, dtype, scale, offset, rtol):
    X, y, _ = noisy(rng, 30, 2)
    X, y = (X * [scale, 1 / scale] + offset).astype(dtype), y.astype(dtype)
    result = fit(X, y)
    assert result.stderr.dtype == result.conf_int().dtype == dtype
    assert_allclose(result.stderr, exact_fit(X, y).stderr, rtol=rtol)
    assert_allclose(result.f_test().statistic, result.r2 / (1 - result.r2) * 27 / 2, rtol=10 * rtol)


def test_merged_moments_have_the_errors_of_the_fit(rng):
    X, y, _ = noisy(rng, 30, 2)
    X += 1.7e9
    merged = (moments(X[:12], y[:12]) + moments(X[12:], y[12:])).solve()
    for found, expected in zip(statistics(merged, X, y), statistics(fit(X, y), X, y)):
        assert_allclose(found, expected, rtol=1e-8)


def test_each_window_has_the_errors_of_its_fit(rng):
    X, y, _ = noisy(rng, 30, 2)
    rolling, last = fit_rolling(X, y, 10), fit(X[20:], y[20:])
    for found, expected in zip(statistics(rolling, X, y), statistics(last, X[20:], y[20:])):
        assert np.isnan(found[:9]).all()
        assert_allclose(found[-1], expected[-1] if expected.shape[:1] == (10,) else expected, rtol=1e-8)
    forecast = rolling.predict_interval(X, lag=1)
    assert np.isnan(forecast[:10]).all()
    assert_allclose(forecast[-1:], fit(X[19:29], y[19:29]).predict_interval(X[29:]), rtol=1e-8)


def test_targets_share_their_factor(rng):
    result = fit(rng.normal(size=(60, 39)), rng.normal(size=(60, 2000)))
    tracemalloc.start()
    _ = result.pvalues, result.contrast(np.ones(40)), result.f_test(), result.predict_interval(np.ones((2, 39)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2000 * 40 * 40 * 8 / 3


def test_refusals():
    penalised = fit(D_X, D_Y, ridge=1.0)
    for ask in ("stderr", "tvalues", "pvalues", "cov"):
        with pytest.raises(ValueError, match="ridge"):
            getattr(penalised, ask)
    for ask, *arguments in [("conf_int",), ("f_test",), ("contrast", [0, 1]), ("predict_interval", D_X)]:
        with pytest.raises(ValueError, match="ridge"):
            getattr(penalised, ask)(*arguments)
    for level in (95, 0, np.nan, [0.9, 0.95]):
        with pytest.raises(ValueError, match="between 0 and 1"):
            fit(D_X, D_Y).conf_int(level)


def statistics(result, X, y):
    return (
        result.stderr, result.pvalues, result.cov, result.conf_int(), *result.contrast([1, 2, 0]), *result.f_test()[:2],
        result.predict_interval(X, kind="prediction"), *result.influence(X, y),
    )  # fmt: skip


def test_jit_and_vmap_under_strict_settings(rng):
    X, y = (array.astype(np.float32) for array in noisy(rng, 2, 30, 2)[:2])
    result = fit(X, y)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"), jax.debug_nans():
        traced = jax.jit(jax.vmap(statistics))(result, X, y)
    for found, expected in zip(traced, statistics(result, X, y), strict=True):
        assert found.dtype == np.float32
        assert_allclose(found, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.slow
def test_gradients_are_right_beside_bad_members(rng, float64):
    X, y, _ = noisy(rng, 4, 30, 2)
    X[1, :, 1], X[2, 0, 0], y[3] = 7, np.nan, 0

    def loss(X, y):
        return sum(jnp.nansum(jnp.sin(field[:2])) for field in statistics(fit(X, y), X, y))

    check_gradient(loss, X, y, sizes=(1.0 * (X != 7), np.ones_like(y)))  # the constant column stays so
