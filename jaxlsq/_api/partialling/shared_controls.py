"""Controls that a batch shares: an orthonormal basis is found once, and every member's columns are projected off it."""

import math
from typing import NamedTuple

import jax
import numpy as np

from jaxlsq._api.partialling.reduced import Reduced
from jaxlsq._engine.absorbing import Levels
from jaxlsq._engine.blocks import call
from jaxlsq._engine.whole_fits import Room
from jaxlsq._inference.either import matmul, norm, numpy_or_jit, total
from jaxlsq._input.arrays import Pieces, is_jax, joined_words, known, namespace, nan_unless
from jaxlsq._input.problem import Problem, precision_of_columns
from jaxlsq._input.row_weights import may_be_missing
from jaxlsq._input.types import FLOAT64, Array, Words
from jaxlsq._input.words import minus
from jaxlsq._solve.effects import ROUNDING, Residue
from jaxlsq._solve.solution import Solution, Status

# The solver's factor makes the controls orthonormal to within 1%, and each step squares what is left.
NEWTON_STEPS = 3
# Fewer values than this are projected by NumPy.
WORTH_COMPILING = 1 << 18


class Basis(NamedTuple):
    """Of A = [1, Z − centre], or of Z alone. It has no batch axes."""

    Q: Array  # (n, m) = A·T, with QᵀWQ = I but for the zeros of aliased columns and of rows that are not used
    T: Array  # (m, m)
    weights: Array  # (n,); zero where they are invalid
    centre: Array  # (c,)
    lengths: Array  # (m,): the norm of each column of A
    uncertainty: Array  # (m,): the norm by which each may be off
    rank: Array
    status: Array
    effects: list[Array]  # (levels, c): those of each absorbed factor on the controls


class Projection(NamedTuple):
    """Of columns (*batch, n, q). A column is its shift, A times its coefficients, and its residuals."""

    residuals: Array
    shift: Array  # (*batch, 1, q)
    coef: Array  # (*batch, m, q)
    residue: Residue
    variation: Array  # (*batch, 1, q): the weighted squares of each column, about its mean if A has an intercept


def is_shared(arrays: object, rank: int) -> bool:
    return all(math.prod(leaf.shape[:rank]) == 1 for leaf in jax.tree.leaves(arrays))


def common_part(problem: Problem) -> Problem | None:
    """The one fit of the controls, if the members differ in X and share the controls and their rows."""
    rank = len(problem.batch)
    if not problem.extras.controls or problem.codes is not None or is_shared(problem.X, rank) or not problem.sizes[1]:
        return None
    own_y = not is_shared(problem.y, rank)
    own_gaps = problem.model.drop and any(map(may_be_missing, (*problem.X, *problem.y) if own_y else problem.X))
    if own_gaps or not is_shared((problem.weights, problem.extras), rank):
        return None
    Z = problem.extras.controls
    y = (np.zeros((*Z[0].shape[:-1], 1), np.float32),) if own_y else problem.y
    return problem._replace(X=Z, y=y, ridge=None, batch=(1,) * rank)


def find_basis(controls: Problem, levels: Levels) -> Basis:
    """For the `common_part` with its weights settled."""
    Z, model = controls.X, controls.model._replace(precision=precision_of_columns(controls.X))
    reduced, effects = Reduced(controls._replace(y=(np.zeros((*Z[0].shape[:-1], 1), model.result),), model=model)), []
    if levels.cells:
        reduced, found, _ = reduced.without(levels, Room())
        effects = [values[..., :-1] for values in found.effects]
    given: tuple[Array, ...] = (reduced.solve(), _words(reduced.problem.X, controls), levels.weights, effects)
    given += (reduced.uncertainty() if levels.cells else None,)
    given = jax.tree.map(lambda leaf: leaf[(0,) * len(controls.batch)], given)
    return _basis(*given, precision=model.precision)


def _words(pieces: Pieces, problem: Problem) -> Words:
    word = problem.model.result if is_jax(problem.arrays) else FLOAT64
    return tuple(part.astype(word, copy=False) for part in joined_words(pieces, word))


