"""Cutting a call with extras into shares of whole fits, so that no more than a block of residuals exists at a time."""

import math

import jax
import numpy as np

from jaxlsq._api.partialling import absorbed, scan, shared_controls, traced
from jaxlsq._api.partialling.shared_controls import Basis
from jaxlsq._api.partialling.steps import Outcome, settle, solve_share
from jaxlsq._engine.blocks import bucket, host_plan
from jaxlsq._engine.placement import is_on_host, viewed
from jaxlsq._engine.run import as_targets, shares_design
from jaxlsq._engine.whole_fits import Room, Share, each_share
from jaxlsq._inference.covariance import Covariance
from jaxlsq._inference.nuisance import Effects, LevelTable
from jaxlsq._input.arrays import is_jax, width
from jaxlsq._input.problem import Problem
from jaxlsq._input.types import Array
from jaxlsq._solve.solution import Status


def solve_with_extras(problem: Problem, cov: Covariance, labels: tuple[Array, ...]) -> Outcome:
    """With fields (*batch, groups, k or 1, ...)."""
    (n, _, k), arrays = problem.sizes, (problem.arrays, problem.extras, labels)
    if n == 0 or k == 0 or problem.model.num_groups == 0 or 0 in problem.batch:
        return _without_rows(problem, cov, labels)
    if not is_on_host(arrays):
        return _by_design(problem, cov, labels)
    with viewed(arrays) as (own, extras, labels):
        return _by_design(problem.with_arrays(own)._replace(extras=extras), cov, labels)


def _by_design(problem: Problem, cov: Covariance, labels: tuple[Array, ...]) -> Outcome:
    if shares_design(problem):
        return _in_shares(problem, cov, labels)
    outcome = _in_shares(problem.unshared(), cov, tuple(ids[..., None, :] for ids in labels))
    return as_targets(outcome, len(problem.batch))


def _in_shares(problem: Problem, cov: Covariance, labels: tuple[Array, ...]) -> Outcome:
    basis = None
    if (common := shared_controls.common_part(problem)) is not None:
        basis = shared_controls.find_basis(*settle(common, ())[:2])
    scanning = basis is not None and cov == "classical" and scan.suits(problem)
    if is_jax(problem.arrays, problem.extras, labels):
        if basis is None:
            return solve_share(problem, cov, labels, None, Room())
        return traced.in_steps(problem, cov, labels, basis, scanning)
    if not scanning:
        return _share_by_share(problem, cov, labels, basis)
    outcome = jax.tree.map(np.array, solve_share(problem, cov, (), basis, Room(), scanning=True))
    again = np.nonzero((outcome.solution.status == Status.ILL_CONDITIONED).any((-2, -1)))
    if count := len(again[0]):
        own = (*[None] * (len(again) - 1), ...)
        rest = problem._replace(X=(problem.X[0][again][own],), batch=(*[1] * (len(again) - 1), count))
        for whole, part in zip(*map(jax.tree.leaves, (outcome, _share_by_share(rest, cov, (), basis)))):
            whole[again] = part.reshape(count, *whole.shape[len(again) :])
    return outcome


def _share_by_share(problem: Problem, cov: Covariance, labels: tuple[Array, ...], basis: Basis | None) -> Outcome:
    tables: dict[tuple[slice, ...], tuple[Effects, ...]] = {}

    def of_share(share: Share) -> Outcome:
        outcome = solve_share(share.problem, cov, share.per_row, basis, share.room)
        if not share.place or not problem.extras.factors:
            return outcome
        tables[share.place] = outcome.effects  # their lengths differ, so they are joined apart
        return outcome.with_effects(effects._replace(table=LevelTable(None, None, ())) for effects in outcome.effects)

    columns = sum(problem.sizes[1:]) + (width(problem.extras.controls) if basis is None else 0)
    outcome = each_share(of_share, problem, labels, (), bucket(host_plan().block // columns))
    if not tables:
        return outcome
    return outcome.with_effects(
        absorbed.joined({place: own[factor] for place, own in tables.items()}, whole, problem.batch)
        for factor, whole in enumerate(outcome.effects)
    )


def _without_rows(problem: Problem, cov: Covariance, labels: tuple[Array, ...]) -> Outcome:
    """Every fit is like the one of a single row without weight."""
    rank, model = len(problem.batch), problem.model

    def one_row(leaf: Array) -> np.ndarray:
        return np.zeros((1, *leaf.shape[rank + 1 :]), np.int32)

    X, extras, labels = jax.tree.map(one_row, (problem.X, problem.extras, labels))
    nothing = problem._replace(
        X=X, y=(np.zeros((1, 1)),), weights=np.zeros((1, 1)), ridge=None, codes=None, batch=(), extras=extras,
        model=model._replace(num_groups=None),
    )  # fmt: skip
    shape = (*problem.batch, 1 if model.num_groups is None else model.num_groups, problem.sizes[2])
    outcome = solve_share(nothing, cov, labels, None, Room())
    return jax.tree.map(
        lambda leaf: np.tile(leaf[0, 0], (math.prod(shape), *[1] * (leaf.ndim - 2))).reshape(*shape, *leaf.shape[2:]),
        outcome,
    )
