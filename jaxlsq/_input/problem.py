"""Checking a call, and giving its arrays one canonical layout."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlsq._input.arrays import (
    Pieces,
    as_array,
    as_labels,
    as_pieces,
    is_jax,
    is_traced,
    joined_words,
    result_type,
    side_by_side,
    width,
)
from jaxlsq._input.extras import Extras, as_extras, axes_of
from jaxlsq._input.labels import Names, check_aligned, names_of
from jaxlsq._input.types import FLOAT32, FLOAT64, Array, Model, Rows
from jaxlsq._input.words import epsilon, is_float, to_words

# The factor of one fit then takes 128 MB, and repairing it about ten times that.
MAX_COLUMNS = 4096
# Rows and fits are counted in 32 bits, with room for padding.
MAX_ROWS = 2**31 - 2**24
# Codes that imply more groups than this, and more than ten per row, are taken for ids that were never coded.
MAX_IMPLIED_GROUPS = 1_000_000


class Problem(NamedTuple):
    """A checked call. All arrays have the same number of batch axes, and axes of size 1 broadcast."""

    X: Pieces  # (*batch, n, p)
    y: Pieces  # (*batch, n, k)
    weights: Array | None  # (*batch, n, 1 or k)
    ridge: Array | None  # (*batch, groups, 1 or k); None if it is known to be zero. A stack has one group.
    codes: Array | None  # (*batch, n)
    batch: tuple[int, ...]
    model: Model
    multi_target: bool  # y came with an axis of targets
    jax_result: bool
    names: Names = Names()
    extras: Extras = Extras()  # the engine ignores these; they are turned into rows and weights first

    @property
    def sizes(self) -> tuple[int, int, int]:
        """n, p and k."""
        return self.X[0].shape[-2], width(self.X), width(self.y)

    @property
    def arrays(self) -> tuple[Any, ...]:
        return self.X, self.y, self.weights, self.ridge, self.codes

    def with_arrays(self, arrays: tuple[Any, ...]) -> Problem:
        return self._replace(**dict(zip(self._fields, arrays)))

    def rows(self) -> Rows:
        """The data in words that JAX takes as they are. Weights that differ by target must be unshared first."""
        word = FLOAT32 if self.model.work == FLOAT32 else self.model.result
        weights = None if self.weights is None else joined_words((self.weights,), word)[0][..., 0]
        return Rows(joined_words(self.X, word), joined_words(self.y, word), weights)

    def unshared(self) -> Problem:
        """The same problem with its targets as the last batch axis, each with a design of its own."""
        y = side_by_side(self.y)

        def targets_first(array: Array | None) -> Array | None:
            return None if array is None else array.swapaxes(-1, -2)[..., None]

        return self._replace(
            X=tuple(piece[..., None, :, :] for piece in self.X),
            y=(targets_first(y),),
            weights=targets_first(self.weights),
            ridge=targets_first(self.ridge),
            codes=None if self.codes is None else self.codes[..., None, :],
            batch=(*self.batch, width(self.y)),
            extras=jax.tree.map(lambda leaf: leaf[(*[slice(None)] * len(self.batch), None)], self.extras),
        )


def prepare(
    X: Any,
    y: Any,
    groups: Any = None,
    *,
    num_groups: int | None = None,
    weights: Any = None,
    ridge: Any = 0.0,
    intercept: bool = True,
    missing: str = "propagate",
    multi_target: bool | None = None,
    compute_dtype: Any = None,
    also: Any = None,
    cluster_axes: Sequence[Any] = (),
    absorb: Any = None,
    controls: Any = None,
    counts: Any = None,
) -> Problem:
    """Check the arguments of any entry point that takes rows. The result is JAX's if they are, or `also` is."""
    if not isinstance(missing, str) or missing not in ("propagate", "drop"):
        raise ValueError(f"missing must be 'propagate' or 'drop', not {missing!r}")
    check_flag(intercept, "intercept")
    given = X, y
    X, y, multi_target = _design_and_targets(X, y, multi_target)
    others = {"the cluster ids": cluster_axes} | axes_of(absorb, controls, counts)
    check_aligned(*given, multi_target=multi_target, weights=weights, groups=groups, ridge=ridge, others=others)
    (*leading, n, _), p, k = X[0].shape, width(X), width(y)
    shapes = {"X": tuple(leading), "y": y[0].shape[:-2]}
    if weights is not None:
        weights = _weights(as_array(weights, "weights"), len(leading), n, k, multi_target)
        shapes["weights"] = weights.shape[:-2]
    extras = as_extras(absorb, controls, counts, len(leading), n)
    batch = _broadcast(shapes | extras.batch_shapes())
    if p == 0 and not intercept and not (extras.factors or extras.controls):
        raise ValueError("X has no columns and intercept=False, so there is nothing to fit")

    codes = None
    if groups is not None:
        if leading:
            raise ValueError(f"X must have shape (rows, p) to be grouped, not {X[0].shape}; use jax.vmap for a batch")
        codes = as_codes(groups, n)
        num_groups = _count_groups(codes, num_groups)
    jax_result = is_jax(X, y, weights, ridge, codes, also, extras)
    ridge = as_ridge(ridge, batch, num_groups, k if multi_target else None)
    if p > MAX_COLUMNS and not (ridge is not None and codes is None and n <= MAX_COLUMNS):
        raise ValueError(
            f"X has {p:,} columns, above the limit of {MAX_COLUMNS:,}. If its rows are the columns, pass X.T; "
            f"a ridge fit of at most {MAX_COLUMNS:,} rows, without groups, may have any number of columns"
        )
    if extras.controls and p + width(extras.controls) > MAX_COLUMNS:
        raise ValueError(
            f"X and controls have {p + width(extras.controls):,} columns, above the limit of {MAX_COLUMNS:,}; pass a "
            "factor's codes in absorb, in place of its dummies"
        )
    if (max(n, k) * math.prod(batch) if is_traced(X, y) else n) > MAX_ROWS:
        raise ValueError(f"one call takes at most {MAX_ROWS:,} rows; split the batch, or add up `moments` of the parts")

    data = [*X, *y, *extras.controls, *([weights] if weights is not None and is_float(weights.dtype) else [])]
    model = Model(
        intercept=bool(intercept),
        drop=missing == "drop",
        result=result_type(data, jax_result),
        work=_working_type(compute_dtype),
        precision=precision_of_columns(X),
        num_groups=num_groups,
    )
    names = names_of(*given, multi_target, controls)
    return Problem(X, y, weights, ridge, codes, batch, model, multi_target, jax_result, names, extras)


