"""The first pass of a scan: with shared controls and a shared y, one read of X gives the sums of its residuals.

With Q the controls' basis and ỹ the residuals of y, they are XᵀWX − ‖QᵀWX‖² and XᵀWỹ. That subtraction cancels where
the controls nearly explain a column, so such fits are done again from their residuals.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq._api.partialling.shared_controls import Basis, Projection, is_shared, projection_of
from jaxlsq._engine.blocks import bucket, call, host_plan, in_blocks, padded, slices
from jaxlsq._engine.sealed import sealed
from jaxlsq._engine.staging import SLACK, whole_lines
from jaxlsq._inference.either import matmul, numpy_or_jit
from jaxlsq._input.arrays import is_jax, namespace
from jaxlsq._input.problem import Problem
from jaxlsq._input.types import FLOAT64, Array, Model
from jaxlsq._input.words import word_count
from jaxlsq._kernels.lanes import einsum
from jaxlsq._kernels.native import cut, stored
from jaxlsq._kernels.plan import Plan
from jaxlsq._kernels.steps import in_steps
from jaxlsq._kernels.sums import Sums
from jaxlsq._solve.first_pass import solve_sums
from jaxlsq._solve.solution import Solution, Status

# The squares of a column may exceed those of its residuals by this factor, which costs two digits.
MOST_CANCELLATION = 128
# The additions in a chain of a matmul, which adds in panels, as far as the solver's estimate of its error needs them.
DEPTH = 64
# A CPU's step leaves its floats in the cache.
STEP = 1 << 18
# Fewer values than this would not repay compiling the kernel.
WORTH_SCANNING = 1 << 21


class Common(NamedTuple):
    """What all the members are read against."""

    against: Array  # (n, m + k): WQ and Wỹ
    weights: Array  # (n,)
    y_squares: Array  # (k,)
    T: Array
    uncertainty: Array
    sound: Array  # nothing is wrong with y, the controls or the weights


def suits(problem: Problem) -> bool:
    """Given that the controls are shared."""
    (X, *others), (n, p, k), plan = problem.X, problem.sizes, host_plan().working_as(problem.model)
    if others or problem.extras.factors or problem.ridge is not None or plan.work != FLOAT64:
        return False
    on_host = type(X) is np.ndarray and not is_jax(problem.arrays, problem.extras)
    plain = (on_host or is_jax(X)) and X.dtype.kind in "fiub" and X.dtype.isnative and word_count(X, FLOAT64) == 1
    sized = n * (p + k) <= plan.block and X.size >= min(WORTH_SCANNING, plan.block) and X.shape[:-2] == problem.batch
    return plain and sized and is_shared(problem.y, len(problem.batch))


def first_pass(problem: Problem, basis: Basis) -> tuple[Solution, Projection, Projection]:
    """As `project` and then `solve`, but for X's residuals. A fit that is ILL_CONDITIONED must be done again."""
    (n, p, _), batch, X = problem.sizes, problem.batch, problem.X[0]
    y, model = projection_of(problem.y, problem, basis), problem.model
    common = _common(y, basis, problem.weights)
    options = model._replace(intercept=False), len(basis.T) > len(basis.centre)
    if is_jax(X):
        solution, shift, coef = sealed(_on_device, options, X.reshape(-1, n, p), common)
    else:
        solution, shift, coef = _from_host(options, X, common)
    solution, shift = jax.tree.map(lambda leaf: leaf.reshape(*batch, 1, *leaf.shape[1:]), (solution, shift))
    return solution, y._replace(shift=shift, coef=coef.reshape(*batch, -1, p)), y


@numpy_or_jit
def _common(y: Projection, basis: Basis, weights: Array | None) -> Common:
    xp, w, (after, rounding) = namespace(y, basis), basis.weights, (y.residue.after, y.residue.rounding)
    residuals = xp.where(w[:, None] > 0, y.residuals.reshape(len(w), -1), 0)
    sound = (y.residue.settled & (rounding <= float(np.finfo(after.dtype).eps) ** 0.6 * after) & (after > 0)).all()
    sound &= xp.isfinite(residuals).all() & (True if weights is None else ((weights >= 0) & xp.isfinite(weights)).all())
    against = xp.concatenate([basis.Q, residuals], 1) * w[:, None]
    return Common(against, w, matmul(w[None], residuals**2)[0], basis.T, basis.uncertainty, sound)