@numpy_or_jit
def _basis(
    solution: Solution, Z: Words, weights: Array, effects: list[Array], doubt: Array, *, precision: tuple[float, ...]
) -> Basis:
    xp, dtype = namespace(solution, Z, weights), Z[0].dtype
    w = xp.ones_like(Z[0][:, 0]) if weights is None else xp.maximum(known(weights), 0).astype(dtype)
    centre, T = known(solution.centre[0, 0]).astype(dtype), xp.triu(known(solution.factor[0, 0])).astype(dtype)
    A, first = xp.where(w[:, None] > 0, known(minus(Z, centre)), 0), len(T) - len(centre)
    A = xp.concatenate([(w[:, None] > 0).astype(dtype), A], 1) if first else A
    Q, kept = matmul(A, T), xp.diag(T.diagonal() != 0).astype(dtype)
    for _ in range(NEWTON_STEPS):
        step = 1.5 * kept - matmul(Q.T * w, Q) / 2
        Q, T = matmul(Q, step), matmul(T, step)
    A, w_still, still = _constant((A, w, centre))
    lengths = norm(A.T * xp.sqrt(w_still))
    if doubt is None:
        doubt = np.asarray(precision, dtype) * (lengths[first:] + xp.abs(still) * xp.sqrt(w_still.sum()))
    uncertainty = xp.pad(known(doubt).ravel(), (first, 0))
    return Basis(Q, T, w, centre, lengths, uncertainty, solution.rank[0, 0], solution.status[0, 0], effects)


def _constant[Tree](arrays: Tree) -> Tree:
    return jax.lax.stop_gradient(arrays) if is_jax(arrays) else arrays


def project(reduced: Reduced, basis: Basis) -> tuple[Reduced, Projection, Projection]:
    """The problem that is left, and the projections of X and of y."""
    X, y = (projection_of(pieces, reduced.problem, basis) for pieces in (reduced.problem.X, reduced.problem.y))
    xp, batch = namespace(X, y), reduced.problem.batch

    def joined(*parts: Array) -> Array:
        return xp.concatenate([xp.broadcast_to(part, (*batch, *part.shape[-2:])) for part in parts], -1)

    return reduced.with_residuals((X.residuals,), (y.residuals,), jax.tree.map(joined, X.residue, y.residue)), X, y


def projection_of(pieces: Pieces, problem: Problem, basis: Basis) -> Projection:
    if is_jax(problem.arrays, basis) or pieces[0].size < WORTH_COMPILING:
        return _project(_words(pieces, problem), basis)
    narrow = len(pieces) == 1 and type(pieces[0]) is np.ndarray and pieces[0].dtype in (np.int8, np.uint8, np.int16)
    return call(_projected_block, None, pieces if narrow else _words(pieces, problem), basis._replace(effects=[]))


def _projected_block(_: None, words: Words, basis: Basis) -> Projection:
    return _project(tuple(word.astype(FLOAT64) for word in words), basis)


@numpy_or_jit
def _project(words: Words, basis: Basis) -> Projection:
    xp, w, intercept = namespace(words, basis), basis.weights, len(basis.T) - len(basis.centre)
    # A row of the column itself, so that a constant becomes exactly zero.
    shift = _constant(known(xp.take(words[0], xp.argmax(w)[None], -2)) * intercept)
    # A row for each column, in one matrix: XLA vectorises poorly over an axis of size 1.
    shape, offset = (*shift.shape[:-2], shift.shape[-1]), shift.reshape(-1, 1)
    V = minus(tuple(word.mT.reshape(-1, len(w)) for word in words), offset)
    loadings = matmul(xp.where(w > 0, known(V), 0), basis.Q * w[:, None])
    residuals, coef = V - matmul(loadings, basis.Q.T), matmul(loadings, basis.T.T)
    # Q's own columns are orthonormal, so the squares are those of the loadings and of the residuals.
    mean = matmul(w[None], basis.Q) * (intercept / xp.maximum(w.sum(), np.finfo(w.dtype).tiny) ** 0.5)
    beyond_mean = loadings - matmul(matmul(loadings, mean.T), mean)
    squares = total(xp.where(w > 0, known(residuals), 0) ** 2 * w)
    variation = squares + total(beyond_mean**2)

    squares, loadings, size, offset, w = _constant((squares, loadings, xp.abs(coef), xp.abs(offset[:, 0]), w))
    kind, after, spanned = np.finfo(V.dtype), xp.sqrt(squares), norm(loadings)
    before = after + spanned
    rounding = ROUNDING * float(kind.eps) * (before + total(size * basis.lengths))
    doubt = 2 * rounding + total(size * basis.uncertainty)
    # Squares that have overflowed or underflowed prove nothing.
    in_range = xp.isfinite(before) & ((before == 0) | (before > float(kind.tiny / kind.eps**2) ** 0.5))
    after = xp.where(in_range, xp.where(after > 2 * rounding, after, 0), np.inf)
    settled = in_range & (basis.status < Status.ILL_CONDITIONED.value)
    residue = Residue(before + offset * xp.sqrt(w.sum()), after, rounding, doubt, settled)
    residue, variation = jax.tree.map(lambda leaf: leaf.reshape(shift.shape), (residue, variation))
    residuals = nan_unless(basis.status != Status.INVALID_INPUT.value, residuals)
    return Projection(residuals.reshape(*shape, -1).mT, shift, coef.reshape(*shape, -1).mT, residue, variation)
