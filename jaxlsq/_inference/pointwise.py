"""What a fit says about single rows: intervals for predictions, leverage and influence."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq._engine.blocks import in_blocks, slices
from jaxlsq._inference.distributions import t_critical
from jaxlsq._inference.either import matmul, norm, numpy_or_jit, total
from jaxlsq._inference.estimates import interval
from jaxlsq._inference.fitted import Fitted
from jaxlsq._inference.prediction import new_rows, predict, residuals, with_target_axis
from jaxlsq._inference.span import in_span
from jaxlsq._inference.uncertainty import Uncertainty, basis, outside, resolution, uncertainty
from jaxlsq._input.annotations import ResultArray
from jaxlsq._input.arrays import as_array, is_jax, joined_words, known, namespace, nan_unless
from jaxlsq._input.labels import check_aligned
from jaxlsq._input.types import Array, Words
from jaxlsq._input.words import minus, narrow_codes
from jaxlsq._solve.solution import Status

# Elements of scratch per block of rows.
BLOCK = 1 << 19


class Influence(NamedTuple):
    """Each in the layout of y, and NaN for a row that its fit did not use."""

    leverage: ResultArray  # h, the diagonal of the hat matrix
    cooks_d: ResultArray  # w·r²·h / (rank·σ²·(1 − h)²)
    loo_residuals: ResultArray  # r / (1 − h): y less the prediction of the fit without this row


def full_leverage(eps: float) -> float:
    """From here on a row counts as fitted by itself alone: 1 − h would keep under a third of its digits."""
    return 1 - eps ** (2 / 3)


def predict_interval(fit: Fitted, X: Any, groups: Any, level: Any, kind: str, weights: Any, lag: int) -> Array:
    _check_whole(fit, "an interval for a prediction")
    if kind not in ("confidence", "prediction"):
        raise ValueError(f"kind must be 'confidence', for the mean, or 'prediction', for a new y, not {kind!r}")
    if kind == "confidence" and weights is not None:
        raise ValueError("weights set the noise of a new y, so they need kind='prediction'")
    check_aligned(X, multi_target=fit._kind.multi_target, weights=weights)
    state, fitted = _with_critical(fit, outside(level)), predict(fit, X, groups, lag)
    mean, noise = _each_row(_Reaches(resolution(fit)), fit, state, X, groups, lag)
    if kind == "prediction":
        mean = _with_noise(mean, noise, _row_weights(fit, weights, fitted))
    return interval(fitted, mean.astype(fitted.dtype))


def determined(fit: Fitted, X: Any, groups: Any = None) -> Array:
    """In the layout of y: whether each row has a fit, and lies in the span of that fit's rows."""
    if fit._ridge is not None and fit._solution.factor is None:  # only a penalty of zero aliases, and gives no fit
        return ~namespace(fit).isnan(predict(fit, X, groups, 0))
    return _each_row(_Spanned(resolution(fit)), fit, _with_rank(fit), X, groups, 0)[0] == 1


def leverage(fit: Fitted, X: Any, groups: Any, weights: Any) -> Array:
    _check_whole(fit, "leverage")
    check_aligned(X, multi_target=fit._kind.multi_target, weights=weights)
    length, *_ = _each_row(_lengths, fit, _with_rank(fit), X, groups, 0)
    return _leverage(length, _row_weights(fit, weights, length))


def influence(fit: Fitted, X: Any, y: Any, groups: Any, weights: Any, missing: str) -> Influence:
    _check_whole(fit, "influence")
    if missing not in ("propagate", "drop"):
        raise ValueError(f"missing must be 'propagate' or 'drop', not {missing!r}")
    check_aligned(X, y, multi_target=fit._kind.multi_target, weights=weights)
    # Either way a row with a NaN has no influence: it was dropped, or its whole fit is invalid.
    return influence_of(residuals(fit, X, y, groups, 0), fit, X, groups, weights)


def influence_of(residuals: Array, fit: Fitted, X: Any, groups: Any, weights: Any) -> Influence:
    length, spread = _each_row(_lengths, fit, _with_rank(fit), X, groups, 0)
    weights = _row_weights(fit, weights, residuals)
    return _influence(residuals, length, spread, weights, limit=full_leverage(resolution(fit)))


