"""What a fit cannot know when its rows lack a level of a factor.

The solver drops a dependent column, which for a factor silently makes another level the baseline. The dependencies
that it records say which parameters would change meaning. Only a dependency among the columns that code one term
shows a missing level. Any other, as of a number that is constant within levels, just leaves its last column aliased.
"""

import dataclasses

import numpy as np

from jaxlsq._api.result import Fit
from jaxlsq._inference.uncertainty import resolution
from jaxlsq._input.arrays import known
from jaxlsq._tables.design import Variables


def without_rebased(fit: Fit, variables: Variables) -> Fit:
    """The same fit, in which a parameter that is measured against a missing level is missing. It predicts as before."""
    solution, m, first = fit._solution, len(variables.parameters), int(fit._kind.intercept)
    if not variables.factor_terms or solution.factor is None or not fit.params.size:
        return fit
    shape = solution.factor.shape[:-2]
    factor = solution.factor.reshape(-1, m, m)
    centre = np.broadcast_to(solution.centre, (*shape, m - first)).reshape(len(factor), -1)
    aliased, found = factor.diagonal(0, -2, -1) == 0, np.zeros((len(factor), m), bool)
    tolerance = resolution(fit) ** 0.5  # far above the rounding in a null vector, and far below its true entries
    hidden = int(variables.intercept) - first
    for block in ([at - hidden for at in positions if at >= hidden] for positions in variables.factor_blocks):
        coded = np.intersect1d(block, np.add(variables.factor_terms, first))
        if not len(fits := np.flatnonzero(aliased[:, coded].any(-1))):
            continue
        null = _null_vectors(known(factor[fits]), coded[aliased[fits][:, coded].any(0)], tolerance)
        for column in np.setdiff1d(np.arange(first, m), block):
            null = _eliminate(null, column, tolerance)
        if first:  # from the centred columns to the raw ones
            parts = np.concatenate([null[..., :1], -known(centre[fits])[:, None] * null[..., 1:]], -1)
            null[..., 0] = np.where(abs(parts.sum(-1)) > tolerance * abs(parts).sum(-1), parts.sum(-1), 0)
            null = null if 0 in block else _eliminate(null, 0, tolerance)
        found[fits] |= null.any(1)
    flags = found.reshape(*shape, m) & ~np.isnan(solution.params)
    return dataclasses.replace(fit, _undetermined=flags) if flags.any() else fit


def _null_vectors(factor: np.ndarray, columns: np.ndarray, tolerance: float) -> np.ndarray:
    """(fits, columns, m): for each of `columns` that a fit aliased, v with [1, X − centre]·v = 0; else zeros."""
    aliased, positions = (factor[:, columns, columns] == 0)[..., None], np.arange(factor.shape[-1])
    null = factor[:, columns] * (positions < columns[:, None]) * aliased
    unit = np.linalg.norm(np.triu(factor), axis=-1)[:, None]
    share = abs(null) / np.where(unit > 0, unit, np.inf)
    null[share <= tolerance * share.max(-1, keepdims=True)] = 0
    return null + (positions == columns[:, None]) * aliased


def _eliminate(null: np.ndarray, column: int, tolerance: float) -> np.ndarray:
    """The combinations of each fit's null vectors that leave `column` out."""
    if not null[..., column].any():
        return null
    pivot = null[np.arange(len(null)), abs(null[..., column]).argmax(-1)][:, None]
    entry = pivot[..., column, None]
    removed = null[..., column, None] / np.where(entry != 0, entry, 1) * pivot
    return np.where(abs(null - removed) > tolerance * abs(null), null - removed, 0)
