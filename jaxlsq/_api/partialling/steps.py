"""The steps for some whole fits. By the theorem of Frisch, Waugh and Lovell, their slopes are those of the residuals.

Controls that are not shared need no step of their own: they are the first columns of the design, and are then cut off.
"""

from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy as np

from jaxlsq._api.partialling import absorbed, scan
from jaxlsq._api.partialling.reduced import Reduced
from jaxlsq._api.partialling.shared_controls import Basis, Projection, project
from jaxlsq._engine.absorbing import Levels
from jaxlsq._engine.by_cell import add_up, find_cells, spread
from jaxlsq._engine.whole_fits import Room
from jaxlsq._inference.covariance import Cluster, Covariance, Sandwich
from jaxlsq._inference.either import matmul, numpy_or_jit, total
from jaxlsq._inference.nuisance import Effects, Nuisance
from jaxlsq._inference.sandwich import Context, sandwich
from jaxlsq._input.arrays import broadcast_pieces, known, namespace, nan_unless, width
from jaxlsq._input.extras import Extras
from jaxlsq._input.problem import Problem, precision_of_columns
from jaxlsq._input.row_weights import weigh
from jaxlsq._input.types import Array
from jaxlsq._solve.solution import Solution, Status

# The most rows that a fit's counts may stand for, by the size of the integer. They are checked in floats.
MOST_ROWS = {4: 2.0**31 - 2**16, 8: 2.0**53}


class Outcome(NamedTuple):
    solution: Solution
    sandwich: Sandwich | None
    nuisance: Nuisance | None

    @property
    def effects(self) -> tuple[Effects, ...]:
        return () if self.nuisance is None else self.nuisance.effects

    def with_effects(self, effects: Iterable[Effects]) -> Outcome:
        assert self.nuisance is not None
        return self._replace(nuisance=self.nuisance._replace(effects=tuple(effects)))


class Settled(NamedTuple):
    problem: Problem  # with no extras, and with weights that leave nothing to drop
    levels: Levels
    counts: Array | None
    nobs: Array | None  # (*batch, groups, 1), if there are counts


def settle(problem: Problem, clusters: tuple[Array, ...]) -> Settled:
    (weights, counts), groups, nobs = weigh(problem), problem.model.num_groups or 1, None
    if counts is not None:
        integer = jax.dtypes.canonicalize_dtype(np.int64) if problem.jax_result else np.int64
        nobs, weights = _count_rows(counts, weights, problem.codes, groups=groups, integer=np.dtype(integer))
    cells = [find_cells(problem.codes, codes, groups) for codes in problem.extras.factors]
    plain = problem._replace(
        weights=None if weights is None else weights[..., None],
        model=problem.model._replace(drop=False),
        extras=Extras(),
    )
    return Settled(plain, Levels(cells, weights, clusters), counts, nobs)


@numpy_or_jit
def _count_rows(
    counts: Array, weights: Array, codes: Array | None, *, groups: int, integer: np.dtype
) -> tuple[Array, Array]:
    """And the weights, which are invalid in a fit of more rows than its integers can count."""

    def per_fit(values: Array) -> Array:
        return values.sum(-1, keepdims=True, dtype=values.dtype) if codes is None else add_up(codes, values, groups)

    few = per_fit(counts) <= MOST_ROWS[integer.itemsize]
    nobs = namespace(counts, codes).where(few, per_fit(counts.astype(integer)), 0)
    return nobs[..., None], nan_unless((few if codes is None else spread(codes, few)) | (weights == 0), weights)


