import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxlsq import Cluster, fit
from tests.inference.references import noisy, reference
from tests.oracle import D_X, D_Y


@pytest.mark.parametrize("kind", ["classical", "HC3"])
def test_against_statsmodels(rng, kind):
    X, y, w = noisy(rng, 2, 30, 2, targets=3)
    result, R, value = fit(X, y, weights=w, cov=kind), np.array([[1, 2, 0], [0, 1, -1]]), [0.5, -1]
    for i, k in np.ndindex(2, 3):
        expected = reference(X[i], y[i, :, k], w[i], kind)
        t = expected.t_test(R)
        assert_allclose([field[i, k] for field in result.contrast(R)], [t.effect, t.sd, t.tvalue, t.pvalue], rtol=1e-9)
        for found, F in [(result.f_test(R, value), (R, value)), (result.f_test(), np.eye(3)[1:])]:
            F = expected.f_test(F)
            assert_allclose([field[i, k] for field in found], [F.fvalue, F.pvalue, F.df_num, F.df_denom], rtol=1e-9)
    assert_allclose(result.f_test(R[0]).pvalue, result.contrast(R[0]).pvalue, rtol=1e-9)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("unit", [1, 1e9, 1e-9])
def test_only_estimable_contrasts_have_a_value(rng, dtype, unit):
    """Three dummies that add up to the intercept, beside a column in other units."""
    level, x, y = np.arange(30) % 3, (rng.normal(size=30) + 2000) * unit, rng.normal(size=30).astype(dtype)
    X = np.column_stack([x, np.eye(3)[level]]).astype(dtype)
    trapped, reduced = fit(X, y), fit(X[:, [0, 2, 3]], y)
    estimable = trapped.contrast([[0, 1, 0, 0, 0], [0, 0, -1, 0, 1], [1, 2000 * unit, 1, 0, 0]])
    assert_allclose(estimable, reduced.contrast([[0, 1, 0, 0], [0, 0, 0, 1], [1, 2000 * unit, 0, 0]]), rtol=1e-4)
    assert np.isnan(trapped.contrast([[0, 0, 1, 0, 0], [0, 0, 0, 0, 1], [1, 2000 * unit, 0, 0, 0]])).all()
    assert_allclose(trapped.f_test(), reduced.f_test(), rtol=1e-4)
    assert np.isnan(trapped.f_test([[0, 1, 0, 0, 0], [0, 0, 1, 0, 0]]).pvalue)


def test_a_constant_column_is_estimable_only_at_its_value():
    found = fit(np.full(5, 2000.1), D_Y).contrast([[1, 2000.1], [1, 2000.2], [1, 0], [0, 1]])
    assert_allclose(found.estimate, [3, np.nan, np.nan, np.nan])


def test_a_contrast_at_a_timestamp_does_not_cancel():
    start = 1_700_000_000_000_000_001
    found = fit(start + 1000 * np.arange(5), D_Y).contrast([1, start + 5000])
    assert_allclose(found, fit(D_X, D_Y).contrast([1, 5]), rtol=1e-12)


def test_nothing_to_test(rng):
    X, y, _ = noisy(rng, 30, 2)
    assert np.isnan(fit(X, y, cov=Cluster(np.arange(30) % 2)).f_test().statistic)
    mean = fit(X[:, :0], y).f_test()
    assert np.isnan(mean.pvalue) and mean.df_num == 0


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda result: result.contrast([1]), "intercept first"),
        (lambda result: result.contrast([1, np.nan]), "missing"),
        (lambda result: result.f_test([[0, 1], [0, 2]]), "independent"),
        (lambda result: result.f_test([0, 1], [1, 2]), "per row of R"),
        (lambda result: result.f_test([0, 1], np.nan), "missing"),
    ],
)
def test_bad_calls(ask, message):
    with pytest.raises(ValueError, match=message):
        ask(fit(D_X, D_Y))


def test_several_joint_tests_of_many_fits_in_one_jit(rng):
    """Batched LAPACK calls that run at once can deadlock a small CPU."""
    X, y, _ = noisy(rng, 20_000, 12, 3)

    def statistics(result):
        return [result.f_test(np.eye(4)[rows]).statistic for rows in (slice(1, 4), slice(3))]

    result = fit(X, y, cov="HC1")
    with jax.enable_x64(True):
        assert_allclose(jax.jit(statistics)(result), statistics(result), rtol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("cov", ["classical", "HC1", "few clusters"])
def test_many_restrictions_in_numpy_are_those_in_jax(cov, rng, float64):
    X, y = rng.normal(size=(3, 200, 40)) + 10, rng.normal(size=(3, 200))
    X[1, :, 7], y[2, 0] = 3, np.nan
    result = fit(X, y, cov=Cluster(np.arange(200) % 20) if cov == "few clusters" else cov)
    for R in (None, rng.normal(size=(35, 41))):
        found, expected = result.f_test(R), jax.tree.map(jax.numpy.asarray, result).f_test(R)
        assert np.isfinite(found.statistic[0]) == (cov != "few clusters")
        for a, b in zip(found, expected):
            np.testing.assert_allclose(a, b, rtol=1e-9)
