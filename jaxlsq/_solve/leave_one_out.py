"""The exact leave-one-out error of ridge at many penalties, from one eigendecomposition per fit.

With rows scaled by √w, a row that is left out has the residual r/(1 − h), with h its leverage. Let the orthonormal
columns U be the directions in which the design has the variances σ², and t = 1/(σ² + λ). Then

    r = r₀ + λ·U(t·UᵀY)  and  1 − h = (1 − h₀) + λ·U²t,

where r₀ and h₀ are those of the fit without a penalty. In this form nothing cancels, however small λ is. A row with
h₀ = 1 has r₀ = 0, so λ drops out of its ratio; at λ = 0 the other rows cannot predict it, and the error is NaN.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq._input.arrays import known
from jaxlsq._input.types import NAN, Array, Centre, Model
from jaxlsq._kernels import short_sums
from jaxlsq._kernels.interface import across_fits, inner
from jaxlsq._kernels.lanes import add_diagonal, diagonal, einsum, first_least, transpose
from jaxlsq._kernels.plan import even_part
from jaxlsq._kernels.tiles import centred, only
from jaxlsq._layouts.layout import State
from jaxlsq._layouts.tiled import Whole
from jaxlsq._solve.cholesky import factorise
from jaxlsq._solve.orthogonal import leverage_error, orthogonalise, products

# Residuals of one fit that are held at a time.
RESIDUALS = 1 << 20


@dataclasses.dataclass(frozen=True)
class BestPenalty:
    """A kernel that gives (fits, k): the index of the penalty with the least error, of those in the design's state."""

    wide: bool  # there are more columns than rows, padding apart
    maybe_zero: bool  # a penalty is zero, or they are traced

    def __call__(self, layout: Whole, state: State, model: Model) -> Array:
        errors = leave_one_out(layout, state.design[:, 0], model, self.wide, self.maybe_zero)
        return first_least(jnp.where(jnp.isnan(errors), np.float32("inf"), errors))


class Unpenalised(NamedTuple):
    residuals: Array  # (fits, n, k): r₀
    freedom: Array  # (fits, n, 1): 1 − h₀, which is exactly 0 if it is within rounding of that


class Spectrum(NamedTuple):
    """σ² is the ratio of the last two, either of which may be 0."""

    U: Array  # (fits, n, j)
    variance: Array  # (fits, j)
    scale: Array  # (fits, j)


