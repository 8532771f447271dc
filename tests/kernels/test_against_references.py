"""Each kernel, as the CPU and as an accelerator has it, against plain NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxlsq._input.types import FLOAT64, Model, Rows
from jaxlsq._kernels.interface import across_fits, inner
from jaxlsq._kernels.plan import CPU, GPU
from jaxlsq._layouts.ordering import Segments
from jaxlsq._layouts.source import Choice, Source
from jaxlsq._layouts.tiled import InPlace
from jaxlsq._solve.cholesky import factorise

pytestmark = pytest.mark.usefixtures("float64")
PLANS = pytest.mark.parametrize("plan", [CPU._replace(cores=1), GPU], ids=["cpu", "accelerator"])
# Fits that are empty, end within a run, and span several stretches. The last one ends with the array.
COUNTS = np.array([0, 1, 16, 1100, 0, 37, 5])


def model_for(plan, **options):
    return plan.settle(Model(True, False, FLOAT64, None, (0.0,))._replace(**options))


@pytest.mark.slow
@PLANS
@pytest.mark.parametrize(
    ("p", "k", "dtype", "weighted", "drop"),
    [(0, 1, "f8", False, False), (3, 1, "f4", True, True), (6, 2, "f8", False, True), (270, 1, "f8", True, True)],
)
def test_products(plan, p, k, dtype, weighted, drop, rng):
    n, ends = COUNTS.sum(), np.cumsum(COUNTS)
    data = (rng.normal(size=(n, p + k)) + 1000).astype(dtype)
    weights = (rng.random(n) * (rng.random(n) < 0.9)).astype(dtype) if weighted else None
    if drop:  # the rows that the centre is first taken from too
        data[[17, 567, 1116, *range(20, n, 9)], rng.integers(p + k)] = np.nan

    @jax.jit
    def products(X, y, weights, start, count):
        source = Source(Rows((X,), (y,), weights), Segments(start, count), (), 64, False, plan)
        layout = source.layout(Choice(jnp.int32(0), len(COUNTS), jnp.int32(0), k), 1 << 16)
        assert isinstance(layout, InPlace) == plan.serial
        return layout.products(None, model_for(plan, drop=drop))

    found = products(data[:, :p], data[:, p:], weights, *np.int32([ends - COUNTS, COUNTS]))
    for fit, rows in enumerate(np.split(np.arange(n), ends[:-1])):
        sums, w = jax.tree.map(lambda leaf, fit=fit: leaf[fit], found), np.ones(n) if weights is None else weights
        rows = rows[(w[rows] > 0) & ~np.isnan(data[rows]).any(1)]
        z, w = data[rows] - np.asarray(sums.centre), w[rows].astype(float)
        assert sums.count == len(rows) and (np.abs(z) < 10).all()
        expected = w.sum(), w @ z, (z.T * w @ z)[:p], w @ z[:, p:] ** 2
        for actual, wanted in zip((sums.weight, sums.first, sums.second, sums.squares), expected):
            assert_allclose(actual, wanted, rtol=1e-12, atol=1e-11)


@PLANS
@pytest.mark.parametrize(("fits", "m"), [(300, 3), (70, 12), (18, 25), (2, 70), (1, 330)])
def test_factor_and_inner(plan, fits, m, rng):
    A = rng.normal(size=(fits, 2 * m, m))
    A[0, :, 1] = 3 * A[0, :, 0]
    gram, model = A.mT @ A, model_for(plan)

    def inverse(gram):
        factor = factorise(gram, 1e-15, jnp.full_like(gram[0], 1e-5), m, model)
        T = factor.inverse.swapaxes(0, 1)
        return inner(T, T, model), factor.kept

    found, kept = jax.jit(lambda gram: across_fits(inverse, model, m - 1, 1, gram))(gram)
    assert np.flatnonzero(~np.asarray(kept)).tolist() == [1]
    for fit in {0, fits - 1}:
        used = np.ix_(*[np.asarray(kept[fit])] * 2)
        assert_allclose(np.asarray(found[fit])[used], np.linalg.inv(gram[fit][used]), atol=1e-12)
