"""Sums over the rows of a batch of tiles. A tile is up to a fixed number of rows of one fit."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq._reduce.plan import NARROW, even_part
from jaxlsq._rows.types import FLOAT32, NAN, Array, Centre, Model, Rows
from jaxlsq._rows.words import minus, unflushed

# More running sums than this spill out of the vector registers, and XLA stops fusing near twice as many.
FUSED_SUMS = 30
# LLVM unrolls a sum over this many rows, and then vectorises it across targets. That pays up to so many columns.
RUN, THIN = 8, 12


class Sums(NamedTuple):
    """The normal equations of A = [1, X − centre] and Y = y − centre."""

    count: Array  # (fits,) usable rows
    products: Array  # (fits, 1 + p, 1 + p + k): AᵀW[A, Y]
    squares: Array  # (fits, k): the diagonal of YᵀWY


def einsum(subscripts: str, *operands: Array) -> Array:
    """Dots default to TF32 on GPU and bfloat16 on TPU, so every one of ours goes through here."""
    return jnp.einsum(subscripts, *operands, precision=lax.Precision.HIGHEST)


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


def cross_products(tile: Rows, centre: Centre, model: Model) -> Sums:
    Z, Y, w = centred(tile, centre, model)
    p, k, weighted = Z.shape[-1], Y.shape[-1], tile.weights is not None
    if p + k <= NARROW:
        sums, squares = _narrow_products(Z, Y, w, weighted)
    elif p < min(k, THIN):
        sums, squares = _thin_products(Z, centred_targets(tile, centre), w, masked=usable(tile, model) is not None)
    else:
        sums, squares = _wide_products(Z, Y, w, weighted)
    count = (w != 0).sum(1) if weighted else sums[:, 0, 0]
    return Sums(count.astype(jnp.int32), sums, squares)


def _narrow_products(Z: Array, Y: Array, w: Array, weighted: bool) -> tuple[Array, Array]:
    m, plain = Z.shape[-1] + 1, columns(Z) + columns(Y)
    scaled = [lax.mul(w, column) for column in plain] if weighted else plain
    size = len(plain) + 1
    terms = dict(zip(((0, j) for j in range(size)), [w, *scaled]))
    for i in range(1, size):
        terms |= {(i, j): lax.mul(scaled[i - 1], plain[j - 1]) for j in (range(i, size) if i < m else [i])}
    sums = dict(zip(terms, fused_sums(list(terms.values()))))
    # Stacked with the tiles last: the solver transposes them back, and XLA cancels the pair.
    products = jnp.stack([sums[min(i, j), max(i, j)] for i in range(m) for j in range(size)]).reshape(m, size, -1)
    squares = [sums[i, i] for i in range(m, size)]
    return jnp.moveaxis(products, -1, 0), jnp.stack(squares).T if squares else Y[:, 0]


def _wide_products(Z: Array, Y: Array, w: Array, weighted: bool) -> tuple[Array, Array]:
    m, many_targets = Z.shape[-1] + 1, Y.shape[-1] > Z.shape[-1]
    parts = [(w != 0).astype(w.dtype)[:, None], Z.mT, *([] if many_targets else [Y.mT])]
    # Materialised once, as features × rows, the layout in which XLA's matmul is fastest.
    A = lax.optimization_barrier(jnp.concatenate(parts, 1))
    weighted_A = A * w[:, None] if weighted else A
    products = einsum("tin,tjn->tij", weighted_A, A)
    if not many_targets:
        return products[:, :m], jnp.diagonal(products[:, m:, m:], axis1=1, axis2=2)
    products = jnp.concatenate([products, einsum("tin,tnk->tik", weighted_A, Y)], -1)
    return products, (Y * Y * w[..., None] if weighted else Y * Y).sum(1)


def _thin_products(Z: Array, Y: Array, w: Array, masked: bool) -> tuple[Array, Array]:
    """For many targets. A matmul would need Y centred in memory, which so few columns cannot repay."""

    def terms(factors: list[Array], y: Array) -> list[Array]:
        # Masked from an array in memory, which keeps the kernel small enough to unroll.
        return target_terms(factors, jnp.where(factors[0] != 0, y, 0) if masked else y)

    sums, (gram, _) = sums_by_target(terms, weighted_design(Z, w), Y), _narrow_products(Z, Z[..., :0], w, True)
    return jnp.concatenate([gram, sums[:, :-1]], -1), sums[:, -1]


def weighted_design(Z: Array, w: Array) -> Array:
    """(tiles, 1 + p, n): w·[1, Z], as features × rows."""
    return lax.optimization_barrier(jnp.concatenate([w[:, None], Z.mT * w[:, None]], 1))


def target_terms(factors: list[Array], y: Array) -> list[Array]:
    """The terms of AᵀWy and yᵀWy, from the rows of `weighted_design`."""
    return [*(factor * y for factor in factors), factors[0] * y * y]


def sums_by_target(terms: Callable[[list[Array], Array], list[Array]], design: Array, Y: Array) -> Array:
    """(tiles, terms, k): the sums over the rows of `terms` of the features of `design` and of Y (tiles, n, k)."""
    tiles, n, k = Y.shape

    def over(start: int, stop: int) -> Array:
        shape = tiles, -1, min(RUN, stop - start)
        factors = [design[:, i, start:stop].reshape(*shape, 1) for i in range(design.shape[1])]
        runs = fused_sums(terms(factors, Y[:, start:stop].reshape(*shape, k)), axis=2)
        return jnp.stack(fused_sums(runs, axis=1), 1)

    bounds = sorted({0, n // RUN * RUN, n})
    return functools.reduce(lax.add, map(over, bounds, bounds[1:]))
