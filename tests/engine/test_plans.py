"""The plans for accelerators, run on this device through the public functions, against float64 NumPy.

The data is float32 and x64 is off, as is usual there. A GPU works in float64, and a TPU in float32.
"""

import functools
from typing import NamedTuple

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxlsq import HAC, Cluster, Status, fit, fit_groups, fit_rolling, moments, ridge_cv
from tests.problems import healthy, plain_params

WORK = {"gpu": "float64", "tpu": "float32"}
# What the promise allows to a result in float32, for parameters of about 1.
TOLERANCE = {"gpu": 1e-6, "tpu": 1e-4}
LONG = 3_000_000


class Platform(NamedTuple):
    name: str

    def check(self, actual, expected, looser=1):
        assert_allclose(actual, expected, looser * TOLERANCE[self.name], looser * TOLERANCE[self.name])


@pytest.fixture(params=WORK)
def platform(request, engine):
    engine.use(request.param)
    return Platform(request.param)


# A long sum is a danger to float32 alone, and the plans differ in nothing else.
on_tpu = pytest.mark.parametrize("platform", ["tpu"], indirect=True)


class Reference:
    """One healthy fit by the textbook's formulas."""

    def __init__(self, X, y):
        self.A = np.column_stack([np.ones(len(y)), X])
        self.bread = np.linalg.inv(self.A.T @ self.A)
        self.params = self.bread @ (y @ self.A)
        self.residuals = y - self.A @ self.params
        self.sse = self.residuals @ self.residuals

    def stderr(self, scores):
        return np.sqrt(np.diag(self.bread @ (scores.T @ scores) @ self.bread))

    @property
    def scores(self):
        return self.A * self.residuals[:, None]


