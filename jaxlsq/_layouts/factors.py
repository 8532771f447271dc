"""The layout of factors: spread each level's values to its rows, and sum rows to levels and levels to fits."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxlsq._input.types import Array
from jaxlsq._kernels.native import cut, loop
from jaxlsq._layouts.cells import Cells

# Picks the rows of a step out of a pytree of arrays (n, ...).
type Part = Callable[[Any], Any]


@dataclasses.dataclass
class Factors:
    """The rows of all fits end to end. A row in a negative cell does not exist, nor one whose weight is no use."""

    cells: Sequence[Cells]
    weights: Array | None  # (n,)
    fits: int
    step: int  # rows at a time, so that nothing is stored per row

    def room(self, factor: int, *shape: int, like: Any) -> Array:
        """A value (levels, *shape) for each level of a factor."""
        return jnp.full((len(self.cells[factor].owner), *shape), like)

    def spread(self, part: Part, factor: int, values: Array) -> Array:
        return values.at[part(self.cells[factor].ids)].get(mode="clip", wrap_negative_indices=False)

    def sum(self, terms: Callable[[Part], Sequence[Array]], factors: Sequence[int], sums: Sequence[Array]) -> list[Any]:
        """Add each term (rows, columns), weighted, to the levels of its factor."""

        def add(levels: Any, term: Array, weights: Array | None) -> Array:
            return levels.add(term if weights is None else term * weights[:, None], **_DROP)

        return self._each_step(add, terms, factors, sums)

    def least(self, terms: Callable[[Part], Array], factor: int, start: Array) -> Array:
        """The minimum of a term over each level's rows, and of `start`."""
        return self._each_step(lambda at, term, _: at.min(term, **_DROP), lambda p: [terms(p)], [factor], [start])[0]

    def _each_step(self, combine: Any, terms: Any, factors: Sequence[int], results: Sequence[Array]) -> list[Array]:
        n = len(self.cells[0].ids)
        size = min(self.step, n)

        def step(number: Array, results: list[Array]) -> list[Array]:
            start = jnp.minimum(number * size, n - size)  # the last step overlaps its neighbour

            def part(arrays: Any) -> Any:
                return jax.tree.map(lambda leaf: cut(leaf, start, size), arrays)

            exists = True if n % size == 0 else start + jnp.arange(size, dtype=jnp.int32) >= number * size
            if (weights := part(self.weights)) is not None:
                exists &= (weights > 0) & jnp.isfinite(weights)
            ids = [jnp.where(exists, part(self.cells[factor].ids), -1) for factor in factors]
            return [combine(result.at[own], term, weights) for result, own, term in zip(results, ids, terms(part))]

        return step(jnp.int32(0), list(results)) if size == n else loop(0, -(-n // size), step, list(results))

    def per_fit(self, owner: Array, values: Array) -> Array:
        """From (levels, ...) to (fits, ...). Levels without rows must hold zeros."""
        if self.fits == 1:
            return values.sum(0, keepdims=True, dtype=values.dtype)
        return jnp.zeros_like(values, shape=(self.fits, *values.shape[1:])).at[owner].add(values, **_DROP)

    def per_level(self, owner: Array, values: Array) -> Array:
        """From (fits, ...) to what broadcasts with (levels, ...)."""
        return values if self.fits == 1 else values.at[owner].get(mode="clip")


_DROP: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}
