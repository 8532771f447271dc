"""Derivatives, and the results as pytrees and pickles."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlsq import HAC, Cluster, fit, fit_groups
from tests.derivatives import check_gradient, check_two_orders
from tests.extras.explicit import assert_same, explicit, panel

pytestmark = pytest.mark.slow


def test_two_orders_of_derivatives_beside_a_bad_group(rng, float64):
    data, groups = panel(rng, 90, levels=(5, 3)), np.arange(90) % 3
    data.y[2], data.X[3, 0], data.weights[4] = np.inf, np.nan, 0
    extras = {"absorb": data.absorb}

    def outputs(point):
        X, y, weights = point
        found = fit_groups(X, y, groups, weights=weights, **extras, missing="drop")
        return found.coef, found.r2, found.within_r2, found.predict(X, groups, **extras)

    check_two_orders(outputs, (data.X, data.y, data.weights), tolerance=1e-6)


@pytest.mark.parametrize(("shared", "kind"), [(True, "two-way"), (False, "ridge"), (True, "HC3"), (False, "HAC")])
def test_the_gradient_with_every_option(rng, float64, shared, kind):
    data = panel(rng, 2, 60, levels=(5, 3))
    extras, Z, weights = jax.tree.map(
        lambda leaf: leaf[0] if shared else leaf, ({"absorb": data.absorb}, data.controls, data.weights)
    )
    cov = {"HAC": HAC(2), "two-way": Cluster(data.a, data.b), "ridge": "classical"}.get(kind, kind)

    def loss(X, y, Z, weights, ridge):
        options = {"ridge": ridge} if kind == "ridge" else {"cov": cov}
        found = fit(X, y, **extras, controls=Z, weights=weights, counts=data.counts[0] + 1, **options)
        errors = found.df_resid - found.nobs if kind == "ridge" else found.stderr
        return sum(
            (part**2).sum() for part in (found.coef, errors, found.adj_r2, found.predict(X, **extras, controls=Z) / 99)
        )

    check_gradient(loss, data.X, data.y, Z, weights, np.array(3.0))


def test_a_float32_gradient_with_traced_codes_under_vmap(rng):
    data = panel(rng, 3, 300, levels=(30, 8))

    def loss(y, X, factors):
        found = fit(X, y, absorb=factors)
        return found.coef[0] + found.effects(factors[1][:1], factor=1)[0]

    gradient = jax.jit(jax.vmap(jax.grad(loss)))(data.y.astype(np.float32), data.X.astype(np.float32), data.absorb)
    first, second = (codes[1, :, None] == np.unique(codes[1]) for codes in data.absorb)
    inverse = np.linalg.pinv(np.column_stack([data.X[1], second[:, 1:], first]))
    np.testing.assert_allclose(gradient[1], inverse[0] + second[0, 1:] @ inverse[2:9], atol=2e-6)


def test_a_result_survives_jit_indexing_export_and_pickle(rng, float64):
    data, groups = panel(rng, 200), rng.integers(0, 4, 200)
    extras = {"absorb": data.absorb, "controls": data.controls}
    found = fit_groups(data.X, data.y, groups, **extras, cov=Cluster(data.a, data.b))
    expected = found.predict(data.X, np.full(200, 2), **extras)

    def member(found, index, cov):
        return found[index], cov

    exported = jax.export.export(jax.jit(member))(found, 2, cov := Cluster(data.a, "year"))
    traced, same_cov = jax.export.deserialize(exported.serialize()).call(found, jnp.asarray(2), cov)
    assert pickle.loads(pickle.dumps(same_cov)).second == "year"
    for one in (traced, pickle.loads(pickle.dumps(found))[2], found[::-1][1], found[[2, 0]][0]):
        np.testing.assert_allclose(one.predict(data.X, **extras), expected, 1e-12)


def test_strict_promotion(rng):
    data = panel(rng, 2, 40)

    def run(X, y, factors, Z, counts):
        found = fit(X, y, absorb=factors, controls=Z, counts=counts, cov="HC3")
        return found.stderr.sum() + found.predict(X, absorb=factors, controls=Z).sum()

    arguments = data.X, data.y, tuple(codes[0] for codes in data.absorb), data.controls[0], data.counts[0]
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert jax.eval_shape(jax.grad(run), *arguments).shape == data.X.shape
        assert jax.eval_shape(run, data.X, data.y, data.absorb, data.controls, data.counts).shape == ()


def test_a_traced_scan_goes_in_steps_and_mends_what_its_sums_lose(rng, engine, float64):
    data = panel(rng, 64)
    X = rng.normal(size=(150, 64, 1))
    X[3], X[140, :, 0], X[80, 5] = 7, data.controls[:, 1] + 1e-4 * X[140, :, 0], np.nan
    engine.use(block=4096)

    def run(X, y):
        found = fit(X, y[None], controls=data.controls, weights=data.weights)
        return jnp.where(found.ok, found.coef[:, 0], 0).sum(), found

    def loss(X, y):
        return run(X, y)[0]

    found = jax.jit(jax.vmap(lambda y: run(jnp.asarray(X), y)[1]))(np.stack([data.y, -data.y]))[0]
    assert np.flatnonzero(found.status).tolist() == [3, 80]
    for member in (0, 140, 149):
        assert_same(found[member], explicit(X[member], data.y, data.weights, controls=data.controls), 1e-8)
    check_gradient(loss, np.delete(X, [3, 140], 0), data.y)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_it_lowers_for_accelerators(rng, platform):
    data = panel(rng, 2, 40)

    def run(X, y, factors, Z, counts):
        found = fit(X, y, absorb=factors, controls=Z, counts=counts, cov=Cluster(*factors))
        scan = fit(jnp.tile(X, (30_000, 1, 1)), y[:1], controls=Z)
        return found.stderr, found.r2, found.predict(X, absorb=factors, controls=Z), scan.coef

    arguments = data.X, data.y, tuple(codes[0] for codes in data.absorb), data.controls[0], data.counts[0]
    module = jax.export.export(jax.jit(run), platforms=[platform])(*jax.tree.map(jnp.asarray, arguments)).mlir_module()
    assert "callback" not in module and ("f64" in module) == (platform == "cuda")


@pytest.mark.parametrize("traced", ["X", "y"])
def test_a_scan_that_closes_over_float64_with_x64_off(rng, traced):
    G, Z = rng.integers(0, 3, (600, 500, 1), np.int8), rng.normal(size=(500, 5))
    Z[:, 0] = G[5, :, 0]
    given = {"X": G, "y": (Z.sum(1) + rng.normal(size=500))[None]}
    found = jax.jit(lambda own: fit(**given | {traced: own}, controls=Z))(given[traced])
    assert np.flatnonzero(found.status).tolist() == [5] and np.isnan(found.params[5])
    np.testing.assert_allclose(found.params, fit(**given, controls=Z).params, atol=1e-5)
