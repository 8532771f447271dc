"""The jobs that solve a call: in the primal form, and for ridge with more columns than rows in the dual."""

from jaxlsq._engine.derivatives import dual, from_rows
from jaxlsq._engine.job import Again, General, Job, Rule
from jaxlsq._engine.run import run
from jaxlsq._input.problem import Problem
from jaxlsq._input.types import FLOAT64, Array, Model
from jaxlsq._input.words import is_float
from jaxlsq._layouts.layout import State
from jaxlsq._layouts.tiled import Whole
from jaxlsq._solve import passes
from jaxlsq._solve.dual import solve_dual
from jaxlsq._solve.first_pass import Settings
from jaxlsq._solve.solution import Solution


def _dual_solution(layout: Whole, state: State, model: Model) -> Solution:
    return solve_dual(layout, state, model)[0]


PRIMAL = Job(
    passes.solve_shared,
    Again(passes.repair_shared, passes.unfinished),
    Rule(from_rows.tangents),
    own_rows=Job(passes.solve_by_target, Again(passes.solve_alone, passes.unfinished), per_target="gram"),
    general=General(passes.widen_design, passes.narrow_solution, passes.solve_padded),
)
DUAL = Job(_dual_solution, rule=Rule(dual.tangents, solve_dual), reads="fits")


def solve(problem: Problem, precision: Array | None = None) -> Solution:
    """The solution, with fields (*batch, groups, k or 1, ...). A stack has one group.

    `precision` (*batch, groups, 1, p) is as in `Settings`.
    """
    (n, p, _), ridge = problem.sizes, problem.ridge
    if ridge is not None and not is_float(ridge.dtype):
        ridge = ridge.astype(problem.model.result if problem.jax_result else FLOAT64)
    if ridge is None or problem.codes is not None or not p > n > 0 or problem.model.unpenalised:
        return run(PRIMAL, problem, State(Settings(ridge, precision)))
    results = run(DUAL, problem, State(ridge))
    return results if isinstance(results, Solution) else results[0]
