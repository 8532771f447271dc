"""Frames of each library, and plain views of the tables that come back."""

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

from tests.oracle import D_X, D_Y

MAKERS = {"pandas": pd.DataFrame, "polars": pl.DataFrame, "pyarrow": pa.table}
# From a PyArrow table, to each way that a library has of storing it.
LIBRARIES = {
    "pyarrow": lambda table: table,
    "polars": pl.from_arrow,
    "pandas": lambda table: table.to_pandas(),
    "pandas-arrow": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "pandas-nullable": lambda table: table.to_pandas().convert_dtypes(),
    "pandas-object": lambda table: table.to_pandas().astype(object),
}
# "b" is the small shared data set, and "a" is the same with y doubled.
SHUFFLE = [7, 0, 3, 9, 5, 1, 8, 4, 2, 6]
TWO = {
    "g": np.repeat(["b", "a"], 5)[SHUFFLE].tolist(),
    "x": np.tile(D_X, 2)[SHUFFLE],
    "y": np.concatenate([D_Y, 2 * D_Y])[SHUFFLE],
}


def names(table):
    return nw.from_native(table).columns


def values(table, name=None):
    """A column as a list, with None for whatever is missing."""
    series = nw.from_native(table, series_only=True) if name is None else nw.from_native(table).get_column(name)
    return [None if null else value for value, null in zip(series.to_list(), series.is_null().to_list())]


def close(table, name, expected, rtol=1e-9):
    np.testing.assert_allclose(np.array(values(table, name), float), np.array(expected, float).ravel(), rtol, 1e-11)


def panel(rng, groups=5, rows=120):
    """A shuffled, ragged panel."""
    g = rng.integers(0, groups, rows)
    a, b = rng.normal(size=(2, rows))
    return pd.DataFrame(
        {
            "g": [f"firm {code}" for code in g],
            "t": rng.permutation(rows),
            "a": a,
            "b": b,
            "s": rng.choice(["p", "q", "r"], rows),
            "w": rng.uniform(0.5, 2, rows),
            "y": 1 + g * a - b + rng.normal(size=rows),
        }
    )


def convert(table, make):
    return make({name: table[name].tolist() for name in table})
