"""From a checked problem to its solution: on the host if the data is there, and on the device if not."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxlsq._reduce.layouts import Kernel, Whole
from jaxlsq._reduce.plan import Plan, longest_tile
from jaxlsq._rows.problem import Problem
from jaxlsq._rows.types import FLOAT32, Array, Model, Rows
from jaxlsq._run import host
from jaxlsq._run.blocks import allocate, targets_per_block
from jaxlsq._run.derivative import solve_differentiably
from jaxlsq._run.dual_derivative import solve_dual_differentiably
from jaxlsq._run.grouping import Grouping, group_rows
from jaxlsq._run.one_design import has_one_design, to_members, to_targets
from jaxlsq._run.sealed import default_plan, own_settings
from jaxlsq._run.staging import HostRows
from jaxlsq._run.workers import in_parallel
from jaxlsq._solve.dual import solve_dual
from jaxlsq._solve.passes import OWN_ROWS, SHARED_ROWS, Passes, suits_own_rows
from jaxlsq._solve.solution import Solution, Status

# Repair holds many temporaries, so its blocks are smaller by this factor. Smaller still, dispatch would dominate.
REPAIR_SHARE = 4
# The buffers of the host edge are kept, so a fit of more elements that must be read whole does not go through them.
LARGEST_STAGED = 1 << 21


def solve(problem: Problem) -> Solution:
    """The solution, with fields (*batch, groups, k or 1, ...). A stack has one group."""
    n, p, k = problem.sizes
    run: Callable[[Problem], Solution]
    if n == 0 or k == 0 or problem.model.num_groups == 0 or 0 in problem.batch:
        return _solve_empty(problem)
    if problem.ridge is not None and problem.codes is None and p > n:
        run = functools.partial(run_whole_fits, _dual_on_host, _dual)
    elif is_on_host(problem.arrays):
        problem, run = on_host(problem), _on_host
        if has_one_design(problem.model, p, problem.y, others := (problem.X, problem.weights, problem.ridge)):
            y, (X, weights, ridge) = to_targets(problem.y, others)
            return to_members(solve(problem._replace(X=X, y=y, weights=weights, ridge=ridge, batch=problem.batch[:-1])))
    else:
        run = functools.partial(whole_on_device, solve_differentiably)
    if shares_design(problem):
        return run(problem)
    if run is _on_host and not _differ_by_target(problem) and suits_own_rows(p, k):
        return _on_host(problem, OWN_ROWS)
    axis = len(problem.batch)
    return jax.tree.map(lambda leaf: leaf.swapaxes(axis, axis + 2).squeeze(axis), run(problem.unshared()))


def is_on_host(arrays: Any) -> bool:
    """Whether NumPy can read all of these in place."""

    def readable(array: Array) -> bool:
        if isinstance(array, jax.core.Tracer):
            return False
        return len(devices := array.devices()) == 1 and next(iter(devices)).platform == "cpu"

    return all(readable(leaf) for leaf in jax.tree.leaves(arrays) if isinstance(leaf, jax.Array))


def on_host(problem: Problem) -> Problem:
    """The problem with NumPy views in place of JAX arrays."""
    if not problem.jax_result:
        return problem
    return problem._replace(**jax.tree.map(np.asanyarray, dict(zip(problem._fields, problem.arrays))))


def shares_design(problem: Problem) -> bool:
    """Whether all targets have the same rows, weights and penalty, and so the same factor."""
    if _differ_by_target(problem):
        return False
    return not problem.model.drop or problem.sizes[2] == 1 or not any(map(_may_be_missing, problem.y))


def _differ_by_target(problem: Problem) -> bool:
    return any(array is not None and array.shape[-1] > 1 for array in (problem.weights, problem.ridge))


def _may_be_missing(values: Array) -> bool:
    return not isinstance(values, np.ndarray) or np.ma.is_masked(values) or bool(np.isnan(values.min()))


def whole_on_device(function: Callable[..., Any], problem: Problem) -> Any:
    """`function(model, rows, ridge, codes)` on all the data at once. NumPy data stays exact and gives NumPy results."""
    if problem.jax_result:
        return _call(function, problem)
    with own_settings(), jax.core.eval_context():
        return jax.tree.map(np.array, _call(function, problem))


def run_whole_fits(kernel: Kernel, function: Callable[..., Any], problem: Problem) -> Any:
    """`kernel` through the host edge, or else `function` on the device. The kernel's state is the ridge, (fits, j)."""
    n, p, _ = problem.sizes
    if not is_on_host(problem.arrays) or n * (p + 1) > LARGEST_STAGED:
        return whole_on_device(function, problem)
    problem, plan = on_host(problem), host_plan()._replace(whole=True)
    data, ridge = HostRows(problem, _host_model(problem, plan)), np.asarray(problem.ridge)[..., 0]
    ridge = np.broadcast_to(ridge, (*problem.batch, ridge.shape[-1])).astype(data.model.work).reshape(data.fits, -1)
    results = _over_targets(kernel, data, ridge, plan)
    return jax.tree.map(lambda leaf: leaf.reshape(*problem.batch, 1, *leaf.shape[1:]), results)


