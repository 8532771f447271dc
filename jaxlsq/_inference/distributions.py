"""Tails and quantiles of Student's t and of F. SciPy serves NumPy arrays, whose tails are always float64.

JAX's `betainc` loses most of its digits at many degrees of freedom, so JAX arrays get a kernel of our own. With
a = df_denom / 2, b = df_num / 2 and the odds y / x = df_num·F / df_denom, where x + y = 1, the upper tail of F is the
incomplete beta function I_x(a, b). Its derivative in log F is −K, with K = xᵃyᵇ / B(a, b). The square of t is an F.
"""

import functools
import importlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import ndtri

from jaxlsq._engine.blocks import in_blocks, slices
from jaxlsq._engine.sealed import sealed
from jaxlsq._input.arrays import is_jax
from jaxlsq._input.types import FLOAT64, Array
from jaxlsq._kernels.plan import Plan

# The continued fraction takes up to 80 terms for t, and a few hundred for an F with thousands of restrictions.
MAX_TERMS = 1000
# Newton's method takes about five steps.
MAX_STEPS = 30
# From here on, four terms of Stirling's series are exact in float64.
STIRLING = 30
# So many of SciPy's tails take about a millisecond, which is worth a thread.
BLOCK = 1 << 13


def t_tail(t: Array, df: Array) -> Array:
    """P(|T| > |t|), for df > 0 and a t that is not NaN."""
    if is_jax(t, df):
        return _tail(2, jnp.abs(t), jnp.ones_like(df), df)
    return 2 * _threaded(_special().stdtr, df, -np.abs(t))


def f_tail(f: Array, df_num: Array, df_denom: Array) -> Array:
    """P(F > f), for positive degrees of freedom and f ≥ 0."""
    if is_jax(f, df_num, df_denom):
        return _tail(1, f, df_num, df_denom)
    return _threaded(_special().fdtrc, df_num, df_denom, f)


def t_critical(tail: Array, df: Array) -> Array:
    """The t with P(|T| > t) = `tail`, a scalar between 0 and 1, for df > 0."""
    if is_jax(tail, df):
        return _critical(None, *jnp.broadcast_arrays(jnp.asarray(tail, df.dtype), df))
    distinct, index = np.unique(df, return_inverse=True)
    return -_special().stdtrit(distinct, tail / 2, dtype=np.float64).astype(df.dtype)[index.reshape(df.shape)]


def _special() -> Any:
    """Loaded on first use, so that fitting imports only JAX and NumPy."""
    return importlib.import_module("scipy.special")


def _threaded(function: np.ufunc, *arrays: Array) -> np.ndarray:
    """One of SciPy's functions in float64, shared out among the workers."""
    operands = np.broadcast_arrays(*arrays)
    flat, size = [operand.ravel() for operand in operands], operands[0].size

    def block(part: slice) -> np.ndarray:
        return function(*(operand[part] for operand in flat), dtype=np.float64)

    return in_blocks(block, slices(size, BLOCK), [size]).reshape(operands[0].shape)


def _tail(power: int, statistic: Array, df_num: Array, df_denom: Array) -> Array:
    inside = (statistic > 0) & (statistic < np.inf)
    tail, _ = _tail_and_slope(power, *jnp.broadcast_arrays(jnp.where(inside, statistic, 1), df_num, df_denom))
    return jnp.where(inside, tail, (statistic == 0).astype(tail.dtype))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _tail_and_slope(power: int, statistic: Array, df_num: Array, df_denom: Array) -> tuple[Array, Array]:
    """The tail and K at F = statistic ** power. Degrees of freedom are counts, and have no derivative."""
    return sealed(_tail_kernel, power, statistic, df_num, df_denom, batch=statistic.ndim, caller=_tail_and_slope)


