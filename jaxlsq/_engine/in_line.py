"""From the host, the jobs that read all the rows of a fit in line. Each block holds whole fits."""

import math
from typing import Any

import jax
import numpy as np

from jaxlsq._engine.blocks import bucket, call, in_blocks, slices
from jaxlsq._engine.host_shapes import runs_of_fits
from jaxlsq._engine.unsealed import run_open
from jaxlsq._input.problem import Problem
from jaxlsq._input.types import Array
from jaxlsq._input.words import narrow_codes
from jaxlsq._kernels.plan import Plan
from jaxlsq._layouts.grouping import group_rows
from jaxlsq._layouts.layout import Kernel, State

# Of each row's scores, that such a kernel holds.
COPIES = 8


def run(kernel: Kernel, problem: Problem, state: State, labels: Array | None, plan: Plan) -> Any:
    (n, p, k), batch, groups = problem.sizes, problem.batch, problem.model.num_groups
    most_rows = bucket(plan.block // (COPIES * (p + 1) * k))
    if math.prod(batch) * n <= most_rows or not (batch or groups):
        return _block(kernel, problem, state, labels)
    if batch:
        size = min(bucket(max(most_rows // (math.prod(batch[1:]) * n), 1)), batch[0])

        def members(part: slice) -> Any:  # the last block overlaps its neighbour, so all have one shape
            arrays, own, ids = jax.tree.map(
                lambda leaf: leaf if len(leaf) == 1 else leaf[part], (problem.arrays, state, labels)
            )
            return _block(kernel, problem.with_arrays(arrays)._replace(batch=(size, *batch[1:])), own, ids)

        places = [(slice(part.stop - size, part.stop),) for (part,) in slices(batch[0], size)]
        return in_blocks(members, places, batch[:1])

    grouping = group_rows(problem.codes, groups or 1)  # type: ignore[arg-type]
    count = grouping.cuts[-1]
    most_groups = bucket(math.ceil(len(count) * most_rows / max(count.sum(), 1)), 4)

    def some_groups(part: slice) -> Any:
        rows = grouping.rows(np.arange(part.start, part.stop), 0 * count[part], count[part])
        X, y, weights, ids = jax.tree.map(lambda leaf: leaf[rows], (*problem.arrays[:3], labels))
        codes = np.repeat(np.arange(part.stop - part.start, dtype=np.int32), count[part])
        own = problem._replace(X=X, y=y, weights=weights, codes=codes)
        return _block(kernel, own, jax.tree.map(lambda leaf: leaf[part], state), ids, most_rows, most_groups)

    return in_blocks(some_groups, [(part,) for part in runs_of_fits(count, most_groups, most_rows)], [len(count)])


def _block(
    kernel: Kernel, problem: Problem, state: State, labels: Array | None, least_rows: int = 32, least_groups: int = 1
) -> Any:
    """With rows of weight 0 and empty groups added, so that similar sizes share a program."""
    rows, model, n, axis = problem.rows(), problem.model._replace(serial=False), problem.sizes[0], len(problem.batch)
    groups = jax.tree.leaves(state)[0].shape[axis]

    def pad(arrays: Any, extra: int, value: int = 0) -> Any:
        def one(leaf: np.ndarray) -> np.ndarray:
            return np.pad(leaf, [(0, extra * (i == axis)) for i in range(leaf.ndim)], constant_values=value)

        return jax.tree.map(one, arrays)

    if rows.weights is None:
        rows = rows._replace(weights=np.ones((*[1] * axis, n), rows.y[0].dtype))
    extra = bucket(max(n, least_rows), 4) - n
    if model.num_groups is not None:
        room = bucket(max(groups, least_groups), 4)
        model, state = model._replace(num_groups=room), pad(state, room - groups)
    codes = pad(narrow_codes(problem.codes), extra, -1)
    sums = call(run_open, (kernel, model), pad(rows, extra), state, codes, pad(labels, extra))
    return jax.tree.map(lambda leaf: leaf[(*[slice(None)] * axis, slice(groups))], sums)
