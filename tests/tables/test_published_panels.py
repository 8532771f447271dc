"""Fixed effects and two-way errors beside published values and pyfixest."""

import numpy as np
import pandas as pd
import pytest

from jaxlsq import Cluster, regress


@pytest.mark.parametrize(
    ("factors", "expected"),
    [
        ("firm", [0.110124, 0.310065, 0.011857, 0.017355, 0.015194, 0.052752, 0.766758]),
        ("firm + year", [0.117716, 0.357916, 0.013751, 0.022719, 0.010824, 0.047848, 0.720145]),
    ],
)
def test_grunfeld(reference_data, factors, expected):
    table, formula = pd.read_csv(reference_data / "real/Grunfeld.csv"), f"inv ~ value + capital | {factors}"
    plain, clustered = regress(table, formula), regress(table, formula, cov=Cluster("firm"))
    found = [*plain.fit.params, *plain.fit.stderr, *clustered.fit.stderr, plain.glance().within_r2[0]]
    np.testing.assert_allclose(found, expected, atol=5e-7)


def test_petersen(reference_data):
    found = regress(pd.read_csv(reference_data / "real/PetersenCL.csv"), "y ~ x", cov=Cluster("firm", "year"))
    np.testing.assert_allclose(found.fit.stderr, [0.065064, 0.053558], atol=5e-7)
    assert found.fit.f_test().df_denom == 9


@pytest.mark.slow
@pytest.mark.parametrize("factors", ["firm", "firm + year"])
@pytest.mark.parametrize(
    "ways", [("firm",), ("state",), ("year",), ("other",), ("firm", "year"), ("state", "other")], ids=str
)
def test_clustered_errors_agree_with_pyfixest(rng, factors, ways):
    pyfixest = pytest.importorskip("pyfixest")
    firm, year, other = rng.integers(0, 150, 700), rng.integers(0, 12, 700), rng.integers(0, 30, 700)
    x, w = rng.normal(size=700) + np.sin(firm), rng.uniform(0.5, 2, 700)
    table = pd.DataFrame({"firm": firm, "year": year, "state": firm // 6, "other": other, "x": x, "w": w})
    table["y"] = x + np.cos(firm) + year + rng.normal(size=700)
    options = {"vcov": {"CRV1": "+".join(ways)}, "ssc": pyfixest.ssc(G_df="conventional"), "fixef_rm": "none"}
    expected = pyfixest.feols(f"y ~ x | {factors}", table, weights="w", **options)
    found = regress(table, f"y ~ x | {factors}", weights="w", cov=Cluster(*ways)).fit
    np.testing.assert_allclose(
        [found.params, found.stderr, found.pvalues], [expected.coef(), expected.se(), expected.pvalue()], 1e-6, 1e-14
    )
