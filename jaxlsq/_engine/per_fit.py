"""Running a kernel that reads no rows, only the packed sums of each fit."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq._engine.blocks import bucket, call, host_plan, in_blocks, padded, slices
from jaxlsq._engine.sealed import sealed
from jaxlsq._input.types import FLOAT32, Array, Model
from jaxlsq._kernels.plan import Plan
from jaxlsq._solve.packing import Packing

# All calls on up to this many fits share one compiled block.
FEWEST_FITS = 64


@dataclasses.dataclass(frozen=True)
class PerFit:
    kernel: Callable[..., Any]  # maps a packing, a settled model and arrays (fits, ...) to a pytree of such arrays
    packing: Packing
    model: Model

    def __call__(self, plan: Plan, *arrays: Array | None) -> Any:
        model = plan.settle(self.model)
        return self.kernel(self.packing, model._replace(result=FLOAT32) if model.work == FLOAT32 else model, *arrays)


def on_host(job: PerFit, *arrays: np.ndarray | None) -> Any:
    """Run `job` on NumPy arrays (fits, ...), in blocks of a few fixed sizes. Shorter arrays are padded with zeros."""
    plan, fits = host_plan(), max(len(array) for array in jax.tree.leaves(arrays))
    size = min(bucket(max(fits, FEWEST_FITS)), bucket(plan.block // (4 * job.packing.size)))

    def block(part: slice) -> Any:
        return call(job, plan, *jax.tree.map(lambda array: padded(array[part], size), arrays))

    return in_blocks(block, slices(fits, size), [fits])


def on_device(job: PerFit, *arrays: Any) -> Any:
    """Run `job` on words (*batch, size, 2), the first of which sets the batch axes, and on penalties (*batch)."""
    return sealed(over_words, job, *arrays, batch=arrays[0].ndim - 2)


def over_words(plan: Plan, job: PerFit, *arrays: Any) -> Any:
    rank = arrays[0].ndim - 2
    batch = jnp.broadcast_shapes(*(array.shape[:rank] for array in jax.tree.leaves(arrays)))

    def flat(array: Array) -> Array:
        array = lax.bitcast_convert_type(array, jnp.int64) if array.dtype == jnp.uint32 else array
        return jnp.broadcast_to(array, batch + array.shape[rank:]).reshape(math.prod(batch), *array.shape[rank:])

    return jax.tree.map(lambda leaf: for_device(leaf, batch, job.model), job(plan, *jax.tree.map(flat, arrays)))


def for_device(leaf: Array, batch: tuple[int, ...], model: Model) -> Array:
    leaf = leaf.reshape(*batch, *leaf.shape[1:])
    if leaf.dtype == jnp.int64:
        return lax.bitcast_convert_type(leaf, jnp.uint32)
    return leaf.astype(model.result) if leaf.dtype.kind == "f" else leaf
