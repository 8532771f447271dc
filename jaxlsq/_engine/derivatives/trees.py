"""Tangents of pytrees, most of whose leaves do not move."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxlsq._input.types import Array


def is_zero(tangent: Any) -> bool:
    return isinstance(tangent, SymbolicZero) or tangent.dtype == jax.dtypes.float0


def moving(tangents: Any) -> dict[int, Array]:
    """The tangents that are not known to be zero, by the position of their leaf."""
    return {i: leaf for i, leaf in enumerate(jax.tree.leaves(tangents)) if not is_zero(leaf)}


def jvp_of(function: Any, primals: Any, tangents: dict[int, Array]) -> tuple[Any, Any]:
    """`jax.jvp` of a function of one pytree, along the leaves in `tangents` only."""
    leaves, tree = jax.tree.flatten(primals)

    def of_moving(some: dict[int, Array]) -> Any:
        return function(jax.tree.unflatten(tree, [some.get(i, leaf) for i, leaf in enumerate(leaves)]))

    return jax.jvp(of_moving, ({i: leaves[i] for i in tangents},), (tangents,))


def with_tangents(results: Any, tangents: dict[str, Array]) -> Any:
    """The tangent of a named tuple. Where a field is NaN it is zero, and so ignores the NaN that comes back to it."""

    def tangent(name: str, value: Array) -> Any:
        if name in tangents:
            return jnp.where(jnp.isnan(value), 0, tangents[name])
        return jax.custom_derivatives.zero_from_primal(value, symbolic_zeros=True)

    return type(results)(
        *(None if value is None else tangent(name, value) for name, value in results._asdict().items())
    )
