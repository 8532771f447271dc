"""On a device, members that share their controls are projected a step at a time, so that few residuals exist."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxlsq._api.partialling.shared_controls import Basis
from jaxlsq._api.partialling.steps import Outcome, solve_share
from jaxlsq._engine.sealed import default_plan
from jaxlsq._engine.whole_fits import Room
from jaxlsq._inference.covariance import Covariance
from jaxlsq._input.arrays import is_jax
from jaxlsq._input.problem import Problem
from jaxlsq._input.types import Array
from jaxlsq._kernels.plan import even_part
from jaxlsq._solve.solution import Status

# The values of X in a step, at the least. Each step of a scan also pays for a solve and a choice.
FEWEST_VALUES = 1 << 21


def in_steps(problem: Problem, cov: Covariance, labels: tuple[Array, ...], basis: Basis, scanning: bool) -> Outcome:
    """Along the first axis of the batch, unless that is split among devices."""
    leaves, tree = jax.tree.flatten((problem.arrays, labels))
    members, plan = problem.batch[0], default_plan()
    stepped = [i for i, leaf in enumerate(leaves) if len(leaf) > 1]
    if any(not is_jax(leaves[i]) or not jax.typeof(leaves[i]).sharding.mesh.empty for i in stepped):
        return solve_share(problem, cov, labels, basis, Room())
    each = math.prod(problem.batch[1:]) * problem.sizes[0] * problem.sizes[1]
    size = even_part(members, max(plan.block, min(FEWEST_VALUES, plan.host_block)) // each)
    size = next((own for own in range(size, size // 2, -1) if members % own == 0), size)  # padding would copy X

    def solve(scanning: bool, arrays: list[Array], extras: Any, basis: Basis) -> Outcome:
        arrays, own_labels = jax.tree.unflatten(tree, arrays)
        own = problem.with_arrays(arrays)._replace(batch=(size, *problem.batch[1:]), extras=extras)
        return solve_share(own, cov, own_labels, basis, Room(), scanning)

    def step(parts: list[Array]) -> Outcome:
        own = [dict(zip(stepped, parts)).get(i, leaf) for i, leaf in enumerate(leaves)]
        # NumPy's arrays may hold what JAX's cannot, so they stay constants.
        given, shape = jax.tree.flatten((own, problem.extras, basis))
        moving = {i: leaf for i, leaf in enumerate(given) if is_jax(leaf)}

        def of(scanning: bool, moving: dict[int, Array]) -> Outcome:
            return solve(scanning, *jax.tree.unflatten(shape, [moving.get(i, leaf) for i, leaf in enumerate(given)]))

        given = [None if i in moving else leaf for i, leaf in enumerate(given)]
        return _scan_or_else(of, moving) if scanning else of(False, moving)

    if size == members:
        return step([leaves[i] for i in stepped])

    def folded(leaf: Array) -> Array:
        whole = jnp.pad(leaf, [(0, -members % size), *[(0, 0)] * (leaf.ndim - 1)], "edge")
        return whole.reshape(-1, size, *leaf.shape[1:])

    results = lax.map(jax.checkpoint(step), [folded(leaves[i]) for i in stepped])
    return jax.tree.map(lambda leaf: leaf.reshape(len(leaf) * size, *leaf.shape[2:])[:members], results)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _scan_or_else(solve: Any, arrays: dict[int, Array]) -> Outcome:
    """If the scan leaves any fit in doubt, those fits take their results from the residuals."""
    first = solve(True, arrays)
    again = (first.solution.status == Status.ILL_CONDITIONED.value).any((-2, -1))

    def mended() -> Outcome:
        def pick(new: Array, old: Array) -> Array:
            return jnp.where(jnp.expand_dims(again, range(again.ndim, new.ndim)), new.astype(old.dtype), old)

        return jax.tree.map(pick, solve(False, arrays), first)

    return lax.cond(again.any(), mended, lambda: first)


@_scan_or_else.defjvp
def _jvp(solve: Any, primals: Any, tangents: Any) -> tuple[Outcome, Outcome]:
    return jax.jvp(functools.partial(solve, False), primals, tangents)
