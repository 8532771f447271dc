"""Running a job from the host. NumPy data reaches the device in blocks of a few fixed shapes.

Nothing is copied whole, any stride or type works, and a call on slightly different sizes compiles nothing.
"""

import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxlsq._engine import host_block, small
from jaxlsq._engine.blocks import bucket, call, host_plan, in_blocks, padded, slices
from jaxlsq._engine.host_block import Shape
from jaxlsq._engine.job import MIN_TARGETS, Again, Job, fits_per_block
from jaxlsq._engine.one_design import with_one_design
from jaxlsq._engine.sealed import own_settings
from jaxlsq._engine.staging import HostRows
from jaxlsq._engine.streamed import Streamed
from jaxlsq._engine.unsealed import run_open
from jaxlsq._input.problem import Problem
from jaxlsq._input.types import FLOAT32, Array
from jaxlsq._input.words import is_float, narrow_codes
from jaxlsq._kernels.plan import Plan, group_tile, longest_tile
from jaxlsq._kernels.steps import pick
from jaxlsq._layouts.grouping import Grouping, group_rows, is_panel
from jaxlsq._layouts.layout import Kernel, State

# Below this many elements a kernel takes less time than its dispatch, so all smaller calls may as well share it.
SMALL = 1 << 10
# Repair holds many temporaries, so its blocks are smaller by this factor. Smaller still, dispatch would dominate.
AGAIN_SMALLER = 4
# Any number of targets up to this has its own kernel, and so has any number in a call of more than so many values.
FEW_TARGETS, WORTH_COMPILING = 16, 1 << 24
# Reading a table by stretches pays if it has more than so many, and each saves so many scattered reads per group.
FEWEST_STRETCHES, FEWEST_READS = 2, 32


def run(job: Job, problem: Problem, state: State, labels: Array | None) -> Any:
    """As `engine.run`, for NumPy data whose targets share their design."""
    plan = host_plan().working_as(problem.model)._replace(whole=job.reads == "fits")
    model = plan.settle(problem.model)
    if model.work == FLOAT32 and job.rule != "open":
        model = model._replace(result=FLOAT32)
    state = jax.tree.map(lambda leaf: leaf.astype(model.work, copy=False) if is_float(leaf.dtype) else leaf, state)
    problem, groups, grouping = problem._replace(model=model._replace(num_groups=None)), model.num_groups or 1, None
    size = small.size_for(job, problem, groups, model, plan)
    if job.reads == "line" and size is None:
        return _in_line(job.kernel, problem._replace(model=model), state, labels)
    if problem.codes is not None:
        stretch = _stretch(job, problem, groups, plan)
        grouping = group_rows(problem.codes.ravel(), groups, stretch and stretch.rows)
    if size is not None:
        return _small(job, problem, state, labels, grouping, size, plan)

    def of_members(job: Job, X: Any, y: Any, others: Any) -> Any:
        own = problem._replace(X=X, y=y, weights=others[0], batch=problem.batch[: y[0].ndim - 2])
        return _run(job, own, others[1], grouping, plan)

    return with_one_design(of_members, job, model, problem.sizes[1], problem.X, problem.y, (problem.weights, state))


def _small(
    job: Job, problem: Problem, state: State, labels: Any, grouping: Grouping | None, size: small.Size, plan: Plan
) -> Any:
    shape = (*problem.batch, 1 if grouping is None else grouping.cuts.shape[1])
    results = small.run(job, problem, _by_fit(state, shape), labels, grouping, size, plan)
    results = jax.tree.map(lambda leaf: leaf.reshape(*shape, *leaf.shape[1:]), results)
    if job.again is None or not job.again.needed(results).any():
        return results
    return _run(job, problem, state, grouping, plan, results)


def _by_fit(arrays: Any, shape: tuple[int, ...]) -> Any:
    """From (*batch, groups, ...), whose axes may have size 1, to (fits, ...)."""

    def flat(leaf: np.ndarray) -> np.ndarray:
        rest = leaf.shape[len(shape) :]
        whole = leaf if leaf.shape == shape + rest else np.broadcast_to(leaf, shape + rest)
        return whole.reshape(math.prod(shape), *rest)

    return jax.tree.map(flat, arrays)


