"""The least-squares effects of factors on columns: sum, spread, repeat.

The first factor is eliminated exactly, by its means. The others solve what is left, the Schur complement, by conjugate
gradients with each level's weight as the preconditioner. A round starts from the true residuals, so it removes the
rounding error of the one before, and only such a start can declare a column settled. Every scalar belongs to one fit
and one column, and a fit that has settled stands still.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq._input.types import Array, Words
from jaxlsq._input.words import minus, unflushed
from jaxlsq._kernels.native import stored
from jaxlsq._layouts.factors import Factors, Part

# The gradient is brought below this power of epsilon, relative to the residuals: 1e-12, or 5e-6 in float32. What is
# left lies in the span of the factors, and so moves the slopes only by its square.
DIGITS = 0.77
# What a residual may be off by, in epsilons of the effects that were taken from it.
ROUNDING = 8
MAX_ROUNDS = 8
# In exact arithmetic a chain of levels, the weakest connection there is, needs a step per level.
STEPS_PER_LEVEL, SPARE_STEPS, MAX_STEPS = 10, 200, 100_000


class Residue(NamedTuple):
    """What is known of the residuals of each column, (fits, columns). All but `settled` are weighted norms."""

    before: Array  # of the column as it came
    after: Array  # zero if the nuisance explains the column
    rounding: Array  # of the error that lies outside the span of the nuisance
    doubt: Array  # of all the error
    settled: Array


class Removal(NamedTuple):
    """A column less `shift` and then less the effects is its residuals, so that large offsets cost no digits."""

    shift: Array  # (levels, columns), of the first factor
    effects: list[Array]  # (levels, columns) for each factor
    residue: Residue
    mean: Array  # (fits, columns)
    variation: Array  # the weighted squares about it; zero if they are only rounding


def less_effects(words: Words, spread: Callable[[int, Array], Array], shift: Array, effects: Sequence[Array]) -> Array:
    fitted = spread(0, effects[0])
    for factor, values in enumerate(effects[1:], 1):
        fitted = fitted + spread(factor, values)
    return minus(words, spread(0, shift)) - fitted


def find_effects(factors: Factors, words: Words, work: np.dtype, eps: float, aim: Sequence[Array] = ()) -> Removal:
    """For columns (n, c), to a precision of `eps`. Values that are not finite count as zero.

    Each level's weighted residuals add up to zero, or to its `aim`, which derivatives need.
    """
    solver = _Solver(factors, words, work, eps, aim)
    state = lax.while_loop(lambda state: state.active.any(), solver.improve, solver.start())
    mean, variation = solver.about_mean(state)
    before = state.size + solver.per_fit(0, solver.weight[0] * solver.shift**2) + state.moved
    rounding, after = jnp.sqrt(solver.noise(state.moved, state.size)), jnp.sqrt(state.size)
    doubt = 2 * (1 + state.steps) * (solver.tolerance * after + rounding)
    # Squares that have overflowed or underflowed prove nothing.
    kind, nonzero = np.finfo(work), solver.per_fit(0, jnp.abs(solver.shift) + jnp.abs(state.effects[0])) > 0
    in_range = jnp.isfinite(before) & ((before > kind.tiny / kind.eps**4) | ((before == 0) & ~nonzero))
    after = jnp.where(in_range & (after <= doubt) & state.settled, 0, after)
    residue = Residue(jnp.sqrt(before), after, rounding, doubt, state.settled & in_range)
    return Removal(
        solver.shift,
        state.effects,
        residue._replace(after=jnp.where(in_range, after, np.float32("inf"))),
        mean,
        variation,
    )


class _Standing(NamedTuple):
    effects: list[Array]
    gradient: Array  # (levels, c) of all factors but the first, end to end
    size: Array  # (fits, c): the weighted squares of the residuals
    moved: Array  # and those of the effects
    steps: Array
    settled: Array
    active: Array
    number: Array
    # After the first factor alone: its effects, and the size.
    first_effects: Array
    first_size: Array


class _Search(NamedTuple):
    """The state of conjugate gradients."""

    first: Array
    others: Array
    gradient: Array
    direction: Array
    length: Array  # (fits, c): the squared norm of the gradient
    steps: Array
    active: Array


class _Solver:
    def __init__(self, factors: Factors, words: Words, work: np.dtype, eps: float, aim: Sequence[Array]) -> None:
        self.factors, self.words, self.work, self.aim = factors, words, work, aim
        self.eps, self.tolerance, self.columns = eps, eps**DIGITS, words[0].shape[-1]
        self.others = range(1, len(factors.cells))

        def first_terms(part: Part) -> list[Array]:
            values = self.values(part)[0]
            return [values, *[jnp.ones_like(values[:, :1])] * len(factors.cells)]

        every = range(len(factors.cells))
        sums, *self.weight = factors.sum(first_terms, [0, *every], [self.zeros(0), *(self.zeros(f, 1) for f in every)])
        self.inverse = [jnp.where(weight > 0, 1 / weight, 0) for weight in self.weight]
        self.shift = stored(sums * self.inverse[0])  # or a fused subtraction would not round it as it is returned
        self.owner = self.joined([cells.owner for cells in factors.cells], jnp.zeros(0, jnp.int32))
        self.preconditioner = self.joined(self.inverse, self.inverse[0][:0])

    def zeros(self, factor: int, columns: int | None = None) -> Array:
        return self.factors.room(factor, self.columns if columns is None else columns, like=self.work.type(0))

    def values(self, part: Part) -> Words:
        words = part(self.words)
        finite = jnp.isfinite(words[0])
        return tuple(jnp.where(finite, unflushed(word, self.work), 0) for word in words)

    def per_fit(self, factor: int, values: Array) -> Array:
        return self.factors.per_fit(self.factors.cells[factor].owner, values)

    def joined(self, per_factor: Sequence[Array], empty: Array) -> Array:
        return jnp.concatenate([empty, *per_factor[1:]])

    def apart(self, joined: Array) -> list[Array]:
        return jnp.split(joined, np.cumsum([len(weight) for weight in self.weight[1:-1]], dtype=int))

    def length(self, gradient: Array) -> Array:
        return self.factors.per_fit(self.owner, gradient * (gradient * self.preconditioner))

    def noise(self, moved: Array, size: Array) -> Array:
        return (ROUNDING * self.eps) ** 2 * (moved + size)

    def start(self) -> _Standing:
        zeros = jnp.zeros((self.factors.fits, self.columns), self.work)
        effects = [self.zeros(factor) for factor in range(len(self.weight))]
        gradient = self.joined(effects, effects[0][:0])
        return _Standing(
            effects, gradient, zeros, zeros, zeros, zeros != 0, zeros == 0, jnp.int32(0), effects[0], zeros
        )

    def measure(self, state: _Standing) -> _Standing:
        """Remove the first factor's means from the true residuals, and judge what is left."""
        factors, effects = self.factors, state.effects

        def residuals(part: Part) -> Array:
            return less_effects(self.values(part), lambda f, v: factors.spread(part, f, v), self.shift, effects)

        sums, squares = factors.sum(lambda part: [r := stored(residuals(part)), r * r], [0, 0], [self.zeros(0)] * 2)
        sums = sums - self.aim[0] if self.aim else sums
        means = jnp.where(factors.per_level(factors.cells[0].owner, state.active), sums * self.inverse[0], 0)
        effects = [effects[0] + means, *effects[1:]]
        gradient, removed, size = state.gradient, self.per_fit(0, sums * means), self.per_fit(0, squares)
        if self.others:
            found = factors.sum(
                lambda part: [residuals(part)] * len(self.others), self.others, list(map(self.zeros, self.others))
            )
            gradient = jnp.concatenate(found) - (jnp.concatenate(self.aim[1:]) if self.aim else 0)
        moved = sum(self.per_fit(f, self.weight[f] * values**2) for f, values in enumerate(effects))
        # Adding up means is itself inexact, so large ones need another round.
        noise = self.noise(moved, size)
        settled = (removed <= self.tolerance * size + noise) & (
            self.length(gradient) <= self.tolerance**2 * size + noise
        )
        size = jnp.maximum(size - removed, 0)
        size, moved, settled = (
            jnp.where(state.active, new, old)
            for new, old in zip((size, moved, settled), (state.size, state.moved, state.settled))
        )
        active = state.active & ~settled & jnp.isfinite(size) & (state.number < MAX_ROUNDS) & (state.steps < MAX_STEPS)
        is_first = state.number == 0 if self.others else True
        first = jnp.where(is_first, effects[0], state.first_effects), jnp.where(is_first, size, state.first_size)
        return _Standing(effects, gradient, size, moved, state.steps, settled, active, state.number + 1, *first)

    def about_mean(self, state: _Standing) -> tuple[Array, Array]:
        """Each column's mean, and its squares about it: those within the first factor's levels and between them."""
        weight, owner = self.weight[0], self.factors.cells[0].owner

        def mean(values: Array) -> Array:
            total = self.per_fit(0, weight)
            return self.per_fit(0, weight * values) / jnp.where(total > 0, total, 1)

        rough = stored(mean(self.shift))
        offsets = (self.shift - self.factors.per_level(owner, rough)) + state.first_effects
        rest = mean(offsets)
        squares = state.first_size + self.per_fit(0, weight * (offsets - self.factors.per_level(owner, rest)) ** 2)
        rounding = ROUNDING * self.eps * self.per_fit(0, weight * (state.first_effects**2 + offsets**2))
        return rough + rest, jnp.where(squares > rounding, squares, 0)

    def improve(self, state: _Standing) -> _Standing:
        if not self.others:
            return self.measure(state)
        length = self.length(state.gradient)
        goal = (self.tolerance**2 * jnp.maximum(state.size, length) + self.noise(state.moved, state.size)) / 16
        levels = self.factors.per_fit(self.owner, (self.preconditioner > 0).astype(self.work))
        limit = jnp.minimum(state.steps + STEPS_PER_LEVEL * levels + SPARE_STEPS, MAX_STEPS)
        start = _Search(
            self.zeros(0), jnp.zeros_like(state.gradient), state.gradient, state.gradient * self.preconditioner,
            length, state.steps, state.active & (length > goal),
        )  # fmt: skip
        found = lax.while_loop(lambda search: search.active.any(), lambda search: self.step(search, goal, limit), start)
        effects = [old + change for old, change in zip(state.effects, [found.first, *self.apart(found.others)])]
        return self.measure(state._replace(effects=effects, steps=found.steps))

    def step(self, search: _Search, goal: Array, limit: Array) -> _Search:
        factors, parts = self.factors, self.apart(search.direction)

        def fitted(part: Part) -> Any:
            return sum(factors.spread(part, factor, values) for factor, values in zip(self.others, parts))

        means = factors.sum(lambda part: [fitted(part)], [0], [self.zeros(0)])[0] * self.inverse[0]
        image = jnp.concatenate(
            factors.sum(
                lambda part: [fitted(part) - factors.spread(part, 0, means)] * len(parts),
                self.others,
                list(map(self.zeros, self.others)),
            )
        )
        curvature = factors.per_fit(self.owner, search.direction * image)
        active = search.active & (curvature > 0)

        def scaled(owner: Array, ratio: Array, values: Array) -> Array:
            return jnp.where(factors.per_level(owner, active), factors.per_level(owner, ratio) * values, 0)

        size = search.length / curvature
        gradient = search.gradient - scaled(self.owner, size, image)
        length, steps = self.length(gradient), search.steps + active
        return _Search(
            search.first - scaled(factors.cells[0].owner, size, means),
            search.others + scaled(self.owner, size, search.direction),
            gradient,
            gradient * self.preconditioner + scaled(self.owner, length / search.length, search.direction),
            length,
            steps,
            active & (length > goal) & (steps < limit),
        )
