"""Formulas that are written once, and run in NumPy for NumPy arrays and compiled for JAX's."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxlsq._engine.sealed import lenient
from jaxlsq._input.arrays import is_jax, namespace
from jaxlsq._input.types import Array
from jaxlsq._kernels.lanes import einsum


def numpy_or_jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a function of pytrees. Its keyword arguments are static."""

    @lenient
    def compiled(options: tuple[Any, ...], *arguments: Any) -> Any:
        return function(*arguments, **dict(options))

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        if is_jax(arguments):
            return compiled(tuple(options.items()), *arguments)
        with np.errstate(all="ignore"):
            return function(*arguments, **options)

    return call


def matmul(a: Array, b: Array) -> Array:
    return einsum("...ij,...jk->...ik", a, b) if is_jax(a, b) else np.matmul(a, b)


def total(values: Array) -> Array:
    """The sum over the last axis. NumPy's own is several times slower on a short one."""
    return values.sum(-1) if is_jax(values) else np.einsum("...i->...", values)


def root(squares: Array) -> Array:
    """The square root, which is zero with a zero gradient for what is not positive."""
    xp, positive = namespace(squares), squares > 0
    return xp.where(positive, xp.sqrt(xp.where(positive, squares, 1)), 0)


def rescaled(vectors: Array) -> tuple[Array, Array]:
    """Vectors along the last axis as a scale times vectors whose squares neither overflow nor underflow."""
    xp = namespace(vectors)
    # The product does not depend on the scale, so the scale needs no derivative.
    size = total(xp.abs(vectors if xp is np else jax.lax.stop_gradient(vectors)))
    scale = xp.where(size > 0, size, 1)
    return scale, vectors / scale[..., None]


def norm(vectors: Array) -> Array:
    scale, unit = rescaled(vectors)
    return scale * root(total(unit * unit))