def _run(job: Job, problem: Problem, state: State, grouping: Grouping | None, plan: Plan, results: Any = None) -> Any:
    """With the `results` of the job's first kernel, only what must be done again."""
    if grouping is not None and problem.batch:  # a block holds groups or members, so members take turns

        def of_member(member: int) -> Any:
            arrays = (*problem.arrays[:3], state, results)
            X, y, weights, own, found = jax.tree.map(lambda leaf: leaf[member % len(leaf)], arrays)
            alone = problem._replace(X=X, y=y, weights=weights, batch=problem.batch[1:])
            return _run(job, alone, own, grouping, plan, found)

        return jax.tree.map(lambda *parts: np.stack(parts), *map(of_member, range(problem.batch[0])))

    data = HostRows(problem, problem.model, grouping)
    shape = (*problem.batch, 1 if grouping is None else data.fits)
    state, results = _by_fit((state, results), shape)
    if results is None:
        results = _first(job, problem, data, state, plan)
    if job.again is not None:
        _again(job.again, data, state.design, results, plan)
    return jax.tree.map(lambda leaf: leaf.reshape(*shape, *leaf.shape[1:]), results)


def _first(job: Job, problem: Problem, data: HostRows, state: State, plan: Plan) -> Any:
    fits, grouping = np.arange(data.fits), data.grouping
    if grouping is not None and len(grouping.bounds) > 1 and (stretch := _stretch(job, problem, data.fits, plan)):
        everywhere = Streamed(data, fits, grouping.cuts, slice(0, data.k), stretch)
        return in_blocks(lambda _: _stream(job.kernel, everywhere, state), slices(data.fits, data.fits), [data.fits])
    size = _targets(job, data, plan)
    return _each(
        job.kernel,
        data,
        fits,
        size,
        state,
        plan,
        plan.block * size // job.load(data.p, size) if data.fits > 1 else plan.block,
    )


