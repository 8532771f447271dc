"""To `HAC`, the rows that share a value of `order_by` are one period."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

from jaxlsq import HAC, regress
from tests.tables.helpers import close, convert, panel


def test_petersen(reference_data, make):
    table = pd.read_csv(reference_data / "real" / "PetersenCL.csv")
    result = regress(convert(table, make), "y ~ x", cov=HAC(3), order_by="year")
    close(result.tidy(), "std_error", [0.021784, 0.025030], rtol=3e-5)


def test_driscoll_kraay_whatever_the_order_of_a_periods_rows(rng):
    table = panel(rng).assign(year=lambda table: table["t"] % 12)
    expected = sm.OLS(table["y"], sm.add_constant(table["a"])).fit(
        cov_type="hac-groupsum", cov_kwds={"time": table["year"].to_numpy(), "maxlags": 2, "use_correction": False}
    )
    for rows in (table, table.sort_values("y")):
        np.testing.assert_allclose(regress(rows, y="y", x="a", cov=HAC(2), order_by="year").fit.stderr, expected.bse)


@pytest.mark.slow
@pytest.mark.parametrize("lags", [0, 3, 100])
def test_a_long_panel_is_read_by_stretches_of_whole_periods(rng, engine, lags):
    table = pd.DataFrame({"t": rng.integers(0, 60, 900), "x": rng.normal(size=900), "y": rng.normal(size=900)})
    table.loc[(table.t == 20) | (rng.random(900) < 0.1), "y"] = np.nan
    whole = regress(table, y="y", x="x", cov=HAC(lags), order_by="t").fit
    engine.use(block=2048)
    by_stretches = regress(table, y="y", x="x", cov=HAC(lags), order_by="t").fit
    np.testing.assert_allclose([by_stretches.stderr, by_stretches.pvalues], [whole.stderr, whole.pvalues], 1e-10)
