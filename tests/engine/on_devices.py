"""Checks that need several devices. `test_devices` runs them in processes of their own."""

import functools
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxlsq
from tests.conftest import Engine

GROUPS = 5


def data(*shape):
    """Timestamps and noise, with y close enough to a plane that every fit needs repair."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(*shape, 2)) * [1e5, 1] + [1.7e9, 0]
    return X, X @ [1e-5, 2] + 1e-4 * rng.normal(size=shape)


def exchanged(function, *arguments):
    """The result, and the number of elements in each array that devices exchange."""
    compiled = jax.jit(function).lower(*arguments).compile()
    collectives = re.findall(r"= (.*?) (?:all-\w+|all-to-all|collective-\w+)[\w-]*\(", compiled.as_text())
    shapes = re.findall(r"\[([\d,]*)\]", " ".join(collectives))
    return compiled(*arguments), [np.prod([int(size) for size in shape.split(",") if size]) for shape in shapes]


def assert_same(fit, expected):
    assert np.asarray(fit.status).tolist() == expected.status.tolist()
    np.testing.assert_allclose(fit.params, expected.params, rtol=1e-9)
    np.testing.assert_allclose(fit.sse, expected.sse, rtol=1e-9)


def split(mesh, *arrays):
    sharding = NamedSharding(mesh, P("d"))
    return [jax.make_array_from_callback(array.shape, sharding, array.__getitem__) for array in arrays]


def loss(X, y):
    return jaxlsq.fit(X, y).coef.sum()


def inference(fit):
    return fit.stderr, fit.pvalues, fit.conf_int(), fit.f_test().pvalue, fit.contrast([0, 1, 1]).pvalue


def batch(mesh):
    X, y = data(8, 20)
    expected = jaxlsq.fit(X, y)
    for function in (jaxlsq.fit, jax.vmap(jaxlsq.fit)):
        fit, sizes = exchanged(function, *split(mesh, X, y))
        assert not sizes, sizes
        assert fit.params.sharding.spec[0] == "d"
        assert_same(fit, expected)
    tests, sizes = exchanged(inference, fit)
    assert not sizes, sizes
    for found in (tests, inference(fit)):
        jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-6), found, inference(expected))
    np.testing.assert_allclose(fit.predict(*split(mesh, X)), expected.predict(X), rtol=1e-9)
    gradient, sizes = exchanged(jax.grad(loss, 1), *split(mesh, X, y))
    assert not sizes, sizes
    np.testing.assert_allclose(
        np.sum(np.asarray(gradient) * y), expected.coef.sum(), rtol=1e-9
    )  # the fit is linear in y


def rows(mesh):
    X, y = data(4000)
    codes = np.sort(np.arange(len(y), dtype=np.int32) % GROUPS)  # some devices see none of a group
    fit, sizes = exchanged(lambda *a: jaxlsq.fit_groups(*a, num_groups=GROUPS), *split(mesh, X, y, codes))
    assert 0 < max(sizes) <= GROUPS * 16, sizes
    assert_same(fit, jaxlsq.fit_groups(X, y, codes))
    assert_same(jaxlsq.fit(*split(mesh, X, y)), jaxlsq.fit(X, y))


def row_gradient(mesh):
    X, y = data(4000)
    gradient = jax.jit(jax.grad(loss, 1))(*split(mesh, X, y))
    np.testing.assert_allclose(np.asarray(gradient) @ y, jaxlsq.fit(X, y).coef.sum(), rtol=1e-9)


def chosen_penalties(mesh):
    """With x64 off, and with more targets than penalties too."""
    rng, penalties = np.random.default_rng(0), [0.1, 30.0]
    X = rng.normal(size=(8, 20, 1)).astype(np.float32)
    y = X * rng.integers(2, size=(8, 1, 3)).astype(np.float32) + rng.normal(size=(8, 20, 3)).astype(np.float32)

    def choose(X, y):
        return jaxlsq.ridge_cv(X, y, penalties)

    with jax.enable_x64(False):
        many, sizes = exchanged(choose, *split(mesh, X, y))
        one = choose(*split(mesh, X, y[..., 0]))
    assert not sizes, sizes
    expected = choose(X, y)
    assert len(np.unique(expected.ridge)) == 2
    np.testing.assert_array_equal(many.ridge, expected.ridge)
    np.testing.assert_allclose(many.params, expected.params, atol=1e-6)
    np.testing.assert_allclose(one.params, expected.params[:, 0], atol=1e-6)


def long_rows_in_float32(mesh):
    """With a TPU's plan, and x64 off."""
    rng = np.random.default_rng(0)
    x = (0.7 * rng.integers(2, size=4_000_000)).astype(np.float32)
    y = 1 + 2 * x + rng.standard_normal(len(x), np.float32)
    with jax.enable_x64(False), pytest.MonkeyPatch.context() as monkeypatch:
        Engine(monkeypatch).use("tpu")
        fit, sizes = exchanged(lambda x, y: jaxlsq.moments(x, y).solve(), *split(mesh, x, y))
    assert 0 < max(sizes) <= 16 and fit.ok and fit.compute_dtype == "float32", (sizes, fit)
    np.testing.assert_allclose(fit.params, np.polyfit(x.astype(float), y, 1)[::-1], rtol=1e-5)


