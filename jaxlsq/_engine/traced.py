"""Running a job inside a compiled program, on one device or one shard."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxlsq._engine.job import Again, Job, Rule, fits_per_block
from jaxlsq._engine.one_design import with_one_design
from jaxlsq._input.types import Array, Model, Rows
from jaxlsq._kernels.native import cut
from jaxlsq._kernels.plan import Plan, even_part, group_tile, longest_tile
from jaxlsq._kernels.steps import in_steps, redo
from jaxlsq._layouts.layout import State
from jaxlsq._layouts.ordering import find_segments
from jaxlsq._layouts.source import Choice, Source

# Blocks of a multiple of this many fits leave vectorised kernels no remainder loop to compile.
FITS_MULTIPLE = 64
# No more than this share of the fits is done again at a time, so that the scratch stays a fraction of the input.
AGAIN_SHARE = 8


def run_traced(plan: Plan, options: tuple[Job, Model], rows: Rows, state: State, codes: Array | None) -> Any:
    job, model = options
    if isinstance(job.rule, Rule) and job.rule.kernel is not None:
        job = job._replace(kernel=job.rule.kernel)
    plan = plan.working_as(model)._replace(whole=job.reads == "fits")

    def run(job: Job, X: Any, y: Any, others: Any) -> Any:
        weights, state, codes = others
        source = _source(plan, model, Rows(X, y, weights), state, codes)
        results = _Program(job, source, state, plan.settle(model)).run()
        return jax.tree.map(lambda leaf: leaf.reshape(*source.batch, source.groups, *leaf.shape[1:]), results)

    return with_one_design(run, job, model, rows.X[0].shape[-1], rows.X, rows.y, (rows.weights, state, codes))


def _source(plan: Plan, model: Model, rows: Rows, state: State, codes: Array | None) -> Source:
    *batch, n, p = rows.X[0].shape
    width = p + rows.y[0].shape[-1]
    shape = jnp.broadcast_shapes(*(leaf.shape[: len(batch)] for leaf in jax.tree.leaves((rows, state, codes))))
    if codes is None or model.num_groups is None:
        length = n if plan.whole else even_part(n, longest_tile(width))
        return Source(rows, None, shape, length, length == n, plan)
    length = min(n, group_tile(n, model.num_groups, width))
    return Source(rows, find_segments(plan, model.num_groups, codes), shape, length, length == n, plan)


class _Program:
    def __init__(self, job: Job, source: Source, state: State, model: Model) -> None:
        self.job, self.source, self.state, self.model, self.plan = job, source, state, model, source.plan
        (self.n, self.p), self.k = source.rows.X[0].shape[-2:], source.rows.y[0].shape[-1]
        self.targets = job.targets_per_block(self.n, self.p, self.k, self.plan)

    def run(self) -> Any:
        source, plan, fits = self.source, self.plan, math.prod(self.source.batch) * self.source.groups
        load = self.job.load(self.p, self.targets)
        size = even_part(fits, fits_per_block(source.length, source.single, self.p, load, plan.block, plan))
        if FITS_MULTIPLE < size < fits:
            size = min(-(-size // FITS_MULTIPLE) * FITS_MULTIPLE, fits // FITS_MULTIPLE * FITS_MULTIPLE)
        # A CPU's small blocks share one queue. An accelerator finishes each block, and so keeps only what is asked for.
        span = fits if plan.serial else size

        def finish(start: Array) -> Any:
            def block(first: Array, target: Array) -> Any:
                return self._block(Choice(start + first, size, target, self.targets))

            results = in_steps(block, [span, self.k], [size, self.targets])
            return results if self.job.again is None else self._again(self.job.again, start, results)

        return in_steps(finish, [fits], [span])

    def _block(self, choice: Choice) -> Any:
        design, targets = jax.tree.map(lambda leaf: self.source.per_fit(leaf, choice.indices()), self.state)
        targets = jax.tree.map(lambda leaf: cut(leaf, choice.first_target, choice.targets, 1), targets)
        return self.job.kernel(self.source.layout(choice, self.plan.block), State(design, targets), self.model)

    def _again(self, again: Again, start: Array, results: Any) -> Any:
        source, plan, flags = self.source, self.plan, again.needed(results)
        typical_rows = max(self.n // source.groups, source.length)
        size = fits_per_block(typical_rows, True, self.p, 1, plan.repair_block, plan)
        size = min(size, math.ceil(flags.size / AGAIN_SHARE))

        def some(fit: Array, target: Array, live: Array, old: Any) -> Any:
            layout = source.layout(Choice(start + fit, size, target, 1), plan.repair_block, live)
            design = jax.tree.map(lambda leaf: source.per_fit(leaf, start + fit), self.state.design)
            new = again.kernel(layout, State(design, jax.tree.map(lambda leaf: leaf[:, None], old)), self.model)
            return jax.tree.map(lambda leaf: leaf[:, 0], new)

        return redo(flags, some, results, size, plan.serial)
