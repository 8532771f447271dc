"""Peers on arrays. Those for stacks return params (..., 1 + p) or (..., 1 + p, k), and the SSE if asked."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_factor, cho_solve


def design(xp, X):
    return xp.concatenate([xp.ones_like(X[..., :1]), X], axis=-1)


def dropping(xp, data, form):
    """`form`, given the missing values of a single target as rows of weight zero."""

    def masked(X, y, weights, *codes):
        present = xp.isfinite(y)
        return form(X, xp.where(present, y, 0), (xp.ones_like(y) if weights is None else weights) * present, *codes)

    return masked if data.missing else form


def by_hand(X, y, weights, sse=False):
    """One fit as most people write it in JAX, to be put under `vmap`."""
    A = design(jnp, X)
    weighted = A.T if weights is None else A.T * weights
    rhs = weighted @ y
    params = cho_solve(cho_factor(weighted @ A), rhs)
    return params, (y * y).sum(0) - (params * rhs).sum(0) if sse else None


def jax_lstsq(X, y, weights, sse=False):
    A = design(jnp, X)
    if weights is not None:
        A, y = (A.T * jnp.sqrt(weights)).T, (y.T * jnp.sqrt(weights)).T
    params, squares, *_ = jnp.linalg.lstsq(A, y, rcond=0)
    return params, squares if sse else None


def batched(xp, X, y, weights, sse=False):
    """The normal equations of the whole design, in NumPy, CuPy or PyTorch."""
    A, Y = design(xp, X), _as_targets(X, y)
    weighted = (A if weights is None else A * weights[..., None]).swapaxes(-1, -2)
    return _solve(xp, weighted @ A, weighted @ Y, Y, sse)


def numpy_blocks(X, y, weights, sse=False):
    """The normal equations block by block, which spares the copy of X."""
    Y = _as_targets(X, y)
    ones = np.ones((1, X.shape[-2]), X.dtype) if weights is None else weights[..., None, :]
    weighted = X.mT if weights is None else X.mT * ones
    gram = np.empty((*X.shape[:-2], X.shape[-1] + 1, X.shape[-1] + 1), X.dtype)
    gram[..., 0, 0] = ones.sum((-2, -1))
    gram[..., 0, 1:] = gram[..., 1:, 0] = (ones @ X)[..., 0, :]
    gram[..., 1:, 1:] = weighted @ X
    return _solve(np, gram, np.concatenate([ones @ Y, weighted @ Y], -2), Y, sse)


def numpy_qr(X, y, weights, sse=False):
    """For many targets: one factorisation, and two reads of y."""
    root = np.ones(1, X.dtype) if weights is None else np.sqrt(weights)[..., None]
    Q, R = np.linalg.qr(design(np, X) * root)
    projected = (Q * root).mT @ y
    return np.linalg.inv(R) @ projected, _squares(np, y) - _squares(np, projected) if sse else None


def masked_gram(xp, X, y, weights):
    """For targets that each miss their own rows: every target's Gram matrix from one product with the mask."""
    A = design(xp, X)
    weighted, present = A if weights is None else A * weights[..., None], xp.isfinite(y)
    products = (weighted[..., :, None] * A[..., None, :]).reshape(*A.shape[:-1], -1)
    gram = (present.astype(A.dtype).mT @ products).reshape(*A.shape[:-2], y.shape[-1], A.shape[-1], -1)
    return xp.linalg.solve(gram, (xp.where(present, y, 0).mT @ weighted)[..., None])[..., 0].mT, None


def numpy_per_target(X, y):
    A = design(np, X)
    solved = [np.linalg.lstsq(A[rows], target[rows])[:2] for target, rows in zip(y.T, np.isfinite(y.T))]
    return np.array([params for params, _ in solved]).T, [squares for _, squares in solved]


def _as_targets(X, y):
    return y if y.ndim == X.ndim else y[..., None]


def _squares(xp, Y):
    return xp.einsum("...nk,...nk->...k", Y, Y)


def _solve(xp, gram, rhs, Y, sse):
    params = xp.linalg.solve(gram, rhs)
    return params, _squares(xp, Y) - (params * rhs).sum(-2) if sse else None


def ridge_primal(X, y, ridge):
    """The coefficients (p, k) of one task, with a free intercept."""
    X, y = X - X.mean(0), y - y.mean(0)
    return cho_solve(cho_factor(X.T @ X + ridge * jnp.eye(X.shape[1], dtype=X.dtype)), X.T @ y)


def ridge_dual(X, y, ridge):
    X, y = X - X.mean(0), y - y.mean(0)
    return X.T @ cho_solve(cho_factor(X @ X.T + ridge * jnp.eye(len(X), dtype=X.dtype)), y)


def numpy_ridge_cv(X, y, penalties):
    """Leave-one-out errors for every penalty from one batched eigendecomposition."""
    centre, level = X.mean(1, keepdims=True), y.mean(1, keepdims=True)
    Z, r = X - centre, (y - level)[..., None]
    values, vectors = np.linalg.eigh(Z.mT @ Z)
    rotated, shrunk = Z @ vectors, 1 / (values[..., None] + penalties)
    coef = (rotated.mT @ r) * shrunk
    errors = (r - rotated @ coef) / (1 - 1 / y.shape[1] - rotated**2 @ shrunk)
    best = _squares(np, errors).argmin(-1)[:, None, None]
    coef = vectors @ np.take_along_axis(coef, best, -1)
    return np.concatenate([level - (centre @ coef)[:, 0], coef[..., 0]], -1)


def groups_by_hand(X, y, weights, codes, count):
    A = design(jnp, X)
    weighted = A if weights is None else A * weights[:, None]
    gram = jax.ops.segment_sum(weighted[:, :, None] * A[:, None, :], codes, count)
    rhs = jax.ops.segment_sum(weighted * y[:, None], codes, count)
    return jax.vmap(lambda gram, rhs: cho_solve(cho_factor(gram), rhs))(gram, rhs)


def numpy_group_loop(X, y, weights, codes):
    members = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    return [batched(np, X[rows], y[rows], None if weights is None else weights[rows])[0] for rows in members]


def rolling_by_hand(X, y, window):
    """Differences of cumulative sums, for one series."""
    A = design(jnp, X)
    sums = jnp.cumsum(A[:, :, None] * jnp.concatenate([A, y[:, None]], -1)[:, None, :], 0)
    sums = sums.at[window:].subtract(sums[:-window])
    return jax.vmap(lambda sums: cho_solve(cho_factor(sums[:, :-1]), sums[:, -1]))(sums)
