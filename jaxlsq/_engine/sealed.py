"""A primitive that hides a kernel from JAX's transformations.

The kernel is traced only when the primitive is lowered. So it knows its platform, may use float64 and loops whatever
the caller's settings are, and takes the axes that `vmap` adds as more of its own batch.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from itertools import zip_longest
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jaxlsq._engine import devices
from jaxlsq._engine.devices import Axes
from jaxlsq._input.types import Array
from jaxlsq._kernels.plan import Plan, plan_for


class Call(NamedTuple):
    kernel: Callable[..., Any]
    options: Any
    tree: Any  # of the operands
    axes: Axes
    caller: Callable[..., Any] | None
    mapped: int = 0  # the leading axes that `vmap` added

    def __str__(self) -> str:
        return self.kernel.__name__


@contextlib.contextmanager
def own_settings() -> Iterator[None]:
    """JAX's settings as our kernels need them, for this thread. They make NaN on purpose, in padding too."""
    with (
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.disable_jit(False),
        jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())),
    ):
        yield


def lenient(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, compiled for its first argument and free to promote whatever the caller's settings are."""

    @functools.partial(jax.jit, static_argnums=0)
    @functools.wraps(function)
    def wrapped(*arguments: Any) -> Any:
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return function(*arguments)

    return wrapped


def sealed(
    kernel: Callable[..., Any],
    options: Any,
    *operands: Any,
    batch: int = 0,
    rows: tuple[bool, ...] = (),
    caller: Callable[..., Any] | None = None,
) -> Any:
    """`kernel(plan, options, *operands)`, as one operation that has no derivative of its own.

    `options` is hashable. Every array among the operands starts with the same number of batch axes, of which those of
    size 1 broadcast, and the kernel takes any number of them. Every result starts with the whole batch shape.

    Devices may split the first `batch` axes among them. They may also split the next axis of the operands that `rows`
    marks, if the kernel reads those only through a `Source`.

    `caller(options, *operands)` is the `custom_jvp` function that makes this call. Differentiating a `scan` may strip
    a function of its rule, and a second derivative then finds the rule here.
    """
    leaves, tree = jax.tree.flatten(operands)
    leaves = [jnp.asarray(leaf) for leaf in leaves]
    marks = [mark for mark, operand in zip_longest(rows, operands, fillvalue=False) for _ in jax.tree.leaves(operand)]
    call = Call(kernel, options, tree, Axes(batch, tuple(marks)), caller)
    return jax.tree.unflatten(jax.tree.structure(_results(call, leaves)), sealed_p.bind(*leaves, call=call))


def default_plan() -> Plan:
    """That of the device to which JAX sends NumPy data."""
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    return plan_for(jax.default_backend() if device is None else getattr(device, "platform", device))


@functools.lru_cache(maxsize=256)
def _trace(call: Call, plan: Plan, shapes: tuple[jax.ShapeDtypeStruct, ...]) -> tuple[Any, Any]:
    def flat(*leaves: Array) -> Any:
        return call.kernel(plan, call.options, *jax.tree.unflatten(call.tree, leaves))

    with own_settings():
        return jax.make_jaxpr(flat, axis_env=plan.row_axes, return_shape=True)(*shapes)


def _shapes(arrays: Any) -> tuple[jax.ShapeDtypeStruct, ...]:
    return tuple(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays)


def _results(call: Call, operands: Any) -> Any:
    return _trace(call, default_plan(), _shapes(operands))[1]


def _abstract_eval(*avals: Any, call: Call) -> list[Any]:
    return devices.result_types(avals, jax.tree.leaves(_results(call, avals)), call.axes)


@functools.partial(jax.jit, static_argnames="call")
def _compiled(*leaves: Array, call: Call) -> list[Array]:
    return sealed_p.bind(*leaves, call=call)


def _impl(*leaves: Array, call: Call) -> list[Array]:
    # On a NaN, debugging would run the operation again to look inside it, without end.
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        return _compiled(*leaves, call=call)


def _batch(leaves: list[Array], axes: list[int | None], call: Call) -> tuple[list[Array], list[int]]:
    leaves = [leaf[None] if axis is None else jnp.moveaxis(leaf, axis, 0) for leaf, axis in zip(leaves, axes)]
    call = call._replace(axes=call.axes._replace(batch=call.axes.batch + 1), mapped=call.mapped + 1)
    results = sealed_p.bind(*leaves, call=call)
    return results, [0] * len(results)


def _jvp(leaves: list[Array], tangents: list[Any], call: Call) -> tuple[list[Array], list[Any]]:
    if (caller := call.caller) is None:
        raise NotImplementedError(f"{call} has no derivative")
    moved = {i: tangent for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)}
    lead = jnp.broadcast_shapes(*(leaf.shape[: call.mapped] for leaf in leaves))

    def member(*leaves: Array) -> list[Array]:
        return jax.tree.leaves(caller(call.options, *jax.tree.unflatten(call.tree, leaves)))

    def function(some: dict[int, Array]) -> list[Array]:
        whole = (jnp.broadcast_to(some.get(i, leaf), lead + leaf.shape[call.mapped :]) for i, leaf in enumerate(leaves))
        return functools.reduce(lambda inner, _: jax.vmap(inner), lead, member)(*whole)

    results, changes = jax.jvp(function, ({i: leaves[i] for i in moved},), (moved,))
    return results, [ad.Zero(jax.typeof(change)) if change.dtype == jax.dtypes.float0 else change for change in changes]


def _lower(plan: Plan, context: Any, *operands: Any, call: Call) -> Any:
    def run(row_axes: tuple[tuple[str, int], ...]) -> Callable[..., Any]:
        def on_shard(*leaves: Array) -> tuple[Array, ...]:
            traced, _ = _trace(call, plan._replace(row_axes=row_axes), _shapes(leaves))
            return tuple(jaxpr_as_fun(traced)(*leaves))

        return on_shard

    function = run(())
    if (on_mesh := devices.partition_context(context)) is not None:
        function, context = devices.partitioned(run, context.avals_in, context.avals_out, call.axes), on_mesh
    plain = [[jax.core.ShapedArray(a.shape, a.dtype) for a in avals] for avals in (context.avals_in, context.avals_out)]
    with own_settings():
        lower = mlir.lower_fun(function, multiple_results=True)
        return lower(context.replace(avals_in=plain[0], avals_out=plain[1]), *operands)


def _lower_for(platform: str, context: Any, *operands: Any, call: Call) -> Any:
    return _lower(plan_for(platform), context, *operands, call=call)


sealed_p = Primitive("jaxlsq")
sealed_p.multiple_results = True
sealed_p.def_impl(_impl)
sealed_p.def_abstract_eval(_abstract_eval)
ad.primitive_jvps[sealed_p] = _jvp
batching.primitive_batchers[sealed_p] = _batch
mlir.register_lowering(sealed_p, functools.partial(_lower_for, "gpu"))
for _platform in ("cpu", "tpu"):
    mlir.register_lowering(sealed_p, functools.partial(_lower_for, _platform), platform=_platform)
