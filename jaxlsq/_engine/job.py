"""What the engine is asked to do for every fit of a call."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from jaxlsq._input.types import Array, Model
from jaxlsq._kernels.plan import Plan, even_part, longest_tile
from jaxlsq._layouts.layout import Kernel, State, Summed, Terms

# Targets per block when a long fit has more than a block holds; fewer would repeat the design's work too often.
MIN_TARGETS = 256
# Of each target's Gram matrix, on its way to the solver.
GRAM_COPIES = 3


class Again(NamedTuple):
    """A second kernel, for one target of a fit at a time. The target's state is its result so far."""

    kernel: Kernel
    needed: Callable[[Any], Array]  # flags (fits, k), from the results


class Rule(NamedTuple):
    """How JAX differentiates a sealed job."""

    # From the model, the rows, the codes, the state, the results and the tangents that are not zero, by leaf.
    tangents: Callable[..., Any]
    kernel: Kernel | None = None  # in place of the job's on a device, where the rule needs more than its results


class General(NamedTuple):
    """How a job runs on a design that is padded with columns of zeros, as small inputs are."""

    widen: Callable[[State, int, int, int, Model], State]  # given the number of fits, of columns, and of those padded
    narrow: Callable[[Any, int, int], Any]  # the results, given the last two
    kernel: Kernel | None = None  # in place of the job's


class Job(NamedTuple):
    kernel: Kernel
    again: Again | None = None
    # A sealed job has this rule, or else no derivative. With "open", JAX differentiates the kernel itself.
    rule: Rule | Literal["open"] | None = None
    # What the kernel needs at once: any tiles, whole fits, or all tiles in line, as an `Open` layout has them.
    reads: Literal["tiles", "fits", "line"] = "tiles"
    # What it holds for each target: a number per row, one per row and parameter, a Gram matrix as well as a number per
    # row, or nothing that would let targets be split.
    per_target: Literal["number", "scores", "gram", "joint"] = "number"
    # The job to run if members of a batch that share one design become its targets, and each misses its own rows.
    own_rows: Job | None = None
    general: General | None = None
    # What the kernel would give for a `LongFit`, if it reads in line and the host can do so a stretch at a time.
    by_stretches: Callable[[Any], Any] | None = None

    def targets_per_block(self, n: int, p: int, k: int, plan: Plan) -> int:
        """At least two, so that a result of size 1 on the axis of targets is one that they share."""
        length = n if plan.whole else min(n, longest_tile(p + k))
        if self.per_target == "joint":
            return k
        if self.per_target == "scores":
            return even_part(k, max(plan.block // (length * (p + 1)), 3))
        if self.per_target == "gram":
            return even_part(k, max(plan.block // (length + GRAM_COPIES * (p + 1) ** 2), MIN_TARGETS // 2))
        return even_part(k, max(plan.block // length - p, MIN_TARGETS, p))

    def load(self, p: int, targets: int) -> int:
        """The number of plain targets that take as much of a block as these."""
        return targets * (p + 1) if self.per_target == "gram" else targets


def summing(terms: Terms) -> Job:
    """The job that adds up terms (tiles, k, ...) over the rows, and that JAX can differentiate."""
    return Job(Summed(terms), rule="open", per_target="scores")


def fits_per_block(length: int, single: bool, p: int, targets: int, block: int, plan: Plan) -> int:
    """Whole fits fill a block with their rows. Tiled ones are read in many steps, and count by their sums."""
    sums = (p + 1) * ((min(p + 1, length) if plan.whole else p + 1) + targets)
    return max(1, block // (length * (p + targets) + plan.copies * sums if single else 8 * sums))
