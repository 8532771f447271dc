"""Errors for windows whose weights decay.

A decay d says how much a row matters, not how precise it is: its variance stays σ²/w. With G₁ = AᵀWDA and G₂ = AᵀWD²A,

    cov(θ) = σ²·G₁⁻¹G₂G₁⁻¹  and  E[SSE] = σ²·(Σd − tr G₁⁻¹G₂).

G₂ holds the sums of the same windows at twice the rate of decay. In the whitened basis it is the overlap TᵀG₂T.
"""

import numpy as np

from jaxlsq._inference.covariance import Sandwich
from jaxlsq._inference.either import numpy_or_jit
from jaxlsq._input.arrays import known, namespace, nan_unless
from jaxlsq._input.types import Array
from jaxlsq._solve.solution import Solution, Status

# A difference of sums counts as zero below this many epsilons of them.
CANCELLED = 1000


@numpy_or_jit
def decayed_count(used: Array, position: Array, *, rows: int, rate: float) -> Array:
    """(..., n): Σd over each window, from `used` (..., n), which is 1 for a usable row, in log(rows) steps."""
    xp, n = namespace(used, position), used.shape[-1]

    def earlier(values: Array, lag: int) -> Array:
        if lag >= n or rate * lag > np.finfo(used.dtype).maxexp:
            return 0
        return xp.where(position >= lag, xp.roll(values, lag, -1) * 2 ** (-rate * lag), 0)

    total, span = used, 1
    for bit in f"{rows:b}"[1:]:
        total, span = total + earlier(total, span), 2 * span
        if bit == "1":
            total, span = total + earlier(used, span), span + 1
    return total


@numpy_or_jit
def with_decay(
    solution: Solution, overlap: Array, count: Array, squares: Array, *, intercept: bool
) -> tuple[Solution, Sandwich]:
    """The degrees of freedom and the covariance of windows (..., n, k or 1, ...), given Σd and Σd²."""
    xp, overlap = namespace(solution, overlap, count), known(overlap)
    solved = (solution.status <= Status.ILL_CONDITIONED.value).any(-1, keepdims=True)

    def less(fitted: Array) -> Array:
        left = count - fitted
        return xp.where(
            solved
            & (solution.nobs > solution.rank)
            & (left > CANCELLED * np.finfo(left.dtype).eps * count)
            & (squares > 0),
            left,
            0,
        )

    df = less(overlap.diagonal(0, -2, -1).sum(-1))
    total = less(overlap[..., 0, 0] * intercept)
    variance = known(solution.sse) / xp.where(df > 0, df, 1)
    meat = nan_unless((df > 0)[..., None, None], variance[..., None, None] * overlap)
    # The SSE is close to a χ² with (Σd)² / Σd² degrees of freedom. The rank is not taken off that, since older rows
    # replace what the fit uses up; it only caps them at the rows that are left.
    tests = xp.minimum(
        count * (count / xp.where(squares > 0, squares, 1)), (solution.nobs - solution.rank).astype(df.dtype)
    )
    return solution._replace(df_resid=df, df_total=total), Sandwich(meat, xp.where(df > 0, tests, 0))
