"""The accuracy promise, and the scales of a fit that it and the rank test are measured against."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxlsq._input.types import FLOAT32, Array, Model
from jaxlsq._kernels.lanes import largest, total, transpose

# Columns closer to dependent than this many epsilons of their spread are beyond what refinement can resolve.
RESOLUTION = 64


class Promise(NamedTuple):
    params: float  # relative error of each parameter
    floor: float  # the share of its natural scale below which a parameter's own size does not count
    sse: float  # relative error of the SSE
    final: bool = False  # the rows cannot be read again, so an SSE that is short of this is missing


def promise_for(model: Model) -> Promise:
    if model.work == FLOAT32:
        return Promise(params=1e-4, floor=1.0, sse=1e-3)
    if model.result == FLOAT32:  # a tenth of the six digits is left for rounding the result
        return Promise(params=9e-7, floor=0.01, sse=9e-7)
    return Promise(params=1e-11, floor=0.01, sse=1e-10)


def unit_roundoff(dtype: np.dtype) -> float:
    return float(np.finfo(dtype).eps) / 2


def summation_error(depth: Array, dtype: np.dtype) -> Array:
    """The relative error of sums `depth` additions long.

    The terms are for forming and factorising the products, for roundings that add up at random, and for the
    one-sided roundings of data with few distinct values. Each is several times what is seen in practice.
    """
    depth = depth.astype(dtype)
    return unit_roundoff(dtype) * (6 + jnp.sqrt(depth) + depth / 16)


class Scales(NamedTuple):
    """In lanes. Norms and spreads are square roots of weighted sums of squares."""

    weight: Array  # (*lanes)
    norm: Array  # (m, *lanes) of the design's columns, about the centre
    uncertain: Array  # (m, *lanes): how far the precision that it came in leaves each column uncertain
    spread: Array  # (p, *lanes)
    mean: Array  # (p, *lanes)
    y_squares: Array  # (k, *lanes) about the centre
    y_spread: Array  # (k, *lanes)
    y_mean: Array  # (k, *lanes)
    sst: Array  # (k, *lanes)

    @property
    def tolerance(self) -> Array:
        """(m, *lanes): the change in each column that the rank test allows for, if the rows can be read again."""
        return RESOLUTION * 2 * unit_roundoff(self.norm.dtype) * self.norm + self.uncertain


def precision_of(model: Model, like: Array) -> Array:
    """The epsilon that each column came in, to broadcast with (p, *lanes), given an array (*lanes)."""
    return np.asarray(model.precision, like.dtype).reshape(-1, *[1] * like.ndim)


def measure(
    sums: Array,
    squares: Array,
    y_squares: Array,
    centre: Array,
    y_centre: Array,
    model: Model,
    precision: Array | None = None,
) -> Scales:
    """From the weighted sums of [1, X, y] and the weighted squares of [1, X] and y, all about the centre."""
    p, eps = len(centre), 2 * unit_roundoff(sums.dtype)
    weight, x_sums, y_sums = sums[0], sums[1 : p + 1], sums[p + 1 :]
    offset, y_offset, norm = x_sums / weight, y_sums / weight, jnp.sqrt(squares)
    y_variation = y_squares - y_sums * y_offset
    precision = precision_of(model, weight) if precision is None else precision
    uncertain = precision * (norm[1:] + jnp.abs(centre) * norm[0])
    uncertain = jnp.concatenate([jnp.zeros_like(norm[:1]), uncertain])
    variation = squares[1:] - x_sums * offset if model.intercept else squares[1:]
    return Scales(
        weight=weight,
        norm=norm[model.first :],
        uncertain=uncertain[model.first :],
        spread=jnp.sqrt(jnp.maximum(variation, eps * squares[1:])),
        mean=centre + offset,
        y_squares=y_squares,
        y_spread=jnp.sqrt(jnp.maximum(y_variation, eps * y_squares)),
        y_mean=y_centre + y_offset,
        sst=y_variation if model.intercept else y_squares,
    )


def uncentre(values: Array, centre: Array, model: Model) -> Array:
    """Turn rows (level, β …) of `values` (m, j, *lanes) into (level − centre·β, β …)."""
    if not model.intercept:
        return values
    return jnp.concatenate([(values[0] - total(values[1:] * centre[:, None]))[None], values[1:]])


def error_ratio(params: Array, error: Array, scales: Scales, floor: float, model: Model) -> Array:
    """(k, *lanes): the worst `error` (m, k, *lanes), relative to the size that the promise gives its parameter.

    For a single target, the axis k may be absent throughout.
    """
    coef = params[1 - model.first :]
    spread, mean = (x[:, None] if x.ndim < params.ndim else x for x in (scales.spread, scales.mean))
    natural = scales.y_spread / spread
    if model.intercept:
        # The spread of y counts as a term, or an intercept that is zero by construction could never be right.
        terms = jnp.maximum(jnp.abs(scales.y_mean), scales.y_spread / jnp.sqrt(scales.weight))
        natural = jnp.concatenate([jnp.maximum(terms, largest(jnp.abs(coef * mean)))[None], natural])
    return largest(jnp.where(error == 0, 0, error / jnp.maximum(jnp.abs(params), floor * natural)))


def row_norms(matrix: Array) -> Array:
    return jnp.sqrt(total(transpose(matrix * matrix)))
