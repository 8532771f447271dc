"""Small inputs share general kernels, and the executables that stay alive are bounded."""

import functools
import itertools

import jax
import numpy as np
import pytest
from jax.extend.backend import get_backend

from jaxlsq import HAC, Cluster, Status, fit, fit_groups
from jaxlsq._engine import blocks
from jaxlsq._input.arrays import Columns
from tests.problems import assert_same_fits, compilations, healthy

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU has the general kernels")


def test_other_options_columns_and_rows_compile_nothing(rng):
    X, y = healthy(rng, 900, 14)
    fit(X, y, cov=Cluster(np.arange(900) % 9))
    with compilations() as compiled:
        fit(X[:50, :1], y[:50])
        fit(X[:200, :5], y[:200], weights=rng.random(200), missing="drop")
        fit(X[:300, :9], y[:300], ridge=2.0)
        fit(Columns([X[:, 0], X[:, 1].astype(np.float32), np.arange(900)]), y)
        fit(X[:400, :3], y[:400], cov=Cluster(np.arange(400) % 7))
    assert not compiled


@pytest.mark.slow
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("grouped", [False, True])
def test_general_kernels_give_what_the_others_do(grouped, intercept, engine, rng):
    X, y = healthy(rng, 6, 30, 3, targets=2)
    X[1, :, 2], X[2, 0, 0], X[3, :, 1] = 0, np.nan, X[3, :, 0] + 1e-6 * X[3, :, 1]
    y[4, 1, 0] = np.inf
    weights = rng.random((6, 30)) * (np.arange(6) != 5)[:, None]
    order = rng.permutation(180)

    def call(**options):
        if not grouped:
            return fit(X, y, weights=weights, intercept=intercept, **options)
        rows = X.reshape(180, 3)[order], y.reshape(180, 2)[order], order // 30
        return fit_groups(*rows, weights=weights.ravel()[order], intercept=intercept, **options)

    settings = [{"cov": "HC3"}, {"cov": HAC(1), "missing": "drop"}, {"ridge": np.array([[0.0], [1.0]] * 3)}]
    general = [call(**options) for options in settings]
    assert {Status.OK, Status.RANK_DEFICIENT, Status.INVALID_INPUT, Status.TOO_FEW_ROWS} == set(general[0].status.flat)
    engine.use(block=1 << 20)
    for found, options in zip(general, settings):
        expected = call(**options)
        assert_same_fits(found, expected, rtol=1e-9)
        np.testing.assert_array_equal(found.rank[expected.ok], expected.rank[expected.ok])
        if "cov" in options:
            np.testing.assert_allclose(found.stderr, expected.stderr, rtol=1e-6)


def test_nearby_numbers_of_targets_compile_nothing(rng):
    X, y = healthy(rng, 20, 2, targets=1500)
    fit(X, y)
    with compilations() as compiled:
        for k in range(1490, 1500):
            np.testing.assert_allclose(fit(X, y[:, :k]).params, fit(X, y).params[:k], rtol=1e-9)
    assert not compiled


def test_executables_that_were_not_used_lately_are_freed(monkeypatch):
    monkeypatch.setattr(blocks, "_compiled", functools.lru_cache(3)(blocks._compiled.__wrapped__))
    sizes, live = itertools.count(1), []
    for _ in range(2):
        for size in itertools.islice(sizes, 8):
            assert blocks.call(lambda _, values: values.sum(), None, np.ones(size)) == size
        live.append(len(get_backend().live_executables()))
    assert live[1] <= live[0]
