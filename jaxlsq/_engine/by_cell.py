"""Cells wherever their rows are: finding them, and summing and spreading in operations that JAX can differentiate."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxlsq._engine.devices import map_batch
from jaxlsq._engine.placement import is_on_host, viewed
from jaxlsq._engine.sealed import sealed
from jaxlsq._input.arrays import is_jax
from jaxlsq._input.types import Array
from jaxlsq._input.words import narrow_codes
from jaxlsq._kernels.plan import Plan
from jaxlsq._layouts import cells
from jaxlsq._layouts.cells import Cells


def find_cells(codes: Array | None, labels: Array, groups: int) -> Cells:
    """For group codes and labels (*batch, n). They are NumPy's if both are on the host."""
    if not is_on_host((codes, labels)):
        return sealed(_sorted_cells, groups, narrow_codes(codes), labels, batch=labels.ndim - 1)
    with viewed((codes, labels)) as (codes, labels):
        return cells.on_host(codes, labels, groups)


def _sorted_cells(_: Plan, groups: int, codes: Array | None, labels: Array) -> Cells:
    return cells.on_device(codes, labels, groups)


def add_up(ids: Array, values: Array, size: int) -> Array:
    """(*batch, size, ...) from values (*batch, n, ...). An id (*batch, n) that is out of range is left out."""
    rank = ids.ndim - 1
    if is_jax(ids, values):

        def member(ids: Array, values: Array) -> Array:
            room = jnp.zeros_like(values, shape=(size, *values.shape[1:]))
            return room.at[ids].add(values, mode="drop", wrap_negative_indices=False)

        return map_batch(member, rank, ids, values)
    batch = np.broadcast_shapes(ids.shape[:rank], values.shape[:rank])
    places = np.where((ids >= 0) & (ids < size), ids, size) + (size + 1) * np.arange(math.prod(batch)).reshape(
        *batch, 1
    )
    sums = np.zeros((math.prod(batch) * (size + 1), *values.shape[rank + 1 :]), values.dtype)
    np.add.at(sums, places.ravel(), np.broadcast_to(values, batch + values.shape[rank:]).reshape(-1, *sums.shape[1:]))
    return sums.reshape(*batch, size + 1, *sums.shape[1:])[(*[slice(None)] * rank, slice(size))]


def spread(ids: Array, values: Array) -> Any:
    """(*batch, n, ...) from values (*batch, size, ...). An id that is out of range gets the nearest one's."""
    rank = ids.ndim - 1
    if is_jax(ids, values):
        return map_batch(lambda ids, values: jnp.take(values, ids, 0, mode="clip"), rank, ids, values)
    if ids.size == ids.shape[-1]:
        return values.take(ids.ravel(), rank, mode="clip")
    places = ids.clip(0, values.shape[rank] - 1)
    return np.take_along_axis(values, places[(..., *[None] * (values.ndim - ids.ndim))], rank)
