"""Panels that are weakly connected, disconnected, offset, degenerate or spoilt."""

import itertools

import jax
import numpy as np
import pytest

from jaxlsq import Status, fit, fit_groups
from jaxlsq._solve import effects
from tests.extras.explicit import assert_same, explicit, panel
from tests.oracle import D_X, D_Y, exact_fit


def chain(rng, firms):
    """Each worker links a firm to the next, and to no other."""
    worker = np.arange(firms - 1).repeat(4)
    firm = worker + np.tile([0, 0, 1, 1], firms - 1)
    drift = rng.normal(size=firms).cumsum()[firm] + rng.normal(size=firms)[worker]
    X = rng.normal(size=(len(firm), 2)) + drift[:, None]
    return X, X @ [1, -2] + 5 * drift + rng.normal(size=len(firm)), (worker, firm)


def test_a_chain_of_firms_converges(rng):
    X, y, factors = chain(rng, 3000)
    found = fit(X, y, absorb=factors)
    # Its links form a tree, so the effects fit the mean of every pair of a worker and a firm.
    within = [(values[::2] - values[1::2]) / 2**0.5 for values in (X, y)]
    params, (sse,), *_ = np.linalg.lstsq(*within)
    assert found.ok and found.rank == 2 * 2999 + 2
    np.testing.assert_allclose([*found.params, found.sse], [*params, sse], 1e-10)


def test_a_fit_that_has_not_converged_is_not_ok_and_spoils_no_other(rng, monkeypatch, engine):
    monkeypatch.setattr(effects, "MAX_STEPS", 40)
    engine.use(block=(1 << 20) + 1)  # a plan of its own, so that no other test gets this program
    (X, y, factors), easy = chain(rng, 300), panel(rng, 100)
    both = tuple(map(np.concatenate, zip(factors, easy.absorb)))
    found = fit_groups(np.vstack([X, easy.X]), np.r_[y, easy.y], np.repeat([0, 1], [len(y), 100]), absorb=both)
    assert found.status[0] == Status.ILL_CONDITIONED
    assert_same(found[1], explicit(easy.X, easy.y, absorb=easy.absorb))


def test_islands_have_exact_degrees_of_freedom_and_no_prediction_across_them(rng):
    data, island = panel(rng, 300), rng.integers(0, 4, 300)
    factors = tuple(codes + 100 * island for codes in data.absorb)
    factors[0][:3], factors[1][2] = [900, 901, 902], 903  # singletons, the last in both factors
    found = fit(data.X, data.y, absorb=factors, weights=data.weights)
    assert_same(found, explicit(data.X, data.y, data.weights, absorb=factors))
    fitted = found.predict(np.zeros((4, 2)), absorb=([2, 2, 3, -1], [5, 105, 5, 5]))
    assert np.isnan(fitted).tolist() == [False, True, True, True]


