import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlsq import Status, moments
from tests.oracle import D_X, D_Y, digits, exact_fit
from tests.problems import compilations


def regression(rng, n=120, offset=1.7e9):
    X = rng.normal(size=(n, 2)) + np.array([offset, 0])
    X[:, 0] += 60 * np.arange(n)
    return X, 3 + 1e-3 * (X[:, 0] - offset) - X[:, 1] + rng.normal(size=n)


def in_parts(X, y, size=30, **options):
    return [moments(X[i : i + size], y[i : i + size], **options) for i in range(0, len(y), size)]


def test_parts_merge_in_any_order_and_keep_the_digits_of_timestamps(rng):
    X, y = regression(rng)
    a, b, c, d = in_parts(X, y)
    exact = exact_fit(X, y)
    for merged in (sum([a, b, c, d]), (d + a) + (c + b), c + (a + (d + b))):
        fit = merged.solve()
        assert type(fit.params) is np.ndarray and fit.ok and fit.nobs == 120
        assert digits(fit.params, exact) > 12
        np.testing.assert_allclose(fit.sse, exact.sse, rtol=1e-11)


def test_integer_nanoseconds_are_never_rounded(rng):
    t = 1_700_000_000_000_000_000 + np.sort(rng.integers(0, 5000, 120))
    y = 1e-3 * (t - t[0]) + rng.normal(size=120)
    fit = sum(in_parts(t, y)).solve()
    assert fit.ok and digits(fit.params, exact_fit(t, y)) > 11


def test_ridge_and_intercept_are_chosen_at_the_solve():
    merged = moments(D_X[:2], D_Y[:2]) + moments(D_X[2:], D_Y[2:])
    np.testing.assert_allclose(merged.solve(ridge=10.0).params, [2.2, 0.4])
    origin = merged.solve(intercept=False)
    np.testing.assert_allclose([*origin.params, origin.r2], [1.266667, 0.875152], atol=1e-6)


def test_empty_parts_change_no_bit(rng):
    X, y = regression(rng, 30)
    part = moments(X, y)
    for empty in (moments(X[:0], y[:0]), moments(X * np.nan, y, weights=0 * y), jax.tree.map(np.zeros_like, part)):
        assert empty.solve().status == Status.TOO_FEW_ROWS
        np.testing.assert_array_equal((empty + part + empty).solve().params, part.solve().params)


def test_statuses_without_a_second_read(rng):
    x, noise, dummy = rng.normal(size=120), rng.normal(size=120), (np.arange(120) % 3 == 0) * 1.0
    designs = {
        "duplicate": ((x, 0.3 * x), noise, Status.RANK_DEFICIENT),
        "dummy trap": ((dummy, 1 - dummy), noise, Status.RANK_DEFICIENT),
        "constant": ((x, np.full(120, 0.1)), noise, Status.RANK_DEFICIENT),
        "exact": ((x, noise), 1 + 2 * x, Status.OK),
        "constant y": ((x, noise), np.full(120, 0.1), Status.OK),
        "collinear": ((x, x + 1e-5 * noise), x + dummy, Status.ILL_CONDITIONED),
        "infinite": ((x, np.where(dummy, np.inf, 0)), noise, Status.INVALID_INPUT),
    }
    X = np.stack([np.stack(columns, -1) for columns, _, _ in designs.values()])
    y, w = np.stack([target for _, target, _ in designs.values()]), rng.uniform(1, 2, 120)
    fit = sum(moments(X[:, i : i + 30], y[:, i : i + 30], weights=w[i : i + 30]) for i in range(0, 120, 30)).solve()
    assert dict(zip(designs, fit.status)) == {name: status for name, (_, _, status) in designs.items()}
    for i in range(3):
        np.testing.assert_allclose(fit.params[i], [*exact_fit(X[i, :, 0], y[i], w).params, np.nan], rtol=1e-11)
    np.testing.assert_allclose(fit.params[3:5], [[1, 2, 0], [0.1, 0, 0]], atol=1e-13)


