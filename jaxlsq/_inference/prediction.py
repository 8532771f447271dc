"""Applying fits to rows."""

import numbers
from typing import Any

import jax
import numpy as np

from jaxlsq._inference.either import matmul, numpy_or_jit
from jaxlsq._inference.fitted import Fitted
from jaxlsq._inference.kind import Kind
from jaxlsq._inference.nuisance import Effects, Nuisance, look_up
from jaxlsq._input.arrays import (
    Pieces,
    as_pieces,
    is_jax,
    joined_words,
    known,
    namespace,
    nan_unless,
    result_type,
    side_by_side,
    width,
)
from jaxlsq._input.extras import Extras, as_extras, as_level_codes, axes_of
from jaxlsq._input.labels import agreed_names, check_aligned, names_of
from jaxlsq._input.problem import as_codes, as_design, check_codes
from jaxlsq._input.types import Array, Words
from jaxlsq._input.words import minus, narrow_codes
from jaxlsq._layouts.panel import rows_before
from jaxlsq._solve.solution import Solution, Status


def predict(fit: Fitted, X: Any, groups: Any, lag: int, absorb: Any = None, controls: Any = None) -> Array:
    return _apply(fit, X, None, groups, lag, absorb, controls)


def residuals(fit: Fitted, X: Any, y: Any, groups: Any, lag: int, absorb: Any = None, controls: Any = None) -> Array:
    return _apply(fit, X, y, groups, lag, absorb, controls)


def effects(fit: Fitted, codes: Any, groups: Any, factor: int) -> Array:
    absorbed = () if fit._nuisance is None else fit._nuisance.effects
    if factor not in range(len(absorbed)):
        raise ValueError(f"this fit absorbed {len(absorbed)} factors, so it has no factor number {factor!r}")
    if fit._kind.grouped != (groups is not None):
        raise ValueError("a grouped fit needs groups=, one per code" if fit._kind.grouped else "this fit has no groups")
    if not (codes := as_level_codes(codes)).ndim:
        raise ValueError("codes must be an array (..., n); give one level as [code]")
    if groups is not None:
        groups = as_codes(groups, codes.shape[-1])
        check_codes(groups, fit.sse.shape[-1 - fit._kind.multi_target])
    found = _total_effect((with_target_axis(fit, absorbed[factor]),), (codes,), narrow_codes(groups))
    return found if fit._kind.multi_target else found[..., 0]


def new_rows(fit: Fitted, X: Any, y: Any, groups: Any, lag: int = 0) -> tuple[Words, Words | None, Array | None]:
    """Check rows against a fit. Returns X (..., n, p), y (..., n, k) and the group or window of each row."""
    check_aligned(X, y, multi_target=fit._kind.multi_target, groups=groups)
    agreed_names(fit._kind.names, names_of(X, y, fit._kind.multi_target))
    kind, X = fit._kind, as_design(X)
    shape, p, codes = (*X[0].shape[:-1], width(X)), fit.coef.shape[-1], None
    if shape[-1] != p:
        raise ValueError(
            f"X has shape {shape} but the fit has {p} columns; give it as (..., n, {p}), one row as X[None]"
        )
    _check_lag(lag, kind)
    # The windows of a panel are aligned with its rows, so only a lag needs to know their groups.
    if kind.grouped != (groups is not None) and not (kind.rolling and kind.grouped and lag == 0):
        raise ValueError("a grouped fit needs groups=, one code per row" if kind.grouped else "this fit has no groups")
    batch = fit.sse.shape[: fit.sse.ndim - kind.multi_target]
    if kind.rolling:
        n, batch = batch[-1], batch[:-1]
        if shape[-2] != n:
            raise ValueError(
                f"X has {shape[-2]} rows but the fit has {n} windows; give one row per window, aligned with them"
            )
        codes = rows_before(None if groups is None else as_codes(groups, n), n, lag)
    elif kind.grouped:
        codes, batch = as_codes(groups, shape[-2]), batch[:-1]
        check_codes(codes, fit.sse.shape[len(batch)])
    if any(a != b and 1 not in (a, b) for a, b in zip(batch[::-1], shape[-3::-1])):
        raise ValueError(f"X has shape {shape}, whose leading axes do not match the batch of fits, {batch}")
    pieces: Pieces = ()
    if y is not None:
        pieces, given = as_pieces(y, "y")
        expected = (shape[-2], fit.sse.shape[-1]) if kind.multi_target else (shape[-2],)
        if given[-len(expected) :] != expected or len(given) - len(expected) > max(len(batch), len(shape) - 2):
            raise ValueError(f"y has shape {given}, but X of shape {shape} needs {(*batch, *expected)}")
        pieces = pieces if kind.multi_target else (side_by_side(pieces)[..., None],)
    word = result_type([fit.sse, *X, *pieces], is_jax(fit, X, pieces, codes))
    return joined_words(X, word), joined_words(pieces, word) if pieces else None, codes


def _check_lag(lag: Any, kind: Kind) -> None:
    if isinstance(lag, bool) or not isinstance(lag, numbers.Integral):
        raise TypeError(f"lag must be a whole number of rows, static under jit, not {lag!r}")
    if lag < 0:
        raise ValueError(f"lag is {lag}, which would use windows from the future; it must be 0 or more")
    if lag and not kind.rolling:
        raise ValueError(f"lag is {lag}, but this fit has no windows; lag applies to the result of fit_rolling")


