"""Cholesky with a pivot test, producing the inverse factor.

Eliminating column j yields t_j, the combination of columns 0 … j that is orthogonal to the earlier kept ones, and its
squared norm, the pivot d_j. The columns t_j/√d_j form the upper triangular T with TᵀGT = I, so that G⁻¹ = TTᵀ.
Each test compares d_j with a sum of the same units, so scaling a column changes nothing.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxlsq._input.types import Array, Model
from jaxlsq._kernels.interface import eliminate
from jaxlsq._kernels.lanes import diagonal, how_many, index, total, transpose

# A pivot this many times its own rounding error is accurate enough to eliminate with.
PIVOT_MARGIN = 100
_ALIASED, _UNDECIDED = np.float32(0), np.float32(-1)  # verdicts; that of a kept column is 1/pivot


class Factor(NamedTuple):
    columns: Array  # (m, m, *lanes): t_j/√d_j if kept, else t_j, in the coordinates of the original columns
    step: Array  # (m, m, *lanes): T in the coordinates of the matrix given
    kept: Array  # (m, *lanes)
    decided: Array  # (*lanes): every column that is not kept is certainly aliased

    @property
    def inverse(self) -> Array:
        """T, with zeros in the columns that are not kept."""
        return jnp.where(self.kept, self.columns, 0)


def factorise(
    gram: Array, error: Array, tolerance: Array, most: Array, model: Model, basis: Array | None = None
) -> Factor:
    """Factorise `gram` (m, m, *lanes), whose entries are off by `error` relative to its diagonal.

    A column is aliased if changing each column k by a norm of `tolerance[k]` could make it dependent, or if `most`
    columns are kept already. If rounding hides the answer, it is left undecided and is not eliminated with. With a
    `basis`, `gram` is that of the original columns times `basis`.
    """
    m, noise = len(gram), jnp.sqrt(error * diagonal(gram))

    def judge(t: Array, pivot: Array, row: Array, kept_so_far: Array) -> Array:
        rounding = total((t[:m] * noise) ** 2)
        limit = total(((t[:m] if basis is None else row[m : 2 * m]) * tolerance) ** 2)
        full = kept_so_far >= most
        kept = ~full & (pivot > limit) & (pivot > PIVOT_MARGIN * rounding)
        return jnp.where(kept, 1 / pivot, jnp.where(full | (pivot + rounding <= limit), _ALIASED, _UNDECIDED))

    matrix, verdicts = eliminate(gram if basis is None else jnp.concatenate([gram, transpose(basis)], 1), judge, model)
    t = transpose(matrix[:, :m])
    t = jnp.where(index(t, 0) < index(t, 1), t, index(t, 0) == index(t, 1))
    kept = verdicts > 0
    scale = jnp.sqrt(jnp.where(kept, verdicts, 1))
    columns = t if basis is None else transpose(matrix[:, m:])
    decided = how_many(verdicts < 0) == 0
    return Factor(columns * scale, jnp.where(kept, t * scale, 0), kept, decided)
