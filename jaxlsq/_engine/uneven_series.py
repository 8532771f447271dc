"""Solving windows that differ in their number of rows, block by block from the host."""

import math
from typing import Any

import jax
import numpy as np

from jaxlsq._engine.blocks import bucket, call, in_blocks, padded
from jaxlsq._engine.host_shapes import runs_of_fits
from jaxlsq._engine.per_fit import FEWEST_FITS
from jaxlsq._engine.series import (
    TOTALS_PER_BLOCK,
    Options,
    Panel,
    Sweep,
    cut_rows,
    host_series_plan,
    most_lanes,
    on_host,
)
from jaxlsq._input.types import Array, Model
from jaxlsq._kernels.sums import Sums
from jaxlsq._kernels.workers import in_parallel
from jaxlsq._layouts.spans import Spans
from jaxlsq._solve import spans as kernels
from jaxlsq._solve.spans import Course, Start
from jaxlsq._solve.windows import LONGEST_CHUNK as CHUNK


def each_span(options: Options, series: Panel, spans: Spans) -> Any:
    """As `each_window`, for NumPy data. Each row's window ends at the row itself."""
    (finish, model, window), shape, plan = options, series.shape, host_series_plan()
    model, flat, most = plan.settle(model), series.end_to_end(), most_lanes(plan, series.packing)
    (start, end), row, members = spans.segments(), np.arange(shape[-1], dtype=np.int32), math.prod(shape[:-1])

    def for_all(arrays: Any) -> Any:
        return arrays if members == 1 else jax.tree.map(lambda leaf: np.tile(leaf, members), arrays)

    by_row = Course(flat.rows, *for_all((end - row, None, spans.decay(row, end))))
    by_row = jax.tree.map(np.ascontiguousarray, by_row)
    forwards = Course(flat.rows, *for_all((row - start, spans.decay(row - 1, row), None)))
    courses = jax.tree.map(lambda leaf: leaf[::-1], by_row), forwards
    after, before = in_parallel(lambda course: _sums_before(model, course, most), courses)

    # Windows in a row that start in one chunk of the backward course share a lane, which adds up that chunk.
    total, firsts = (
        len(flat.position),
        spans.first + np.arange(0, members * len(row), len(row), dtype=np.int32)[:, None],
    )
    chunk, slot = np.divmod((total - 1 - firsts).ravel(), CHUNK)
    opens = np.concatenate([[True], chunk[1:] != chunk[:-1]])
    source, lane = chunk[opens], np.cumsum(opens, dtype=np.int32) - 1
    starts = Start(lane, slot, *for_all((spans.first < start, spans.decay(start - 1, row))))
    lanes = min(bucket(max(math.ceil(total / CHUNK), FEWEST_FITS)), most)
    room = lanes + max(lanes // 8, CHUNK + 1)

    def block(part: slice) -> Any:
        own, extra = cut_rows((starts, flat.extra), part.start, lanes, CHUNK)
        chunks = source.take(lane[part.start] + np.arange(room), mode="clip")
        earlier = _backwards(by_row, chunks), jax.tree.map(lambda leaf: leaf[chunks], after)
        later = cut_rows(forwards, part.start, lanes, CHUNK), cut_rows(before, part.start // CHUNK, lanes)
        return call(
            kernels.each_span,
            (finish, model),
            earlier,
            later,
            own._replace(lane=own.lane - lane[part.start]),
            extra,
            window,
        )

    parts = runs_of_fits(np.add.reduceat(opens, np.arange(0, total, CHUNK), dtype=np.intp), lanes, room - 1)
    results = in_blocks(block, [(slice(part.start * CHUNK, min(part.stop * CHUNK, total)),) for part in parts], [total])
    return jax.tree.map(lambda leaf: leaf.reshape(*shape, *leaf.shape[1:]), results)


def _backwards(course: Course, chunks: np.ndarray) -> Course:
    """These chunks, counted from the last row."""
    rows = len(course.position) - 1 - (chunks[:, None] * CHUNK + np.arange(CHUNK))
    return jax.tree.map(lambda leaf: leaf.take(rows, 0, mode="clip"), course)


def _sums_before(model: Model, course: Course, lanes: int) -> Sums:
    """Those that each chunk starts from."""
    chunks = math.ceil(len(course.position) / CHUNK)

    def inputs(first: int, count: int) -> tuple[Model, Course]:
        return model, cut_rows(course, first * CHUNK, count, CHUNK)

    carries = on_host(Sweep(kernels.chunk_carries, inputs, TOTALS_PER_BLOCK * lanes), chunks)
    size, doublings = bucket(max(chunks, FEWEST_FITS), 2), np.int32((int(course.position.max()) // CHUNK).bit_length())
    return call(kernels.sums_before, CHUNK, jax.tree.map(lambda leaf: padded(leaf, size), carries), doublings)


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
