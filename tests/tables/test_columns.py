"""Keys and numbers in the types that frames really hold."""

import datetime as dt
from decimal import Decimal

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from jaxlsq import regress
from jaxlsq._tables.keys import code_keys, distinct_keys
from tests.oracle import D_X, D_Y
from tests.tables.helpers import LIBRARIES, close, values

DAYS = [dt.date(2024, 2, 27) + dt.timedelta(day) for day in range(5)]
MIDNIGHTS = [dt.datetime.combine(day, dt.time()) for day in DAYS]
FIRST_DAY = (DAYS[0] - dt.date(1970, 1, 1)).days
# Three keys in ascending order.
KEYS = {
    "text": pa.array(["", "Zoë", "a b"]),
    "dense": pa.array([0, 1, 2]),
    "narrow": pa.array([-128, 0, 127], pa.int8()),
    "sparse": pa.array([-(2**50), 7, 2**50]),
    "unsigned": pa.array([0, 2**40, 2**40 + 1], pa.uint64()),
    "float": pa.array([-1.5, 0.0, 2.5]),
    "date": pa.array(DAYS[:3]),
    "zoned": pa.array([0, 1, 2], pa.timestamp("ns", "Asia/Tokyo")),
    "decimal": pa.array([Decimal("0.10"), Decimal("0.20"), Decimal("7.00")]),
    "category": pa.array(["a", "b", "c"]).dictionary_encode(),
}


@pytest.mark.parametrize("kind", KEYS)
@pytest.mark.parametrize("null", [False, True])
def test_keys_sort_and_predict(load, kind, null):
    place = [None if null else 1, 2, 0, 1, 2, 0, 1]
    y = [3 if index is None else index for index in place]
    table = pa.table({"k": KEYS[kind].take(pa.array(place)), "y": y})
    result = regress(load(pa.concat_tables([table[:3], table[3:]])), y="y", x=[], by="k")
    close(result.tidy(), "estimate", range(3 + null))
    assert values(result.glance(), "k")[3:] == [None] * null
    close(result.predict(table), None, y)


@pytest.mark.parametrize("kind", ["text", "dense", "sparse", "date", "category"])
@pytest.mark.parametrize("layout", ["sorted", "runs", "shuffled"])
def test_long_keys_take_every_route(load, kind, layout, rng, monkeypatch):
    monkeypatch.setattr("jaxlsq._tables.keys.RUN_BLOCK", 1499)
    place = np.repeat([0, 1, 2, 3] if layout == "sorted" else [2, 0, 3, 2, 1, 0], 1500)
    place = rng.permutation(place) if layout == "shuffled" else place
    inner = np.arange(len(place)) // 50 % 2 == 1
    table = pa.table({"k": KEYS[kind].take(pa.array(place, mask=place == 3)), "flag": inner})
    columns = list(nw.from_native(load(table)).iter_columns())
    np.testing.assert_array_equal(code_keys(columns[:1]).codes, place)
    coded = code_keys(columns)
    np.testing.assert_array_equal(coded.codes, 2 * place + inner)
    assert distinct_keys(columns, coded)[1].to_list() == [False, True] * 4


def test_a_rare_key_far_down_is_found():
    keys = np.tile([0, 2], 200_000)
    keys[-1] = 1
    coded = code_keys([nw.from_native(pl.Series(keys), series_only=True)])
    assert keys[coded.examples].tolist() == [0, 1, 2]


def test_nan_and_null_are_one_key(load):
    table = pa.table({"k": [np.nan, None, 0.0, -0.0], "none": pa.nulls(4), "y": [1, 3, 5, 7]})
    result = regress(load(table), y="y", x=[], by=["k", "none"])
    close(result.tidy(), "estimate", [6, 2])
    assert values(result.tidy(), "k") == [0, None]


