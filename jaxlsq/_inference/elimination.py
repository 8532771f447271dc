"""The small factorisations behind a Wald test, batched, for NumPy and JAX.

Only large NumPy matrices go to LAPACK. It is slow on many small ones, and in JAX 0.10 a batched call blocks one of
XLA's threads on the others, so several can deadlock a CPU.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax
lazy from scipy import linalg  # so that fitting imports only JAX and NumPy

from jaxlsq._inference.either import root, total
from jaxlsq._input.arrays import is_jax, known, namespace
from jaxlsq._input.types import Array

# With more rows than this, LAPACK's blocked factorisations are the faster.
LARGE = 32


def orthonormalise(rows: Array, z: Array) -> tuple[Array, Array, Array]:
    """Gram-Schmidt on `rows` (..., j, m) = LQ. Gives Q, L⁻¹z and the diagonal of L. A row of zeros stays so."""
    xp, order = namespace(rows, z), np.arange(rows.shape[-2], dtype=np.int32)
    if xp is np and len(order) > LARGE:
        return _by_reflections(rows, z)

    def step(i: Any, state: tuple[Array, ...]) -> tuple[Array, ...]:
        rows, z, lengths = state
        row, here = rows[..., i, :][..., None, :], order == i
        length = root(total(row * row))
        divisor = xp.where(length > 0, length, 1)
        q, share = row / divisor[..., None], z[..., i][..., None] / divisor
        along = xp.where(order > i, total(rows * q), 0)
        rows = xp.where(here[:, None], q, rows - along[..., None] * q)
        return rows, xp.where(here, share, z - along * share), xp.where(here, length, lengths)

    return _repeat(len(order), step, (rows, z, xp.zeros_like(total(rows))))


def inverse_form(V: Array, z: Array, tolerance: float, rounding: Array) -> tuple[Array, Array]:
    """zᵀV⁻¹z for a covariance V, and whether it is regular. Taking the largest pivot first makes that test sound.

    A pivot must exceed `tolerance` times its variance, and the `rounding` in that.
    """
    xp, order = namespace(V, z), np.arange(V.shape[-1], dtype=np.int32)
    size = root(V.diagonal(0, -2, -1))
    size = xp.where(size > 0, size, 1)

    def step(_: Any, state: tuple[Array, ...]) -> tuple[Array, ...]:
        V, z, form, regular = state
        here = order == V.diagonal(0, -2, -1).argmax(-1)[..., None]
        column, share = total(xp.where(here[..., None, :], V, 0)), total(xp.where(here, z, 0))
        pivot = total(xp.where(here, column, 0))
        regular = regular & (pivot > tolerance + total(xp.where(here, rounding / size / size, 0)))
        pivot = xp.where(regular, pivot, np.inf)
        multiplier = column / pivot[..., None]
        V, z = V - multiplier[..., None] * column[..., None, :], z - multiplier * share[..., None]
        return V, z, form + share * share / pivot, regular

    V, z = known(V / size[..., None] / size[..., None, :]), z / size
    if xp is np and len(order) > LARGE:
        return np.vectorize(_by_pivoted_cholesky, (V.dtype, bool), signature="(j,j),(j),(j)->(),()")(
            V, z, tolerance + rounding / size / size
        )
    return _repeat(len(order), step, (V, z, xp.zeros_like(total(z)), xp.ones_like(total(size), bool)))[2:]


def _by_reflections(rows: np.ndarray, z: np.ndarray) -> tuple[Array, Array, Array]:
    """A row of zeros gets a direction of its own, so that it takes none from the others."""
    (j, m), rows = rows.shape[-2:], known(rows)
    blank = ~rows.any(-1)
    Q, R = np.linalg.qr(np.concatenate([rows, blank[..., None] * np.eye(j, dtype=rows.dtype)], -1).mT)
    pivots = R.diagonal(0, -2, -1)
    sign, regular = np.where(pivots < 0, -1, 1).astype(R.dtype), R + (pivots == 0)[..., None] * np.eye(j, dtype=R.dtype)
    # Reversed, the lower triangle is an upper one, which elimination leaves as it is.
    share = np.linalg.solve(regular.mT[..., ::-1, ::-1], z[..., ::-1, None])[..., ::-1, 0]
    return Q.mT[..., :m] * sign[..., None], share * sign, np.where(blank, 0, np.abs(pivots))


def _by_pivoted_cholesky(V: np.ndarray, z: np.ndarray, least: np.ndarray) -> tuple[float, bool]:
    U, order, rank, _ = linalg.lapack.dpstrf(V, tol=0)
    if rank < len(V) or not (U.diagonal() ** 2 > least[order - 1]).all():
        return 0, False
    return np.square(linalg.solve_triangular(U, z[order - 1], "T", check_finite=False)).sum(), True


def _repeat(count: int, step: Callable[[Any, Any], Any], state: Any) -> Any:
    if is_jax(state) and count:
        return lax.fori_loop(0, count, step, state)
    for i in range(count):
        state = step(i, state)
    return state