def _dual_on_host(layout: Whole, ridge: Array, model: Model) -> Solution:
    return solve_dual(layout, ridge[:, 0], model)[0]


def _dual(model: Model, rows: Rows, ridge: Array, _: None) -> Solution:
    return solve_dual_differentiably(model, rows, ridge)[0]


def _call(function: Callable[..., Any], problem: Problem) -> Any:
    model = problem.model
    word = FLOAT32 if model.work == FLOAT32 else model.result
    ridge = None if problem.ridge is None else problem.ridge[..., 0].astype(word)
    codes = problem.codes
    if isinstance(codes, np.ndarray):  # JAX would wrap large negative codes around
        codes = np.maximum(codes.astype(np.int64), -1).astype(np.int32)
    return function(model._replace(result=word), problem.rows(), ridge, codes)


def host_plan() -> Plan:
    plan = default_plan()
    return plan._replace(block=plan.host_block)


def _host_model(problem: Problem, plan: Plan) -> Model:
    model = plan.settle(problem.model)._replace(num_groups=None)
    return model._replace(result=FLOAT32) if model.work == FLOAT32 else model


def _on_host(problem: Problem, passes: Passes = SHARED_ROWS) -> Solution:
    plan = host_plan()
    model = _host_model(problem, plan)
    groups = problem.model.num_groups or 1
    ridge = None
    if problem.ridge is not None:
        ridge = np.broadcast_to(problem.ridge[..., 0], (*problem.batch, groups)).astype(model.work).ravel()
    if problem.codes is None:
        solution = _solve_rows(passes, HostRows(problem, model), ridge, plan)
    else:
        solution = _solve_groups(passes, problem, model, group_rows(problem.codes.ravel(), groups), ridge, plan)
    return jax.tree.map(lambda leaf: leaf.reshape(*problem.batch, groups, *leaf.shape[1:]), solution)


def _solve_groups(
    passes: Passes, problem: Problem, model: Model, grouping: Grouping, ridge: Array | None, plan: Plan
) -> Solution:
    """Grouped rows have a batch axis only for targets that do not share their design."""
    if not problem.batch:
        return _solve_rows(passes, HostRows(problem, model, grouping), ridge, plan)

    def solve_target(target: int) -> Solution:
        X, y, weights = jax.tree.map(lambda array: array[target % len(array)], problem.arrays[:3])
        penalty = None if ridge is None else ridge.reshape(*problem.batch, -1)[target]
        alone = problem._replace(X=X, y=y, weights=weights, batch=())
        return _solve_groups(passes, alone, model, grouping, penalty, plan)

    return jax.tree.map(lambda *parts: np.concatenate(parts), *map(solve_target, range(problem.batch[0])))


def _over_targets(kernel: Kernel, data: HostRows, state: Array | None, plan: Plan) -> Any:
    """Run a kernel whose results are (fits, k or 1, ...) on all fits, a block of targets at a time."""
    fits = np.arange(data.fits)
    size = targets_per_block(data.k, data.p, data.n if plan.whole else min(data.n, longest_tile(data.p + data.k)), plan)

    def from_target(target: int) -> Any:
        return host.apply(kernel, data, fits, slice(target, target + size), state, plan, plan.block)

    if size == data.k:
        return from_target(0)
    starts = [min(target, data.k - size) for target in range(0, data.k, size)]
    for start, part in zip(starts, in_parallel(from_target, starts)):
        if start == 0:
            results = allocate(part, data.fits, data.k, np.empty)
        for whole, leaf in zip(*map(jax.tree.leaves, (results, part))):
            whole[:, start % whole.shape[1] :][:, :size] = leaf
    return results


def _solve_rows(passes: Passes, data: HostRows, ridge: Array | None, plan: Plan) -> Solution:
    solution = _over_targets(passes.first, data, ridge, plan)
    fit, target = np.nonzero(solution.status == Status.ILL_CONDITIONED)
    if len(fit):
        first = jax.tree.map(lambda leaf: leaf[fit, target % leaf.shape[1]][:, None], solution)
        state = (first, None if ridge is None else ridge[fit])
        repaired = host.apply(passes.again, data, fit, target, state, plan, plan.block // REPAIR_SHARE)
        for whole, leaf in zip(*map(jax.tree.leaves, (solution, repaired))):
            whole[fit, target % whole.shape[1]] = leaf[:, 0]
    return solution


def _solve_empty(problem: Problem) -> Solution:
    """No rows, or no fits: every fit is like the one of a single row without weight."""
    (_, p, k), model = problem.sizes, problem.model
    nothing = Problem(
        (np.zeros((1, p)),), (np.zeros((1, 1)),), np.zeros((1, 1)), None, None, (), model._replace(num_groups=None),
        multi_target=False, jax_result=False,
    )  # fmt: skip
    shape = (*problem.batch, 1 if model.num_groups is None else model.num_groups, k)
    return jax.tree.map(lambda leaf: np.broadcast_to(leaf[0, 0], (*shape, *leaf.shape[2:])).copy(), solve(nothing))
