"""The few shapes of block that the host compiles for."""

from collections.abc import Iterator

import numpy as np

from jaxlsq._engine.blocks import bucket
from jaxlsq._engine.host_block import Shape
from jaxlsq._engine.job import MIN_TARGETS, Job, fits_per_block
from jaxlsq._engine.staging import HostRows
from jaxlsq._input.problem import Problem
from jaxlsq._kernels.plan import Plan, group_tile, longest_tile
from jaxlsq._layouts.grouping import is_panel

# Below this many elements a kernel takes less time than its dispatch, so all smaller calls may as well share it.
SMALL = 1 << 10
# Any number of targets up to this has its own kernel, and so has any number in a call of more than so many values.
FEW_TARGETS, WORTH_COMPILING = 16, 1 << 24
# Reading a table by stretches pays if it has more than so many, and each saves so many scattered reads per group.
FEWEST_STRETCHES, FEWEST_READS = 2, 64


def block_shape(count: np.ndarray, p: int, k: int, plan: Plan, block: int) -> Shape:
    """For fits of `count` rows each, in blocks of about `block` elements."""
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


def stretch_shape(job: Job, problem: Problem, groups: int, plan: Plan) -> Shape | None:
    """A block that holds all groups' rows in a stretch of the table, if that pays should they be out of order.

    Gathering whole groups instead misses the cache at every row.
    """
    (n, p, k), fits = problem.sizes, bucket(groups, 4)
    rows = bucket(plan.block // (p + k), 4)
    length = group_tile(rows, fits, p + k)
    most_fits = min(rows * len(problem.X) // FEWEST_READS, fits_per_block(length, False, p, k, 4 * plan.block, plan))
    if n <= FEWEST_STRETCHES * rows or fits > most_fits or job.targets_per_block(n, p, k, plan) < k:
        return None
    return None if is_panel(np.asarray(problem.codes).ravel()) else Shape(fits, rows, length, False, plan)


def block_targets(job: Job, data: HostRows, plan: Plan) -> int:
    """One of a few sizes, unless the call is large enough to repay a kernel of its own."""
    # Half a block, since the kernels for many targets hold a second copy of it.
    size = job.targets_per_block(data.n, data.p, data.k, plan._replace(block=plan.block // 2))
    if size == data.k and (
        size <= max(FEW_TARGETS, data.p) or job.per_target == "joint" or data.fits * data.n * size > WORTH_COMPILING
    ):
        return size
    size = bucket(min(size, -(-data.k // 2)), 4)
    # At a stride of a large power of two, a target's rows would all map to the same cache lines.
    return min(size + 8 * (size >= MIN_TARGETS), data.k)


def runs_of_fits(count: np.ndarray, most_fits: int, most_rows: int | None) -> Iterator[slice]:
    """Each fills a block. A fit of more rows than a block holds stands alone."""
    ends = None if most_rows is None else np.cumsum(count)
    first = 0
    while first < len(count):
        stop = min(first + most_fits, len(count))
        if ends is not None:
            room = ends[first] - count[first] + most_rows
            stop = max(first + 1, min(stop, int(np.searchsorted(ends, room, "right"))))
        yield slice(first, stop)
        first = stop
