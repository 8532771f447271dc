"""The native calls stay native, and never abort the process."""

import collections
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import polars as pl
import pytest

from jaxlsq import fit, fit_groups, regress
from jaxlsq._kernels.plan import CPU
from tests.problems import healthy

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU has native calls")


def operations(function, folder):
    """How often XLA's runtime starts each operation. Those within a native call do not show."""
    function()
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with jax.profiler.trace(folder, profiler_options=options):
        function()
    planes = jax.profiler.ProfileData.from_file(str(next(folder.rglob("*.xplane.pb")))).planes
    events = (event for plane in planes for line in plane.lines for event in line.events)
    return collections.Counter(event.name for event in events if "hlo_op" in dict(event.stats))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("route", "p"),
    [
        ("plain", 3),
        ("plain", 16),
        ("weights and gaps", 5),
        ("weights and gaps", 15),
        ("float32 groups", 8),
        ("frame", 5),
    ],
)
def test_the_products_and_the_solve_are_one_call_each(route, p, rng, tmp_path):
    X, y = healthy(rng, 64, 1000, p)
    rows, codes = (X.reshape(-1, p), y.ravel()), np.arange(y.size) // 1000
    frame = pl.from_numpy(np.column_stack([*rows, codes]))
    function = {
        "plain": lambda: fit(X, y),
        "weights and gaps": lambda: fit(X, y, weights=np.ones_like(y), missing="drop"),
        "float32 groups": lambda: fit_groups(*(part.astype("f4") for part in rows), codes),
        "frame": lambda: regress(frame, y=frame.columns[p], x=frame.columns[:p], by=frame.columns[-1]),
    }[route]
    counts = operations(function, tmp_path)
    # A loop over the fits that was not native would start an operation for each, and the solve has over 50 of them.
    assert 2 <= counts.total() < 45, counts


def test_many_cores_read_the_rows_with_array_operations():
    assert CPU._replace(cores=1).reads_in_place(5, 1, gathered=False)
    assert not any(CPU._replace(cores=16).reads_in_place(p, 1, tiled) for p in (3, 16, 128) for tiled in (0, 1))


def test_the_widest_fits_use_a_matmul_even_on_one_core():
    assert not CPU._replace(cores=1).reads_in_place(1000, 1, gathered=True, weighted=True)


@pytest.mark.slow
def test_no_transformation_leaves_an_argument_unused():
    """In a process of its own, which XLA would abort."""
    command = [sys.executable, "-m", "tests.kernels.unused_arguments"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], text=True, capture_output=True, timeout=600)
    assert done.returncode == 0 and "checked" in done.stdout, done.stdout + done.stderr
