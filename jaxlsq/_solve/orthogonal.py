"""The QR factorisation of each fit's design, by Cholesky, repeated until Q is orthonormal."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq._input.types import Array, Model
from jaxlsq._kernels import short_sums
from jaxlsq._kernels.interface import across_fits
from jaxlsq._kernels.lanes import diagonal, einsum, largest, total, transpose
from jaxlsq._solve.cholesky import Factor, factorise
from jaxlsq._solve.promise import RESOLUTION, summation_error

# Q is orthonormal enough once QᵀQ is off by no more than this many times the error of one sum.
AMPLIFICATION = 32
# Each round resolves a factor of 10⁶ in condition (10² in float32), as in repair.
MORE_ROUNDS = 4


def products(A: Array, B: Array) -> Array:
    """AᵀB for each fit."""
    return short_sums.over_rows(lambda pair: einsum("fni,fnj->fij", *pair), (A, B))


def leverage_error(Q: Array) -> Array:
    """How far the squared norm of a row of Q may be off."""
    return AMPLIFICATION * _error(Q)


def orthogonalise(A: Array, nobs: Array, centre: Array | None, model: Model) -> tuple[Array, Array]:
    """Q and R for the design A (fits, n, m) with its columns sorted: the intercept, then the largest first.

    A column that depends on earlier ones is zero in Q. Given the `centre` that was subtracted from X, that includes
    dependence within the precision that X came in, as in a fit.
    """
    gram, error, first = products(A, A), _error(A), int(model.intercept)
    norm = jnp.sqrt(jnp.diagonal(gram, 0, 1, 2))
    tolerance, order = RESOLUTION * jnp.finfo(A.dtype).eps * norm, _largest_first(norm, first)
    if centre is not None:
        size = norm[:, first:] + jnp.abs(centre) * norm[:, :1]
        tolerance = tolerance.at[:, first:].add(np.asarray(model.precision, A.dtype) * size)

    def factor_lanes(gram: Array, basis: Array, tolerance: Array, nobs: Array) -> tuple[Factor, Array]:
        factor = factorise(gram, error, tolerance, nobs, model, basis)
        return factor, factor.decided & (largest(total(transpose(factor.step**2)) * diagonal(gram)) <= AMPLIFICATION)

    def factor_of(gram: Array, basis: Array) -> tuple[Factor, Array]:
        """The factor of A·basis, and whether it is final."""
        return across_fits(factor_lanes, model, A.shape[-1], 0, gram, basis, tolerance, nobs)

    def again(state: tuple[Array, ...]) -> tuple[Array, ...]:
        rounds_left, basis, *_ = state
        rough = _times(A, basis)
        factor, done = factor_of(products(rough, rough), basis)
        Q = _times(rough, factor.step)
        new = jnp.where(done, 0, rounds_left - 1), factor.columns, Q, products(Q, A)
        # A finished fit stands still, so that its result does not depend on the others in the batch.
        return tuple(jnp.where(jnp.expand_dims(rounds_left > 0, range(1, a.ndim)), a, b) for a, b in zip(new, state))

    factor, done = factor_of(_times(order.mT, _times(gram, order)), order)
    T = _times(order, factor.step)
    start = jnp.where(done, 0, jnp.int32(MORE_ROUNDS)), factor.columns, _times(A, T), _times(T.mT, gram)
    *_, Q, R = lax.while_loop(lambda state: state[0].any(), again, start)
    return Q, jnp.triu(_times(R, order))


def _times(A: Array, B: Array) -> Array:
    return einsum("fij,fjl->fil", A, B)


def _error(A: Array) -> Array:
    """The relative error of a sum over the rows of A."""
    return summation_error(jnp.int32(short_sums.depth(A.shape[1])), A.dtype)


def _largest_first(norm: Array, fixed: int) -> Array:
    """(fits, m, m): the permutation that sorts columns by their `norm`, after the first `fixed`."""
    key = -norm.at[:, :fixed].set(np.float32("inf"))
    columns = lax.broadcasted_iota(jnp.int32, norm.shape, 1)
    return (columns[..., None] == lax.sort_key_val(key, columns)[1][:, None]).astype(norm.dtype)
