"""The steps of the textbook method, batched and differentiable, for teaching and for checking a fit.

They are as accurate as the textbook: `solve_normal_equations(*normal_equations(design_matrix(X), y))` neither centres
nor repairs, and squares the condition number. `fit` does the same job without that loss.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq._api.result import Fit
from jaxlsq._api.selection import for_rows
from jaxlsq._api.transfers import constants_may_move
from jaxlsq._engine.derivatives.thin_products import gathered, times
from jaxlsq._engine.job import summing
from jaxlsq._engine.placement import to_jax
from jaxlsq._engine.run import run
from jaxlsq._engine.sealed import own_settings
from jaxlsq._inference.either import matmul, numpy_or_jit
from jaxlsq._input.annotations import ArrayLike, Missing, ResultArray
from jaxlsq._input.arrays import Pieces, as_array, is_jax, joined_words, known, namespace, nan_unless, result_type
from jaxlsq._input.labels import agreed_names
from jaxlsq._input.problem import Problem, as_design, prepare
from jaxlsq._input.types import Array, Centre, Model, Rows
from jaxlsq._kernels.tiles import centred
from jaxlsq._layouts.layout import State, Terms
from jaxlsq._solve.cholesky import factorise
from jaxlsq._solve.solution import Status

# The error assumed in the entries of a given Gram matrix, in epsilons. A pivot that it could explain counts as zero.
GRAM_ROUNDING = 4


@constants_may_move
def design_matrix(X: ArrayLike) -> ResultArray:
    """A = [1, X], of shape (..., n, 1 + p), for X (..., n, p) or (n,).

    >>> design_matrix([2, 3])
    array([[1., 2.],
           [1., 3.]])
    """
    (X,) = _floats(as_design(X))
    xp = namespace(X)
    return xp.pad(X, [(0, 0)] * (X.ndim - 1) + [(1, 0)], constant_values=1)


@constants_may_move
def normal_equations(
    A: ArrayLike, y: ArrayLike, *, multi_target: bool | None = None
) -> tuple[ResultArray, ResultArray]:
    """AᵀA (..., m, m) and Aᵀy (..., m), or (..., m, k) for targets y (..., n, k). Shapes follow the rules of `fit`.

    >>> normal_equations(design_matrix([0, 1, 2]), [1, 3, 5])
    (array([[3., 3.],
           [3., 5.]]), array([ 9., 13.]))
    """
    problem = prepare(A, y, multi_target=multi_target)
    gram, rhs = _normal_equations(*_floats(problem.X, problem.y))
    return gram, rhs if problem.multi_target else rhs[..., 0]


@constants_may_move
def solve_normal_equations(gram: ArrayLike, rhs: ArrayLike) -> ResultArray:
    """Solve gram·params = rhs by Cholesky, for gram (..., m, m) and rhs (..., m) or (..., m, k).

    A member whose matrix is not positive definite beyond rounding is NaN, and leaves the others as they are.

    >>> solve_normal_equations([[3, 3], [3, 5]], [9, 13]).round(12)
    array([1., 2.])
    """
    gram, rhs = _floats((as_array(gram, "gram"),), (as_array(rhs, "rhs"),))
    if gram.ndim < 2 or gram.shape[-1] != gram.shape[-2] or gram.shape[-1] == 0:
        raise ValueError(f"gram has shape {gram.shape}; it must be square, (..., m, m), as normal_equations gives it")
    matrix = rhs[..., None] if rhs.ndim == gram.ndim - 1 else rhs
    if matrix.ndim != gram.ndim or matrix.shape[-2] != gram.shape[-1] or not _match(gram.shape[:-2], matrix.shape[:-2]):
        raise ValueError(
            f"rhs has shape {rhs.shape}, but gram of shape {gram.shape} needs {gram.shape[:-1]}, or that and an axis "
            "of targets; leading axes of size 1 broadcast"
        )
    if is_jax(gram, rhs):
        params = _solve(gram, matrix)
    else:
        with own_settings(), jax.core.eval_context():
            params = np.array(_solve(jnp.asarray(gram), matrix))
    return params if matrix is rhs else params[..., 0]


@constants_may_move
def sse(
    params: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    intercept: bool = True,
    missing: Missing = "propagate",
    multi_target: bool | None = None,
) -> ResultArray:
    """Σ w·r² at any `params`, laid out like `Fit.params`, for the raw X. Their leading axes broadcast with the data's.

    >>> sse([1, 1], [0, 1, 2], [1, 2, 5]).item()
    4.0
    """
    return _objective(params, X, y, weights, groups, intercept, missing, multi_target)[0]


@constants_may_move
def sse_grad(
    params: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    intercept: bool = True,
    missing: Missing = "propagate",
    multi_target: bool | None = None,
) -> ResultArray:
    """The gradient of `sse` in `params`, in closed form: −2AᵀWr.

    >>> sse_grad([1, 1], [0, 1, 2], [1, 2, 5])
    array([-4., -8.])
    """
    return _objective(params, X, y, weights, groups, intercept, missing, multi_target)[1]


@constants_may_move
def verify(
    fit: Fit,
    X: ArrayLike,
    y: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    missing: Missing = "propagate",
) -> ResultArray:
    """How far `fit.params` is from minimising its objective on these rows: one number per fit, between 0 and 1.

    It is the largest component of the gradient, penalty included, relative to the sizes of the terms that cancel in it.
    The gradient is taken about the means, so that neither units nor offsets hide an error. A true solution gives about
    the epsilon of its type. A fit that has no parameters gives NaN. Multiply any `counts` into `weights`.

    >>> import jaxlsq
    >>> x, y = [2000, 2001, 2002, 2003], [1, 3, 2, 5]
    >>> bool(verify(jaxlsq.fit(x, y), x, y) < 1e-14), bool(verify(jaxlsq.fit(x, y), x, y[::-1]) > 0.1)
    (True, True)
    """
    if not isinstance(fit, Fit):
        raise TypeError(f"verify takes a Fit, not a {type(fit).__name__}; for plain parameters use sse_grad")
    if fit._nuisance is not None:
        raise ValueError(
            "verify needs every parameter, but this fit has effects or controls; its residuals should have weighted "
            "sums of zero with each column and within each level"
        )
    fit = for_rows(fit)
    kind = fit._kind
    if kind.rolling:
        raise ValueError("verify takes fits of stacks or groups; check a window by giving its rows to fit")
    if kind.grouped != (groups is not None):
        raise ValueError("a grouped fit needs groups=, one code per row" if kind.grouped else "this fit has no groups")
    problem = _against(fit.params, X, y, weights, groups, kind.intercept, missing, kind.multi_target)
    agreed_names(kind.names, problem.names)
    if problem.batch != fit.sse.shape[: len(problem.batch)] or len(problem.batch) != fit.sse.ndim - _own_axes(problem):
        raise ValueError(f"the rows have the batch shape {problem.batch}, but the fit has {fit.sse.shape}")
    solution = fit._solution
    fields = (fit.params, fit.ridge, solution.centre, solution.y_centre, solution.status)
    params, ridge, centre, y_centre, status = (_with_axes(field, problem) for field in fields)
    state = State(known(centre), (known(y_centre), known(params[..., int(kind.intercept) :])))
    sums = _summed(_balance, problem, state)
    return _finish(_imbalance(sums, state, params, ridge, status, intercept=kind.intercept), problem)


def _floats(*matrices: Pieces) -> list[Array]:
    """Each as one array, in the float type that `fit` would return."""
    word = result_type([piece for pieces in matrices for piece in pieces], is_jax(matrices))
    return [joined_words(pieces, word)[0].astype(word) for pieces in matrices]


def _match(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    return all(i == j or 1 in (i, j) for i, j in zip(a[::-1], b[::-1]))


@numpy_or_jit
def _normal_equations(A: Array, y: Array) -> tuple[Array, Array]:
    return matmul(A.mT, A), matmul(A.mT, y)


@numpy_or_jit
def _solve(gram: Array, rhs: Array) -> Array:
    m = gram.shape[-1]

    def inverse_factor(matrix: Array) -> tuple[Array, Array]:
        error = jnp.asarray(GRAM_ROUNDING * np.finfo(matrix.dtype).eps, matrix.dtype)
        factor = factorise(
            matrix, error, jnp.zeros(m, matrix.dtype), jnp.int32(m), Model(False, False, matrix.dtype, matrix.dtype, ())
        )
        return factor.inverse, factor.kept.all()

    T, regular = jnp.vectorize(inverse_factor, signature="(m,m)->(m,m),()")(jax.lax.stop_gradient(known(gram)))
    regular = (regular & jnp.isfinite(gram).all((-2, -1)))[..., None, None]
    # A bad member becomes the identity, so that the gradients of the others stay finite.
    gram, T = (jnp.where(regular, matrix, np.eye(m, dtype=gram.dtype)) for matrix in (gram, T))
    usable = regular & jnp.isfinite(rhs).all(-2, keepdims=True)
    params = jax.lax.custom_linear_solve(
        lambda x: matmul(gram, x), jnp.where(usable, rhs, 0), lambda _, b: matmul(T, matmul(T.mT, b)), symmetric=True
    )
    return nan_unless(usable, params)


def _against(
    params: Array, X: Any, y: Any, weights: Any, groups: Any, intercept: bool, missing: str, multi_target: bool | None
) -> Problem:
    """Check rows against parameters (..., groups, k, m), and give the rows any batch axes that those add."""
    options = {"weights": weights, "intercept": intercept, "missing": missing, "multi_target": multi_target}
    problem = prepare(X, y, **options)  # type: ignore[arg-type]
    (_, p, k), own = problem.sizes, problem.multi_target + (groups is not None)
    m, shape = p + intercept, params.shape
    if len(shape) <= own or shape[-1] != m or (problem.multi_target and shape[-2] != k):
        expected = ", ".join(["...", *["groups"] * (groups is not None), *[str(k)] * problem.multi_target, str(m)])
        order = "the intercept first, then " if intercept else ""
        raise ValueError(f"params has shape {shape}, but needs ({expected}): {order}one per column of the raw X")
    if groups is not None:
        problem = prepare(X, y, groups, num_groups=shape[-1 - own], **options)  # type: ignore[arg-type]
    if not _match(shape[: -1 - own], problem.batch):
        raise ValueError(f"params has shape {shape}, whose leading axes do not match the rows' {problem.batch}")
    batch = np.broadcast_shapes(shape[: -1 - own], problem.batch)
    arrays = jax.tree.map(lambda array: array[(None,) * (len(batch) - len(problem.batch))], problem.arrays)
    jax_result = problem.jax_result or is_jax(params)
    result = result_type([params, np.empty(0, problem.model.result)], jax_result)
    problem = problem.with_arrays(arrays)
    return problem._replace(batch=batch, model=problem.model._replace(result=result), jax_result=jax_result)


def _own_axes(problem: Problem) -> int:
    return problem.multi_target + (problem.codes is not None)


def _with_axes(field: Array, problem: Problem) -> Array:
    """A field of a fit as (*batch, groups, k, ...)."""
    groups, targets = (slice(None) if has else None for has in (problem.codes is not None, problem.multi_target))
    return field[(*[slice(None)] * len(problem.batch), groups, targets)]


def _finish(values: Array, problem: Problem) -> Array:
    """From (*batch, groups, k, ...) to the axes and the array type that the caller expects."""
    groups, targets = (slice(None) if has else 0 for has in (problem.codes is not None, problem.multi_target))
    values = values[(*[slice(None)] * len(problem.batch), groups, targets, ...)].astype(problem.model.result)
    return to_jax(values, problem.arrays) if problem.jax_result else values


def _summed(terms: Terms, problem: Problem, state: State) -> Any:
    """Sums that are to meet a state of JAX arrays go to the device of the call, not to the default one."""
    sums = run(summing(terms), problem, state)
    return to_jax(sums, (problem.arrays, state)) if is_jax(state) else sums


def _objective(params: Any, *arguments: Any) -> tuple[Array, Array]:
    params = as_array(params, "params")
    problem = _against(params, *arguments)
    params = joined_words((params,), problem.model.result)[0].astype(problem.model.result)
    params = _with_axes(params[(None,) * (len(problem.batch) + _own_axes(problem) + 1 - params.ndim)], problem)
    results = _unless_flawed(_summed(_squares, problem, State((), known(params))), params)
    return _finish(results[0], problem), _finish(results[1], problem)


def _finite_rows(tile: Rows, centre: Centre, model: Model) -> tuple[Array, Array, Array, Array]:
    """`centred` with zeros for what is invalid, which would spoil shared gradients, and a count (tiles, k) of that."""
    Z, Y, w = centred(tile, centre, model)
    flawed = ~(jnp.isfinite(Y) & (jnp.isfinite(Z).all(-1) & jnp.isfinite(w))[..., None])
    return known(Z), known(Y), known(w)[..., None], flawed.sum(1, dtype=Y.dtype)


def _squares(tile: Rows, state: State, model: Model) -> tuple[Array, Array, Array]:
    params, first = state.targets, int(model.intercept)
    origin = Centre(jnp.zeros_like(params[:, 0, first:]), jnp.zeros_like(params[..., 0]))
    X, y, w, flaws = _finite_rows(tile, origin, model)
    A = design_matrix(X) if model.intercept else X
    r = y - times(A, params)
    return (w * r * r).sum(1), -2 * gathered(w * r, A), flaws


@numpy_or_jit
def _unless_flawed(sums: tuple[Array, Array, Array], params: Array) -> tuple[Array, Array]:
    squares, gradient, flaws = sums
    valid = (flaws == 0) & namespace(params).isfinite(params).all(-1)
    return nan_unless(valid, squares), nan_unless(valid[..., None], gradient)


def _balance(tile: Rows, state: State, model: Model) -> tuple[Array, ...]:
    """With a = [1, X − centre] and r leaving out the level: Σw·r·a and Σw·a, then the same for the terms' sizes."""
    y_centre, coef = state.targets
    Z, Y, w, flaws = _finite_rows(tile, Centre(state.design[:, 0], y_centre), model)
    A, r, size = design_matrix(Z), Y - times(Z, coef), jnp.abs(Y) + times(jnp.abs(Z), jnp.abs(coef))
    gradient, bound = gathered(w * r, A), gathered(w * size, jnp.abs(A))
    totals = (jnp.broadcast_to(gathered(w, values), gradient.shape) for values in (A, jnp.abs(A)))
    return gradient, bound, *totals, flaws