def test_categories_keep_their_order_and_unused_ones_make_no_group():
    keys, order = ["high", "low", "high"], ["unused", "low", "high"]
    ranked = pd.DataFrame({"k": pd.Categorical(keys, order, ordered=True), "y": [3, 1, 5]})
    for data in (ranked, pa.table(ranked), pl.DataFrame({"k": pl.Series(keys, dtype=pl.Enum(order)), "y": [3, 1, 5]})):
        tidy = regress(data, y="y", x=[], by="k").tidy()
        assert values(tidy, "k") == ["low", "high"] and nw.from_native(tidy).schema["k"] != nw.String
        close(tidy, "estimate", [1, 4])


def test_keys_match_across_types():
    result = regress(pl.DataFrame({"d": DAYS[:2], "n": [2**53, 1], "y": [1, 2]}), y="y", x=[], by=["d", "n"])
    close(result.predict(pd.DataFrame({"d": MIDNIGHTS[1::-1], "n": [1.0, np.nan]})), None, [2, None])
    close(result.predict(pa.table({"d": DAYS[:1] * 2, "n": [2**53 + 1, 2**53]})), None, [None, 1])


@pytest.mark.parametrize(
    ("x", "origin", "unit"),
    [
        (pa.array([*range(5), None], pa.int8()), 0, 1),
        (pa.array([*D_X, None], pa.float32()), 0, 1),
        (pa.array([*(Decimal(value) / 4 for value in range(5)), None]), 0, 0.25),
        (pa.array([*DAYS, None]), FIRST_DAY, 1),
        (pa.array([*MIDNIGHTS, None], pa.timestamp("s")), FIRST_DAY, 1),
        (pa.array([*MIDNIGHTS, None], pa.timestamp("ns", "America/New_York")), FIRST_DAY, 1),
        (pa.array([*(dt.timedelta(hours=hour) for hour in range(5)), None]), 0, 1 / 24),
        (pa.array([*(dt.time(hour) for hour in range(5)), None]), 0, 1 / 24),
    ],
    ids=lambda value: str(getattr(value, "type", "")),
)
def test_numbers_of_every_type(load, x, origin, unit):
    result = regress(load(pa.table({"x": x, "y": [*D_Y, 100]})), y="y", x="x")
    close(result.tidy(), "estimate", [1.4 - 0.8 * origin, 0.8 / unit])
    assert values(result.glance(), "dropped") == [1]


def test_booleans_and_nan_beside_null(load):
    table = pa.table({"x": [False, False, True, True, None, True, True], "y": [1, 3, 6, 8, 0, None, np.nan]})
    close(regress(load(table), y="y", x="x").tidy(), "estimate", [2, 5])


def test_large_integers_are_not_rounded():
    x = [2**62 + step for step in range(5)] + [None]
    for data in (pl.DataFrame({"x": x, "y": [*D_Y, 0.0]}), pd.DataFrame({"x": pd.array(x, "Int64"), "y": [*D_Y, 0]})):
        np.testing.assert_allclose(regress(data, y="y", x="x").fit.coef, [0.8])
        np.testing.assert_allclose(regress(data, "y ~ x + I(x > 0)").fit.coef, [0.8, np.nan])


def test_a_column_of_nulls_leaves_too_few_rows(load):
    result = regress(load(pa.table({"x": pa.nulls(5), "y": D_Y})), y="y", x="x")
    assert values(result.glance(), "status") == ["TOO_FEW_ROWS"]


def test_numbers_stored_as_text_are_named(load):
    data = load(pa.table({"price": [None, "1,200", "3.5", "n/a"], "y": [1, 2, 3, 4]}))
    for options in ({"y": "y", "x": "price"}, {"formula": "y ~ price"}, {"formula": "y ~ log(price)"}):
        with pytest.raises(TypeError, match="'price' holds text, such as '1,200'"):
            regress(data, **options)


def test_one_stray_word_among_numbers_is_named():
    with pytest.raises(TypeError, match="'x' holds text, such as 'n/a'"):
        regress(pd.DataFrame({"x": [1, 2.5, "n/a"], "y": [1, 2, 3]}), y="y", x="x")


