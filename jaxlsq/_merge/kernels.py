"""Making, merging and solving packed moments, in rows (fits, size) of int64, and running that on host or device."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq._merge.packing import Packing, Record, add_patterns
from jaxlsq._merge.part import from_sums, merge, shift, solve_part
from jaxlsq._reduce.layouts import Layout
from jaxlsq._reduce.plan import Plan
from jaxlsq._reduce.source import Choice
from jaxlsq._reduce.tiles import cross_products
from jaxlsq._rows.types import FLOAT32, Array, Model, Rows
from jaxlsq._run.blocks import batch_shape, open_source
from jaxlsq._run.dispatch import host_plan
from jaxlsq._run.host import bucket
from jaxlsq._run.sealed import own_settings, sealed
from jaxlsq._run.workers import in_parallel
from jaxlsq._solve.first_pass import find_centre, storable
from jaxlsq._solve.lanes import across_fits
from jaxlsq._solve.solution import Solution

# Maps a packing, a settled model and arrays (fits, ...) to a pytree of such arrays.
Kernel: TypeAlias = Callable[..., Any]

# All calls on up to this many fits share one compiled block.
FEWEST_FITS = 64


class Job(NamedTuple):
    kernel: Kernel
    packing: Packing
    model: Model

    def __call__(self, plan: Plan, *arrays: Array | None) -> Any:
        model = plan.settle(self.model)
        return self.kernel(self.packing, model._replace(result=FLOAT32) if model.work == FLOAT32 else model, *arrays)


def reduce_rows(layout: Layout, _: None, model: Model) -> Array:
    """Read the rows of some fits, and return their packed moments."""
    model = model._replace(result=np.dtype(model.work))  # the centre is kept in the state, not in a result
    centre = find_centre(layout, model)
    return _pack_sums(layout.sum(cross_products, centre, model), centre, layout.depth(), model)


@functools.partial(jax.jit, static_argnames="model")
def _pack_sums(sums: Any, centre: Any, depth: Array, model: Model) -> Array:
    packing = Packing(centre.X.shape[1], centre.y.shape[1])
    part, depth = across_fits(from_sums, model, *packing, sums, centre, depth)
    precision = jnp.broadcast_to(np.asarray(model.precision or 0, model.work), centre.X.shape)
    return jnp.where(part.count[:, None] > 0, packing.encode(Record(part, depth, precision)), 0)


def merge_bits(packing: Packing, model: Model, a: Array, b: Array) -> Array:
    """A long chain of merges would use up float32's digits, so there the sums that grow are added in double words."""
    in_double_words = model.work == FLOAT32

    def merge_records(a: Record, b: Record) -> Record:
        depth = jnp.maximum(a.depth, b.depth) + (0 if in_double_words else 1)
        return Record(merge(a.part, b.part), depth, jnp.maximum(a.precision, b.precision))

    def merge_rows(*rows: Array) -> Array:
        records = (packing.decode(bits, np.dtype(model.work)) for bits in rows)
        return packing.encode(across_fits(merge_records, model, *packing, *records))

    if in_double_words:
        # A merge is linear in the products. Without them it gives just what they gain from the move of the centre.
        products, weight = packing.slots_of("second", "squares"), packing.slots_of("weight")
        moved = merge_rows(jnp.where(products, 0, a), jnp.where(products, 0, b))
        merged = jnp.where(products | weight, add_patterns(a, b, jnp.where(products, moved, 0)), moved)
    else:
        merged = merge_rows(a, b)
    return jnp.where(b[:, :1] == 0, a, jnp.where(a[:, :1] == 0, b, merged))


def solve_bits(packing: Packing, model: Model, bits: Array, ridge: Array | None) -> Solution:
    def solve(record: Record, centre: Array, ridge: Array | None) -> Solution:
        return solve_part(shift(record.part, centre), record.depth, record.precision, ridge, model)

    record = packing.decode(bits, np.dtype(model.work))
    part = record.part._replace(count=jnp.minimum(record.part.count, np.iinfo(np.int32).max).astype(jnp.int32))
    centre = storable(part.centre, model) if model.intercept else jnp.zeros_like(part.centre)
    return across_fits(solve, model, *packing, record._replace(part=part), centre, ridge)