def _check_whole(fit: Fitted, what: str) -> None:
    if fit._nuisance is not None:
        raise ValueError(
            f"{what} depends on the errors of the effects and controls, which a fit does not keep; fit them as "
            "ordinary columns, in place of absorb= and controls="
        )


def _row_weights(fit: Fitted, weights: Any, like: Array) -> Array:
    """Weights that broadcast to the layout of y."""
    if weights is None:
        return np.ones((), like.dtype)
    weights = as_array(weights, "weights")
    given = weights.shape
    if fit._kind.multi_target and weights.ndim < like.ndim:
        weights = weights[..., None]
    if weights.ndim > like.ndim or any(a not in (1, b) for a, b in zip(weights.shape[::-1], like.shape[::-1])):
        raise ValueError(f"weights has shape {given}, but the rows have the layout {like.shape}; give one per row")
    return joined_words((weights,), like.dtype)[0].astype(like.dtype)


@numpy_or_jit
def _with_critical(fit: Fitted, tail: Array) -> tuple[Uncertainty, Array]:
    errors = uncertainty(fit)
    return errors, t_critical(tail, errors.df)


@dataclasses.dataclass(frozen=True)
class _Spanned:
    """1 for a row in the span of the rows fitted, else NaN."""

    eps: float

    def __call__(self, errors: Uncertainty, _: Array, Z: Array, q: Array) -> tuple[Array, ...]:
        xp = namespace(errors, q)
        row, inside = xp.ones_like(q[..., :1]), errors.defined[..., None]
        if errors.dependencies is not None:
            inside = inside & in_span(errors, xp.concatenate([row, Z], -1)[..., -q.shape[-1] :], q, self.eps)
        return (nan_unless(inside, row[..., 0]),)


class _Reaches(_Spanned):
    """Half the interval's width for the mean alone, and for the noise of a row of weight 1 alone."""

    def __call__(self, errors: Uncertainty, critical: Array, Z: Array, q: Array) -> tuple[Array, ...]:
        error, (spanned,) = errors.standard_error(q), super().__call__(errors, critical, Z, q)
        mean = nan_unless((spanned == 1) & (error >= 0), critical[..., None] * known(error))
        return mean, (critical * errors.sigma)[..., None]


@numpy_or_jit
def _with_noise(mean: Array, noise: Array, weights: Array) -> Array:
    xp = namespace(mean, weights)
    usable = (weights > 0) & xp.isfinite(weights)
    parts = xp.broadcast_arrays(known(mean), known(noise) / xp.sqrt(xp.where(usable, weights, 1)))
    return nan_unless(usable & xp.isfinite(mean), norm(xp.stack(parts, -1)))


@numpy_or_jit
def _with_rank(fit: Fitted) -> tuple[Uncertainty, Array]:
    """With √rank·σ, the unit of Cook's distance, or zero if there is none."""
    if fit._solution.factor is None:
        raise ValueError("this ridge fit keeps no factor, so it has no leverage; for leave-one-out errors use ridge_cv")
    errors, xp = basis(fit)._replace(meat=None, noise=None), namespace(fit)
    spread = xp.sqrt(fit.rank.astype(errors.sigma.dtype)) * errors.sigma
    solved = fit.status <= Status.ILL_CONDITIONED.value
    return errors._replace(defined=solved), spread if fit._ridge is None else xp.zeros_like(spread)


def _lengths(errors: Uncertainty, spread: Array, _: Array, q: Array) -> tuple[Array, Array]:
    return nan_unless(errors.defined[..., None], total(q * q)), spread[..., None]


@numpy_or_jit
def _leverage(length: Array, weights: Array) -> Array:
    xp = namespace(length, weights)
    used = xp.isfinite(length) & (weights > 0) & xp.isfinite(weights)
    return nan_unless(used, known(weights) * known(length))


@numpy_or_jit
def _influence(residuals: Array, length: Array, spread: Array, weights: Array, *, limit: float) -> Influence:
    xp = namespace(residuals, length, weights)
    h = nan_unless(xp.isfinite(residuals), xp.minimum(_leverage(length, weights), 1).astype(residuals.dtype))
    spare = h < limit
    loo = known(residuals) / (1 - xp.where(spare, h, 0))
    cooks = known(weights) * known(h) * (loo / xp.where(spread > 0, spread, 1).astype(h.dtype)) ** 2
    return Influence(h, nan_unless(spare & (spread > 0), cooks), nan_unless(spare, loo))


