"""Linear hypotheses: contrasts one at a time, and the joint Wald test."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlsq._engine.devices import with_auto_axes
from jaxlsq._inference.distributions import f_tail
from jaxlsq._inference.either import matmul, norm, numpy_or_jit
from jaxlsq._inference.elimination import inverse_form, orthonormalise
from jaxlsq._inference.estimates import reach_of, t_statistic, two_sided
from jaxlsq._inference.fitted import Fitted
from jaxlsq._inference.span import in_span
from jaxlsq._inference.uncertainty import Uncertainty, resolution, uncertainty
from jaxlsq._input import text
from jaxlsq._input.annotations import ResultArray
from jaxlsq._input.arrays import as_array, is_jax, is_traced, joined_words, known, namespace, nan_unless, result_type
from jaxlsq._input.types import Array, Words
from jaxlsq._input.words import minus
from jaxlsq._solve.solution import Status


class Contrast(NamedTuple):
    """c·params and its t test against zero. Each field has the batch shape, then one entry per row of a matrix c."""

    estimate: ResultArray
    stderr: ResultArray
    tvalue: ResultArray
    pvalue: ResultArray

    def __repr__(self) -> str:
        return _as_table(self)


class FTest(NamedTuple):
    """A joint Wald test. Each field has the batch shape."""

    statistic: ResultArray
    pvalue: ResultArray
    df_num: ResultArray
    df_denom: ResultArray

    def __repr__(self) -> str:
        return _as_table(self)


def _as_table(test: Contrast | FTest) -> str:
    name = type(test).__name__
    readable = (np.ndarray, np.generic, jax.Array)
    if is_traced(test) or not all(
        isinstance(field, readable) and getattr(field, "is_fully_addressable", True) for field in test
    ):
        return f"{name}({', '.join(f'{field}={value!r}' for field, value in test._asdict().items())})"
    fields = dict(zip(test._fields, np.broadcast_arrays(*jax.device_get(tuple(test)))))
    shape = np.shape(test[0])
    places = list(itertools.islice(np.ndindex(shape), text.MAX_LINES))
    columns = [["", *(", ".join(map(str, place)) for place in places)]] * bool(shape)
    for field, values in fields.items():
        columns.append(
            [field, *((text.count if "df" in field else text.number)(float(values[at])) or "nan" for at in places)]
        )
    left = math.prod(shape) - len(places)
    return "\n".join(
        [f"{name}, of shape {shape}" if shape else name, *text.table_lines(columns), *[f"… {left:,} more"] * (left > 0)]
    )


def contrast(fit: Fitted, c: Any) -> Contrast:
    c = _coefficients(fit, c, "c")
    return _each_fit(_contrast, fit, c.reshape(-1, c.shape[-1]), single=c.ndim == 1)


def contrast_report(fit: Fitted, C: np.ndarray, value: np.ndarray, tail: Array) -> tuple[Array, ...]:
    """For a NumPy fit: the fields of `Contrast` for C·params − value, and then its lower and upper limits."""
    found = _contrast(fit, _as_words(fit, C), _as_words(fit, value), single=False)
    reach = reach_of(found.stderr, uncertainty(fit).df, tail)
    return *found, found.estimate - reach, found.estimate + reach


def f_test(fit: Fitted, R: Any, value: Any, optional: np.ndarray | None = None) -> FTest:
    """An `optional` row of R is that of one parameter, and is left out where that is aliased."""
    m, slopes = fit.params.shape[-1], R is None
    R = np.eye(m, dtype=np.float32)[int(fit._kind.intercept) :] if slopes else _coefficients(fit, R, "R").reshape(-1, m)
    value = _finite(value, "value")
    if value.shape not in ((), (len(R),)):
        raise ValueError(f"value has shape {value.shape}; give a scalar, or one number per row of R: ({len(R)},)")
    if not slopes and (len(R) > m or not (is_traced(R) or _independent(np.asarray(R, float)))):
        raise ValueError(f"the {len(R)} rows of R are not linearly independent; leave out those that the others imply")
    optional = np.full(len(R), slopes) if optional is None else optional
    places = tuple(np.where(optional, R.argmax(-1), -1).tolist()) if optional.any() else ()
    return _each_fit(_f_test, fit, R, value.reshape(-1), optional=places)


def _each_fit(function: Callable[..., Any], fit: Fitted, *hypothesis: Array, **options: Any) -> Any:
    """Apply one hypothesis to all fits, on whichever devices they are."""

    def test(fit: Fitted) -> Any:
        return function(fit, *(_as_words(fit, part) for part in hypothesis), **options)

    return with_auto_axes(test, fit.sse.ndim, fit) if is_jax(fit) else test(fit)


def _coefficients(fit: Fitted, values: Any, name: str) -> Array:
    values, m = _finite(values, name), fit.params.shape[-1]
    if values.ndim not in (1, 2) or values.shape[-1] != m:
        order = ", the intercept first" if fit._kind.intercept else ""
        raise ValueError(
            f"{name} has shape {values.shape}; it needs one number per parameter{order}: ({m},), or (rows, {m})"
        )
    return values


def _finite(values: Any, name: str) -> Array:
    values = as_array(values, name)
    if not is_traced(values) and not np.isfinite(np.ma.filled(np.asanyarray(values, float), np.nan)).all():
        raise ValueError(f"{name} holds a missing or infinite value, but a hypothesis needs finite numbers")
    return values


def _as_words(fit: Fitted, values: Array) -> Words:
    """In the fit's type, exactly: a contrast may hold a timestamp."""
    word = result_type([fit.sse], is_jax(fit, values))
    return tuple(part.astype(word) for part in joined_words((values,), word))


