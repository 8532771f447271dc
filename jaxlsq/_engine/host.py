"""Running a job from the host. NumPy data reaches the device in blocks of a few fixed shapes.

Nothing is copied whole, any stride or type works, and a call on slightly different sizes compiles nothing.
"""

import math
from typing import Any

import jax
import numpy as np

from jaxlsq._engine import host_block, in_line, small
from jaxlsq._engine.blocks import host_plan, in_blocks, padded, slices
from jaxlsq._engine.host_shapes import block_shape, block_targets, runs_of_fits, stretch_shape
from jaxlsq._engine.job import Again, Job
from jaxlsq._engine.one_design import with_one_design
from jaxlsq._engine.sealed import own_settings
from jaxlsq._engine.staging import HostRows
from jaxlsq._engine.streamed import Streamed
from jaxlsq._input.problem import Problem
from jaxlsq._input.types import FLOAT32, Array
from jaxlsq._input.words import is_float
from jaxlsq._kernels.plan import Plan
from jaxlsq._kernels.steps import pick
from jaxlsq._layouts.grouping import Grouping, group_rows
from jaxlsq._layouts.layout import Kernel, State

# Repair holds many temporaries, so its blocks are smaller by this factor. Smaller still, dispatch would dominate.
AGAIN_SMALLER = 8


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
        return in_line.run(job, problem._replace(model=model), state, labels, plan)
    if problem.codes is not None:
        stretch = stretch_shape(job, problem, groups, plan)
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
    stretch = None if grouping is None or len(grouping.bounds) == 1 else stretch_shape(job, problem, data.fits, plan)
    # Members that have since become targets make the rows wider, and then a stretch may no longer fit in a block.
    if grouping is not None and stretch is not None and np.diff(grouping.cuts.sum(1)).max() <= stretch.rows:
        everywhere = Streamed(data, fits, grouping.cuts, slice(0, data.k), stretch)
        return in_blocks(lambda _: _stream(job.kernel, everywhere, state), slices(data.fits, data.fits), [data.fits])
    size = block_targets(job, data, plan)
    block = plan.block if data.fits == 1 else plan.block * size // job.load(data.p, size)
    return _each(job.kernel, data, fits, size, state, plan, block)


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
    shape = block_shape(count, data.p, size, plan, block)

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
    parts = runs_of_fits(count, shape.fits, None if shape.single else shape.rows)
    places = [(part, slice(first, first + size)) for part in parts for first in firsts]
    return in_blocks(run_block, places, (len(fits), k))


def _stream(kernel: Kernel, layout: Streamed, state: State) -> Any:
    with own_settings(), jax.core.eval_context():
        return kernel(layout, jax.tree.map(lambda leaf: padded(leaf, layout.shape.fits), state), layout.data.model)
