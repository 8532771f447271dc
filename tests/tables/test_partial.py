"""Streams and Dask frames give what the whole table gives."""

import io
import os
import sys
from decimal import Decimal

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from distributed import Client, LocalCluster

from jaxlsq import regress
from jaxlsq._tables import partial
from tests.tables.helpers import TWO, close, convert, names, panel, values

MODEL = {"y": "y", "x": ["a", "when"], "by": "g", "weights": "w"}
XY = {"y": "y", "x": "x"}


@pytest.fixture
def table(rng):
    table = panel(rng, rows=240).astype({"g": object})
    table["when"] = pd.Timestamp("2024-05-01") + pd.to_timedelta(table["t"], "s")
    table.loc[200:, "g"] = ["a late key", None] * 20
    table.loc[50, "a"] = np.nan
    return table


@pytest.fixture
def small_pools(monkeypatch):
    monkeypatch.setattr(partial, "POOL_ROWS", 40)


def assert_same(result, expected):
    for ours, theirs in ((result.tidy(), expected.tidy()), (result.glance(), expected.glance())):
        assert names(ours) == names(theirs)
        for name in names(theirs):
            if name in ("g", "s", "term", "status", "response"):
                assert values(ours, name) == values(theirs, name)
            else:
                close(ours, name, values(theirs, name))


@pytest.mark.slow
@pytest.mark.usefixtures("small_pools")
@pytest.mark.parametrize("options", [{}, {"by": None}, {"by": ["g", "s"]}, {"y": ["y", "b"]}, {"ridge": 2}])
def test_a_stream_equals_the_table(make, table, options):
    data = convert(table, make)
    batches = (data[start:stop] for start, stop in [(0, 0), (0, 1), (1, 100), (100, 100), (100, 190), (190, 240)])
    result, expected = regress(batches, **MODEL | options), regress(data, **MODEL | options)
    assert type(result.tidy()) is type(data)
    assert_same(result, expected)
    if "y" not in options:
        close(result.predict(data), None, values(expected.predict(data)), 1e-8)


def test_parquet_batches_and_readers(table, tmp_path):
    arrow, expected = pa.table(table), regress(table, **MODEL)
    pq.write_table(arrow, tmp_path / "rows.parquet")
    assert_same(regress(pq.ParquetFile(tmp_path / "rows.parquet").iter_batches(50), **MODEL), expected)
    assert_same(regress(arrow.to_reader(50), **MODEL), expected)
    assert len(regress(pa.RecordBatchReader.from_batches(arrow.schema, []), **MODEL).tidy()) == 0


def test_types_may_change_between_batches(make):
    batches = [
        {"g": [1, 1], "x": [0, 1], "y": [1, 3]},
        {"g": [None, None], "x": [0, 1], "y": [5, 5]},
        {"g": [1.0, None, 1.0, 1.0], "x": [2.0, None, 3.0, 4.0], "y": [2.0, 0.0, 5.0, 4.0]},
    ]
    result = regress(map(make, batches), **XY, by="g")
    close(result.tidy(), "estimate", [1.4, 0.8, 5, 0])
    assert values(result.glance(), "dropped") == [0, 1]
    with pytest.raises(TypeError, match="'g' holds text here but numbers elsewhere"):
        regress(map(make, [batches[0], batches[0] | {"g": ["1", "1"]}]), **XY, by="g")


def test_long_ids_are_not_rounded_into_one(make):
    with pytest.raises(TypeError, match="integers that floats would round"):
        regress([make({"g": [key], "y": [1]}) for key in (2**60, 0.5, 2**60 + 1)], y="y", x=[], by="g")


@pytest.mark.usefixtures("small_pools")
def test_categories_may_differ_between_batches(table):
    batches = [table[start : start + 30].astype({"g": "category"}) for start in range(0, 240, 30)]
    for load in (pd.DataFrame, pa.table, pl.DataFrame):
        assert_same(regress(map(load, batches), **MODEL), regress(table, **MODEL))


@pytest.mark.slow
@pytest.mark.usefixtures("small_pools")
def test_formulas_with_listed_levels(table):
    formula = "y ~ log(w) + poly(b, 2, raw=True) + C(s, levels=['p', 'q', 'r'])"
    table = table.query("g != 'firm 1' or s != 'p'").sort_values("s")
    result = regress([table[:60], table[60:]], formula, by="g")
    assert_same(result, regress(table, formula, by="g"))
    assert result.tidy().query("g == 'firm 1'")["estimate"].isna().sum() == 3


@pytest.mark.parametrize("wrap", [lambda table: iter([table]), lambda table: dd.from_pandas(table, npartitions=2)])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"formula": "y ~ g"}, "levels of g depends on the whole table.*levels="),
        ({"formula": "y ~ center(x)"}, r"center\(x\) depends on the whole table"),
        ({"formula": "scale(y) ~ x"}, "depends on the whole table"),
        (XY | {"cov": "HC1"}, "HC1 covariance needs all rows"),
        (XY | {"window": 3}, "a window needs all rows"),
        (XY | {"by": "gg"}, "did you mean 'g'"),
    ],
)
def test_what_needs_the_rows_is_refused(wrap, options, message):
    with pytest.raises(ValueError, match=message):
        regress(wrap(pd.DataFrame(TWO)), **options)


