"""A number that the data cannot support is missing, never plausible."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxlsq import HAC, Cluster, fit, fit_groups, fit_rolling
from tests.oracle import D_X, D_Y

IDS = np.repeat(np.arange(3), 3)
DUMMIES = np.eye(3)[IDS, 1:]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("effect", [0, 300])
def test_clusters_on_their_own_dummies(dtype, effect, rng):
    X, y = DUMMIES.astype(dtype), (rng.normal(size=(20, 9)) + effect * IDS).astype(dtype)
    result = fit(X[None], y, cov=Cluster(IDS))
    for field in (result.stderr, result.pvalues, result.cov, result.conf_int(), result.predict_interval(X)):
        assert np.isnan(field).all()
    assert np.isnan([*result.f_test()[:2], result.contrast([0, 1, -1]).stderr]).all()


def test_only_the_directions_whose_scores_cancel_are_missing(rng, float64):
    x, y = rng.normal(size=(2, 9))
    result = fit(np.column_stack([x, DUMMIES]), y, cov=Cluster(IDS))
    for found in (result, jax.tree.map(jax.numpy.asarray, result)):
        assert found.stderr[1] > 1e-3 and np.isfinite(found.f_test([0, 1, 0, 0]).pvalue)
        at_the_mean = [1, x[:3].mean(), 0, 0]
        assert np.isnan(found.contrast(at_the_mean).stderr) and np.isnan(found.f_test(at_the_mean).pvalue)


@pytest.mark.parametrize("cov", ["HC0", "HC1", HAC(1)])
def test_a_level_with_one_row_has_no_robust_error(cov, rng):
    error = fit(np.eye(2)[[0, 1, 1, 1, 1]], rng.normal(size=5), intercept=False, cov=cov).stderr
    assert np.isnan(error[0]) and error[1] > 0


def test_a_quiet_level_beside_a_noisy_one_keeps_its_error(rng):
    level = np.arange(40) % 2
    y = rng.normal(size=40) * np.where(level, 1, 1e-5)
    assert_allclose(fit(level, y, cov="HC2").stderr[0], y[::2].std(ddof=1) / np.sqrt(20), rtol=1e-4)


@pytest.mark.parametrize("kind", ["confidence", "prediction"])
def test_intervals_stay_within_the_span_of_the_rows(kind, x64):
    constant, new = fit(np.full(5, 5.0), D_Y), np.array([5.0, 5000])
    for limits in (
        constant.predict_interval(new, kind=kind),
        jax.jit(lambda f: f.predict_interval(new, kind=kind))(constant),
    ):
        assert np.isfinite(limits[0]).all() and np.isnan(limits[1]).all()
    assert_allclose(constant.predict(new), [3, 3])

    X = np.column_stack([D_X, 2 * D_X + 1])
    twice = fit_groups(np.tile(X, (2, 1)), np.tile(D_Y, 2), np.repeat([0, 1], 5))
    limits = twice.predict_interval([[100, 201], [1, 3.01]], [0, 1], kind=kind)
    assert_allclose(limits, [fit(D_X, D_Y).predict_interval([100], kind=kind)[0], [np.nan] * 2])

    step = np.array([0, 0, 0, 0, 1.0])
    forecast = fit_rolling(step, D_Y, 3).predict_interval(step, kind=kind, lag=1)
    assert np.isfinite(forecast[3]).all() and np.isnan(forecast[4]).all()
