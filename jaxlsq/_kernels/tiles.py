"""Sums over the rows of a batch of tiles. A tile is up to a fixed number of rows of one fit."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq._input.types import FLOAT32, NAN, Array, Centre, Model, Rows
from jaxlsq._input.words import minus, unflushed
from jaxlsq._kernels.plan import NARROW, even_part

# More running sums than this spill out of the vector registers, and XLA stops fusing near twice as many.
FUSED_SUMS = 30


def is_filtered(rows: Rows, model: Model) -> bool:
    """Whether the values of a row can exclude it."""
    return model.drop or rows.weights is not None


def usable(tile: Rows, model: Model) -> Array | None:
    """(..., n): the rows that exist, or None if all do."""
    masks = [] if tile.present is None else [tile.present]
    if tile.weights is not None:
        masks.append(unflushed(tile.weights, np.promote_types(tile.weights.dtype, FLOAT32)) != 0)
    if model.drop:
        for values in (tile.X[0], tile.y[0]):
            if values.shape[-1] <= NARROW:  # slices fuse into the kernel that needs the mask
                masks += [~jnp.isnan(column) for column in columns(values)]
            else:
                masks.append(~jnp.isnan(values).any(-1))
    return functools.reduce(jnp.logical_and, masks) if masks else None


def only(keep: Array | None, values: Array) -> Array:
    """`values` (tiles, n, ...) with zeros in the rows that do not exist, whatever they held."""
    if keep is None:
        return values
    return jnp.where(jnp.expand_dims(keep, range(keep.ndim, values.ndim)), values, 0)


def centred(tile: Rows, centre: Centre, model: Model) -> tuple[Array, Array, Array]:
    """X − centre, y − centre and the weights, in the centre's type and zero in rows that do not exist."""
    keep = usable(tile, model)
    Z, Y = minus(tile.X, centre.X[:, None]), centred_targets(tile, centre)
    return only(keep, Z), only(keep, Y), row_weights(tile, keep, Z.dtype)


def centred_targets(tile: Rows, centre: Centre) -> Array:
    """A column of X that XLA reads as zeros is aliased, and so shows. A y would not."""
    return minus((unflushed(tile.y[0], centre.y.dtype), *tile.y[1:]), centre.y[:, None])


def row_weights(tile: Rows, keep: Array | None, dtype: np.dtype) -> Array:
    """(tiles, n). A negative weight becomes NaN, which marks its fit as invalid."""
    if tile.weights is None:
        return only(keep, jnp.ones_like(tile.y[0][..., 0], dtype))
    return only(keep, jnp.where(tile.weights < 0, NAN, unflushed(tile.weights, dtype)))


def columns(values: Array) -> list[Array]:
    return [lax.index_in_dim(values, j, -1, keepdims=False) for j in range(values.shape[-1])]


def fused_sums(terms: Sequence[Array], axis: int = -1) -> list[Array]:
    """Sum each term over an axis. A variadic reduction fuses with what feeds it and reads the rows once."""
    size = even_part(len(terms), FUSED_SUMS)
    sums: list[Array] = []
    for start in range(0, len(terms), size):
        part = tuple(terms[start : start + size])
        zeros = tuple(np.zeros((), term.dtype) for term in part)
        sums += lax.reduce(part, zeros, lambda a, b: tuple(map(lax.add, a, b)), (axis % part[0].ndim,))
    return sums


def column_sums(*terms: Array) -> Array:
    """The sums over the rows of terms (tiles, n, columns), side by side."""
    if sum(term.shape[-1] for term in terms) <= 2 * (NARROW + 1):
        return jnp.stack(fused_sums([column for term in terms for column in columns(term)]), -1)
    return jnp.concatenate([term.sum(1) for term in terms], -1)


def first_moments(tile: Rows, centre: Centre, model: Model) -> Array:
    """(tiles, 1 + p + k): the weighted sums of [1, X − centre, y − centre]."""
    Z, Y, w = centred(tile, centre, model)
    return column_sums(w[..., None], w[..., None] * Z, w[..., None] * Y)
