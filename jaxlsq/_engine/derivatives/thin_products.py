"""Products of thin matrices, written so that their gradients are elementwise.

A sum over a short axis, or a thin matmul, is a kernel of its own between temporaries as large as the rows. Written out
term by term, it fuses with its neighbours. Transposing turns terms into sums and sums into terms, so the tangents are
written as sums.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxlsq._input.types import Array
from jaxlsq._kernels.lanes import einsum
from jaxlsq._kernels.native import added
from jaxlsq._kernels.tiles import columns

# Up to this many terms, writing them out beats a batched matmul.
TERMS = 16

_matmul = functools.partial(einsum, "...ni,...ki->...nk")
_matmul_over_rows = functools.partial(einsum, "tnk,tni->tki")


def _is_thin(i: int, k: int) -> bool:
    return 0 < i * k <= TERMS


@jax.custom_jvp
def times(A: Array, B: Array) -> Array:
    """(t, n, i) times (t, k, i), over i."""
    if not _is_thin(A.shape[-1], B.shape[1]):
        return _matmul(A, B)
    return added(a[..., None] * b[:, None] for a, b in zip(columns(A), columns(B)))


def tangent_times(A: Array, B: Array) -> Array:
    """`times`, for an A that is a tangent, with any leading axes."""
    if not _is_thin(1, max(B.shape[-2:])):
        return _matmul(A, B)
    return jnp.stack([(A * b[..., None, :]).sum(-1) for b in columns(B.mT)], -1)


@jax.custom_jvp
def gathered(R: Array, A: Array) -> Array:
    """(t, n, k) times (t, n, i), over n."""
    return _matmul_over_rows(R, A)


def _times_jvp(primals: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
    (A, B), (dA, dB) = primals, tangents
    terms = [] if isinstance(dA, SymbolicZero) else [tangent_times(dA, B)]
    return times(A, B), added(terms if isinstance(dB, SymbolicZero) else [*terms, _matmul(A, dB)])


def _gathered_jvp(primals: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
    (R, A), (dR, dA), terms = primals, tangents, []
    thin = _is_thin(A.shape[-1], R.shape[-1])
    if not isinstance(dR, SymbolicZero):
        terms.append(_column_sums(A, dR).mT if thin else _matmul_over_rows(dR, A))
    if not isinstance(dA, SymbolicZero):
        terms.append(_column_sums(R, dA) if thin else _matmul_over_rows(R, dA))
    return gathered(R, A), added(terms)


def _column_sums(fixed: Array, tangent: Array) -> Array:
    return jnp.stack([(column[..., None] * tangent).sum(1) for column in columns(fixed)], 1)


times.defjvp(_times_jvp, symbolic_zeros=True)
gathered.defjvp(_gathered_jvp, symbolic_zeros=True)