def test_bad_streams():
    with pytest.raises(ValueError, match="augment needs the rows"):
        regress([pl.DataFrame(TWO)], **XY).augment()
    with pytest.raises(ValueError, match="holds no frames"):
        regress(iter([]), **XY)
    with pytest.raises(TypeError, match="not a dict"):
        regress([TWO], **XY)
    with pytest.raises(TypeError, match="mixes"):
        regress([pl.DataFrame(TWO), pd.DataFrame(TWO)], **XY)


def test_a_bad_penalty_is_refused_before_the_stream_is_read():
    batches = iter([pl.DataFrame(TWO)] * 3)
    with pytest.raises(ValueError, match="ridge"):
        regress(batches, **XY, ridge=-1)
    assert len(list(batches)) == 3


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_only_on_a_terminal(monkeypatch, terminal):
    screen = type("Screen", (io.StringIO,), {"isatty": lambda self: terminal})()
    monkeypatch.setattr(sys, "stderr", screen)
    regress([pl.DataFrame(TWO)], **XY)
    assert ("rows" in screen.getvalue()) == terminal


@pytest.mark.usefixtures("small_pools")
def test_merging_stays_cheap_when_every_batch_brings_new_keys(monkeypatch):
    merged, merge = [], partial.merge
    monkeypatch.setattr(partial, "merge", lambda *parts: merged.extend(len(p.counts) for p in parts) or merge(*parts))
    batches = (pl.DataFrame({"g": np.full(40, key), "y": np.full(40, float(key))}) for key in range(128))
    close(regress(batches, y="y", x=[], by="g").tidy(), "estimate", range(128))
    assert sum(merged) < 128 * 10  # merging each batch into one total would handle 128²/2


@pytest.mark.slow
def test_dask_survives_the_loss_of_a_worker(table, tmp_path):
    marker, parent = tmp_path / "killed", os.getpid()

    def load(start):
        if start == 140 and os.getpid() != parent and not marker.exists():
            marker.touch()
            os._exit(1)
        return table[start : start + 20]

    frame = dd.from_map(load, range(0, 240, 20), meta=table[:0])
    local = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": None, "local_directory": tmp_path}
    with LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster, Client(cluster):
        result = regress(frame, **MODEL)
    assert marker.exists()
    assert_same(result, regress(table, **MODEL))


def test_dask_with_empty_partitions_and_a_formula(table):
    frame = dd.from_pandas(table, npartitions=6)
    formula = "y ~ a + C(s, levels=['p', 'q', 'r'])"
    result = regress(frame.loc[frame.index >= 80], formula, by="g")
    assert_same(result, regress(table[80:], formula, by="g"))


def test_two_models_on_one_dask_frame_have_their_own_tasks(table):
    frame, keys = dd.from_pandas(table, npartitions=2), []

    def scheduler(graph, wanted, **options):
        keys.append(wanted)
        return dask.get(graph, wanted)

    with dask.config.set(delayed_pure=True, scheduler=scheduler):
        for x in "ab":
            assert_same(regress(frame, y="y", x=x), regress(table, y="y", x=x))
    assert keys[0] != keys[1]


MIDNIGHTS, LETTERS, COUNTS = pa.array([0, 86_400], pa.timestamp("s", "UTC")), pa.array(["a", "b"]), pa.array([0, 1])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (MIDNIGHTS, MIDNIGHTS.cast(pa.timestamp("ns", "Asia/Tokyo"))),
        (MIDNIGHTS, MIDNIGHTS.cast(pa.timestamp("ms"))),
        (MIDNIGHTS, pa.array([0, 1], pa.date32())),
        (LETTERS, LETTERS.dictionary_encode()),
        (LETTERS.dictionary_encode(), pa.DictionaryArray.from_arrays(np.int8([0, 1]), LETTERS, ordered=True)),
        (COUNTS, COUNTS.dictionary_encode()),
        (COUNTS, pa.array([Decimal("0.0"), Decimal("1.0")])),
        (COUNTS, pa.array([False, True])),
    ],
    ids=lambda keys: str(keys.type),
)
def test_a_key_may_change_how_it_is_stored(load, first, second):
    if load is pl.from_arrow and second.type == pa.dictionary(pa.int32(), pa.int64()):
        pytest.skip("Polars' categories are text")
    parts = [(first, [0, 2]), (second, [2, 4]), (pa.nulls(2, pa.float64()), [7, 7])]
    batches = [load(pa.table({"k": keys, "y": y})) for keys, y in parts]
    for stream in (batches, batches[::-1]):
        result = regress(stream, y="y", x=[], by="k")
        close(result.tidy(), "estimate", [1, 3, 7])
        close(result.predict(batches[1]), None, [1, 3])


def test_a_date_beyond_nanoseconds_does_not_wrap_around():
    keys = [pa.array([0], pa.timestamp("ns")), pa.array([2_000_000], pa.date32())]
    with pytest.raises(TypeError, match="beyond their range"):
        regress([pa.table({"k": key, "y": [1]}) for key in keys], y="y", x=[], by="k")
