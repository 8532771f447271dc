"""Penalised fits: a wide ridge head with its gradient, and the choice of a penalty."""

import functools

import jax
import numpy as np

import jaxlsq
from benchmarks import data as datasets
from benchmarks.peers import arrays as peers
from benchmarks.race import Contender, Field, jitted
from benchmarks.workloads.stacks import gradient_contenders, gradient_of

# Fits that the primal solve and the RidgeCV loop are timed on.
PRIMAL_TASKS = 32
LOOPED = 100


def head(*shape, targets):
    data = datasets.stack(*shape, targets=targets, ridge=1.0)

    def by_hand(form, some):
        solve = jax.vmap(functools.partial(form, ridge=data.ridge))
        return gradient_of(lambda X, y, _: solve(X, y), some, share=some.fits / data.fits)

    others = {
        "JAX by hand": lambda: by_hand(peers.ridge_dual, data),
        "primal by hand": lambda: by_hand(peers.ridge_primal, data.first(PRIMAL_TASKS)),
    }
    return Field({"grad": lambda: gradient_of(gradient_contenders(data)["grad"], data)}, others, data.inputs)


def cross_validation(*shape, penalties):
    data, grid = datasets.stack(*shape), np.geomspace(1e-2, 1e3, penalties)

    def ours(X, y):
        return jaxlsq.ridge_cv(X, y, grid).params

    def loop():
        from sklearn.linear_model import RidgeCV

        some = data.first(LOOPED)
        return Contender(
            lambda: [RidgeCV(grid).fit(X, y) for X, y in zip(some.X, some.y)],
            lambda models: _digits(some, grid, [[model.intercept_, *model.coef_] for model in models]),
            some.fits / data.fits,
        )

    digits = functools.partial(_digits, data, grid)
    routes = {
        "jit": lambda: jitted(ours, data.X, data.y, digits=digits),
        "NumPy input": lambda: Contender(lambda: ours(data.X, data.y), digits),
    }
    others = {
        "RidgeCV loop": loop,
        "NumPy": lambda: Contender(lambda: peers.numpy_ridge_cv(data.X, data.y, grid), digits),
    }
    return Field(routes, others, data.inputs)


def _digits(data, grid, params):
    def chosen(X, y):
        candidates = (datasets.Reference(X, y, ridge=penalty) for penalty in grid)
        return min(candidates, key=lambda fit: np.sum((fit.residuals / (1 - fit.leverage)) ** 2)).params

    checked = datasets.spread(data.fits)
    return datasets.digits(np.asarray(params)[checked], [chosen(data.X[i], data.y[i]) for i in checked])
