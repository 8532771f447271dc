"""The covariance of a fit, in the whitened basis Q = [1, X − centre]·T, in which QᵀWQ = I.

A linear function of the parameters is a vector u in that basis. Its variance is σ²‖u‖², or u·meat·u for a robust
covariance. No covariance of the raw parameters is ever formed on the way, as offsets would cancel in it.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxlsq._inference.either import matmul, norm, rescaled, root, total
from jaxlsq._inference.fitted import Fitted
from jaxlsq._input.arrays import as_array, is_traced, known, namespace, nan_unless
from jaxlsq._input.types import Array
from jaxlsq._solve.solution import Status

# What a residual or a short sum may be off by, in epsilons of its terms.
ROUNDING = 8
# The parameters, and so the residuals, are promised no more closely than this.
FINEST = 1e-11


class Uncertainty(NamedTuple):
    """Every field starts with the batch shape, or size 1 where targets share it, and is finite."""

    centre: Array  # (..., p)
    T: Array  # (..., m, m); zero for a bad fit
    sigma: Array  # the residual standard deviation
    meat: Array | None  # (..., m, m)
    df: Array  # of t and F; 1 where there are none
    defined: Array  # whether the fit has errors at all
    noise: Array | None  # the robust error of a unit vector that rounding of the residuals could make by itself
    dependencies: Array | None  # (..., m, m): row j gives aliased column j from earlier ones. None if there is none.

    def standard_error(self, u: Array) -> Array:
        """(..., j), for whitened vectors (..., j, m). NaN where a robust variance is nothing but rounding."""
        if self.meat is None:
            return self.sigma[..., None] * norm(u)
        scale, unit = rescaled(u)
        variance = total(matmul(unit, self.meat) * unit)
        return nan_unless(variance >= self.rounding(unit), scale * root(variance))

    def rounding(self, u: Array) -> Array:
        """(..., j): the robust variance that rounding leaves where the scores cancel, as within a cluster's dummy."""
        assert self.meat is not None and self.noise is not None
        xp, eps = namespace(self, u), float(np.finfo(self.meat.dtype).eps)
        terms = total(xp.abs(u) * root(self.meat.diagonal(0, -2, -1))[..., None, :])
        return ROUNDING * eps * terms**2 + self.noise[..., None] ** 2 * total(u * u)

    @property
    def aliased(self) -> Array:
        """(..., m)"""
        return self.T.diagonal(0, -2, -1) == 0

    @property
    def parameters(self) -> Array:
        """(..., m, m): each of `params` as a whitened vector. The intercept is level − centre·β."""
        if self.T.shape[-1] == self.centre.shape[-1]:
            return self.T
        level, slopes = self.T[..., :1, :], self.T[..., 1:, :]
        return namespace(slopes).concatenate([level - matmul(self.centre[..., None, :], slopes), slopes], -2)


def uncertainty(fit: Fitted) -> Uncertainty:
    """For a fit without a penalty."""
    if fit._ridge is not None:
        raise ValueError(
            "a ridge fit has no standard errors, tests or intervals, because the penalty biases its estimates; "
            "fit with ridge=0.0 to get them"
        )
    return basis(fit)


def basis(fit: Fitted) -> Uncertainty:
    """For any fit that has a factor."""
    solution, xp = fit._solution, namespace(fit)
    solved = solution.status <= Status.ILL_CONDITIONED.value
    factored = solved if solution.nobs.shape == solved.shape else solved.any(-1, keepdims=True)
    T = xp.where(factored[..., None, None], xp.triu(known(solution.factor)), 0)
    df = (solution.nobs - solution.rank).astype(T.dtype) if solution.df_resid is None else known(solution.df_resid)
    defined = solved & (df > 0) & xp.isfinite(solution.sse)
    sigma, meat, noise = root(known(solution.sse) / xp.where(df > 0, df, 1)), None, None
    if fit._sandwich is not None:
        meat, df, _ = fit._sandwich
        defined, meat = defined & xp.isfinite(meat).all((-2, -1)), known(meat)
        noise = _residual_noise(fit, T, sigma)
    full_rank = xp is np and not (factored[..., None] & (T.diagonal(0, -2, -1) == 0)).any()
    dependencies = None if full_rank else xp.tril(known(solution.factor), -1)
    return Uncertainty(known(solution.centre), T, sigma, meat, xp.maximum(df, 1), defined, noise, dependencies)


def _residual_noise(fit: Fitted, T: Array, sigma: Array) -> Array:
    """The norm of the error that rounding the slopes and the level leaves in the residuals; zero for an exact fit."""
    xp, solution, length = namespace(fit), fit._solution, T.diagonal(0, -2, -1)
    theta = known(solution.params)
    if fit._kind.intercept:
        theta = xp.concatenate([known(solution.level)[..., None], theta[..., 1:]], -1)
    terms = xp.concatenate([theta / xp.where(length > 0, length, 1), root(known(solution.sse))[..., None]], -1)
    noise = max(FINEST, ROUNDING * resolution(fit)) * norm(terms)
    return xp.where(ROUNDING * noise < sigma, noise, 0)


def resolution(fit: Fitted) -> float:
    """The epsilon of the fit's numbers: that of its result or of its working precision, whichever is coarser."""
    return float(max(np.finfo(fit.sse.dtype).eps, np.finfo(fit.compute_dtype).eps))


def outside(level: Any) -> Array:
    """1 − level, taken before a concrete level is rounded to float32."""
    value = as_array(level, "level")
    if value.ndim or not (is_traced(value) or 0 < value.item() < 1):
        raise ValueError(f"level must be one number between 0 and 1, such as 0.95, not {level!r}")
    return 1 - (value if is_traced(value) else np.asarray(value, np.float64))
