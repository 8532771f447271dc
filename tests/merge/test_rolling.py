"""Windows, against exact solves of the rows that each should hold. Few shapes are used, since each compiles."""

import jax
import numpy as np
import pytest

from jaxlsq import Status, fit_rolling
from tests.oracle import D_X, D_Y, digits, exact_fit

pytestmark = pytest.mark.optimised


def timestamps(rng, *shape):
    x = 1.7e9 + np.cumsum(rng.uniform(1, 120, shape), -1)
    return x, 3 + 1e-3 * (x - 1.7e9) + rng.normal(size=shape)


def exact_window(X, y, end, window=None, halflife=np.inf, weights=None, **options):
    rows = np.arange(0 if window is None else max(end + 1 - window, 0), end + 1)
    weights = 0.5 ** ((end - rows) / halflife) * (1 if weights is None else weights[rows])
    return exact_fit(X[rows], y[rows], weights, **options)


def assert_exact(fit, X, y, ends, *arguments, series=(), least=11, **options):
    for end in ends:
        exact, at = exact_window(X, y, end, *arguments, **options), (*series, end)
        assert fit.ok[at] and digits(fit.params[at], exact) > least, at
        np.testing.assert_allclose(fit.sse[at], exact.sse, rtol=1e-7)


@pytest.mark.slow
def test_warm_up():
    fit = fit_rolling(D_X, D_Y, 3, min_obs=2)
    assert type(fit.params) is np.ndarray and fit.params.dtype == np.float64
    np.testing.assert_allclose(fit.coef[:, 0], [np.nan, 2, 0.5, 1, 1])
    assert fit.nobs.tolist() == [1, 2, 3, 3, 3]
    assert fit_rolling(D_X, D_Y, 3).status.tolist() == [Status.TOO_FEW_ROWS] * 2 + [Status.OK] * 3
    assert fit_rolling(D_X, D_Y, 1).status.tolist() == [Status.RANK_DEFICIENT] * 5


def test_series_shorter_than_the_window():
    assert np.isnan(fit_rolling(D_X, D_Y, 8).params).all()
    for fit in (fit_rolling(D_X, D_Y, 8, min_obs=2), fit_rolling(D_X, D_Y), fit_rolling(D_X, D_Y, 10**12, min_obs=2)):
        np.testing.assert_allclose(fit.params[[0, 1, -1]], [[np.nan, np.nan], [1, 2], [1.4, 0.8]])


def test_every_window_has_statistics():
    fit = fit_rolling(D_X, D_Y, 5)
    found = [fit.r2[-1], fit.adj_r2[-1], fit.sse[-1], *fit.stderr[-1], fit.pvalues[-1, 1], fit.df_resid[-1]]
    np.testing.assert_allclose(found, [0.64, 0.52, 3.6, 0.848528, 0.346410, 0.104088, 3], atol=1e-6)
    assert np.isnan(fit.stderr[:-1]).all()


def test_decay_inside_a_window():
    np.testing.assert_allclose(fit_rolling(D_X, D_Y, 3, halflife=1).params[-1], [2.153846, 0.538462], atol=1e-6)


def test_a_window_recovers_from_an_outlier(rng):
    x = rng.normal(size=400)
    x[100] = 1e9
    fit, without = fit_rolling(x, 1 + 2 * x, 40), np.r_[39:100, 140:400]
    assert fit.ok[without].all()
    np.testing.assert_allclose(fit.params[without], np.broadcast_to([1, 2], (len(without), 2)), rtol=1e-13)


@pytest.mark.slow
@pytest.mark.parametrize("window", [40, 43, 80, 127, 290, None])
@pytest.mark.parametrize("halflife", [None, 30])
def test_timestamps_in_a_batch_of_series(window, halflife, rng):
    x, y = timestamps(rng, 3, 317)
    fit = fit_rolling(x[..., None], y, window, min_obs=3, halflife=halflife)
    np.testing.assert_array_equal(fit.nobs, [np.minimum(np.arange(1, 318), window or 317)] * 3)
    for series in range(3):
        ends = [2, 316, *rng.integers(3, 316, 6)]
        assert_exact(fit, x[series], y[series], ends, window, halflife or np.inf, series=[series])