def test_three_factors_never_claim_too_many_degrees_of_freedom(rng):
    data = panel(rng, 400, levels=(8, 8))
    born, year = (codes // 3 for codes in data.absorb)
    for third, spare in [(year - born + 8, 1), (year // 2, 0)]:  # age, period and cohort share a trend
        found, expected = (f(data.X, data.y, absorb=(born, year, third)) for f in (fit, explicit))
        assert found.ok and found.df_resid == expected.df_resid - spare
        np.testing.assert_allclose(found.params, expected.params, 1e-9)


def test_the_effects_are_the_coefficients_of_dummies(rng):
    data = panel(rng, 200)
    first, second = map(np.unique, data.absorb)
    A = np.column_stack([data.absorb[0][:, None] == first, data.absorb[1][:, None] == second[1:], data.X])
    params, found = np.linalg.lstsq(A, data.y)[0], fit(data.X, data.y, absorb=data.absorb)
    np.testing.assert_allclose(found.effects([*first, 1]), [*params[: len(first)], np.nan], 1e-9)
    np.testing.assert_allclose(found.effects(second, factor=1), [0, *params[len(first) : -2]], 1e-9)
    assert np.isnan(found.intercept)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("factors", [1, 2])
def test_what_the_effects_explain_is_aliased(rng, dtype, factors):
    data = panel(rng, 400, levels=(20, 6)[:factors])
    constant = sum(1000 * np.sin(codes) for codes in data.absorb) + 1990
    X = np.column_stack([data.X[:, 0], constant, data.X[:, 0] / 3 + constant, data.X[:, 1]]).astype(dtype)
    found = fit(X, data.y, absorb=data.absorb)
    expected = explicit(X[:, [0, 3]].astype(float), data.y, absorb=data.absorb)
    assert found.status == Status.RANK_DEFICIENT and found.df_resid == expected.df_resid
    np.testing.assert_allclose(found.params, [expected.params[0], np.nan, np.nan, expected.params[1]], 1e-9)
    np.testing.assert_allclose(found.stderr[[0, 3]], expected.stderr, 1e-9)


@pytest.mark.parametrize("shared", [False, True])
def test_a_redundant_control_changes_nothing(rng, shared):
    data = panel(rng, 3, 80)
    Z = data.controls[0] if shared else data.controls
    found = fit(data.X, data.y, controls=np.concatenate([Z, Z[..., :1] - Z[..., 1:], 0 * Z + 7], -1))
    assert_same(found[0], explicit(data.X[0], data.y[0], controls=data.controls[0]))


@pytest.mark.optimised
def test_timestamps_and_large_effects_keep_nine_digits(rng):
    first, second = rng.integers(0, 5, 60), rng.integers(0, 3, 60)
    nanoseconds = 1_700_000_000 * 10**9 + first * 10**15 + rng.integers(0, 1000, 60)
    y = 1e8 * first + 1e3 * second + nanoseconds % 1000 / 100 + rng.normal(size=60)
    dummies = np.column_stack([first[:, None] == np.arange(1, 5), second[:, None] == np.arange(1, 3)])
    exact, found = exact_fit(np.column_stack([dummies, nanoseconds]), y), fit(nanoseconds, y, absorb=(first, second))
    assert found.ok
    np.testing.assert_allclose([*found.params, *found.stderr], [exact.params[-1], exact.stderr[-1]], 1e-9)


@pytest.mark.parametrize("scale", [1e-200, 1e-100, 1e100, 1e200])
def test_any_units_are_right_or_not_ok(rng, scale):
    data = panel(rng, 100)
    found = fit(data.X * [scale, 1], data.y, absorb=data.absorb)
    assert found.status == (Status.OK if 1e-150 < scale < 1e150 else Status.ILL_CONDITIONED)
    if found.ok:
        np.testing.assert_allclose(found.params * [scale, 1], explicit(data.X, data.y, absorb=data.absorb).params, 1e-9)


def test_a_response_that_the_effects_explain_is_fitted_exactly(rng):
    data = panel(rng, 100)
    found = fit(data.X, np.sin(data.absorb[0]) + data.absorb[1] / 7, absorb=data.absorb)
    assert found.ok and found.sse == 0 and not found.params.any() and found.r2 == 1 and np.isnan(found.within_r2)


def test_the_effects_alone_are_a_model(rng):
    data = panel(rng, 100)
    assert_same(fit(data.X[:, :0], data.y, absorb=data.absorb), explicit(data.X[:, :0], data.y, absorb=data.absorb))


def test_no_bad_member_hurts_another(rng):
    data = panel(rng, 10, 80)
    data.counts, data.weights[6] = data.counts + 1.0, 0
    data.X[0, 3, 1], data.y[1, 5], data.controls[2, 0, 0], data.weights[3, 2] = np.nan, np.inf, np.nan, -1
    data.counts[4, 7], data.counts[5, 7], data.absorb[1][7, 9], data.counts[8, 0] = -1, 1.5, -1, 1e17
    options = {name: getattr(data, name) for name in ("absorb", "controls", "counts", "weights")}
    found = fit(data.X, data.y, **options, cov="HC1")
    invalid, empty = Status.INVALID_INPUT, Status.TOO_FEW_ROWS
    assert found.status.tolist() == [*[invalid] * 6, empty, invalid, invalid, Status.OK]
    assert np.isnan(found.params[:9]).all() and np.isnan(found.effects([2])[:9]).all()
    last = {"absorb": [codes[9] for codes in data.absorb], "controls": data.controls[9], "kind": "HC1"}
    assert_same(found[9], explicit(data.X[9], data.y[9], data.weights[9], data.counts[9].astype(int), **last))


@pytest.mark.parametrize(("batch", "n"), [((), 0), ((0,), 6), ((2,), 0)])
def test_no_rows_or_no_fits(batch, n):
    codes = np.zeros(n, int)
    found = fit(np.zeros((*batch, n, 2)), np.zeros((*batch, n)), absorb=(codes, codes), controls=codes, counts=codes)
    assert found.params.shape == (*batch, 2) and (found.status == Status.TOO_FEW_ROWS).all()
    assert np.isnan(found.effects([0])).all()


def test_counts_may_stand_for_billions_of_rows():
    found = fit([0, 1, 2], [1, 3, 2], counts=[4 * 10**9] * 3)
    assert found.nobs == 12 * 10**9
    np.testing.assert_allclose(found.stderr[1], (1.5 / 2 / (12e9 - 2)) ** 0.5, 1e-12)


def test_the_small_data_set_with_counts():
    found = [fit(D_X, D_Y, counts=[1, 2, 1, 3, 1], cov=kind) for kind in ("classical", "HC1", "HC3")]
    expected = [[1.601942, 0.893204], [0.673924, 0.272307], [0.541145, 0.259139], [0.750951, 0.366240]]
    np.testing.assert_allclose([found[0].params, *(one.stderr for one in found)], expected, atol=5e-7)


@pytest.mark.slow
def test_traced_codes_of_a_large_panel_need_no_sort_or_room_per_row(rng, float64):
    """Sparse codes take the other branch of each choice."""
    data = panel(rng, 1 << 18, levels=(500, 7))
    traced = jax.jit(lambda factors: fit(data.X, data.y, absorb=factors))
    for first in (data.absorb[0], rng.integers(0, 50_000, 1 << 18) * 999):
        factors = first, data.absorb[1]
        found, expected = traced(factors), fit(data.X, data.y, absorb=factors)
        assert_same(found, expected)
        np.testing.assert_allclose(found.effects(first[:9]), expected.effects(first[:9]), 1e-9)


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize("how", ["absorb", "controls"])
def test_a_fit_that_is_ok_keeps_its_promise_however_collinear(rng, how):
    verdicts = set()
    for gap, size in itertools.product([1, 1e-3, 1e-5, 1e-7, 1e-10], [1, 1e3, 1e6]):
        first, second = rng.integers(0, 5, 50), rng.integers(0, 3, 50)
        dummies = np.column_stack([first[:, None] == np.arange(1, 5), second[:, None] == np.arange(1, 3)])
        X = rng.normal(size=(50, 1)) + gap * rng.normal(size=(50, 2)) + size * dummies @ rng.normal(size=(6, 2))
        y = X @ [1, 2] + rng.normal(size=50)
        options = {"absorb": (first, second)} if how == "absorb" else {"controls": dummies}
        found, exact = fit(np.stack([X, X]), y[None], **options)[0], exact_fit(np.column_stack([dummies, X]), y)
        verdicts.add(bool(found.ok))
        if found.ok:
            np.testing.assert_allclose([*found.params, found.sse], [*exact.params[-2:], exact.sse], 1e-8)
    assert verdicts == {True, False}
