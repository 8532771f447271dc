"""Solving windows that differ in their number of rows, block by block from the host."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxlsq._engine.blocks import bucket, call, padded
from jaxlsq._engine.per_fit import FEWEST_FITS
from jaxlsq._engine.series import Options, Panel, Sweep, cut_rows, host_series_plan, most_lanes, on_host
from jaxlsq._input.types import Array, Model
from jaxlsq._layouts.spans import Spans
from jaxlsq._solve import spans as kernels
from jaxlsq._solve.spans import Course
from jaxlsq._solve.windows import LONGEST_CHUNK as CHUNK
from jaxlsq._solve.windows import Window


def each_span(options: Options, series: Panel, spans: Spans) -> Any:
    """As `each_window`, for NumPy data. Each row's window ends at the row itself."""
    (finish, model, window), shape, plan = options, series.shape, host_series_plan()
    model, flat, lanes = plan.settle(model), series.end_to_end(), most_lanes(plan, series.packing)
    (start, end), row, members = spans.segments(), np.arange(shape[-1], dtype=np.int32), math.prod(shape[:-1])

    def for_all(arrays: Any) -> Any:
        return arrays if members == 1 else jax.tree.map(lambda leaf: np.tile(leaf, members), arrays)

    backwards = Course(flat.rows, *for_all((end - row, None, spans.decay(row, end))))
    suffixes = _sweep(None, model, jax.tree.map(lambda leaf: leaf[::-1], backwards), lambda *_: None, window, lanes)
    # Rows beyond the last are repeats, which only fill its chunk.
    place = len(flat.position) - 1 - (spans.first + shape[-1] * np.arange(members)[:, None]).ravel()
    given = place, *for_all((spans.first < start, spans.decay(start - 1, row))), flat.extra

    def suffix_of(first: int, count: int) -> Any:
        at, *others = cut_rows(given, first * CHUNK, count, CHUNK)
        return jax.tree.map(lambda leaf: leaf.take(at, 0), suffixes), *others

    forwards = Course(flat.rows, *for_all((row - start, spans.decay(row - 1, row), None)))
    results = _sweep(finish, model, forwards, suffix_of, window, lanes)
    return jax.tree.map(lambda leaf: leaf[: len(place)].reshape(*shape, *leaf.shape[1:]), results)


def _sweep(
    finish: Any, model: Model, course: Course, given: Callable[[int, int], Any], window: Window, most: int
) -> Any:
    chunks = math.ceil(len(course.position) / CHUNK)

    def some(first: int, lanes: int) -> Course:
        return cut_rows(course, first * CHUNK, lanes, CHUNK)

    carries = on_host(Sweep(kernels.chunk_carries, lambda *part: (model, some(*part)), 8 * most), chunks)
    size, doublings = bucket(max(chunks, FEWEST_FITS), 2), np.int32((int(course.position.max()) // CHUNK).bit_length())
    before = call(kernels.sums_before, CHUNK, jax.tree.map(lambda leaf: padded(leaf, size), carries), doublings)

    def inputs(first: int, lanes: int) -> tuple[Any, ...]:
        return (finish, model), some(first, lanes), cut_rows(before, first, lanes), given(first, lanes), window

    return on_host(Sweep(kernels.running, inputs, most, CHUNK), chunks)


def count_in_spans(used: Array, spans: Spans) -> Array:
    """(..., n): Σd over each window, from `used` (..., n), which is 1 for a usable row."""

    def running(values: Array, position: Array, step: Array) -> Array:
        for lag in 1 << np.arange(int(position.max()).bit_length()):
            values, step = (
                values + np.where(position >= lag, step * np.roll(values, lag, -1), 0),
                step * np.roll(step, lag),
            )
        return values

    (start, end), row = spans.segments(), np.arange(used.shape[-1])
    suffix = running((used * spans.decay(row, end))[..., ::-1], (end - row)[::-1], np.ones(len(row)))[..., ::-1]
    earlier = np.where(spans.first < start, suffix[..., spans.first] * spans.decay(start - 1, row), 0)
    return (earlier + running(used, row - start, spans.decay(row - 1, row))).astype(used.dtype)
