"""What the solver returns."""

import enum
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxlsq._input.arrays import known, namespace
from jaxlsq._input.types import FLOAT32, NAN, Array, Model
from jaxlsq._kernels.lanes import diagonal, how_many, index, transpose
from jaxlsq._kernels.native import stored
from jaxlsq._solve.cholesky import Factor


class Status(enum.IntEnum):
    """The outcome of one fit."""

    OK = 0
    """The accuracy promise holds."""
    RANK_DEFICIENT = 1
    """Some columns depend on earlier ones. Their coefficients are NaN; the rest is the fit without them."""
    ILL_CONDITIONED = 2
    """Numbers are returned, but may be short of the accuracy promise."""
    TOO_FEW_ROWS = 3
    """No usable row, or fewer than `min_obs`."""
    INVALID_INPUT = 4
    """An infinity, a NaN that is not dropped, or a negative weight or penalty."""


class Solution(NamedTuple):
    """Every field is (fits, k, ...), or (fits, 1, ...) if the targets share it. m counts the intercept.

    Predictions use the centred form, ŷ = y_centre + level + (x − centre)·β, in which large offsets never meet.
    """

    params: Array  # (fits, k, m); NaN if aliased
    level: Array  # (fits, k)
    y_centre: Array  # (fits, k)
    sse: Array  # (fits, k)
    r2: Array  # (fits, k)
    status: Array  # (fits, k)
    centre: Array  # (fits, 1, p)
    # (fits, 1, m, m). The upper triangle is T, with TTᵀ = (AᵀWA + ridge)⁻¹ for A = [1, X − centre]. An aliased
    # column j of T is zero; row j then holds, left of the diagonal, the v with A·(v, 1, 0 …) = 0.
    factor: Array
    nobs: Array  # (fits, 1)
    rank: Array  # (fits, 1)
    # (fits, 1), or None where they follow from the counts. The dual form, whose `factor` is None, gives the first.
    df_resid: Array | None = None
    df_total: Array | None = None  # that of the model with no slopes


def ridge_df(solution: Solution, ridge: Array, intercept: bool) -> Array:
    """The rows less the trace of the hat matrix, which is the rank less ridge·‖T‖² over the rows of T for β."""
    if solution.df_resid is not None:
        return solution.df_resid
    T = namespace(solution).triu(known(solution.factor))[..., int(intercept) :, :]
    shrinkage = (known(ridge).astype(T.dtype)[..., None, None] * T * T).sum((-2, -1))
    return (solution.nobs - solution.rank).astype(T.dtype) + shrinkage


class Estimate(NamedTuple):
    """A solution in lanes and in working precision."""

    params: Array  # (m, k, *lanes)
    level: Array  # (k, *lanes)
    sse: Array  # (k, *lanes)
    r2: Array  # (k, *lanes)
    accurate: Array  # (k, *lanes)


def explained_share(sse: Array, sst: Array, noise: Array) -> Array:
    """R², which is NaN for a y that varies by no more than `noise`."""
    return jnp.where(sst > noise, jnp.maximum(1 - sse / sst, 0), NAN)


def status_of(accurate: Array, deficient: Array, valid: Array, nobs: Array) -> Array:
    """The worst thing that is true of each fit."""
    status = jnp.where(deficient, np.int8(Status.RANK_DEFICIENT), np.int8(Status.OK))
    status = jnp.where(accurate, status, np.int8(Status.ILL_CONDITIONED))
    return jnp.where(nobs > 0, jnp.where(valid, status, np.int8(Status.INVALID_INPUT)), np.int8(Status.TOO_FEW_ROWS))


def out_of_range(values: Array, model: Model) -> Array:
    """Whether each value overflows or underflows the result's type."""
    size, kind = jnp.abs(values), np.finfo(model.result)
    return ~((size == 0) | ((size >= float(kind.tiny)) & (size <= float(kind.max))))


def conclude(
    estimate: Estimate,
    factor: Factor,
    centre: Array,
    y_centre: Array,
    nobs: Array,
    valid: Array,
    precision: Array,
    model: Model,
) -> Solution:
    """Give each fit its status and the result's type, in lanes. `valid` is (k, *lanes)."""

    def narrow(values: Array) -> Array:
        return values.astype(model.result)

    rank = how_many(factor.kept)
    params, representable = narrow(estimate.params), how_many(out_of_range(estimate.params, model)) == 0
    # Data this close to zero has lost digits to underflow.
    kind = np.finfo(centre.dtype)
    faint = [(point != 0) & (jnp.abs(point) < kind.tiny / kind.eps) for point in (centre, y_centre)]
    # So has a column that came in float32, and varies by as little.
    kind, sensitivity = (
        np.finfo(FLOAT32),
        diagonal(factor.inverse)[int(model.intercept) :] * jnp.sqrt(nobs.astype(centre.dtype)),
    )
    faint[0] |= (precision >= kind.eps) & (sensitivity > float(kind.eps / kind.tiny))
    accurate = estimate.accurate & representable & (how_many(faint[0]) == 0) & ~faint[1]
    status = status_of(accurate, rank < len(params), valid, nobs)
    solved = status <= Status.ILL_CONDITIONED

    def result(values: Array) -> Array:
        return jnp.where(solved, narrow(values), NAN)

    columns = stored(factor.columns)
    null = transpose(columns) * jnp.where(factor.kept, 0, 1 / diagonal(columns))[:, None]
    packed = jnp.where(index(null, 0) > index(null, 1), null, columns * factor.kept)
    return Solution(
        params=transpose(result(jnp.where(factor.kept[:, None], params, NAN))),
        level=result(estimate.level),
        y_centre=narrow(y_centre),
        sse=result(estimate.sse),
        r2=result(estimate.r2),
        status=status,
        centre=narrow(centre)[None],
        factor=narrow(packed)[None],
        nobs=nobs[None],
        rank=rank[None],
    )
