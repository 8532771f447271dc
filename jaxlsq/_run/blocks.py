"""All the fits of a call on one device: a first pass block by block, then repair for those that need it."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxlsq._reduce.layouts import Kernel
from jaxlsq._reduce.ordering import find_segments, true_indices
from jaxlsq._reduce.plan import Plan, even_part, group_tile, longest_tile
from jaxlsq._reduce.source import Choice, Source
from jaxlsq._rows.types import Array, Model, Rows
from jaxlsq._run.one_design import has_one_design, to_members, to_targets
from jaxlsq._solve.passes import OWN_ROWS, SHARED_ROWS, Passes
from jaxlsq._solve.solution import Solution, Status

# Targets per block when a long fit has more than a block holds; fewer would repeat the design's work too often.
MIN_TARGETS = 256
# Blocks of a multiple of this many fits leave vectorised kernels no remainder loop to compile.
LANES = 64


def solve_all(plan: Plan, model: Model, rows: Rows, ridge: Array | None, codes: Array | None) -> Solution:
    """Solve for rows (*batch, n, ...), codes (*batch, n) and ridge (*batch, groups); a stack has one group."""
    others = rows.X, rows.weights, ridge, codes
    if not has_one_design(model, rows.X[0].shape[-1], rows.y, others):
        return _solve(SHARED_ROWS, plan, model, rows, ridge, codes)
    y, (X, weights, ridge, codes) = to_targets(rows.y, others)
    return to_members(_solve(OWN_ROWS if model.drop else SHARED_ROWS, plan, model, Rows(X, y, weights), ridge, codes))


def _solve(passes: Passes, plan: Plan, model: Model, rows: Rows, ridge: Array | None, codes: Array | None) -> Solution:
    model = plan.settle(model)
    source = open_source(plan, model, rows, codes, batch_shape(rows, ridge, codes))
    return unflatten(source, _repair_all(passes, source, in_blocks(passes.first, source, ridge, model), ridge, model))


def on_whole_fits(kernel: Kernel, plan: Plan, model: Model, rows: Rows, state: Array) -> Any:
    """Run a kernel that needs all the rows of a fit at once on a stack. `state` is (*batch, 1, ...)."""
    source = Source(rows, None, batch_shape(rows, state), rows.X[0].shape[-2], True, plan._replace(whole=True))
    return unflatten(source, in_blocks(kernel, source, state, plan.settle(model)))


def unflatten(source: Source, results: Any) -> Any:
    """From (fits, ...) to (*batch, groups, ...)."""
    return jax.tree.map(lambda leaf: leaf.reshape(*source.batch, source.groups, *leaf.shape[1:]), results)


def batch_shape(rows: Rows, *others: Array | None) -> tuple[int, ...]:
    rank = rows.X[0].ndim - 2
    return jnp.broadcast_shapes(*(leaf.shape[:rank] for leaf in jax.tree.leaves((rows, others))))


def open_source(plan: Plan, model: Model, rows: Rows, codes: Array | None, batch: tuple[int, ...]) -> Source:
    n, p = rows.X[0].shape[-2:]
    width, plan = p + rows.y[0].shape[-1], plan.working_as(model)
    if codes is None or model.num_groups is None:
        length = even_part(n, longest_tile(width))
        return Source(rows, None, batch, length, length == n, plan)
    length = min(n, group_tile(n, model.num_groups, width))
    return Source(rows, find_segments(plan, model.num_groups, codes), batch, length, length == n, plan)


def targets_per_block(k: int, p: int, length: int, plan: Plan) -> int:
    return even_part(k, max(plan.block // length - p, MIN_TARGETS, p))


def fits_per_block(length: int, single: bool, p: int, targets: int, block: int, whole: bool = False) -> int:
    """Whole fits fill a block with their rows. Tiled ones are read in many steps, and count by their sums."""
    sums = (p + 1) * ((min(p + 1, length) if whole else p + 1) + targets)
    return max(1, block // (length * (p + targets) + sums if single else 8 * sums))


def in_blocks(kernel: Kernel, source: Source, state: Array | None, model: Model) -> Any:
    """Run a kernel whose results are (fits, k or 1, ...) on all fits and targets, a block at a time."""
    fits, plan = math.prod(source.batch) * source.groups, source.plan
    p, k = source.rows.X[0].shape[-1], source.rows.y[0].shape[-1]
    targets = targets_per_block(k, p, source.length, plan)
    size = even_part(fits, fits_per_block(source.length, source.single, p, targets, plan.block, plan.whole))
    if LANES < size < fits:
        size = min(-(-size // LANES) * LANES, fits // LANES * LANES)
    across = math.ceil(k / targets)
    steps = math.ceil(fits / size) * across

    @jax.jit  # traced once, for its shapes and for the loop
    def solve(first: Array, target: Array) -> Any:
        choice = Choice(first, size, target, targets)
        return kernel(source.layout(choice, plan.block), source.per_fit(state, choice.indices()), model)

    zero = jnp.int32(0)
    if steps == 1:
        return solve(zero, zero)

    def step(number: Array, results: Any) -> Any:
        # The last blocks overlap their neighbours, so nothing is padded.
        first = jnp.minimum(number // across * size, fits - size)
        target = jnp.minimum(number % across * targets, k - targets)

        def put(whole: Array, part: Array) -> Array:  # the index is clamped to 0 for a field that targets share
            return lax.dynamic_update_slice(whole, part, (first, target, *[zero] * (part.ndim - 2)))

        return jax.tree.map(put, results, solve(first, target))

    return lax.fori_loop(zero, jnp.int32(steps), step, allocate(solve.eval_shape(zero, zero), fits, k, jnp.zeros))


def allocate(part: Any, fits: int, k: int, new: Any) -> Any:
    """Room for the results of all fits and targets, given those of some. Several targets share an axis of size 1."""
    return jax.tree.map(lambda leaf: new((fits, k if leaf.shape[1] > 1 else 1, *leaf.shape[2:]), leaf.dtype), part)


def _repair_all(passes: Passes, source: Source, solution: Solution, ridge: Array | None, model: Model) -> Solution:
    plan, (fits, k), p = source.plan, solution.status.shape, source.rows.X[0].shape[-1]
    flags = (solution.status == Status.ILL_CONDITIONED).reshape(-1)
    pending = flags.sum(dtype=jnp.int32)
    queue = lax.cond(pending > 0, lambda: true_indices(flags, plan), lambda: jnp.zeros(len(flags), jnp.int32))
    typical_rows = max(source.rows.X[0].shape[-2] // source.groups, source.length)
    # No more than an eighth of the fits at a time, so that repair's scratch stays a fraction of the input.
    size = min(fits_per_block(typical_rows, True, p, 1, plan.repair_block), math.ceil(fits * k / 8))

    def step(carry: tuple[Array, Solution]) -> tuple[Array, Solution]:
        done, solution = carry
        slot = done + jnp.arange(size, dtype=jnp.int32)
        live = slot < pending
        fit, target = jnp.divmod(queue[jnp.where(live, slot, done)], k)
        layout = source.layout(Choice(fit, size, target, 1), plan.repair_block, live)
        first = jax.tree.map(lambda leaf: leaf[fit, target % leaf.shape[1]][:, None], solution)
        repaired = passes.again(layout, (first, source.per_fit(ridge, fit)), model)
        fit = jnp.where(live, fit, fits)

        def put(whole: Array, part: Array) -> Array:
            return whole.at[fit, target % whole.shape[1]].set(part[:, 0], mode="drop")

        changes = {name: put(getattr(solution, name), getattr(repaired, name)) for name in passes.changed}
        return done + size, solution._replace(**changes)

    return lax.while_loop(lambda carry: carry[0] < pending, step, (jnp.int32(0), solution))[1]
