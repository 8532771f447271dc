"""Native calls: one hint has XLA:CPU compile a function, loops and all, into one vectorised function on one core.

The hint never changes a result, so an XLA that ignores it is only slower. Within such a call:

- There is no dot, scatter or long reduction, which some versions cannot compile there. They are written as loops.
- No operation is large enough to be split among threads, and reads of large arrays form one chain. Otherwise JAX 0.12
  runs the operations one by one. So large results are allocated outside.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import xla_metadata_call

from jaxlsq._input.types import Array

get = functools.partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
put = functools.partial(lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False)
cut = functools.partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)
# Computed once into scratch, and not again in each reader.
stored = lax.optimization_barrier


def loop(start: Any, stop: Any, step: Callable[[Array, Any], Any], state: Any) -> Any:
    return lax.fori_loop(jnp.int32(start), jnp.int32(stop), step, state)


def added(terms: Iterable[Array]) -> Array:
    """A sum written out, which is vectorised across the elements of its terms."""
    return functools.reduce(operator.add, terms)


def in_order(arrays: Any) -> Any:
    """`stored`, and in row-major order. XLA would otherwise leave a transposed array as it lies."""
    flat = stored(jax.tree.map(jnp.ravel, stored(arrays)))  # what is computed straight into one axis is not vectorised
    return jax.tree.map(lambda flat, leaf: flat.reshape(leaf.shape), flat, arrays)


def native(function: Callable[[], Any]) -> Any:
    """`function()` as one native call, whose arguments are the traced arrays that it closes over.

    Before JAX 0.12, XLA aborts the process if an argument ends up unused. It copies constants into the call, removes
    loops that it can count, and drops what feeds no result. So every argument is hidden behind a barrier, and is read
    for one more result, which another barrier keeps. Empty arrays, which cannot be read, stay outside.
    """
    traced, shapes = jax.make_jaxpr(jax.jit(function), return_shape=True)()  # as one equation, to be traced only once
    passed = [i for i, value in enumerate(traced.consts) if value.size and isinstance(value, jax.Array)]

    def call(arguments: Sequence[Array]) -> tuple[list[Array], Array]:
        constants = [value if value.size else np.zeros(value.shape, value.dtype) for value in traced.consts]
        for i, argument in zip(passed, arguments):
            constants[i] = argument
        results = [leaf for leaf in jax.core.eval_jaxpr(traced.jaxpr, constants) if leaf.size]
        return results, sum((argument.ravel()[0] != 0).astype(jnp.int32) for argument in arguments)

    hinted = xla_metadata_call(call, xla_cpu_small_call="true", inlineable="false")
    results = iter(stored(hinted(stored([traced.consts[i] for i in passed])))[0])
    return jax.tree.map(lambda leaf: next(results) if leaf.size else jnp.zeros(leaf.shape, leaf.dtype), shapes)
