"""Small inputs share a few general kernels, since compiling their own would take far longer than their work.

Whatever the options, the rows become one table of a fixed size, in float64 and with weights. Columns and targets are
padded with zeros, and the fits are runs of rows.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq._engine.blocks import call
from jaxlsq._engine.job import General, Job
from jaxlsq._engine.packed import pack
from jaxlsq._engine.staging import aligned_zeros
from jaxlsq._engine.unsealed import run_open
from jaxlsq._input.arrays import Pieces
from jaxlsq._input.problem import Problem
from jaxlsq._input.types import FLOAT64, Array, Model, Rows
from jaxlsq._input.words import to_words, word_count
from jaxlsq._kernels.native import cut, native
from jaxlsq._kernels.plan import Plan
from jaxlsq._kernels.steps import in_steps
from jaxlsq._layouts.grouping import Grouping
from jaxlsq._layouts.layout import Kernel, State
from jaxlsq._layouts.ordering import Segments
from jaxlsq._layouts.source import Choice, Source, Strip, Strips


class Size(NamedTuple):
    fits: int
    rows: int
    p: int
    k: int


# With the intercept and a target, the columns fill whole vectors.
SIZES = {"fits": (1, 64), "rows": (1024, 8192), "p": (14, 30, 70), "k": (1, 8, 64, 512)}
# The rows of a tile, for the kernels that need tiles.
TILE = 64


def size_for(job: Job, problem: Problem, groups: int, model: Model, plan: Plan) -> Size | None:
    """The general kernel that holds this call, if one does."""
    (n, p, k), members = problem.sizes, math.prod(problem.batch)
    needed = members * groups, members * n, p, k
    size = _holding(*needed)
    if job.general is None or model.work != FLOAT64 or not all(size):
        return None
    if max(size.rows * (size.p + size.k), size.fits * size.k * size.p**2) > plan.small:
        return None
    return size if all(word_count(piece, FLOAT64) == 1 for piece in (*problem.X, *problem.y)) else None


@functools.lru_cache
def _holding(*counts: int) -> Size:
    return Size(*(next((size for size in sizes if size >= count), 0) for sizes, count in zip(SIZES.values(), counts)))


def run(
    job: Job, problem: Problem, state: State, labels: Array | None, grouping: Grouping | None, size: Size, plan: Plan
) -> Any:
    """The results (fits, k or 1, ...), given a state in that form and a problem whose model is settled."""
    (n, p, k), model, members = problem.sizes, problem.model, math.prod(problem.batch)
    general: General = job.general  # type: ignore[assignment]
    order: Any = slice(None)
    count = np.full(members, n)
    if grouping is not None:
        count = grouping.cuts[-1]
        order = grouping.rows(np.arange(len(count)), 0 * count, count)
        n, count = int(count.sum()), np.tile(count, members)
    fits, ends = len(count), (size.rows * size.p, size.rows * (size.p + size.k))

    table = aligned_zeros(ends[1] + size.rows, FLOAT64)
    X, y, weights = (
        part.reshape(size.rows, -1)[: members * n].reshape(*problem.batch, n, len(part) // size.rows)
        for part in (table[: ends[0]], table[ends[0] : ends[1]], table[ends[1] :])
    )
    _fill(X, problem.X, order)
    _fill(y, problem.y, order)
    if problem.weights is None:
        weights.fill(1)
    else:
        _fill(weights, (problem.weights,), order)
    if model.drop:
        weights[np.isnan(X).any(-1) | np.isnan(y).any(-1)] = 0
    places = np.full(size.fits + 2, members * n, np.int32)
    places[:fits], places[-1] = np.cumsum(count) - count, fits
    if labels is not None:
        labels = _padded(np.broadcast_to(labels[..., order], (*problem.batch, n)).ravel(), size.rows)

    design, targets = general.widen(state, fits, p, size.p, model)
    state = State(*jax.tree.map(lambda leaf: _padded(leaf, size.fits), (design, targets)))
    state = state._replace(targets=jax.tree.map(lambda leaf: _padded(leaf, size.fits, size.k), state.targets))
    options = general.kernel or job.kernel, job.reads == "line", model._replace(drop=False, precision=()), size, plan
    results = call(_on_table, options, table, places, state, labels, brief=True)
    return jax.tree.map(lambda leaf: leaf[:fits, :k].copy(), general.narrow(results, p, size.p))


def _fill(room: np.ndarray, pieces: Pieces, order: Any) -> None:
    first = 0
    for piece in pieces:
        values = piece if type(piece) is np.ndarray and piece.dtype.kind != "V" else to_words(piece, FLOAT64, 1)[0]
        room[..., first : first + piece.shape[-1]] = values[..., order, :]
        first += piece.shape[-1]


def _padded(array: np.ndarray, *sizes: int) -> np.ndarray:
    """With zeros, up to `sizes` along the first axes."""
    if array.shape[: len(sizes)] == sizes:
        return array
    room = np.zeros(sizes + array.shape[len(sizes) :], array.dtype)
    room[tuple(map(slice, array.shape))] = array
    return room


def _on_table(
    options: tuple[Kernel, bool, Model, Size, Plan], table: Array, places: Array, state: State, labels: Array | None
) -> Any:
    """`places` holds the bounds of the fits, and then the number of those that are real."""
    (kernel, in_line, model, size, plan), bounds = options, places[:-1]
    X, y, weights = (
        Strips([Strip(table, jnp.int32(size.rows * first), columns, False)], size.rows)
        for first, columns in ((0, size.p), (size.p, size.k), (size.p + size.k, 1))
    )
    if not in_line:
        source = Source(Rows((X,), (y,), weights), Segments(bounds[:-1], jnp.diff(bounds)), (), TILE, False, plan)

        def one(fit: Array) -> Any:  # alone, since vectors across fits take twice as long to compile
            layout = source.layout(Choice(fit, 1, jnp.int32(0), size.k), 4 * TILE * (size.p + size.k))
            return kernel(layout, jax.tree.map(lambda leaf: cut(leaf, fit, 1), state), model)

        results = in_steps(one, [size.fits], [1], steps=places[-1])
        return native(lambda: pack(results))
    X, y, weights = (strips.run(jnp.int32(0), size.rows) for strips in (X, y, weights))
    codes = (jnp.arange(size.rows)[:, None] >= bounds[1:]).sum(1, dtype=jnp.int32) if size.fits > 1 else None
    model = model._replace(serial=False, num_groups=None if codes is None else size.fits)
    return run_open((kernel, model), Rows((X,), (y,), weights[:, 0]), state, codes, labels)
