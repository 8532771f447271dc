"""Robust covariances: run the job for a kind's meat, and apply its small-sample factor."""

from typing import NamedTuple

import numpy as np

from jaxlsq._engine.by_cell import find_cells
from jaxlsq._engine.run import run
from jaxlsq._inference import clustered, independent, serial
from jaxlsq._inference.covariance import HAC, ByPeriod, Cluster, Covariance, Sandwich
from jaxlsq._inference.either import numpy_or_jit
from jaxlsq._inference.scores import Meat, state_of
from jaxlsq._input.arrays import as_array, broadcast_pieces, is_traced, namespace, nan_unless
from jaxlsq._input.problem import Problem
from jaxlsq._input.types import Array
from jaxlsq._solve.solution import Solution


class Context(NamedTuple):
    """What the problem's rows no longer show of the call."""

    counts: Array | None = None  # (*batch, n), which its weights include
    leverage: Array | None = None  # (*batch, n) per unit of weight, from what has been partialled out
    cluster_rank: Array | None = None  # in place of the rank, in the factor for clusters


def check(problem: Problem, cov: Covariance) -> tuple[Array, ...]:
    """Refuse what has no robust covariance, before anything is solved. Returns any labels (*batch, n) of the rows."""
    if problem.ridge is not None:
        raise ValueError("a ridge fit has no standard errors, so it takes no cov=; leave out one of the two")
    if isinstance(cov, ByPeriod):
        return (cov.periods.reshape(*[1] * len(problem.batch), -1),)
    return tuple(_labels(ids, problem) for ids in cov.ways) if isinstance(cov, Cluster) else ()


def _labels(ids: Array, problem: Problem) -> Array:
    if isinstance(ids, str):
        raise TypeError(f"Cluster({ids!r}) names a column, which only regress can look up; pass one label per row")
    ids, shape = as_array(ids, "ids"), (*problem.batch, problem.sizes[0])
    full = ids.reshape(*[1] * len(problem.batch), -1) if ids.shape == shape[-1:] else ids
    if (
        full.ndim != len(shape)
        or full.shape[-1] != shape[-1]
        or any(a not in (1, b) for a, b in zip(full.shape, shape))
    ):
        raise ValueError(f"the cluster ids have shape {ids.shape}; they must hold one label per row: {shape}")
    return full if full.dtype == np.int32 or not full.size else find_cells(None, full, 1).ids


def sandwich(
    problem: Problem, solution: Solution, cov: Covariance, labels: tuple[Array, ...], context: Context
) -> Sandwich:
    """The robust covariance of a solution, with fields (*batch, groups, k or 1, ...)."""
    cov, carried = cov.hac if isinstance(cov, ByPeriod) else cov, list[Array]()
    if context.leverage is not None:
        carried = [np.ones(context.leverage.shape, np.int8), context.leverage]
    if context.counts is not None and not isinstance(cov, Cluster):
        carried[:1] = [context.counts]
    if carried:
        problem = problem._replace(X=broadcast_pieces((*(column[..., None] for column in carried), *problem.X)))
    state = state_of(solution, intercept=problem.model.intercept, carried=len(carried))
    if not isinstance(cov, Cluster):
        job = serial.job(cov.lags) if isinstance(cov, HAC) else independent.job(cov)
        corrected = cov.correction if isinstance(cov, HAC) else cov == "HC1"
        return _scale(run(job, problem, state, *labels), solution.nobs, solution.rank, corrected=bool(corrected))

    if len(labels) == 2:  # their intersection
        n, first = problem.sizes[0], find_cells(None, labels[0], 1) if labels[0].size else None
        labels = (
            *labels,
            labels[0] if first is None else find_cells(first.ids, labels[1], min(first.owner.shape[-1], n)).ids,
        )
    meats = [run(clustered.JOB, problem, state, ids) for ids in labels]
    if any(not is_traced(meat) and meat.flaws.any() for meat in meats):
        raise ValueError("the cluster ids are missing in rows that are fitted; label those rows, or give them weight 0")
    return _by_cluster(meats, solution.nobs, solution.rank if context.cluster_rank is None else context.cluster_rank)


@numpy_or_jit
def _scale(meat: Meat, nobs: Array, rank: Array, *, corrected: bool) -> Sandwich:
    xp, dtype = namespace(meat, nobs), meat.matrix.dtype
    df = (nobs - rank).astype(dtype)
    factor = nobs.astype(dtype) / xp.maximum(df, 1) if corrected else xp.ones_like(df)
    if meat.periods is not None:
        df = xp.minimum(df, xp.maximum(meat.periods.astype(dtype) - 1, 0))
    return _where_defined(meat.matrix * factor[..., None, None], df, meat.flaws)


@numpy_or_jit
def _by_cluster(meats: list[Meat], nobs: Array, rank: Array) -> Sandwich:
    """One way, or two less their intersection."""
    xp, dtype = namespace(meats, nobs), meats[0].matrix.dtype
    counts = [meat.clusters.astype(dtype) for meat in meats]  # type: ignore[union-attr]
    factor = (nobs - 1).astype(dtype) / xp.maximum((nobs - rank).astype(dtype), 1)
    matrix = sum(
        meat.matrix * (sign * factor * count / xp.maximum(count - 1, 1))[..., None, None]
        for meat, count, sign in zip(meats, counts, (1, 1, -1))
    )
    df = xp.maximum(xp.minimum(counts[0], counts[len(counts) // 2]) - 1, 0)
    both = xp.stack(counts[:2], -1) if len(counts) > 1 else None
    return _where_defined(matrix, df, meats[-1].flaws)._replace(clusters=both)


def _where_defined(matrix: Array, df: Array, flaws: Array) -> Sandwich:
    return Sandwich(nan_unless(((df > 0) & (flaws == 0))[..., None, None], matrix), df)
