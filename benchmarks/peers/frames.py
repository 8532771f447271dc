"""Peers on data frames, whose columns are x0, x1, ..., y, key and perhaps w.

Each function returns a contender. The frame is built beforehand, with its sorted flag where that is true, and putting
the result in order is left to the untimed check.
"""

import itertools

import numpy as np

from benchmarks.race import Contender

# Groups that the peers with a large cost for each, statsmodels and polars-ols, are timed on.
SAMPLED = 500


def features(data):
    return [f"x{j}" for j in range(data.X.shape[-1])]


def polars_frame(data):
    import polars as pl

    codes = np.repeat(np.arange(data.fits), data.X.shape[-2]) if data.codes is None else data.codes
    columns = dict(zip(features(data), np.moveaxis(data.X, -1, 0))) | {"y": data.y, "w": data.weights, "key": codes}
    frame = pl.DataFrame({name: c.ravel() for name, c in columns.items() if c is not None}, nan_to_null=True)
    return frame.set_sorted("key") if frame["key"].is_sorted() else frame


def pandas_frame(data):
    import pandas as pd

    return pd.DataFrame(data.X, columns=features(data)).assign(y=data.y, key=data.codes)


def polars_ds(data):
    pds, frame = _polars_ds(data), polars_frame(data)
    expression = pds.lin_reg(
        *features(data), target="y", weights=None if data.weights is None else "w", add_bias=True,
        solver="choleskey", null_policy="ignore", singular_x_tol=0.0,
    )  # fmt: skip
    return Contender(
        lambda: _present(frame, data).group_by("key").agg(params=expression),
        lambda result: data.params_digits(_intercept_first(result.sort("key")["params"], data)),
    )


def polars_ds_report(data):
    pds, frame = _polars_ds(data), polars_frame(data)
    expression = pds.lin_reg_report(*features(data), target="y", add_bias=True, null_policy="ignore")

    def digits(result):
        report = result.sort("key")["report"].explode().struct.unnest()
        params, stderr = (_intercept_first(report[name], data) for name in ("beta", "std_err"))
        return min(data.params_digits(params), data.stderr_digits(stderr))

    return Contender(lambda: frame.group_by("key").agg(report=expression), digits)


def polars_ds_rolling(data, window, digits):
    pds, frame = _polars_ds(data), polars_frame(data)
    expression = pds.rolling_lin_reg(*features(data), target="y", window_size=window, add_bias=True)
    return Contender(
        lambda: frame.select(fit=expression.over("key")),
        lambda result: digits(_intercept_first(result["fit"].struct.field("coeffs"), data)),
    )


def polars_ols(data):
    import polars as pl
    import polars_ols as ols

    some = data.first(SAMPLED)
    # It computes in float64, and Polars rejects its result for narrower columns.
    frame = polars_frame(some).cast({pl.Float32: pl.Float64})
    expression = ols.compute_least_squares(
        "y", *features(data), sample_weights=None if data.weights is None else "w", add_intercept=True,
        mode="coefficients", ols_kwargs=ols.OLSKwargs(solve_method="chol"),
    )  # fmt: skip
    return Contender(
        lambda: _present(frame, data).group_by("key").agg(params=expression),
        lambda result: some.params_digits(_intercept_first(result.sort("key")["params"], data)),
        some.y.size / data.y.size,
    )


def polars_ols_rolling(data, window, digits):
    import polars_ols as ols

    frame = polars_frame(data)
    expression = ols.compute_rolling_least_squares(
        "y", *features(data), add_intercept=True, mode="coefficients",
        rolling_kwargs=ols.RollingKwargs(window_size=window, min_periods=window),
    )  # fmt: skip
    return Contender(
        lambda: frame.select(params=expression.over("key")),
        lambda result: digits(_intercept_first(result["params"], data)),
    )


