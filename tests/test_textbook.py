import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxlsq import design_matrix, fit, fit_groups, normal_equations, solve_normal_equations, sse, sse_grad, verify
from tests.derivatives import check_gradient
from tests.inference.references import noisy
from tests.oracle import D_X, D_Y


def by_the_book(X, y):
    return solve_normal_equations(*normal_equations(design_matrix(X), y))


def test_five_points_stay_float64():
    gram, rhs = normal_equations(design_matrix(range(5)), D_Y)
    assert gram.tolist() == [[5, 10], [10, 30]] and rhs.tolist() == [15, 38]
    params = solve_normal_equations(gram, rhs)
    assert type(params) is np.ndarray
    assert_allclose(params, [1.4, 0.8], rtol=1e-14)
    assert_allclose(sse(params, D_X, D_Y), 3.6, rtol=1e-14)
    assert_allclose(sse_grad([0, 0], D_X, D_Y), -2 * rhs)
    assert_allclose(sse([[0, 0], [1, 1], [np.nan, 1]], D_X, D_Y), [55, 4, np.nan])
    assert_allclose(sse([1], D_X, D_Y, intercept=False), 9)
    assert sse([1, 1], D_X[:0], D_Y[:0]) == 0


def test_a_singular_member_is_nan_and_spoils_no_gradient(rng, float64):
    X, y, _ = noisy(rng, 20, 30, 2, targets=2)
    X[1:, :, 1] = X[1:, :, 0] * rng.normal(size=(19, 1))
    params = by_the_book(X, y)
    assert_allclose(params[0], np.linalg.lstsq(np.c_[np.ones(30), X[0]], y[0])[0], rtol=1e-10)
    assert np.isnan(params[1:]).all()

    def loss(X, y):
        return (by_the_book(X, y)[0] ** 2).sum()

    check_gradient(loss, X, y)


def test_sse_grad_is_the_gradient_of_sse(rng, float64):
    X, y, w = noisy(rng, 60, 2, targets=2)
    codes, params = rng.permutation(60) % 4 - 1, rng.normal(size=(3, 2, 3))
    w[:4], X[:4], y[4:9, 1] = 0, np.inf, np.nan
    options = {"weights": w, "groups": codes, "missing": "drop", "multi_target": True}
    squares = np.nan_to_num(
        w[4:, None] * (y[4:] - np.einsum("nkm,nm->nk", params[codes[4:]], design_matrix(X[4:]))) ** 2
    )
    assert_allclose(sse(params, X, y, **options), [squares[codes[4:] == group].sum(0) for group in range(3)])

    def total(params):
        return sse(params, X, y, **options).sum()

    assert_allclose(sse_grad(params, X, y, **options), jax.jit(jax.grad(total))(params), rtol=1e-12)
    check_gradient(total, params)


def test_a_nan_member_spoils_no_shared_gradient(rng):
    X, y = (array.astype(np.float32) for array in noisy(rng, 2, 30, 2)[:2])
    X[1, 0, 0], params = np.nan, np.ones(3, np.float32)
    assert np.isnan(sse(params, X, y)).tolist() == [False, True]
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        found = jax.jit(jax.grad(lambda params, X: jnp.nansum(sse(params, X, y))))(params, X)
    assert_allclose(found, sse_grad(params, X, y)[0], rtol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "offset", "unit", "ridge"),
    [
        (np.float64, 0, 1, 0.0), (np.float64, 1.7e9, 1, 0.0), (np.float64, 2000, 1e-100, 0.0),
        (np.float64, 2000, 1, 9.0), (np.float32, 2000, 1, 0.0), (np.float32, 2000, 1e15, 0.0),
    ],
)  # fmt: skip
def test_verify_tells_a_solution_from_a_near_miss(rng, dtype, offset, unit, ridge):
    X, y, _ = noisy(rng, 2, 30, 2)
    moved, y, tilted = ((X + offset) * unit).astype(dtype), y.astype(dtype), (y + X[..., 0] - 2).astype(dtype)
    result = fit(moved, y, ridge=ridge)
    found = verify(result, moved, y)
    assert found.dtype == dtype and found.shape == (2,) and (found < 10 * np.finfo(dtype).eps).all()
    assert (verify(result, moved, tilted) > 0.01).all()
    assert (verify(result, moved, y + dtype(1 + offset)) > 0.01).all()


def test_verify_on_groups_of_every_status(rng, float64):
    X, y, w = noisy(rng, 60, 2)
    codes = np.r_[np.arange(59) % 3, 3]
    X[codes == 1, 1], X[codes == 2, 1], y[0] = 0.1, X[codes == 2, 0] * 0.3 + 1e6, np.nan
    options = {"weights": w, "groups": codes, "missing": "drop"}
    result = fit_groups(X, y, num_groups=5, **options)
    assert result.rank.tolist() == [3, 2, 2, 1, 0]
    for found in (verify(result, X, y, **options), jax.jit(lambda *data: verify(*data, **options))(result, X, y)):
        assert (found[:4] < 1e-14).all() and np.isnan(found[4])
    assert verify(result, X, y, groups=codes, missing="drop")[0] > 1e-3


def test_verify_targets_without_an_intercept(rng):
    X, y, _ = noisy(rng, 30, 2, targets=2)
    result = fit(X, y, intercept=False, multi_target=True)
    assert (verify(result, X, y) < 1e-15).all() and (verify(result, X, y[:, ::-1]) > 0.01).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sse([1], D_X, D_Y), "intercept first"),
        (lambda: sse([1, 1], D_X, D_Y, groups=[0] * 5), "groups, 2"),
        (lambda: sse(np.ones((3, 2)), np.ones((2, 5, 1)), np.ones((2, 5))), "leading axes"),
        (lambda: solve_normal_equations(np.ones((3, 2)), np.ones(3)), "square"),
        (lambda: solve_normal_equations(np.eye(2), np.ones(3)), "needs"),
        (lambda: verify(np.ones(2), D_X, D_Y), "takes a Fit"),
        (lambda: verify(fit(D_X, D_Y), np.ones((2, 5, 1)), np.ones((2, 5))), "batch shape"),
        (lambda: verify(fit(D_X, D_Y), D_X, D_Y, groups=[0] * 5), "no groups"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
