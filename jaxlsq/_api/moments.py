"""Partial results that add up."""

import dataclasses
import functools
import math
import operator
from typing import Any

import jax
import numpy as np

from jaxlsq._api.result import Fit, make_fit
from jaxlsq._api.stored import Stored
from jaxlsq._api.transfers import constants_may_move
from jaxlsq._engine.blocks import host_plan
from jaxlsq._engine.moment_rules import REDUCE, Encoded, from_bits, merge_encoded, solve_encoded, to_bits
from jaxlsq._engine.per_fit import PerFit, on_host
from jaxlsq._engine.placement import is_on_host, to_jax, viewed
from jaxlsq._engine.run import as_targets, run
from jaxlsq._input.annotations import ArrayLike, DTypeLike, Missing
from jaxlsq._input.arrays import is_jax, is_traced, namespace
from jaxlsq._input.labels import Names, agreed_names
from jaxlsq._input.problem import Problem, as_codes, as_ridge, check_codes, check_flag, prepare
from jaxlsq._input.types import FLOAT32, Array, Model
from jaxlsq._layouts.layout import State
from jaxlsq._solve.moments import merge_bits, solve_bits
from jaxlsq._solve.packing import Packing


@dataclasses.dataclass(frozen=True)
class Signature:
    """What is static about `Moments`."""

    columns: int
    targets: int | None  # None if y came without an axis of targets
    grouped: bool
    shared: bool  # the targets have the same rows and weights; if not, each has a design of its own
    compute_dtype: str | None
    names: Names = Names()  # noqa: RUF009

    @property
    def packing(self) -> Packing:
        return Packing(self.columns, self.targets if self.shared and self.targets is not None else 1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Moments(Stored):
    """All that a fit needs to know of some rows: an immutable pytree that merges with `+`, in any order.

    Its leaves are an encoding. Move, stack, select or zero them, but do no arithmetic on them.
    """

    _state: Encoded  # (*batch, groups, designs, ...); without groups there is one
    _form: Signature = dataclasses.field(metadata={"static": True})

    # Makes NumPy leave `np.int64(0) + moments` to `__radd__`.
    __array_ufunc__ = None

    @property
    def num_groups(self) -> int | None:
        """The number of groups, or None if the rows were not grouped."""
        return self._lead[-2] if self._form.grouped else None

    @constants_may_move
    def __add__(self, other: Moments) -> Moments:
        """The moments of the rows of both. The one with fewer groups counts as having no rows in the others."""
        if not isinstance(other, Moments):
            return self if isinstance(other, int | np.integer) and other == 0 else NotImplemented
        a, b = _matched(self, other)
        model = a._model(np.promote_types(a._state.nudge.dtype, b._state.nudge.dtype), jax_result=is_jax(a, b))
        groups, packing = max(a._lead[-2], b._lead[-2]), a._form.packing
        lead = (*a._lead[:-2], groups, a._lead[-1])
        if is_on_host((a, b)) or 0 in lead:
            with viewed(() if 0 in lead else (a, b)):
                # `on_host` pads at the end, which is where the missing groups are only if there is no batch.
                rows = ((part._padded(groups) if len(lead) > 2 else part)._rows() for part in (a, b))
                bits = on_host(PerFit(merge_bits, packing, model._replace(result=FLOAT32)), *rows)
            state = _placed(bits.reshape(*lead, packing.size), model.result, like=(a, b))
        else:
            state = merge_encoded((packing, model), *(part._padded(groups)._as(model.result) for part in (a, b)))
        return Moments(state, a._form)

    __radd__ = __add__  # `sum` starts from 0

    @constants_may_move
    def sum(self, axis: int = 0) -> Moments:
        """Merge along a leading axis, such as the one that `vmap` or `all_gather` adds."""
        rank = len(self._lead) - 2
        if not -rank <= operator.index(axis) < rank or self._lead[axis % rank] == 0:
            raise ValueError(
                f"axis {axis} is not one of the leading axes {self._lead[:-2]} of these moments, or is empty"
            )

        def take(parts: Moments, index: slice | int) -> Moments:
            return jax.tree.map(lambda leaf: leaf[(*[slice(None)] * (axis % rank), index)], parts)

        parts, size, odd = self, self._lead[axis % rank], []
        while size > 1:
            odd += [take(parts, size - 1)] if size % 2 else []
            size //= 2
            parts = take(parts, slice(size)) + take(parts, slice(size, 2 * size))
        return functools.reduce(operator.add, odd, take(parts, 0))

    @constants_may_move
    def regroup(self, codes: ArrayLike, num_groups: int) -> Moments:
        """Move group i to position `codes[i]` of `num_groups`. A negative code discards its group."""
        if self.num_groups is None:
            raise ValueError("these moments have no groups to move; pass groups= to moments()")
        if is_traced(codes):
            raise TypeError("codes is traced; regroup needs concrete codes, so close over a NumPy array")
        if np.shape(codes) != (self.num_groups,):
            raise ValueError(
                f"codes has shape {np.shape(codes)}; it must hold one code for each of {self.num_groups} groups"
            )
        codes = np.asarray(as_codes(codes, self.num_groups)).astype(np.int64)
        if operator.index(num_groups) < 0:
            raise ValueError(f"num_groups must not be negative, but is {num_groups}")
        check_codes(codes, num_groups)
        moved, source = np.flatnonzero(codes >= 0), np.full(num_groups, -1)
        source[codes[moved]] = moved
        if len(repeated := moved[source[codes[moved]] != moved]):
            raise ValueError(
                f"codes sends several groups to position {codes[repeated[0]]}; regroup each alone and add the results"
            )
        return self._take_groups(source)

    @constants_may_move
    def solve(self, ridge: ArrayLike = 0.0, intercept: bool = True) -> Fit:
        """The fit of all the rows, with `ridge` and `intercept` as in `fit`.

        The rows cannot be read again, so an OK float64 fit promises 9 digits; short of that it is ILL_CONDITIONED.
        """
        check_flag(intercept, "intercept")
        if self._form.columns == 0 and not intercept:
            raise ValueError("X had no columns and intercept=False, so there is nothing to fit")
        return self._solve(as_ridge(ridge, self._lead[:-2], self.num_groups, self._form.targets), bool(intercept))

    def _solve(self, ridge: Array | None, intercept: bool) -> Fit:
        batch, targets = self._lead[:-2], self._form.targets
        source = self._unshared() if ridge is not None and ridge.shape[-1] > 1 else self
        lead, packing, jax_result = source._lead, source._form.packing, is_jax(self, ridge)
        model = self._model(self._state.nudge.dtype, jax_result)._replace(intercept=intercept)
        if is_on_host((self, ridge)) or 0 in lead:
            bits = source._rows()
            penalty = None if ridge is None or 0 in lead else np.broadcast_to(ridge, lead).astype(float).ravel()
            with viewed(() if 0 in lead else (self, ridge)):
                solution = on_host(PerFit(solve_bits, packing, model), bits, penalty)
            if not jax_result and bits[:, 0].max(initial=0) > np.iinfo(np.int32).max:
                solution = solution._replace(nobs=bits[:, :1].copy())
            solution = jax.tree.map(lambda leaf: leaf.reshape(*lead, *leaf.shape[1:]), solution)
        else:
            traced = None if ridge is None else jax.numpy.broadcast_to(ridge.astype(model.result), lead)
            solution = solve_encoded((packing, model), source._as(model.result), traced)

        def join_targets(leaf: Array) -> Array:
            return leaf.reshape(*lead[:-1], lead[-1] * leaf.shape[len(lead)], *leaf.shape[len(lead) + 1 :])

        model = model._replace(num_groups=self.num_groups)
        problem = Problem((), (), None, ridge, None, batch, model, targets is not None, jax_result, self._form.names)
        return make_fit(problem, jax.tree.map(join_targets, solution), also=self)

    def __repr__(self) -> str:
        form, known_shape = self._form, hasattr(self._state.words, "shape")
        sizes = {"batch": self._lead[:-2] or None, "groups": self.num_groups} if known_shape else {}
        sizes |= {"columns": form.columns, "targets": form.targets}
        return f"Moments({', '.join(f'{name}={size}' for name, size in sizes.items() if size is not None)})"

    @property
    def _lead(self) -> tuple[int, ...]:
        return self._state.words.shape[:-2]

    def _model(self, result: Any, jax_result: bool) -> Model:
        result = np.dtype(jax.dtypes.canonicalize_dtype(result) if jax_result else result)
        work = None if self._form.compute_dtype is None else np.dtype(self._form.compute_dtype)
        return Model(intercept=True, drop=False, result=result, work=work, precision=(0.0,))

    def _rows(self) -> np.ndarray:
        size = self._form.packing.size
        return np.zeros((0, size), np.int64) if 0 in self._lead else to_bits(self._state).reshape(-1, size)

    def _as(self, result: np.dtype) -> Encoded:
        return self._state._replace(nudge=self._state.nudge.astype(result))

    def _padded(self, groups: int) -> Moments:
        source = np.arange(groups)
        return self if groups == self._lead[-2] else self._take_groups(np.where(source < self._lead[-2], source, -1))

    def _take_groups(self, source: np.ndarray) -> Moments:
        """Group i of the result is group `source[i]`, or empty where that is negative."""
        axis, (target,) = len(self._lead) - 2, np.nonzero(source >= 0)
        before: tuple[Any, ...] = (slice(None),) * axis

        def take(leaf: Array) -> Array:
            shape, values = (*leaf.shape[:axis], len(source), *leaf.shape[axis + 1 :]), leaf[(*before, source[target])]
            if is_jax(leaf):
                return jax.numpy.zeros_like(leaf, shape=shape).at[(*before, target)].set(values)
            result = np.zeros(shape, leaf.dtype)
            result[(*before, target)] = values
            return result

        if is_on_host(self):
            return Moments(_placed(take(to_bits(self._state)), self._state.nudge.dtype, like=self), self._form)
        return jax.tree.map(take, self)

    def _unshared(self) -> Moments:
        """The same moments with a design for each target."""
        if not self._form.shared:
            return self
        slots, axis = self._form.packing.by_target(), len(self._lead) - 1
        state = jax.tree.map(lambda leaf: namespace(leaf).take(leaf.squeeze(axis), slots, axis), self._state)
        return Moments(state, dataclasses.replace(self._form, shared=False))


def _matched(a: Moments, b: Moments) -> tuple[Moments, Moments]:
    """Both in one form, if they describe the same regressions."""
    if (a._form.columns, a._form.targets, a._form.grouped, a._lead[:-2]) != (
        b._form.columns, b._form.targets, b._form.grouped, b._lead[:-2]
    ):  # fmt: skip
        raise ValueError(f"cannot add {a} and {b}; only the number of groups may differ")
    works = [host_plan().settle(part._model(FLOAT32, False)).work for part in (a, b)]
    if works[0] != works[1]:
        raise ValueError(f"cannot add moments computed in {works[0]} and {works[1]}; give both the same compute_dtype")
    names = agreed_names(a._form.names, b._form.names, "the other part")
    a, b = (Moments(part._state, dataclasses.replace(part._form, names=names)) for part in (a, b))
    return (a, b) if a._form.shared == b._form.shared else (a._unshared(), b._unshared())


def _placed(bits: np.ndarray, result: np.dtype, like: Any) -> Encoded:
    """Packed sums from the host, in the array type and on the device of the arrays `like`."""
    encoded = from_bits(bits, result)
    return to_jax(encoded, like) if is_jax(like) else encoded


@constants_may_move
def moments(
    X: ArrayLike,
    y: ArrayLike,
    groups: ArrayLike | None = None,
    *,
    num_groups: int | None = None,
    weights: ArrayLike | None = None,
    missing: Missing = "propagate",
    multi_target: bool | None = None,
    compute_dtype: DTypeLike | None = None,
) -> Moments:
    """Reduce rows to a small partial result, to be added to others and then solved.

    The arguments are those of `fit`, or with `groups` those of `fit_groups`.

    >>> (moments([0, 1, 2], [1, 3, 2]) + moments([3, 4], [5, 4])).solve().params
    array([1.4, 0.8])
    """
    if groups is None and num_groups is not None:
        raise ValueError(f"num_groups is {num_groups} but groups is None; give an integer code per row")
    problem = prepare(
        X, y, groups, num_groups=num_groups, weights=weights, missing=missing, multi_target=multi_target,
        compute_dtype=compute_dtype,
    )  # fmt: skip
    (_, p, k), model, rank = problem.sizes, problem.model, len(problem.batch)
    # Decided without looking at the values, so that every part of a stream or a scan has one form.
    shared = k == 1 or not (model.drop or k == 0 or (problem.weights is not None and problem.weights.shape[-1] > 1))
    work = None if model.work is None else model.work.name
    form = Signature(p, k if problem.multi_target else None, groups is not None, shared, work, problem.names)
    state = _reduce(problem if shared else problem.unshared(), form.packing)
    return Moments(state if shared else as_targets(state, rank), form)


def _reduce(problem: Problem, packing: Packing) -> Encoded:
    """(*batch, groups, 1, ...), for a problem whose targets share their design."""
    groups = problem.model.num_groups
    shape = (*problem.batch, 1 if groups is None else groups, 1, packing.size)
    found = run(REDUCE, problem, State()) if problem.sizes[0] * math.prod(shape) else np.zeros(shape, np.int64)
    return found if isinstance(found, Encoded) else _placed(found, problem.model.result, like=problem.arrays)
