"""What a reader sees."""

import jax
import numpy as np
import pandas as pd
import pytest

from jaxlsq import Cluster, fit, regress
from tests.oracle import D_X, D_Y
from tests.tables.helpers import panel

GOODNESS = """\
R² 0.64, adjusted 0.52; residual standard deviation 1.095 on 3 degrees of freedom
F(1, 3) = 5.333, p = 0.1041"""


def test_one_fit_shows_its_errors_and_goodness():
    expected = f"""\
Fit(float64: OK, 5 rows)
     term  params  stderr  tvalues  pvalues
Intercept     1.4  0.8485     1.65   0.1975
       x0     0.8  0.3464    2.309   0.1041
{GOODNESS}"""
    assert repr(fit(D_X, D_Y)) == expected
    assert repr(fit(jax.numpy.asarray(D_X), D_Y)) == expected.replace("64:", "32:")
    result = regress(pd.DataFrame({"x": D_X, "y": D_Y}), "y ~ x")
    assert repr(result).endswith(GOODNESS) and "F(1, 3) = 5.333" in result._repr_html_()
    assert "stderr" not in repr(fit(D_X, D_Y, ridge=1.0)) and "R²" in repr(fit(D_X, D_Y, ridge=1.0))


def test_the_header_has_the_formula_and_the_clusters(rng):
    table = panel(rng).assign(c=lambda rows: rows.t % 7)
    text = repr(regress(table, "y ~ a * C(s) | g", controls="b", cov=Cluster("g", "c")))
    assert text.startswith("Regression: y ~ a * C(s) | g, controlling for b\n")
    assert "errors clustered by g (5 clusters) and c (7 clusters)" in text and ", within 0." in text
    sizes = table.groupby("s").t.nunique()
    assert f"by t ({sizes.min()} to {sizes.max()} clusters)" in repr(regress(table, "y ~ a", by="s", cov=Cluster("t")))


@pytest.mark.slow
def test_aliased_terms_are_named_and_dates_have_no_midnight(rng):
    table = panel(rng).assign(day=lambda rows: pd.Timestamp("2024-02-28") + pd.to_timedelta(rows.t % 2, "D"))
    table["twice"] = np.where(table.t % 2, 2 * table.a, table.b)
    text = repr(regress(table, "y ~ a + twice", by="day"))
    assert "Aliased, so left out: twice in 1" in text and "2024-02-29 " in text and "00:00" not in text
    assert "Aliased, so left out: twice\n" in repr(
        fit(table[table.t % 2 == 1][["a", "twice"]], table.y[table.t % 2 == 1])
    )


def test_tests_print_as_tables():
    assert (
        repr(fit(D_X, D_Y).f_test())
        == "FTest\nstatistic  pvalue  df_num  df_denom\n    5.333  0.1041       1         3"
    )
    lines = repr(fit(D_X, np.tile(D_Y, (30, 1)).T[:, :], multi_target=True).contrast([0, 1])).splitlines()
    assert lines[1].split() == ["estimate", "stderr", "tvalue", "pvalue"]
    assert lines[3].split() == ["1", "0.8", "0.3464", "2.309", "0.1041"] and lines[-1] == "… 10 more"


def test_many_invalid_fits_suggest_dropping(rng):
    X, y = rng.normal(size=(30, 9, 1)), rng.normal(size=(30, 9))
    y[0, 0] = np.nan
    assert 'missing="drop"' not in repr(fit(X, y))
    y[:10, 0] = np.nan
    assert 'missing="drop"' in repr(fit(X, y))
