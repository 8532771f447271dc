"""The first pass of a scan: with shared controls and a shared y, one read of X gives the sums of its residuals.

With Q the controls' basis and ỹ the residuals of y, they are XᵀWX − ‖QᵀWX‖² and XᵀWỹ. That subtraction cancels where
the controls nearly explain a column, so such fits are done again from their residuals.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq._api.partialling.shared_controls import Basis, Projection, is_shared, projection_of
from jaxlsq._engine.blocks import bucket, call, host_plan, in_blocks, padded, slices
from jaxlsq._input.arrays import is_jax
from jaxlsq._input.problem import Problem
from jaxlsq._input.types import FLOAT64, Array, Model
from jaxlsq._input.words import word_count
from jaxlsq._kernels.lanes import einsum
from jaxlsq._kernels.native import cut, stored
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
FITS_PER_SOLVE = 4096


def suits(problem: Problem) -> bool:
    """Given that the controls are shared. Less than a block of data would not repay compiling this."""
    (X, *others), (n, p, k), plan = problem.X, problem.sizes, host_plan().working_as(problem.model)
    if is_jax(problem.arrays, problem.extras) or others or problem.extras.factors or problem.ridge is not None:
        return False
    plain = type(X) is np.ndarray and X.dtype.kind in "fiub" and X.dtype.isnative and word_count(X, FLOAT64) == 1
    sized = n * (p + k) <= plan.block <= X.size and X.shape[:-2] == problem.batch and X.itemsize <= 8
    return plain and sized and plan.work == FLOAT64 and is_shared(problem.y, len(problem.batch))


def first_pass(problem: Problem, basis: Basis) -> tuple[Solution, Projection, Projection]:
    """As `project` and then `solve`, but for X's residuals. A fit that is not OK must be done again."""
    (n, p, k), batch, plan = problem.sizes, problem.batch, host_plan()
    X, y, w = problem.X[0], projection_of(problem.y, problem, basis), basis.weights
    residuals, (used,) = np.where(w[:, None] > 0, y.residuals.reshape(n, k), 0), np.nonzero(w)
    against, m, fits = np.column_stack([basis.Q, residuals]) * w[:, None], basis.Q.shape[1], math.prod(batch)
    step = min(bucket(max((STEP if plan.serial else plan.block) // (n * p), 1)), bucket(fits))
    size = min(max(bucket(2 * plan.block // (n * p * X.itemsize)), step), bucket(fits))
    options = step, m > len(basis.centre), bool((w == 1).all())

    def read(part: slice) -> Any:
        rows = X[part] if len(batch) == 1 else X[np.unravel_index(np.arange(part.start, part.stop), batch)]
        return call(_products, options, padded(rows, size), against, w, np.int32(w.argmax()))

    shift, products, gram = in_blocks(read, slices(fits, size), [fits])
    with np.errstate(all="ignore"):
        loadings, squares = products[..., :m], gram.diagonal(0, -2, -1)
        second = np.concatenate([gram - loadings @ loadings.mT, products[..., m:]], -1)
        left, coef = second[..., :p].diagonal(0, -2, -1), (loadings @ basis.T.T).mT
        doubt = np.asarray(problem.model.precision) * np.sqrt(2 * (squares + shift**2 * w.sum()))
        precision = (doubt + basis.uncertainty @ abs(coef)) / np.sqrt(left)
        sound = (squares <= MOST_CANCELLATION * left).all(-1) & y.residue.settled.all() & (y.residue.after > 0).all()
        sound &= (y.residue.rounding <= 1e-10 * y.residue.after).all() & (
            problem.weights is None or (problem.weights >= 0).all()
        )
        zeros, y_squares = np.zeros(p + k), w @ residuals**2

    model = plan.settle(problem.model)._replace(intercept=False, precision=())
    size = min(FITS_PER_SOLVE, bucket(plan.block // (16 * p * (p + k))))

    def solve(part: slice) -> Solution:
        same = (np.int32(len(used)), w.sum(), zeros, zeros, y_squares, np.int32(DEPTH + n // 256))
        return call(_solution, model, padded(second[part], size), padded(precision[part], size), same)

    solution = in_blocks(solve, slices(fits, size), [fits])
    solution = solution._replace(status=np.where(sound[:, None], solution.status, np.int8(Status.ILL_CONDITIONED)))
    solution = jax.tree.map(lambda leaf: leaf.reshape(*batch, 1, *leaf.shape[1:]), solution)
    return solution, y._replace(shift=shift.reshape(*batch, 1, p), coef=coef.reshape(*batch, m, p)), y


def _products(options: tuple[int, bool, bool], X: Array, against: Array, w: Array, anchor: Array) -> Any:
    (step, intercept, unweighted), (_, n, p), columns = options, X.shape, against.shape[1]
    # XLA vectorises poorly over an axis of size 1, and multiplies soonest by whole vectors.
    flat, against = X.reshape(len(X), n * p), stored(jnp.pad(against, [(0, 0), (0, -columns % 8)]))
    shifts = stored(cut(X, anchor, 1, 1)[:, 0].astype(FLOAT64) * intercept)

    def some(first: Array) -> Any:
        V = cut(flat, first, step).reshape(step, n, p).mT.reshape(step * p, n).astype(FLOAT64)
        V -= cut(shifts, first, step).reshape(-1, 1)
        V = stored(V if unweighted else jnp.where(w > 0, V, 0))
        weighted, products = V if unweighted else V * w, einsum("in,nj->ij", V, against)[:, :columns]
        if p == 1:
            return products[:, None], (weighted * V).sum(-1)[:, None, None]
        return products.reshape(step, p, -1), einsum("fin,fjn->fij", *(a.reshape(step, p, n) for a in (weighted, V)))

    return shifts, *in_steps(some, [len(X)], [step])


def _solution(model: Model, second: Array, precision: Array, same: tuple[Array, ...]) -> Solution:
    count, weight, centre, first, squares, depth = (jnp.broadcast_to(a, (len(second), *a.shape)) for a in same)
    return solve_sums(Sums(count, weight, centre, first, second, squares, depth, precision), None, model)
