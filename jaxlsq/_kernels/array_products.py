"""The products of the rows as array operations on tiles, which XLA spreads over an accelerator or a CPU's cores."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax

from jaxlsq._input.types import Array, Centre, Model, Rows
from jaxlsq._kernels.lanes import einsum
from jaxlsq._kernels.plan import NARROW
from jaxlsq._kernels.sums import Sums
from jaxlsq._kernels.tiles import centred, centred_targets, columns, fused_sums, usable

# LLVM unrolls a sum over this many rows, and then vectorises it across targets. That pays up to so many columns.
RUN, THIN = 8, 12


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
    return as_sums(count, sums, squares)


def as_sums(count: Array, products: Array, squares: Array) -> Sums:
    """From the normal equations (..., 1 + p, 1 + p + k)."""
    return Sums(
        count.astype(jnp.int32), products[..., 0, 0], None, products[..., 0, 1:], products[..., 1:, 1:], squares
    )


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