def _each_row(function: Callable[..., Any], fit: Fitted, state: Any, X: Any, groups: Any, lag: int) -> list[Array]:
    """Map `function(errors, other, Z, q) -> arrays (..., j or 1)` over the rows, into the layout of y.

    Z (..., j, p) are some rows about the centre, and q (..., j, m) the same in the whitened basis.
    """
    kind, (X, _, codes) = fit._kind, new_rows(fit, X, None, groups)
    n, m = X[0].shape[-2], fit.params.shape[-1]
    # In a rolling fit, each row is the group of the window that ended `lag` rows before it.
    codes = np.arange(n, dtype=np.int32) - min(lag, n) if kind.rolling else narrow_codes(codes)
    state = with_target_axis(fit, state)
    shape = state[0].defined.shape
    batch = np.broadcast_shapes(shape[: -1 if codes is None else -2], X[0].shape[:-2])
    # A gathered factor takes m² per row. A stack's is read once per block, which pays from m rows on.
    size = max(1, BLOCK // max(math.prod(batch) * shape[-1] * m * m, 1)) * (m if codes is None else 1)

    def block(*place: slice) -> list[Array]:
        rows = place[-1]
        with np.errstate(all="ignore"):  # for this thread
            own_codes = None if codes is None else codes[rows]
            return _on_rows(function, state, tuple(word[..., rows, :] for word in X), own_codes)

    if is_jax(state, X, codes):
        results = _on_device(state, X, codes, function=function, size=size)
    else:
        members = [slice(0, length) for length in batch]
        results = in_blocks(block, [(*members, *rows) for rows in slices(n, size)], (*batch, n))
    return [result if kind.multi_target else result[..., 0] for result in results]


@numpy_or_jit
def _on_device(state: Any, X: Words, codes: Array | None, *, function: Callable[..., Any], size: int) -> list[Array]:
    """A scan over the rows, not `in_steps`: the gradient of a slice would be as large as X at every step."""
    # The gradient of each block is added into that of all groups, so a block has no fewer rows than there are groups.
    if codes is None or len(codes) <= (size := max(size, state[0].defined.shape[-2])):
        return _on_rows(function, state, X, codes)

    def one(row: tuple[Words, Array]) -> list[Array]:
        results = _on_rows(function, state, tuple(word[..., None, :] for word in row[0]), row[1][None])
        return [result[..., 0, :] for result in results]

    rows = (tuple(jnp.moveaxis(word, -2, 0) for word in X), codes)
    return [jnp.moveaxis(result, 0, -2) for result in jax.lax.map(jax.checkpoint(one), rows, batch_size=size)]


def _on_rows(function: Callable[..., Any], state: Any, X: Words, codes: Array | None) -> list[Array]:
    xp, axis = namespace(state, X, codes), state[0].defined.ndim - 2
    if codes is None:
        X, has_fit = tuple(word[..., None, :, :] for word in X), True
    else:
        groups = state[0].defined.shape[axis]
        X, has_fit = tuple(word[..., None, None, :] for word in X), ((codes >= 0) & (codes < groups))[:, None, None]

        def spread(leaf: Array) -> Array:
            if groups == 0:
                return xp.zeros((*leaf.shape[:axis], len(codes), *leaf.shape[axis + 1 :]), leaf.dtype)
            return xp.take(leaf, codes, axis, mode="clip")

        state = jax.tree.map(spread, state)
    errors, other = state
    Z = minus(X, errors.centre[..., None, :].astype(xp.promote_types(X[0].dtype, errors.centre.dtype)))
    first = errors.T.shape[-1] - Z.shape[-1]
    usable, Z = xp.isfinite(Z).all(-1) & has_fit, known(Z)
    q = matmul(Z, errors.T[..., first:, :]) + errors.T[..., :1, :] * first
    results = (nan_unless(usable, result) for result in function(errors, other, Z, q))
    return [result.mT if codes is None else result[..., 0] for result in results]