def solve_share(
    problem: Problem,
    cov: Covariance,
    labels: tuple[Array, ...],
    basis: Basis | None,
    room: Room,
    scanning: bool = False,
) -> Outcome:
    """If `scanning`, the fits that are not OK have to be done again without."""
    plain, levels, counts, nobs = settle(problem, labels if isinstance(cov, Cluster) else ())
    leading = problem.extras.controls if basis is None else ()
    reduced, c = Reduced(_with_leading(plain, leading)), width(leading)
    others, context = [] if basis is None else [basis.rank], Context(counts)
    if levels.cells:
        reduced, absorption, connections = reduced.without(levels, room)
    first = int(reduced.problem.model.intercept and basis is None)
    if basis is None:
        solution = reduced.solve()
    elif scanning:
        solution, of_X, of_y = scan.first_pass(plain, basis)
    else:
        reduced, of_X, of_y = project(reduced, basis)
        solution = reduced.solve()

    if levels.cells:  # which span any intercept
        context = context._replace(
            cluster_rank=solution.rank + sum(others) - first + connections.unnested_rank[..., None]
        )
        others.append(connections.rank[..., None] - first * solution.nobs.clip(max=1))
    if cov in ("HC2", "HC3") and others:
        parts = [absorbed.leverage(plain, levels, room)] if levels.cells else []
        parts += [] if basis is None else [total(basis.Q * basis.Q)[(None,) * len(plain.batch)]]
        context = context._replace(leverage=sum(parts))
    solution = _counted(solution, nobs, others, capped=plain.ridge is None)
    robust = None if cov == "classical" else sandwich(reduced.problem, solution, cov, labels, context)
    if not (levels.cells or problem.extras.controls):
        return Outcome(solution, robust, None)

    p, centred = c + plain.sizes[1], plain.model.intercept or bool(levels.cells)
    within_sst = None if basis is None else of_y.variation
    sst = absorption.variation[..., p:] if levels.cells else within_sst
    solution, robust, nuisance = _slopes(solution, robust, sst, within_sst, first=first, c=c, centred=centred)
    if basis is not None:
        solution, nuisance = _with_projection(
            solution, nuisance, basis, of_X._replace(residuals=None), of_y._replace(residuals=None)
        )
    if not levels.cells:
        return Outcome(solution, robust, nuisance._replace(within_r2=solution.r2))

    def columns(start: int, stop: int | None) -> list[Array]:
        return [values[..., start:stop] for values in absorption.effects]

    parts = [(columns(c, p), solution.params)] + [(columns(0, c), nuisance.coef)] * bool(c)
    parts += [] if basis is None else [(basis.effects, nuisance.coef)]
    solved = solution.status <= Status.ILL_CONDITIONED.value
    effects = absorbed.effect_tables(levels.cells, columns(p, None), parts, connections, solved)
    return Outcome(solution, robust, nuisance._replace(effects=effects))


def _with_leading(problem: Problem, controls: tuple[Array, ...]) -> Problem:
    if not controls:
        return problem
    X, free = (*controls, *problem.X), 0 if problem.ridge is None else width(controls)
    model = problem.model._replace(precision=precision_of_columns(X), unpenalised=free)
    return problem._replace(X=broadcast_pieces(X), model=model)


@numpy_or_jit
def _counted(solution: Solution, nobs: Array | None, ranks: list[Array], *, capped: bool) -> Solution:
    """With the rows that counts stand for, and with the `ranks` of what was removed."""
    xp, shape = namespace(solution, nobs, ranks), solution.nobs.shape
    nobs, removed = solution.nobs if nobs is None else xp.broadcast_to(nobs, shape), sum(ranks)
    rank, more = solution.rank + removed, nobs - solution.nobs
    df_resid, df_total = (
        None if df is None else df + gain.astype(df.dtype) for df, gain in zip(solution[-2:], (more - removed, more))
    )
    rank = (xp.minimum(rank, nobs) if capped else rank).astype(np.int32)
    return solution._replace(nobs=nobs, rank=rank, df_resid=df_resid, df_total=df_total)


@numpy_or_jit
def _slopes(
    solution: Solution, robust: Sandwich | None, sst: Array, within_sst: Array, *, first: int, c: int, centred: bool
) -> tuple[Solution, Sandwich | None, Nuisance]:
    """Without the intercept and `c` controls. T is triangular, so the slopes need only its last columns."""
    xp, cut = namespace(solution, robust, sst), first + c

    def explained(sst: Array) -> Array:
        defined = xp.isfinite(solution.sse) & (sst > 0)
        return nan_unless(defined, xp.maximum(1 - known(solution.sse) / xp.where(defined, sst, 1), 0))

    params, within = solution.params[..., cut:], solution.r2 if within_sst is None else explained(within_sst)
    complete = (solution.status == Status.RANK_DEFICIENT.value) & ~xp.isnan(params).any(-1)
    nuisance = Nuisance(within, *((solution.params[..., first:cut], solution.centre[..., :c]) if c else ()))
    slopes = solution._replace(
        params=params,
        r2=solution.r2 if sst is None else explained(sst),
        status=xp.where(complete, np.int8(Status.OK), solution.status),
        centre=solution.centre[..., c:],
        factor=None if solution.factor is None else solution.factor[..., cut:, cut:],
        df_total=(solution.nobs - int(centred)).astype(params.dtype),
    )
    return slopes, robust and robust._replace(meat=robust.meat[..., cut:, cut:]), nuisance


@numpy_or_jit
def _with_projection(
    solution: Solution, nuisance: Nuisance, basis: Basis, X: Projection, y: Projection
) -> tuple[Solution, Nuisance]:
    xp, c, shape = namespace(solution, basis, X, y), len(basis.centre), solution.centre.shape
    coef = y.coef.mT[..., None, :, :] - matmul(known(solution.params), X.coef.mT[..., None, :, :])
    solution = solution._replace(
        centre=xp.broadcast_to(X.shift[..., None, :, :], shape),
        y_centre=xp.broadcast_to(y.shift, solution.sse.shape),
        level=coef[..., 0] * (len(basis.T) - c),
    )
    return solution, nuisance._replace(coef=coef[..., -c:], centre=xp.broadcast_to(basis.centre, (*shape[:-1], c)))
