"""Small matrices on a CPU: native loops, each step of which is a vector operation across a few dozen fits."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxlsq._input.types import Array
from jaxlsq._kernels import accelerator
from jaxlsq._kernels.lanes import FEW_TERMS, LONGEST_REDUCTION, Judge, index, judge_row, lanes_first, lanes_last, total
from jaxlsq._kernels.native import added, cut, get, in_order, loop, native, put, stored
from jaxlsq._kernels.steps import in_steps

# The fits that are solved at a time, up to each number of columns. A matrix of them stays near 100 KB.
LANES = {5: 256, 7: 128, FEW_TERMS: 64, 28: 32}
# The loop over so few steps would take longer to compile than it saves.
FEW_STEPS = 3
# A wider fit is solved alone, with its rows as the vectors. Beyond this size its matrix leaves the cache, and
# eliminating panels with a matmul is faster.
WIDEST = 320
# Products of more terms than this are added in a loop, to keep the code small.
WRITTEN_OUT = 9
# The finished rows that are subtracted from a new one at a time.
CHUNK = 4


def across_fits(function: Callable[..., Any], p: int, k: int, arguments: Any, axis: int) -> Any:
    columns, fits = 1 + p + k, jax.tree.leaves(arguments)[0].shape[axis]
    if k > FEW_TERMS > p:  # the targets are the vectors
        return jax.vmap(function, axis, axis)(*arguments)
    lanes = next((lanes for most, lanes in LANES.items() if columns <= most), 1)
    if fits <= (FEW_STEPS * lanes if columns <= FEW_TERMS else lanes):
        lanes = fits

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
    if a.shape[2] == 1 and a.size * b.shape[1] < LONGEST_REDUCTION:
        return stored(total(a[:, :, None] * b[:, None]))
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

    m, column = len(matrix), index(matrix[0], 0)

    def step(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        """Row j loses its multiples of the finished rows, which are only read. The others are still zeros."""
        finished, verdicts = state
        multiples = stored(get(finished, j, 1) * jnp.maximum(verdicts, 0))

        def subtract(number: Array, row: Array) -> Array:
            first = number * CHUNK
            rows, factors = cut(finished, first, CHUNK), cut(multiples, first, CHUNK)
            for i in range(CHUNK):
                row -= factors[i] * jnp.where((column >= j) | (column <= first + i), rows[i], 0)
            return row

        row = jnp.where(column >= j, get(matrix, j), 0)
        row = subtract(0, row) if m <= CHUNK else loop(0, lax.div(j + (CHUNK - 1), jnp.int32(CHUNK)), subtract, row)
        unit, verdicts = judge_row(stored(row), verdicts, j, judge)
        return put(finished, unit, j), verdicts

    room = jnp.zeros_like(matrix, shape=(m + -m % CHUNK, *matrix.shape[1:]))
    finished, verdicts = _native_if_alone(m, lambda: loop(0, m, step, (room, room[:, 0])))
    return finished[:m], verdicts[:m]


def _native_if_alone(size: int, function: Callable[[], Any]) -> Any:
    """The kernels of a small matrix are within the native call of its whole solve."""
    return native(function) if size >= FEW_TERMS else function()
