"""The moments of some rows, how two such parts merge, and their fit. Everything here is in lanes.

Moving the centre by −d turns z into z + d, so Σw·z gains d·Σw and Σw·zzᵀ gains d·(Σw·z)ᵀ, its transpose and ddᵀ·Σw.
Each part is kept about the float nearest its own mean. Any other centre is further from its rows, so a merge only adds
to the squares, and large offsets such as timestamps never meet.
"""

import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq._reduce.tiles import Sums
from jaxlsq._rows.types import Array, Centre, Model
from jaxlsq._solve.first_pass import solve_lanes
from jaxlsq._solve.lanes import diagonal, largest
from jaxlsq._solve.promise import Promise, promise_for, summation_error, unit_roundoff
from jaxlsq._solve.solution import Solution, Status

# The relative error allowed to a float64 fit whose rows cannot be read again.
NINE_DIGITS = 1e-9
# The same for its SSE. Errors and tests, which need no more, are within half of that.
SSE_DIGITS = 1e-3


class Part(NamedTuple):
    """Weighted sums of z = [X, y] − centre. All zeros is the part of no rows."""

    count: Array  # (*lanes) usable rows
    weight: Array  # (*lanes)
    centre: Array  # (p + k, *lanes)
    first: Array  # (p + k, *lanes): Σw·z
    second: Array  # (p, p + k, *lanes): the rows of Σw·zzᵀ that belong to X
    squares: Array  # (k, *lanes): the rest of its diagonal

    @property
    def diagonal(self) -> Array:
        return jnp.concatenate([diagonal(self.second), self.squares]) if len(self.second) else self.squares

    def normal_equations(self) -> Sums:
        top = jnp.concatenate([self.weight[None], self.first])
        rest = jnp.concatenate([self.first[: len(self.second), None], self.second], 1)
        return Sums(self.count, jnp.concatenate([top[None], rest]), self.squares)


def shift(part: Part, centre: Array) -> Part:
    """The same rows about another centre. Linear in the sums."""
    p, d = len(part.second), part.centre - centre
    first = part.first + part.weight * d
    second = part.second + (d[:p, None] * first + part.first[:p, None] * d)
    return Part(part.count, part.weight, centre, first, second, part.squares + d[p:] * (first[p:] + part.first[p:]))


def add_about(a: Part, b: Part, centre: Array) -> Part:
    a, b = shift(a, centre), shift(b, centre)
    return jax.tree.map(operator.add, a._replace(centre=None), b._replace(centre=None))._replace(centre=centre)


def heavier_centre(a: Part, b: Part) -> Array:
    return jnp.where(a.weight > b.weight, a.centre, b.centre)


def joint_mean(a: Part, b: Part) -> Array:
    """Found as a step from the heavier centre, so a column that is constant keeps sums of exactly zero."""
    start = heavier_centre(a, b)
    first = (a.first + a.weight * (a.centre - start)) + (b.first + b.weight * (b.centre - start))
    return mean(start, first, a.weight + b.weight)


def merge(a: Part, b: Part) -> Part:
    return add_about(a, b, joint_mean(a, b))


def mean(start: Array, first: Array, weight: Array) -> Array:
    """The centre stays finite, so that a NaN spoils only the sums of its own column."""
    found = start + first * (1 / weight)
    return jnp.where(jnp.isfinite(found), found, start)


def from_sums(sums: Sums, centre: Centre, depth: Array) -> tuple[Part, Array]:
    """Normal equations as a part about their mean, and a depth that also covers what the move cancelled."""
    products, error = sums.products, summation_error(depth, sums.products.dtype)
    given = Part(sums.count, products[0, 0], jnp.concatenate(centre), products[0, 1:], products[1:, 1:], sums.squares)
    part = shift(given, mean(given.centre, given.first, given.weight))
    before, after = given.diagonal, part.diagonal

    # A constant column about a rounded mean cancels completely, and leaves noise where zeros belong.
    barely_moved = jnp.abs(part.centre - given.centre) <= 4 * error * jnp.abs(part.centre)
    constant = barely_moved & (before > 0) & jnp.isfinite(before) & (after <= 4 * error * before)
    p = len(part.second)
    part = part._replace(
        first=jnp.where(constant, 0, part.first),
        second=jnp.where(constant[:p, None] | constant, 0, part.second),
        squares=jnp.where(constant[p:], 0, part.squares),
    )
    growth = before / jnp.maximum(after, error * before)
    extra = error * largest(jnp.where(~constant & (growth > 1), growth - 1, 0))
    # Sixteen more additions raise `summation_error` by at least one unit of roundoff.
    return part, depth.astype(error.dtype) + extra * (16 / unit_roundoff(error.dtype))


def solve_part(part: Part, depth: Array, precision: Array, ridge: Array | None, model: Model) -> Solution:
    """The fit of a part whose centre the result's type holds exactly, and is zero if there is no intercept.

    `precision` (p, *lanes) is the epsilon that each column came in.
    """
    p, sums = len(part.second), part.normal_equations()
    centre = Centre(part.centre[:p], part.centre[p:])
    solution = solve_lanes(sums, centre, ridge, depth, model, _promise(model), precision)
    faded = (part.weight == 0) & (part.count > 0) & (solution.status < Status.ILL_CONDITIONED)
    return solution._replace(status=jnp.where(faded, np.int8(Status.ILL_CONDITIONED), solution.status))


def _promise(model: Model) -> Promise:
    """The status speaks of the parameters alone, since the sums of an exact fit always lose its SSE."""
    promise = promise_for(model)
    return promise._replace(params=max(promise.params, NINE_DIGITS), sse=max(10 * promise.sse, SSE_DIGITS), final=True)