def _from_host(options: tuple[Model, bool], X: np.ndarray, common: Common) -> Any:
    plan, (*batch, n, p) = host_plan(), X.shape
    fits = math.prod(batch)
    size = min(bucket(max(plan.block * (4 if X.itemsize < 4 else 2) // (n * p), 1)), bucket(fits))
    in_place = X.flags.c_contiguous and X.flags.aligned and X.dtype.kind == "f" and X.itemsize >= 4
    (lines, lead), length = whole_lines(X.reshape(-1)) if in_place else (None, 0), size * n * p + SLACK

    def read(part: slice) -> Any:
        start = lead + part.start * n * p
        if lines is None or len(flat := lines[start - start % SLACK :][:length]) < length:
            rows = X[part] if len(batch) == 1 else X[np.unravel_index(np.arange(part.start, part.stop), batch)]
            start, flat = 0, padded(rows.ravel(), length)
        return call(_on_block, (plan, options, (size, n, p)), flat, np.int32(start % SLACK), common)

    return in_blocks(read, slices(fits, size), [fits])


def _on_block(options: tuple[Plan, Any, tuple[int, int, int]], flat: Array, offset: Array, common: Common) -> Any:
    return _scan(*options, flat, offset, common)


def _on_device(plan: Plan, options: tuple[Model, bool], X: Array, common: Common) -> Any:
    plan = plan.working_as(options[0])
    if X.ndim > 3:  # under vmap
        size = max(len(leaf) for leaf in (X, *common))
        whole = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (size, *leaf.shape[1:])), (X, common))
        return lax.map(lambda member: _on_device(plan, options, *member), whole)
    found = _scan(
        plan, options, X.shape, X.ravel(), jnp.int32(0), jax.tree.map(functools.partial(_in_type, plan.work), common)
    )
    return jax.tree.map(functools.partial(_in_type, options[0].result), found)


def _in_type(dtype: np.dtype, leaf: Array) -> Array:
    return leaf.astype(dtype) if leaf.dtype.kind == "f" else leaf


def _scan(
    plan: Plan, options: tuple[Model, bool], shape: tuple[int, ...], flat: Array, offset: Array, common: Common
) -> Any:
    """The solution (fits, ...), each column's shift and its coefficients on the controls."""
    (model, intercept), (fits, n, p), w, m = options, shape, common.weights, len(common.T)
    step, columns = min(bucket(max((STEP if plan.serial else plan.block) // (n * p), 1)), fits), common.against.shape[1]
    # XLA vectorises poorly over an axis of size 1, and multiplies soonest by whole vectors.
    against, anchor = stored(jnp.pad(common.against, [(0, 0), (0, -columns % 8)])), offset + p * jnp.argmax(w)
    places = anchor + jnp.arange(fits)[:, None] * (n * p) + jnp.arange(p)
    shift = stored(flat.at[places].get(mode="clip").astype(w.dtype) * intercept)

    def some(first: Array) -> Any:
        V = cut(flat, offset + first * (n * p), step * n * p).reshape(step, n, p).mT.reshape(step * p, n)
        V = stored(jnp.where(w > 0, V.astype(w.dtype) - cut(shift, first, step).reshape(-1, 1), 0))
        products = einsum("in,nj->ij", V, against)[:, :columns].reshape(step, p, -1)
        if p == 1:
            return products, (V * w * V).sum(-1)[:, None, None]
        return products, einsum("fin,fjn->fij", *(values.reshape(step, p, n) for values in (V * w, V)))

    products, gram = in_steps(some, [fits], [step])
    loadings, squares = products[..., :m], gram.diagonal(0, -2, -1)
    second = jnp.concatenate([gram - einsum("fim,fjm->fij", loadings, loadings), products[..., m:]], -1)
    left, coef = second[..., :p].diagonal(0, -2, -1), einsum("fim,jm->fji", loadings, common.T)
    doubt = np.asarray(model.precision, w.dtype) * jnp.sqrt(2 * (squares + shift**2 * w.sum()))
    precision = (doubt + (common.uncertainty[:, None] * abs(coef)).sum(1)) / jnp.sqrt(jnp.where(left > 0, left, 1))

    same = (
        (w > 0).sum(dtype=jnp.int32),
        w.sum(),
        jnp.zeros(second.shape[-1], w.dtype),
        common.y_squares,
        jnp.int32(DEPTH + n // 256),
    )
    count, weight, zeros, y_squares, depth = (jnp.broadcast_to(leaf, (fits, *leaf.shape)) for leaf in same)
    sums = Sums(count, weight, zeros, zeros, second, y_squares, depth, precision)
    solution = solve_sums(sums, None, plan.settle(model))
    # A constant column is exactly zero about its shift, and is rightly aliased.
    constant = (squares == 0) & (products == 0).all(-1)
    sound = common.sound & (constant | ((left > 0) & (squares <= MOST_CANCELLATION * left))).all(-1)
    sound &= w.dtype == FLOAT64  # which a program that is exported to a TPU lacks
    sound &= (solution.status <= Status.RANK_DEFICIENT).all(-1) & (solution.rank[:, 0] + constant.sum(-1) == p)
    status = jnp.where(sound[:, None], solution.status, np.int8(Status.ILL_CONDITIONED))
    return solution._replace(status=status), shift, coef
