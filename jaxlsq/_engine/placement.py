"""Where a call runs: on the host if NumPy can read its data in place, and on which device."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxlsq._input.arrays import is_jax, is_traced
from jaxlsq._input.types import Array


def is_on_host(arrays: Any) -> bool:
    """Whether NumPy can read all of these in place."""

    def readable(array: Array) -> bool:
        if isinstance(array, jax.core.Tracer):
            return False
        return len(devices := array.devices()) == 1 and next(iter(devices)).platform == "cpu"

    return all(readable(leaf) for leaf in jax.tree.leaves(arrays) if isinstance(leaf, jax.Array))


def _home(arrays: Any) -> Any:
    """The one device that some of these are committed to, if there is such a device."""
    concrete = (leaf for leaf in jax.tree.leaves(arrays) if is_jax(leaf) and not is_traced(leaf))
    devices = {device for leaf in concrete if leaf.committed for device in leaf.devices()}
    return devices.pop() if len(devices) == 1 else None


@contextlib.contextmanager
def viewed(arrays: Any) -> Iterator[Any]:
    """NumPy's views of arrays on the host. What is computed from them meanwhile runs on their own device."""
    if not is_jax(arrays):
        yield arrays
        return
    # Such data only passes through NumPy, which is no transfer.
    with jax.default_device(_home(arrays) or jax.config.jax_default_device), jax.transfer_guard("allow"):  # type: ignore[attr-defined]
        yield jax.tree.map(np.asanyarray, arrays)


def to_jax(results: Any, like: Any) -> Any:
    """The results as JAX arrays, committed to a device if the arrays `like` are."""
    if all(map(is_jax, jax.tree.leaves(results))):
        return results
    with jax.transfer_guard("allow"):
        return jax.device_put(results, _home(like) if is_on_host(like) else None)