def test_the_word_that_made_a_column_text_is_named(load):
    with pytest.raises(TypeError, match="'x' holds text, such as 'n/a'"):
        regress(load(pa.table({"x": ["1", "-2.5e3", "n/a"], "y": [1, 2, 3]})), y="y", x="x")


def test_periods_count_from_their_start():
    close(regress(pd.DataFrame({"x": pd.PeriodIndex(DAYS, freq="D"), "y": D_Y}), y="y", x="x").tidy(), "estimate",
          [1.4 - 0.8 * FIRST_DAY, 0.8])  # fmt: skip


@pytest.mark.parametrize(
    "keys",
    [
        pa.array(["b", "a", "b"], pa.string_view()),
        pa.DictionaryArray.from_arrays([0, 1, 0], pa.array(["b", "a"], pa.string_view())),
        pa.RunEndEncodedArray.from_arrays([1, 2, 3], ["b", "a", "b"]),
        pa.array([b"b" * 16, b"a" * 16, b"b" * 16], pa.uuid()),
    ],
    ids=lambda keys: str(keys.type),
)
def test_every_layout_of_pyarrow_is_a_key(keys):
    table = pa.table({"k": keys, "y": [3, 1, 5]})
    for data in (table, table.to_batches(2)):
        result = regress(data, y="y", x=[], by="k")
        close(result.tidy(), "estimate", [1, 4])
        close(result.predict(table), None, [4, 1, 4])


def test_columns_that_share_a_name_are_never_confused():
    columns, labels = [D_X, D_Y, -D_X, 2 * D_X], ["x", "y", "z", "z"]
    for data in (pa.table(columns, labels), pd.DataFrame(np.transpose(columns), columns=labels)):
        close(regress(data, y="y", x="x").augment(), "z (2)", 2 * D_X)
        close(regress(data, y="y", x="z (2)").tidy(), "estimate", [1.4, 0.4])
        with pytest.raises(ValueError, match=r"no column 'z'.*'z \(1\)'"):
            regress(data, y="y", x="z")


def test_a_name_that_only_looks_the_same_is_spelt_out():
    with pytest.raises(ValueError, match=r"did you mean 'e\\u0301'"):
        regress(pl.DataFrame({"e\u0301": D_X, "y": D_Y}), y="y", x="\xe9")


@pytest.mark.parametrize("model", [{"y": "y", "x": "x"}, {"formula": "y ~ x"}, {"formula": "y ~ I(2 * x)"}])
def test_dates_never_stand_in_for_numbers(model):
    years, dates = (pl.DataFrame({"x": x, "y": D_Y}) for x in (2020 + D_X, DAYS))
    with pytest.raises(TypeError, match="'x' holds dates here but numbers elsewhere"):
        regress(years, **model).predict(dates)
    with pytest.raises(TypeError, match="'x' holds numbers here but dates elsewhere"):
        regress([dates, years], **model)
    close(regress(dates, **model).predict(pl.DataFrame({"x": [np.nan]})), None, [None])


def test_a_null_in_several_integer_responses_is_dropped(load):
    y = pa.array([*D_Y.astype(int), None])
    data = load(pa.table({"x": range(6), "a": y, "b": y}))
    for result in (regress(data, y=["a", "b"], x="x"), regress([data[:2], data[2:]], y=["a", "b"], x="x")):
        close(result.tidy(), "estimate", [1.4, 0.8] * 2)


@pytest.mark.parametrize("formula", ["a + b ~ center(x)", "a + b ~ C(x)"])
def test_a_null_inside_a_term_drops_the_row_for_several_responses(load, formula):
    data = load(pa.table({"x": [0, 0, 2, 2, None], "a": [1, 3, 5, 7, 99], "b": [1, 3, 5, 7, 99]}))
    close(regress(data, formula).glance(), "sse", [4, 4])


def test_responses_of_unlike_types_stay_exact(load):
    table = pa.table({"x": [*D_X, 5], "long": [2**60 + int(y) for y in (*D_Y, 0)], "gappy": [*D_Y, None]})
    result = regress(load(table), y=["long", "gappy"], x="x")
    np.testing.assert_allclose(result.fit.coef, [[1 / 35], [0.8]])


