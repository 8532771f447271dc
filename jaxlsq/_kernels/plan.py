"""How much work goes into one step, per platform."""

import math
from typing import NamedTuple

import numpy as np

from jaxlsq._input.types import FLOAT32, FLOAT64, Model
from jaxlsq._kernels.workers import usable_cores

# Up to this many columns of [X, y], products are summed by fused reductions; beyond it a matmul is faster.
NARROW = 17
# What finishing a tile and adding it to its fit costs, in rows.
TILE_OVERHEAD = 25
# The cores that array operations need to match one native call, up to each number of columns of [X, y].
NATIVE_WORTH = {4: 0.5, 10: 1, 160: 2, 320: 1}
# They need so many times as many for groups and long fits, which they have to gather into tiles.
GATHERED_WORTH = 4
# More targets than this, and than there are columns, are better read as the vector axis.
NATIVE_TARGETS = 24


class Plan(NamedTuple):
    serial: bool  # a CPU: cache-sized steps pay, and scalar loops compile to native code
    block: int  # elements read per step
    host_block: int  # elements per block from the host; each costs a dispatch, and on an accelerator a transfer
    repair_block: int  # elements repaired per step; repair holds about ten temporaries of this size
    work: np.dtype  # the default working precision
    small: int = 0  # the elements of the largest general kernel for small inputs
    copies: int = 1  # of a fit's sums that the solver holds at once, if it takes a whole block at a time
    cores: int = 0  # that XLA spreads array operations over, by default all; a native call has one
    row_axes: tuple[tuple[str, int], ...] = ()  # the names and sizes of the mesh axes that split the rows
    whole: bool = False  # the kernel needs all the rows of a fit at once, and factorises n × n if that is smaller

    def settle(self, model: Model) -> Model:
        """`model` with what depends on the platform filled in."""
        return model._replace(work=self.work if model.work is None else model.work, serial=self.serial)

    def working_as(self, model: Model) -> Plan:
        """The plan in the working precision that `model` asks for, if any."""
        return self if model.work is None else self._replace(work=model.work)

    def reads_in_place(self, p: int, k: int, gathered: bool, weighted: bool = False) -> bool:
        """Whether the native kernel forms the products of the rows sooner than array operations would."""
        if not self.serial or self.work != FLOAT64 or k > max(p, NATIVE_TARGETS) or p + k > max(NATIVE_WORTH):
            return False
        worth = next(cores for widest, cores in NATIVE_WORTH.items() if p + k <= widest)
        # With weights, array operations read the rows twice, and one core of them never keeps up.
        return self.cores <= max(worth * (GATHERED_WORTH if gathered else 1), int(weighted))

    @property
    def in_pairs(self) -> bool:
        """Whether tiles are added as a tree. In turn is quicker, but suits only float64 and a CPU's short steps."""
        return self.work == FLOAT32 or not self.serial


CPU = Plan(serial=True, block=1 << 19, host_block=1 << 21, repair_block=1 << 16, work=FLOAT64, small=5 << 20)
# Steps of half a gigabyte or more fill a GPU, and bound the scratch.
GPU = Plan(serial=False, block=1 << 27, host_block=1 << 24, repair_block=1 << 21, work=FLOAT64, copies=16)
TPU = GPU._replace(work=FLOAT32)
# Every choice of a plan reads this when it is made, so a test can run any plan on any platform.
PLANS = {"cpu": CPU, "gpu": GPU, "tpu": TPU}


def plan_for(platform: str) -> Plan:
    plan = PLANS.get(platform, PLANS["gpu"])
    return plan._replace(cores=plan.cores or usable_cores())


def longest_tile(width: int) -> int:
    """Rounding error grows with the rows summed in one go, but a matmul needs long ones."""
    return 512 if width <= NARROW else 2048


def even_part(total: int, most: int) -> int:
    """The size of the fewest equal parts, none above `most`, that cover `total`."""
    parts = max(1, math.ceil(total / max(most, 1)))
    return max(1, math.ceil(total / parts))


def group_tile(rows: int, groups: int, width: int) -> int:
    """The power of two that balances the padding in each group's last tile against the cost per tile."""
    mean = max(rows / max(groups, 1), 1)
    best = min(math.sqrt(2 * mean * max(TILE_OVERHEAD, 2 * width)), 2 * mean, longest_tile(width))
    return 2 ** round(math.log2(best))