@pytest.mark.slow
@pytest.mark.parametrize("window", [43, 127, None])
@pytest.mark.parametrize("stranger", [1e9, 1e200, np.nan, np.inf])
def test_a_row_changes_no_bit_of_a_window_that_does_not_hold_it(window, stranger, rng):
    x, y = timestamps(rng, 3, 317)
    clean = fit_rolling(x[..., None], y, window, min_obs=3)
    for row in (0, 2, 3, 42, 150, 316):
        changed_x, changed_y, holds = x.copy(), y.copy(), np.zeros((3, 317), bool)
        changed_x[1, row], changed_y[1, row], holds[1, row : row + (window or 317)] = stranger, -stranger, True
        fit = fit_rolling(changed_x[..., None], changed_y, window, min_obs=3)
        for found, expected in zip(*map(jax.tree.leaves, (fit, clean))):
            np.testing.assert_array_equal(found[~holds], expected[~holds])
        if not np.isfinite(stranger):
            assert (fit.status[holds & (fit.nobs >= 3)] == Status.INVALID_INPUT).all()


@pytest.mark.slow
@pytest.mark.parametrize(("window", "halflife"), [(250, None), (None, 30)])
def test_the_end_of_a_million_rows(window, halflife, rng):
    x, y = timestamps(rng, 10**6)
    y[[0, 990_000]] = 1e9
    fit = fit_rolling(x, y, window, halflife=halflife)
    # Under decay, rows further back weigh less than 2⁻¹⁵⁰.
    assert_exact(fit, x, y, [10**6 - 1], window or 4500, halflife or np.inf, least=9)


def test_weights_missing_rows_and_a_long_gap(rng):
    x, y = timestamps(rng, 900)
    weights = rng.uniform(0.5, 2, 900) * (rng.random(900) > 0.1)
    x[weights == 0], y[200:700], x[700:], y[rng.random(900) < 0.1] = np.inf, np.nan, x[700:] + 1e9, np.nan
    options = {"weights": weights, "missing": "drop", "min_obs": 5}
    weights, fit = np.where(np.isnan(y), 0, weights), fit_rolling(x, y, 127, **options)
    counts = np.convolve(weights > 0, np.ones(127))[:900]
    np.testing.assert_array_equal(fit.nobs, counts)
    np.testing.assert_array_equal(fit.status, np.where(counts < 5, Status.TOO_FEW_ROWS, Status.OK))
    assert_exact(fit, x, y, [20, 199, 300, 715, 899], 127, weights=weights)
    np.testing.assert_allclose(fit.stderr[-1], exact_window(x, y, 899, 127, weights=weights).stderr, rtol=1e-8)


def test_decay_over_a_gap_keeps_the_last_fit_or_says_that_it_has_faded(rng):
    x, y = timestamps(rng, 2400)
    y[100:2300] = np.nan
    fit = fit_rolling(x, y, halflife=2, missing="drop")
    kept = fit.ok[99:2300]
    assert kept[:1000].all() and not kept[-1]
    np.testing.assert_allclose(fit.params[99:2300][kept] / fit.params[99], 1, rtol=1e-9)
    assert_exact(fit, x, y, [2305, 2399], None, 2, np.isfinite(y))


def test_no_window_is_both_ok_and_wrong(rng):
    X = rng.normal(size=(40, 100, 2))
    X[..., 1] = X[..., 0] + X[..., 1] * np.logspace(0, -6, 40)[:, None]
    X[::3, 70] *= 1e4
    X = (X + 10.0 ** rng.integers(0, 7, (40, 1, 2))) * 10.0 ** rng.integers(-60, 60, (40, 1, 2))
    y = (X / X.std(1, keepdims=True)).sum(-1) + rng.normal(size=(40, 100))
    fit = fit_rolling(X, y, 43)
    for end in (69, 70, 99):
        assert 5 < fit.ok[:, end].sum() < 35
        for series in np.flatnonzero(fit.ok[:, end]):
            assert digits(fit.params[series, end], exact_window(X[series], y[series], end, 43)) > 9


def test_a_column_is_aliased_only_in_windows_where_it_is_constant(rng):
    X, y = rng.normal(size=(200, 2)), rng.normal(size=200)
    X[50:150, 1] = 0.1
    fit = fit_rolling(X, y, 43)
    assert np.flatnonzero(fit.status == Status.RANK_DEFICIENT).tolist() == list(range(92, 150))
    np.testing.assert_allclose(fit.params[120], [*exact_window(X[:, 0], y, 120, 43).params, np.nan], rtol=1e-10)


def test_integer_nanoseconds_are_never_rounded(rng):
    t = 1_700_000_000_000_000_000 + np.cumsum(rng.integers(1, 50, 200))
    y = 1e-3 * (t - t[0]) + rng.normal(size=200)
    assert_exact(fit_rolling(t, y, 43), t, y, [42, 100, 199], 43)


