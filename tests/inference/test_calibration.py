"""By simulation: where its assumptions hold, each test rejects a true null about 5% of the time."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

from jaxlsq import HAC, Cluster, fit, fit_rolling, moments, regress

FITS = 4000


def assert_five_percent(rejected, slack=0.0):
    """Within four standard errors of the simulation, and the `slack` of a method that holds only in the limit."""
    assert abs(np.mean(rejected) - 0.05) < 4 * np.sqrt(0.05 * 0.95 / rejected.size) + slack, np.mean(rejected)


def assert_calibrated(result, slack=0.0):
    """For a model in which every parameter is zero."""
    limits = result.conf_int()
    for p_values in (*result.pvalues.T, result.f_test().pvalue):
        assert not np.isnan(p_values).any()
        assert_five_percent(p_values < 0.05, slack)
    np.testing.assert_array_equal((limits[..., 0] > 0) | (limits[..., 1] < 0), result.pvalues < 0.05)


def test_classical_errors_with_precision_weights(rng):
    X, w = rng.normal(size=(FITS, 8, 2)), rng.uniform(0.1, 5, (FITS, 8))
    y = rng.normal(size=w.shape) / np.sqrt(w)
    assert_calibrated(fit(X, y, weights=w))
    assert_calibrated(moments(X, y, weights=w).solve())


@pytest.mark.parametrize("cov", ["HC0", "HC1", "HC2", "HC3"])
def test_unequal_variances(cov, rng):
    X = rng.uniform(-1, 1, (FITS, 400, 2))
    y = rng.normal(size=X.shape[:2]) * X[..., 0] ** 2
    assert_calibrated(fit(X, y, cov=cov))
    assert np.mean(fit(X, y).pvalues[:, 1] < 0.05) > 0.12


def test_clusters(rng):
    ids = np.arange(400) // 5
    X = rng.uniform(-1, 1, (FITS, 80, 2))[:, ids] + rng.uniform(-1, 1, (FITS, 400, 2))
    y = rng.normal(size=(FITS, 80))[:, ids] + rng.normal(size=(FITS, 400))
    assert_calibrated(fit(X, y, cov=Cluster(ids)), slack=0.01)
    assert np.mean(fit(X, y).pvalues[:, 1] < 0.05) > 0.12


def test_serial_correlation(rng):
    *columns, y = lfilter([1, 0.8], [1], rng.normal(size=(3, FITS // 2, 1000)))
    X = np.stack(columns, -1)
    assert_calibrated(fit(X, y, cov=HAC(10)), slack=0.015)
    assert np.mean(fit(X, y).pvalues[:, 1] < 0.05) > 0.09


def test_shocks_that_a_period_shares(rng):
    panel, year, _ = np.indices((1000, 150, 4)).reshape(3, -1)
    x, y = rng.normal(size=(2, 1000, 150))[:, panel, year] + rng.normal(size=(2, len(year))) / 2
    table = pd.DataFrame({"panel": panel, "year": year, "x": x, "y": y})
    result = regress(table, y="y", x="x", by="panel", order_by="year", cov=HAC(1))
    assert_calibrated(result.fit, slack=0.01)


WINDOWS = {
    "fixed": {"window": 12},
    "expanding": {},
    "short half-life": {"halflife": 5},
    "half-life": {"halflife": 20},
    "long half-life": {"halflife": 1000},
    "both": {"window": 30, "min_obs": 5, "halflife": 10},
}


@pytest.mark.slow
@pytest.mark.parametrize("options", WINDOWS.values(), ids=WINDOWS)
def test_windows(options, rng):
    """With noise and with time as a regressor, unequal weights and missing rows, early and late in the series."""
    n, fits = 200, FITS // 2
    X = np.stack(np.broadcast_arrays(rng.normal(size=(fits, n)), np.arange(n)), -1)
    w = rng.uniform(0.5, 2, (fits, n))
    y = rng.normal(size=(fits, n)) / np.sqrt(w)
    y[:, 3::40] = np.nan
    result = fit_rolling(X, y, weights=w, missing="drop", **{"min_obs": 5} | options)
    limits = result.predict_interval(X, kind="prediction", weights=w, lag=1)
    for row in (10, 40, n - 2):
        assert_calibrated(result[:, row])
        assert_five_percent((y[:, row + 1] < limits[:, row + 1, 0]) | (y[:, row + 1] > limits[:, row + 1, 1]))
        assert abs(np.mean(result.sse[:, row] / result.df_resid[:, row]) - 1) < 0.05
        assert abs(np.mean(result.adj_r2[:, row])) < 0.04


@pytest.mark.slow
def test_rows_that_have_decayed_away_are_no_evidence(rng):
    x, y = rng.normal(size=(2, 400, 3000))
    result = fit_rolling(x[..., None], y, halflife=20)
    assert_five_percent(result[:, 299::300].pvalues[..., 1] < 0.05)
