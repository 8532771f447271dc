"""Data and statsmodels fits that the tests of inference share."""

import numpy as np
import statsmodels.api as sm

from jaxlsq import HAC, Cluster

KINDS = ["HC0", "HC1", "HC2", "HC3", "Cluster", "HAC", "HAC corrected"]
LAGS = 5


def cov_of(kind, ids):
    return {"Cluster": Cluster(ids), "HAC": HAC(LAGS), "HAC corrected": HAC(LAGS, correction=True)}.get(kind, kind)


def reference(X, y, weights=None, kind="classical", ids=None, intercept=True):
    """statsmodels' fit of the rows that exist. It would count the others."""
    weights = np.ones(len(y)) if weights is None else weights
    used = (weights != 0) & ~np.isnan(y) & ~np.isnan(X).any(1)
    A = np.column_stack([np.ones(len(y))] * intercept + [X])
    root = np.sqrt(weights[used])
    options = {"cov_type": "nonrobust" if kind == "classical" else kind.replace("Cluster", "cluster").split()[0]}
    if kind == "Cluster":
        options["cov_kwds"] = {"groups": np.unique(ids[used], return_inverse=True)[1]}
    elif kind.startswith("HAC"):
        options["cov_kwds"] = {"maxlags": LAGS, "use_correction": kind != "HAC"}
    return sm.OLS(y[used] * root, A[used] * root[:, None]).fit(use_t=True, **options)


def noisy(rng, *shape, targets=None):
    """X of this shape, a y whose noise grows with it, and weights."""
    X = rng.normal(size=shape) + 2
    y = X @ rng.normal(size=(shape[-1], targets or 1)) + X[..., :1] * rng.normal(size=(*shape[:-1], targets or 1))
    return X, y if targets else y[..., 0], rng.uniform(0.5, 2, shape[:-1])