@_tail_and_slope.defjvp
def _tail_jvp(power: int, primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> Any:
    statistic, df_num, df_denom = primals
    tail, K = _tail_and_slope(power, *primals)
    log_odds = _log_odds(power, *primals)
    growth = (df_num * jax.nn.sigmoid(-log_odds) - df_denom * jax.nn.sigmoid(log_odds)) / 2
    change = power * K / statistic * tangents[0]
    return (tail, K), (-change, growth * change)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _critical(_: None, tail: Array, df: Array) -> Array:
    return sealed(_critical_kernel, None, tail, df, batch=df.ndim, caller=_critical)


@_critical.defjvp
def _critical_jvp(_: None, primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    t, df = _critical(None, *primals), primals[1]
    return t, -t / (2 * _tail_and_slope(2, t, jnp.ones_like(df), df)[1]) * tangents[0]


def _log_odds(power: int, statistic: Array, df_num: Array, df_denom: Array) -> Array:
    return power * jnp.log(statistic) + jnp.log(df_num / df_denom)


def _tail_kernel(plan: Plan, power: int, *operands: Array) -> tuple[Array, ...]:
    statistic, df_num, df_denom = jnp.broadcast_arrays(*(operand.astype(plan.work) for operand in operands))
    results = _incomplete_beta(df_denom / 2, df_num / 2, _log_odds(power, statistic, df_num, df_denom))
    return tuple(result.astype(operands[0].dtype) for result in results)


def _critical_kernel(plan: Plan, _: None, *operands: Array) -> Array:
    """Newton's method on the log of the tail, which is concave in log t, from the normal quantile."""
    target, df = jnp.broadcast_arrays(*(operand.astype(plan.work) for operand in operands))
    tolerance = float(np.finfo(plan.work).eps) ** 0.5

    def step(_: Array, t: Array) -> tuple[Array, Array]:
        half = jnp.full_like(df, 0.5)
        tail, K = _incomplete_beta(df / 2, half, _log_odds(2, t, 2 * half, df))
        change = jnp.log(tail / target) * tail / (2 * K)
        return t * jnp.exp(change), jnp.abs(change) > tolerance

    with jax.enable_x64(plan.work == FLOAT64):  # or the constants of `ndtri` would be float64 in a TPU's code
        normal = -ndtri(target / 2)
    return _iterate(step, normal, MAX_STEPS).astype(operands[0].dtype)


def _incomplete_beta(a: Array, b: Array, log_odds: Array) -> tuple[Array, Array]:
    """I_x(a, b) and K. Both x and y come from the odds, since 1 − x has few digits when a is large."""
    log_x, log_y = -jax.nn.softplus(log_odds), -jax.nn.softplus(-log_odds)
    x, y, K = jnp.exp(log_x), jnp.exp(log_y), jnp.exp(a * log_x + b * log_y - _log_beta(a, b))
    # The fraction converges fast on one side of the mean. On the other, I_x(a, b) = 1 − I_y(b, a).
    swap = y * (a + 1) < x * (b + 1)
    a, b, x, y = (jnp.where(swap, other, own) for own, other in ((a, b), (b, a), (x, y), (y, x)))
    part = K / _continued_fraction(a, b, x, y)
    return jnp.where(swap, 1 - part, part), K


def _continued_fraction(a: Array, b: Array, x: Array, y: Array) -> Array:
    """K / I_x(a, b) by Lentz's method, in the contracted form whose terms do not cancel as x nears 1."""
    distance, tolerance = a * y - b * x + 1, 4 * float(np.finfo(x.dtype).eps)

    def step(count: Array, state: tuple[Array, ...]) -> tuple[tuple[Array, ...], Array]:
        value, upper, lower = state
        i = (count + 1).astype(x.dtype)
        width = a + 2 * i - 1
        shared = i * (b - i) * x / width
        numerator = (a + i - 1) * (a + b + i - 1) * x / width * shared
        denominator = i + shared + (a + i) * (distance + i * (1 + y)) / (width + 2)
        upper, lower = denominator + numerator / upper, 1 / (denominator + numerator * lower)
        return (value * upper * lower, upper, lower), jnp.abs(upper * lower - 1) > tolerance

    first = a * distance / (a + 1)
    return _iterate(step, (first, first, jnp.zeros_like(first)), MAX_TERMS)[0]


def _iterate(step: Any, state: Any, most: int) -> Any:
    """Repeat `step(count, state) -> state, unfinished`. A finished element stands still, whatever the others do."""

    def body(carry: tuple[Array, Any, Array]) -> tuple[Array, Any, Array]:
        count, old, live = carry
        new, unfinished = step(count, old)
        return count + 1, jax.tree.map(functools.partial(jnp.where, live), new, old), live & unfinished

    start = (jnp.int32(0), state, jnp.ones_like(jax.tree.leaves(state)[0], bool))
    return lax.while_loop(lambda carry: (carry[0] < most) & carry[2].any(), body, start)[1]


def _log_beta(a: Array, b: Array) -> Array:
    """With Stirling's series for log Γ(large) − log Γ(large + small), whose terms would cancel."""
    small, large, both = jnp.minimum(a, b), jnp.maximum(a, b), a + b

    def series(z: Array) -> Array:
        return (1 / 12 - (1 / 360 - (1 / 1260 - 1 / 1680 / z**2) / z**2) / z**2) / z

    ratio = small * (1 - jnp.log(both)) - (large - 0.5) * jnp.log1p(small / large) + series(large) - series(both)
    return lax.lgamma(small) + jnp.where(large < STIRLING, lax.lgamma(large) - lax.lgamma(both), ratio)
