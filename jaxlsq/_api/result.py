"""The result of a fit."""

import dataclasses
from types import EllipsisType
from typing import Any, Literal

import jax
import numpy as np

from jaxlsq._api import display
from jaxlsq._api.selection import for_rows, select
from jaxlsq._api.stored import Stored
from jaxlsq._api.transfers import constants_may_move
from jaxlsq._engine.placement import to_jax
from jaxlsq._engine.sealed import default_plan
from jaxlsq._inference import estimates, hypotheses, pointwise, prediction
from jaxlsq._inference.covariance import Sandwich
from jaxlsq._inference.kind import Kind
from jaxlsq._inference.nuisance import Nuisance
from jaxlsq._inference.uncertainty import outside
from jaxlsq._input.annotations import ArrayLike, Codes, Missing, ResultArray
from jaxlsq._input.arrays import known, namespace, nan_unless
from jaxlsq._input.problem import Problem
from jaxlsq._input.types import Array
from jaxlsq._solve.solution import Solution, Status, ridge_df

# What picks along one axis.
type Index = ArrayLike | slice | EllipsisType | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Fit(Stored):
    """A batch of fitted regressions: an immutable pytree. Every field starts with the batch shape."""

    # Fields that targets share have size 1 on the axis of targets, which is absent for a single target.
    _solution: Solution
    _ridge: Array | None  # None if known to be zero
    _kind: Kind = dataclasses.field(metadata={"static": True})
    _sandwich: Sandwich | None = None  # None for the classical covariance
    # Like `params`: true where a table found a parameter measured against a level that the fit's rows lack.
    _undetermined: Array | None = None
    _nuisance: Nuisance | None = None  # None without absorbed effects or controls

    # Python would otherwise iterate through `__getitem__`, and libraries would take a fit for a sequence.
    __iter__ = None

    @constants_may_move
    def __getitem__(self, index: Index | tuple[Index, ...]) -> Fit:
        """Some of the fits, by NumPy's rules over the batch axes. Groups and targets are numbered afresh.

        >>> import jaxlsq
        >>> jaxlsq.fit([0, 1, 2], [[1, 0], [3, 1], [5, 2]])[0].predict([10])
        array([21.])
        """
        return select(for_rows(self), index)

    @property
    @constants_may_move
    def params(self) -> ResultArray:
        """(..., 1 + p): the intercept, and then `coef`. An aliased column's is NaN.

        It is `coef` alone with `intercept=False`, `absorb` or `controls`.
        """
        params = self._solution.params
        return params if self._undetermined is None else nan_unless(~self._undetermined, params)

    @property
    @constants_may_move
    def intercept(self) -> ResultArray:
        """The intercept; zero with `intercept=False`, and NaN with `absorb` or `controls`."""
        if self._nuisance is not None:
            return nan_unless(self._zeros() != 0, self._zeros())
        return self.params[..., 0] if self._kind.intercept else self._zeros()

    @property
    @constants_may_move
    def coef(self) -> ResultArray:
        """(..., p): the coefficient of each column of X."""
        return self.params[..., int(self._kind.intercept) :]

    @property
    @constants_may_move
    def ridge(self) -> ResultArray:
        """The penalty on ‖coef‖²."""
        return self._zeros() if self._ridge is None else self._per_fit(self._ridge)

    @property
    def sse(self) -> ResultArray:
        """Σ w·r², without the penalty."""
        return self._solution.sse

    @property
    def r2(self) -> ResultArray:
        """The share of y's variation that the fit explains: about the mean, or about zero without an intercept."""
        return self._solution.r2

    @property
    def within_r2(self) -> ResultArray:
        """The share that the fit explains of what the absorbed effects leave of y's variation; without any, `r2`."""
        return self.r2 if self._nuisance is None else self._nuisance.within_r2

    @property
    @constants_may_move
    def adj_r2(self) -> ResultArray:
        """R² adjusted for the degrees of freedom; NaN without any."""
        xp, df = self._xp, self.df_resid
        if (total := self._solution.df_total) is None:
            total = (self.nobs - int(self._kind.intercept)).astype(df.dtype)
        defined = (df > 0) & xp.isfinite(self.r2)
        return nan_unless(defined, 1 - (1 - known(self.r2)) * known(total) / xp.where(defined, df, 1))

    @property
    def nobs(self) -> ResultArray:
        """The rows used: those with a weight other than zero that were not dropped, each times its count."""
        return self._per_fit(self._solution.nobs)

    @property
    def rank(self) -> ResultArray:
        """The number of parameters that are not aliased, with the intercept, the effects and the controls."""
        return self._per_fit(self._solution.rank)

    @property
    @constants_may_move
    def df_resid(self) -> ResultArray:
        """`nobs − rank`, as a float. Under ridge, `nobs` less the trace of the hat matrix; NaN if there is no fit."""
        plain = self._xp.asarray(self.nobs - self.rank, self.sse.dtype)
        if self._ridge is None:
            return plain if self._solution.df_resid is None else self._per_fit(self._solution.df_resid)
        solved = self.status <= Status.ILL_CONDITIONED.value
        df = self._xp.where(solved, ridge_df(self._solution, self._ridge, self._kind.intercept), plain)
        return nan_unless(solved | (self.ridge == 0), df)

    @property
    def status(self) -> ResultArray:
        """The `Status` of each fit, as integers."""
        return self._solution.status

    @property
    @constants_may_move
    def ok(self) -> ResultArray:
        """Whether the status is `Status.OK`."""
        return self._xp.asarray(self.status == Status.OK.value)

    @property
    def compute_dtype(self) -> np.dtype:
        """The working precision."""
        return np.dtype(self._kind.compute_dtype)

    @constants_may_move
    def predict(
        self,
        X: ArrayLike,
        groups: ArrayLike | None = None,
        *,
        lag: int = 0,
        absorb: Codes | None = None,
        controls: ArrayLike | None = None,
    ) -> ResultArray:
        """ŷ for rows X (..., n, p), in the layout of y.

        A grouped fit needs each row's code, and gives NaN for a negative one. A rolling fit applies to each row the
        fit of the window that ended `lag` rows before it, so `lag=1` is a true forecast. A fit with `absorb` or
        `controls` needs those of the rows, and gives NaN for a level that it has not seen.
        """
        return prediction.predict(for_rows(self, lag), X, groups, lag, absorb, controls)

    @constants_may_move
    def residuals(
        self,
        X: ArrayLike,
        y: ArrayLike,
        groups: ArrayLike | None = None,
        *,
        lag: int = 0,
        absorb: Codes | None = None,
        controls: ArrayLike | None = None,
    ) -> ResultArray:
        """y − ŷ, computed about the fit's centre so that large offsets cost no digits."""
        return prediction.residuals(for_rows(self, lag), X, y, groups, lag, absorb, controls)

    @constants_may_move
    def effects(self, codes: ArrayLike, groups: ArrayLike | None = None, *, factor: int = 0) -> ResultArray:
        """The effect of each of `codes` (..., n) in the absorbed factor of this number, in the layout of y.

        It is NaN for an unseen level. The first factor holds the intercept, and in each other factor the least code
        among connected levels has the effect 0.

        >>> import jaxlsq
        >>> jaxlsq.fit([0, 1, 0, 1], [1, 3, 5, 7], absorb=[4, 4, 9, 9]).effects([4, 9, 5])
        array([ 1.,  5., nan])
        """
        return prediction.effects(for_rows(self), codes, groups, factor)

    @property
    def cov_type(self) -> str:
        """The kind of covariance behind all errors and tests: "classical", "HC0" to "HC3", "Cluster" or "HAC"."""
        return self._kind.cov

    @property
    def cov(self) -> ResultArray:
        """(..., m, m): the covariance of `params`. An aliased column's row and column are NaN."""
        return estimates.cov(self)

    @property
    def stderr(self) -> ResultArray:
        """The standard errors of `params`; NaN for an aliased column, or without degrees of freedom."""
        return estimates.stderr(self)

    @property
    def tvalues(self) -> ResultArray:
        """`params / stderr`."""
        return estimates.tvalues(self)

    @property
    def pvalues(self) -> ResultArray:
        """Two-sided, from Student's t with `df_resid` degrees of freedom, or one fewer than there are clusters."""
        return estimates.pvalues(self)

    @constants_may_move
    def conf_int(self, level: ArrayLike = 0.95) -> ResultArray:
        """(..., m, 2): the lower and upper confidence limits of `params`."""
        return estimates.conf_int(self, outside(level))

    @constants_may_move
    def contrast(self, c: ArrayLike) -> hypotheses.Contrast:
        """Estimate c·params and test it against zero, for a vector c (m,) or each row of a matrix.

        The result is NaN where c·params is not estimable: where it depends on which column was aliased.

        >>> import jaxlsq
        >>> at_five = jaxlsq.fit([0, 1, 2, 3, 4], [1, 3, 2, 5, 4]).contrast([1, 5])
        >>> print(f"{at_five.estimate:.2f} ± {at_five.stderr:.2f}")
        5.40 ± 1.15
        """
        return hypotheses.contrast(self, c)

    @constants_may_move
    def f_test(self, R: ArrayLike | None = None, value: ArrayLike = 0) -> hypotheses.FTest:
        """The joint Wald test of R·params = value, for independent rows R (j, m).

        By default it tests all slopes that are not aliased. It is NaN if a row of R is not estimable.
        """
        return hypotheses.f_test(self, R, value)

    @constants_may_move
    def predict_interval(
        self,
        X: ArrayLike,
        groups: ArrayLike | None = None,
        *,
        level: ArrayLike = 0.95,
        kind: Literal["confidence", "prediction"] = "confidence",
        weights: ArrayLike | None = None,
        lag: int = 0,
    ) -> ResultArray:
        """Limits about `predict(X, groups, lag=lag)`, in its layout with a last axis of (lower, upper).

        A "confidence" interval is for the mean of y. A "prediction" interval is for a new y, and adds the noise
        σ² / weights, with σ² = sse / df_resid.
        """
        return pointwise.predict_interval(for_rows(self, lag), X, groups, level, kind, weights, lag)

    @constants_may_move
    def leverage(
        self, X: ArrayLike, groups: ArrayLike | None = None, *, weights: ArrayLike | None = None
    ) -> ResultArray:
        """w·aᵀ(AᵀWA)⁻¹a for each row a of the design, in the layout of y. It exceeds 1 only for new rows."""
        return pointwise.leverage(for_rows(self), X, groups, weights)

    @constants_may_move
    def influence(
        self,
        X: ArrayLike,
        y: ArrayLike,
        groups: ArrayLike | None = None,
        *,
        weights: ArrayLike | None = None,
        missing: Missing = "propagate",
    ) -> pointwise.Influence:
        """Leverage, Cook's distance and leave-one-out residuals, given the rows and weights that were fitted."""
        return pointwise.influence(for_rows(self), X, y, groups, weights, missing)

    def __repr__(self) -> str:
        return display.describe(self)

    @property
    def _xp(self) -> Any:
        return namespace(self._solution.params)

    def _zeros(self) -> Array:
        if self._xp is np:
            return np.zeros_like(self.sse)
        with jax.transfer_guard("allow"):  # JAX makes the zero on its default device, and then moves it
            return self._xp.zeros_like(self.sse)

    def _per_fit(self, values: Array) -> Array:
        return values if values.shape == self.sse.shape else self._xp.broadcast_to(values, self.sse.shape)


