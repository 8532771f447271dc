"""Numbers too small for their type give a right fit, or one that is not OK."""

import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose

from jaxlsq import fit, fit_rolling, moments, regress
from tests.problems import plain_params

pytestmark = pytest.mark.optimised

ROUTES = {
    "fit": lambda X, y, w: fit(X, y, weights=w),
    "moments": lambda X, y, w: moments(X, y, weights=w).solve(),
    "windows": lambda X, y, w: fit_rolling(X, y, weights=w)[:, -1],
}


@pytest.mark.slow
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("x_type", "y_type"), [("f8", "f8"), ("f4", "f4"), ("f8", "f4"), ("f4", "f8")])
def test_subnormal_data(route, x_type, y_type, rng):
    x, y, w = rng.normal(size=30), rng.normal(size=30), rng.uniform(0.1, 3, 30)
    tiny_x, tiny_y = (float(np.finfo(kind).tiny) for kind in (x_type, y_type))
    sparse = y * (np.arange(30) % 7 == 2)
    members = [(x, y, w), (x * tiny_x, y * 1e-20, w), (x, y, w * tiny_y)]
    members += [(x * 1e-9, values * tiny_y * scale, w) for values in (y, sparse) for scale in (1e-3, 1)]
    X, Y, W = (np.array(part).astype(kind) for part, kind in zip(zip(*members), (x_type, y_type, y_type)))
    result = ROUTES[route](X[..., None], Y, W)
    assert result.ok[0]
    for i in np.flatnonzero(result.ok):
        x, y, w = (part[i].astype(float) for part in (X, Y, W))
        size_x, size_y = np.abs(x).max(), np.abs(y).max()
        expected = plain_params(x / size_x, y / size_y, w / w.max()) * [size_y, size_y / size_x]
        assert_allclose(result.params[i], expected, rtol=1e-6, err_msg=str(i))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_subnormal_targets_of_a_wide_ridge(dtype, rng):
    y = rng.normal(size=(2, 5)) * [[1], [float(np.finfo(dtype).tiny) / 100]]
    assert fit(rng.normal(size=(1, 5, 9)).astype(dtype), y.astype(dtype), ridge=1.0).ok.tolist() == [True, False]


def test_p_values_of_float32_data_reach_far_into_the_tail(rng):
    pd = pytest.importorskip("pandas")
    x = rng.normal(size=2000).astype("f4")
    y = (0.4 * x + rng.normal(size=2000)).astype("f4")
    result, expected = fit(x, y), scipy.stats.linregress(x.astype(float), y.astype(float)).pvalue
    table = regress(pd.DataFrame({"x": x, "y": y}), y="y", x="x").tidy()
    assert 0 < expected < 1e-50
    found = result.pvalues[1], result.f_test().pvalue, result.contrast([0, 1]).pvalue, table["p_value"][1]
    assert_allclose(found, expected, rtol=1e-3)
