"""The one interface between kernels and rows. A layout spreads each fit's state to its rows, and sums rows to fits."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxlsq._input.types import Array, Centre, Model, Rows
from jaxlsq._kernels.array_products import cross_products
from jaxlsq._kernels.centres import median, snapped_mean
from jaxlsq._kernels.native import stored
from jaxlsq._kernels.sums import Sums
from jaxlsq._kernels.tiles import first_moments, is_filtered, only


class State(NamedTuple):
    """What a kernel is given for each fit: pytrees of arrays (fits, 1, ...) and (fits, k, ...).

    The engine takes them as (*batch, groups, k or 1, ...). If `design` differs by target, each is a fit of its own.
    """

    design: Any = None
    targets: Any = None


# Maps tiles (tiles, n, ...) and their fits' state (tiles, ...) to a pytree of sums (tiles, ...).
type Terms = Callable[[Rows, Any, Model], Any]
# Maps a layout and its fits' state to a pytree (fits, k or 1, ...).
type Kernel = Callable[[Any, State, Model], Any]


class Layout(abc.ABC):
    """The rows of a set of fits."""

    @abc.abstractmethod
    def sum(self, terms: Terms, state: Any, model: Model) -> Any:
        """`terms` added up over the tiles of each fit."""


class Solvable(Layout):
    """A layout with what the solver needs too. It is sealed from JAX's transformations, so it may hold any loop."""

    complete = True  # all the rows are on this device

    @abc.abstractmethod
    def sample(self) -> list[Rows]:
        """The first, middle and last row of each fit, usable or not."""

    @abc.abstractmethod
    def depth(self) -> Array:
        """(fits,): the longest chain of additions in `sum`, which sets its rounding error."""

    def repeat(self, unfinished: Callable[[Any], Array], step: Callable[[Any], Any], state: Any) -> Any:
        """A loop whose step may call `sum`."""
        return lax.while_loop(unfinished, step, state)

    def per_fit(self, function: Callable[..., Any], model: Model, *arguments: Any) -> Any:
        """`function(*arguments, model)`, a step that reads no rows."""
        return function(*arguments, model)

    def products(self, centre: Array | None, model: Model) -> Sums:
        """The sums about `centre` (fits, p + k), or else about a point near each fit's rows."""
        centre = self.centre(model) if centre is None else centre
        sums = self.sum(cross_products, Centre.split(centre, self.sample()[0].X[0].shape[-1]), model)
        return sums._replace(centre=centre, depth=self.depth())

    def centre(self, model: Model, mean: bool = False) -> Array:
        """(fits, p + k): the median of three rows. If those may be absent or weigh little, a read finds the mean."""
        samples = self.sample()
        rows = [
            jnp.concatenate([only(row.present, words[0])[:, 0].astype(model.work) for words in (row.X, row.y)], 1)
            for row in samples
        ]
        origin = jnp.zeros_like(rows[0])
        if not model.intercept:
            return origin
        if mean or is_filtered(samples[0], model) or not self.complete:
            sums = self.sum(first_moments, Centre.split(origin, samples[0].X[0].shape[-1]), model)
            return stored(snapped_mean(sums, rows if self.complete else [], model))
        return stored(median(rows[0], rows[1], rows[2], model))


@dataclasses.dataclass(frozen=True)
class Summed:
    """The kernel that only adds up `terms`."""

    terms: Terms

    def __call__(self, layout: Layout, state: Any, model: Model) -> Any:
        return layout.sum(self.terms, state, model)


@dataclasses.dataclass
class Sharded(Solvable):
    """Each device holds some rows of every fit. They exchange sums and nothing else."""

    local: Solvable
    axes: dict[str, int]
    complete = False

    def sum(self, terms: Terms, state: Any, model: Model) -> Any:
        return lax.psum(self.local.sum(terms, state, model), tuple(self.axes))

    def sample(self) -> list[Rows]:
        return self.local.sample()

    def depth(self) -> Array:
        return self._deepest(self.local.depth())

    def products(self, centre: Array | None, model: Model) -> Sums:
        local = self.local.products(self.centre(model) if centre is None else centre, model)
        sums = lax.psum(local._replace(centre=None, depth=None), tuple(self.axes))
        return sums._replace(centre=local.centre, depth=self._deepest(local.depth))

    def _deepest(self, depth: Array) -> Array:
        return lax.pmax(depth, tuple(self.axes)) + sum(self.axes.values())
