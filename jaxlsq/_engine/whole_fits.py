"""From the host, work that needs all the rows of a fit at once. It runs on blocks that hold whole fits."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlsq._engine.blocks import bucket, in_blocks, slices
from jaxlsq._engine.host_shapes import runs_of_fits
from jaxlsq._input.problem import Problem
from jaxlsq._layouts.grouping import group_rows


class Room(NamedTuple):
    """What to pad a block to, so that all the blocks of a call share a program."""

    rows: int = 0
    groups: int = 0


class Share(NamedTuple):
    """Some of the fits of a call. One that is longer than a block stands alone, and is no group."""

    problem: Problem
    per_row: Any
    per_fit: Any
    place: tuple[slice, ...]  # in the batch, or else among the groups
    room: Room = Room()


def each_share(function: Callable[[Share], Any], problem: Problem, per_row: Any, per_fit: Any, most_rows: int) -> Any:
    """Join the results, which like `per_fit` are (*batch, groups, ...). `per_row` holds arrays (*batch, n, ...)."""
    n, batch, groups = problem.sizes[0], problem.batch, problem.model.num_groups
    if math.prod(batch) * n <= most_rows or not (batch or groups):
        return function(Share(problem, per_row, per_fit, ()))
    return (_by_members if batch else _by_groups)(function, Share(problem, per_row, per_fit, ()), most_rows)


def _by_members(function: Callable[[Share], Any], whole: Share, most_rows: int) -> Any:
    problem, batch, sizes = whole.problem, whole.problem.batch, list[int]()
    for length in reversed(batch):
        sizes.insert(0, min(length, max(most_rows // (problem.sizes[0] * math.prod(sizes)), 1)))

    def members(*place: slice) -> Any:
        def pick(leaf: np.ndarray) -> np.ndarray:
            return leaf[tuple(slice(None) if size == 1 else part for size, part in zip(leaf.shape, place))]

        arrays, extras, per_row, per_fit = jax.tree.map(pick, (problem.arrays, problem.extras, *whole[1:3]))
        own = problem.with_arrays(arrays)._replace(batch=tuple(sizes), extras=extras)
        return function(Share(own, per_row, per_fit, place))

    # The last block along each axis overlaps its neighbour, so all have one shape.
    parts = (
        [slice(part.stop - size, part.stop) for (part,) in slices(*axis)]
        for axis, size in zip(zip(batch, sizes), sizes)
    )
    return in_blocks(members, list(itertools.product(*parts)), batch)


def _by_groups(function: Callable[[Share], Any], whole: Share, most_rows: int) -> Any:
    problem = whole.problem
    grouping = group_rows(problem.codes, problem.model.num_groups)  # type: ignore[arg-type]
    count = grouping.cuts[-1]
    room = Room(most_rows, bucket(max(math.ceil(len(count) * most_rows / max(count.sum(), 1)), 2), 4))

    def some_groups(place: slice) -> Any:
        part, alone = place, count[place.start] > most_rows
        if place.stop == len(count) and not alone:  # it overlaps its neighbour, to be as large as the others
            part = slice(len(count) - next(runs_of_fits(count[::-1], room.groups, most_rows)).stop, len(count))
        rows, size = grouping.rows(np.arange(part.start, part.stop), 0 * count[part], count[part]), len(count[part])
        X, y, weights, extras, per_row = jax.tree.map(
            lambda leaf: leaf[rows], (*problem.arrays[:3], problem.extras, whole.per_row)
        )
        ridge, per_fit = jax.tree.map(
            lambda leaf: leaf if len(leaf) == 1 else leaf[part], (problem.ridge, whole.per_fit)
        )
        codes = None if alone else np.repeat(np.arange(size, dtype=np.int32), count[part])
        model = problem.model._replace(num_groups=None if alone else size)
        own = problem._replace(X=X, y=y, weights=weights, ridge=ridge, codes=codes, model=model, extras=extras)
        results = function(Share(own, per_row, per_fit, (place,), Room() if alone else room))
        return jax.tree.map(lambda leaf: leaf[place.start - part.start :], results)

    return in_blocks(some_groups, [(part,) for part in runs_of_fits(count, room.groups, most_rows)], [len(count)])
