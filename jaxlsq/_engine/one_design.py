"""A last batch axis along which only y varies, as from `X[None]` or a `vmap` over y, is solved as targets."""

from collections.abc import Callable
from typing import Any

import jax

from jaxlsq._engine.job import Job
from jaxlsq._input.arrays import Pieces, namespace
from jaxlsq._input.types import Array, Model

# With fewer columns, forming each member's Gram matrix costs less than transposing y.
FEWEST_COLUMNS = 4
# With more, the products of every two columns take too much memory, and save little.
MOST_COLUMNS = 64
# Fewer targets than this do not repay that, nor forming the products of every two columns for their masks.
MANY_TARGETS = 32


def with_one_design(run: Callable[..., Any], job: Job, model: Model, p: int, X: Pieces, y: Pieces, others: Any) -> Any:
    """`run(job, X, y, others)`, with the members as targets if that pays. All arrays start with the batch axes."""
    axis = y[0].ndim - 3
    shared = axis >= 0 and y[0].shape[-1] == 1 and all(leaf.shape[axis] == 1 for leaf in jax.tree.leaves((X, others)))
    pays = shared and y[0].shape[axis] >= MANY_TARGETS and (p <= MOST_COLUMNS if model.drop else p >= FEWEST_COLUMNS)
    if job.own_rows is None or not pays:
        return run(job, X, y, others)
    X, others = jax.tree.map(lambda leaf: leaf.squeeze(axis), (X, others))
    results = run(job.own_rows if model.drop else job, X, tuple(part[..., 0].mT for part in y), others)

    def to_members(leaf: Array) -> Array:
        """From (*batch, groups, k or 1, ...) to (*batch, k, groups, 1, ...)."""
        xp, shape = namespace(leaf), (*leaf.shape[: axis + 1], y[0].shape[axis], *leaf.shape[axis + 2 :])
        return xp.expand_dims(leaf if leaf.shape == shape else xp.broadcast_to(leaf, shape), axis).swapaxes(
            axis, axis + 2
        )

    return jax.tree.map(to_members, results)
