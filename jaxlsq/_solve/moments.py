"""Sums whose rows cannot be read again, as those of `Moments` and windows: making, merging and solving them.

Packed sums are rows (fits, size) of int64.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq._input.types import FLOAT32, Array, Model
from jaxlsq._kernels.centres import storable
from jaxlsq._kernels.interface import across_fits
from jaxlsq._kernels.lanes import largest
from jaxlsq._kernels.sums import Sums, add_about, joint_mean, mean, shift
from jaxlsq._layouts.layout import Solvable, State
from jaxlsq._solve.first_pass import solve_lanes
from jaxlsq._solve.packing import Packing, add_patterns
from jaxlsq._solve.promise import Promise, promise_for, summation_error, unit_roundoff
from jaxlsq._solve.solution import Solution, Status

# The relative error allowed to a float64 fit whose rows cannot be read again.
NINE_DIGITS = 1e-9
# The same for its SSE. Errors and tests, which need no more, are within half of that.
SSE_DIGITS = 1e-3


def reduce_rows(layout: Solvable, _: State, model: Model) -> Array:
    """The kernel that gives the packed sums (fits, 1, size) of some fits."""
    model = model._replace(result=np.dtype(model.work))  # the centre is kept in the sums, not in a result
    return layout.per_fit(_packed, model, layout.products(None, model))[:, None]


def _packed(sums: Sums, model: Model) -> Array:
    packing = Packing(sums.second.shape[1], sums.squares.shape[1])
    precision = jnp.broadcast_to(np.asarray(model.precision or 0, model.work), sums.second.shape[:2])
    sums = across_fits(_about_mean, model, *packing, sums)._replace(precision=precision)
    return jnp.where(sums.count[:, None] > 0, packing.encode(sums), 0)


def _about_mean(given: Sums) -> Sums:
    """With a depth that also covers what the move cancelled."""
    sums, error = (
        shift(given, mean(given.centre, given.first, given.weight)),
        summation_error(given.depth, given.first.dtype),
    )
    before, after = given.diagonal, sums.diagonal

    # A constant column about a rounded mean cancels completely, and leaves noise where zeros belong.
    barely_moved = jnp.abs(sums.centre - given.centre) <= 4 * error * jnp.abs(sums.centre)
    constant = barely_moved & (before > 0) & jnp.isfinite(before) & (after <= 4 * error * before)
    p = len(sums.second)
    sums = sums._replace(
        first=jnp.where(constant, 0, sums.first),
        second=jnp.where(constant[:p, None] | constant, 0, sums.second),
        squares=jnp.where(constant[p:], 0, sums.squares),
    )
    growth = before / jnp.maximum(after, error * before)
    extra = error * largest(jnp.where(~constant & (growth > 1), growth - 1, 0))
    # Sixteen more additions raise `summation_error` by at least one unit of roundoff.
    return sums._replace(depth=given.depth.astype(error.dtype) + extra * (16 / unit_roundoff(error.dtype)))


def merge_bits(packing: Packing, model: Model, a: Array, b: Array) -> Array:
    """A long chain of merges would use up float32's digits, so there the sums that grow are added in double words."""
    in_double_words = model.work == FLOAT32

    def merge(a: Sums, b: Sums) -> Sums:
        depth = jnp.maximum(a.depth, b.depth) + (0 if in_double_words else 1)
        return add_about(a, b, joint_mean(a, b))._replace(depth=depth, precision=jnp.maximum(a.precision, b.precision))

    def merge_rows(*rows: Array) -> Array:
        return packing.encode(
            across_fits(merge, model, *packing, *(packing.decode(bits, np.dtype(model.work)) for bits in rows))
        )

    if in_double_words:
        # A merge is linear in the products. Without them it gives just what they gain from the move of the centre.
        products, weight = packing.slots_of("second", "squares"), packing.slots_of("weight")
        moved = merge_rows(jnp.where(products, 0, a), jnp.where(products, 0, b))
        merged = jnp.where(products | weight, add_patterns(a, b, jnp.where(products, moved, 0)), moved)
    else:
        merged = merge_rows(a, b)
    return jnp.where(b[:, :1] == 0, a, jnp.where(a[:, :1] == 0, b, merged))


def solve_bits(packing: Packing, model: Model, bits: Array, ridge: Array | None) -> Solution:
    def solve(sums: Sums, ridge: Array | None) -> Solution:
        return solve_final(shift(sums, result_centre(sums.centre, model)), ridge, model)

    sums = packing.decode(bits, np.dtype(model.work))
    count = jnp.minimum(sums.count, np.iinfo(np.int32).max).astype(jnp.int32)
    return across_fits(solve, model, *packing, sums._replace(count=count), ridge)


def round_bits(packing: Packing, model: Model, bits: Array) -> Array:
    """The same rows in the result's type, with the sums about a centre that it holds exactly."""
    sums = packing.decode(bits, np.dtype(model.work))
    sums = jax.vmap(shift)(sums, storable(sums.centre, model))
    return packing.join(jax.tree.map(lambda leaf: leaf.astype(model.result), sums))


def result_centre(near: Array, model: Model) -> Array:
    return storable(near, model) if model.intercept else jnp.zeros_like(near)


def solve_final(sums: Sums, ridge: Array | None, model: Model) -> Solution:
    """In lanes, for sums about a `result_centre`."""
    solution = solve_lanes(sums, ridge, model, _promise(model))
    faded = (sums.weight == 0) & (sums.count > 0) & (solution.status < Status.ILL_CONDITIONED)
    return solution._replace(status=jnp.where(faded, np.int8(Status.ILL_CONDITIONED), solution.status))


def _promise(model: Model) -> Promise:
    """The status speaks of the parameters alone, since the sums of an exact fit always lose its SSE."""
    promise = promise_for(model)
    return promise._replace(params=max(promise.params, NINE_DIGITS), sse=max(10 * promise.sse, SSE_DIGITS), final=True)
