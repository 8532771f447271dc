"""Solving every window of series that stand end to end, block by block, on the host or on the device."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq._engine.blocks import bucket, call, in_blocks, slices
from jaxlsq._engine.derivatives.from_sums import harmless, tangents_from_sums
from jaxlsq._engine.derivatives.trees import is_zero, jvp_of, moving, with_tangents
from jaxlsq._engine.devices import map_batch
from jaxlsq._engine.per_fit import FEWEST_FITS
from jaxlsq._engine.sealed import default_plan, lenient, sealed
from jaxlsq._input.arrays import is_jax, namespace
from jaxlsq._input.types import Array, Model, Rows
from jaxlsq._kernels.lanes import lanes_first, lanes_last
from jaxlsq._kernels.plan import Plan, even_part
from jaxlsq._kernels.steps import in_steps
from jaxlsq._kernels.sums import Sums
from jaxlsq._solve import windows
from jaxlsq._solve.packing import Packing
from jaxlsq._solve.solution import Solution
from jaxlsq._solve.windows import LONGEST_CHUNK, Window

# A block of chunk totals may be this many times as long as one of windows, which keeps sums for every row.
TOTALS_PER_BLOCK = 8

# What to make of each window's sums, for which model and windows.
type Options = tuple[Callable[..., Any], Model, Window]


class Panel(NamedTuple):
    """The rows of series that stand end to end: arrays (*batch, n, ...), whose batch axes broadcast."""

    rows: Rows
    position: Array  # of each row in its own series; −1 if it is in none
    extra: Any  # what finishing each window needs beside its sums, such as its ridge

    @property
    def shape(self) -> tuple[int, ...]:
        return np.broadcast_shapes(*(leaf.shape[: self.position.ndim] for leaf in jax.tree.leaves(self)))

    @property
    def packing(self) -> Packing:
        return Packing(self.rows.X[0].shape[-1], self.rows.y[0].shape[-1])

    def end_to_end(self) -> Panel:
        def flat(leaf: Array) -> Array:
            rest = leaf.shape[len(shape) :]
            return namespace(leaf).broadcast_to(leaf, shape + rest).reshape(math.prod(shape), *rest)

        shape = self.shape
        return jax.tree.map(flat, self)


class Sweep(NamedTuple):
    """One run over all chunks. `kernel(*inputs(first, lanes))` has `each` results for each of `lanes` chunks.

    The kernel's first argument is static.
    """

    kernel: Callable[..., Any]
    inputs: Callable[[Any, int], tuple[Any, ...]]
    most_lanes: int
    each: int = 1


# Runs a sweep over a number of chunks, and joins the results.
type Runner = Callable[[Sweep, int], Any]


def on_host(sweep: Sweep, chunks: int) -> Any:
    """Blocks have a few fixed shapes, so other sizes and windows mostly compile nothing."""
    lanes = min(bucket(max(chunks, FEWEST_FITS)), sweep.most_lanes)

    def block(part: slice) -> Any:
        return call(sweep.kernel, *sweep.inputs(part.start // sweep.each, lanes))

    return in_blocks(block, slices(chunks * sweep.each, lanes * sweep.each), [chunks * sweep.each])


def _on_device(sweep: Sweep, chunks: int) -> Any:
    if chunks <= sweep.most_lanes:
        return sweep.kernel(*sweep.inputs(0, chunks))
    lanes = min(bucket(even_part(chunks, sweep.most_lanes), 8), sweep.most_lanes)
    return in_steps(
        lambda first: sweep.kernel(*sweep.inputs(first // sweep.each, lanes)),
        [chunks * sweep.each],
        [lanes * sweep.each],
    )


def cut_rows(arrays: Any, first: Any, *shape: int) -> Any:
    """The rows from `first` on, folded into `shape`. Beyond either end a row repeats, which no real window holds."""
    size, total = math.prod(shape), len(jax.tree.leaves(arrays)[0])
    inside = (first >= 0) & (first + size <= total)

    def clipped(leaf: Array) -> Array:
        rows = np.arange(size, dtype=np.int32) + first
        return jnp.take(leaf, rows, 0, mode="clip") if is_jax(leaf) else leaf[rows.clip(0, total - 1)]

    if size > total or isinstance(first, int):
        rows = jax.tree.map(lambda leaf: leaf[first : first + size] if inside is True else clipped(leaf), arrays)
    else:
        whole = functools.partial(lax.dynamic_slice_in_dim, start_index=first, slice_size=size)
        rows = lax.cond(inside, lambda: jax.tree.map(whole, arrays), lambda: jax.tree.map(clipped, arrays))
    return jax.tree.map(lambda leaf: leaf.reshape(*shape, *leaf.shape[1:]), rows)


def _totals(model: Model, rows: Rows, position: Array, window: Window) -> tuple[Sums, Array]:
    age = np.arange(position.shape[1], dtype=np.int32)[::-1]
    decay = None if window.rate is None else window.decay(age, np.dtype(model.work))
    return lanes_first(windows.chunk_totals(rows, position, decay, model)), position[:, -1]


def _middles(lead: int, totals: Sums, last_position: Array, steps: Array, length: int, window: Window) -> Sums:
    """For all but the first `lead` chunks."""
    found = windows.whole_chunks(lanes_last(totals), last_position, steps, length, window)
    return jax.tree.map(lambda leaf: leaf[lead:], lanes_first(found))


def _windows(options: tuple[Any, Model], own: Panel, earlier: Rows, middle: Sums | None, window: Window) -> Any:
    finish, model = options
    start = windows.no_rows(own.position[:, 0], *own.packing, model.work) if middle is None else lanes_last(middle)
    return windows.each_window(finish, own.rows, earlier, own.position, start, own.extra, window, model)


def _over_series(run: Runner, finish: Any, model: Model, window: Window, series: Panel, most: int) -> Any:
    """What `finish` makes of the window that ends at each row, as a pytree (*batch, n, ...)."""
    shape, series, length = series.shape, series.end_to_end(), windows.chunk_length(window.rows)
    total, whole_chunks = len(series.position), window.rows // length - 1
    chunks, most_totals = math.ceil(total / length), TOTALS_PER_BLOCK * most

    def for_totals(first: Any, lanes: int) -> tuple[Any, ...]:
        return model, *cut_rows((series.rows, series.position), first * length, lanes, length), window

    def for_middles(first: Any, lanes: int) -> tuple[Any, ...]:
        lead = 0 if lanes >= chunks else max(bucket(whole_chunks), FEWEST_FITS)
        return lead, *cut_rows(totals, first - lead, lead + lanes), windows.doubling_steps(window.rows), length, window

    def for_windows(first: Any, lanes: int) -> tuple[Any, ...]:
        own = cut_rows(series, first * length, lanes, length)
        earlier = cut_rows(series.rows, first * length - window.rows, lanes + 1, length)
        return (finish, model), own, earlier, cut_rows(middles, first, lanes) if whole_chunks else None, window

    if whole_chunks:
        totals = run(Sweep(_totals, for_totals, most_totals), chunks)
        # A block reads the chunks before it too, so it is several times as long as those.
        middles = run(Sweep(_middles, for_middles, max(most_totals, 4 * bucket(whole_chunks))), chunks)
    results = run(Sweep(_windows, for_windows, most, length), chunks)
    return jax.tree.map(lambda leaf: leaf[:total].reshape(*shape, *leaf.shape[1:]), results)


def most_lanes(plan: Plan, packing: Packing) -> int:
    # 15/16 keeps the stride off a power of two, at which all rows of a block would map to the same cache lines.
    return max(1, bucket(plan.block // (2 * LONGEST_CHUNK * packing.size)) * 15 // 16)


def host_series_plan() -> Plan:
    plan = default_plan()  # every row has sums and a result, so a block is no larger than a step
    return plan._replace(block=min(plan.block, plan.host_block))


def _finish_all(run: Runner, plan: Plan, options: Options, series: Panel) -> Any:
    finish, model, window = options
    return _over_series(run, finish, plan.settle(model), window, series, most_lanes(plan, series.packing))


def each_window(options: Options, series: Panel) -> Any:
    """The finished windows (*batch, n, ...), in NumPy for NumPy data."""
    if is_jax(series):
        return _sealed_windows(options, series)
    return _finish_all(on_host, host_series_plan(), options, series)


def _finish_on_device(plan: Plan, options: Options, series: Panel) -> Any:
    return _finish_all(_on_device, plan, options, series)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _sealed_windows(options: Options, series: Panel) -> Any:
    return sealed(_finish_on_device, options, series, batch=series.position.ndim - 1, caller=_sealed_windows)


@functools.partial(_sealed_windows.defjvp, symbolic_zeros=True)
def _jvp(options: Options, primals: Any, tangents: Any) -> tuple[Any, Any]:
    (series,), (moved,), result = primals, tangents, _sealed_windows(options, *primals)
    if options[0] is not windows.window_solution:
        return result, _open_tangents(options, series, moving(moved))
    d_ridge = None if series.extra is None or is_zero(moved.extra) else moved.extra
    return result, with_tangents(result, _solution_tangents(options, series, moving(moved.rows), d_ridge, result))


def _open_windows(options: Options, series: Panel) -> Any:
    """The windows of one member, summed again in the result's type by operations that JAX can differentiate."""
    (finish, model, window), (rows, position, extra) = options, series
    # In a `shard_map`, loop carries take their varying axes from the positions. Adding zeros gives those the rows'.
    position = position + sum(jnp.zeros_like(leaf, position.dtype, shape=()) for leaf in jax.tree.leaves(rows))
    clean = Panel(harmless(rows, model.drop), position, extra)
    return _over_series(_on_device, finish, model._replace(work=model.result), window, clean, len(position))


@lenient
def _open_tangents(options: Options, series: Panel, moved: dict[int, Array]) -> Any:
    def member(series: Panel, moved: dict[int, Array]) -> Any:
        return jvp_of(functools.partial(_open_windows, options), series, moved)[1]

    return map_batch(member, series.position.ndim - 1, series, moved)


@lenient
def _solution_tangents(options: Options, series: Panel, *others: Any) -> dict[str, Array]:
    def member(series: Panel, moved: dict[int, Array], d_ridge: Array | None, solution: Solution) -> dict[str, Array]:
        def parts(rows: Rows) -> Sums:
            found = _open_windows((windows.window_part, *options[1:]), Panel(rows, series.position, None))
            return found._replace(count=None)

        rule = functools.partial(tangents_from_sums, intercept=options[1].intercept)
        return jax.vmap(rule)(*jvp_of(parts, series.rows, moved), series.extra, d_ridge, solution)

    return map_batch(member, series.position.ndim - 1, series, *others)
