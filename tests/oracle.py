"""Exact least squares in mpmath, independent of everything in jaxlsq."""

from typing import NamedTuple

import mpmath
import numpy as np

# The five-point data set that many small tests share: params (1.4, 0.8), SSE 3.6.
D_X = np.arange(5.0)
D_Y = np.array([1.0, 3.0, 2.0, 5.0, 4.0])


class Exact(NamedTuple):
    params: np.ndarray
    sse: float
    stderr: np.ndarray
    scale: np.ndarray  # what the accuracy promise measures each parameter's error against


def exact_fit(X, y, weights=None, ridge=0.0, intercept=True, floor=0.01):
    """The solution of the numbers given, for a design of full rank."""
    X, y = np.asarray(X), np.asarray(y)
    weights = np.ones(len(y)) if weights is None else np.asarray(weights)
    used = weights != 0

    def exact(values):
        return [mpmath.mpf(int(value) if values.dtype.kind in "iub" else float(value)) for value in values]

    with mpmath.workdps(120):
        columns = [exact(column[used]) for column in X.reshape(len(y), -1).T]
        y, w = exact(y[used]), exact(weights[used])
        design = [[mpmath.mpf(1)] * len(y)] * intercept + columns
        weighted = [[a * b for a, b in zip(w, column)] for column in design]
        gram = mpmath.matrix([[mpmath.fdot(a, b) for b in design] for a in weighted])
        for j in range(intercept, len(design)):
            gram[j, j] += float(ridge)
        unit = mpmath.diag([1 / mpmath.sqrt(gram[j, j]) for j in range(len(design))])
        inverse = unit * (unit * gram * unit) ** -1 * unit
        params = list(inverse * mpmath.matrix([mpmath.fdot(a, y) for a in weighted]))
        sse = mpmath.fdot(w, [(value - mpmath.fdot(row, params)) ** 2 for value, *row in zip(y, *design)])
        variance = sse / (len(y) - len(design)) if len(y) > len(design) else mpmath.nan

        def mean(column):
            return mpmath.fdot(w, column) / mpmath.fsum(w)

        def spread(column):
            centre = mean(column) if intercept else 0
            return mpmath.sqrt(mean([(value - centre) ** 2 for value in column]))

        natural = [spread(y) / spread(column) if spread(column) else mpmath.inf for column in columns]
        if intercept:
            terms = [mean(y), spread(y), *(mean(column) * coef for column, coef in zip(columns, params[1:]))]
            natural.insert(0, max(map(abs, terms)))
        return Exact(
            np.array(params, float),
            float(sse),
            np.array([mpmath.sqrt(variance * inverse[j, j]) for j in range(len(design))], float),
            np.array([max(abs(value), floor * size) for value, size in zip(params, natural)], float),
        )


def digits(params, exact):
    """The correct digits of the worst parameter, as the accuracy promise counts them."""
    return -np.log10(np.max(np.abs(np.asarray(params, float) - exact.params) / exact.scale) + 1e-17)
