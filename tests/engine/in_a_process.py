"""Checks that need a process of their own: `python -m tests.engine.in_a_process NAME`. Each prints "checked"."""

import atexit
import gc
import os
import sys
import threading
import tracemalloc

import jax
import numpy as np
import pytest

import jaxlsq
from jaxlsq._engine import blocks

TRUE = np.array([3.0, 1.0, -2.0])
# One block, and several for more than one thread.
SIZES = {"small": 40, "large": 1_200_000}


def rows(n, dtype=np.float32):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, 2))
    y = TRUE[0] + X @ TRUE[1:] + 1e-3 * rng.normal(size=n)
    return X.astype(dtype), y.astype(dtype), (np.arange(n) % 2).astype(np.int32)


def assert_fits(fit):
    np.testing.assert_allclose(fit.params, np.broadcast_to(TRUE, fit.params.shape), atol=1e-2)


def results_of(X, y, groups, params):
    """By name, functions of no arguments that between them reach every entry point."""
    fit, grouped, part = jaxlsq.fit(X, y), jaxlsq.fit_groups(X, y, groups), jaxlsq.moments(X, y, groups)
    stacked = jax.jit(lambda part: jax.tree.map(lambda leaf: jax.numpy.stack([leaf] * 3), part))(part)
    names = ("intercept", "coef", "ridge", "adj_r2", "df_resid", "ok", "cov", "stderr", "pvalues")
    return {
        "fit": lambda: jaxlsq.fit(X, y),
        "ridge": lambda: jaxlsq.fit(X, y, ridge=1e-3),
        "groups": lambda: jaxlsq.fit_groups(X, y, groups),
        "rolling": lambda: jaxlsq.fit_rolling(X, y, 8, halflife=4.0),
        "ridge_cv": lambda: jaxlsq.ridge_cv(X, y, [0.1, 1.0]),
        "HC1": lambda: jaxlsq.fit(X, y, cov="HC1"),
        "HAC": lambda: jaxlsq.fit(X, y, cov=jaxlsq.HAC(2)),
        "Cluster": lambda: jaxlsq.fit(X, y, cov=jaxlsq.Cluster(groups)),
        "moments": lambda: jaxlsq.moments(X, y),
        "+": lambda: part + part,
        "sum": stacked.sum,
        "regroup": lambda: part.regroup([2, 0], 3),
        "solve": lambda: (part.solve(), part.solve(ridge=0.5)),
        "design_matrix": lambda: jaxlsq.design_matrix(X),
        "normal_equations": lambda: jaxlsq.solve_normal_equations(*jaxlsq.normal_equations(X, y)),
        "sse": lambda: (jaxlsq.sse(params, X, y), jaxlsq.sse_grad([3, 1, -2], X, y)),
        "verify": lambda: jaxlsq.verify(fit, X, y),
        "fields": lambda: [getattr(grouped, name) for name in names],
        "tests": lambda: (fit.conf_int(), fit.contrast([0, 1, 1]), fit.f_test()),
        "index": lambda: grouped[1],
        "predict": lambda: (fit.predict(X), grouped.residuals(X, y, groups)),
        "diagnostics": lambda: (fit.predict_interval(X), fit.leverage(X), fit.influence(X, y)),
    }


def record_blocks():
    """The set to which the device of every block that is run from the host is added."""
    used, compiled = set(), blocks._compiled

    def recording(key, *arguments):
        results = compiled(*key)(*arguments)
        used.update(*(leaf.devices() for leaf in jax.tree.leaves(results)))
        return results

    blocks._compiled = lambda *key: lambda *arguments: recording(key, *arguments)
    return used


def assert_on(device, committed, calls, used):
    wrong = {}
    for name, call in calls.items():
        used.clear()
        try:
            with jax.transfer_guard("disallow"):
                leaves = jax.tree.leaves(call())
        except jax.errors.JaxRuntimeError as error:
            wrong[name] = str(error)
            continue
        found = {(*leaf.devices(), leaf.committed) for leaf in leaves}
        if found != {(device, committed)} or used - {device}:
            wrong[name] = found, set(used)
    assert not wrong, wrong


