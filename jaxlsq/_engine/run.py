"""The engine's one door: run a job on every fit of a call, wherever its rows are."""

import functools
from typing import Any

import jax
import numpy as np

from jaxlsq._engine import host
from jaxlsq._engine.derivatives.trees import moving
from jaxlsq._engine.job import Job
from jaxlsq._engine.placement import is_on_host, viewed
from jaxlsq._engine.sealed import sealed
from jaxlsq._engine.traced import run_traced
from jaxlsq._engine.unsealed import run_open
from jaxlsq._input.problem import Problem
from jaxlsq._input.row_weights import may_be_missing
from jaxlsq._input.types import FLOAT32, Array, Model, Rows
from jaxlsq._input.words import is_float, narrow_codes
from jaxlsq._layouts.layout import State


def run(job: Job, problem: Problem, state: State, labels: Array | None = None) -> Any:
    """The results (*batch, groups, k or 1, ...); a stack has one group. They are NumPy's if the data is on the host.

    `labels` (*batch, n) are for a job that reads its rows in line.
    """
    (n, _, k), axis = problem.sizes, len(problem.batch)
    if n == 0 or k == 0 or problem.model.num_groups == 0 or 0 in problem.batch:
        return _without_rows(job, problem, state, labels)
    if not is_on_host(arrays := (problem.arrays, state, labels)):
        return _by_design(_on_device, job, problem, state, labels, axis)
    with viewed(arrays) as (own, state, labels):
        return _by_design(host.run, job, problem.with_arrays(own), state, labels, axis)


def _by_design(runner: Any, job: Job, problem: Problem, state: State, labels: Array | None, axis: int) -> Any:
    """Targets that differ in their rows, their weights or the state of their design become a last batch axis."""
    if shares_design(problem) and all(leaf.shape[axis + 1] == 1 for leaf in jax.tree.leaves(state.design)):
        return runner(job, problem, state, labels)
    state = jax.tree.map(lambda leaf: leaf[(*[slice(None)] * axis, None)].swapaxes(axis, axis + 2), state)
    results = runner(job, problem.unshared(), state, None if labels is None else labels[..., None, :])
    return as_targets(results, axis)


def as_targets(results: Any, axis: int) -> Any:
    """The results of an unshared problem, from (*batch, k, groups, 1, ...) to (*batch, groups, k, ...)."""
    return jax.tree.map(lambda leaf: leaf.swapaxes(axis, axis + 2).squeeze(axis), results)


def shares_design(problem: Problem) -> bool:
    """Whether all targets have the same rows, weights and penalty, and so the same factor."""
    if any(array is not None and array.shape[-1] > 1 for array in (problem.weights, problem.ridge)):
        return False
    return not problem.model.drop or problem.sizes[2] == 1 or not any(map(may_be_missing, problem.y))


def _on_device(job: Job, problem: Problem, state: State, labels: Array | None) -> Any:
    word = FLOAT32 if problem.model.work == FLOAT32 else problem.model.result
    state = jax.tree.map(lambda leaf: leaf.astype(word) if is_float(leaf.dtype) else leaf, state)
    rows, codes = problem.rows(), narrow_codes(problem.codes)
    if job.rule == "open":
        return run_open((job.kernel, problem.model), rows, state, codes, labels)
    options = job, problem.model._replace(result=word)
    if job.rule is None:
        return _sealed(options, *jax.lax.stop_gradient((rows, state)), codes)
    return _differentiable(options, rows, state, codes)


def _sealed(options: tuple[Job, Model], rows: Rows, state: State, codes: Array | None, caller: Any = None) -> Any:
    split = () if options[0].reads == "fits" else (True, False, True)
    return sealed(run_traced, options, rows, state, codes, batch=rows.X[0].ndim - 2, rows=split, caller=caller)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _differentiable(options: tuple[Job, Model], rows: Rows, state: State, codes: Array | None) -> Any:
    return _sealed(options, rows, state, codes, caller=_differentiable)


@functools.partial(_differentiable.defjvp, symbolic_zeros=True)
def _jvp(options: tuple[Any, Model], primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
    (job, model), (rows, state, codes), results = options, primals, _differentiable(options, *primals)
    return results, job.rule.tangents(model, rows, codes, state, results, moving(tangents[:2]))


def _without_rows(job: Job, problem: Problem, state: State, labels: Array | None) -> Any:
    """No rows, or no fits: every fit is like the one of a single row without weight."""
    (_, p, k), model, axis = problem.sizes, problem.model, len(problem.batch)
    nothing = Problem(
        (np.zeros((1, p)),), (np.zeros((1, 1)),), np.zeros((1, 1)), None, None, (), model._replace(num_groups=None),
        multi_target=False, jax_result=False,
    )  # fmt: skip
    state = jax.tree.map(lambda leaf: np.zeros((1, 1, *leaf.shape[axis + 2 :]), leaf.dtype), state)
    results = host.run(job, nothing, state, None if labels is None else np.zeros(1, np.int32))
    shape = (*problem.batch, 1 if model.num_groups is None else model.num_groups, k)
    return jax.tree.map(lambda leaf: np.broadcast_to(leaf[0, 0], (*shape, *leaf.shape[2:])).copy(), results)