def precision_of_columns(X: Pieces) -> tuple[float, ...]:
    """As `Model.precision`."""
    precision = [epsilon(piece.dtype) for piece in X]
    if len(set(precision)) == 1:
        return (precision[0],)
    return tuple(eps for eps, piece in zip(precision, X) for _ in range(piece.shape[-1]))


def check_flag(value: Any, name: str) -> None:
    if not isinstance(value, bool | np.bool_):
        advice = "; under jit, close over it or mark it static" if is_traced(value) else ""
        raise TypeError(f"{name} must be True or False, not {value!r}{advice}")


def as_design(X: Any) -> Pieces:
    """X as pieces (..., n, columns)."""
    return _with_columns(*as_pieces(X, "X"))


def _with_columns(pieces: Pieces, shape: tuple[int, ...]) -> Pieces:
    if not shape:
        raise ValueError("X is a scalar; it must have shape (..., n, p), or (n,) for one column")
    return pieces if len(shape) > 1 else (pieces[0][:, None],)


def _design_and_targets(X: Any, y: Any, multi_target: bool | None) -> tuple[Pieces, Pieces, bool]:
    (X, given), (y, y_shape) = as_pieces(X, "X"), as_pieces(y, "y")
    X, one_column = _with_columns(X, given), len(given) == 1
    X_shape = (*X[0].shape[:-1], width(X))
    n, has_targets = X_shape[-2], len(y_shape) == len(X_shape)
    if not has_targets and len(y_shape) != len(X_shape) - 1:
        raise ValueError(
            f"y has shape {y_shape}, but X of shape {X_shape} needs {X_shape[:-1]}, or that and an axis of targets; "
            "give an array that all fits share leading axes of size 1, as in X[None]"
        )
    if multi_target is not None:
        check_flag(multi_target, "multi_target")
        if multi_target != has_targets:
            remedy = (
                "add an axis of targets: y[..., None]" if multi_target else "for one column per fit use X[..., None]"
            )
            raise ValueError(f"multi_target={multi_target}, but X has shape {X_shape} and y {y_shape}; {remedy}")
    elif y_shape == X_shape and not one_column:
        raise ValueError(
            f"X and y both have shape {X_shape}, which is ambiguous. For fits of one column along the last axis, pass "
            f"X[..., None]; for {y_shape[-1]} targets on one design, pass multi_target=True"
        )
    if y_shape[-2 if has_targets else -1] != n:
        transposed = has_targets and y_shape[-1] == n
        remedy = "put targets last: y.T" if transposed else "they must have one row per observation"
        raise ValueError(f"y has shape {y_shape} but X has {n} rows (shape {X_shape}); {remedy}")
    return X, y if has_targets else (side_by_side(y)[..., None],), has_targets


