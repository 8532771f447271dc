"""Long data in groups, as arrays and as frames."""

import functools

import jax.numpy as jnp
import numpy as np

import jaxlsq
from benchmarks import data as datasets
from benchmarks.peers import arrays, frames
from benchmarks.race import Contender, Field, jitted
from benchmarks.workloads.stacks import gradient_of

# Peers that form every product of two columns for every row run out of memory beyond this many columns.
NARROW = 12
# A Python loop is a serious peer only where the groups are this few.
FEW = 1000


def fits(*shape, **traits):
    data = datasets.groups(*shape, **traits)
    inputs, whole = (*data.arrays, data.codes), _fit(data)

    def frame():
        table = frames.polars_frame(data)
        options = {"y": "y", "x": frames.features(data), "by": "key", "weights": "w" if "w" in table else None}
        return Contender(lambda: jaxlsq.regress(table, **options).fit.params, data.params_digits)

    def loop():
        return Contender(lambda: arrays.dropping(np, data, arrays.numpy_group_loop)(*inputs), data.params_digits)

    ours = {
        "NumPy input": lambda: Contender(lambda: whole(*inputs).params, data.params_digits),
        "jit": lambda: jitted(lambda *inputs: whole(*inputs).params, *inputs, digits=data.params_digits),
        "Polars frame": frame,
    }
    peers = {"polars-ds": lambda: frames.polars_ds(data), "polars-ols": lambda: frames.polars_ols(data)}
    if data.X.shape[-1] <= NARROW:
        peers["Polars sums"] = lambda: frames.polars_sums(data)
        by_hand = functools.partial(jitted, _by_hand(data), *inputs, digits=data.params_digits)
        peers |= {"JAX by hand": by_hand, "JAX by hand, from NumPy": lambda: by_hand(resident=False)}
    if data.fits <= FEW:
        peers["NumPy loop"] = loop
    return Field(ours, peers, data.inputs)


def gradients(*shape, **traits):
    data = datasets.groups(*shape, **traits)
    ours = {"grad": lambda: gradient_of(lambda *inputs: _fit(data)(*inputs).coef, data, data.codes)}
    peers = {"JAX by hand": lambda: gradient_of(lambda *inputs: _by_hand(data)(*inputs)[:, 1:], data, data.codes)}
    return Field(ours, peers, data.inputs)


def reports(*shape, **traits):
    """Estimates with their errors, tests and intervals."""
    data = datasets.groups(*shape, **traits)

    def tidy(table, cov="classical"):
        def digits(result):
            found = data.params_digits(result["estimate"].to_numpy())
            return min(found, data.stderr_digits(result["std_error"].to_numpy())) if cov == "classical" else found

        return Contender(
            lambda: jaxlsq.regress(table, y="y", x=frames.features(data), by="key", cov=cov).tidy(), digits
        )

    def string_keys():
        table = frames.polars_frame(data)
        return tidy(table.with_columns(key="firm " + table["key"].cast(str).str.zfill(7)))

    ours = {
        "Polars": lambda: tidy(frames.polars_frame(data)),
        "pandas": lambda: tidy(frames.pandas_frame(data)),
        "Polars, HC3": lambda: tidy(frames.polars_frame(data), "HC3"),
        "Polars, string keys": string_keys,
    }
    peers = {"polars-ds": lambda: frames.polars_ds_report(data), "statsmodels": lambda: frames.statsmodels_loop(data)}
    peers["Polars sums"] = lambda: frames.polars_sums_report(data)
    return Field(ours, peers, data.inputs)


def _fit(data):
    count = data.fits
    return lambda X, y, weights, codes: jaxlsq.fit_groups(
        X, y, codes, num_groups=count, weights=weights, **data.options
    )


def _by_hand(data):
    return arrays.dropping(jnp, data, functools.partial(arrays.groups_by_hand, count=data.fits))
