"""Small matrices as array operations, which XLA spreads over a device. A CPU uses them for the widest fits."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxlsq._input.types import Array
from jaxlsq._kernels.lanes import Judge, einsum, index, judge_row, lanes_first, lanes_last
from jaxlsq._kernels.native import cut, get, loop
from jaxlsq._kernels.plan import even_part

# Up to this many columns or targets the fits are a lane axis, and a matrix is eliminated in one panel.
IN_LANES = 13
# Columns eliminated between two matmuls on the rest of a wide matrix.
PANEL = 16


def across_fits(function: Callable[..., Any], p: int, k: int, arguments: Any, axis: int) -> Any:
    """Wide fits run with no lane axis, under `vmap`, where a matmul is worth calling."""
    if p >= IN_LANES or k > IN_LANES:
        return jax.vmap(function, axis, axis)(*arguments)
    return function(*arguments) if axis else lanes_first(function(*lanes_last(arguments)))


def inner(a: Array, b: Array) -> Array:
    if a.ndim == 2:
        return _matmul(a, b)
    if b.shape[1] == 1 or a.shape[2] == 1:
        return _summed_products(a, b)
    # XLA:CPU would store every product before it sums them.
    return lax.platform_dependent(a, b, cpu=_matmul, default=_summed_products)


def _matmul(a: Array, b: Array) -> Array:
    return einsum("ni...,nj...->ij...", a, b)


def _summed_products(a: Array, b: Array) -> Array:
    return lax.reduce_sum(a[:, :, None] * b[:, None], (0,))


def eliminate(matrix: Array, judge: Judge) -> tuple[Array, Array]:
    m = len(matrix)
    panel = m if m <= IN_LANES else even_part(m, PANEL)
    size = -(-m // panel) * panel

    def within(rows: Array, first: Array, verdicts: Array) -> tuple[Array, Array]:
        def step(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            rows, verdicts = state
            row = get(rows, j)
            unit, verdicts = judge_row(row, verdicts, first + j, judge)
            # The verdict is read back, so that XLA computes the tests once and not for every entry below.
            multipliers = cut(row, first, panel) * jnp.maximum(get(verdicts, first + j), 0)
            updated = jnp.where(index(rows, 1) == first + j, 0, rows) - multipliers[:, None] * unit
            return jnp.where(index(rows, 0) > j, updated, rows), verdicts

        return loop(0, panel, step, (rows, verdicts))

    def eliminate_panel(number: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        matrix, verdicts = state
        first, end = number * panel, (number + 1) * panel
        rows, verdicts = within(lax.dynamic_slice_in_dim(matrix, first, panel), first, verdicts)
        row, column = index(rows, 0) + first, index(rows, 1)
        units = jnp.where(column == row, 1, jnp.where((column > row) & (column < end), 0, rows))
        scales = jnp.maximum(lax.dynamic_slice_in_dim(verdicts, first, panel), 0)
        multipliers = jnp.where((column >= end) & (column < m), rows * scales[:, None], 0)[:, :size]
        done = (index(matrix, 0) >= end) & (index(matrix, 1) >= first) & (index(matrix, 1) < end)
        matrix = jnp.where(done, 0, matrix) - inner(multipliers, units)
        return lax.dynamic_update_slice_in_dim(matrix, rows, first, 0), verdicts

    if panel == m:
        return within(matrix, jnp.int32(0), jnp.zeros_like(matrix[:, 0]))
    # Rows of zeros fill the last panel. They are never kept, and so change nothing.
    width = matrix.shape[1]
    matrix = jnp.pad(matrix, [(0, size - m), (0, max(size - width, 0)), *[(0, 0)] * (matrix.ndim - 2)])
    matrix, verdicts = loop(0, size // panel, eliminate_panel, (matrix, jnp.zeros_like(matrix[:, 0])))
    return matrix[:m, :width], verdicts[:m]
