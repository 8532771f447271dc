"""`fit_groups`: ragged groups from long data."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlsq import Status, fit, fit_groups
from tests.oracle import D_X, D_Y
from tests.problems import STATIC, assert_same_fits, healthy, in_float64, jit_fit_groups, plain_params


@pytest.fixture
def solve(variant):
    """`fit_groups` through the host edge, and traced."""
    return in_float64(variant(fit_groups, static_argnames=("num_groups", *STATIC)))


def test_bad_groups_get_a_status_and_leave_the_others_untouched(solve):
    X = np.r_[D_X, 7, [2] * 5, 0, 1, D_X, np.nan]
    y = np.r_[D_Y, 9, D_Y, 1, 3, D_Y * [1, 1, np.nan, 1, 1], np.inf]
    codes = np.repeat([0, 1, 2, 3, 5, -1], [5, 1, 5, 2, 5, 1])
    result = solve(X, y, codes, num_groups=7)
    assert [Status(status).name for status in result.status] == [
        "OK", "RANK_DEFICIENT", "RANK_DEFICIENT", "OK", "TOO_FEW_ROWS", "INVALID_INPUT", "TOO_FEW_ROWS",
    ]  # fmt: skip
    np.testing.assert_allclose(result.params[:4], [[1.4, 0.8], [9, np.nan], [3, np.nan], [1, 2]])
    np.testing.assert_allclose(result.sse[:4], [3.6, 0, 10, 0])
    assert np.isnan(result.params[4:]).all()
    assert result.nobs.tolist() == [5, 1, 5, 2, 0, 5, 0]
    assert result.df_resid[:4].tolist() == [3, 0, 4, 0]


@pytest.mark.slow
@pytest.mark.parametrize("order", ["sorted", "reversed", "shuffled"])
def test_one_group_may_hold_half_the_rows(solve, order, rng):
    codes = np.repeat(np.arange(-2, 200), np.r_[rng.integers(6, 40, 100), 4500, rng.integers(6, 40, 101)])
    codes = {"sorted": codes, "reversed": codes[::-1], "shuffled": rng.permutation(codes)}[order]
    X, y = healthy(rng, len(codes), 3)
    result = solve(X, y, codes, num_groups=200)
    assert result.ok.all()
    np.testing.assert_array_equal(result.nobs, np.bincount(codes[codes >= 0]))
    expected = [plain_params(X[codes == group], y[codes == group]) for group in range(200)]
    np.testing.assert_allclose(result.params, expected, atol=1e-11)


@pytest.mark.slow
@pytest.mark.parametrize("per_target", [False, True])
def test_targets_weights_ridge_and_missing_rows(solve, per_target, rng):
    X, y = healthy(rng, 90, 3, targets=2)
    codes, k = rng.permutation(90) % 4, 2 if per_target else 1
    weights, ridge = rng.random((90, k)), rng.random((4, k))
    X[5, 1], y[9, 1] = np.nan, np.nan if per_target else 0
    result = solve(X, y, codes, num_groups=4, weights=weights, ridge=ridge, missing="drop")
    assert result.params.shape == (4, 2, 4)
    for group, target in np.ndindex(4, 2):
        rows = (codes == group) & ~np.isnan(X.sum(1) + y[:, target])
        expected = plain_params(X[rows], y[rows, target], weights[rows, target % k], ridge[group, target % k])
        np.testing.assert_allclose(result.params[group, target], expected, atol=1e-12)
        assert (result.nobs[group, target], result.ridge[group, target]) == (rows.sum(), ridge[group, target % k])


@pytest.mark.slow
def test_only_the_target_that_needs_it_is_repaired(solve, rng):
    X, y = healthy(rng, 90, 3, targets=2)
    codes = rng.permutation(90) % 4
    y[codes == 2, 1] = X[codes == 2].sum(1) + 1e-9 * y[codes == 2, 1]
    result = solve(X, y, codes, num_groups=4)
    for group in range(4):
        alone = fit(X[codes == group], y[codes == group])
        assert_same_fits(alone, result, group)
        np.testing.assert_allclose(result.sse[group], alone.sse, rtol=1e-8)


def test_no_columns_give_group_means(solve):
    result = solve(np.zeros((5, 0)), D_Y, np.array([1, 0, 1, 0, 1]), num_groups=2)
    np.testing.assert_allclose(result.params, [[4], [7 / 3]])


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint8, np.int32, np.uint64])
@pytest.mark.parametrize("codes", [[0] * 5 + [1] * 5, [0, 1] * 5], ids=["sorted", "interleaved"])
def test_codes_of_any_integer_type(codes, dtype):
    codes = np.array(codes)
    X, y = np.empty(10), np.empty(10)
    for group in range(2):
        X[codes == group], y[codes == group] = D_X, D_Y * (1 + group)
    result = fit_groups(X, y, codes.astype(dtype), num_groups=300)
    np.testing.assert_allclose(result.params[:2], [[1.4, 0.8], [2.8, 1.6]])
    assert result.nobs.sum() == 10


@pytest.mark.slow
def test_masked_and_hugely_negative_codes_are_no_group():
    X, y = np.append(D_X, 9), np.append(D_Y, 99)
    for codes in (np.ma.array([0] * 6, mask=[0] * 5 + [1]), np.array([0] * 5 + [-(2**32)])):
        np.testing.assert_allclose(fit_groups(X, y, codes).params, [[1.4, 0.8]])
        traced = jax.jit(lambda X, y, codes=codes: fit_groups(X, y, codes).params)(X, y)
        np.testing.assert_allclose(traced, [[1.4, 0.8]], rtol=1e-6)


def test_a_traced_code_past_num_groups_is_no_group(float64):
    codes = jnp.array([0] * 5 + [1, 7, 2**32])
    result = jit_fit_groups(np.r_[D_X, 7, 8, 9], np.r_[D_Y, 0, 0, 0], codes, num_groups=1)
    np.testing.assert_allclose(result.params, [[1.4, 0.8]])


def test_num_groups_defaults_to_the_largest_code_plus_one():
    assert fit_groups(D_X, D_Y, [3] * 5).nobs.tolist() == [0, 0, 0, 5]
    assert fit_groups(D_X, D_Y, [-1] * 5).params.shape == (0, 2)
    assert fit_groups([], [], []).params.shape == (0, 2)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [0, 5])
def test_groups_without_any_rows(solve, rows):
    result = solve(D_X[:rows], D_Y[:rows], np.full(rows, -1), num_groups=2)
    assert result.status.tolist() == [Status.TOO_FEW_ROWS] * 2


@pytest.mark.slow
def test_more_groups_than_a_block_holds(solve, engine, rng):
    groups, block = 3001, 4096
    engine.use(block=block)
    slopes, order = rng.normal(size=groups), rng.permutation(5 * groups)
    codes = np.arange(groups).repeat(5)
    X, y = np.tile(D_X, groups), np.outer(slopes, D_Y).ravel()
    result = solve(X[order], y[order], codes[order], num_groups=groups)
    assert result.params.size > block and max(engine.host_blocks, default=0) < len(y) / 4
    np.testing.assert_allclose(result.params, np.outer(slopes, [1.4, 0.8]), rtol=1e-11)
