"""The fit that `absorb`, `controls` and `counts` stand for: with dummies and repeated rows, by NumPy's SVD."""

import types

import numpy as np

from jaxlsq import HAC, Cluster

KINDS = ["classical", "HC0", "HC1", "HC2", "HC3", "HAC", "one-way", "two-way", "nested"]
FIELDS = ("params", "stderr", "sse", "r2", "adj_r2", "within_r2", "nobs", "rank", "df_resid")
LAGS = 3


def panel(rng, *shape, p=2, levels=(9, 5)):
    """An unbalanced panel of this shape, whose columns all depend on its effects."""
    factors = tuple(rng.integers(0, count, shape) * 3 + 2 for count in levels)
    shift = sum(np.sin(codes * (2 + j)) for j, codes in enumerate(factors)) + np.zeros(shape)
    Z = rng.normal(size=(*shape, 2)) + shift[..., None] + [50, 0]
    X = rng.normal(size=(*shape, p)) + 2 * shift[..., None] + Z[..., :1] / 2
    y = X @ np.arange(1, p + 1) + Z[..., 1] + 3 * shift + (1 + Z[..., 1] ** 2 / 4) * rng.normal(size=shape)
    return types.SimpleNamespace(
        X=X, y=y, controls=Z, absorb=factors, weights=rng.uniform(0.5, 2, shape), counts=rng.integers(0, 4, shape),
        a=rng.integers(0, 11, shape), b=rng.integers(0, 7, shape),
    )  # fmt: skip


def ways_of(kind, data):
    nested = (data.absorb[0] // 6,) if data.absorb else (data.a,)
    return {"one-way": (data.a,), "two-way": (data.a, data.b), "nested": nested}.get(kind, ())


def cov_of(kind, ways):
    return Cluster(*ways) if ways else HAC(LAGS, correction=True) if kind == "HAC" else kind


def _dummies(codes):
    return (codes[:, None] == np.unique(codes)).astype(float)


def explicit(X, y, weights=None, counts=None, absorb=(), controls=None, intercept=True, kind="classical", ways=()):
    """For one fit and one target, whose slopes can all be estimated. Rows with a missing value are left out."""
    n, p = X.shape
    weights, Z = np.ones(n) if weights is None else weights, np.empty((n, 0)) if controls is None else controls
    used = (weights != 0) & ~np.isnan(np.column_stack([X, y, Z])).any(1) & np.all([c >= 0 for c in absorb], 0)
    rows = np.repeat(np.arange(n), used * (1 if counts is None else counts))
    X, y, w, Z, absorb, ways = X[rows], y[rows], weights[rows], Z[rows], *([c[rows] for c in s] for s in (absorb, ways))
    n, centred, root = len(rows), bool(intercept or absorb), np.sqrt(w)
    effects = np.column_stack([np.empty((n, 0)), *[np.ones(n)] * centred, *map(_dummies, absorb)])
    A, b = np.column_stack([effects, Z, X]) * root[:, None], y * root
    inverse, rank = np.linalg.pinv(A, rtol=1e-11), np.linalg.matrix_rank(A, rtol=1e-11)
    params, leverage = inverse @ b, np.einsum("ij,ji->i", A, inverse)
    r, df, shown = b - A @ params, n - rank, slice(0 if not absorb and controls is None else A.shape[1] - p, None)
    scores = (inverse * r).T[:, shown]

    def clustered(ids):
        totals = _dummies(ids).T @ scores
        return totals.T @ totals * len(totals) / (len(totals) - 1)

    if ways:
        nested = [any(len({*zip(codes, ids)}) == len(set(codes)) for ids in ways) for codes in absorb]
        apart = sum(len(set(codes)) - 1 for codes, inside in zip(absorb, nested) if not inside)
        size = min(rank, rank - np.linalg.matrix_rank(effects) + 1 + apart) if any(nested) else rank
        both = clustered(ways[1]) - clustered(ways[0] * 10**6 + ways[1]) if len(ways) == 2 else 0
        cov = (clustered(ways[0]) + both) * (n - 1) / (n - size)
    elif kind == "HAC":
        band = np.maximum(1 - abs(np.arange(n) - np.arange(n)[:, None]) / (LAGS + 1), 0)
        cov = scores.T @ band @ scores * n / df
    elif kind == "classical":
        cov = (inverse @ inverse.T)[shown, shown] * (r @ r) / df
    else:
        cov = scores.T / (1 - leverage) ** {"HC2": 1, "HC3": 2}.get(kind, 0) @ scores * (n / df if kind == "HC1" else 1)

    def left_by(columns):
        columns = columns * root[:, None]
        return ((b - columns @ (np.linalg.pinv(columns, rtol=1e-11) @ b)) ** 2).sum()

    r2 = 1 - r @ r / left_by(effects[:, : int(centred)])
    with np.errstate(invalid="ignore"):
        stderr = np.sqrt(np.diag(cov))
    return types.SimpleNamespace(
        params=params[shown], stderr=stderr, sse=r @ r, r2=r2, adj_r2=1 - (1 - r2) * (n - centred) / df, nobs=n,
        within_r2=1 - r @ r / left_by(effects), rank=rank, df_resid=df, rows=rows, residuals=r / root,
    )  # fmt: skip


def assert_same(fit, expected, rtol=1e-9):
    assert fit.ok
    for name in FIELDS:
        np.testing.assert_allclose(getattr(fit, name), getattr(expected, name), rtol, err_msg=name)


def pick(arrays, index):
    return {k: tuple(c[index] for c in v) if isinstance(v, tuple) else v[index] for k, v in arrays.items()}
