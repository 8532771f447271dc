"""The solver's arithmetic, as the installed XLA compiles it."""

from fractions import Fraction

import jax
import numpy as np
import pytest

from jaxlsq._kernels import double_word as dw

pytestmark = [pytest.mark.optimised, pytest.mark.usefixtures("float64")]


def exactly(*words):
    """The sum of the words, as an array of fractions."""
    return sum(np.vectorize(Fraction, otypes=[object])(np.asarray(word, float)) for word in words)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_double_words_keep_twice_the_digits(dtype, rng):
    a, b = (rng.normal(size=(2, 200)) * 10 ** rng.uniform(-5, 5, (2, 200))).astype(dtype)
    zero, eps = np.zeros_like(a), float(np.finfo(dtype).eps)
    assert (exactly(*jax.jit(dw.exact_sum)(a, b)) == exactly(a) + exactly(b)).all()
    product = exactly(*jax.jit(dw.multiply)((a, zero), (b, zero)))
    assert (abs(product / (exactly(a) * exactly(b)) - 1) < 4 * eps**2).all()
    total = exactly(*jax.jit(dw.sum_along, static_argnums=1)((a, zero), 0))
    assert abs(total - exactly(a).sum()) < len(a) * eps**2 * np.abs(a).sum()


def test_high_words_on_a_grid_add_exactly_in_any_order(rng):
    values = rng.normal(size=500)
    high, low = map(np.asarray, jax.jit(dw.on_grid)((values, np.zeros(500)), np.abs(values).sum()))
    assert (exactly(high, low) == exactly(values)).all()
    assert Fraction(high.sum()) == Fraction(high[::-1].cumsum()[-1]) == exactly(high).sum()
