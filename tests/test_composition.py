"""One contract for every entry point: under any JAX transformation it agrees with the eager call on NumPy data.

Compiling is what takes the time, so each test stacks several transformations on one compilation.
"""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads, check_jvp

from jaxlsq import HAC, Cluster, fit, fit_groups, fit_rolling, moments, ridge_cv

N = 12
CODES = np.arange(N) % 2


def merged(X, y, weights):
    first, second = (moments(X[half], y[half], weights=weights[half]) for half in (slice(N // 2), slice(N // 2, N)))
    return (first + second).solve()


# Name: the function of (X, y, weights), and its number of columns.
ENTRY_POINTS = {
    "fit": (lambda X, y, w: fit(X, y, weights=w), 1),
    "dual": (lambda X, y, w: fit(X, y, weights=w, ridge=2.0), N + 2),
    "fit_groups": (lambda X, y, w: fit_groups(X, y, CODES, weights=w), 1),
    # Even its first window is a healthy fit.
    "fit_rolling": (lambda X, y, w: fit_rolling(X, y, 6, min_obs=1, intercept=False, weights=w), 1),
    "ridge_cv": (lambda X, y, w: ridge_cv(X, y, [0.01, 3.0, 1000.0], weights=w), 1),
    "moments": (merged, 1),
}


class Entry:
    def __init__(self, name, rng):
        self.fit, self._p = ENTRY_POINTS[name]
        self._rng = rng

    def data(self, *batch, dtype=np.float32):
        X = self._rng.normal(size=(*batch, N, self._p))
        y = X[..., 0] + self._rng.normal(size=(*batch, N))
        return tuple(array.astype(dtype) for array in (X, y, self._rng.uniform(0.5, 2, y.shape)))

    def outputs(self, *data):
        """The parameters, SSE and R² of the only fit, or of the last group or window."""
        result = self.fit(*data)
        xp = result.params.__array_namespace__()
        return xp.concat([result.params, result.sse[..., None], result.r2[..., None]], axis=-1).ravel()[-self._p - 3 :]

    def expected(self, *data):
        return self.outputs(*(np.asarray(array, np.float64) for array in data))


@pytest.fixture(params=ENTRY_POINTS)
def entry(request, rng):
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield Entry(request.param, rng)


@pytest.mark.slow
def test_nested_vmap_of_jit_on_bfloat16(entry):
    X, y, weights = entry.data(3, 2, dtype=jnp.bfloat16)
    inner = jax.vmap(jax.jit(entry.outputs), (2, None, 1))
    mapped = jax.jit(jax.vmap(inner, (None, 1, 0), out_axes=1))
    arguments = np.moveaxis(X[0], 0, 2), y[:, 0].T, weights.swapaxes(1, 2)
    found = mapped(*arguments)
    assert found.dtype == np.float32
    for i, j in np.ndindex(3, 2):
        np.testing.assert_allclose(found[j, i], entry.expected(X[0, j], y[i, 0], weights[i, j]), rtol=1e-5)


@pytest.mark.slow
def test_hessian_through_scan_and_checkpoint(entry, float64):
    data, directions = entry.data(2, dtype=np.float64), [entry.data(2, dtype=np.float64) for _ in range(2)]

    def moved(t):
        return [array + t[0] * u / 4 + t[1] * v / 4 for array, u, v in zip(data, *directions)]

    def loss(t):
        def step(total, rows):
            return total + jnp.sin(jax.checkpoint(jax.vmap(entry.outputs))(*rows)).sum(), None

        return jax.lax.scan(step, jnp.zeros(()), [array[:, None] for array in moved(t)])[0]

    def expected(t):
        return sum(np.sin(entry.expected(*rows)).sum() for rows in zip(*moved(t)))

    # `jax.hessian` is this, less the gradient that comes with it.
    derivatives = jax.jit(jax.jacfwd(lambda t: (jax.grad(loss)(t),) * 2, has_aux=True))
    zero, close = np.zeros(2), {"rtol": 1e-7, "atol": 1e-8, "eps": 1e-5}
    hessian, gradient = derivatives(zero)
    check_jvp(expected, lambda t, v: (expected(*t), gradient @ v[0]), (zero,), **close)
    check_jvp(lambda t: derivatives(t)[1], lambda _, v: (gradient, hessian @ v[0]), (zero,), **close)


@pytest.mark.slow
def test_eager_jvp_and_grad_with_debug_nans(entry):
    def outputs(*data):
        """Derivatives are taken in float32, and finite differences in float64."""
        return (entry.outputs if isinstance(data[0], jax.Array) else entry.expected)(*data)

    with jax.debug_nans(True):
        check_grads(outputs, tuple(array.astype(float) for array in entry.data()), 1, rtol=1e-4, atol=2e-5, eps=1e-6)


@pytest.mark.slow
def test_debug_nans_stops_at_an_invalid_fit(rng):
    entry = Entry("fit", rng)
    X, y, weights = entry.data()
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        jax.grad(lambda X, y, weights: entry.outputs(X, y, -weights).sum())(X, y, weights)


@pytest.mark.slow
def test_eval_shape_gives_the_shapes_of_the_result(entry):
    data = entry.data()
    abstract, concrete = jax.eval_shape(entry.fit, *data), entry.fit(*(array.astype(float) for array in data))
    assert jax.tree.structure(abstract) == jax.tree.structure(concrete)
    assert [leaf.shape for leaf in jax.tree.leaves(abstract)] == [leaf.shape for leaf in jax.tree.leaves(concrete)]
    assert abstract.params.dtype == np.float32


def test_results_of_other_data_do_not_trace_their_reader_again(entry):
    read = jax.jit(chex.assert_max_traces(lambda result: result.params, n=1))
    for _ in range(2):
        result = entry.fit(*entry.data(dtype=float))
        np.testing.assert_allclose(read(result), result.params, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_export_with_the_gradient(entry, platform):
    def loss(*data):
        return jax.vmap(entry.outputs)(*data).sum()

    function = jax.jit(jax.value_and_grad(loss, (0, 1, 2)))
    check_module(jax.export.export(function, platforms=[platform])(*entry.data(3)).mlir_module(), platform)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_export_of_wide_fits_with_their_predictions_and_errors(platform):
    def loss(X, y):
        result = fit(X, y, cov="HC1")
        return result.predict(X).sum() + result.stderr.sum()

    shapes = (jax.ShapeDtypeStruct((3, 64, columns), np.float32) for columns in (20, 2))
    module = jax.export.export(jax.jit(jax.value_and_grad(loss, (0, 1))), platforms=[platform])(*shapes).mlir_module()
    assert "dot_general" in module
    check_module(module, platform)


def test_export_of_all_inference_for_a_tpu():
    def inference(X, y):
        result = fit(X, y)
        errors = [fit(X, y, cov=cov).cov for cov in ("HC3", HAC(2), Cluster(CODES))]
        tests = result.tvalues, result.pvalues, result.conf_int(), result.contrast([1, 1]), result.f_test()
        rows = result.predict_interval(X), result.leverage(X), result.influence(X, y)
        return jax.tree.leaves((errors, tests, rows, result.adj_r2, fit_rolling(X, y, halflife=3).conf_int()))

    shapes = (jax.ShapeDtypeStruct(shape, np.float32) for shape in [(N, 1), (N,)])
    check_module(jax.export.export(jax.jit(inference), platforms=["tpu"])(*shapes).mlir_module(), "tpu")


def check_module(module, platform):
    dots = re.findall(r"stablehlo\.dot_general.*", module)
    assert not [dot for dot in dots if "precision = [HIGHEST, HIGHEST]" not in dot]
    assert not re.findall(r"custom_call @\w*callback.*|stablehlo\.(?:send|recv|outfeed).*", module)
    # A GPU works in float64 by default, which also shows that the pattern finds it.
    assert bool(re.search(r"[<x]f64>", module)) == (platform == "cuda")


@pytest.mark.slow
def test_reverse_over_reverse_through_scan(rng):
    entry = Entry("fit", rng)
    X, y, weights = entry.data(2)

    def loss(scale):
        return jax.lax.scan(lambda total, rows: (total + entry.outputs(*rows)[1], None), 0.0, (X * scale, y, weights))[
            0
        ]

    # The slope is inversely proportional to the scale.
    expected = 2 * sum(entry.expected(*rows)[1] for rows in zip(X, y, weights))
    np.testing.assert_allclose(jax.jit(jax.grad(jax.grad(loss)))(1.0), expected, rtol=1e-4)
