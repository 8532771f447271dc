"""Frames and series that are passed to the array functions: their labels must agree, and their values stay exact."""

import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jaxlsq
from jaxlsq import Cluster, fit, regress
from tests.oracle import D_X, D_Y

x = pd.Series(np.arange(50.0))
y, ones, codes = 2 * x, 0 * x + 1, x.astype(int) % 5


def shuffled(values):
    return values.sample(frac=1, random_state=0)


@pytest.mark.parametrize(
    ("call", "culprit"),
    [
        (lambda: fit(x, shuffled(y)), "y"),
        (lambda: fit(x.to_frame(), shuffled(y)), "y"),
        (lambda: fit(x, shuffled(pd.DataFrame({"a": y, "b": y}))), "y"),
        (lambda: fit(x[1:], y[:-1]), "y"),
        (lambda: fit(x.to_numpy(), y, weights=shuffled(ones)), "weights"),
        (lambda: fit(x, y, cov=Cluster(shuffled(codes))), "the cluster ids"),
        (lambda: jaxlsq.fit_groups(x, y, shuffled(codes)), "groups"),
        (lambda: jaxlsq.fit_groups(x, y, codes, cov=Cluster(shuffled(codes))), "the cluster ids"),
        (lambda: jaxlsq.fit_rolling(x, shuffled(y), 5), "y"),
        (lambda: jaxlsq.ridge_cv(x, shuffled(y), [1.0]), "y"),
        (lambda: jaxlsq.moments(x, shuffled(y)), "y"),
        (lambda: jaxlsq.sse([0, 2], x, shuffled(y)), "y"),
        (lambda: fit(x, y).residuals(x, shuffled(y)), "y"),
        (lambda: fit(x, y).leverage(x, weights=shuffled(ones)), "weights"),
        (lambda: jaxlsq.fit_groups(x, y, codes).predict(x, shuffled(codes)), "groups"),
        (lambda: fit(x, pd.DataFrame({"a": y, "b": y}), weights=pd.DataFrame({"b": ones, "a": ones})), "weights"),
        (lambda: fit(x, pd.DataFrame({"a": y, "b": y}), ridge=pd.Series({"b": 1, "a": 2})), "ridge"),
        (lambda: regress(shuffled(pd.DataFrame({"y": y})), y="y", x=[], cov=Cluster(codes)), "the cluster ids"),
    ],
)
def test_labels_that_disagree_are_named(call, culprit):
    with pytest.raises(ValueError, match=f"labels of {culprit} and .* do not match"):
        call()


@pytest.mark.slow
def test_labels_that_agree_or_are_absent_pass():
    hours = pd.date_range("2024", periods=50, freq="h", tz="UTC")
    for pair in [
        (shuffled(x), shuffled(y)),
        (x, y.to_numpy()),
        (x.set_axis(hours), y.set_axis(hours.tz_convert("Asia/Tokyo"))),
        (x, y.set_axis(pd.Index(range(50), dtype="Int32"))),
    ]:
        np.testing.assert_allclose(fit(*pair).coef, [2])
    # Here the frame's index counts fits, and its columns count rows.
    stack = pd.DataFrame([y] * 50, index=x.index[::-1])
    np.testing.assert_allclose(fit(x.to_numpy()[None, :, None], stack, weights=ones).coef, np.full((50, 1), 2))


def test_a_fit_remembers_its_columns(make):
    a, b = D_X, D_X**2
    X, swapped, renamed = make({"a": a, "b": b}), make({"b": b, "a": a}), make({"a": a, "c": b})
    first = fit(X, D_Y)
    for result in (first, pickle.loads(pickle.dumps(first)), jax.device_put(first), jaxlsq.moments(X, D_Y).solve()):
        np.testing.assert_allclose(result.predict(X), result.predict(np.c_[a, b]), rtol=1e-6)
        with pytest.raises(ValueError, match=r"X has the columns \['b', 'a'\], but the fit has \['a', 'b'\]; select"):
            result.predict(swapped)
    for use in (first.predict_interval, first.leverage, lambda X: first.influence(X, D_Y)):
        with pytest.raises(ValueError, match="rename them"):
            use(renamed)
    with pytest.raises(ValueError, match="X has the columns"):
        jaxlsq.verify(first, swapped, D_Y)
    with pytest.raises(ValueError, match="X has the columns"):
        jaxlsq.moments(X, D_Y) + jaxlsq.moments(swapped, D_Y)
    with pytest.raises(ValueError, match="y has the columns"):
        fit(D_Y, X).residuals(D_Y, swapped)


def test_fits_of_arrays_and_series_stack():
    fits = [fit(D_X, D_Y), fit(pd.Series(D_X, name="a"), D_Y), fit(pl.Series("b", D_X), D_Y)]
    np.testing.assert_allclose(jax.tree.map(lambda *leaves: np.stack(leaves), *fits).params, [[1.4, 0.8]] * 3)


def test_long_integers_beside_floats_or_nulls_stay_exact(make):
    long = [2**60 + step for step in range(5)]
    np.testing.assert_allclose(fit(make({"t": long, "c": [0.5] * 5}), D_Y).coef, [0.8, np.nan])
    np.testing.assert_allclose(fit(D_Y, make({"t": long, "u": D_X})).coef, [[0.8], [0.8]])
    for gappy in (pd.Series([*long, None], dtype="Int64"), pl.Series([*long, None]), pa.array([*long, None])):
        np.testing.assert_allclose(fit(gappy, [*D_Y, 0], missing="drop").coef, [0.8])
        clustered = fit([*D_X, 0], [*D_Y, 0], weights=[1] * 5 + [0], cov=Cluster(gappy))
        np.testing.assert_allclose(clustered.stderr[1], 0.263312, rtol=1e-5)  # a cluster per row gives HC1
    np.testing.assert_allclose(fit([*long, np.nan], [*D_Y, 0], missing="drop").coef, [0.8])


def test_dates_in_a_frame_count_in_days(make):
    days = np.arange(5).astype("M8[D]").astype("M8[ms]")
    np.testing.assert_allclose(fit(make({"day": days, "c": [0.5] * 5}), D_Y).params, [1.4, 0.8, np.nan])