def make_fit(
    problem: Problem,
    solution: Solution,
    sandwich: Sandwich | None = None,
    nuisance: Nuisance | None = None,
    cov: str = "classical",
    also: Any = None,
) -> Fit:
    """Give a solution (*batch, groups, k or 1, ...) the axes, the array type and the device that the caller expects.

    `also` holds any arrays of the call that are not in `problem`.
    """
    model, rank = problem.model, len(problem.batch)
    grouped = model.num_groups is not None
    ridge = problem.ridge
    if ridge is not None:
        ridge = namespace(ridge).broadcast_to(ridge, (*solution.sse.shape[:-1], ridge.shape[-1])).astype(model.result)
    index = (*[slice(None)] * rank, slice(None) if grouped else 0, slice(None) if problem.multi_target else 0, ...)

    def finish(leaf: Array) -> Array:
        return leaf[index].astype(model.result, copy=False) if leaf.dtype.kind == "f" else leaf[index]

    arrays = jax.tree.map(finish, (solution, ridge, sandwich, nuisance))
    if problem.jax_result:
        arrays = to_jax(arrays, (problem.arrays, problem.extras, also))
    work = default_plan().work if model.work is None else model.work
    solution, ridge, sandwich, nuisance = arrays
    intercept = model.intercept and nuisance is None
    kind = Kind(intercept, problem.multi_target, grouped, work.name, cov=cov, names=problem.names)
    return Fit(solution, ridge, kind, sandwich, None, nuisance)
