"""Small matrices on a CPU: native loops, each step of which is a vector operation across a few dozen fits."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxlsq._input.types import Array
from jaxlsq._kernels import accelerator
from jaxlsq._kernels.lanes import FEW_TERMS, Judge, cleared, eliminate_step, lanes_first, lanes_last
from jaxlsq._kernels.native import added, cut, get, in_order, loop, native, put, stored
from jaxlsq._kernels.steps import in_steps

# The fits that are solved at a time, up to each number of columns. A matrix of them stays near 100 KB.
LANES = {5: 256, 7: 128, FEW_TERMS: 64, 40: 16}
# A wider fit is solved alone, with its rows as the vectors. Beyond this size its matrix leaves the cache, and
# eliminating panels with a matmul is faster.
WIDEST = 320
# Products of more terms than this are added in a loop, to keep the code small.
WRITTEN_OUT = 9


def across_fits(function: Callable[..., Any], p: int, k: int, arguments: Any, axis: int) -> Any:
    columns, fits = 1 + p + k, jax.tree.leaves(arguments)[0].shape[axis]
    if k > FEW_TERMS > p:  # the targets are the vectors
        return jax.vmap(function, axis, axis)(*arguments)
    lanes = min(fits, next((lanes for most, lanes in LANES.items() if columns <= most), 1))

    def some(first: Array) -> Any:
        parts = jax.tree.map(lambda leaf: cut(leaf, first, lanes, axis % leaf.ndim), arguments)

        def solve() -> Any:
            if axis:
                return function(*parts)
            return lanes_first(in_order(function(*in_order(lanes_last(parts)))))

        # Longer sums are reductions, which a native call cannot hold. Then only the two kernels below are native.
        return native(solve) if columns <= FEW_TERMS else solve()

    return in_steps(some, [fits], [lanes], last=bool(axis))


def inner(a: Array, b: Array) -> Array:
    if len(a) > FEW_TERMS and a.shape[2] == 1:
        return accelerator.inner(a[..., 0], b[..., 0])[..., None]
    a, b = stored((a, b))
    if len(a) <= WRITTEN_OUT:
        return stored(added(a[n, :, None] * b[n] for n in range(len(a))))

    def row(i: Array, product: Array) -> Array:
        column = get(a, i, 1)
        return put(product, added(column[n] * b[n] for n in range(len(a))), i)

    room = jnp.zeros((a.shape[1], *b.shape[1:]), a.dtype)
    return _native_if_alone(len(a), lambda: loop(0, len(room), row, room))


def eliminate(matrix: Array, judge: Judge) -> tuple[Array, Array]:
    if len(matrix) > WIDEST:
        return accelerator.eliminate(matrix, judge)

    def step(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        matrix, verdicts = state
        unit, multipliers, verdicts = stored(eliminate_step(matrix, verdicts, j, 0, judge))

        def update(i: Array, matrix: Array) -> Array:
            return put(matrix, cleared(get(matrix, i), 0, j) - get(multipliers, i) * unit, i)

        return loop(j + 1, len(matrix), update, matrix), verdicts

    return _native_if_alone(len(matrix), lambda: loop(0, len(matrix), step, (matrix, jnp.zeros_like(matrix[:, 0]))))


def _native_if_alone(size: int, function: Callable[[], Any]) -> Any:
    """The kernels of a small matrix are within the native call of its whole solve."""
    return native(function) if size >= FEW_TERMS else function()
