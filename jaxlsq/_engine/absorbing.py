"""Running the kernels of absorbed factors: on padded NumPy arrays from the host, or sealed, with their derivative."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq._engine.blocks import bucket, call, host_plan, slices
from jaxlsq._engine.by_cell import add_up, spread
from jaxlsq._engine.derivatives.trees import is_zero
from jaxlsq._engine.sealed import lenient, sealed
from jaxlsq._engine.staging import ALIGNMENT, aligned, aligned_zeros
from jaxlsq._engine.whole_fits import Room
from jaxlsq._input.arrays import Pieces, is_jax, known, namespace, width
from jaxlsq._input.types import FLOAT32, Array, Model, Words
from jaxlsq._input.words import minus, to_words, word_count
from jaxlsq._kernels.native import cut, stored
from jaxlsq._kernels.plan import Plan
from jaxlsq._kernels.steps import in_steps
from jaxlsq._kernels.workers import in_parallel
from jaxlsq._layouts.cells import Cells
from jaxlsq._layouts.factors import Factors
from jaxlsq._solve.connections import Connections, connect
from jaxlsq._solve.effects import Removal, Residue, find_effects, less_effects

# The values that a CPU reads per step. They and what is computed from them stay in its first caches.
STEP = 1 << 12
# And those that NumPy handles at a time.
HOST_STEP = 1 << 15
# Smaller calls from the host share a program.
FEWEST_ROWS, FEWEST_LEVELS = 1024, 256
# From so many rows on, a device also compiles for levels that have at least so many rows on average.
WORTH_TWO_PROGRAMS, ROWS_PER_LEVEL = 1 << 18, 16


class Absorption(NamedTuple):
    residuals: Array  # (*batch, n, c). What was not finite stays so.
    effects: list[Array]  # (*batch, levels, c) for each factor
    variation: Array  # (*batch, groups, c): the weighted squares of each column about its mean
    mean: Array
    residue: Residue


class Levels(NamedTuple):
    """The factors of a call."""

    cells: list[Cells]
    weights: Array | None  # (*batch, n)
    clusters: Sequence[Array] = ()  # (*batch, n) of int32


def absorb(X: Pieces, y: Pieces, levels: Levels, model: Model, room: Room) -> tuple[Absorption, Connections]:
    """Remove the factors from the columns of X and then y, whose residuals come apart. All gets the batch axes."""
    pieces, p, groups = (*X, *y), width(X), model.num_groups or 1
    if not is_jax(pieces, levels):
        return _on_host(pieces, p, levels, host_plan().working_as(model), groups, room)
    word, options = FLOAT32 if model.work == FLOAT32 else model.result, (groups, model.work)
    count, batch = max(word_count(piece, word) for piece in pieces), _batch(pieces, levels.cells, levels.weights)
    parts = zip(*(to_words(piece, word, count) for piece in pieces))
    words = tuple(jnp.concatenate([jnp.broadcast_to(a, batch + a.shape[-2:]) for a in part], -1) for part in parts)
    weights = None if levels.weights is None else jnp.asarray(levels.weights, word)
    still = lax.stop_gradient(levels._replace(weights=weights))
    connections = sealed(_connections, groups, still, batch=len(batch))
    found = _differentiable(options, words, weights, jax.tree.map(jnp.asarray, levels.cells))
    return found._replace(residuals=[found.residuals[..., :p], found.residuals[..., p:]]), connections


def _batch(matrices: Any, *per_row: Any) -> tuple[int, ...]:
    shapes = [leaf.shape[:-2] for leaf in jax.tree.leaves(matrices)]
    return np.broadcast_shapes(*shapes, *(leaf.shape[:-1] for leaf in jax.tree.leaves(per_row)))


def _flat(arrays: Any, batch: tuple[int, ...]) -> Any:
    """From (*batch, n, ...) to all members end to end."""

    def one(leaf: Array) -> Array:
        rest = leaf.shape[len(batch) :]
        return namespace(leaf).broadcast_to(leaf, batch + rest).reshape(math.prod(batch) * rest[0], *rest[1:])

    return jax.tree.map(one, arrays)


def _flat_levels(levels: Levels, batch: tuple[int, ...], groups: int) -> Levels:
    return Levels([cells.flat(batch, groups)._replace(label=None) for cells in levels.cells], *_flat(levels[1:], batch))


def _members(leaf: Array, batch: tuple[int, ...], size: int) -> Array:
    """The inverse of `_flat`, which also takes off any padding."""
    return leaf[: math.prod(batch) * size].reshape(*batch, size, *leaf.shape[1:])


def _step(plan: Plan, columns: int) -> int:
    return max((STEP if plan.serial else plan.block) // columns, 16)


def _layout(plan: Plan, levels: Levels, fits: int, columns: int) -> Factors:
    return Factors(levels.cells, levels.weights, fits, _step(plan, columns))


def _removal(options: tuple[Plan, int, float], words: Words, levels: Levels, aim: Any = ()) -> Removal:
    plan, fits, eps = options
    weights = None if levels.weights is None else levels.weights.astype(plan.work)
    layout = _layout(plan, levels._replace(weights=weights), fits, words[0].shape[-1])
    return find_effects(layout, words, plan.work, eps, [part.astype(plan.work) for part in aim])


def _flat_connections(options: tuple[Plan, int], levels: Levels) -> Connections:
    return connect(_layout(options[0], levels, options[1], 1), levels.clusters)


def _by_member(found: Connections, cells: list[Cells], batch: tuple[int, ...], groups: int) -> Connections:
    sizes = [factor.owner.shape[-1] for factor in cells]
    present = [_members(flags, batch, size) for flags, size in zip(found.present, sizes)]
    components = [
        (_members(first, batch, sizes[0]) % size, _members(own, batch, size) % size)
        for (first, own), size in zip(found.components, sizes[1:])
    ]
    return Connections(
        _members(found.rank, batch, groups), _members(found.unnested_rank, batch, groups), present, components
    )


def _absorption(
    residuals: Array, found: Removal, cells: list[Cells], batch: tuple[int, ...], groups: int
) -> Absorption:
    effects = [found.shift + found.effects[0], *found.effects[1:]]
    return Absorption(
        jax.tree.map(lambda leaf: _members(leaf, batch, cells[0].ids.shape[-1]), residuals),
        [_members(values, batch, factor.owner.shape[-1]) for values, factor in zip(effects, cells)],
        *jax.tree.map(lambda leaf: _members(leaf, batch, groups), (found.variation, found.mean, found.residue)),
    )


def _residuals(words: Words, cells: list[Cells], found: Removal, exact: bool = True) -> Array:
    """If `exact`, they are zero in a column of which nothing but rounding is left."""
    xp, explained = namespace(words), found.residue.after == 0

    def at_rows(factor: int, values: Array) -> Array:
        return xp.take(values, cells[factor].ids, 0, mode="clip")

    residuals = less_effects(words, at_rows, found.shift, found.effects)
    if not exact or (xp is np and not explained.any()):
        return residuals
    if len(explained) > 1:
        explained = xp.take(explained, at_rows(0, cells[0].owner), 0, mode="clip")
    return residuals * ~explained


def _on_host(
    pieces: Pieces, p: int, levels: Levels, plan: Plan, groups: int, room: Room
) -> tuple[Absorption, Connections]:
    batch, n, columns = _batch(pieces, levels), pieces[0].shape[-2], width(pieces)
    rows, fits, flat = math.prod(batch) * n, math.prod(batch) * groups, _flat_levels(levels, batch, groups)
    capacity = bucket(max(rows, room.rows, FEWEST_ROWS), 8 if rows > HOST_STEP else 1)
    fits = 1 if max(fits, room.groups) == 1 else bucket(max(fits, room.groups, 64))

    def padded(values: np.ndarray, size: int, dtype: Any = np.int32) -> np.ndarray:
        whole = aligned(np.empty(size + ALIGNMENT, dtype))
        whole[: len(values)], whole[len(values) :] = values, -1
        return whole

    def padded_cells(cells: Cells) -> Cells:
        size = bucket(max(len(cells.owner), FEWEST_LEVELS, room.rows // 32), 1 if room.rows else 2)
        return Cells(padded(cells.ids, capacity), padded(cells.owner, size), None)

    weights = None if flat.weights is None else padded(flat.weights, capacity, plan.work)
    flat = Levels(list(map(padded_cells, flat.cells)), weights, [padded(labels, capacity) for labels in flat.clusters])
    words, solving = _staged(pieces, batch, capacity, plan.work), (plan, fits, float(np.finfo(plan.work).eps))
    # A block's residuals are stored by the kernel. A long fit's replace its rows, so that they take no more memory.
    brief, fits_a_block = rows <= HOST_STEP and not room.rows, capacity * columns <= 2 * plan.block
    tasks: list[Any] = [
        (_of_block, (solving, p if fits_a_block and not brief else None), words, flat._replace(clusters=())),
        (_flat_connections, (plan, fits), flat),
    ]
    (found, residuals), connections = in_parallel(lambda task: call(*task, brief=brief), tasks)
    residuals = residuals or np.split(_in_place(words, flat.cells, found, rows), [p], 1)
    connections = _by_member(connections, levels.cells, batch, groups)
    return _absorption(residuals, found, levels.cells, batch, groups), connections


def _of_block(options: tuple[Any, int | None], words: Words, levels: Levels) -> tuple[Removal, list[Array]]:
    """With the residuals either side of a column, if they are to be stored."""
    solving, split = options
    found = _removal(solving, words, levels)
    return found, [] if split is None else _stored_residuals(solving[0], words, levels.cells, found, [split])


def _stored_residuals(
    plan: Plan, words: Words, cells: list[Cells], found: Removal, splits: list[int], exact: bool = True
) -> list[Array]:
    rows, columns = words[0].shape
    size = min(_step(plan, columns), rows)

    def some(first: Array) -> list[Array]:
        own = [factor._replace(ids=cut(factor.ids, first, size)) for factor in cells]
        residuals = _residuals(tuple(cut(word, first, size) for word in words), own, found, exact)
        return jnp.split(stored(residuals.astype(words[0].dtype)), splits, 1)

    return in_steps(some, [rows], [size])


def _in_place(words: Words, cells: list[Cells], found: Removal, rows: int) -> np.ndarray:
    def subtract(part: slice) -> None:
        with np.errstate(all="ignore"):
            some = [factor._replace(ids=factor.ids[part].astype(np.intp)) for factor in cells]
            words[0][part] = _residuals(tuple(word[part] for word in words), some, found)

    in_parallel(subtract, [part for (part,) in slices(rows, max(HOST_STEP // words[0].shape[1], 1))])
    return words[0]


def _staged(pieces: Pieces, batch: tuple[int, ...], capacity: int, word: np.dtype) -> Words:
    """The columns side by side, (capacity, c)."""
    n, columns, counts = pieces[0].shape[-2], width(pieces), [word_count(piece, word) for piece in pieces]
    first = aligned(np.empty(capacity * columns + ALIGNMENT, word))
    first[math.prod(batch) * n * columns :] = 0
    flat = (first, *(aligned_zeros(len(first), word) for _ in range(1, max(counts))))
    words = tuple(values.reshape(capacity, columns) for values in flat)

    def copy(part: slice) -> None:
        first = 0
        for piece, count in zip(pieces, counts):
            for whole, values in zip(words, to_words(piece[..., part, :], word, count)):
                _members(whole, batch, n)[..., part, first : first + piece.shape[-1]] = values
            first += piece.shape[-1]

    in_parallel(copy, [part for (part,) in slices(n, n if math.prod(batch) > 1 else max(2 * HOST_STEP // columns, 1))])
    return words


def _with_few_levels(function: Callable[[list[Cells]], Any], cells: list[Cells], groups: int, rows: int) -> Any:
    """Cells that were found on a device have room for a level per row. Mostly, a small part of that will do."""
    n = cells[0].ids.shape[-1]
    roomy = [factor.owner.shape[-1] == n for factor in cells]
    if rows < WORTH_TWO_PROGRAMS or not any(roomy):
        return function(cells)
    few, shapes = -(-n // ROWS_PER_LEVEL), jax.eval_shape(function := jax.jit(function), cells)

    def with_few(cells: list[Cells]) -> Any:
        found = function(
            [Cells(f.ids, f.owner[..., :few], f.label[..., :few]) if much else f for f, much in zip(cells, roomy)]
        )
        return jax.tree.map(lambda a, b: jnp.pad(a, [(0, j - i) for i, j in zip(a.shape, b.shape)]), found, shapes)

    fit = jnp.stack([(factor.owner[..., few:] >= groups).all() for factor, much in zip(cells, roomy) if much]).all()
    return lax.cond(fit, with_few, function, cells)


def _connections(plan: Plan, groups: int, levels: Levels) -> Connections:
    batch = _batch((), levels)

    def of_cells(cells: list[Cells]) -> Connections:
        flat = _flat_levels(levels._replace(cells=cells), batch, groups)
        return _by_member(_flat_connections((plan, math.prod(batch) * groups), flat), cells, batch, groups)

    return _with_few_levels(of_cells, levels.cells, groups, math.prod(batch) * levels.cells[0].ids.shape[-1])


def _absorbed(plan: Plan, options: Any, words: Words, weights: Array | None, cells: list[Cells], aim: Any = ()) -> Any:
    (groups, work), batch, dtype = options, _batch((words, aim), weights, cells), words[0].dtype
    plan, words = plan if work is None else plan._replace(work=work), _flat(words, batch)
    # An aim has been rounded, and so cannot be met more closely than its own precision.
    eps = max(float(np.finfo(kind).eps) for kind in ([plan.work, dtype] if aim else [plan.work]))

    def of_cells(cells: list[Cells]) -> Absorption:
        flat = _flat_levels(Levels(cells, weights), batch, groups)
        own = _flat([part[..., : factor.owner.shape[-1], :] for part, factor in zip(aim, cells)], batch)
        found = _removal((plan, math.prod(batch) * groups, eps), words, flat, own)
        (residuals,) = _stored_residuals(plan, words, flat.cells, found, [], exact=not aim)
        results = _absorption(residuals, found, cells, batch, groups)
        return jax.tree.map(lambda leaf: leaf.astype(dtype) if leaf.dtype.kind == "f" else leaf, results)

    return _with_few_levels(of_cells, cells, groups, len(words[0]))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _differentiable(options: Any, words: Words, weights: Array | None, cells: list[Cells]) -> Absorption:
    return sealed(_absorbed, options, words, weights, cells, batch=words[0].ndim - 2, caller=_differentiable)


@functools.partial(_differentiable.defjvp, symbolic_zeros=True)
def _jvp(options: Any, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Absorption, Absorption]:
    found = _differentiable(options, *primals)
    d_words = [word for word in tangents[0] if not is_zero(word)]
    d_weights = None if tangents[1] is None or is_zero(tangents[1]) else tangents[1]
    d_residuals, d_effects = _changes(options, found.residuals, *primals[1:], d_words, d_weights)
    d_variation = _variation_change(options[0], *primals, found.mean, d_words, d_weights)
    still = jax.tree.map(lambda leaf: jax.custom_derivatives.zero_from_primal(leaf, symbolic_zeros=True), found)
    return found, still._replace(residuals=d_residuals, effects=d_effects, variation=d_variation)


@lenient
def _variation_change(
    groups: int, words: Words, weights: Any, cells: Any, mean: Array, d_words: Any, d_weights: Any
) -> Any:
    w = jnp.ones_like(words[0][..., 0]) if weights is None else weights
    fits = jnp.where((cells[0].ids >= 0) & (w > 0) & jnp.isfinite(w), spread(cells[0].ids, cells[0].owner), -1)
    # The mean has no derivative of its own, which a second derivative needs, so what it lacks is found here.
    centred, w = known(minus(words, spread(fits, mean))), jnp.where(fits >= 0, w, 0)[..., None]
    total = add_up(fits, w, groups)
    centred -= spread(fits, add_up(fits, w * centred, groups) / jnp.where(total > 0, total, 1))
    change = 2 * w * centred * sum(d_words) + (0 if d_weights is None else centred**2 * d_weights[..., None])
    return add_up(fits, change, groups)


@lenient
def _changes(options: Any, residuals: Array, weights: Any, cells: list[Cells], d_words: Any, d_weights: Any) -> Any:
    """With D the dummies, the residuals r and the effects α solve W(r + Dα) = Wv and DᵀWr = 0.

    So dr + (dw/w)·r and dα are the residuals and effects of dv + (dw/w)·r. The system is symmetric, and the kernel
    solves it for any right side, which gives JAX its transpose and its own derivative.
    """
    w = jnp.ones_like(residuals[..., :1]) if weights is None else weights[..., None]
    exists = (w > 0) & jnp.isfinite(w) & (cells[0].ids >= 0)[..., None]
    ids = [jnp.where(exists[..., 0], factor.ids, -1) for factor in cells]
    w, usable = jnp.where(exists, w, 1), exists & jnp.isfinite(residuals)
    reweighted = 0 if d_weights is None else jnp.where(usable, d_weights[..., None] * (known(residuals) / w), 0)
    moved = jnp.where(usable, sum(d_words), 0) + reweighted

    def system(unknowns: Any) -> Any:
        r, effects = unknowns
        fitted = jnp.where(exists, sum(map(spread, ids, effects)), 0)
        return w * (r + fitted), [add_up(own, w * r, values.shape[-2]) for own, values in zip(ids, effects)]

    def solve(_: Any, right: Any) -> Any:
        v = right[0] / w
        found = sealed(_absorbed, options, (v,), weights, cells, right[1], batch=v.ndim - 2)
        return jnp.where(exists, found.residuals, v), found.effects

    aim = [jnp.zeros_like(residuals, shape=(*moved.shape[:-2], f.owner.shape[-1], moved.shape[-1])) for f in cells]
    d_residuals, d_effects = lax.custom_linear_solve(system, (w * moved, aim), solve, symmetric=True)
    return d_residuals - reweighted, d_effects
