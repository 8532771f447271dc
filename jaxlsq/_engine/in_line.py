"""From the host, the jobs that read the rows of a fit in line: whole fits at a time, or a long fit by stretches."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlsq._engine.blocks import bucket, call
from jaxlsq._engine.job import Job
from jaxlsq._engine.unsealed import run_open
from jaxlsq._engine.whole_fits import Room, Share, each_share
from jaxlsq._input.problem import Problem
from jaxlsq._input.types import Array
from jaxlsq._input.words import narrow_codes
from jaxlsq._kernels.plan import Plan
from jaxlsq._layouts import cells
from jaxlsq._layouts.layout import Kernel, State

# Of each row's scores, that such a kernel holds.
COPIES = 8
# Brief reads of a long fit share a program up to this many rows.
FEWEST_ROWS = 1024


class LongFit(NamedTuple):
    """One fit, with no batch axes, that has more rows than a block holds."""

    problem: Problem
    state: State
    labels: Array | None
    stretch: int  # the rows that a block holds

    def read(self, kernel: Kernel, rows: slice | np.ndarray, labelled: bool = True, brief: bool = False) -> Any:
        """What `kernel` gives if these are all the rows. Rows of weight 0 fill the stretch, unless it is `brief`."""
        arrays, labels = jax.tree.map(lambda leaf: leaf[rows], (self.problem.arrays, self.labels if labelled else None))
        return _block(
            kernel, self.problem.with_arrays(arrays), self.state, labels, Room(FEWEST_ROWS if brief else self.stretch)
        )


def run(job: Job, problem: Problem, state: State, labels: Array | None, plan: Plan) -> Any:
    _, p, k = problem.sizes
    most_rows = bucket(plan.block // (COPIES * (p + 1) * k))

    def of_share(share: Share) -> Any:
        own, rank = share.problem, len(share.problem.batch)
        if own.sizes[0] <= most_rows or own.codes is not None or job.by_stretches is None:
            return _block(job.kernel, own, share.per_fit, share.per_row, share.room)
        assert math.prod(own.batch) == 1
        arrays, state, labels = jax.tree.map(lambda leaf: leaf[(0,) * rank], (own.arrays, share.per_fit, share.per_row))
        found = job.by_stretches(LongFit(own.with_arrays(arrays)._replace(batch=()), state, labels, most_rows))
        return jax.tree.map(lambda leaf: leaf[(None,) * rank], found)

    return each_share(of_share, problem, labels, state, most_rows)


def _block(kernel: Kernel, problem: Problem, state: State, labels: Array | None, room: Room) -> Any:
    """With rows of weight 0 and empty groups added, so that similar sizes share a program."""
    rows, model, n, axis = problem.rows(), problem.model._replace(serial=False), problem.sizes[0], len(problem.batch)
    groups = jax.tree.leaves(state)[0].shape[axis]

    def pad(arrays: Any, extra: int, value: int = 0) -> Any:
        def one(leaf: np.ndarray) -> np.ndarray:
            return np.pad(leaf, [(0, extra * (i == axis)) for i in range(leaf.ndim)], constant_values=value)

        return jax.tree.map(one, arrays) if extra else arrays

    if rows.weights is None:
        rows = rows._replace(weights=np.ones((*[1] * axis, n), rows.y[0].dtype))
    extra, codes = bucket(max(n, room.rows, 32), 4) - n, narrow_codes(problem.codes)
    if labels is not None:  # NumPy finds them many times sooner than XLA sorts
        labels = cells.Cells(pad(cells.on_host(codes, labels, groups).ids, extra), None, None)
    if model.num_groups is not None:
        size = bucket(max(groups, room.groups), 4)
        model, state = model._replace(num_groups=size), pad(state, size - groups)
    sums = call(run_open, (kernel, model), pad(rows, extra), state, pad(codes, extra, -1), labels)
    return jax.tree.map(lambda leaf: leaf[(*[slice(None)] * axis, slice(groups))], sums)