def _targets(job: Job, data: HostRows, plan: Plan) -> int:
    """Per block: one of a few sizes, unless the call is large enough to repay a kernel of its own."""
    # Half a block, since the kernels for many targets hold a second copy of it.
    size = job.targets_per_block(data.n, data.p, data.k, plan._replace(block=plan.block // 2))
    if size == data.k and (
        size <= max(FEW_TARGETS, data.p) or job.per_target == "joint" or data.fits * data.n * size > WORTH_COMPILING
    ):
        return size
    size = bucket(min(size, -(-data.k // 2)), 4)
    # At a stride of a large power of two, a target's rows would all map to the same cache lines.
    return min(size + 8 * (size >= MIN_TARGETS), data.k)


def _again(again: Again, data: HostRows, design: Any, results: Any, plan: Plan) -> None:
    """In place. The kernel is compiled only if some fit needs it."""
    flags = again.needed(results)
    if not flags.any():
        return
    fit, target = np.nonzero(flags)
    old = jax.tree.map(lambda leaf: leaf[:, None], pick(results, fit, target))
    state = State(jax.tree.map(lambda leaf: leaf[fit], design), old)
    new = _each(again.kernel, data, fit, target, state, plan, plan.block // AGAIN_SMALLER)
    for whole, leaf in zip(*map(jax.tree.leaves, (results, new))):
        whole[fit, target % whole.shape[1]] = leaf[:, 0]


def _each(kernel: Kernel, data: HostRows, fits: np.ndarray, targets: Any, state: State, plan: Plan, block: int) -> Any:
    """Run `kernel` on `fits`, in ascending order: for a number of `targets` at a time, or an array of one each."""
    k, size = (1, 1) if isinstance(targets, np.ndarray) else (data.k, targets)
    count = data.count(fits)
    shape = _shape(count, data.p, size, plan, block)

    def run_block(part: slice, columns: slice) -> Any:
        own = State(
            *(jax.tree.map(lambda leaf, at=at: leaf[at], tree) for tree, at in zip(state, (part, (part, columns))))
        )
        chosen = targets[part] if isinstance(targets, np.ndarray) else columns
        if count[part.start] <= shape.rows:
            skip = np.zeros_like(count[part])
            return host_block.run(kernel, data, fits[part], skip, count[part], chosen, own, shape, data.model)
        cuts = np.append(np.arange(0, count[part.start], shape.rows), count[part.start])[:, None]
        return _stream(kernel, Streamed(data, fits[part], cuts, chosen, shape._replace(fits=1)), own)

    # The last block of targets overlaps its neighbour, so all have one shape.
    firsts = [min(first, k - size) for first in range(0, k, size)]
    places = [(part, slice(first, first + size)) for part in _parts(count, shape) for first in firsts]
    return in_blocks(run_block, places, (len(fits), k))


def _stretch(job: Job, problem: Problem, groups: int, plan: Plan) -> Shape | None:
    """A block that holds all groups' rows in a stretch of the table, if that pays should they be out of order.

    Gathering whole groups instead misses the cache at every row.
    """
    (n, p, k), fits = problem.sizes, bucket(groups, 4)
    rows = bucket(plan.block // (p + k), 4)
    length = group_tile(rows, fits, p + k)
    most_fits = min(rows * len(problem.X) // FEWEST_READS, fits_per_block(length, False, p, k, 4 * plan.block, plan))
    if n <= FEWEST_STRETCHES * rows or fits > most_fits or job.targets_per_block(n, p, k, plan) < k:
        return None
    return None if is_panel(problem.codes.ravel()) else Shape(fits, rows, length, False, plan)


def _stream(kernel: Kernel, layout: Streamed, state: State) -> Any:
    with own_settings(), jax.core.eval_context():
        return kernel(layout, jax.tree.map(lambda leaf: padded(leaf, layout.shape.fits), state), layout.data.model)


def _shape(count: np.ndarray, p: int, k: int, plan: Plan, block: int) -> Shape:
    rows, longest, width = int(count.sum()), int(count.max()), p + k
    if plan.whole or (longest <= longest_tile(width) and longest * len(count) <= 2 * rows + SMALL):
        length = bucket(max(longest, 32 if rows * width < SMALL else 1), 1 if rows * width < block // 8 else 4)
        fits = min(bucket(len(count)), fits_per_block(length, True, p, k, block, plan))
        return Shape(fits, fits * length, length, True, plan)
    length = group_tile(rows, len(count), width)
    capacity = min(bucket(rows), max(bucket(block // width, 4), length))
    fits = min(bucket(len(count) * capacity // max(rows, 1) + 1), bucket(len(count)))
    fits = min(fits, fits_per_block(length, False, p, k, block, plan))
    return Shape(fits, max(capacity, length), length, False, plan)


def _parts(count: np.ndarray, shape: Shape) -> Iterator[slice]:
    """Runs of fits that fill a block. A fit that is longer than a block stands alone."""
    ends = None if shape.single else np.cumsum(count)
    first = 0
    while first < len(count):
        stop = min(first + shape.fits, len(count))
        if ends is not None:
            room = ends[first] - count[first] + shape.rows
            stop = max(first + 1, min(stop, int(np.searchsorted(ends, room, "right"))))
        yield slice(first, stop)
        first = stop


def _in_line(kernel: Kernel, problem: Problem, state: State, labels: Array | None) -> Any:
    """All rows as one block, with rows of weight 0 and empty groups added so that similar sizes share a program."""
    rows, model, n = problem.rows(), problem.model._replace(serial=False), problem.sizes[0]
    axis, groups = len(problem.batch), model.num_groups or 1

    def pad(arrays: Any, extra: int, value: int = 0) -> Any:
        def one(leaf: np.ndarray) -> np.ndarray:
            return np.pad(leaf, [(0, extra * (i == axis)) for i in range(leaf.ndim)], constant_values=value)

        return jax.tree.map(one, arrays)

    if rows.weights is None:
        rows = rows._replace(weights=np.ones((*[1] * axis, n), rows.y[0].dtype))
    extra = bucket(max(n, 32), 4) - n
    if model.num_groups is not None:
        model, state = model._replace(num_groups=bucket(groups, 4)), pad(state, bucket(groups, 4) - groups)
    codes = pad(narrow_codes(problem.codes), extra, -1)
    sums = call(run_open, (kernel, model), pad(rows, extra), state, codes, pad(labels, extra))
    return jax.tree.map(lambda leaf: leaf[(*[slice(None)] * axis, slice(groups))], sums)
