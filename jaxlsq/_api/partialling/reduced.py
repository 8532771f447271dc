"""A problem from which some nuisance has been removed, and how far its columns can still be trusted."""

from typing import NamedTuple

import jax
import numpy as np

from jaxlsq._engine.absorbing import Absorption, Levels, absorb
from jaxlsq._engine.sealed import default_plan
from jaxlsq._engine.solving import solve
from jaxlsq._engine.whole_fits import Room
from jaxlsq._inference.either import norm, numpy_or_jit, total
from jaxlsq._input.arrays import Pieces, known, namespace, width
from jaxlsq._input.problem import Problem
from jaxlsq._input.types import FLOAT32, Array
from jaxlsq._solve.connections import Connections
from jaxlsq._solve.effects import Residue
from jaxlsq._solve.solution import Solution, Status

# The error that rounding the residuals may leave in the slopes of a fit that is OK, by the residuals' type. The
# estimate of that error is about a hundred times what is seen in practice.
MOST_ERROR = {4: 1e-3, 8: 1e-8}
# A relative uncertainty that is sure to alias a column.
HOPELESS = 4.0


class Reduced(NamedTuple):
    problem: Problem  # its weights are settled, so it drops nothing
    residue: Residue | None = None  # (*batch, groups, p + k); None while the columns are as they came

    def with_residuals(self, X: Pieces, y: Pieces, residue: Residue) -> Reduced:
        """The residuals have no constant left, but the solver needs a column."""
        if (old := self.residue) is not None:
            after = namespace(old, residue).where(old.after == 0, 0, residue.after)
            errors = (old.rounding + residue.rounding, old.doubt + residue.doubt)
            residue = Residue(old.before, after, *errors, old.settled & residue.settled)
        model = self.problem.model._replace(intercept=not width(X))
        return Reduced(self.problem._replace(X=X, y=y, model=model), residue)

    def without(self, levels: Levels, room: Room) -> tuple[Reduced, Absorption, Connections]:
        found, connections = absorb(self.problem.X, self.problem.y, levels, self.problem.model, room)
        X, y = found.residuals
        return self.with_residuals((X,), (y,), found.residue), found, connections

    def uncertainty(self) -> Array:
        """(*batch, groups, p): the norm by which each column of X may be off."""
        assert self.residue is not None
        return _uncertainty(self.residue, p=self.problem.sizes[1], precision=self.problem.model.precision)

    def solve(self) -> Solution:
        problem, residue = self.problem, self.residue
        if residue is None:
            return solve(problem)
        dtype = (
            FLOAT32
            if default_plan().working_as(problem.model).work == FLOAT32
            else min(problem.y[0].dtype, problem.X[0].dtype, key=lambda d: d.itemsize)
        )
        eps, p = float(np.finfo(dtype).eps), problem.sizes[1]
        precision = _relative(self.uncertainty(), residue, eps=eps, p=p)
        solution = solve(problem._replace(model=problem.model._replace(precision=(eps,))), precision)
        status = _status(solution._replace(params=None), residue, eps=eps, p=p, limit=MOST_ERROR[dtype.itemsize])
        return solution._replace(status=status)


@numpy_or_jit
def _uncertainty(residue: Residue, *, p: int, precision: tuple[float, ...]) -> Array:
    return residue.doubt[..., :p] + residue.before[..., :p] * np.asarray(precision or 0, residue.before.dtype)


@numpy_or_jit
def _relative(uncertainty: Array, residue: Residue, *, eps: float, p: int) -> Array:
    xp, after = namespace(uncertainty, residue), residue.after[..., :p]
    share = xp.where(after > 0, xp.minimum(known(uncertainty) / xp.where(after > 0, after, 1), HOPELESS), HOPELESS)
    return (eps + share)[..., None, :]


@numpy_or_jit
def _status(solution: Solution, residue: Residue, *, eps: float, p: int, limit: float) -> Array:
    """The solver takes the residuals for exact data, so their own error is weighed here."""
    xp = namespace(solution, residue)
    solution, residue = (solution, residue) if xp is np else jax.lax.stop_gradient((solution, residue))
    rounding, after = residue.rounding + eps * residue.after, residue.after[..., p:]
    error = xp.where(after > 0, rounding[..., p:] / xp.where(after > 0, after, 1), 0)
    if solution.factor is not None and p:
        error = error + total(rounding[..., None, :p] * norm(xp.triu(known(solution.factor))))
    accurate = residue.settled[..., :p].all(-1, keepdims=True) & residue.settled[..., p:] & (error <= limit)
    return xp.where(accurate, solution.status, xp.maximum(solution.status, np.int8(Status.ILL_CONDITIONED)))
