"""What absorbed factors add to a fit: their table of effects, and each row's leverage."""

import functools
import operator
from collections.abc import Sequence

import jax
import numpy as np

from jaxlsq._api.partialling.reduced import Reduced
from jaxlsq._api.result import make_fit
from jaxlsq._engine.absorbing import Levels
from jaxlsq._engine.by_cell import add_up, spread
from jaxlsq._engine.whole_fits import Room
from jaxlsq._inference.either import numpy_or_jit, total
from jaxlsq._inference.nuisance import Effects, LevelTable
from jaxlsq._input.arrays import is_jax, known, namespace, nan_unless
from jaxlsq._input.labels import Names
from jaxlsq._input.problem import Problem
from jaxlsq._input.types import Array
from jaxlsq._input.words import EXACT_EPSILON
from jaxlsq._layouts.cells import Cells, on_host
from jaxlsq._solve.connections import Connections

# Leverage needs a dummy for each level of all factors but the largest. These are the most for one fit, the most values
# in them, and the number that there is room for if the codes are on a device, where the levels cannot be counted first.
MAX_DUMMIES, MAX_VALUES, TRACED_DUMMIES = 2048, 1 << 28, 64


@numpy_or_jit
def effect_tables(
    cells: list[Cells], of_y: list[Array], others: list[tuple[list[Array], Array]], found: Connections, solved: Array
) -> tuple[Effects, ...]:
    """From each factor's effects on y, and on `others` columns that have coefficients (*batch, groups, k, columns)."""
    xp, (*batch, groups, _) = namespace(cells, of_y, others, found, solved), solved.shape

    def per_level(factor: int, values: Array) -> Array:
        return values if groups == 1 else spread(cells[factor].owner, values)

    effects = [
        own - sum(total(parts[factor][..., None, :] * per_level(factor, known(coef))) for parts, coef in others)
        for factor, own in enumerate(of_y)
    ]
    for factor, (first, own) in enumerate(found.components, 1):
        effects[0] = effects[0] + spread(first, effects[factor])
        effects[factor] = effects[factor] - spread(own, effects[factor])

    def table(factor: int) -> Effects:
        owner, effect = cells[factor].owner, effects[factor]
        count = add_up(owner, xp.ones_like(owner), groups)
        stop = xp.broadcast_to(xp.cumsum(count, -1, np.int32), (*batch, groups))
        effect = nan_unless(found.present[factor][..., None] & per_level(factor, solved), effect)
        components = [found.components[factor - 1][1]] if factor else [pair[0] for pair in found.components]
        shape = (*batch, 1, 1, owner.shape[-1])
        code, *components = (
            xp.broadcast_to(row[..., None, None, :], shape) for row in (cells[factor].label, *components)
        )
        start, stop = (xp.broadcast_to(end[..., None], solved.shape) for end in (stop - count, stop))
        return Effects(start, stop, LevelTable(code, effect.mT[..., None, :, :], (*components,)))

    return tuple(map(table, range(len(cells))))


def joined(tables: dict[tuple[slice, ...], Effects], whole: Effects, batch: tuple[int, ...]) -> Effects:
    """One factor's effects in all shares of a call, by their places. `whole` has every fit's place in its own share."""
    places = sorted(tables, key=lambda place: place[0].start)
    parts = [tables[place].table for place in places]
    sizes = [part.code.shape[-1] for part in parts]
    if not batch:
        offset = np.repeat(np.cumsum([0, *sizes[:-1]], dtype=np.int32), [at.stop - at.start for (at,) in places])[
            :, None
        ]
        table = jax.tree.map(lambda *leaves: np.concatenate(leaves, -1), *parts)
        return Effects(whole.start + offset, whole.stop + offset, table)

    def stacked(*leaves: np.ndarray) -> np.ndarray:
        room = np.zeros((*batch, *leaves[0].shape[len(batch) : -1], max(sizes)), leaves[0].dtype)
        for place, leaf in zip(places, leaves):
            room[place][..., : leaf.shape[-1]] = leaf
        return room

    return whole._replace(table=jax.tree.map(stacked, *parts))


def leverage(problem: Problem, levels: Levels, room: Room) -> Array:
    """(*batch, n), per unit of weight. It is huge in a fit that has more levels than there was room for."""
    n, groups, model = problem.sizes[0], problem.model.num_groups or 1, problem.model
    factors = levels.cells
    if not is_jax(factors):  # the largest needs no dummies
        codes = None if problem.codes is None else np.asarray(problem.codes)
        factors = [on_host(codes, cells.ids, groups, compact=True) for cells in factors]
        factors.sort(key=lambda cells: -cells.owner.shape[-1])
    first, *others = factors
    weights = np.ones((*[1] * len(problem.batch), n), model.result) if levels.weights is None else levels.weights
    found = _of_means(first, weights)
    if not others:
        return found
    dummies, beyond = _dummies(others, groups, problem.batch)
    model = model._replace(precision=(EXACT_EPSILON,), unpenalised=0)
    own = problem._replace(X=(dummies,), y=(dummies[..., :1],), model=model, names=Names(), multi_target=False)
    reduced = Reduced(own).without(Levels([first], levels.weights), room)[0]
    fit = make_fit(reduced.problem._replace(jax_result=is_jax(reduced.problem.arrays)), reduced.solve())
    rest = fit.leverage(reduced.problem.X[0], None if problem.codes is None else problem.codes.ravel())
    return namespace(found, rest, beyond).where(beyond, np.finfo(np.float32).max ** 0.5, found + known(rest))


@numpy_or_jit
def _of_means(cells: Cells, weights: Array) -> Array:
    weight = spread(cells.ids, add_up(cells.ids, known(weights), cells.owner.shape[-1]))
    return 1 / namespace(weight).where(weight > 0, weight, 1)


def _dummies(factors: Sequence[Cells], groups: int, batch: tuple[int, ...]) -> tuple[Array, Array]:
    """(*batch, n, columns), in which each fit numbers its own levels, and flags for the rows that found no column."""
    xp, n = namespace(factors), factors[0].ids.shape[-1]
    numbers = []
    for ids, owner, _ in factors:
        count = add_up(owner, xp.ones_like(owner), groups)
        numbers.append(xp.where(ids < 0, -1, ids - spread(spread(ids, owner), xp.cumsum(count, -1, np.int32) - count)))
    widths = [min(n, TRACED_DUMMIES) if is_jax(own) else max(int(own.max()) + 1, 1) for own in numbers]
    if sum(widths) > MAX_DUMMIES or sum(widths) * n > MAX_VALUES:
        raise ValueError(
            f"HC2 and HC3 need each row's leverage, and so a dummy for each of the {sum(widths):,} levels beside the "
            f"largest factor's. The limits are {MAX_DUMMIES:,} dummies and {MAX_VALUES:,} values; use HC1 or Cluster"
        )
    columns = [np.arange(size, dtype=np.int32).reshape(*[1] * len(batch), 1, size) for size in widths]
    dummies = [xp.broadcast_to(own, (*batch, n))[..., None] == column for own, column in zip(numbers, columns)]
    return xp.concatenate(dummies, -1).astype(np.int8), functools.reduce(
        operator.or_, map(operator.ge, numbers, widths)
    )
