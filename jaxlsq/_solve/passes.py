"""The kernels that solve a call: for targets that share their rows, and for those that miss their own.

The state of the design is a `Settings`.

Targets that miss different rows of one design still share its products. A matmul with their masks gives every Gram
matrix, about one centre for all. That centre may suit a target badly, and a bad row spoils the whole matmul, so any
target that does not come out OK starts again alone.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq._input.types import Array, Centre, Model, Rows
from jaxlsq._kernels.array_products import THIN, as_sums, sums_by_target, target_terms, weighted_design
from jaxlsq._kernels.centres import storable
from jaxlsq._kernels.lanes import einsum
from jaxlsq._kernels.sums import Sums
from jaxlsq._kernels.tiles import centred, centred_targets, column_sums
from jaxlsq._layouts.layout import Solvable, State
from jaxlsq._solve.first_pass import Settings, first_pass, solve_sums
from jaxlsq._solve.repair import repair
from jaxlsq._solve.solution import Solution, Status


def _told(state: State) -> Settings:
    return jax.tree.map(lambda leaf: leaf[:, 0], state.design)


def unfinished(solution: Solution) -> Array:
    return solution.status == Status.ILL_CONDITIONED.value


def solve_shared(layout: Solvable, state: State, model: Model) -> Solution:
    return first_pass(layout, _told(state), model)


def widen_design(state: State, fits: int, p: int, padded: int, model: Model) -> State:
    """The state of `solve_padded`: the ridge, and then the precision of each column, which is zero for padding."""
    design, (ridge, precision) = np.zeros((fits, 1, 1 + padded)), state.design
    design[..., 0] = 0 if ridge is None else ridge
    design[..., 1 : 1 + p] = (model.precision or 0) if precision is None else precision
    return State(design)


def solve_padded(layout: Solvable, state: State, model: Model) -> Solution:
    """`solve_shared`, whose rank and status leave out the columns that only pad the design."""
    ridge, precision = state.design[:, 0, 0], state.design[:, 0, 1:]
    solution = solve_sums(layout.products(None, model)._replace(precision=precision), ridge, model)
    real, kept = precision[:, None] > 0, jnp.diagonal(solution.factor, 0, -2, -1)[..., int(model.intercept) :] > 0
    rank = solution.rank - (kept & ~real).sum(-1, dtype=jnp.int32)
    full = (solution.status == Status.RANK_DEFICIENT) & (rank == model.intercept + real.sum(-1, dtype=jnp.int32))
    return solution._replace(rank=rank, status=jnp.where(full, np.int8(Status.OK), solution.status))


def narrow_solution(solution: Solution, p: int, padded: int) -> Solution:
    params, centre, factor, m = solution.params, solution.centre, solution.factor, p - padded or None
    return solution._replace(params=params[..., :m], centre=centre[..., :m], factor=factor[..., :m, :m])


def repair_shared(layout: Solvable, state: State, model: Model) -> Solution:
    """The targets' state is their solution so far."""
    first = state.targets
    return repair(layout, first, _told(state), model)._replace(
        centre=first.centre, y_centre=first.y_centre, nobs=first.nobs
    )


def solve_alone(layout: Solvable, state: State, model: Model) -> Solution:
    first = solve_shared(layout, state, model)

    def pick(repaired: Array, kept: Array) -> Array:
        short = jnp.expand_dims(first.status == Status.ILL_CONDITIONED, range(2, kept.ndim))
        return jnp.where(short, repaired, kept)

    return jax.tree.map(pick, repair(layout, first, _told(state), model), first)


def solve_by_target(layout: Solvable, state: State, model: Model) -> Solution:
    row = layout.sample()[0]
    centre = Centre(*(jnp.zeros_like(words[0][:, 0], model.work) for words in (row.X, row.y)))
    fits, k = centre.y.shape
    if model.intercept:
        x, y = map(jnp.asarray, layout.sum(_first_moments, centre, model))  # NumPy would warn of an empty target
        centre = Centre(storable(x[:, 1:] / x[:, :1], model), storable(y[:, 1] / y[:, 0], model))
    sums = jax.tree.map(lambda leaf: leaf.reshape(fits * k, *leaf.shape[2:]), layout.sum(_products, centre, model))
    x, ridge, depth = jax.tree.map(lambda leaf: jnp.repeat(leaf, k, 0), (centre.X, _told(state).ridge, layout.depth()))
    sums = sums._replace(centre=jnp.concatenate([x, centre.y.reshape(-1, 1)], 1), depth=depth)
    solution = layout.per_fit(solve_sums, model, sums, ridge)
    settled = (solution.status == Status.OK) | (solution.status == Status.TOO_FEW_ROWS)
    solution = solution._replace(status=jnp.where(settled, solution.status, np.int8(Status.ILL_CONDITIONED)))
    return jax.tree.map(lambda leaf: leaf.reshape(fits, k, *leaf.shape[2:]), solution)


def _design(tile: Rows, centre: Centre, model: Model) -> tuple[Array, Array]:
    """X − centre and the weights, in the rows that exist whatever y holds."""
    blank = tile._replace(y=(jnp.zeros_like(tile.y[0][..., :1]),))
    Z, _, w = centred(blank, Centre(centre.X, centre.y[:, :1]), model)
    return Z, w


def _first_moments(tile: Rows, origin: Centre, model: Model) -> tuple[Array, Array]:
    """The weighted sums of [1, X], and (tiles, 2, k) of 1 and y."""

    def terms(factors: list[Array], y: Array) -> list[Array]:
        keep = (factors[0] != 0) & ~jnp.isnan(y)
        return [jnp.where(keep, factors[0], 0), jnp.where(keep, factors[0] * y, 0)]

    Z, w = _design(tile, origin, model)
    of_y = sums_by_target(terms, weighted_design(Z, w)[:, :1], tile.y[0].astype(w.dtype))
    return column_sums(w[..., None], w[..., None] * Z), of_y


def _products(tile: Rows, centre: Centre, model: Model) -> Sums:
    """The sums of each target, (tiles, k, ...)."""

    def terms(factors: list[Array], y: Array) -> list[Array]:
        return target_terms(factors, jnp.where((factors[0] != 0) & ~jnp.isnan(y), y, 0))

    (Z, w), present = _design(tile, centre, model), ~jnp.isnan(tile.y[0])
    design, m = weighted_design(Z, w), Z.shape[-1] + 1
    left, right = np.triu_indices(m)
    plain = jnp.concatenate([jnp.ones_like(w)[:, None], Z.mT], 1)
    pairs = jnp.concatenate([design[:, left] * plain[:, right], (w != 0).astype(w.dtype)[:, None]], 1)
    masked, Y = einsum("tqn,tnk->tqk", pairs, present.astype(w.dtype)), centred_targets(tile, centre)
    if m <= THIN:
        of_y = sums_by_target(terms, design, Y)
    else:
        Y = jnp.where(present & (w != 0)[..., None], Y, 0)
        of_y = jnp.concatenate([einsum("tin,tnk->tik", design, Y), (w[..., None] * Y * Y).sum(1)[:, None]], 1)
    # Where each entry of the normal equations lies among these sums.
    place = np.zeros((m, m), np.int32)
    place[left, right] = place[right, left] = np.arange(len(left))
    place = np.column_stack([place, np.arange(m, dtype=np.int32) + pairs.shape[1]])
    products = jnp.concatenate([masked, of_y], 1).mT.at[..., place].get(mode="promise_in_bounds")
    return as_sums(masked[:, -1], products, of_y[:, -1, :, None])
