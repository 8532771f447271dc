"""Data that ruins plain normal equations: offsets, scales, outliers, long sums and near-perfect fits."""

import json
from fractions import Fraction

import numpy as np
import pytest

from jaxlsq import fit, fit_groups
from tests.oracle import digits, exact_fit
from tests.problems import ROUTES, solve_by

pytestmark = pytest.mark.optimised

N = 24
# As in the other tests of the solver, whose compiled code these then share.
FITS = 240
NIST = ["Norris", "Pontius", "NoInt1", "NoInt2", "Filip", "Longley", *(f"Wampler{i}" for i in range(1, 6))]


@pytest.mark.parametrize("name", NIST)
def test_nist_certified_values(name, reference_data):
    problem = json.loads((reference_data / "nist/nist.json").read_text())[name]
    X, y = np.array(problem["x"], float).T, np.array(problem["y"], float)
    if problem["degree"]:
        X = X ** np.arange(1, problem["degree"] + 1)
    result = fit(X, y, intercept=problem["intercept"])
    assert result.ok
    # Rounding Filip's powers to float64 already moves its exact solution in the eighth digit.
    tolerance = 1e-7 if name == "Filip" else 1e-13
    np.testing.assert_allclose(result.params, np.array(problem["coef"], float), rtol=tolerance)
    np.testing.assert_allclose(result.r2, float(problem["r2"]), rtol=100 * tolerance)
    spread = np.sqrt(result.sse / result.df_resid)
    np.testing.assert_allclose(spread, float(problem["residual_sd"]), rtol=100 * tolerance, atol=1e-13)


def everyday_problems(rng, dtype):
    """Name: (X, y), each with three columns."""
    Z, noise = rng.normal(size=(N, 3)), rng.normal(size=N)
    y, steps, first_row = Z.sum(1) + noise, np.arange(N), np.arange(N) == 0
    years = 1990.0 + steps
    problems = {
        "years": (np.c_[years, Z[:, 1:]], y + 0.3 * steps),
        "years squared": (np.c_[years, years**2, Z[:, 2]], y + 0.01 * steps**2),
        "Unix seconds": (np.c_[1.7e9 + 3600 * steps, Z[:, 1:]], y + steps),
        "Unix nanoseconds": (np.c_[1.7e18 + 3.6e12 * steps, Z[:, 1:]], y + steps),
        "scales": (Z * [1e9, 1, 1e-9], y),
        "y near 1e9": (Z, 1e9 + 1000 * y),
        "x outlier first": (Z + np.outer(first_row, [1e9, 0, 0]), y),
        "y outlier first": (Z, y + 1e9 * first_row),
        "outliers first and last": (Z + np.outer(first_row | first_row[::-1], [1e6, 0, 0]), y),
        "line through the origin": (Z + 1000, (Z + 1000).sum(1)),
    }
    return {name: (X.astype(dtype), y.astype(dtype)) for name, (X, y) in problems.items()}


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "promised"), [("float64", 11), ("float32", 6)])
@pytest.mark.parametrize("route", ROUTES)
def test_everyday_offsets_keep_the_promise(route, dtype, promised, rng):
    problems = everyday_problems(rng, dtype)
    X, y = map(np.array, zip(*problems.values()))
    result = solve_by(route, np.resize(X, (FITS, N, 3)), np.resize(y, (FITS, N)))
    for member, (name, problem) in enumerate(problems.items()):
        assert result.ok[member], name
        assert digits(result.params[member], exact_fit(*problem)) >= promised, name


@pytest.mark.parametrize("step", [1, 10**6, 10**15])
@pytest.mark.parametrize("route", ["stack", "groups"])
def test_integer_nanoseconds_are_not_rounded(route, step, rng):
    times = 1_700_000_000 * 10**9 + step * np.arange(N) + rng.integers(0, 3, (2, N))
    y = 10**18 + 3 * (times - times.min()) + rng.integers(0, 9, (2, N))
    result = solve_by(route, times[..., None], y)
    assert result.ok.all()
    for member in range(2):
        assert digits(result.params[member], exact_fit(times[member], y[member])) >= 11


@pytest.mark.slow
@pytest.mark.parametrize("route", ROUTES)
def test_sse_keeps_its_digits_when_r2_is_nearly_one(route, rng):
    X = rng.normal(size=(FITS, N, 3)) + 10
    y = X.sum(-1) + 1.7e-7 * rng.normal(size=(FITS, N))
    result = solve_by(route, X, y)
    assert (1 - result.r2 < 1e-13).all()
    np.testing.assert_allclose(result.sse[:10], [exact_fit(X[i], y[i]).sse for i in range(10)], rtol=1e-9)


def test_sse_of_a_perfect_fit_is_not_negative(rng):
    X = rng.integers(-9, 9, (FITS, N, 3)).astype(float)
    result = fit(X, X @ [1, -2, 3] + 4)
    assert result.ok.all()
    assert ((result.sse >= 0) & (result.sse < 1e-28)).all()
    assert (result.r2 == 1).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("route", "compute_dtype", "promised", "floor"),
    [("groups", None, 6, 0.01), ("jit-stack", None, 6, 0.01), ("jit-stack", "float32", 4, 1)],
)
def test_ten_million_float32_rows(route, compute_dtype, promised, floor, rng):
    # Repeating rows leaves the exact solution as it is, and makes the roundings of a sum all lean one way.
    x = np.float32(2000 + 10 * rng.random(125))
    y = np.float32(0.3 * x + rng.normal(size=125))
    result = solve_by(route, np.tile(x[:, None], (1, 80_000, 1)), np.tile(y, (1, 80_000)), compute_dtype=compute_dtype)
    assert result.ok
    assert (result.nobs, result.params.dtype) == (10**7, np.float32)
    assert digits(result.params, exact_fit(x, y, floor=floor)) >= promised


@pytest.mark.slow
@pytest.mark.parametrize(
    ("route", "compute_dtype", "promised", "floor"), [("jit-stack", None, 11, 0.01), ("stack", "float32", 4, 1)]
)
def test_long_fits_of_periodic_few_valued_data(route, compute_dtype, promised, floor, rng):
    period, repeats = 8, 4000
    X = 0.1 * rng.integers(0, 4, (40, period, 1)) + 10.0 ** rng.uniform(-4, 0, (40, 1, 2)) * rng.random((40, period, 2))
    y = 0.1 * rng.integers(0, 4, (40, period)) + X.sum(-1)
    result = solve_by(route, np.tile(X, (1, repeats, 1)), np.tile(y, repeats), compute_dtype=compute_dtype)
    assert result.ok.all()
    for member in range(len(X)):
        assert digits(result.params[member], exact_fit(X[member], y[member], floor=floor)) >= promised


@pytest.mark.parametrize("compute_dtype", [None, "float32"])
def test_sums_of_one_float32_group_do_not_drift(compute_dtype):
    y = np.full(10**6, 0.1, np.float32)
    X, codes = np.zeros((len(y), 0), np.float32), np.zeros(len(y), int)
    assert fit_groups(X, y, codes, compute_dtype=compute_dtype).intercept[0] == y[0]
    # With a centre of 0.3 the sums are not zero.
    y[[0, -1]] = 0.3
    mean = (Fraction(float(y[1])) * (len(y) - 2) + 2 * Fraction(float(y[0]))) / len(y)
    tolerance = 1e-6 if compute_dtype is None else 1e-4
    np.testing.assert_allclose(fit_groups(X, y, codes, compute_dtype=compute_dtype).intercept, float(mean), tolerance)
