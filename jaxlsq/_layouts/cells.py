"""The cells of a factor: the rows of one fit that share a label. Absorbed levels and clusters are both cells."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq._input.arrays import namespace
from jaxlsq._input.types import Array

# The label of a row that has none, and the cell of such a row or of one in no group.
UNLABELLED = np.iinfo(np.int32).min
# A table of every possible cell is quicker than a sort, up to so many per row.
WORTH_A_TABLE = 4
# On a device, fewer rows than this are sorted sooner than the way without a sort is compiled.
WORTH_A_CHOICE = 1 << 14


class Cells(NamedTuple):
    """Each member's cells are in order of group and then of label. Some may hold no row."""

    ids: Array  # (*batch, n): each row's cell
    owner: Array  # (*batch, cells): each cell's group; the number of groups where it only pads
    label: Array  # (*batch, cells)

    def flat(self, batch: tuple[int, ...], groups: int) -> Cells:
        """All members end to end, as the groups of a single one. Padding belongs to a negative group."""
        xp, size = namespace(self), self.owner.shape[-1]
        if (members := math.prod(batch)) == 1:
            return Cells(*(leaf.ravel() for leaf in self))
        member = xp.arange(members, dtype=np.int32).reshape(*batch, 1)
        ids = xp.where(self.ids < 0, np.int32(-1), self.ids + member * size)
        owner = xp.where(self.owner < groups, self.owner + member * groups, np.int32(-1))
        return Cells(ids.ravel(), owner.ravel(), xp.broadcast_to(self.label, owner.shape).ravel())


def on_host(codes: np.ndarray | None, labels: Array, groups: int, compact: bool = False) -> Cells:
    """For group codes (*batch, n) and labels of that rank. If `compact`, every cell holds a row."""
    absent = None if codes is None or codes.min(initial=0) >= 0 else codes < 0
    if labels.dtype != np.int32:
        numbers = np.unique(labels, return_inverse=True)[1].reshape(labels.shape)
        labels = np.where(labels == labels, numbers, UNLABELLED).astype(np.int32)
    top = int(labels.max(initial=UNLABELLED + 1))
    if (low := int(labels.min(initial=top))) == UNLABELLED:
        absent = (labels == UNLABELLED) | (False if absent is None else absent)
        low = int(labels.min(initial=top, where=labels != UNLABELLED))
    low = 0 if 0 < low <= top // 2 else low
    span, n = top - low + 1, labels.shape[-1]
    if groups * span <= n // 2 and not compact:  # few enough to keep those that hold no row
        ids = labels - np.int32(low) if low else labels
        ids = ids if codes is None else ids + codes.astype(np.int32, copy=False) * np.int32(span)
        owner, label = np.divmod(np.arange(groups * span, dtype=np.int32).reshape(*[1] * (ids.ndim - 1), -1), span)
        return Cells(ids if absent is None else np.where(absent, np.int32(UNLABELLED), ids), owner, label + low)
    return _numbered(np.zeros((), np.int64) if codes is None else codes, labels, absent, groups, low, span)


def _numbered(codes: Array, labels: Array, absent: Array | None, groups: int, low: int, span: int) -> Cells:
    """Only the cells that hold a row."""
    batch = np.broadcast_shapes(codes.shape, labels.shape)[:-1]
    members, per_member = math.prod(batch), groups * span
    keys = (np.arange(members).reshape(*batch, 1) * groups + codes.astype(np.int64)) * span - low + labels
    if absent is not None:
        keys = np.where(absent, members * per_member, keys)
    if members * per_member <= WORTH_A_TABLE * keys.size:
        seen = np.zeros(members * per_member + 1, bool)
        seen[keys] = True
        distinct, ids = np.flatnonzero(seen), (np.cumsum(seen, dtype=np.int32) - 1)[keys]
    else:
        distinct, ids = np.unique(keys, return_inverse=True)
    bounds = np.searchsorted(distinct, np.arange(members + 1) * per_member)
    start, stop = bounds[:-1].reshape(*batch, 1), bounds[1:].reshape(*batch, 1)
    place = start + np.arange((stop - start).max(initial=1))
    owner, label = np.divmod(np.append(distinct, 0).take(place, mode="clip"), span)
    ids = ids.reshape(keys.shape) - start if absent is None else np.where(absent, UNLABELLED, ids - start)
    cells = ids, np.where(place < stop, owner % max(groups, 1), groups), label + low
    return Cells(*(leaf.astype(np.int32) for leaf in cells))


def on_device(codes: Array | None, labels: Array, groups: int) -> Cells:
    """The same, with room for a cell per row."""
    codes, labels = jnp.broadcast_arrays(jnp.zeros_like(labels, jnp.int32) if codes is None else codes, labels)
    absent = (labels != labels) | (labels == UNLABELLED if labels.dtype == np.int32 else False)
    owner = jnp.where(absent | (codes < 0) | (codes >= groups), groups, codes.astype(jnp.int32))
    by_sorting = functools.reduce(lambda f, _: jax.vmap(f), labels.shape[:-1], functools.partial(_sorted, groups))
    if labels.dtype != np.int32 or labels.shape[-1] < WORTH_A_CHOICE:
        return by_sorting(owner, labels)
    top, n = labels.max(initial=UNLABELLED + 1), labels.shape[-1]
    low = labels.min(initial=np.iinfo(np.int32).max, where=~absent)

    def every_cell(owner: Array, labels: Array) -> Cells:
        span, cell = top - low + 1, lax.broadcasted_iota(jnp.int32, labels.shape, labels.ndim - 1)
        ids = jnp.where(owner < groups, owner * span + (labels - low), UNLABELLED)
        return Cells(ids, jnp.minimum(cell // span, groups), cell % span + low)

    few = (top >= low) & ((top.astype(jnp.int64) - low + 1) <= n // (2 * groups))
    return lax.cond(few, every_cell, by_sorting, owner, labels)


def _sorted(groups: int, owner: Array, labels: Array) -> Cells:
    row = jnp.arange(len(labels), dtype=jnp.int32)
    owner, labels, order = lax.sort((owner, labels, row), num_keys=2, is_stable=False)
    opens = (row == 0) | (labels != jnp.roll(labels, 1)) | (owner != jnp.roll(owner, 1))
    cell = jnp.cumsum(opens, dtype=jnp.int32) - 1
    ids = jnp.zeros_like(row).at[order].set(jnp.where(owner < groups, cell, UNLABELLED), unique_indices=True)
    first = jnp.where(opens, cell, len(row))
    owners = jnp.full_like(row, groups).at[first].set(owner, mode="drop")
    return Cells(ids, owners, jnp.zeros_like(row).at[first].set(labels.astype(jnp.int32), mode="drop"))