def round_bits(packing: Packing, model: Model, bits: Array) -> Array:
    """The same rows in the result's type, with the sums about a centre that it holds exactly."""
    record = packing.decode(bits, np.dtype(model.work))
    part = jax.vmap(shift)(record.part, storable(record.part.centre, model))
    return packing.join(jax.tree.map(lambda leaf: leaf.astype(model.result), record._replace(part=part)))


def on_host(job: Job, *arrays: np.ndarray | None) -> Any:
    """Run `job` on NumPy arrays (fits, ...), in blocks of a few fixed sizes. Shorter arrays are padded with zeros."""
    plan, fits = host_plan(), max(len(array) for array in jax.tree.leaves(arrays))
    size = min(bucket(max(fits, FEWEST_FITS)), bucket(plan.block // (4 * job.packing.size)))

    def block(start: int) -> Any:
        with own_settings(), jax.core.eval_context():
            return _on_block(job, plan, *jax.tree.map(lambda array: padded(array[start : start + size], size), arrays))

    return fill_in_blocks(block, fits, size)


def fill_in_blocks(block: Callable[[int], Any], total: int, size: int) -> Any:
    """Gather the pytrees (size, ...) that `block` returns for each start into NumPy arrays (total, ...)."""
    first = block(0)
    result = jax.tree.map(lambda leaf: np.empty((total, *leaf.shape[1:]), leaf.dtype), first)

    def fill(start: int) -> None:
        for whole, leaf in zip(*map(jax.tree.leaves, (result, block(start) if start else first))):
            whole[start : start + size] = np.asarray(leaf)[: total - start]

    list(in_parallel(fill, range(0, total, size)))
    return result


def padded(array: np.ndarray, size: int) -> np.ndarray:
    if len(array) == size:
        return array
    return np.concatenate([array, np.zeros((size - len(array), *array.shape[1:]), array.dtype)])


@functools.partial(jax.jit, static_argnums=(0, 1))
def _on_block(job: Job, plan: Plan, *arrays: Array | None) -> Any:
    return job(plan, *arrays)


def on_device(job: Job, *arrays: Any) -> Any:
    """Run `job` on words (*batch, size, 2), the first of which sets the batch axes, and on penalties (*batch)."""
    return sealed(over_words, job, *arrays, batch=arrays[0].ndim - 2)


def over_words(plan: Plan, job: Job, *arrays: Any) -> Any:
    rank = arrays[0].ndim - 2
    batch = jnp.broadcast_shapes(*(array.shape[:rank] for array in jax.tree.leaves(arrays)))

    def flat(array: Array) -> Array:
        array = lax.bitcast_convert_type(array, jnp.int64) if array.dtype == jnp.uint32 else array
        return jnp.broadcast_to(array, batch + array.shape[rank:]).reshape(math.prod(batch), *array.shape[rank:])

    return jax.tree.map(lambda leaf: _export(leaf, batch, job.model), job(plan, *jax.tree.map(flat, arrays)))


def _export(leaf: Array, batch: tuple[int, ...], model: Model) -> Array:
    leaf = leaf.reshape(*batch, *leaf.shape[1:])
    if leaf.dtype == jnp.int64:
        return lax.bitcast_convert_type(leaf, jnp.uint32)
    return leaf.astype(model.result) if leaf.dtype.kind == "f" else leaf


def reduce_all(plan: Plan, model: Model, rows: Rows, codes: Array | None) -> tuple[Array, Array]:
    """The words (*batch, groups, size, 2) of rows on the device, and zeros (*batch, groups, size)."""
    model, zero = plan.settle(model), jnp.int32(0)
    source = open_source(plan, model, rows, codes, batch_shape(rows, codes))
    everything = Choice(zero, math.prod(source.batch) * source.groups, zero, rows.y[0].shape[-1])
    words = _export(
        reduce_rows(source.layout(everything, plan.block), None, model), (*source.batch, source.groups), model
    )
    return words, jnp.zeros(words.shape[:-1], model.result)
