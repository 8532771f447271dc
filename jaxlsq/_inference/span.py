"""What a rank-deficient fit can know: the combinations of parameters that lie in the span of its rows."""

import numpy as np

from jaxlsq._inference.either import matmul, norm
from jaxlsq._inference.uncertainty import ROUNDING, Uncertainty
from jaxlsq._input.arrays import namespace
from jaxlsq._input.types import Array

# A null vector comes from a Gram matrix, so it is trusted to this power of epsilon: 6e-7, or 2e-3 in float32.
NULL_DIGITS = 0.4


def in_span(errors: Uncertainty, centred: Array, u: Array, eps: float) -> Array:
    """Whether each row c of `centred` (..., j, m), whitened as u, is orthogonal to every null vector v of the design.

    If the columns that v combines are uncertain by a norm of δ, then c·v is uncertain by δ‖u‖, in any units.
    """
    if errors.dependencies is None:
        return np.ones((), bool)
    xp, aliased = namespace(errors, centred, u), errors.aliased
    identity = np.eye(aliased.shape[-1], dtype=u.dtype)
    null = xp.where(aliased[..., None], errors.dependencies + identity, 0).mT
    # The norm of what each column adds to those before it. The first is the square root of the total weight.
    lengths = xp.where(aliased, 0, 1 / xp.where(aliased, 1, errors.T.diagonal(0, -2, -1)))
    doubt = eps**NULL_DIGITS * lengths
    if errors.centre.shape[-1] < aliased.shape[-1]:
        offsets = xp.concatenate([xp.zeros_like(lengths[..., :1]), xp.abs(errors.centre)], -1)
        doubt = doubt + ROUNDING * eps * offsets * lengths[..., :1]
    allowed = matmul(norm(u)[..., None] * doubt[..., None, :] + ROUNDING * eps * xp.abs(centred), xp.abs(null))
    return (xp.abs(matmul(centred, null)) <= allowed).all(-1)