def polars_sums(data):
    """Polars sums the products of each group, and NumPy solves them all at once."""
    products = _products(data, with_squares=False)

    def call():
        keys, gram = products()
        return keys, np.linalg.solve(gram[:, :-1, :-1], gram[:, :-1, -1:])

    return Contender(call, lambda result: data.params_digits(result[1][np.argsort(result[0])]))


def polars_sums_report(data):
    """The same, on to a table of errors, tests and intervals."""
    import polars as pl
    from scipy import special

    products, m = _products(data, with_squares=True), data.X.shape[-1] + 1

    def call():
        keys, gram = products()
        inverse, df = np.linalg.inv(gram[:, :-1, :-1]), gram[:, 0, :1] - m
        params = (inverse @ gram[:, :-1, -1:])[..., 0]
        variance = (gram[:, -1, -1:] - (params * gram[:, -1, :-1]).sum(1, keepdims=True)) / df
        stderr = np.sqrt(variance * inverse.diagonal(0, 1, 2))
        t, reach = params / stderr, special.stdtrit(df, 0.975) * stderr
        table = {"estimate": params, "stderr": stderr, "t": t, "p": 2 * special.stdtr(df, -abs(t))}
        table |= {"low": params - reach, "high": params + reach, "key": keys.repeat(m)}
        return pl.DataFrame({name: values.ravel() for name, values in table.items()})

    def digits(result):
        params, stderr = result.sort("key", maintain_order=True)["estimate", "stderr"].to_numpy().T
        return min(data.params_digits(params), data.stderr_digits(stderr))

    return Contender(call, digits)


def _products(data, with_squares):
    """A function that gives the keys, and each group's products of [1, X, y]."""
    import polars as pl

    frame = polars_frame(data)
    columns = [None, *map(pl.col, [*features(data), "y"])]
    pairs = list(itertools.combinations_with_replacement(range(len(columns)), 2))[: None if with_squares else -1]

    def total(i, j):
        factors = [f for f in (columns[i], columns[j], None if data.weights is None else pl.col("w")) if f is not None]
        return (np.prod(factors).sum() if factors else pl.len().cast(frame["y"].dtype)).alias(f"{i} {j}")

    query = _present(frame.lazy(), data).group_by("key").agg(total(i, j) for i, j in pairs)
    lower, upper = np.array(pairs).T

    def call():
        sums = query.collect()
        gram = np.empty((len(sums), len(columns), len(columns)), data.X.dtype)
        gram[:, lower, upper] = gram[:, upper, lower] = sums.drop("key").to_numpy()
        return sums["key"].to_numpy(), gram

    return call


def statsmodels_loop(data):
    import statsmodels.api as sm

    some = data.first(SAMPLED)
    frame, x = pandas_frame(some).assign(const=1.0), ["const", *features(data)]

    def call():
        fits = (sm.OLS(rows["y"].to_numpy(), rows[x].to_numpy()).fit() for _, rows in frame.groupby("key"))
        return [(fit.params, fit.bse, fit.tvalues, fit.pvalues, fit.conf_int()) for fit in fits]

    def digits(result):
        params, stderr, *_ = zip(*result)
        return min(some.params_digits(params), some.stderr_digits(stderr))

    return Contender(call, digits, some.y.size / data.y.size)


def _polars_ds(data):
    import polars_ds

    polars_ds.config.LIN_REG_EXPR_F64 = data.X.dtype == np.float64
    return polars_ds


def _present(frame, data):
    return frame.drop_nulls("y") if data.missing else frame


def _intercept_first(series, data):
    """Both plugins put the intercept last, in lists or in structs."""
    import polars as pl

    width = data.X.shape[-1] + 1
    if series.dtype == pl.List:
        series = series.list.to_array(width) if series.dtype.inner.is_float() else series.explode()
    values = series.struct.unnest() if series.dtype == pl.Struct else series
    return np.roll(values.to_numpy().reshape(-1, width), 1, -1)
