"""Rolling windows over a batch of series."""

import functools

import jax
import numpy as np

import jaxlsq
from benchmarks import data as datasets
from benchmarks.peers import arrays, frames
from benchmarks.race import Contender, Field, jitted


def fits(*shape, window, other_windows):
    """Peers run at `window`. jaxlsq runs at `other_windows` too, which should take as long."""
    data = datasets.stack(*shape)

    def digits(window, params):
        params = np.asarray(params).reshape(*data.y.shape, -1)
        ends = list(zip(datasets.spread(data.fits), datasets.spread(data.y.shape[1], start=window - 1)))
        rows = [(series, slice(end + 1 - window, end + 1)) for series, end in ends]
        expected = [datasets.Reference(data.X[index], data.y[index]).params for index in rows]
        return datasets.digits([params[end] for end in ends], expected)

    def routes(window, suffix=""):
        def call(X, y):
            return jaxlsq.fit_rolling(X, y, window).params

        check = functools.partial(digits, window)
        return {
            f"jit{suffix}": lambda: jitted(call, data.X, data.y, digits=check),
            f"NumPy input{suffix}": lambda: Contender(lambda: call(data.X, data.y), check),
        }

    ours = routes(window)
    for other in other_windows:
        ours |= routes(other, f", window {other}")
    check = functools.partial(digits, window)

    def frame(**options):
        days = np.tile(np.arange(data.y.shape[1]).astype("datetime64[D]"), data.fits)
        table = frames.polars_frame(data).with_columns(day=days)
        return Contender(
            lambda: jaxlsq.regress(table, y="y", x=frames.features(data), by="key", **options).fit.params, check
        )

    ours["Polars frame"] = functools.partial(frame, window=window)
    ours["Polars frame, by date"] = functools.partial(frame, window=window, order_by="day")
    ours["Polars frame, in time"] = functools.partial(frame, window=f"{window}d", order_by="day")
    by_hand = jax.vmap(functools.partial(arrays.rolling_by_hand, window=window))
    peers = {
        "polars-ds": lambda: frames.polars_ds_rolling(data, window, check),
        "polars-ols": lambda: frames.polars_ols_rolling(data, window, check),
        "JAX by hand": lambda: jitted(by_hand, data.X, data.y, digits=check),
    }
    return Field(ours, peers, data.inputs)