def manual(mesh):
    X, y = data(8, 20)
    each = jax.shard_map(jaxlsq.fit, mesh=mesh, in_specs=P("d"), out_specs=P("d"))
    fit, sizes = exchanged(each, *split(mesh, X, y))
    assert not sizes, sizes
    assert_same(fit, jaxlsq.fit(X, y))
    gradient = jax.jit(jax.grad(lambda X, y: jnp.sum(each(X, y).coef), 1))(*split(mesh, X, y))
    np.testing.assert_allclose(np.sum(np.asarray(gradient) * y), jaxlsq.fit(X, y).coef.sum(), rtol=1e-9)


def merged(X, y, codes=None):
    """The rows are added to themselves, which changes the SSE alone."""
    part = jaxlsq.moments(X, y, codes, num_groups=None if codes is None else GROUPS)
    return (part + part).solve()


def rolling(X, y):
    return jaxlsq.fit_rolling(X, y, 10)


def one_column(*shape):
    """Timestamps, with enough noise that the SSE needs no second read."""
    X, y = data(*shape)
    return X[..., :1], y


def merged_batch(mesh):
    X, y = one_column(8, 20)
    for function in (merged, rolling):
        fit, sizes = exchanged(function, *split(mesh, X, y))
        assert not sizes, sizes
        assert fit.params.sharding.spec[0] == "d"
        assert_same(fit, function(X, y))
        gradient, sizes = exchanged(jax.grad(lambda X, y, f=function: jnp.nansum(f(X, y).coef), 1), *split(mesh, X, y))
        assert not sizes, sizes
        np.testing.assert_allclose(np.sum(np.asarray(gradient) * y), np.nansum(fit.coef), rtol=1e-9)
    np.testing.assert_allclose(fit.predict(*split(mesh, X), lag=1), rolling(X, y).predict(X, lag=1), rtol=1e-9)


def merged_rows(mesh):
    X, y = one_column(4000)
    codes = np.sort(np.arange(len(y), dtype=np.int32) % GROUPS)
    fit, sizes = exchanged(merged, *split(mesh, X, y, codes))
    assert 0 < max(sizes) <= GROUPS * 16, sizes
    expected = jaxlsq.fit_groups(X, y, codes, weights=np.full(len(y), 2))
    assert_same(fit, expected)
    assert_same(merged(*split(mesh, X, y, codes)), expected)


def windows_and_gradient_of_rows(mesh):
    X, y = one_column(4000)
    assert_same(rolling(*split(mesh, X, y)), rolling(X, y))
    gradient = jax.jit(jax.grad(lambda X, y: merged(X, y).coef.sum(), 1))(*split(mesh, X, y))
    np.testing.assert_allclose(np.asarray(gradient) @ y, jaxlsq.fit(X, y).coef.sum(), rtol=1e-9)


def manual_merge(mesh):
    X, y = one_column(8, 20)
    each = jax.shard_map(rolling, mesh=mesh, in_specs=P("d"), out_specs=P("d"))
    fit, sizes = exchanged(each, *split(mesh, X, y))
    assert not sizes, sizes
    assert_same(fit, rolling(X, y))
    gradient = jax.jit(jax.grad(lambda X, y: jnp.nansum(each(X, y).coef), 1))(*split(mesh, X, y))
    np.testing.assert_allclose(np.sum(np.asarray(gradient) * y), np.nansum(fit.coef), rtol=1e-9)

    @jax.shard_map(mesh=mesh, in_specs=P("d"), out_specs=P())
    def together(X, y):
        return jax.lax.all_gather(jaxlsq.moments(X, y), "d", to="invarying").sum(0).solve()

    X, y = one_column(4000)
    fit, sizes = exchanged(together, *split(mesh, X, y))
    assert 0 < max(sizes) <= 100, sizes
    assert_same(fit, jaxlsq.fit(X, y))


def main(case, *cluster):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_disable_most_optimizations", True)
    jax.config.update("jax_num_cpu_devices", 2 if cluster else 4)
    if cluster:
        address = f"127.0.0.1:{cluster[0]}"
        jax.distributed.initialize(address, 2, int(cluster[1]), coordinator_bind_address=address)
    mesh = jax.make_mesh((4,), ("d",), (AxisType.Explicit if case == "explicit" else AxisType.Auto,))
    checks = {
        "auto": [batch, rows, row_gradient, merged_rows, chosen_penalties, long_rows_in_float32],
        "explicit": [batch, rows, row_gradient, merged_batch, windows_and_gradient_of_rows, chosen_penalties],
        "manual": [manual, manual_merge],
        "processes": [rows, merged_rows],
    }[case]
    with jax.set_mesh(mesh if case == "explicit" else None):
        for check in checks:
            check(mesh)
    print("checked", len(checks))


if __name__ == "__main__":
    main(*sys.argv[1:])
