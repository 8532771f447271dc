"""Which rows a fit uses and how much each weighs, settled before the solver for the steps that come before it."""

import functools
import operator
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from jaxlsq._input.arrays import is_jax, namespace
from jaxlsq._input.problem import Problem
from jaxlsq._input.types import FLOAT64, NAN, Array
from jaxlsq._input.words import is_float, to_words


class Weighing(NamedTuple):
    """Each is (*batch, n), or None if it would be all ones."""

    weights: Array | None  # times the counts; zero for a row that is left out, and NaN for one that is invalid
    counts: Array | None  # as floats; zero where the weight is zero or the count is invalid


def may_be_missing(values: Array) -> bool:
    if np.ma.is_masked(values):
        return True
    if not (is_float(values.dtype) or values.dtype.kind in "mM") or not values.size:
        return False
    return is_jax(values) or bool(np.isnan(np.ma.getdata(values).min()))


def missing_rows(pieces: Iterable[Array]) -> list[Array]:
    """Flags (*batch, n), for each piece (*batch, n, columns) that may need any."""

    def flags(piece: Array) -> Array:
        if isinstance(piece, np.ma.MaskedArray):
            return (np.ma.getmaskarray(piece) | np.isnan(piece.data)).any(-1)
        return namespace(piece).isnan(piece).any(-1)

    return [flags(piece) for piece in pieces if may_be_missing(piece)]


def weigh(problem: Problem) -> Weighing:
    """For targets that share their rows. A missing level counts as a NaN does."""
    (factors, controls, counts), everything = problem.extras, (problem.arrays, problem.extras)
    xp, dtype = namespace(everything), problem.model.result if is_jax(everything) else FLOAT64
    gaps = [codes < 0 for codes in factors if is_jax(codes) or codes.min(initial=0) < 0]
    gaps += missing_rows([*problem.X, *problem.y, *controls]) if problem.model.drop else []
    weights = None if problem.weights is None else to_words(problem.weights[..., 0], dtype, 1)[0]
    if not gaps and counts is None:
        return Weighing(weights, None)
    weights = np.ones((), dtype) if weights is None else weights
    if counts is not None:
        counts = to_words(counts, dtype, 1)[0]
        valid = xp.isfinite(counts) & (counts >= 0) & (counts == xp.floor(counts))
        counts, weights = xp.where(valid, counts, 0), xp.where(counts == 0, 0, weights)
        weights = xp.where(valid | (weights == 0), weights * counts, NAN)
    if gaps:
        gap = functools.reduce(operator.or_, gaps)
        weights = xp.where(gap, 0, weights) if problem.model.drop else xp.where(gap & (weights != 0), NAN, weights)
    return Weighing(weights, None if counts is None else xp.where(weights != 0, counts, 0))
