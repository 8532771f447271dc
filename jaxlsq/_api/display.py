"""How a fit prints."""

import jax
import numpy as np

from jaxlsq._solve.solution import Status
lazy from jaxlsq._api.result import Fit


def describe(fit: Fit) -> str:
    params = fit._solution.params
    if not isinstance(params, np.ndarray | jax.Array) or isinstance(params, jax.core.Tracer) or params.ndim == 0:
        return f"Fit(params={params!r})"
    if isinstance(params, jax.Array) and not params.is_fully_addressable:
        return f"Fit(batch={params.shape[:-1]}, {params.dtype}, spread over processes)"
    status = np.asarray(fit.status)
    counts = {outcome.name: int((status == outcome).sum()) for outcome in Status}

    def show(name: str) -> str:
        prefix = f"  {name:7}"
        values = np.asarray(getattr(fit, name))
        return prefix + np.array2string(values, precision=6, threshold=24, edgeitems=2, prefix=prefix, separator=", ")

    kind = params.dtype.name if fit.cov_type == "classical" else f"{params.dtype}, cov={fit.cov_type}"
    if status.ndim:
        summary = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
        head = f"Fit(batch={status.shape}, {kind}: {summary or 'empty'})"
    else:
        head = f"Fit({kind}: {Status(status.item()).name})"
    return "\n".join([head, *map(show, ("params", "r2", "nobs"))])
