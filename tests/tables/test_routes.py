"""Every route from a table with gaps to its fits gives what NumPy gives on each group's complete rows."""

import datetime as dt
import itertools
from decimal import Decimal
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxlsq import HAC, Cluster, regress
from tests.tables.helpers import LIBRARIES, values

# One size, so that the examples share their compiled kernels.
ROWS, GROUPS, WINDOW = 48, 2, 12
# Each stores small whole numbers, or None, so that they are read back as the same numbers.
PLAIN = {
    "float64": lambda ns: pa.array(ns, pa.float64()),
    "float32": lambda ns: pa.array(ns, pa.float32()),
    "nan": lambda ns: pa.array([np.nan if n is None else float(n) for n in ns]),
    "int64": lambda ns: pa.array(ns, pa.int64()),
    "uint8": lambda ns: pa.array(ns, pa.uint8()),
    "decimal": lambda ns: pa.array([None if n is None else Decimal(n) for n in ns], pa.decimal128(5, 1)),
}
TIMES = {
    "date": lambda ns: pa.array(ns, pa.date32()),
    "zoned": lambda ns: pa.array([n and n * 86_400_000 for n in ns], pa.timestamp("ms", "Asia/Tokyo")),
}
NUMBERS = PLAIN | TIMES | {"duration": lambda ns: pa.array([n and dt.timedelta(n) for n in ns], pa.duration("us"))}
LABELS = NUMBERS | {
    "text": lambda ns: pa.array([None if n is None else f"{2000 + n}-01" for n in ns], pa.string()),
    "category": lambda ns: LABELS["text"](ns).dictionary_encode(),
}
TYPES = {"g": LABELS, "label": LABELS, "x": NUMBERS, "w": PLAIN, "y": NUMBERS, "z": NUMBERS}


class Table(NamedTuple):
    numbers: dict[str, np.ndarray]  # floats, with NaN for the gaps
    arrow: pa.Table


@st.composite
def tables(draw):
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    ranges = {"g": GROUPS, "label": 9, "w": 9}
    numbers, columns = {"u": rng.normal(size=ROWS)}, {}
    for name, types in TYPES.items():
        gaps = draw(st.sets(st.integers(0, ROWS - 1), min_size=draw(st.integers(0, 1)), max_size=4))
        cells = [
            None if row in gaps else n for row, n in enumerate(rng.integers(ranges.get(name, 99), size=ROWS).tolist())
        ]
        numbers[name], columns[name] = np.array(cells, float), types[draw(st.sampled_from(list(types)))](cells)
    return Table(numbers, pa.table(columns | {"u": numbers["u"]}))


def examples(count):
    return settings(max_examples=count, derandomize=True, database=None, deadline=None)


def groups_of(numbers):
    """Flags for the rows of each group, in the order of the keys, with the missing key last."""
    return [np.isnan(numbers["g"]) if np.isnan(key) else numbers["g"] == key for key in np.unique(numbers["g"])]


def complete(numbers, *names):
    return (numbers["w"] > 0) & ~np.isnan([numbers[name] for name in names]).any(0)


def plain_fit(numbers, rows, response, meat=None):
    """nobs, the estimates and their errors. What these rows do not determine is NaN, and is not compared."""
    root = np.sqrt(numbers["w"][rows])
    A, y = (
        root[:, None] * np.c_[np.ones(len(root)), numbers["x"][rows], numbers["u"][rows]],
        root * numbers[response][rows],
    )
    if len(y) < 6:
        return [len(y), *[np.nan] * 6]
    params, bread = np.linalg.lstsq(A, y)[0], np.linalg.inv(A.T @ A)
    r = y - A @ params
    cov = (
        bread * (r @ r) / (len(y) - 3) if meat is None else bread @ meat(A * r[:, None], numbers["label"][rows]) @ bread
    )
    return [len(y), *params, *np.sqrt(np.diag(cov))]


