"""Many results in one array, since fetching an array from JAX costs more than solving a small fit."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq._input.types import Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Packed:
    """A pytree of arrays, end to end. The bits are held as integers, which `jax_debug_nans` does not inspect."""

    bits: Array
    tree: Any = dataclasses.field(metadata={"static": True})
    # Each array's start, stop, shape and type.
    fields: tuple[tuple[int, int, tuple[int, ...], np.dtype], ...] = dataclasses.field(metadata={"static": True})

    def leaves(self) -> list[np.ndarray]:
        """Waits for the results, and gives them as views, which may be read-only."""
        bits = np.asarray(self.bits)
        floats = bits.view(f"f{bits.itemsize}")
        return [
            (floats if dtype.kind == "f" else bits)[start:stop].reshape(shape).astype(dtype, copy=False)
            for start, stop, shape, dtype in self.fields
        ]


def pack(results: Any) -> Packed:
    leaves, tree = jax.tree.flatten(results)
    size = max(4, *(leaf.dtype.itemsize for leaf in leaves))
    parts, fields, stop = [], [], 0
    for leaf in leaves:
        wide = leaf.ravel().astype(f"f{size}" if leaf.dtype.kind == "f" else f"i{size}")
        parts.append(lax.bitcast_convert_type(wide, np.dtype(f"i{size}")))
        fields.append((stop, stop := stop + leaf.size, leaf.shape, leaf.dtype))
    return Packed(jnp.concatenate(parts), tree, tuple(fields))
