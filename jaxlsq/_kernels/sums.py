"""The one record of sums, which fits, windows and `Moments` share, and how two of them merge. All is in lanes.

Moving the centre by −d turns z into z + d, so Σw·z gains d·Σw and Σw·zzᵀ gains d·(Σw·z)ᵀ, its transpose and ddᵀ·Σw.
Sums that are to merge are kept about the float nearest their own mean. Any other centre is further from their rows, so
a merge only adds to the squares, and large offsets such as timestamps never meet.
"""

import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxlsq._input.types import Array
from jaxlsq._kernels.lanes import diagonal


class Sums(NamedTuple):
    """Weighted sums of z = [X, y] − centre. All zeros are the sums of no rows. Layouts put the fits first."""

    count: Array  # (*lanes) usable rows
    weight: Array  # (*lanes)
    centre: Array  # (p + k, *lanes); None while tiles are being added
    first: Array  # (p + k, *lanes): Σw·z
    second: Array  # (p, p + k, *lanes): the rows of Σw·zzᵀ that belong to X
    squares: Array  # (k, *lanes): the rest of its diagonal
    depth: Array = None  # (*lanes): the longest chain of additions, which sets their rounding error
    precision: Array = None  # (p, *lanes): the epsilon that each column came in, where the model does not know it

    @property
    def diagonal(self) -> Array:
        return jnp.concatenate([diagonal(self.second), self.squares]) if len(self.second) else self.squares

    def products(self) -> Array:
        """(1 + p, 1 + p + k, *lanes): the normal equations AᵀW[A, Y] of A = [1, X − centre] and Y = y − centre."""
        top = jnp.concatenate([self.weight[None], self.first])
        return jnp.concatenate([top[None], jnp.concatenate([self.first[: len(self.second), None], self.second], 1)])


def shift(sums: Sums, centre: Array) -> Sums:
    """The same rows about another centre. Linear in the sums."""
    p, d = len(sums.second), sums.centre - centre
    first = sums.first + sums.weight * d
    second = sums.second + (d[:p, None] * first + sums.first[:p, None] * d)
    squares = sums.squares + d[p:] * (first[p:] + sums.first[p:])
    return sums._replace(centre=centre, first=first, second=second, squares=squares)


def add_about(a: Sums, b: Sums, centre: Array) -> Sums:
    a, b = (shift(sums, centre)._replace(centre=None, depth=None, precision=None) for sums in (a, b))
    return jax.tree.map(operator.add, a, b)._replace(centre=centre)


def heavier_centre(a: Sums, b: Sums) -> Array:
    return jnp.where(a.weight > b.weight, a.centre, b.centre)


def joint_mean(a: Sums, b: Sums) -> Array:
    """Found as a step from the heavier centre, so a column that is constant keeps sums of exactly zero."""
    start = heavier_centre(a, b)
    first = (a.first + a.weight * (a.centre - start)) + (b.first + b.weight * (b.centre - start))
    return mean(start, first, a.weight + b.weight)


def mean(start: Array, first: Array, weight: Array) -> Array:
    """The centre stays finite, so that a NaN spoils only the sums of its own column."""
    found = start + first * (1 / weight)
    return jnp.where(jnp.isfinite(found), found, start)
