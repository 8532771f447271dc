import jax
import numpy as np
import pytest
from sklearn.linear_model import RidgeCV

from jaxlsq import Status, fit, ridge_cv
from tests.oracle import D_X, D_Y, digits, exact_fit
from tests.problems import compilations

PENALTIES = np.logspace(-2, 3, 6)


def refitted_errors(X, y, w, penalties):
    """The leave-one-out error by its definition."""
    A = np.c_[np.ones(len(y)), X - X[0]]
    weighted = A.T * (w * (1 - np.eye(len(y))))[:, None]
    penalty = np.multiply.outer(penalties, np.diag(np.arange(A.shape[1]) > 0))[:, None]
    params = np.linalg.solve(weighted @ A + penalty, weighted @ y[:, None])[..., 0]
    return (y - (A * params).sum(-1)) ** 2 @ w


@pytest.mark.slow
@pytest.mark.parametrize(("p", "k", "intercept"), [(4, 3, True), (4, 9, False), (30, 9, True)])
def test_equals_scikit_learn(rng, p, k, intercept):
    X, w = rng.normal(size=(7, 20, p)) + 1, rng.uniform(0.5, 2, (7, 20))
    y = X @ (rng.normal(size=(7, p, k)) * np.logspace(-1, 0.5, k)) + rng.normal(size=(7, 20, k))
    chosen = ridge_cv(X, y, PENALTIES, weights=w, intercept=intercept)
    assert len(np.unique(chosen.ridge)) > 2
    for i in range(len(X)):
        peer = RidgeCV(PENALTIES, fit_intercept=intercept, alpha_per_target=True).fit(X[i], y[i], w[i])
        np.testing.assert_array_equal(chosen.ridge[i], peer.alpha_)
        np.testing.assert_allclose(chosen.coef[i], peer.coef_, rtol=1e-8, atol=1e-11)
        np.testing.assert_allclose(chosen.predict(X)[i], peer.predict(X[i]), rtol=1e-8, atol=1e-11)
        Z = np.sqrt(w[i, :, None]) * (X[i] - intercept * np.average(X[i], 0, w[i]))
        squares = np.linalg.svdvals(Z)[:, None] ** 2
        np.testing.assert_allclose(chosen.df_resid[i], 20 - intercept - (squares / (squares + peer.alpha_)).sum(0))


def test_zero_among_the_penalties():
    """The leave-one-out errors are 133.6 and 114.0."""
    x = [2, 3, 4, 7, 2, 6]
    assert ridge_cv(np.c_[x, x], [0, 6, 3, 2, 7, 8], [0, 10]).ridge == 10


def refitted_error(X, y, penalty):
    """The same in exact arithmetic, which no penalty is too small for. Zero stands for its limit."""
    fits = (exact_fit(np.delete(X, i, 0), np.delete(y, i), ridge=penalty or 1e-60).params for i in range(len(y)))
    return sum((value - params[0] - row @ params[1:]) ** 2 for params, row, value in zip(fits, X, y))


@pytest.mark.slow
@pytest.mark.parametrize(("p", "compute_dtype"), [(4, "float64"), (4, "float32"), (12, "float64")])
def test_zero_and_tiny_penalties_on_singular_designs(rng, p, compute_dtype):
    X, penalties = rng.integers(-9, 10, (6, 2, 8, p)).astype(float), [0, 1e-20, 3, 300]
    X[0, ..., 3] = X[0, ..., 1]
    X[1, ..., :3] = np.arange(8)[:, None] % 3 == np.arange(3)  # a dummy trap
    X[2, ..., 0] = 5
    X[3] = X[3, ..., :2] @ rng.integers(-3, 4, (2, p))
    X[4, ..., 2] = np.arange(8) == 3  # a row of leverage 1
    X[5, :, 1] = X[5, :, 0]
    X, noise = X.reshape(12, 8, p), np.tile([0.1, 20], 6)[:, None]
    y = X[..., 1] + X[..., 3] + noise * rng.normal(size=(12, 8))
    chosen = ridge_cv(X, y, penalties, compute_dtype=compute_dtype).ridge
    assert chosen.min() < 1 < chosen.max()
    for member in range(12):
        errors = {penalty: refitted_error(X[member], y[member], penalty) for penalty in penalties}
        assert errors[min(penalties, key=lambda penalty: abs(penalty - chosen[member]))] < 1.001 * min(errors.values())
    assert chosen[8] > 0  # without a penalty, the other rows say nothing about that one


def test_a_sum_rounded_to_float32_is_aliased_without_a_penalty(rng):
    a, b, noise = rng.normal(size=(3, 40, 12)).astype(np.float32)
    X, y = np.stack([a, b, a + b], -1), a - b + noise
    errors = [
        [refitted_errors(X[i, :, :p].astype(float), y[i], np.ones(12), [ridge])[0] for p, ridge in [(2, 0), (3, 5)]]
        for i in range(len(X))
    ]
    assert ridge_cv(X, y, [0, 5]).ridge.tolist() == (5 * np.argmin(errors, 1)).tolist()


def test_chosen_and_plain_ridge_agree():
    weights = [1, 2, 1, 3, 1]
    for result in (ridge_cv(D_X, D_Y, [2.0], weights=weights), fit(D_X, D_Y, weights=weights, ridge=2.0)):
        np.testing.assert_allclose(result.params, [1.857143, 0.773109], atol=1e-6)


