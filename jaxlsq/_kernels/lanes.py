"""Small matrices with the fits as the last axis, so that every operation is a vector operation across fits.

The solver is written for matrices (i, j, *lanes). Narrow fits run with one lane axis, and wide ones with none.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq._input.types import Array
from jaxlsq._kernels import double_word as dw
from jaxlsq._kernels.native import get, put

# Sums of up to this many terms are written out.
FEW_TERMS = 20
# A native call cannot hold a reduction of so many elements.
LONGEST_REDUCTION = 4096

# Given t_j, its pivot, the rest of its row and how many columns are kept so far, gives 1/pivot to keep column j, or a
# number that is not positive.
type Judge = Callable[[Array, Array, Array, Array], Array]


def einsum(subscripts: str, *operands: Array) -> Array:
    """Dots default to TF32 on GPU and bfloat16 on TPU, so every one of ours goes through here."""
    return jnp.einsum(subscripts, *operands, precision=lax.Precision.HIGHEST)


def lanes_first(arrays: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.transpose(-1, *range(leaf.ndim - 1)), arrays)


def lanes_last(arrays: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), arrays)


def _fold(combine: Callable[[Array, Array], Array], reduce: Callable[..., Array], values: Array) -> Array:
    """Over the first axis. A short reduction is written out, which XLA vectorises across several lanes."""
    if not len(values):
        return jnp.zeros_like(values, shape=values.shape[1:])
    if values.ndim == 1 or (values.shape[-1] == 1 and values.size < LONGEST_REDUCTION) or len(values) > FEW_TERMS:
        return reduce(values, (0,))
    return functools.reduce(combine, jnp.unstack(values))


def total(values: Array) -> Array:
    """The sum over the first axis."""
    return _fold(lax.add, lax.reduce_sum, values)


def largest(values: Array) -> Array:
    """The maximum over the first axis of values that are not negative. NaN, which XLA may skip, counts as infinite."""
    return _fold(lambda a, b: jnp.where(a > b, a, b), lax.reduce_max, jnp.where(values >= 0, values, np.float32("inf")))


def how_many(flags: Array) -> Array:
    """The number of true values along the first axis."""
    return total(flags.astype(jnp.int32))


def pair_total(pair: dw.Pair) -> dw.Pair:
    """`total` in double words."""
    if len(pair[0]) > FEW_TERMS:
        return dw.sum_along(pair, 0)
    rows = [(pair[0][i], pair[1][i]) for i in range(len(pair[0]))]
    return dw.exact_sum(*functools.reduce(dw.add, rows))


def transpose(matrix: Array) -> Array:
    return jnp.swapaxes(matrix, 0, 1)


def diagonal(matrix: Array) -> Array:
    size = len(matrix)
    return lax.slice_in_dim(matrix[:, :size].reshape(size * size, *matrix.shape[2:]), 0, None, size + 1)


def index(values: Array, axis: int) -> Array:
    """Each element's index along `axis`."""
    return lax.broadcasted_iota(jnp.int32, values.shape, axis)


def first_least(values: Array) -> Array:
    """`argmin` along the last axis. Before JAX 0.12, that of float64 cannot be split among devices with x64 off."""
    later = values > values.min(-1, keepdims=True)
    return jnp.where(later, values.shape[-1], index(values, values.ndim - 1)).min(-1)


def add_diagonal(matrix: Array, values: Array) -> Array:
    return jnp.where(index(matrix, 0) == index(matrix, 1), matrix + values, matrix)


def judge_row(row: Array, verdicts: Array, j: Array, judge: Judge) -> tuple[Array, Array]:
    """Row j with 1 for its pivot, and the verdicts with its own."""
    unit = jnp.where(index(row, 0) == j, 1, row)
    verdict = judge(jnp.where(index(row, 0) <= j, unit, 0), get(row, j), row, how_many(verdicts > 0))
    return unit, put(verdicts, verdict, j)
