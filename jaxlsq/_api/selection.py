"""Some of the fits of a batch: `fit[index]`."""

import dataclasses
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq._inference.kind import SERIES, TARGETS, Kind
from jaxlsq._inference.nuisance import Effects
from jaxlsq._input.arrays import is_jax, is_traced, namespace
from jaxlsq._input.types import Array
from jaxlsq._solve.solution import Status
lazy from jaxlsq._api.result import Fit

ALL = slice(None)


def select(fit: Fit, index: Any) -> Fit:
    batch = fit.sse.shape
    entries, shape = _entries(index, batch)
    places = dict(zip(fit._kind.roles[::-1], _places(entries, len(batch))[::-1]))
    kind, traced = _kind_after(fit._kind, entries, places, batch), is_traced(entries)

    def pick(leaf: Array, fill: int | None = None) -> Array:
        own, trailing = list(entries), leaf.shape[len(batch) :]
        if shared := leaf.shape[: len(batch)] != batch:  # by the targets
            own[places[TARGETS]] = _first(own[places[TARGETS]])
        at = (*own, *[ALL] * len(trailing))
        found = _at_traced(leaf, at, fill) if traced else leaf[at]
        return namespace(found).broadcast_to(found, shape + trailing) if shared and not kind.multi_target else found

    def of_part(part: Any) -> Any:
        if not isinstance(part, Effects):
            return pick(part)
        start, stop, table = part.in_one_row(len(shape))
        return Effects(pick(start), pick(stop), table)

    member = dataclasses.replace(jax.tree.map(of_part, fit, is_leaf=lambda part: isinstance(part, Effects)), _kind=kind)
    if not traced:
        return member
    status = pick(fit.status, fill=Status.TOO_FEW_ROWS.value)
    return dataclasses.replace(member, _solution=member._solution._replace(status=status))


def _at_traced(leaf: Array, at: tuple[Any, ...], fill: Any) -> Array:
    """A traced index cannot be checked, and out of range JAX's default would give the nearest member."""
    if fill is None:
        fill = np.nan if leaf.dtype.kind == "f" else leaf.dtype.type(0).item()
    return jnp.asarray(leaf).at[at].get(mode="fill", fill_value=fill)


def _entries(index: Any, batch: tuple[int, ...]) -> tuple[list[Any], tuple[int, ...]]:
    """The index with an Ellipsis and with masks as positions, and the shape that it gives."""
    given = [_as_entry(entry) for entry in (index if isinstance(index, tuple) else (index,))]
    if len(given) > 1 and any(type(entry) is bool for entry in given):  # NumPy and JAX place its axis differently
        raise IndexError("a single True or False must be the whole index of a fit; use None to add an axis")
    concrete = (np.zeros(entry.shape, entry.dtype) if is_traced(entry) else entry for entry in given)
    try:
        # NumPy checks the index for JAX too, which would clamp one that is out of range.
        shape = np.broadcast_to(False, batch)[tuple(concrete)].shape
    except IndexError as error:
        raise IndexError(f"cannot index a batch of fits of shape {batch}: {error}") from None
    entries = [part for entry in given for part in (entry.nonzero() if _is_mask(entry) else [entry])]
    return entries + [...] * all(entry is not ... for entry in entries), shape


def _as_entry(entry: Any) -> Any:
    if entry is None or entry is ... or isinstance(entry, slice):
        return entry
    if is_traced(entry):
        if (entry := jnp.asarray(entry)).dtype == bool:
            raise TypeError("a traced mask cannot index a fit, as the shape would depend on it; use jnp.flatnonzero")
        return entry
    if np.ma.is_masked(entry):
        raise IndexError("the index has masked entries; fill or drop them first")
    array = np.asarray(jax.device_get(entry) if is_jax(entry) else entry)
    if array.size == 0 and not isinstance(entry, np.ndarray | jax.Array):  # NumPy makes floats of an empty list
        return array.astype(int)
    return array.item() if array.ndim == 0 and array.dtype.kind in "iub" else array


def _is_mask(entry: Any) -> bool:
    return isinstance(entry, np.ndarray) and entry.dtype == bool


def _places(entries: list[Any], rank: int) -> list[int]:
    """For each axis of the batch, the position of the entry that indexes it."""
    ellipsis = next(place for place, entry in enumerate(entries) if entry is ...)
    own = [place for place, entry in enumerate(entries) if not (entry is None or entry is ... or type(entry) is bool)]
    return sorted(own + [ellipsis] * (rank - len(own)))


def _first(entry: Any) -> Any:
    """An entry of the same form for an axis of size 1."""
    if entry is ... or isinstance(entry, slice):
        return ... if entry is ... else ALL
    return np.zeros((1,) * np.ndim(entry), int) if np.ndim(entry) else 0


def _kind_after(kind: Kind, entries: list[Any], places: dict[str, int], batch: tuple[int, ...]) -> Kind:
    """An axis keeps its role if it is still an axis of its own, and still stands where that role is looked for."""
    # To see where NumPy puts each axis, index an array in which an axis's size tells its role.
    sizes = {SERIES: 2, TARGETS: 3}
    probe = [None if entry is None or type(entry) is bool else _first(entry) for entry in entries]
    arrays = [place for place, entry in enumerate(entries) if np.ndim(entry)]
    for role, place in places.items():
        if arrays == [place] and entries[place].ndim == 1:
            probe[place] = np.arange(sizes[role])
    before = [*[1] * (len(batch) - len(places)), *(sizes[role] for role in kind.roles)]
    after = np.empty(before)[tuple(probe)].shape
    targets = after[-1:] == (sizes[TARGETS],)
    series = after[: len(after) - targets][-1:] == (sizes[SERIES],)
    kind = kind.keeping((SERIES,) * series + (TARGETS,) * targets)

    if kind.rolling and not _is_run(entries[places[SERIES]]):
        kind = dataclasses.replace(kind, consecutive=False)
    if kind.multi_target and (names := kind.names.targets) is not None:
        entry = entries[places[TARGETS]]
        known = not is_traced(entry) and len(names) == batch[-1]
        chosen = tuple(np.array(names, object)[entry]) if known else None
        kind = dataclasses.replace(kind, names=kind.names._replace(targets=chosen))
    return kind


def _is_run(entry: Any) -> bool:
    """Whether it picks adjacent members, in order."""
    if entry is ... or isinstance(entry, slice):
        return entry is ... or entry.step in (None, 1)
    return not is_traced(entry) and bool((np.diff(entry) == 1).all() and (entry >= 0).all())


def for_rows(fit: Fit, lag: Any = 0) -> Fit:
    """The fit, once it is sure what its axes mean. `jax.tree.map` and `vmap` remove axes without telling it."""
    roles, rank = fit._kind.roles, fit.sse.ndim
    if 0 < rank < len(roles):
        raise ValueError(
            f"this fit has lost either its axis of {SERIES} or that of {TARGETS}, as in jax.tree.map or vmap, and "
            "cannot tell which; pick members with fit[index], which also takes a traced index"
        )
    if not fit._kind.consecutive and isinstance(lag, numbers.Integral) and int(lag) > 0:
        raise ValueError(
            f"lag is {lag}, but the index that picked these windows skipped or reordered rows; use the lag on the "
            "whole fit, or on a slice of it, and then index the result"
        )
    return dataclasses.replace(fit, _kind=fit._kind.keeping(())) if rank < len(roles) else fit