@pytest.mark.slow
def test_targets_with_their_own_rows_and_penalties(rng):
    x, y = timestamps(rng, 100)
    Y, ridge = np.stack([y, y**2], -1), np.outer(np.arange(100), [1e3, 1e6])
    shared = fit_rolling(x, Y, 43, ridge=1e5)
    Y[80, 1] = np.nan
    own = fit_rolling(x, Y, 43, min_obs=40, ridge=ridge, missing="drop")
    assert own.params.shape == (100, 2, 2) and own.nobs[99].tolist() == [43, 42]
    for target, column in enumerate(Y.T):
        assert digits(shared.params[79, target], exact_window(x, column, 79, 43, ridge=1e5)) > 11
        exact = exact_window(x, column, 99, 43, weights=np.isfinite(column), ridge=ridge[99, target])
        assert digits(own.params[99, target], exact) > 11


@pytest.mark.slow
@pytest.mark.parametrize(("p", "intercept"), [(0, True), (1, False), (15, True)])
def test_other_designs(p, intercept, rng):
    X, y = rng.normal(size=(150, p)), rng.normal(size=150)
    assert_exact(fit_rolling(X, y, 43, intercept=intercept), X, y, [42, 149], 43, intercept=intercept)


def test_float32_working_precision(rng):
    x, y = timestamps(rng, 200)
    fit = fit_rolling(x, y, 43, compute_dtype="float32")
    assert fit.compute_dtype == np.float32 and fit.ok[42:].all()
    assert digits(fit.params[199], exact_window(x, y, 199, 43, floor=1.0)) > 4


def test_ragged_groups_in_any_order(rng):
    x, y = timestamps(rng, 600)
    codes = rng.choice([-1, 0, 2, 5], 600, p=[0.1, 0.6, 0.25, 0.05])
    fit = fit_rolling(x, y, 127, min_obs=3, groups=codes)
    forecast = fit.predict(x, codes, lag=1)
    assert not fit.nobs[codes < 0].any() and np.isnan(forecast[codes < 0]).all()
    for rows in (codes == 0, codes == 2, codes == 5):
        alone = fit_rolling(x[rows], y[rows], 127, min_obs=3)
        np.testing.assert_array_equal(fit.nobs[rows], alone.nobs)
        np.testing.assert_allclose(fit.params[rows], alone.params, rtol=1e-9)
        np.testing.assert_allclose(forecast[rows], alone.predict(x[rows], lag=1), rtol=1e-9)


def test_a_lag_applies_the_window_that_ended_earlier():
    fit = fit_rolling(D_X, D_Y, 3, min_obs=2)
    np.testing.assert_allclose(fit.predict(D_X), [np.nan, 3, 2.5, 13 / 3, 14 / 3])
    np.testing.assert_allclose(fit.predict(D_X, lag=1), [np.nan, np.nan, 5, 3, 16 / 3])
    np.testing.assert_allclose(fit.residuals(D_X, D_Y, lag=2), [np.nan, np.nan, np.nan, -2, 0.5])
    assert np.isnan(fit.predict(D_X, lag=10**12)).all()
    for options, message in [({"lag": -1}, "future"), ({"X": D_X[:3]}, "one row per window")]:
        with pytest.raises(ValueError, match=message):
            fit.predict(**{"X": D_X} | options)


def test_no_rows_and_no_series():
    assert fit_rolling(np.zeros((2, 0, 1)), np.zeros((2, 0)), 3).params.shape == (2, 0, 2)
    assert fit_rolling(np.zeros((0, 5, 1)), np.zeros((0, 5)), 3).params.shape == (0, 5, 2)


def test_other_lengths_and_windows_compile_nothing(rng, caplog):
    x, y = timestamps(rng, 1000)
    fit_rolling(x, y, 120)
    with jax.log_compiles():
        for n, window in [(999, 120), (950, 127), (900, 121)]:
            fit_rolling(x[:n], y[:n], window, min_obs=n // 100)
    assert not caplog.records


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"window": 0}, ValueError, "at least 1"),
        ({"window": 2.5}, TypeError, "whole number of rows"),
        ({"window": "30D"}, TypeError, "whole number of rows"),
        ({"window": 3, "min_obs": 4}, ValueError, "at most window"),
        ({"halflife": 0}, ValueError, "positive"),
        ({"halflife": np.nan}, ValueError, "positive"),
        ({"halflife": np.timedelta64(3, "D")}, TypeError, "number of rows"),
        ({"ridge": np.ones(2)}, ValueError, r"batch shape \(5,\)"),
    ],
)
def test_bad_calls_say_what_to_do(options, error, message):
    with pytest.raises(error, match=message):
        fit_rolling(D_X, D_Y, **options)
