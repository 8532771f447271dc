"""Running a kernel in ordinary JAX operations, so that JAX can differentiate it."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxlsq._engine.by_cell import find_cells
from jaxlsq._engine.devices import map_batch
from jaxlsq._engine.sealed import lenient, sealed
from jaxlsq._input.types import Array, Model, Rows
from jaxlsq._kernels.plan import Plan, group_tile
from jaxlsq._layouts.cells import Cells
from jaxlsq._layouts.layout import Kernel, State
from jaxlsq._layouts.ordering import find_segments, locate_tiles, running_total
from jaxlsq._layouts.tiled import Open, TileTable


@lenient
def run_open(options: tuple[Kernel, Model], rows: Rows, state: State, codes: Array | None, labels: Array | None) -> Any:
    """The kernel finds the cells of the `labels` in its layout. They may come as `Cells` already."""
    kernel, model = options
    if labels is not None:
        labels = (labels if isinstance(labels, Cells) else find_cells(codes, labels, model.num_groups or 1)).ids
    return over_batch(lambda layout, state: kernel(layout, state, model), model, rows, codes, state, labels=labels)


def over_batch(
    function: Callable[..., Any],
    model: Model,
    rows: Rows,
    codes: Array | None,
    *others: Any,
    labels: Array | None = None,
) -> Any:
    """Map `function(layout, *others)` over the batch axes, which every array has and which broadcast."""
    n, p = rows.X[0].shape[-2:]
    table = None
    if codes is not None and model.num_groups is not None:
        length = group_tile(n, model.num_groups, p + 1)
        table = sealed(_tile_table, (model.num_groups, length), codes, batch=codes.ndim - 1)

    def member(table: TileTable | None, rows: Rows, labels: Array | None, *arguments: Any) -> Any:
        return function(Open(rows, table, model.num_groups or 1, labels), *arguments)

    return map_batch(member, rows.X[0].ndim - 2, table, rows, labels, *others)


def _tile_table(plan: Plan, options: tuple[int, int], codes: Array) -> TileTable:
    groups, length = options
    n = codes.shape[-1]
    most = min(n, math.ceil(n / length) + groups)

    def table(start: Array, count: Array, order: Array) -> TileTable:
        ends = running_total((count + (length - 1)) // length, plan)
        owner, first = locate_tiles(jnp.arange(most, dtype=jnp.int32), ends, length)
        position = first[:, None] + jnp.arange(length, dtype=jnp.int32)
        return TileTable(order.at[start[owner, None] + position].get(mode="clip"), position < count[owner, None], owner)

    return functools.reduce(lambda f, _: jax.vmap(f), codes.shape[:-1], table)(*find_segments(plan, groups, codes)[:3])
