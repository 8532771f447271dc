"""Every example runs, and finds what its data was made to hold."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(name, *needs):
    for module in needs:
        pytest.importorskip(module)
    return SimpleNamespace(**runpy.run_path(str(EXAMPLES / f"{name}.py")))


def test_every_example_has_a_test():
    assert {f"test_{path.stem}" for path in EXAMPLES.glob("*.py")} <= set(globals())


def test_flights():
    example = run("flights", "pandas")
    assert len(example.flights) == 336_776
    assert len(example.aircraft) == sum(example.statuses.values()) == 4043
    assert np.nanmax(example.gradient) < 1e-10

    usable = example.known.dropna().groupby("tailnum")
    assert example.statuses["TOO_FEW_ROWS"] == 4043 - usable.ngroups
    assert example.statuses["RANK_DEFICIENT"] >= (usable["distance"].nunique() == 1).sum() > 400
    assert example.statuses["OK"] > 3400
    for tailnum, estimates in example.busiest.groupby("tailnum"):
        rows = usable.get_group(tailnum)
        expected = np.linalg.lstsq(np.c_[np.ones(len(rows)), rows[example.x]], rows["arr_delay"])[0]
        np.testing.assert_allclose(estimates["estimate"], expected, rtol=1e-9)


@pytest.mark.slow
def test_ridge_head():
    losses = run("ridge_head", "optax").losses
    assert losses[-1] < losses[0] / 10


@pytest.mark.slow
def test_variable_projection():
    np.testing.assert_allclose(run("variable_projection").rates, [0.4, 2.5], rtol=5e-3)


@pytest.mark.slow
def test_fama_macbeth():
    example = run("fama_macbeth")
    deviations = example.slopes - example.slopes.mean(0)
    lagged = sum((1 - lag / 7) * (deviations[lag:] * deviations[:-lag]).sum(0) for lag in range(1, 7))
    newey_west = np.sqrt((deviations**2).sum(0) + 2 * lagged) / len(deviations)
    np.testing.assert_allclose(example.premia.stderr[:, 0], newey_west, rtol=1e-9)
    assert np.all(np.abs(example.premia.intercept - [0.4, 0.7, 0]) < 3 * newey_west)


def test_many_responses():
    example = run("many_responses")
    real = example.found < example.CHANGED
    assert real.sum() > 0.95 * example.CHANGED
    assert real.mean() > 0.9


@pytest.mark.slow
def test_rolling_betas():
    example = run("rolling_betas")
    for day in (example.DAYS // 2 - 1, example.DAYS - 1):
        standardised = (example.market_beta[:, day] - example.true_betas[:, day, 0]) / example.market_error[:, day]
        assert 0.7 < np.sqrt(np.mean(standardised**2)) < 1.3
    assert np.nanstd(example.hedged) == pytest.approx(0.01, rel=0.05)


@pytest.mark.slow
def test_parquet_on_dask():
    example = run("parquet_on_dask", "distributed", "pyarrow")
    np.testing.assert_allclose(example.main()["estimate"], example.TRUE_ELASTICITY, atol=0.07)


@pytest.mark.slow
def test_two_way_panel():
    example = run("two_way_panel", "pandas", "formulaic")
    assert example.result.fit.ok and example.result.fit.tvalues[0] > 2  # rain delays flights
    assert str(example.result.effects("day").nlargest(1, "effect").day.iloc[0].date()) == "2013-03-08"  # a snowstorm
    assert (example.result.fit.stderr > 2 * example.classical.fit.stderr).all()


@pytest.mark.slow
def test_association_scan():
    example = run("association_scan")
    assert example.hits.tolist() == example.CAUSAL
    assert (example.naive.pvalues[:, 1] < 1e-6).sum() > 100
    assert (example.scan.pvalues < 0.05).mean() == pytest.approx(0.05, abs=0.005)
