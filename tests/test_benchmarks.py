"""The benchmarks run to the end and notice a wrong answer. No timing is asserted."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks import data, page, sweep
from tests.oracle import exact_fit


def command(*arguments):
    """In a process of its own, as the benchmarks clear JAX's caches."""
    finished = subprocess.run([sys.executable, "-m", *arguments], cwd=Path(__file__).parents[1], capture_output=True)
    assert finished.returncode == 0, finished.stderr.decode()
    return finished.stdout.decode()


@pytest.mark.slow
def test_table_in_gpu_mode_and_the_page(tmp_path):
    stored = tmp_path / "results.json"
    lines = ["groups p=5 shuffled float64 numpy", "stack 32×3 float32 numpy"]
    table = command("benchmarks", "--quick", "--device", "gpu", "--json", stored, *lines)
    assert "of copy bandwidth" in table
    stack, groups = json.loads(stored.read_text())["results"]
    assert stack["ours"]["digits"] > 6 > stack["peers"]["NumPy, design"]["digits"]
    assert groups["ours"]["digits"] > 11
    assert min(peer["digits"] for peer in groups["peers"].values()) > 8

    # One real result stands in for each line of the page.
    stack["peers"] |= {peer: stack["ours"] for peers in page.USUAL.values() for peer in peers}
    named = [stack | {"name": name} for name in page.SPEED | page.MEMORY]
    stored.write_text(json.dumps({"machine": "a test's machine", "results": named}))
    shutil.copytree(page.DOCS, docs := tmp_path / "docs", ignore=shutil.ignore_patterns("*.png"))
    command("benchmarks.page", "--load", stored, "--docs", docs)
    assert (docs / "images" / "speed.png").read_bytes().startswith(b"\x89PNG")
    assert "Measured on: a test's machine." in (docs / "performance.md").read_text("utf-8")


def test_the_page_names_lines_that_exist():
    assert {case.name(line) for case in page.cases() for line in case.lines} == set(page.SPEED | page.MEMORY)


def test_the_check_tells_right_from_wrong():
    stack = data.stack(3, 20, 2, np.float64, weighted=True)
    params = np.array([exact_fit(*member).params for member in zip(*stack.arrays)])
    assert stack.params_digits(params) > 12
    params[-1, 1] *= 1 + 1e-5
    assert 4 < stack.params_digits(params) < 6
    params[0, 0] = np.nan
    assert stack.params_digits(params) == 0


def test_the_sweep_repeats_by_seed_and_covers_every_route():
    first, again, other = ([sweep.draw(seed, number) for number in range(60)] for seed in (0, 0, 1))
    assert [case.title for case in first] == [case.title for case in again] != [case.title for case in other]
    assert {case.lines[0].route for case in first} == {"NumPy input", "jit", "jit(vmap)", "grad", "Polars frame"}