def test_choice_survives_timestamps_and_duplicates(rng):
    for _ in range(5):
        X, w = rng.normal(size=(20, 4)), rng.uniform(0.5, 2, 20)
        y = X.sum(1) + 2 * rng.normal(size=20)
        X[:, 0], X[:, 3] = 1.7e18 + 1e12 * X[:, 0], X[:, 2]
        best = PENALTIES[refitted_errors(X, y, w, PENALTIES).argmin()]
        assert ridge_cv(X, y, PENALTIES, weights=w).ridge == best


@pytest.mark.slow
@pytest.mark.parametrize("p", [4, 30])
def test_missing_rows_do_not_exist(rng, p):
    X, y = rng.normal(size=(20, p)), rng.normal(size=(20, 3))
    y += X[:, :3] * [0, 1, 5]
    y[:4, 1], y[:, 2] = np.nan, np.nan
    chosen = ridge_cv(X, y, PENALTIES, missing="drop")
    peer = RidgeCV(PENALTIES).fit(X[4:], y[4:, 1])
    np.testing.assert_allclose(chosen.params[1], np.append(peer.intercept_, peer.coef_), rtol=1e-8)
    assert chosen.status.tolist() == [Status.OK, Status.OK, Status.TOO_FEW_ROWS]


@pytest.mark.parametrize("penalties", [[], 1.0, [1.0, -1.0], [np.nan], np.ma.masked_equal([1.0, 2.0], 2)])
def test_bad_penalties(penalties):
    with pytest.raises(ValueError, match="penalties must be"):
        ridge_cv(D_X, D_Y, penalties)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "promised", "intercept"), [(np.float64, 11, True), (np.float64, 11, False), (np.float32, 6, True)]
)
def test_dual_form_keeps_the_promise(rng, dtype, promised, intercept):
    X, y, w = rng.normal(size=(6, 6, 14)), rng.normal(size=(6, 6)), rng.uniform(0.5, 2, (6, 6))
    X[1, 1] = X[1, 0]  # a repeated row makes ZZᵀ singular
    X[2] += 2000
    X[3] = X[3, :, :2] @ rng.normal(size=(2, 14))
    X[4, :, 0] *= 1e3
    X[5, :2], w[5, :2] = np.nan, 0
    X, y, w = (array.astype(dtype) for array in (X, y, w))
    for ridge in (dtype(1e-7), dtype(3)):
        result = fit(X, y, weights=w, ridge=ridge, intercept=intercept)
        assert result.ok.all()
        for i in range(len(X)):
            exact = exact_fit(X[i], y[i], w[i], ridge, intercept)
            assert digits(result.params[i], exact) >= promised
            np.testing.assert_allclose(result.sse[i], exact.sse, rtol=1e-6)


def test_dual_form_with_a_traced_zero(rng):
    X, y = rng.normal(size=(2, 5, 1000)), rng.normal(size=(2, 5))
    result = jax.jit(lambda ridge: fit(X, y, ridge=ridge))(np.array([0.0, 1.0]))
    assert result.status.tolist() == [Status.RANK_DEFICIENT, Status.OK]
    assert np.isnan(result.coef[0]).all() and np.isnan(result.predict(X)[0]).all()
    Z = X[1] - X[1].mean(0)
    np.testing.assert_allclose(result.coef[1], Z.T @ np.linalg.solve(Z @ Z.T + np.eye(5), y[1]), atol=1e-8)


def test_nearby_sizes_compile_nothing(rng):
    X, y, w = rng.normal(size=(7, 20, 30)), rng.normal(size=(7, 20, 9)), np.ones((7, 20))
    ridge_cv(X, y, PENALTIES, weights=w)
    with compilations() as later:
        chosen = ridge_cv(X[:6, :17], y[:6, :17], PENALTIES, weights=w[:6, :17])
    assert not later
    peer = RidgeCV(PENALTIES, alpha_per_target=True).fit(X[5, :17], y[5, :17])
    np.testing.assert_allclose(chosen.coef[5], peer.coef_, rtol=1e-8, atol=1e-11)


def test_a_penalty_of_zero_is_never_chosen_for_more_columns_than_rows(rng):
    X = rng.normal(size=(7, 20, 30))
    result = ridge_cv(X, X @ rng.normal(size=(30, 9)), np.append(0, PENALTIES[1:]), weights=np.ones((7, 20)))
    assert result.ok.all() and (result.ridge > 0).all()


@pytest.mark.slow
def test_many_blocks_at_once(engine, rng):
    """The host's workers diagonalise at the same time, which must not deadlock XLA's threads."""
    engine.use()
    X = rng.normal(size=(3000, 100, 8))
    y = X[..., 0] * np.linspace(0, 1, len(X))[:, None] + rng.normal(size=X.shape[:2])
    penalties = [0.1, 30, 1e4]
    expected = [RidgeCV(penalties).fit(X[i], y[i]).alpha_ for i in range(0, len(X), 300)]
    assert ridge_cv(X, y, penalties).ridge[::300].tolist() == expected
    assert len(set(expected)) > 1 and max(engine.host_blocks) < y.size / 2