def leave_one_out(layout: Whole, penalties: Array, model: Model, wide: bool, maybe_zero: bool) -> Array:
    """(fits, k, penalties): Σ w·r², with each row's r from the fit without it. `penalties` is (fits, penalties)."""
    rows = layout.tile
    centre = Centre.split(layout.centre(model, mean=True), rows.X[0].shape[-1])
    Z, Y, w = map(known, centred(rows, centre, model))
    penalties, root = penalties.astype(w.dtype), jnp.sqrt(w)[..., None]
    Z, Y = Z * root, Y * root

    def squares(residuals: Array) -> Array:
        return _column_squares(only(w > 0, residuals))

    at_zero = jnp.full_like(Y[:, 0], NAN)
    if wide:  # the dual form, which solves such a fit, needs a penalty
        plain, (U, variance, scale) = _by_rows(Z, Y, root, model)
    else:
        A, nobs = jnp.concatenate([root, Z], -1)[..., model.first :], (w > 0).sum(1, dtype=jnp.int32)
        Q, R = orthogonalise(A, nobs, None, model)
        plain, (U, variance, scale) = _unpenalised(Q, Y), _by_columns(Q, R, penalties, model)

        def without_aliased_columns() -> Array:
            """A penalised fit aliases nothing. Without a penalty, the precision that each column came in counts."""
            residuals, freedom = _unpenalised(orthogonalise(A, nobs, centre.X, model)[0], Y)
            return squares(jnp.where(freedom > 0, residuals / freedom, NAN))

        if maybe_zero:
            at_zero = lax.cond((penalties == 0).any(), without_aliased_columns, lambda: at_zero)
    projected, (fits, n, k), count = products(U, Y)[..., None], Y.shape, penalties.shape[1]

    def errors(some: Array) -> Array:
        """(fits, k, l) for penalties (fits, l). They are the last axis throughout, which spares XLA transposing."""
        penalty = some[:, None]
        t = known(scale[..., None] / (variance[..., None] + penalty * scale[..., None]))
        factor = jnp.where(plain.freedom > 0, penalty, 1)
        shrunk = einsum("fnj,fjkl->fnkl", U, t[:, :, None] * projected)
        residuals = plain.residuals[..., None] + factor[:, :, None] * shrunk
        freedom = plain.freedom + factor * einsum("fnj,fjl->fnl", U * U, t)
        return jnp.where(penalty == 0, at_zero[..., None], squares(residuals / freedom[:, :, None]))

    at_once = even_part(count, RESIDUALS // (n * k))
    parts = jnp.pad(penalties, ((0, 0), (0, -count % at_once)), "edge").reshape(fits, -1, at_once)
    return jnp.moveaxis(lax.map(errors, parts.swapaxes(0, 1)), 0, 2).reshape(fits, k, -1)[..., :count]


def _column_squares(A: Array) -> Array:
    return short_sums.over_rows(lambda rows: (rows * rows).sum(1), A)


def _unpenalised(Q: Array, Y: Array) -> Unpenalised:
    freedom = 1 - (Q * Q).sum(-1, keepdims=True)
    return _snapped(Y - einsum("fnj,fjk->fnk", Q, products(Q, Y)), freedom, leverage_error(Q))


def _snapped(residuals: Array, freedom: Array, noise: Array) -> Unpenalised:
    return Unpenalised(jnp.where(freedom > noise, residuals, 0), jnp.where(freedom > noise, freedom, 0))


def _by_columns(Q: Array, R: Array, penalties: Array, model: Model) -> Spectrum:
    """For the design QR. The σ² are the eigenvalues of K = RRᵀ, if R is without the intercept's row and column.

    The eigenvectors of K itself would lose every column that is small beside another. So they come from (K + μ)⁻¹,
    for a penalty μ in the middle of the range. The columns are sorted by size, so the rows of R are too, and Cholesky
    minds no such scaling.
    """
    first, eps = int(model.intercept), jnp.finfo(Q.dtype).eps
    Q, R, p = Q[..., first:], R[:, first:, first:], Q.shape[-1] - first
    if not p:
        return Spectrum(Q, Q[:, 0], Q[:, 0])
    positive = penalties > 0
    middle = jnp.exp(jnp.log(jnp.where(positive, penalties, 1)).sum(1) / jnp.maximum(positive.sum(1, dtype=Q.dtype), 1))
    middle = jnp.maximum(middle, jnp.sqrt(eps) * penalties.max(1))

    def inverse(K: Array, middle: Array) -> Array:
        """Zero in the rows of the columns that Q lacks. Rounding must not swamp what makes the rest definite."""
        K = add_diagonal(K, jnp.where(diagonal(K) > 0, jnp.maximum(middle, p * eps * diagonal(K)), 0))
        T = transpose(factorise(K, jnp.zeros_like(middle), jnp.zeros_like(K[0]), jnp.int32(p), model).inverse)
        return inner(T, T, model)

    K = einsum("fik,fjk->fij", R, R)
    values, V = _eigh(across_fits(inverse, model, p, 0, K, middle), model)
    values = jnp.maximum(values, 0)
    return Spectrum(einsum("fni,fij->fnj", Q, V), jnp.maximum(1 - middle[:, None] * values, 0), values)


def _by_rows(Z: Array, Y: Array, root: Array, model: Model) -> tuple[Unpenalised, Spectrum]:
    """From the eigenvectors of ZZᵀ. Those with no variance span the residuals of the fit without a penalty."""
    # The intercept is the unit vector q, and the rest is made orthogonal to it.
    q = known(root / jnp.sqrt(_column_squares(root))[:, None]) if model.intercept else jnp.zeros_like(root)
    Z, Y = (values - q * products(q, values) for values in (Z, Y))
    gram, kind = einsum("fip,fjp->fij", Z, Z), jnp.finfo(Z.dtype)
    # Lifting q above every eigenvalue separates it from the null space, and makes it the last eigenvector.
    lift = 2 * jnp.trace(gram, 0, 1, 2)[:, None] + kind.tiny
    values, V = _eigh(gram + lift[..., None] * q * q.mT, model)
    V = V.at[..., -1].multiply(~q.any(1))
    null = V * (values <= 4 * kind.eps * lift)[:, None]
    plain = _snapped(einsum("fnj,fjk->fnk", null, products(null, Y)), (null * null).sum(-1, keepdims=True), kind.eps)
    return plain, Spectrum(V - null, values, jnp.ones_like(values))


def _eigh(matrices: Array, model: Model) -> tuple[Array, Array]:
    """On a CPU a batched call blocks one of XLA's threads to wait for the others, so calls at once can deadlock."""
    return lax.map(jnp.linalg.eigh, matrices) if model.serial else jnp.linalg.eigh(matrices)
