"""Tables that come in parts. Each part is reduced to moments by key, and those merge in any order."""

import functools
import itertools
import operator
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm
lazy import dask
lazy from dask.dataframe.utils import make_meta

from jaxlsq._api.moments import Moments, moments
from jaxlsq._input.encodings import storage_type
from jaxlsq._tables import table_rows
from jaxlsq._tables.design import Variables, read_observations
from jaxlsq._tables.edits import with_own_copies
from jaxlsq._tables.frames import Backend, Frame, Name, Series, new_frame, require_frame, select
from jaxlsq._tables.stacking import stacked, stacked_keys

# Small batches are pooled up to so many rows, or cells if they are wide, which makes a call's fixed cost negligible.
POOL_ROWS = 1 << 19
POOL_CELLS = 1 << 22
# Partial results per merge on Dask: few tasks, and little for one worker to hold.
FAN_IN = 4


class Subtotal(NamedTuple):
    keys: list[Series]  # of each group; none if there is one fit
    moments: Moments
    counts: np.ndarray  # the rows of each group, usable or not
    backend: Backend


class Recipe(NamedTuple):
    """What to do with each part."""

    variables: Variables
    by: list[Name]
    weights: Name
    compute_dtype: Any
    columns: list[Name]

    @classmethod
    def for_frame(cls, frame: Frame, variables: Variables, by: list[Name], weights: Name, compute_dtype: Any) -> Recipe:
        """Settle the terms, and raise for a bad call, before the bulk of the rows is read."""
        columns = list(dict.fromkeys([*variables.columns, *by, *([] if weights is None else [weights])]))
        recipe = cls(variables, by, weights, compute_dtype, columns)
        read_observations(recipe.select(frame).head(1), variables, weights)
        return recipe

    def select(self, frame: Frame) -> Frame:
        return select(frame, self.columns)


def reduce_part(recipe: Recipe, data: Any) -> Subtotal:
    frame = require_frame(data, "each part")
    keys, codes = table_rows.group(frame, recipe.by)
    counts = np.bincount(codes, minlength=len(keys[0])) if keys else np.array([len(frame)])
    arguments = read_observations(frame, recipe.variables, recipe.weights).arguments()
    if keys:
        arguments |= {"groups": codes, "num_groups": len(counts)}
    sums = moments(**arguments, multi_target=recipe.variables.multi_target, compute_dtype=recipe.compute_dtype)
    return Subtotal(keys, sums, counts, frame.implementation)


def merge(*parts: Subtotal) -> Subtotal:
    backend, names = parts[0].backend, [key.name for key in parts[0].keys]
    parts = tuple(part for part in parts if part.counts.any()) or parts[:1]  # an empty frame may have any types
    if len(parts) == 1:
        return parts[0]
    if not names:
        total = functools.reduce(operator.add, (part.moments for part in parts))
        return Subtotal([], total, np.sum([part.counts for part in parts], 0), backend)
    columns = [stacked_keys(keys) for keys in zip(*(part.keys for part in parts))]
    keys, codes = table_rows.group(new_frame(columns, {}, backend), names)
    size, places = len(keys[0]), np.split(codes, np.cumsum([len(part.counts) for part in parts])[:-1])
    aligned = (
        part.moments if np.array_equal(place, np.arange(size)) else part.moments.regroup(place, size)
        for part, place in zip(parts, places)
    )
    total = functools.reduce(operator.add, aligned)
    counts = np.bincount(codes, np.concatenate([part.counts for part in parts]), size).astype(np.int64)
    return Subtotal(keys, total, counts, backend)


def reduce_stream(batches: Iterable[Any], make_recipe: Callable[[Frame], Recipe]) -> tuple[Recipe, Subtotal]:
    frames = _frames(batches)
    if (first := next(frames, None)) is None:
        raise ValueError("the stream holds no frames; an iterator can be read only once, so make a new one")
    recipe, pending = make_recipe(first), []
    with tqdm(desc="regress", unit=" rows", unit_scale=True, leave=False, disable=None) as progress:
        for frame in _pooled(map(recipe.select, itertools.chain([first], frames))):
            pending.append(reduce_part(recipe, frame.to_native()))
            # Merging only results of like size keeps the work linear, even if every batch brings new keys.
            while len(pending) > 1 and len(pending[-2].counts) <= 2 * len(pending[-1].counts):
                pending[-2:] = [merge(*pending[-2:])]
            progress.update(len(frame))
    return recipe, functools.reduce(lambda small, large: merge(large, small), reversed(pending))


def _frames(batches: Iterable[Any]) -> Iterator[Frame]:
    backend = None
    for batch in batches:
        frame = require_frame(batch, "each batch of a stream")
        if (backend := backend or frame.implementation) is not frame.implementation:
            raise TypeError(f"the stream mixes {backend} and {frame.implementation} frames; convert them to one")
        yield frame
    if backend is None and hasattr(schema := getattr(batches, "schema", None), "empty_table"):
        yield require_frame(schema.empty_table(), "a reader's table")  # type: ignore[union-attr]


def _pooled(frames: Iterable[Frame]) -> Iterator[Frame]:
    """The same rows, with neighbouring small frames of one schema joined."""
    for _, alike in itertools.groupby(
        frames, lambda frame: [storage_type(frame.get_column(name)) for name in frame.columns]
    ):
        pool, rows = list[Frame](), 0
        for frame in alike:
            rows += len(frame)
            if rows >= min(POOL_ROWS, POOL_CELLS // len(frame.columns)):
                yield stacked([*pool, frame])
                pool, rows = [], 0
            else:  # a reader may fill the same buffer for its next batch
                pool.append(with_own_copies(frame, frame.columns))
        if pool:
            yield stacked(pool)


def reduce_partitions(data: Any, make_recipe: Callable[[Frame], Recipe]) -> tuple[Recipe, Subtotal]:
    """Reduce each partition of a Dask frame where it is, and merge in a tree. No row moves."""
    recipe = make_recipe(require_frame(make_meta(data), "a Dask frame's partition"))
    # With `delayed_pure`, a task's key follows from this name and its partition alone, so no two calls may share it.
    reduce = dask.delayed(functools.partial(reduce_part, recipe), name=f"jaxlsq-reduce-{uuid.uuid4().hex}")
    level: Sequence[Any] = [reduce(partition) for partition in data[recipe.columns].to_delayed()]
    while len(level) > 1:
        level = [dask.delayed(merge)(*level[start : start + FAN_IN]) for start in range(0, len(level), FAN_IN)]
    return recipe, level[0].compute()