def committed_data(size):
    device, used = jax.devices()[1], record_blocks()
    assert_on(device, True, results_of(*jax.device_put((*rows(SIZES[size]), TRUE), device)), used)


def default_device(size):
    device, used, (X, y, groups) = jax.devices()[1], record_blocks(), rows(SIZES[size])
    with jax.default_device(device):
        assert_on(device, False, results_of(*jax.device_put((X, y, groups, TRUE))), used)
        used.clear()
        assert_fits(jaxlsq.fit(X, y))
        assert_fits((jaxlsq.moments(X, y, groups) + jaxlsq.moments(X, y, groups)).solve())
    assert used == {device}


def one_committed_argument():
    device, (X, y, _) = jax.devices()[1], rows(SIZES["small"])
    (X, y, params, penalties), (X1, params1, penalties1) = (
        jax.device_put((X, y, TRUE, np.array([0.1, 1.0]))),
        jax.device_put((X, TRUE, np.array([0.1, 1.0])), device),
    )
    results = (
        jaxlsq.fit(X1, y),
        jaxlsq.sse(params, X1, y),
        jaxlsq.sse(params1, X, y),
        jaxlsq.ridge_cv(X1, y, penalties),
        jaxlsq.ridge_cv(X, y, penalties1),
        jaxlsq.moments(X, y) + jaxlsq.moments(X1, y),
        jaxlsq.moments(X, y).solve(ridge=penalties1[0]),
    )
    for result in results:
        assert all(leaf.devices() == {device} for leaf in jax.tree.leaves(result)), result


def numpy_obeys_the_guard():
    for n in SIZES.values():
        X, y, groups = rows(n)
        part = jaxlsq.moments(X, y)
        with jax.transfer_guard("disallow"):
            for function, *arguments in [
                (jaxlsq.fit, X, y),
                (jaxlsq.fit_groups, X, y, groups),
                (jaxlsq.fit_rolling, X, y, 8),
                (jaxlsq.moments, X, y),
                (jaxlsq.sse, TRUE, X, y),
                (part.solve,),
            ]:
                with pytest.raises(jax.errors.JaxRuntimeError, match="Disallowed host-to-device"):
                    function(*arguments)


def large_fit():
    assert_fits(jaxlsq.fit(*rows(SIZES["large"])[:2]))


def after_the_main_thread():
    def late():
        threading.main_thread().join()
        large_fit()
        print("checked in a thread")

    threading.Thread(target=late).start()
    atexit.register(lambda: (large_fit(), print("checked at exit")))


def one_cpu():
    def helpers():
        return [thread for thread in threading.enumerate() if thread.name.startswith("jaxlsq")]

    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    large_fit()
    assert not helpers()
    os.sched_setaffinity(0, allowed)
    large_fit()
    assert bool(helpers()) == (len(allowed) > 1)


def buffers_are_freed():
    X, y, groups = rows(SIZES["large"])
    X = X.astype(np.float16)  # which XLA cannot read in place

    def numpy_bytes():
        only_numpy = [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)]
        return sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces(only_numpy).traces)

    gc.disable()  # a buffer that only a collection frees outlives its call
    tracemalloc.start()
    jaxlsq.fit(X, y)
    jaxlsq.fit_groups(X, y, groups)
    jax.block_until_ready(jax.numpy.zeros(1) + 1)  # JAX lets go of a call's arguments only during its next one
    assert tracemalloc.get_traced_memory()[1] > 2**22
    assert numpy_bytes() < 2**16, numpy_bytes()


def new_scan(layout):
    X, y, groups = rows(SIZES["small"])

    def fit(X, y, groups):
        return jaxlsq.fit(X, y) if layout == "stack" else jaxlsq.fit_groups(X, y, groups, num_groups=2)

    assert_fits(fit(X, y, groups))
    assert_fits(jax.jit(fit)(X, y, groups))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
    print("checked")