def with_target_axis(fit: Fitted, fields: Any) -> Any:
    """Arrays that start with the fit's batch shape as (..., k or 1, ...), whether or not the fit has targets."""
    index = (*[slice(None)] * fit.sse.ndim, None)
    return fields if fit._kind.multi_target else jax.tree.map(lambda leaf: leaf[index], fields)


def _apply(fit: Fitted, X: Any, y: Any, groups: Any, lag: int, absorb: Any, controls: Any) -> Array:
    check_aligned(X, multi_target=fit._kind.multi_target, others=axes_of(absorb, controls, None))
    X, y, codes = new_rows(fit, X, y, groups, lag)
    solution, nuisance = with_target_axis(fit, (fit._solution._replace(factor=None), fit._nuisance))
    result, parts = _evaluate(solution, X, y, codes, intercept=fit._kind.intercept), []
    extras = _new_extras(fit, absorb, controls, X[0].shape)
    if extras.controls:
        own = solution._replace(params=nuisance.coef, centre=nuisance.centre, level=None, y_centre=None)
        parts.append(_of_controls(own, joined_words(extras.controls, result.dtype), codes))
    if extras.factors:
        parts.append(_total_effect(nuisance.effects, extras.factors, narrow_codes(codes)))
    result = _plus(result, parts, sign=1 if y is None else -1) if parts else result
    return result if fit._kind.multi_target else result[..., 0]


def _new_extras(fit: Fitted, absorb: Any, controls: Any, shape: tuple[int, ...]) -> Extras:
    """The levels and the controls of new rows, which must be those that the fit has."""
    nuisance, rank = fit._nuisance or Nuisance(None), fit.sse.ndim - len(fit._kind.roles)
    agreed_names(fit._kind.names, names_of(None, None, False, controls))
    extras = as_extras(absorb, controls, None, max(rank, len(shape) - 2), shape[-2])
    for name, noun, has, given in [
        ("absorb", "factors", len(nuisance.effects), len(extras.factors)),
        ("controls", "columns", 0 if nuisance.coef is None else nuisance.coef.shape[-1], width(extras.controls)),
    ]:
        if has != given:
            raise ValueError(f"the fit had {has} {noun} in {name}=, but these rows have {given}; pass the same ones")
    return extras


@numpy_or_jit
def _of_controls(solution: Solution, Z: Words, codes: Array | None) -> Array:
    zeros = namespace(solution).zeros_like(solution.sse)
    return _evaluate(solution._replace(level=zeros, y_centre=zeros), Z, None, codes, intercept=False)


@numpy_or_jit
def _total_effect(absorbed: tuple[Effects, ...], factors: tuple[Array, ...], groups: Array | None) -> Array:
    """(..., n, k). NaN for an unseen level, and for levels that no chain of rows connects."""
    (defined, total, components), *others = (look_up(*pair, groups) for pair in zip(absorbed, factors))
    for (seen, effect, own), first in zip(others, components):
        defined, total = defined & seen & (own[0] == first), total + effect
    return nan_unless(defined, total)


@numpy_or_jit
def _plus(values: Array, parts: list[Array], *, sign: int) -> Array:
    return values + sign * sum(parts).astype(values.dtype)  # type: ignore[attr-defined]


@numpy_or_jit
def _evaluate(solution: Solution, X: Words, y: Words | None, codes: Array | None, *, intercept: bool) -> Array:
    """ŷ, or y − ŷ, as (..., n, k)."""
    xp, axis = namespace(solution, X, y, codes), solution.sse.ndim - 2
    dtype = xp.promote_types(X[0].dtype, solution.sse.dtype)
    solved = solution.status <= Status.ILL_CONDITIONED.value
    coef, level = known(solution.params[..., int(intercept) :]).astype(dtype), known(solution.level).astype(dtype)
    fields = (coef, solution.centre.astype(dtype), level, solution.y_centre.astype(dtype), solved)
    if codes is None:
        coef, centre, level, y_centre, solved = (xp.expand_dims(field, axis + 1) for field in fields)
    elif solved.shape[axis] == 0:
        return xp.full((*solved.shape[:axis], len(codes), solved.shape[-1]), xp.nan, dtype)
    else:
        groups = solved.shape[axis]
        coef, centre, level, y_centre, solved = (xp.take(field, codes, axis, mode="clip") for field in fields)
        solved = solved & ((codes >= 0) & (codes <= min(groups - 1, np.iinfo(codes.dtype).max)))[:, None]

    Z = minus(tuple(word[..., None, :] for word in X), centre)
    # A row with a NaN predicts NaN, but must not reach the product, whose gradient it would spoil.
    finite = xp.isfinite(Z)
    Z, solved = xp.where(finite, Z, 0), solved & finite.all(-1)
    if codes is None and centre.shape[-2] == 1:
        fitted = level + matmul(Z[..., 0, :], coef[..., 0, :, :].mT)
    else:
        fitted = level + (Z * coef).sum(-1)
    return nan_unless(solved, y_centre + fitted if y is None else minus(y, y_centre) - fitted)
