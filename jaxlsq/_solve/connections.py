"""How many parameters absorbed factors have, from the way in which their rows connect their levels."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq._input.types import Array
from jaxlsq._layouts.factors import Factors, Part

NONE = np.iinfo(np.int32).max


class Connections(NamedTuple):
    rank: Array  # (fits,): exact for one or two factors, and otherwise at least the true one
    # (fits,): with all the factors that are nested in a clustering as one parameter
    unnested_rank: Array
    present: list[Array]  # (levels,) for each factor: the level has a row
    # For each later factor, the component that it forms with the first: (levels,) for the first, and for itself. A
    # component goes by its least level of the later factor.
    components: list[tuple[Array, Array]]


def connect(factors: Factors, clusters: Sequence[Array]) -> Connections:
    """`clusters` are labels (n,)."""
    every = range(len(factors.cells))

    def count(factor: int, flags: Array) -> Array:
        return factors.per_fit(factors.cells[factor].owner, flags.astype(jnp.int32))

    # A level's least and greatest label in each clustering. The first column only shows that it has a row.
    def extremes(factor: int) -> Array:
        def terms(part: Part) -> Array:
            labels = [side for own in part(list(clusters)) for side in (own, ~own)]
            return jnp.stack([jnp.zeros_like(part(factors.cells[0].ids)), *labels], 1)

        return factors.least(terms, factor, factors.room(factor, 1 + 2 * len(clusters), like=np.int32(NONE)))

    bounds = list(map(extremes, every))
    present = [found[:, 0] == 0 for found in bounds]
    levels = [count(factor, present[factor]) for factor in every]
    pairs = {pair: _components(factors, *pair) for pair in itertools.combinations(every, 2)}

    # Within a component of two factors, a constant can move from one to the other.
    rank = levels[0]
    for later in every[1:]:
        roots = (pairs[earlier, later][1] == jnp.arange(len(present[later])) for earlier in range(later))
        rank += levels[later] - jnp.stack([count(later, root & present[later]) for root in roots]).max(0)

    def is_nested(factor: int) -> Array:
        split = (bounds[factor][:, 1::2] != ~bounds[factor][:, 2::2]) & present[factor][:, None]
        return (count(factor, split) == 0).any(1)

    nested = jnp.stack(list(map(is_nested, every)))
    unnested = 1 + jnp.where(nested, 0, jnp.stack(levels) - 1).sum(0, dtype=jnp.int32)
    unnested = jnp.where(nested.any(0), jnp.minimum(unnested, rank), rank)
    return Connections(rank, unnested, present, [pairs[0, later] for later in every[1:]])


def _components(factors: Factors, earlier: int, later: int) -> tuple[Array, Array]:
    """Trees of the later factor's levels are hooked onto their least neighbour and flattened, so few rounds do."""

    def flatten(parent: Array) -> Array:
        return lax.while_loop(lambda parent: (parent[parent] != parent).any(), lambda parent: parent[parent], parent)

    def hook(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        _, parent, _ = state
        reached = factors.least(lambda part: factors.spread(part, later, parent), earlier, none)
        least = factors.least(lambda part: factors.spread(part, earlier, reached), later, parent)
        return reached, flatten(parent.at[parent].min(least)), (least != parent).any()

    none, own = factors.room(earlier, like=np.int32(NONE)), jnp.arange(len(factors.cells[later].owner), dtype=jnp.int32)
    return lax.while_loop(lambda state: state[2], hook, (none, own, jnp.array(True)))[:2]
