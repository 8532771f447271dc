"""Derivatives against finite differences of the eager call on NumPy data, which shares no code with their rules.

Each input moves in proportion to its size, so that a zero weight or penalty stays zero. All need x64.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.test_util import check_grads, check_jvp, check_vjp

STEP = 1e-5


def _sizes(point):
    return jax.tree.map(lambda leaf: np.nan_to_num(np.asarray(leaf, float), posinf=0, neginf=0), point)


def _moved(point, sizes, change):
    return jax.tree.map(lambda leaf, size, amount: leaf + size * amount, point, sizes, change)


def check_gradient(loss, *point, sizes=None):
    """The gradient is right, and finite everywhere. `sizes` says how far each input moves, if not by its own size."""
    traced, sizes = jax.jit(loss), _sizes(point) if sizes is None else sizes

    def of_change(*change):
        return (traced if isinstance(change[0], jax.Array) else loss)(*_moved(point, sizes, change))

    check_grads(of_change, jax.tree.map(np.zeros_like, sizes), 1, ["rev"], rtol=1e-6, atol=0, eps=STEP / 10)


def check_two_orders(function, point, tolerance=1e-7):
    """First derivatives of every finite output, forward and reverse, and second ones. Returns the value and a gradient.

    These are the steps of `check_grads`, fed from one compiled function where it would compile several.
    """
    value, sizes = function(point), _sizes(point)
    zero, ones = jax.tree.map(np.zeros_like, sizes), jax.tree.map(np.ones_like, value)

    def outputs(inputs, xp=np):
        return jax.tree.map(lambda leaf, at: xp.where(np.isfinite(at), leaf, 0), function(inputs), value)

    def scaled(direction):
        return jax.tree.map(np.multiply, sizes, direction)

    @jax.jit
    def compiled(inputs, direction, cotangent):
        def with_gradient(inputs):
            result, pull_back = jax.vjp(lambda inputs: outputs(inputs, jnp), inputs)
            return result, pull_back(cotangent)[0]

        return jax.jvp(with_gradient, (inputs,), (direction,))

    def at(change, direction=zero, cotangent=ones):
        """((outputs, gradient), (their tangents))"""
        return jax.tree.map(np.asarray, compiled(_moved(point, sizes, change), scaled(direction), cotangent))

    def eager(change):
        return outputs(_moved(point, sizes, change))

    def forward(change, direction):
        return [part[0] for part in at(*change, *direction)]

    def reverse(change):
        return at(change)[0][0], lambda cotangent: (scaled(at(change, cotangent=cotangent)[0][1]),)

    def forward_over_reverse(change, direction):
        return [scaled(part[1]) for part in at(*change, *direction)]

    gradient, options = at(zero)[0][1], {"rtol": tolerance, "atol": tolerance / 10, "eps": STEP}
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((gradient, at(zero, sizes)[1])))
    check_jvp(eager, forward, (zero,), **options)
    check_vjp(eager, reverse, (zero,), **options)
    check_jvp(lambda change: scaled(at(change)[0][1]), forward_over_reverse, (zero,), **options)
    return value, gradient
