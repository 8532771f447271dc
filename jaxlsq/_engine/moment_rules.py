"""What `Moments` holds, and the three operations on it with their derivatives.

Bit patterns have no derivative. So beside them travels a nudge to each sum, which is always zero and whose tangent is
the tangent of that sum. A nudge is taken about the centre as the result's type rounds it, which is a constant.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlsq._engine.derivatives.from_sums import harmless, tangents_from_sums
from jaxlsq._engine.derivatives.trees import is_zero, jvp_of, with_tangents
from jaxlsq._engine.job import Job, Rule
from jaxlsq._engine.per_fit import PerFit, on_device, over_words
from jaxlsq._engine.sealed import lenient, sealed
from jaxlsq._engine.unsealed import over_batch
from jaxlsq._input.types import Array, Centre, Model, Rows
from jaxlsq._kernels.lanes import einsum
from jaxlsq._kernels.plan import Plan
from jaxlsq._kernels.sums import Sums, shift
from jaxlsq._kernels.tiles import centred
from jaxlsq._layouts.layout import Solvable, State
from jaxlsq._layouts.tiled import Open
from jaxlsq._solve.moments import merge_bits, reduce_rows, round_bits, solve_bits
from jaxlsq._solve.packing import Packing
from jaxlsq._solve.solution import Solution


class Encoded(NamedTuple):
    words: Array  # (..., size, 2) of uint32: the halves of each slot of a `Packing`
    nudge: Array  # (..., size) in the result's type


def _each_fit(function: Callable[..., Any], rank: int) -> Callable[..., Any]:
    return functools.reduce(lambda inner, _: jax.vmap(inner), range(rank), function)


def _rounded(packing: Packing, model: Model, encoded: Encoded) -> Sums:
    values, nudge = (
        packing.split(on_device(PerFit(round_bits, packing, model), encoded.words)),
        packing.split(encoded.nudge),
    )
    return jax.tree.map(jnp.add, values, nudge)._replace(centre=values.centre, depth=None, precision=None)


def _as_nudge(packing: Packing, sums: Sums) -> Array:
    unused = jnp.zeros_like(sums.weight)
    centre = jnp.zeros_like(sums.first)
    return packing.join(sums._replace(count=unused, centre=centre, depth=unused, precision=centre[..., : packing.p]))


def _encoded_tangent(encoded: Encoded, nudge: Array) -> Encoded:
    return Encoded(jax.custom_derivatives.zero_from_primal(encoded.words, symbolic_zeros=True), nudge)


def _given(tangent: Any, primal: Array) -> Array:
    return jnp.zeros_like(primal) if is_zero(tangent) else tangent


def _reduce_on_device(layout: Solvable, state: State, model: Model) -> Encoded:
    words = lax.bitcast_convert_type(reduce_rows(layout, state, model), jnp.uint32)
    return Encoded(words, jnp.zeros(words.shape[:-1], model.result))


def _reduce_tangents(model: Model, rows: Rows, codes: Array | None, _: State, encoded: Encoded, moved: Any) -> Encoded:
    return _encoded_tangent(encoded, _reduce_tangent(model, rows, codes, encoded, moved))


# From the host it gives packed sums (*batch, groups, 1, size), and on a device their encoding.
REDUCE = Job(reduce_rows, rule=Rule(_reduce_tangents, _reduce_on_device), per_target="joint")


@lenient
def _reduce_tangent(model: Model, rows: Rows, codes: Array | None, encoded: Encoded, moved: dict[int, Array]) -> Array:
    packing = Packing(rows.X[0].shape[-1], rows.y[0].shape[-1])
    centre = _rounded(packing, model, encoded).centre

    def member(layout: Open, centre: Array, moved: dict[int, Array]) -> Array:
        def sums(rows: Rows) -> Sums:
            return layout.over(harmless(rows, model.drop)).sum(_open_sums, Centre.split(centre[:, 0], packing.p), model)

        return _as_nudge(packing, jvp_of(sums, layout.rows, moved)[1])[:, None]

    return over_batch(member, model, rows, codes, centre, moved)


def _open_sums(tile: Rows, centre: Centre, model: Model) -> Sums:
    Z, Y, w = centred(tile, centre, model)
    weighted = w[..., None] * jnp.concatenate([Z, Y], -1)
    squares = (weighted[..., Z.shape[-1] :] * Y).sum(1)
    return Sums(None, w.sum(1), None, weighted.sum(1), einsum("tni,tnj->tij", Z, weighted), squares)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def merge_encoded(options: tuple[Packing, Model], a: Encoded, b: Encoded) -> Encoded:
    return sealed(_merge_kernel, options, a, b, batch=a.nudge.ndim - 1, caller=merge_encoded)


def _merge_kernel(plan: Plan, options: tuple[Packing, Model], a: Encoded, b: Encoded) -> Encoded:
    words = over_words(plan, PerFit(merge_bits, *options), a.words, b.words)
    return Encoded(words, jnp.broadcast_to(a.nudge + b.nudge, words.shape[:-1]))


@functools.partial(merge_encoded.defjvp, symbolic_zeros=True)
def _merge_jvp(options: tuple[Packing, Model], primals: Any, tangents: Any) -> tuple[Encoded, Encoded]:
    encoded = merge_encoded(options, *primals)
    moved = [(part, tangent.nudge) for part, tangent in zip(primals, tangents) if not is_zero(tangent.nudge)]
    return encoded, _encoded_tangent(encoded, _merge_tangent(options, encoded, moved))


@lenient
def _merge_tangent(options: tuple[Packing, Model], merged: Encoded, moved: list[tuple[Encoded, Array]]) -> Array:
    packing, centre = options[0], _rounded(*options, merged).centre
    total = jnp.zeros_like(merged.nudge)
    for encoded, tangent in moved:
        sums = packing.split(tangent)._replace(centre=_rounded(*options, encoded).centre)
        total += _as_nudge(packing, _each_fit(shift, centre.ndim - 1)(sums, centre))
    return total


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def solve_encoded(options: tuple[Packing, Model], encoded: Encoded, ridge: Array | None) -> Solution:
    """`ridge` has the leading axes of the sums."""
    return sealed(_solve_kernel, options, encoded, ridge, batch=encoded.nudge.ndim - 1, caller=solve_encoded)


def _solve_kernel(plan: Plan, options: tuple[Packing, Model], encoded: Encoded, ridge: Array | None) -> Solution:
    """The nudge is an operand only so that JAX sees the solution depend on it."""
    words = jnp.broadcast_to(encoded.words, jnp.broadcast_shapes(encoded.words.shape, (*encoded.nudge.shape, 1)))
    return over_words(plan, PerFit(solve_bits, *options), words, ridge)


@functools.partial(solve_encoded.defjvp, symbolic_zeros=True)
def _solve_jvp(options: tuple[Packing, Model], primals: Any, tangents: Any) -> tuple[Solution, Solution]:
    (encoded, ridge), solution = primals, solve_encoded(options, *primals)
    d_ridge = None if ridge is None or is_zero(tangents[1]) else tangents[1]
    moved = _solve_tangents(options, encoded, _given(tangents[0].nudge, encoded.nudge), ridge, d_ridge, solution)
    return solution, with_tangents(solution, moved)


@lenient
def _solve_tangents(options: tuple[Packing, Model], encoded: Encoded, d_nudge: Array, *others: Any) -> dict[str, Array]:
    packing, model = options
    rule = _each_fit(functools.partial(tangents_from_sums, intercept=model.intercept), d_nudge.ndim - 1)
    return rule(_rounded(packing, model, encoded), packing.split(d_nudge), *others)


def from_bits(bits: np.ndarray, result: np.dtype) -> Encoded:
    """The encoding of NumPy rows (..., size) of int64. It takes no memory beyond theirs."""
    words = np.ascontiguousarray(bits).view(np.uint32).reshape(*bits.shape, 2)
    return Encoded(words, np.broadcast_to(np.zeros((), result), bits.shape))


def to_bits(encoded: Encoded) -> np.ndarray:
    return np.ascontiguousarray(encoded.words, np.uint32).view(np.int64)[..., 0]
