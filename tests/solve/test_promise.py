"""No fit is both OK and wrong, and every reasonable one is OK."""

import functools

import numpy as np
import pytest

from jaxlsq import Status, fit
from tests.oracle import D_X, D_Y, digits, exact_fit
from tests.problems import ROUTES, HardStack, solve_by

pytestmark = pytest.mark.optimised

PROMISED_DIGITS = {"float64": 11, "float32": 6}
# (fits, n, p). Each takes its own code: one scalar kernel, fits as lanes, one matrix per fit, panels, tiles.
NARROW, MIDDLING, WIDE, PANELS, LONG = (240, 24, 3), (24, 32, 10), (12, 48, 14), (4, 64, 40), (12, 1100, 3)

hard_stack = functools.cache(HardStack)


def check_promise(stack, result, promised, floor=0.01, sse_error=1e-9, noise=1e-15):
    assert result.ok[stack.reasonable].all()
    assert (result.status <= Status.ILL_CONDITIONED).all()
    assert not (result.sse < 0).any()
    for member, correct, exact in stack.promised(result, floor):
        assert correct >= promised, f"member {member}"
        weights = stack.options["weights"][member] if "weights" in stack.options else 1
        rounding = np.sum(weights * (noise * stack.y[member].astype(float)) ** 2)
        assert abs(result.sse[member] - exact.sse) <= sse_error * exact.sse + rounding, f"member {member}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "dtype", "weighted", "route"),
    [
        *((NARROW, "float64", False, route) for route in ROUTES),
        *((NARROW, "float32", False, route) for route in ROUTES),
        (NARROW, "float64", True, "stack"),
        (NARROW, "float64", True, "jit-groups"),
        (MIDDLING, "float32", False, "jit-stack"),
        (WIDE, "float64", False, "jit-groups"),
        (WIDE, "float32", True, "stack"),
        (PANELS, "float64", True, "stack"),
        (LONG, "float64", False, "stack"),
    ],
    ids=str,
)
def test_no_fit_is_ok_and_wrong(shape, dtype, weighted, route):
    stack = hard_stack(*shape, dtype, weighted)
    result = solve_by(route, stack.X, stack.y, **stack.options)
    assert result.params.dtype == dtype
    check_promise(stack, result, PROMISED_DIGITS[dtype], sse_error=1e-9 if dtype == "float64" else 1e-6)


def test_the_promise_holds_without_an_intercept():
    stack = HardStack(*NARROW, "float64", weighted=False, intercept=False)
    stack.reasonable &= np.arange(len(stack.y)) < 60
    check_promise(stack, solve_by("stack", stack.X, stack.y, **stack.options), 11)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "dtype", "weighted", "route"),
    [
        (NARROW, "float64", True, "stack"),
        (NARROW, "float32", False, "jit-groups"),
        (WIDE, "float32", False, "stack"),
    ],
    ids=str,
)
def test_float32_working_precision_keeps_its_own_promise(shape, dtype, weighted, route):
    stack = HardStack(*shape, dtype, weighted, like="float32")
    result = solve_by(route, stack.X, stack.y, compute_dtype="float32", **stack.options)
    assert (result.compute_dtype, result.params.dtype) == (np.float32, dtype)
    check_promise(stack, result, 4, floor=1.0, sse_error=2e-3, noise=1e-7)


@pytest.mark.parametrize(("x_scale", "y_scale"), [(1, 1e-60), (1e-60, 1), (1, 1e60), (1e60, 1), (1e-30, 1e30)])
def test_data_beyond_the_range_of_float32_is_never_passed_as_accurate(x_scale, y_scale):
    X, y = D_X * x_scale, D_Y * y_scale
    result = fit(X, y, compute_dtype="float32")
    assert result.status >= Status.ILL_CONDITIONED or digits(result.params, exact_fit(X, y, floor=1)) >= 4


@pytest.mark.parametrize(("x_scale", "y_scale"), [(1e150, 1e150), (1e-170, 1e-170), (1e200, 1), (1e-200, 1)])
def test_squares_beyond_the_range_of_float64_are_rescaled(x_scale, y_scale):
    result = fit(D_X * x_scale, D_Y * y_scale)
    assert result.ok
    np.testing.assert_allclose(result.params, [1.4 * y_scale, 0.8 * y_scale / x_scale], rtol=1e-13)
    np.testing.assert_allclose(result.r2, 0.64, rtol=1e-13)


def test_a_coefficient_that_the_result_cannot_hold_is_not_ok():
    for scale in (1e-30, 1e30):
        assert fit(np.float32(D_X * scale), np.float32(D_Y / scale)).status == Status.ILL_CONDITIONED


def test_ridge_sse_survives_coefficients_whose_squares_underflow():
    np.testing.assert_allclose(fit(D_X * 1e100, D_Y * 1e-100, ridge=1e201).sse, 5.2e-200, rtol=1e-10)


@pytest.mark.parametrize("weights", [None, D_Y / 7], ids=["plain", "weighted"])
def test_a_constant_target_has_a_slope_of_exactly_zero(weights):
    result = fit(D_X, np.full(5, 0.1), weights=weights)
    assert result.ok
    assert (result.intercept, result.coef[0], result.sse) == (0.1, 0, 0)
    assert np.isnan(result.r2)
