"""Where a call runs, on which threads, and what it leaves behind."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


def check(*arguments, **variables):
    """Run a function of `in_a_process` with two CPU devices."""
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    done = subprocess.run(
        [sys.executable, "-m", "tests.engine.in_a_process", *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | settings | variables,
        text=True,
        capture_output=True,
        timeout=600,
    )
    assert done.returncode == 0 and "checked" in done.stdout, done.stdout + done.stderr
    return done


@pytest.mark.slow
@pytest.mark.parametrize(
    ("choice", "size"), [("committed_data", "small"), ("committed_data", "large"), ("default_device", "large")]
)
def test_work_and_results_are_on_the_chosen_device_without_a_transfer(choice, size):
    check(choice, size)


def test_one_committed_argument_decides_the_device():
    check("one_committed_argument")


@pytest.mark.slow
def test_numpy_input_obeys_the_transfer_guard():
    check("numpy_obeys_the_guard")


def test_a_large_fit_works_while_the_interpreter_shuts_down():
    done = check("after_the_main_thread")
    assert "checked in a thread" in done.stdout and "checked at exit" in done.stdout, done.stderr


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs sched_setaffinity")
def test_a_process_with_one_cpu_starts_no_helpers():
    check("one_cpu")


def test_no_staging_buffer_outlives_its_call():
    check("buffers_are_freed")


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["stack", "groups"])
def test_fits_work_with_the_coming_scan(layout):
    check("new_scan", layout, JAX_SCAN3="1")