def cluster_meat(scores, labels):
    totals = np.array([scores[labels == label].sum(0) for label in np.unique(labels)])
    return totals.T @ totals * len(totals) / (len(totals) - 1) * (len(scores) - 1) / (len(scores) - 3)


def period_meat(scores, labels):
    totals = np.array([scores[labels == label].sum(0) for label in np.unique(labels)])
    lagged = totals[1:].T @ totals[:-1]
    return totals.T @ totals + (lagged + lagged.T) / 2


def assert_agree(call, expected):
    """`call(response or responses)` against `expected` (fits, responses, 7), together and one at a time."""
    expected = np.array(expected)
    for responses, wanted in ((["y", "z"], expected), ("y", expected[:, 0]), ("z", expected[:, 1])):
        result = call(responses)
        tidy, wanted = result.tidy(), wanted.reshape(-1, 7)
        columns = [values(result.glance(), "nobs"), values(tidy, "estimate"), values(tidy, "std_error")]
        found = np.hstack([np.array(column, float).reshape(len(wanted), -1) for column in columns])
        np.testing.assert_allclose(found[~np.isnan(wanted)], wanted[~np.isnan(wanted)], rtol=1e-7, atol=1e-9)


MODEL = {"x": ["x", "u"], "by": "g", "weights": "w"}
any_library = st.sampled_from(list(LIBRARIES)).map(LIBRARIES.get)


@pytest.mark.slow
@examples(12)
@given(tables(), st.lists(st.integers(0, ROWS), min_size=2, max_size=2))
def test_frames_and_streams_of_every_library(table, cuts):
    numbers, bounds = table.numbers, [0, *sorted(cuts), ROWS]
    fits = [[plain_fit(numbers, rows & complete(numbers, "x", y), y) for y in "yz"] for rows in groups_of(numbers)]
    for load in LIBRARIES.values():
        # Each batch is converted alone, so that pandas gives one with a gap another type than one without.
        batches = [load(table.arrow[start:stop]) for start, stop in itertools.pairwise(bounds)]
        for data in (load(table.arrow), batches):
            assert_agree(lambda y, data=data: regress(data, y=y, **MODEL), fits)


@pytest.mark.slow
@examples(20)
@given(tables(), any_library, st.booleans())
def test_clusters_and_periods(table, load, clustered):
    numbers, meat = table.numbers, cluster_meat if clustered else period_meat
    options = {"cov": Cluster("label")} if clustered else {"cov": HAC(1), "order_by": "label"}
    fits = [
        [plain_fit(numbers, rows & complete(numbers, "x", "label", y), y, meat) for y in "yz"]
        for rows in groups_of(numbers)
    ]
    assert_agree(lambda y: regress(load(table.arrow), y=y, **MODEL, **options), fits)


@pytest.mark.slow
@examples(20)
@given(tables(), any_library)
def test_windows(table, load):
    numbers, fits = table.numbers, []
    for flags in groups_of(numbers):
        rows = np.flatnonzero(flags & ~np.isnan(numbers["label"]))
        rows = rows[np.argsort(numbers["label"][rows], stable=True)]
        for window in (rows[max(end - WINDOW, 0) : end] for end in range(1, len(rows) + 1)):
            fits.append([plain_fit(numbers, window[complete(numbers, "x", y)[window]], y) for y in "yz"])
    assert_agree(lambda y: regress(load(table.arrow), y=y, **MODEL, order_by="label", window=WINDOW, min_obs=3), fits)


@pytest.mark.slow
@examples(20)
@given(tables(), any_library, st.booleans())
def test_formulas(table, load, as_stream):
    numbers, data = table.numbers, load(table.arrow)
    fits = [[plain_fit(numbers, rows & complete(numbers, "x", y), y) for y in "yz"] for rows in groups_of(numbers)]
    data = [data[:20], data[20:]] if as_stream else data
    assert_agree(lambda y: regress(data, f"{' + '.join(y)} ~ I(x + 0) + u", by="g", weights="w"), fits)
