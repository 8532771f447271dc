"""The host's one loop: blocks on a pool of threads, each compiled for one of a few fixed shapes."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxlsq._engine.packed import Packed, pack
from jaxlsq._engine.sealed import default_plan, own_settings
from jaxlsq._kernels.plan import Plan
from jaxlsq._kernels.steps import whole_shape
from jaxlsq._kernels.workers import in_parallel

# XLA prefers vectors of half this width, and would split operations among cores that have blocks of their own. Only an
# outermost `jit` takes options, so a caller's cannot have them.
OPTIONS = {"xla_cpu_prefer_vector_width": 512, "xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
IN_A_HURRY = {"xla_backend_optimization_level": 1}
# Results of up to this many elements are copied together sooner than they are fetched one by one.
WORTH_PACKING = 1 << 15
# Those used least lately are dropped. Each holds some 10 MB, and a few hundred of the 65,530 mappings Linux allows.
MOST_EXECUTABLES = 100
# The sums and results of a block are allocated anew for each, and are quick to touch only while they stay small.
COPIES = 12

_looking_up = threading.Lock()


def host_plan() -> Plan:
    """Each thread has a block of its own, so each block has one core."""
    plan = default_plan()
    return plan._replace(block=plan.host_block, cores=1, copies=max(plan.copies, COPIES))


def bucket(size: int, steps: int = 1) -> int:
    """`size` rounded up to a power of two, or to one of `steps` even steps from the power before."""
    unit = max(1, (1 << max(size - 1, 0).bit_length()) // (2 * steps))
    return max(1, -(-size // unit) * unit)


def padded(array: np.ndarray, size: int) -> np.ndarray:
    """With zeros, up to `size` along the first axis."""
    if len(array) == size:
        return array
    return np.concatenate([array, np.zeros((size - len(array), *array.shape[1:]), array.dtype)])


def call(function: Callable[..., Any], options: Any, *arguments: Any, brief: bool = False) -> Any:
    """`function(options, *arguments)`, compiled for the hashable `options`, as read-only NumPy arrays.

    A `brief` function has so little work that it is compiled in a hurry.
    """
    leaves, tree = jax.tree.flatten(arguments)
    types = [(np.shape(leaf), getattr(leaf, "dtype", None)) for leaf in leaves]
    with _looking_up:  # or each thread would compile a function of its own
        compiled = _compiled(function, options, brief, tree, *types)
    with own_settings(), jax.core.eval_context():
        packed = compiled(*leaves)
    return (
        jax.tree.unflatten(packed.tree, packed.leaves())
        if isinstance(packed, Packed)
        else jax.tree.map(np.asarray, packed)
    )


@functools.lru_cache(MOST_EXECUTABLES)
def _compiled(function: Callable[..., Any], options: Any, brief: bool, tree: Any, *_types: Any) -> Callable[..., Any]:
    """A function of its own for each program, since JAX frees an executable only along with its function."""

    def block(*leaves: Any) -> Any:
        results = function(options, *jax.tree.unflatten(tree, leaves))
        sizes = [leaf.size for leaf in jax.tree.leaves(results)]
        return pack(results) if not isinstance(results, Packed) and sum(sizes) <= WORTH_PACKING else results

    return jax.jit(block, compiler_options=_options(brief))


@functools.cache
def _options(brief: bool) -> dict[str, Any]:
    options = OPTIONS | IN_A_HURRY if brief else OPTIONS
    try:
        jax.jit(lambda: (), compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:  # an XLA that has dropped an option is only slower
        return {}
    return options


def in_blocks(block: Callable[..., Any], places: Sequence[tuple[slice, ...]], totals: Sequence[int]) -> Any:
    """Join the pytrees that `block(*place)` gives into one of NumPy arrays (*totals, ...).

    A block may give more along the first axis than its place holds. Along a later one it may give a single entry.
    """
    results: list[Any] = []
    lock = threading.Lock()

    def fill(place: tuple[slice, ...]) -> None:
        sizes = [part.stop - part.start for part in place]
        parts, tree = jax.tree.flatten(block(*place))
        parts = [np.asarray(part)[: sizes[0]] for part in parts]
        with lock:
            if not results:
                results.extend((tree, [np.empty(whole_shape(part.shape, totals, sizes), part.dtype) for part in parts]))
        for whole, part in zip(results[1], parts):
            whole[tuple(at if own == size else slice(None) for at, own, size in zip(place, part.shape, sizes))] = part

    in_parallel(fill, places)
    return jax.tree.unflatten(*results)


def slices(total: int, size: int) -> list[tuple[slice]]:
    """The places of blocks of `size` along one axis. There is always one."""
    return [(slice(start, min(start + size, total)),) for start in range(0, max(total, 1), size)]
