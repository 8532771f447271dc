"""The series that group codes pick out of long rows, each in the order that its rows were given."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq._input.arrays import is_jax, is_traced, namespace
from jaxlsq._input.types import Array
from jaxlsq._layouts.grouping import group_rows


def find_runs(codes: Array | None, n: int) -> tuple[Array | None, Array]:
    """The order that brings each group's rows together, or None if they are, and then each row's position in its group.

    A row with a negative code has position −1. Without codes all rows are one group.
    """
    rows = np.arange(n, dtype=np.int32)
    if codes is None:
        return None, rows
    traced = is_traced(codes)
    codes = codes if traced else np.asarray(codes)
    order = jnp.argsort(codes, stable=True) if traced else group_rows(codes, 0).order
    xp, codes = namespace(codes), codes if order is None else codes[order]
    starts = xp.where(codes != xp.roll(codes, 1), rows, 0)
    return order, xp.where(codes < 0, -1, rows - (lax.cummax(starts) if traced else np.maximum.accumulate(starts)))


def inverse(order: Array) -> Array:
    if is_jax(order):
        return jnp.zeros_like(order).at[order].set(jnp.arange(len(order), dtype=order.dtype))
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    return places


def rows_before(codes: Array | None, n: int, lag: int) -> Array:
    """(n,): the row that lies `lag` before each in its own group, or −1 if there is none."""
    (order, position), lag = find_runs(codes, n), min(lag, n)
    xp = namespace(position)
    source = xp.where(position >= lag, xp.roll(np.arange(n, dtype=np.int32) if order is None else order, lag), -1)
    return source if order is None else source[inverse(order)]
