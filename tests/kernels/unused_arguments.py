"""Programs in which XLA can tell that an argument of a native call is constant, or feeds nothing that is wanted."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.testing import assert_allclose

from jaxlsq import fit, fit_groups
from jaxlsq._kernels.native import loop, native
from jaxlsq._kernels.plan import NATIVE_WORTH
from tests.oracle import D_X, D_Y


def careless(x):
    """A result that ignores one argument, takes another from a loop of no steps, and has a constant for a third."""
    ignored, constant, empty = x + 1, jnp.ones(3), x[:0]
    return native(lambda: (loop(0, 0, lambda _, total: total + ignored, x * constant), ignored * 0, empty))[0]


def main():
    jax.config.update("jax_disable_most_optimizations", True)
    NATIVE_WORTH[min(NATIVE_WORTH)] = np.inf  # so that the rows of a narrow fit are read by a native call too
    assert_allclose(jax.jit(careless)(np.arange(3.0)), [0, 1, 2])
    assert_allclose(
        jax.jit(lambda: fit(jnp.array(D_X), jnp.array(D_Y), weights=jnp.ones(5)).params)(), [1.4, 0.8], 1e-6
    )
    assert jax.jit(lambda y: fit(np.zeros((1, 0)), y).nobs)(np.ones(1)) == 1

    def step(total, y):
        slope = lax.cond(y[0] > 0, lambda: fit_groups(D_X, y, np.zeros(5, int)).coef[0, 0], lambda: y[0])
        return total + slope, None

    assert_allclose(jax.jit(lambda ys: lax.scan(step, 0.0, ys)[0])(np.stack([D_Y, -D_Y, 2 * D_Y])), 1.4, 1e-6)
    print("checked")


if __name__ == "__main__":
    main()
