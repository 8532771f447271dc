"""Standard errors, t tests and confidence intervals of the parameters."""

import numpy as np

from jaxlsq._inference.distributions import t_critical, t_tail
from jaxlsq._inference.either import matmul, numpy_or_jit
from jaxlsq._inference.fitted import Fitted
from jaxlsq._inference.uncertainty import Uncertainty, uncertainty
from jaxlsq._input.arrays import known, namespace, nan_unless
from jaxlsq._input.types import Array


@numpy_or_jit
def stderr(fit: Fitted) -> Array:
    return _stderr(fit, uncertainty(fit))


def _stderr(fit: Fitted, errors: Uncertainty) -> Array:
    defined = errors.defined[..., None] & ~namespace(fit).isnan(fit.params)
    return nan_unless(defined, errors.standard_error(errors.parameters))


@numpy_or_jit
def cov(fit: Fitted) -> Array:
    errors = uncertainty(fit)
    U = errors.parameters
    if errors.meat is None:
        U = U * errors.sigma[..., None, None]
    product = matmul(U if errors.meat is None else matmul(U, errors.meat), U.mT)
    defined = ~namespace(U).isnan(_stderr(fit, errors))
    return nan_unless(defined[..., None] & defined[..., None, :], product / 2 + product.mT / 2)


@numpy_or_jit
def tvalues(fit: Fitted) -> Array:
    return t_statistic(fit.params, stderr(fit))


@numpy_or_jit
def pvalues(fit: Fitted) -> Array:
    errors = uncertainty(fit)
    return two_sided(t_statistic(fit.params, _stderr(fit, errors)), errors.df[..., None])


@numpy_or_jit
def conf_int(fit: Fitted, tail: Array) -> Array:
    errors = uncertainty(fit)
    return interval(fit.params, reach_of(_stderr(fit, errors), errors.df, tail))


@numpy_or_jit
def report(fit: Fitted, tail: Array) -> tuple[Array, ...]:
    """`stderr`, `tvalues`, `pvalues` and the lower and upper limits, for the price of one."""
    errors = uncertainty(fit)
    error = _stderr(fit, errors)
    t, reach = t_statistic(fit.params, error), reach_of(error, errors.df, tail)
    return error, t, two_sided(t, errors.df[..., None]), fit.params - reach, fit.params + reach


def reach_of(error: Array, df: Array, tail: Array) -> Array:
    return nan_unless(~namespace(error).isnan(error), t_critical(tail, df)[..., None] * known(error))


def t_statistic(estimate: Array, error: Array) -> Array:
    """Infinite for an exact fit, unless the estimate is zero too."""
    xp, positive = namespace(estimate, error), error > 0
    ratio = known(estimate) / xp.where(positive, error, 1)
    exact = (error == 0) & (ratio != 0)
    return nan_unless(positive | exact, xp.where(exact & (ratio > 0), np.inf, xp.where(exact, -np.inf, ratio)))


def two_sided(t: Array, df: Array) -> Array:
    xp = namespace(t, df)
    return nan_unless(~xp.isnan(t), t_tail(xp.where(xp.isnan(t), 0, t), df))


@numpy_or_jit
def interval(middle: Array, reach: Array) -> Array:
    return namespace(middle, reach).stack([middle - reach, middle + reach], -1)