def _independent(R: np.ndarray) -> bool:
    for axis in (0, 1):  # units do not matter
        size = np.abs(R).max(axis, keepdims=True, initial=0)
        R = R / np.where(size > 0, size, 1)
    return len(R) == 0 or bool(np.linalg.matrix_rank(R) == len(R))


def _combine(fit: Fitted, errors: Uncertainty, C: Words, value: Words = ()) -> tuple[Array, Array, Array]:
    """C·params − value, C as whitened vectors, and C as it applies to the centred parameters (level, β)."""
    xp, solution = namespace(fit, C, value), fit._solution
    params, plain = known(solution.params), C[0]

    def apply(matrix: Array, vectors: Array) -> Array:
        return matmul(matrix, vectors[..., None])[..., 0]

    def less_value(total: Array) -> Array:
        return -minus(value, total) if value else total

    estimate, centred = less_value(apply(plain, params)), plain
    if fit._kind.intercept:
        weight = plain[:, :1]
        slopes = minus(tuple(word[:, 1:] for word in C), weight * errors.centre[..., None, :])
        centred = xp.concatenate([xp.broadcast_to(weight, (*slopes.shape[:-1], 1)), slopes], -1)
        theta = xp.concatenate([known(solution.level)[..., None], params[..., 1:]], -1)
        base = weight[:, 0] * known(solution.y_centre)[..., None]
        # Near the data the centred form cancels less, and near the origin the plain one.
        nearer = xp.abs(base) + apply(xp.abs(centred), xp.abs(theta)) < apply(xp.abs(plain), xp.abs(params))
        estimate = xp.where(nearer, less_value(base) + apply(centred, theta), estimate)
    return estimate, matmul(centred, errors.T), centred


@numpy_or_jit
def _contrast(fit: Fitted, C: Words, value: Words = (), *, single: bool) -> Contrast:
    errors = uncertainty(fit)
    estimate, u, centred = _combine(fit, errors, C, value)
    estimable = in_span(errors, centred, u, resolution(fit)) & (fit.status <= Status.ILL_CONDITIONED.value)[..., None]
    estimate = nan_unless(estimable, estimate)
    error = nan_unless(estimable & errors.defined[..., None], errors.standard_error(u))
    t = t_statistic(estimate, error)
    fields = (estimate, error, t, two_sided(t, errors.df[..., None]))
    return Contrast(*(field[..., 0] if single else field for field in fields))


@numpy_or_jit
def _f_test(fit: Fitted, R: Words, value: Words, *, optional: tuple[int, ...]) -> FTest:
    """`optional` is empty, or has for each row the parameter that it may be left out with, or −1."""
    xp, errors, eps = namespace(fit, R, value), uncertainty(fit), resolution(fit)
    excess, u, centred = _combine(fit, errors, R, value)
    places = np.array(optional or [-1] * len(R[0]), int)
    active = ~errors.aliased[..., places]
    if (places < 0).any():
        active = xp.where(places < 0, in_span(errors, centred, u, eps) & (norm(u) > 0), active)
    testable = errors.defined & (active | (places >= 0)).all(-1)

    # Make the restrictions orthonormal. One that is left out becomes zero, and has no excess.
    length, sigma = xp.where(active, norm(u), 1), xp.where(errors.sigma > 0, errors.sigma, 1)[..., None]
    unit_rows = xp.where(active[..., None], u / length[..., None], 0)
    Q, z, pivots = orthonormalise(unit_rows, xp.where(active, excess, 0) / length / sigma)
    independent = ((pivots > eps) | ~active).all(-1)

    df_num = active.sum(-1).astype(u.dtype)
    testable = testable & independent & (df_num > 0)
    if errors.meat is None:
        wald = (z * z).sum(-1)
    else:
        Q, spare = Q / sigma[..., None], xp.where(active[..., None], 0, np.eye(u.shape[-2], dtype=u.dtype))
        # It is singular with fewer clusters than restrictions.
        V = matmul(matmul(Q, errors.meat), Q.mT) + spare
        wald, regular = inverse_form(V, z, eps ** (2 / 3), errors.rounding(Q))
        testable = testable & (regular | (errors.sigma == 0))
    # An exact fit rejects whatever it does not satisfy.
    testable = testable & ((errors.sigma > 0) | (z != 0).any(-1))
    df = xp.maximum(df_num, 1)
    statistic = xp.where(errors.sigma > 0, xp.where(testable, wald, 0) / df, np.inf)
    pvalue = f_tail(statistic, df, errors.df)
    df_denom = fit.df_resid if fit._sandwich is None else fit._sandwich.df
    return FTest(
        nan_unless(testable, statistic),
        nan_unless(testable, pvalue),
        *(xp.broadcast_to(count, testable.shape) for count in (df_num, df_denom)),
    )
