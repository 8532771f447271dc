"""How a fit prints."""

import math

import jax
import numpy as np

from jaxlsq._inference.estimates import report
from jaxlsq._input.text import MAX_LINES, count, number, shown, table_lines
from jaxlsq._input.types import Array
from jaxlsq._solve.solution import Status
lazy from jaxlsq._api.result import Fit

# From this share of invalid fits on, the cause is more likely gaps in the data than a few bad members.
MANY_INVALID = 0.1


def describe(fit: Fit) -> str:
    params = fit._solution.params
    if not isinstance(params, np.ndarray | jax.Array) or isinstance(params, jax.core.Tracer) or params.ndim == 0:
        return f"Fit(params={params!r})"
    if isinstance(params, jax.Array) and not params.is_fully_addressable:
        return f"Fit(batch={params.shape[:-1]}, {params.dtype}, spread over processes)"
    status = np.asarray(fit.status)
    kind = params.dtype.name if fit.cov_type == "classical" else f"{params.dtype}, cov={fit.cov_type}"
    if status.dtype.kind not in "iu":  # a gradient
        return f"Fit(batch={status.shape}, params={params!r})"

    def show(name: str) -> str:
        prefix = f"  {name:7}"
        values = np.asarray(getattr(fit, name))
        return prefix + np.array2string(values, precision=6, threshold=24, edgeitems=2, prefix=prefix, separator=", ")

    if status.ndim:
        lines = [
            f"Fit(batch={status.shape}, {kind}: {statuses(status) or 'empty'})",
            *map(show, ("params", "r2", "nobs")),
        ]
    else:
        lines = [f"Fit({kind}: {Status(status.item()).name}, {int(fit.nobs):,} rows)", *_one_fit(jax.device_get(fit))]
    if (status == Status.INVALID_INPUT).sum() >= max(MANY_INVALID * status.size, 1):
        lines.append(
            'A NaN, an infinity or a bad weight makes a fit invalid. To leave out rows with NaN, pass missing="drop".'
        )
    return "\n".join(lines)


def statuses(status: Array) -> str:
    counts = np.bincount(status.ravel(), minlength=len(Status))
    return ", ".join(f"{total:,} {outcome.name}" for outcome, total in zip(Status, counts) if total)


def _one_fit(fit: Fit) -> list[str]:
    if fit.status > Status.ILL_CONDITIONED:
        return []
    names = ["Intercept"] * fit._kind.intercept + list(
        fit._kind.names.columns or (f"x{j}" for j in range(fit.coef.size))
    )
    values: list[Array] = [fit.params, *(report(fit, np.array(0.05))[:3] if fit._ridge is None else ())]
    columns = [["term", *map(shown, names[:MAX_LINES])]]
    columns += [
        [name, *map(number, own[:MAX_LINES])] for name, own in zip(("params", "stderr", "tvalues", "pvalues"), values)
    ]
    more = [f"… {len(names) - MAX_LINES:,} more in params"] * (len(names) > MAX_LINES)
    return [*table_lines(columns), *more, *aliased(fit, names), *goodness(fit)]


def aliased(fit: Fit, names: list[str]) -> list[str]:
    """A line that names the terms which some fit has aliased, if there are any."""
    flags = np.isnan(fit._solution.params[fit.status <= Status.ILL_CONDITIONED.value])
    totals = flags.sum(0)
    found = [shown(names[j]) + f" in {totals[j]:,}" * (fit.status.size > 1) for j in np.flatnonzero(totals)]
    rest = f" and {len(found) - 8:,} more" * (len(found) > 8)
    return [f"Aliased, so left out: {', '.join(found[:8])}{rest}"] * bool(found)


def goodness(fit: Fit) -> list[str]:
    """The lines below the estimates of a single NumPy fit."""
    shares = {
        "R²": fit.r2,
        "adjusted": fit.adj_r2,
        "within": fit.within_r2 if fit._nuisance and fit._nuisance.effects else np.nan,
    }
    parts = [
        ", ".join(f"{name} {number(float(value))}" for name, value in shares.items() if math.isfinite(float(value)))
    ]
    if (df := float(fit.df_resid)) > 0 and math.isfinite(fit.sse):
        parts.append(
            f"residual standard deviation {number(float(fit.sse / df) ** 0.5)} on {count(df)} degrees of freedom"
        )
    lines = ["; ".join(filter(None, parts))]
    if fit._ridge is None and fit.coef.size and not math.isnan((test := fit.f_test()).statistic):
        degrees = f"{count(float(test.df_num))}, {count(float(test.df_denom))}"
        lines.append(f"F({degrees}) = {number(float(test.statistic))}, p = {number(float(test.pvalue))}")
    return list(filter(None, lines))
