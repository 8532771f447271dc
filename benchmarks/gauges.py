"""Costs other than time: memory and compilation."""

import multiprocessing
import os
import threading
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from unittest import mock

import jax
import numpy as np

import jaxlsq
from benchmarks import data as datasets
from benchmarks.workloads import nuisance, stacks

# Calls of a slightly different size that are watched for compilation, each 0.3% smaller than the one before.
NEARBY_CALLS = 8


def fit_memory(shape, route):
    """The peak beyond the input: XLA's own account under `jit`, and the growth of resident memory from NumPy."""
    data = datasets.stack(*shape)
    extra = _compiled_bytes(jaxlsq.fit, data.X, data.y) if route == "jit" else _growth(_stack_call, *shape)
    return extra, "B", "input", data.X.nbytes + data.y.nbytes


def panel_memory(rows, firms, _route):
    return _growth(_panel_call, rows, firms), "B", "columns used", 6 * 8 * rows


def scan_memory(variants, rows, _route):
    return _growth(_scan_call, variants, rows), "B", "input", variants * rows


def gradient_memory(shape, _route):
    data = datasets.stack(*shape)
    coefs = stacks.gradient_contenders(data)
    sizes = {name: _compiled_bytes(stacks.value_and_gradient(coef), *data.arrays) for name, coef in coefs.items()}
    return sizes["grad"], "B", "JAX by hand", sizes["JAX by hand"]


def recompilations(fits, rows, p, route):
    """How many eager calls compile anything, after one on slightly more rows, fits or groups."""
    data = datasets.stack(fits, rows, p, np.float64)
    X, y = data.X.reshape(-1, p), data.y.ravel()
    call = {
        "fewer rows": lambda share: jaxlsq.fit(data.X[:, : int(rows * share)], data.y[:, : int(rows * share)]),
        "fewer fits": lambda share: jaxlsq.fit(data.X[: int(fits * share)], data.y[: int(fits * share)]),
        "fewer groups": lambda share: jaxlsq.fit_groups(X, y, np.arange(len(y)) % int(fits * share)),
    }[route]
    call(1)
    compiled = set()

    def listen(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            compiled.add(step)

    jax.monitoring.register_event_duration_secs_listener(listen)
    for step in range(1, NEARBY_CALLS + 1):
        call(1 - 0.003 * step)
    jax.monitoring.unregister_event_duration_listener(listen)
    return len(compiled), "calls", "all", NEARBY_CALLS


def lasting_memory(calls, _route):
    """Resident memory after calls whose rows, columns and targets all differ, beside that after half of them."""
    half, whole = in_fresh_process(_after_other_sizes, calls)
    return whole, "B", "after half of them", half


def _after_other_sizes(calls):
    import psutil

    rng, resident = np.random.default_rng(0), []
    for _ in range(calls):
        rows, p, k = rng.integers((80, 1, 1), (2000, 65, 500))
        jaxlsq.fit(rng.normal(size=(rows, p)), rng.normal(size=(rows, k)), multi_target=True)
        resident.append(psutil.Process().memory_info().rss)
    return resident[calls // 2], resident[-1]


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_resident(call):
    """The result of a call, and the resident bytes of this process before it and at their peak during it."""
    import psutil

    process, done = psutil.Process(), threading.Event()
    before = peak = process.memory_info().rss

    def watch():
        nonlocal peak
        while not done.wait(0.001):
            peak = max(peak, process.memory_info().rss)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    result = call()
    done.set()
    watcher.join()
    return result, before, max(peak, process.memory_info().rss)


def _compiled_bytes(function, *arrays):
    with jax.enable_x64(arrays[0].dtype == np.float64):
        analysis = jax.jit(function).lower(*arrays).compile().memory_analysis()
    return analysis.temp_size_in_bytes + analysis.output_size_in_bytes


def _growth(make_call, *shape):
    # glibc then returns every large block as it is freed, so the warm-up call leaves nothing to be reused.
    with mock.patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_="65536"):
        return in_fresh_process(_second_call_growth, make_call, *shape)


def _second_call_growth(make_call, *shape):
    call = make_call(*shape)
    call()
    _, before, peak = peak_resident(call)
    return peak - before


def _stack_call(*shape):
    data = datasets.stack(*shape)
    return partial(jaxlsq.fit, data.X, data.y)


def _panel_call(*shape):
    import pandas as pd

    return partial(nuisance.fit_panel, pd.DataFrame(nuisance.panel_columns(*shape)))


def _scan_call(*shape):
    return partial(nuisance.fit_scan, *nuisance.scan_arrays(*shape, np.int8))