@functools.cache
def long_rows():
    """Rounding errors are one-sided for a column with few values, so a long chain of additions shows."""
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(3, 1, LONG), rng.integers(2, size=LONG) * 0.7]).astype(np.float32)
    y = (1 + X @ [2, -1] + rng.normal(size=LONG)).astype(np.float32)
    return X, y, Reference(X, y)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("platform", "variant", "layout", "p"),
    [
        ("gpu", "with_jit", "stack", 3), ("gpu", "with_jit", "groups", 3), ("gpu", "without_jit", "groups", 3),
        ("tpu", "with_jit", "stack", 3), ("tpu", "with_jit", "groups", 18), ("tpu", "without_jit", "stack", 3),
    ],
    indirect=["platform", "variant"],
)  # fmt: skip
def test_troubled_fits_of_hundreds_of_rows(platform, variant, layout, p, rng):
    X, y = healthy(rng, 6, 700, p, dtype=np.float32)
    X[1, :, 2] = X[1, :, 0] + 2e-3 * X[1, :, 2]
    X[2, :, -1] = X[2, :, 0]
    X[3, :, 0] += 2000
    y[4, 9] = np.nan
    if layout == "stack":
        result = variant(fit)(X, y)
    else:
        order = rng.permutation(y.size)
        grouped = variant(functools.partial(fit_groups, num_groups=6))
        result = grouped(X.reshape(-1, p)[order], y.ravel()[order], order // 700)
    assert result.compute_dtype == WORK[platform.name]
    assert result.status.tolist() == [0, 0, Status.RANK_DEFICIENT, 0, Status.INVALID_INPUT, 0]
    params = np.asarray(result.params)
    for member in (0, 1, 3, 5):
        platform.check(params[member], plain_params(X[member], y[member]))
    platform.check(params[2], np.append(plain_params(X[2, :, :-1], y[2]), np.nan))
    platform.check(result.sse[0], Reference(X[0], y[0]).sse, 10)


@pytest.mark.slow
def test_the_other_entry_points_on_hundreds_of_rows(platform, rng):
    X, y = healthy(rng, 300, 1, dtype=np.float32)
    ids, penalties, expected = np.arange(300) // 10, np.array([1e4, 0.5, 100]), Reference(X, y)

    @jax.jit
    def everything(X, y):
        merged = moments(X[:150], y[:150]) + moments(X[150:], y[150:])
        errors = [fit(X, y, cov=cov).stderr for cov in (Cluster(ids), HAC(0))]
        return merged.solve().params, fit_rolling(X, y, 50).params, ridge_cv(X, y, penalties).params, errors

    merged, windows, ridge, (clustered, white) = everything(X, y)
    platform.check(merged, expected.params)
    platform.check(windows[49:], [plain_params(X[end - 50 : end], y[end - 50 : end]) for end in range(50, 301)])
    platform.check(ridge, plain_params(X, y, ridge=0.5))
    by_cluster = expected.stderr(expected.scores.reshape(30, 10, 2).sum(1)) * np.sqrt(30 / 29 * 299 / 298)
    assert_allclose([clustered, white], [by_cluster, expected.stderr(expected.scores)], rtol=1e-4)


@pytest.mark.slow
def test_one_fit_of_millions_of_rows(platform, variant):
    X, y, expected = long_rows()
    result = variant(functools.partial(fit, cov="HC0"))(X, y)
    assert result.ok and result.nobs == LONG
    platform.check(result.params, expected.params)
    platform.check(result.sse, expected.sse, 10)
    assert_allclose(result.stderr, expected.stderr(expected.scores), rtol=1e-4)


def test_moments_of_millions_of_rows(engine, variant):
    """Float32 working precision, chosen on a GPU."""
    engine.use("gpu")
    X, y, expected = long_rows()
    result = variant(lambda X, y: moments(X, y, compute_dtype="float32").solve())(X, y)
    assert result.ok and result.compute_dtype == "float32"
    assert_allclose(result.params, expected.params, rtol=1e-4)


@pytest.mark.slow
@on_tpu
def test_one_long_group_among_many_short_ones(platform, variant):
    """The tiles suit the short groups, so the long one has very many."""
    X, y, _ = long_rows()
    codes = np.maximum(np.arange(LONG, dtype=np.int32) - 2_000_000, 0) // 20
    result = variant(functools.partial(fit_groups, num_groups=50_000, cov="HC0"))(X, y, codes)
    expected = Reference(X[codes == 0], y[codes == 0])
    assert result.ok[0] and result.nobs.sum() == LONG
    platform.check(result.params[0], expected.params)
    platform.check(result.params[-1], plain_params(X[-20:], y[-20:]))
    assert_allclose(result.stderr[0], expected.stderr(expected.scores), rtol=1e-4)


@on_tpu
def test_gradient_of_a_repaired_fit_of_millions_of_rows(platform):
    X, y, _ = long_rows()
    X = np.column_stack([X[:, 0], X[:, 0] + np.float32(0.05) * X[:, 1]])
    expected = Reference(X, y)

    def slope(y):
        result = fit(X, y)
        return result.coef[1], result

    gradient, result = jax.jit(jax.grad(slope, has_aux=True))(y)
    assert result.ok
    platform.check(result.params, expected.params)
    exact = expected.A @ expected.bread[2]
    assert_allclose(gradient, exact, atol=1e-3 * np.abs(exact).max())


@pytest.mark.slow
@on_tpu
def test_ridge_cv_and_windows_of_a_million_rows(platform):
    X, y = (array[:1_000_000] for array in long_rows()[:2])
    X, expected = X[:, :1] + 2000, Reference(X[:, :1] + 2000, y)
    for result in (ridge_cv(X, y, [1e6, 1.0, 1e5]), jax.tree.map(lambda leaf: leaf[-1], fit_rolling(X, y))):
        assert result.ok
        platform.check(result.params, expected.params)


def test_more_rows_than_float32_counts_in_many_steps(engine, variant):
    engine.use("tpu", block=1 << 13)
    n = 2**24 + 3
    y = np.full(n, 0.1, np.float32)
    y[::3] = 0.7
    result = variant(lambda y: moments(y[:, None][:, :0], y).solve())(y)
    assert result.ok and result.nobs == n
    assert_allclose([*result.params, result.sse], [y.mean(dtype=float), n * y.var(dtype=float)], rtol=1e-5)


@on_tpu
def test_a_long_chain_of_merges(platform):
    X, y = (array[:1_000_000] for array in long_rows()[:2])

    @jax.jit
    def streamed(X, y):
        parts = moments(X.reshape(-1, 10, 2), y.reshape(-1, 10))
        nothing = jax.tree.map(lambda leaf: 0 * leaf[0], parts)
        return jax.lax.scan(lambda total, part: (total + part, None), nothing, parts)[0].solve()

    result, expected = streamed(X, y), Reference(X, y)
    assert result.ok
    assert_allclose([*result.params, result.sse], [*expected.params, expected.sse], rtol=1e-5)
