"""A masked value is a NaN to every function, whatever lies under the mask."""

import jax
import numpy as np
import pytest

import jaxlsq
from jaxlsq import Cluster, fit
from tests.oracle import D_X, D_Y

ROWS = 12
GROUPS = np.arange(ROWS) % 2
DROP = {"missing": "drop"}
CALLS = {
    "fit": lambda X, y: fit(X, y, **DROP).params,
    "propagate": lambda X, y: fit(X, y).status,
    "groups": lambda X, y: jaxlsq.fit_groups(X, y, GROUPS, **DROP).params,
    "robust": lambda X, y: fit(X, y, cov="HC1", **DROP).stderr,
    "clustered": lambda X, y: fit(X, y, cov=Cluster(np.arange(ROWS) % 4), **DROP).stderr,
    "windows": lambda X, y: jaxlsq.fit_rolling(X, y, 6, min_obs=3, **DROP).params,
    "moments": lambda X, y: jaxlsq.moments(X, y, GROUPS, **DROP).solve().params,
    "ridge_cv": lambda X, y: jaxlsq.ridge_cv(X, y, [0.1, 10], **DROP).params,
    "traced": lambda X, y: jax.jit(lambda w: fit(X, y, weights=w, **DROP).params)(np.ones(ROWS)),
    "influence": lambda X, y: fit(X, y, **DROP).influence(X, y).loo_residuals,
    "sse": lambda X, y: jaxlsq.sse(np.ones((2, 2)), X, y, **DROP),
    "normal_equations": lambda X, y: jaxlsq.normal_equations(jaxlsq.design_matrix(X), y, multi_target=True)[1],
}


@pytest.mark.slow
@pytest.mark.parametrize("call", CALLS)
def test_masked_equals_nan(call, rng):
    X, y = np.ma.array(rng.integers(50, size=(ROWS, 1))), np.ma.array(rng.integers(50, size=(ROWS, 2)))
    X[1], y[4, 0], y[7, 1] = [np.ma.masked] * 3
    expected = CALLS[call](*(values.astype(float).filled(np.nan) for values in (X, y)))
    for given in ((X, y), (X.astype(object), y.astype(object)), (X, [list(row) for row in y])):
        np.testing.assert_allclose(CALLS[call](*given), expected, rtol=1e-5)


def test_masks_inside_nested_lists():
    y = np.ma.array([*D_Y, 99], mask=np.arange(6) == 5)
    np.testing.assert_allclose(fit(np.arange(6.0)[None, None, :, None], [[y]], **DROP).params, [[[1.4, 0.8]]])


def test_masked_codes_and_ids_in_a_list():
    x, y = [*D_X, 5], [*D_Y, 99]
    np.testing.assert_allclose(jaxlsq.fit_groups(x, y, list(np.ma.masked_equal([0] * 5 + [1], 1))).params, [[1.4, 0.8]])
    with pytest.raises(ValueError, match="cluster ids are missing"):
        fit(np.c_[x][None], [y], cov=Cluster([np.ma.masked_equal([0, 0, 1, 1, 2, 3], 3)]))
