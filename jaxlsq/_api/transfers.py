"""Keeping `jax.transfer_guard` for the caller's own data."""

import functools
from collections.abc import Callable

import jax
import numpy as np

from jaxlsq._input.arrays import is_jax


def constants_may_move[**Arguments, Returned](function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """Decorate a public function. If all the arrays it is given are JAX's, what reaches the device is only constants.

    Those are such as an index or a confidence level, which the guard would refuse as it does data.
    """

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Returned:
        if jax.config.jax_transfer_guard_host_to_device not in (None, "allow"):  # type: ignore[attr-defined]
            given = jax.tree.leaves((arguments, options))
            if is_jax(given) and not any(isinstance(leaf, np.ndarray) for leaf in given):
                with jax.transfer_guard_host_to_device("allow"):
                    return function(*arguments, **options)
        return function(*arguments, **options)

    return call