@pytest.mark.parametrize("digits", [0, 12])
def test_long_decimals_keep_their_last_digit(load, digits):
    x = pa.array([Decimal(2**60 + 2**40 * step).scaleb(-digits) for step in range(5)] + [None])
    result = regress(load(pa.table({"x": x, "y": [*D_Y, 0]})), y="y", x="x")
    np.testing.assert_allclose(result.fit.coef, [0.8 * 10**digits / 2**40], rtol=1e-12)


@pytest.mark.skipif(not hasattr(pl, "Int128"), reason="this Polars has no such type")
def test_128_bit_integers_are_exact_or_refused():
    def slope(origin):
        x = pl.Series([origin + 1000 * step for step in range(5)] + [None], dtype=pl.Int128)
        return regress(pl.DataFrame({"x": x, "y": [*D_Y, 0.0]}), y="y", x="x").fit.coef

    np.testing.assert_allclose(slope(2**60), [0.8e-3], rtol=1e-13)
    with pytest.raises(ValueError, match=r"'x' holds numbers near 1.27e\+30 .* subtract"):
        slope(2**100)


@pytest.mark.parametrize("library", ["pyarrow", "polars", "pandas-arrow"])
@pytest.mark.parametrize("kind", [pa.time64("ns"), pa.duration("ns")], ids=str)
def test_times_a_nanosecond_apart(library, kind):
    noon = 43_200 * 10**9
    data = LIBRARIES[library](pa.table({"t": pa.array([*range(noon, noon + 5), None], kind), "y": [*D_Y, 0]}))
    np.testing.assert_allclose(regress(data, y="y", x="t").fit.coef, [0.8 * 2 * noon], rtol=1e-11)
    close(regress(data, y="y", x=[], by="t").predict(data), None, [*D_Y, 0])


RARE_KEYS = {
    "float16": pa.array(np.float16([2, 1, 2])),
    "decimal": pa.array([Decimal(2), Decimal(1), Decimal(2)]),
    "decimal256": pa.array([Decimal(2), Decimal(1), Decimal(2)], pa.decimal256(50, 2)),
    "string_view": pa.array(["2020-02", "2020-01", "2020-02"], pa.string_view()),
    "dates in a dictionary": pa.array([DAYS[1], DAYS[0], DAYS[1]]).dictionary_encode(),
    "text in a dictionary": pa.array(["2020-02", "2020-01", "2020-02"]).dictionary_encode(),
} | ({"decimal32": pa.array([2, 1, 2], pa.decimal32(3))} if hasattr(pa, "decimal32") else {})


@pytest.mark.parametrize("library", ["pyarrow", "pandas-arrow"])
@pytest.mark.parametrize("kind", RARE_KEYS)
def test_rare_types_group_and_order(library, kind):
    data = LIBRARIES[library](pa.table({"k": RARE_KEYS[kind], "y": [3, 1, 5]}))
    grouped = regress(data, y="y", x=[], by="k")
    close(grouped.tidy(), "estimate", [1, 4])
    close(grouped.predict(data), None, [4, 1, 4])
    assert None not in values(grouped.glance(), "k")
    close(regress(data, y="y", x=[], order_by="k", window=1).tidy(), "estimate", [1, 3, 5])


def test_an_old_polars_is_refused(monkeypatch):
    monkeypatch.setattr(pl, "__version__", "1.0.0")
    with pytest.raises(ImportError, match=r"needs Polars 1\.1"):
        regress(pl.DataFrame({"y": D_Y}), y="y", x=[])


def test_a_key_of_polars_objects_is_refused():
    table = pl.DataFrame({"x": [0, 1], "y": [1, 2], "key": pl.Series([object(), object()], dtype=pl.Object)})
    with pytest.raises(TypeError, match="'key' holds Python objects"):
        regress(table, y="y", x="x", by="key")