def _weights(weights: Array, rank: int, n: int, k: int, multi_target: bool) -> Array:
    given = weights.shape
    if weights.dtype.kind in "mM":
        raise TypeError("weights are dates or durations; convert them to numbers in the unit you mean")
    if isinstance(weights, np.ma.MaskedArray):
        weights = weights.filled(0)
    if not (multi_target and weights.ndim == rank + 2):
        weights = weights[..., None]
    if weights.ndim == 2:  # one weight per row, for every fit
        weights = weights.reshape(*[1] * rank, *weights.shape)
    if weights.ndim != rank + 2 or weights.shape[-2] != n or weights.shape[-1] not in (1, k):
        per_target = f", or (..., {n}, {k}) to differ by target" if multi_target else ""
        raise ValueError(f"weights has shape {given} but X has {n} rows; it must be (..., {n}){per_target}")
    return weights


def _broadcast(shapes: dict[str, tuple[int, ...]]) -> tuple[int, ...]:
    if len(set(shapes.values())) == 1:
        return shapes["X"]
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        found = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise ValueError(f"the leading axes do not match: {found}; each must be equal, or of size 1") from None


def as_codes(groups: Any, n: int) -> Array:
    """Integer group codes (n,). A masked code is no group."""
    codes = groups if isinstance(groups, jax.Array) else as_labels(groups)
    if codes.dtype.kind == "b" or codes.size == 0:
        codes = codes.astype(np.int32)
    if codes.dtype.kind not in "iu":
        raise TypeError(
            f"groups must be integer codes, not {codes.dtype}; get them with "
            "np.unique(groups, return_inverse=True), or use regress(..., by=)"
        )
    if codes.shape != (n,):
        raise ValueError(f"groups has shape {codes.shape} but X has {n} rows; it must hold one code per row")
    return np.ma.filled(codes.astype(np.int64), -1) if isinstance(codes, np.ma.MaskedArray) else codes


def _largest(codes: Array) -> int:
    """Of concrete codes. NumPy compiles nothing, but cannot read those that other processes hold."""
    if isinstance(codes, np.ndarray) or codes.is_fully_addressable:
        return int(np.asarray(codes).max())
    with jax.ensure_compile_time_eval():
        return int(codes.max())


def check_codes(codes: Array, num_groups: int) -> None:
    """Raise if concrete codes name a group that does not exist."""
    if not is_traced(codes) and codes.size and (top := _largest(codes)) >= num_groups:
        raise ValueError(
            f"groups holds the code {top}, but num_groups is {num_groups}; codes run from 0 to num_groups - 1, "
            "and a negative one means no group"
        )


def _count_groups(codes: Array, num_groups: Any) -> int:
    if num_groups is not None:
        try:
            num_groups = operator.index(num_groups)
        except TypeError:
            raise TypeError(f"num_groups must be a Python integer, static under jit, not {num_groups!r}") from None
        if not 0 <= num_groups <= MAX_ROWS:
            raise ValueError(f"num_groups must be between 0 and {MAX_ROWS:,}, not {num_groups:,}")
        check_codes(codes, num_groups)
        return num_groups
    if is_traced(codes):
        raise ValueError("num_groups is needed when groups is traced, as under jit, because it sets the result's shape")
    implied = max(_largest(codes) + 1, 0) if codes.size else 0
    if implied > max(MAX_IMPLIED_GROUPS, 10 * codes.size):
        raise ValueError(
            f"groups holds the code {implied - 1:,} in only {codes.size:,} rows, which would allocate {implied:,} "
            "fits. Code sparse ids with np.unique(ids, return_inverse=True), or pass num_groups if you mean it"
        )
    return implied


def as_ridge(ridge: Any, batch: tuple[int, ...], groups: int | None, targets: int | None) -> Array | None:
    """The penalty (*batch, groups or 1, k or 1), or None if it is known to be zero."""
    if type(ridge) is float and ridge == 0:
        return None
    ridge = as_array(ridge, "ridge")
    shape = (*batch, *(size for size in (groups, targets) if size is not None))
    if ridge.ndim and (ridge.ndim != len(shape) or any(a not in (1, b) for a, b in zip(ridge.shape, shape))):
        raise ValueError(
            f"ridge has shape {ridge.shape}; it must be a scalar or have the batch shape {shape}, or 1s in it"
        )
    if not is_traced(ridge):
        values = to_words(np.asanyarray(ridge), FLOAT64, 1)[0]
        if not (valid := np.isfinite(values) & (values >= 0)).all():
            raise ValueError(f"ridge must be finite and not negative, but holds {values[~valid].flat[0]}")
        if not values.any():
            return None
    sizes = iter(ridge.shape or [1] * len(shape))
    return ridge.reshape([1 if size is None else next(sizes) for size in (*batch, groups, targets)])


def _working_type(compute_dtype: Any) -> np.dtype | None:
    if compute_dtype is None:
        return None
    try:
        if (dtype := np.dtype(compute_dtype)) in (FLOAT32, FLOAT64):
            return dtype
    except TypeError:
        pass
    raise ValueError(f"compute_dtype must be float32, float64 or None, not {compute_dtype!r}")