def test_no_merged_fit_is_both_ok_and_wrong(rng):
    X = rng.normal(size=(60, 120, 2))
    X[..., 1] = X[..., 0] + X[..., 1] * np.logspace(0, -7, 60)[:, None]
    X[::3, [0, 15]] *= 1e4
    X = (X + 10.0 ** rng.integers(0, 7, (60, 1, 2))) * 10.0 ** rng.integers(-60, 60, (60, 1, 2))
    y = (X / X.std(1, keepdims=True)).sum(-1) + rng.normal(size=(60, 120))
    fit = sum(moments(X[:, i : i + 30], y[:, i : i + 30]) for i in range(0, 120, 30)).solve()
    assert 10 < fit.ok.sum() < 50
    assert min(digits(fit.params[i], exact_fit(X[i], y[i])) for i in np.flatnonzero(fit.ok)) > 9


def test_groups_pad_move_and_stay_apart(rng):
    X, y = regression(rng)
    codes = np.concatenate([rng.integers(0, 2, 60), rng.integers(-1, 4, 60)])
    y[np.flatnonzero(codes == 1)[0]] = np.nan
    merged = moments(X[:60], y[:60], codes[:60]) + moments(X[60:], y[60:], codes[60:])
    fit = merged.solve()
    assert fit.status.tolist() == [Status.OK, Status.INVALID_INPUT, Status.OK, Status.OK]
    assert min(digits(fit.params[g], exact_fit(X[codes == g], y[codes == g])) for g in (0, 2, 3)) > 11

    with compilations() as again:
        moved = (merged.regroup([4, -1, 0, 2], 6) + merged.regroup([-1] * 4, 9)).solve()
    assert not again
    np.testing.assert_array_equal(moved.params[[4, 0, 2]], fit.params[[0, 2, 3]])
    assert moved.nobs[[1, 3, 5, 8]].tolist() == [0] * 4


def test_targets_with_their_own_rows_and_penalties(rng):
    X, y = regression(rng, 60)
    Y, codes = np.stack([y, y**2, -y], -1), np.arange(60) % 2
    Y[40, 1] = np.nan
    merged = moments(X[:30], Y[:30], codes[:30]) + moments(X[30:], Y[30:], codes[30:], missing="drop")
    fit = merged.solve(ridge=np.array([[0.0, 1.0, 2.0]]))
    assert fit.nobs.tolist() == [[30, 29, 30], [30, 30, 30]]
    for target in range(3):
        used = (codes == 0) & ~np.isnan(Y[:, target])
        assert digits(fit.params[0, target], exact_fit(X[used], Y[used, target], ridge=target)) > 11


def test_counts_pass_32_bits_and_pickles_are_plain():
    merged = moments(D_X, D_Y)
    for _ in range(31):
        merged += merged
    stored = pickle.dumps(merged)
    fit = pickle.loads(stored).solve()
    assert fit.nobs == 5 * 2**31 and b"State" not in stored
    np.testing.assert_allclose(fit.params, [1.4, 0.8])


def test_wide_parts_and_the_mean(rng):
    X, y = rng.normal(size=(60, 18)), rng.normal(size=60)
    expected = np.linalg.lstsq(np.c_[np.ones(60), X], y)[0]
    np.testing.assert_allclose(sum(in_parts(X, y)).solve().params, expected, atol=1e-11)
    np.testing.assert_allclose(sum(in_parts(X[:, :0], y)).solve().params, [y.mean()])


def test_float32_working_precision(rng):
    X, y = regression(rng)
    fit = sum(in_parts(X, y, compute_dtype="float32")).solve()
    assert fit.ok and fit.compute_dtype == np.float32
    assert digits(fit.params, exact_fit(X, y, floor=1.0)) > 4


