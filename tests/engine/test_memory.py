"""The memory that compiled calls need."""

import jax
import numpy as np
import pytest

from tests.problems import jit_fit, jit_fit_groups

# An accelerator's steps are larger, and the claims are for inputs of several steps.
SCALE = 1 if jax.default_backend() == "cpu" else 40


def extra_share(function, *arguments, **options):
    """Scratch and results of the compiled call, as a share of its input."""
    memory = function.lower(*arguments, **options).compile().memory_analysis()
    return (memory.temp_size_in_bytes + memory.output_size_in_bytes) / memory.argument_size_in_bytes


@pytest.mark.parametrize(("shape", "dtype"), [((131_072, 32, 3), np.float32), ((20_000, 250, 5), np.float64)])
def test_a_stack_needs_under_half_its_size_again(shape, dtype):
    shape = (shape[0] * SCALE, *shape[1:])
    with jax.enable_x64(dtype == np.float64):
        assert extra_share(jit_fit, jax.ShapeDtypeStruct(shape, dtype), jax.ShapeDtypeStruct(shape[:2], dtype)) < 0.5


def test_groups_need_memory_in_proportion_to_their_rows():
    n = 4_000_000 * SCALE
    rows = [jax.ShapeDtypeStruct(*spec) for spec in [((n, 5), np.float32), ((n,), np.float32), ((n,), np.int32)]]
    assert extra_share(jit_fit_groups, *rows, num_groups=10_000) < 1