@numpy_or_jit
def _imbalance(sums: Any, state: State, params: Array, ridge: Array, status: Array, *, intercept: bool) -> Array:
    xp, (gradient, bound, totals, sizes, flaws) = namespace(sums, params), sums
    centre, (y_centre, coef), weight = state.design, state.targets, xp.where(totals[..., :1] > 0, totals[..., :1], 1)
    penalty = known(ridge)[..., None] * coef
    excess, scale = gradient[..., 1:] - penalty, bound[..., 1:] + xp.abs(penalty)
    # An aliased column is known only to the rounding of its values, not of their distance from the centre.
    scale = scale + xp.isnan(params[..., int(intercept) :]) * xp.abs(centre) * bound[..., :1]
    if intercept:
        level, size = gradient[..., :1] / weight, bound[..., :1] / weight
        terms = xp.concatenate([y_centre[..., None], -known(params[..., :1]), -centre * coef], -1)
        excess = xp.concatenate([level + terms.sum(-1, keepdims=True), excess - level * totals[..., 1:]], -1)
        scale = xp.concatenate([size + xp.abs(terms).sum(-1, keepdims=True), scale + size * sizes[..., 1:]], -1)
    worst = (xp.abs(excess) / xp.where(scale > 0, scale, 1)).max(-1)
    return nan_unless((status <= Status.ILL_CONDITIONED.value) & (flaws == 0) & (totals[..., 0] > 0), worst)
