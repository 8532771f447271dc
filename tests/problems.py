"""Seeded problems that are hard to solve accurately, and the routes by which a stack of them reaches the solver."""

import contextlib
import functools
from typing import NamedTuple

import jax
import numpy as np

from jaxlsq import Status, fit, fit_groups
from tests.oracle import digits, exact_fit

# One compiled function each for the whole suite, so that tests of one shape share a compilation.
STATIC = ("intercept", "missing", "multi_target", "compute_dtype")
jit_fit = jax.jit(fit, static_argnames=STATIC)
jit_fit_groups = jax.jit(fit_groups, static_argnames=("num_groups", *STATIC))

ROUTES = ("stack", "groups", "jit-stack", "jit-groups")


def solve_by(route, X, y, weights=None, **options):
    """Fit a stack (fits, n, p) as it is, or as groups whose rows are interleaved. The result holds NumPy arrays."""
    traced = route.startswith("jit")
    with jax.enable_x64(traced and np.asarray(y).dtype == np.float64):
        if route.endswith("stack"):
            result = (jit_fit if traced else fit)(X, y, weights=weights, **options)
        else:
            fits, n = X.shape[:2]
            X, y, weights = jax.tree.map(lambda a: a.swapaxes(0, 1).reshape(fits * n, *a.shape[2:]), (X, y, weights))
            codes = np.tile(np.arange(fits, dtype=np.int32), n)
            function = jit_fit_groups if traced else fit_groups
            result = function(X, y, codes, num_groups=fits, weights=weights, **options)
    return jax.tree.map(np.asarray, result)


def in_float64(function):
    """`function` with NumPy results. x64 is on only if it is jitted, since `jit` would narrow its arguments."""

    def call(*arguments, **options):
        with jax.enable_x64(isinstance(function, jax.stages.Wrapped)):
            return jax.tree.map(np.asarray, function(*arguments, **options))

    return call


def healthy(rng, *shape, targets=None, dtype=np.float64):
    """A well-conditioned X of this shape, and its noisy y."""
    X = rng.normal(size=shape) + rng.normal(size=shape[-1])
    y = 1 + X @ rng.normal(size=(shape[-1], targets or 1)) + rng.normal(size=(*shape[:-1], targets or 1))
    return X.astype(dtype), (y if targets else y[..., 0]).astype(dtype)


def plain_params(X, y, weights=None, ridge=0.0):
    """The parameters of one healthy fit with an intercept, from LAPACK."""
    X, y = np.asarray(X, float), np.asarray(y, float)
    root = np.ones(len(y)) if weights is None else np.sqrt(np.asarray(weights, float))
    A = np.column_stack([np.ones(len(y)), X])[root > 0] * root[root > 0, None]
    penalty = np.sqrt(ridge) * np.eye(A.shape[1])[1:]
    return np.linalg.lstsq(np.vstack([A, penalty]), np.append((y * root)[root > 0], np.zeros(len(penalty))))[0]


class Limits(NamedTuple):
    """The largest decimal exponent of each source of difficulty."""

    condition: float
    offset: float
    scale: float
    outlier: float
    weights: float


# Every problem within the first limits must come out OK. Within the second, the status need only be honest.
REASONABLE = {"float64": Limits(5, 5, 100, 3, 3), "float32": Limits(1.5, 1.5, 9, 1, 1)}
EXTREME = {"float64": Limits(16, 14, 100, 12, 15), "float32": Limits(8, 7, 9, 7, 7)}


def hard_problem(rng, n, p, limits):
    """X, y, weights and a penalty. Each difficulty is present in about half of the draws."""

    def exponent(most, size=None):
        return rng.uniform(0, most, size) * rng.integers(2)

    def signed(most, size=None):
        return 10 ** (exponent(most, size) * rng.choice([-1, 1], size))

    rotation = np.linalg.qr(rng.normal(size=(p, p)))[0]
    X = (rng.normal(size=(n, p)) * np.logspace(0, -exponent(limits.condition), p)) @ rotation
    if rng.random() < 0.2:
        X[:, 0] = rng.permutation(n) % 3 / 10
    coef = rng.normal(size=p) * np.append(1, rng.random(p - 1) < 0.8)
    y = X @ coef + rng.normal(size=n) * 10 ** (1 - exponent(16))
    if rng.random() < 0.5:
        order = np.argsort(X[:, 0])
        X, y = X[order], y[order]
    # These are the rows that the centre is taken from.
    rows = rng.choice([0, n // 2, n - 1], rng.integers(3), replace=False)
    X[rows, rng.integers(p)] *= 10 ** exponent(limits.outlier)
    y[rows] *= 10 ** exponent(limits.outlier)
    X = (X + 10 ** exponent(limits.offset, p)) * signed(limits.scale, p)
    y = (y + 10 ** exponent(limits.offset) - 1) * signed(limits.scale)
    weights = signed(limits.weights, n) * signed(limits.scale / 2) * (rng.random(n) < 0.9)
    ridge = rng.integers(2) * 10 ** rng.uniform(-9, 2) * weights.mean() * X.var(0).min()
    return X, y, weights, ridge


class HardStack:
    """Problems of one shape, the first half reasonable and the rest extreme, with their exact solutions."""

    def __init__(self, fits, n, p, dtype, weighted, intercept=True, seed=0, like=None):
        rng, like = np.random.default_rng([seed, n, p]), like or dtype
        self.reasonable = np.arange(fits) < fits // 2
        problems = [hard_problem(rng, n, p, (REASONABLE if easy else EXTREME)[like]) for easy in self.reasonable]
        self.X, self.y, weights, ridge = (np.array(part).astype(dtype) for part in zip(*problems))
        self.options = {"intercept": intercept} | ({"weights": weights, "ridge": ridge} if weighted else {})
        self._exact = functools.cache(self._solve_exactly)

    def _solve_exactly(self, member, kept, floor):
        options = {name: value[member] if np.ndim(value) else value for name, value in self.options.items()}
        return exact_fit(self.X[member][:, list(kept)], self.y[member], floor=floor, **options)

    def promised(self, result, floor=0.01):
        """Each member that claims the promise, its correct digits, and the exact fit of the columns that it kept."""
        for member in np.flatnonzero(result.status <= Status.RANK_DEFICIENT):
            exact = self._exact(member, tuple(~np.isnan(result.coef[member])), floor)
            params = result.params[member]
            yield member, digits(params[~np.isnan(params)], exact), exact


def assert_same_fits(actual, expected, index=..., rtol=1e-10):
    """Every public field of `actual` equals that of the members `index` of `expected`, up to rounding."""
    for name in ("status", "nobs", "rank"):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name)[index], err_msg=name)
    for name in ("params", "sse", "r2", "adj_r2", "df_resid"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name)[index], rtol, rtol, err_msg=name)


@contextlib.contextmanager
def compilations():
    """A list that gains an entry whenever JAX lowers a function, on any thread."""
    events = []

    def record(event, duration, **_):
        if event == "/jax/core/compile/jaxpr_to_mlir_module_duration":
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(record)
