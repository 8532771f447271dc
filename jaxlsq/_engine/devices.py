"""Sealed kernels on several devices. Each runs the kernel on its own shard: of the batch, or of the rows too."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.experimental.custom_partitioning import SdyShardingRule, custom_partitioning
from jax.sharding import ManualAxisType, NamedSharding, PartitionSpec


class Axes(NamedTuple):
    """Which axes of a kernel's arrays may be split among devices."""

    batch: int  # this many leading axes of every operand and result
    rows: tuple[bool, ...]  # whether the next axis of each operand is the rows, which the kernel can sum across devices


def result_types(avals: Sequence[Any], results: Sequence[jax.ShapeDtypeStruct], axes: Axes) -> list[Any]:
    """Results are split along the batch as the operands are, and in a `shard_map` vary as any of them does."""
    varying = ManualAxisType(varying=frozenset().union(*(aval.manual_axis_type.varying for aval in avals)))
    sharding = NamedSharding(_mesh(avals), PartitionSpec(*_batch_spec(avals, axes)))
    return [jax.core.ShapedArray(a.shape, a.dtype, sharding=sharding, manual_axis_type=varying) for a in results]


def with_auto_axes(function: Callable[..., Any], batch: int, *arguments: Any) -> Any:
    """Call a function whose results all start with the batch axes, leaving its insides to XLA on an Explicit mesh."""
    avals = [jax.typeof(leaf) for leaf in jax.tree.leaves(arguments)]
    mesh = _mesh(avals)
    if not mesh.explicit_axes:
        return function(*arguments)
    spec = PartitionSpec(*_batch_spec(avals, Axes(batch, ())))
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=spec)(*arguments)


def map_batch(function: Callable[..., Any], batch: int, *arguments: Any) -> Any:
    """`vmap` over the batch axes, which every array has and which broadcast. Members stay on their own devices."""
    return with_auto_axes(lambda *arguments: _map_axes(function, batch, arguments), batch, *arguments)


def _map_axes(function: Callable[..., Any], rank: int, arguments: tuple[Any, ...]) -> Any:
    if rank == 0:
        return function(*arguments)
    leaves, tree = jax.tree.flatten(arguments)
    size = next((len(leaf) for leaf in leaves if len(leaf) != 1), 1)
    axes = [0 if len(leaf) == size else None for leaf in leaves]
    leaves = [leaf if len(leaf) == size else leaf[0] for leaf in leaves]
    return jax.vmap(lambda *parts: _map_axes(function, rank - 1, jax.tree.unflatten(tree, parts)), axes)(*leaves)


def _mesh(avals: Sequence[Any]) -> Any:
    return next((aval.sharding.mesh for aval in avals if not aval.sharding.mesh.empty), avals[0].sharding.mesh)


def _batch_spec(operands: Sequence[Any], axes: Axes) -> list[Any]:
    """The mesh axes that split each batch axis. If operands disagree, the first wins."""
    spec: list[Any] = []
    for axis in range(axes.batch):
        spec.append(_first_split([operand for operand in operands if operand.shape[axis] > 1], axis, spec))
    return spec


def _first_split(operands: Sequence[Any], axis: int, taken: Sequence[Any]) -> tuple[str, ...] | None:
    used = {name for names in taken for name in names or ()}
    for operand in operands:
        spec, mesh = operand.sharding.spec, operand.sharding.mesh
        names = spec[axis] if axis < len(spec) else None
        names = (names,) if isinstance(names, str) else names
        if names and used.isdisjoint(names) and operand.shape[axis] % _size(mesh, names) == 0:
            return tuple(names)
    return None


def _size(mesh: Any, names: Sequence[str]) -> int:
    return math.prod(mesh.shape[name] for name in names)


def partition_context(context: Any) -> Any:
    """The context in which to lower `partitioned`, or None if there is no mesh left for XLA to partition.

    XLA calls back into Python to partition, which cannot be exported. It also wants devices, but uses them only to
    name the mesh's axes, so any will do.
    """
    module, mesh = context.module_context, _mesh(context.avals_in)
    count = getattr(module.axis_context, "num_devices", 1)
    if count == 1 or mesh.size != count or mesh.manual_axes or module.lowering_parameters.for_export:
        return None
    axes = dataclasses.replace(module.axis_context, device_assignment=tuple(jax.devices()[:count]), abstract_mesh=mesh)
    return context.replace(module_context=module.replace(axis_context=axes))


def partitioned(
    run: Callable[[tuple[tuple[str, int], ...]], Callable[..., Any]],
    operands: Sequence[Any],
    results: Sequence[Any],
    axes: Axes,
) -> Callable[..., Any]:
    """The kernel, telling XLA how it splits. `run` makes it for one shard, given the mesh axes that split the rows."""

    def partition(mesh: Any, operands: Sequence[Any], results: Sequence[Any]) -> tuple[Any, ...]:
        batch = _batch_spec(operands, axes)
        rows = _first_split([a for a, has_rows in zip(operands, axes.rows) if has_rows], axes.batch, batch)

        def split(array: Any, has_rows: bool = False) -> NamedSharding:
            spec = [names if size > 1 else None for names, size in zip(batch, array.shape)]
            return NamedSharding(mesh, PartitionSpec(*spec, *[rows] * has_rows))

        local = run(tuple((name, mesh.shape[name]) for name in rows or ()))
        return mesh, local, tuple(map(split, results)), tuple(map(split, operands, axes.rows))

    def factors(number: int, array: Any, has_rows: bool) -> tuple[str, ...]:
        """Axes with the same name are split alike."""
        shared = [f"batch{axis}" if array.shape[axis] > 1 else None for axis in range(axes.batch)] + ["rows"] * has_rows
        return tuple(name or f"own{number}_{axis}" for axis, name in itertools.zip_longest(range(array.ndim), shared))

    has_rows = (*axes.rows, *[False] * len(results))
    names: list[Any] = list(map(factors, itertools.count(), (*operands, *results), has_rows))
    function = custom_partitioning(jax.jit(run(())))  # it refuses constants, unless a jit holds them
    function.def_partition(
        partition, sharding_rule=SdyShardingRule(tuple(names[: len(operands)]), tuple(names[len(operands) :]))
    )
    return function
