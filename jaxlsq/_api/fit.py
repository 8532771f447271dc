"""The entry points for stacks and groups."""

from jaxlsq._api.partialling.whole_call import solve_with_extras
from jaxlsq._api.result import Fit, make_fit
from jaxlsq._api.transfers import constants_may_move
from jaxlsq._engine.solving import solve
from jaxlsq._inference import sandwich
from jaxlsq._inference.covariance import Covariance, name_of
from jaxlsq._input.annotations import ArrayLike, Codes, DTypeLike, Missing
from jaxlsq._input.problem import Problem, prepare


@constants_may_move
def fit(
    X: ArrayLike,
    y: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    counts: ArrayLike | None = None,
    absorb: Codes | None = None,
    controls: ArrayLike | None = None,
    ridge: ArrayLike = 0.0,
    intercept: bool = True,
    missing: Missing = "propagate",
    cov: Covariance = "classical",
    multi_target: bool | None = None,
    compute_dtype: DTypeLike | None = None,
) -> Fit:
    """Fit y ≈ β₀ + Xβ for every member of a stack, minimising Σ w·r² + ridge·‖β‖².

    Args:
        X: (..., n, p), or (n,) for one column. Leading axes of size 1 broadcast.
        y: (..., n), or (..., n, k) for k targets on one design.
        weights: precision weights (..., n) or (..., n, k). A row of weight 0 does not exist, whatever it holds.
        counts: how many times each row occurs, (..., n). Every result is that of the rows repeated.
        absorb: the integer codes (..., n) of a factor, or a tuple of them. Each fit gets an effect per level, which
            `params` leaves out. A negative code is a missing value.
        controls: columns (n, c) or (..., n, c) that every fit includes. `params` leaves out these and the intercept.
        ridge: the penalty, a scalar or an array with every batch axis. It applies to the columns of X alone.
        intercept: whether to fit β₀.
        missing: "propagate" makes a fit with a NaN invalid; "drop" leaves the row out, per fit and per target.
        cov: the covariance behind errors and tests: "classical", "HC0" to "HC3", a `Cluster` or a `HAC`.
        multi_target: whether the last axis of y is targets. Needed only when X and y have the same shape.
        compute_dtype: the working precision; by default float64, and float32 on TPU.

    Returns:
        A `Fit` of NumPy arrays for NumPy input, else of JAX arrays. A bad member gets a status and never raises.

    >>> fit([0, 1, 2, 3, 4], [1, 3, 2, 5, 4]).params
    array([1.4, 0.8])
    """
    problem = prepare(
        X, y, weights=weights, ridge=ridge, intercept=intercept, missing=missing, multi_target=multi_target,
        compute_dtype=compute_dtype, cluster_axes=getattr(cov, "axes", ()),
        absorb=absorb, controls=controls, counts=counts,
    )  # fmt: skip
    return _fit(problem, cov)


@constants_may_move
def fit_groups(
    X: ArrayLike,
    y: ArrayLike,
    groups: ArrayLike,
    *,
    num_groups: int | None = None,
    weights: ArrayLike | None = None,
    counts: ArrayLike | None = None,
    absorb: Codes | None = None,
    controls: ArrayLike | None = None,
    ridge: ArrayLike = 0.0,
    intercept: bool = True,
    missing: Missing = "propagate",
    cov: Covariance = "classical",
    multi_target: bool | None = None,
    compute_dtype: DTypeLike | None = None,
) -> Fit:
    """Fit one regression per group of long data, X (N, p) and y (N,) or (N, k).

    Args:
        groups: an integer code per row, in any order. A negative code is no group.
        num_groups: the size of the result; by default the largest code plus one. Needed under `jit`.

    The other options are those of `fit`.

    >>> fit_groups([0, 0, 1, 1], [1, 0, 3, 5], [0, 1, 0, 1]).coef
    array([[2.],
           [5.]])
    """
    if groups is None:
        raise TypeError("groups is None; give an integer code per row, or call fit for a single regression")
    problem = prepare(
        X, y, groups, num_groups=num_groups, weights=weights, ridge=ridge, intercept=intercept, missing=missing,
        multi_target=multi_target, compute_dtype=compute_dtype, cluster_axes=getattr(cov, "axes", ()),
        absorb=absorb, controls=controls, counts=counts,
    )  # fmt: skip
    return _fit(problem, cov)


def _fit(problem: Problem, cov: Covariance) -> Fit:
    labels = () if (name := name_of(cov)) == "classical" else sandwich.check(problem, cov)
    if problem.extras.given:
        return make_fit(problem, *solve_with_extras(problem, cov, labels), cov=name, also=labels)
    solution = solve(problem)
    robust = None if name == "classical" else sandwich.sandwich(problem, solution, cov, labels, sandwich.Context())
    return make_fit(problem, solution, robust, cov=name, also=labels)
