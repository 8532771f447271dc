import collections
import functools
import gc
import itertools
import os
import time
import types
from pathlib import Path

import chex
import jax
import numpy as np
import pytest

from jaxlsq._engine import host_block
from jaxlsq._kernels.plan import PLANS

# JAX's caches keep millions of objects alive, which every full collection would visit.
gc.set_threshold(100_000, 50, 100)

# The tests that need only JAX, pytest, chex and mpmath. They run on JAX's default device.
CORE = ("solve", "engine", "merge", "extras", "test_fit.py", "test_fit_groups.py", "test_composition.py")

# JAX's caches know nothing of the settings that the fixtures change, so these make them part of every key. They are
# set globally, since the host's worker threads compile too.
OPTIMISED, PLAN = jax.make_user_context(), jax.make_user_context()


def pytest_addoption(parser):
    parser.addoption("--core", action="store_true", help="only the tests that need no table library, as for a GPU")
    parser.addoption("--until", type=float, default=float("inf"), help="start no test after this Unix time")


def pytest_collection_modifyitems(config, items):
    """Against a deadline, every test gets its first case before any gets its second."""
    if config.getoption("until") < float("inf"):
        cases = collections.defaultdict(itertools.count)
        items.sort(key=lambda item: next(cases[item.nodeid.partition("[")[0]]))


def pytest_runtest_setup(item):
    if time.time() > item.config.getoption("until"):
        pytest.skip("out of time")


def pytest_ignore_collect(collection_path, config):
    if config.getoption("core") and collection_path.parent == Path(__file__).parent:
        return collection_path.name not in CORE or None


@pytest.fixture(params=[False, True], ids=["x32", "x64"])
def x64(request):
    """Run a test with JAX's x64 mode off, and again with it on."""
    with jax.enable_x64(request.param):
        yield request.param


@pytest.fixture
def float64():
    """Run a test with JAX's x64 mode on."""
    with jax.enable_x64(True):
        yield


@chex.variants(with_jit=True, without_jit=True)
def _apply(case, function, **options):
    return case.variant(function, **options)


# chex makes its variants for the methods of a test case, which cannot take pytest's fixtures.
VARIANTS = {apply.__name__.removeprefix("_apply__"): apply for apply in _apply}


@pytest.fixture(params=VARIANTS)
def variant(request):
    """Run a test with and without `jit`: `variant(function, static_argnames=...)` is the function to call."""
    return functools.partial(VARIANTS[request.param], types.SimpleNamespace())


@pytest.fixture(autouse=True)
def compilation(request):
    """Tests of logic skip LLVM's optimisations. Tests of accuracy, marked `optimised`, run the code that users get."""
    quick = request.node.get_closest_marker("optimised") is None
    jax.config.update("jax_disable_most_optimizations", quick)
    OPTIMISED.set_global(not quick)
    chex.clear_trace_counter()


class Engine:
    """All that the tests of public functions know of the engine's insides."""

    def __init__(self, monkeypatch):
        self._monkeypatch = monkeypatch
        self.host_blocks = []  # the number of rows in each block of NumPy data that has been run

    def use(self, platform=None, block=None):
        """Run the plan of "cpu", "gpu" or "tpu" on this device, in steps of `block` elements if that is given."""
        plan, run_block = PLANS[platform or jax.default_backend()], host_block.run
        if block is not None:
            plan = plan._replace(block=block, host_block=block, repair_block=block, small=0)

        def counted(kernel, data, fits, skip, count, *others):
            self.host_blocks.append(count.sum())
            return run_block(kernel, data, fits, skip, count, *others)

        PLAN.set_global(plan)
        self._monkeypatch.setitem(PLANS, jax.default_backend(), plan)
        self._monkeypatch.setattr(host_block, "run", counted)
        if not plan.serial:
            self._monkeypatch.setattr(jax.lax, "platform_dependent", lambda *operands, default, **_: default(*operands))


@pytest.fixture
def engine(monkeypatch):
    yield Engine(monkeypatch)
    PLAN.set_global(None)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def reference_data():
    """The folder that holds nist/ and real/."""
    if not (folder := os.environ.get("JAXLSQ_REFERENCE_DATA")):
        pytest.skip("JAXLSQ_REFERENCE_DATA is not set")
    return Path(folder)
