import json
import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from jaxlsq import HAC, Cluster, fit, fit_groups
from tests.derivatives import check_gradient
from tests.inference.references import KINDS, cov_of, noisy, reference
from tests.oracle import D_X, D_Y


@pytest.mark.parametrize(
    ("cov", "error"),
    [
        ("HC0", 0.203961), ("HC1", 0.263312), ("HC2", 0.285857), ("HC3", 0.415270), (HAC(0), 0.203961),
        (HAC(1), 0.144222), (HAC(1, correction=True), 0.186190),
    ],
)  # fmt: skip
def test_five_points(cov, error):
    assert_allclose(fit(D_X + 1.7e12, D_Y, cov=cov).stderr[1], error, atol=1e-6)


def test_petersen(reference_data):
    data = pd.read_csv(reference_data / "real/PetersenCL.csv")
    published = json.loads((reference_data / "real/published.json").read_text())["PetersenCL"]
    kinds = {
        "pooled": "classical",
        "white": "HC1",
        "cluster_firm": Cluster(data.firm),
        "cluster_year": Cluster(data.year),
    }
    for name, cov in kinds.items():
        printed = published[f"{name}_se"]
        assert [f"{error:.{len(printed[0]) - 2}f}" for error in fit(data.x, data.y, cov=cov).stderr] == printed


@pytest.mark.parametrize("kind", ["classical", *KINDS])
def test_real_groups_against_statsmodels(reference_data, kind):
    """Cities are interleaved in time, and have gaps."""
    data = pd.read_csv(reference_data / "real/txhousing.csv").sort_values("date", kind="stable")
    X, y, codes = (
        data[["date", "listings"]].to_numpy() - [2008, 0],
        data["median"].to_numpy(),
        pd.factorize(data.city)[0],
    )
    years = data.year.to_numpy()
    result = fit_groups(X, y, codes, missing="drop", cov=cov_of(kind, years))
    stderr, limits = result.stderr, result.conf_int()
    for city in range(46):
        rows = codes == city
        expected = reference(X[rows], y[rows], None, kind, years[rows])
        assert_allclose(stderr[city], expected.bse, rtol=1e-9)
        assert_allclose(np.diff(limits[city]), np.diff(expected.conf_int()), rtol=1e-9)


@pytest.mark.parametrize("kind", ["HC2", "Cluster", "HAC corrected"])
@pytest.mark.parametrize("grouped", [False, True], ids=["stack", "groups"])
def test_targets_with_their_own_rows(rng, kind, grouped):
    X, y, w = noisy(rng, 2, 30, 2, targets=3)
    ids = rng.integers(7, size=(2, 30))
    w[ids == 3], X[ids == 3], y[:, 4:7, 1] = 0, np.nan, np.nan
    if grouped:
        flat = [array.swapaxes(0, 1).reshape(60, *array.shape[2:]) for array in (X, y, w, ids)]
        result = fit_groups(*flat[:2], np.arange(60) % 2, weights=flat[2], missing="drop", cov=cov_of(kind, flat[3]))
    else:
        result = fit(X, y, weights=w, missing="drop", cov=cov_of(kind, ids))
    for i, k in np.ndindex(2, 3):
        expected = reference(X[i], y[i, :, k], w[i], kind, ids[i])
        assert_allclose(result.cov[i, k], expected.cov_params(), rtol=1e-9)
        assert_allclose(result.pvalues[i, k], expected.pvalues, rtol=1e-9)


@pytest.mark.parametrize(("n", "p", "k"), [(10_000, 2, 1), (60, 9, 50)], ids=["long", "many targets"])
def test_more_than_a_block(engine, rng, n, p, k):
    engine.use(block=4096)
    X, y, _ = noisy(rng, n, p, targets=k)
    fit(X, y, intercept=False)
    plain = len(engine.host_blocks)
    stderr = fit(X, y, cov="HC3", intercept=False).stderr
    assert len(engine.host_blocks) - 2 * plain > 4  # the blocks that the covariance read
    for target in {0, k - 1}:
        assert_allclose(stderr[target], reference(X, y[:, target], kind="HC3", intercept=False).bse, rtol=1e-9)


