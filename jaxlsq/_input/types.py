"""The records that every stage shares."""

from typing import Any, NamedTuple

import numpy as np

# A JAX array or tracer; on the host, a NumPy array.
type Array = Any
# Arrays of one shape whose exact sum is the data, largest first. There is one word unless the data has more
# bits than the floats that carry it, as integer nanoseconds have.
type Words = tuple[Array, ...]

FLOAT32, FLOAT64 = np.dtype("float32"), np.dtype("float64")
# For kernels. They are traced with x64 on, where `jnp.where` would put a Python float into a TPU's code as a float64.
NAN = np.float32("nan")


class Rows(NamedTuple):
    """Observations. The leading axes of all fields are equal in number, and those of size 1 broadcast."""

    X: Words  # (..., n, p)
    y: Words  # (..., n, k)
    weights: Array | None = None  # (..., n)
    present: Array | None = None  # (..., n), false for padding


class Model(NamedTuple):
    """The static options of a fit."""

    intercept: bool
    drop: bool  # rows with a NaN are left out
    result: np.dtype  # the float type of the solution
    work: np.dtype | None  # the working precision; None until the platform is known
    precision: tuple[float, ...]  # the epsilon that each column came in, or one for all
    num_groups: int | None = None
    serial: bool = False  # the platform is a CPU; set with `work`
    unpenalised: int = 0  # the leading columns of X that a ridge leaves alone

    @property
    def first(self) -> int:
        """The first column of [1, X] that the design uses."""
        return 0 if self.intercept else 1


class Centre(NamedTuple):
    """A point near each fit's data, subtracted before any product is taken. Zero without an intercept."""

    X: Array  # (fits, p)
    y: Array  # (fits, k)

    @classmethod
    def split(cls, centre: Array, p: int) -> Centre:
        return cls(centre[:, :p], centre[:, p:])