def test_scan_carry_keeps_float64_sums_with_x64_off(rng):
    X = (2000 + rng.normal(size=(3000, 2))).astype(np.float32) * np.float32([1, 1e17])
    y = (X[:, 0] + rng.normal(size=3000)).astype(np.float32)

    @jax.jit
    def streamed(start, X, y):
        return jax.lax.scan(lambda total, rows: (total + moments(*rows), None), start, (X, y))[0]

    fit = streamed(moments(np.zeros((0, 2)), np.zeros(0)), X.reshape(1000, 3, 2), y.reshape(1000, 3)).solve()
    assert isinstance(fit.params, jax.Array) and fit.params.dtype == np.float32 and fit.ok
    assert digits(fit.params, exact_fit(X, y)) > 6


def test_vmapped_parts_sum_along_their_axis(rng):
    X, y = regression(rng, 150, offset=0)
    stacked = jax.vmap(moments)(jnp.asarray(X).reshape(5, 30, 2), jnp.asarray(y).reshape(5, 30))
    np.testing.assert_allclose(stacked.sum(0).solve().params, exact_fit(X, y).params, rtol=1e-4)


@pytest.mark.slow
def test_derivatives_through_a_scan_beside_bad_groups(rng, float64):
    X, y, w = rng.normal(size=(2, 12, 1)) + 5, rng.normal(size=(2, 12)), rng.uniform(1, 2, (2, 12))
    codes = np.array([0] * 11 + [1])
    y[0, -1] = np.nan

    def merged(X, y, w, ridge, scanned=False):
        def step(total, rows):
            return total + moments(*rows[:2], codes, num_groups=3, weights=rows[2]), None

        total = moments(np.zeros(0), [], [], num_groups=3)
        if scanned:
            total = jax.lax.scan(step, total, (X, y, w))[0]
        else:
            total = step(step(total, (X[0], y[0], w[0]))[0], (X[1], y[1], w[1]))[0]
        fit = total.solve(ridge)
        return (fit.params[0] ** 2).sum() + fit.sse[0] + fit.r2[0] + fit.df_resid[0]

    def by_hand(X, y, w, ridge):
        A, y, w = jnp.c_[jnp.ones(22), X[:, :11].ravel()], y[:, :11].ravel(), w[:, :11].ravel()
        hat = jnp.linalg.solve(A.T * w @ A + jnp.diag(jnp.array([0, ridge])), A.T * w)
        sse = w @ (y - A @ hat @ y) ** 2
        return ((hat @ y) ** 2).sum() + sse + 1 - sse / (w @ (y - w @ y / w.sum()) ** 2) + 22 - jnp.trace(hat @ A)

    point, direction = (X, y, w, 0.5), (np.cos(X), np.cos(w), np.sin(w), 1.0)

    def two_orders(loss):
        return jax.tree.leaves(jax.jit(lambda: jax.jvp(jax.grad(loss, (0, 1, 2, 3)), point, direction))())

    scanned = jax.jit(jax.grad(lambda *point: merged(*point, scanned=True), (0, 1, 2, 3)))(*point)
    for found, expected in zip([*two_orders(merged), *scanned], 2 * two_orders(by_hand)):
        np.testing.assert_allclose(found, expected, rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m + moments(np.zeros((0, 2)), [], []), "columns=1.*columns=2"),
        (lambda m: m + moments([], []), "only the number of groups"),
        (lambda m: m + moments([], [], [], compute_dtype="float32"), "same compute_dtype"),
        (lambda m: m.regroup([1, 1], 3), "several groups to position 1"),
        (lambda m: m.regroup([0, 3], 3), "code 3"),
        (lambda m: m.regroup([0], 3), "each of 2 groups"),
        (lambda m: m.solve(ridge=-1.0), "not negative"),
        (lambda m: m.sum(0), "leading axes"),
        (lambda m: moments([], [], num_groups=2), "groups is None"),
    ],
)
def test_bad_calls_say_what_to_do(call, message):
    with pytest.raises(ValueError, match=message):
        call(moments([], [], [], num_groups=2))