def test_lags_beyond_the_rows():
    scores = (D_X - 2) / 10 * (D_Y - 1.4 - 0.8 * D_X)
    kernel = 1 - np.abs(D_X[:, None] - D_X) / 101
    assert_allclose(fit(D_X, D_Y, cov=HAC(100)).cov[1, 1], scores @ kernel @ scores, rtol=1e-10)


def test_what_has_no_robust_covariance():
    alone = np.array([0.1, 0.1, 0.1, 0.1, 0.7])
    assert np.isnan(fit(alone, D_Y, cov="HC3").stderr).all() and np.isfinite(fit(alone, D_Y, cov="HC1").stderr).all()
    assert np.isnan(fit(D_X, D_Y, cov=Cluster([4] * 5)).stderr).all()
    for cov in ("HC0", HAC(1), Cluster([0, 1])):
        assert np.isnan(fit([0, 1], [1, 3], cov=cov).stderr).all()
    for cov in ("HC0", HAC(1), Cluster([])):
        assert np.isnan(fit(D_X[:0], D_Y[:0], cov=cov).stderr).all()
        assert fit_groups(D_X[:0], D_Y[:0], [], cov=cov).pvalues.shape == (0, 2)


def test_any_labels_name_clusters():
    expected = fit(D_X, D_Y, cov=Cluster([0, 0, 1, 1, 2])).stderr
    pattern = np.array([0, 0, 1, 1, 2])
    for ids in (list("aabbc"), pattern << 40, -pattern / 3, pattern.astype("M8[D]"), pd.Series([1, 1, "1", "1", (2,)])):
        assert_allclose(fit(D_X, D_Y, cov=pickle.loads(pickle.dumps(Cluster(ids)))).stderr, expected)


@pytest.mark.parametrize(
    "ids",
    [
        [1, 1, 2, 2, np.nan], ["a", "a", "b", "b", np.nan], [1, 1, 2, 2, None], pd.array([*"aabb", None], "string"),
        np.ma.masked_equal([1, 1, 2, 2, 3], 3),
    ],
)  # fmt: skip
def test_a_missing_label_is_no_cluster(ids):
    with pytest.raises(ValueError, match="ids are missing"):
        fit(D_X, D_Y, cov=Cluster(ids))
    unused = fit(D_X, D_Y, weights=[1.0, 1, 1, 1, 0], cov=Cluster(ids))
    assert_allclose(unused.stderr, fit(D_X[:4], D_Y[:4], cov=Cluster(list("aabb"))).stderr)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"cov": "hc1"}, "'HC1'"),
        (lambda: {"cov": "HC1", "ridge": 1.0}, "ridge"),
        (lambda: {"cov": Cluster([1, 2])}, "one label per row"),
        (lambda: {"cov": Cluster("firm")}, "regress"),
        (lambda: {"cov": HAC(-1)}, "0 or more"),
        (lambda: {"cov": HAC(1.5)}, "integer"),
    ],
)
def test_bad_calls(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(D_X, D_Y, **options())


@pytest.mark.slow
def test_jit_and_vmap_under_strict_settings(rng):
    X, y = (array.astype(np.float32) for array in noisy(rng, 2, 30, 2)[:2])
    covs = [Cluster(rng.integers(6, size=30) << 40), HAC(2)]

    def errors(X, y, covs):
        return [fit(X + 2000, y, cov=cov).stderr for cov in ("HC3", *covs)]

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"), jax.debug_nans():
        traced = jax.jit(jax.vmap(errors, (0, 0, None)))(X, y, covs)
    assert_allclose(traced, errors(X, y, covs), rtol=1e-4)


@pytest.mark.slow
def test_gradients_are_right_beside_bad_groups(rng, float64):
    X, y, w = noisy(rng, 60, 1)
    codes, ids = np.r_[rng.permutation(56) % 2, 2, 3, 3, 3], rng.integers(6, size=60)
    X[0], w[0], y[-1] = np.nan, 0, np.nan

    def loss(X, y, w):
        covs = [cov_of(kind, ids) for kind in ("HC3", "Cluster", "HAC")]
        fits = [fit_groups(X, y, codes, num_groups=5, weights=w, cov=cov) for cov in covs]
        return sum(result.stderr[:2].sum() for result in fits) + fits[0].f_test().statistic[0]

    check_gradient(loss, X, y, w)
