"""What the caller writes to a frame's memory after handing it over changes no answer."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from jaxlsq import regress
from jaxlsq._tables import edits
from tests.oracle import D_X, D_Y
from tests.tables.helpers import close, values

WRAPPERS = {"pandas": lambda arrays: pd.DataFrame(arrays, copy=False), "polars": pl.DataFrame, "pyarrow": pa.table}
MODELS = [{"y": "y", "x": "x"}, {"formula": "y ~ I(x)"}]


@pytest.fixture(params=list(WRAPPERS))
def wrap(request):
    return WRAPPERS[request.param]


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr(edits, "COPIED_CELLS", 0)


@pytest.fixture
def arrays():
    return {"g": np.repeat([0, 1], 5), "x": np.tile(D_X, 2), "y": np.tile(D_Y, 2), "w": np.ones(10)}


@pytest.mark.parametrize("model", MODELS)
def test_a_small_frame_is_copied(wrap, arrays, model):
    result = regress(wrap(arrays), **model, by="g", weights="w")
    for array in arrays.values():
        array[:] = 0
    close(result.augment(), "residual", np.tile(D_Y - 1.4 - 0.8 * D_X, 2))
    assert values(result.glance(), "dropped") == [0, 0]


@pytest.mark.usefixtures("large")
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("name", "gxyw")
def test_an_edit_to_a_large_frame_is_named(wrap, arrays, model, name):
    result = regress(wrap(arrays), **model, by="g", weights="w")
    close(result.augment(), "fitted", np.tile(1.4 + 0.8 * D_X, 2))
    arrays[name][7] = 0
    assert values(result.glance(), "dropped") == [0, 0]
    with pytest.raises(ValueError, match=f"column '{name}' has been changed in place"):
        result.augment()


@pytest.mark.usefixtures("large")
def test_text_and_the_labels_of_windows_are_kept(wrap, arrays):
    result = regress(wrap(arrays), y="y", x=[], by="g", order_by="x", window=1)
    arrays["x"][:] = 9
    close(result.glance(), "x", np.tile(D_X, 2))
    text = np.array(list("aabb"), object)
    result = regress(
        pd.DataFrame({"s": pd.Series(text, dtype=object, copy=False), "y": [1, 1, 3, 3]}, copy=False), "y ~ s"
    )
    text[:] = "a"
    close(result.augment(), "fitted", [1, 1, 3, 3])


@pytest.mark.parametrize("rows", [1, 2])
def test_a_stream_may_refill_its_buffers(wrap, rows):
    def batches():
        g, y = np.zeros(rows, int), np.zeros(rows)
        for key in range(3):
            g[:], y[:] = key, 10 * key
            yield wrap({"g": g, "y": y})

    close(regress(batches(), y="y", x=[], by="g").tidy(), "estimate", [0, 10, 20])


@pytest.mark.parametrize("dtype", ["f8", "f4", "i1"])
def test_the_checksum_sees_edits_that_keep_a_sum(dtype, rng):
    data = rng.permuted(np.arange(1, 9).repeat(140_000)).astype(dtype)
    data[:16] = np.arange(1, 17)
    swapped, flipped = data.copy(), data.copy()
    swapped[[0, 8]], flipped[[0, 8]] = data[[8, 0]], -data[[0, 8]]
    versions = [data, swapped, flipped, -data, 2 * data, np.ma.array(data, mask=data == 3)]
    assert len(set(map(edits.checksum, versions))) == len(versions)
    assert edits.checksum(np.repeat(data, 2)[::2]) == edits.checksum(data)


@pytest.mark.usefixtures("large")
def test_a_pickle_is_not_taken_for_an_edit(load):
    columns = {
        "x": pa.array([*range(5), None, 0], pa.int8()),
        "y": [*D_Y, None, -np.nan],
        "day": pa.array([0] * 6 + [None], pa.timestamp("ms", "Asia/Tokyo")),
        "w": [True] * 6 + [None],
    }
    result = regress(load(pa.table(columns)), y="y", x="x", by="day", weights="w")
    close(pickle.loads(pickle.dumps(result)).augment()[:5], "fitted", 1.4 + 0.8 * D_X)
