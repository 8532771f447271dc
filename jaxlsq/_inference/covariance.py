"""The choices for `cov=`."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from jaxlsq._input.annotations import ArrayLike
from jaxlsq._input.arrays import as_labels, is_jax
from jaxlsq._input.labels import check_aligned, pandas_axes
from jaxlsq._input.types import Array
from jaxlsq._layouts.cells import UNLABELLED

NAMES = ("classical", "HC0", "HC1", "HC2", "HC3")


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False)
class Cluster:
    """Errors that allow any correlation among rows with the same label, or with either of two labels.

    The covariance has the factor G/(G − 1)·(n − 1)/(n − rank), and tests have G − 1 degrees of freedom. G is the number
    of clusters among the rows that a fit uses. Two ways give the sum of their covariances less that of their
    intersection, and the smaller G.

    Args:
        ids: one label per row, (n,) or (..., n); for `regress`, the name of a column. Labels that are not a JAX array
            may be of any type, and are kept as integer codes so that they pass through `jit` unharmed.
        second: the same for a second way.
    """

    ids: ArrayLike | str
    second: ArrayLike | str | None = None
    # The pandas labels of the ids, which must match those of the rows. They are no part of the pytree.
    axes: Sequence[Any] = dataclasses.field(default=(), init=False, repr=False)

    def __post_init__(self) -> None:
        axes = {"the cluster ids": pandas_axes(self.ids), "the second cluster ids": pandas_axes(self.second)}
        check_aligned(None, multi_target=False, others=axes)
        object.__setattr__(self, "axes", max(axes.values(), key=len))
        for field, ids in zip(("ids", "second"), (self.ids, *self.ways[1:])):
            object.__setattr__(self, field, ids if isinstance(ids, str) or is_jax(ids) else _code(ids))

    @property
    def ways(self) -> tuple[Any, ...]:
        """The labels of each way."""
        return (self.ids,) if self.second is None else (self.ids, self.second)

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[str | None, ...]]:
        names = tuple(ids if isinstance(ids, str) else None for ids in self.ways)
        return tuple(ids for ids, name in zip(self.ways, names) if name is None), names

    @classmethod
    def tree_unflatten(cls, names: tuple[str | None, ...], leaves: Sequence[Any]) -> Cluster:
        cluster, given = object.__new__(cls), iter(leaves)  # JAX passes placeholders, which must not be coded
        vars(cluster).update(zip(("ids", "second"), (next(given) if name is None else name for name in names)))
        return cluster


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class HAC:
    """Newey-West errors: rows that are l ≤ `lags` apart are correlated, with the Bartlett weight 1 − l/(lags + 1).

    The rows of a fit count in the order given. One that is dropped or has weight 0 leaves no gap.

    Args:
        lags: the longest lag. With 0 this is HC0.
        correction: whether to multiply the covariance by n/(n − rank).
    """

    lags: int
    correction: bool = False

    def __post_init__(self) -> None:
        try:
            object.__setattr__(self, "lags", operator.index(self.lags))
        except TypeError:
            raise TypeError(f"lags must be a Python integer, static under jit, not {self.lags!r}") from None
        if not 0 <= self.lags < 2**31:
            raise ValueError(f"lags must be a number of rows, 0 or more, not {self.lags}")
        if not isinstance(self.correction, bool | np.bool_):
            raise TypeError(f"correction must be True or False, not {self.correction!r}")


@dataclasses.dataclass(frozen=True, eq=False)
class ByPeriod:
    """Driscoll-Kraay errors: `hac` with lags that count periods, whose rows' scores are added first."""

    hac: HAC
    periods: Array  # (n,) integers; a fit's rows are in time order, so those of one period follow one another


type Covariance = Literal["classical", "HC0", "HC1", "HC2", "HC3"] | Cluster | HAC | ByPeriod


class Sandwich(NamedTuple):
    """What a `Fit` keeps of a covariance other than σ²(AᵀWA)⁻¹."""

    meat: Array  # (..., m, m): the covariance in the whitened basis; NaN if there is none
    df: Array  # (...): the degrees of freedom of tests
    clusters: Array | None = None  # (..., 2): how many each way has, if there are two


def name_of(cov: Any) -> str:
    """Check a `cov=` argument, and name its kind."""
    if isinstance(cov, ByPeriod):
        return name_of(cov.hac)
    if isinstance(cov, Cluster | HAC):
        return type(cov).__name__
    if isinstance(cov, str) and cov in NAMES:
        return cov
    raise ValueError(f"cov must be one of {', '.join(map(repr, NAMES))}, Cluster(ids) or HAC(lags), not {cov!r}")


def _code(ids: Any) -> np.ndarray:
    given = as_labels(ids)
    labels = np.ma.getdata(given)
    if labels.ndim == 0:
        raise TypeError(f"Cluster needs one label per row, or for regress the name of a column, not {ids!r}")
    codes: Array
    if (
        type(given) is np.ndarray
        and labels.dtype.kind in "iu"
        and max(-int(labels.min(initial=0)), int(labels.max(initial=0))) < 2**31
    ):
        return labels.astype(np.int32)
    if labels.dtype.kind in "OT":  # objects need not be ordered
        seen: dict[Any, int] = {}
        codes = np.fromiter((seen.setdefault(label, len(seen)) for label in labels.flat), np.int32, labels.size)
        absent = np.array([_is_missing(label) for label in seen], bool)[codes]
    else:
        codes, absent = np.unique(labels.ravel(), return_inverse=True)[1], (labels != labels).ravel()
    absent |= np.ma.getmaskarray(given).ravel()
    return np.where(absent, UNLABELLED, codes).astype(np.int32).reshape(labels.shape)


def _is_missing(label: Any) -> bool:
    same = label == label  # false for NaN and NaT, and not a truth value at all for pandas' NA
    return label is None or not (isinstance(same, bool | np.bool_) and same)
