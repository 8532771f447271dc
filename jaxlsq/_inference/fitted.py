"""What inference reads of a `Fit`, which is defined above it."""

from typing import Protocol

import numpy as np

from jaxlsq._inference.covariance import Sandwich
from jaxlsq._inference.kind import Kind
from jaxlsq._inference.nuisance import Nuisance
from jaxlsq._input.types import Array
from jaxlsq._solve.solution import Solution


class Fitted(Protocol):
    """A pytree. Each member is as in `Fit`."""

    @property
    def _solution(self) -> Solution: ...
    @property
    def _ridge(self) -> Array | None: ...
    @property
    def _kind(self) -> Kind: ...
    @property
    def _sandwich(self) -> Sandwich | None: ...
    @property
    def _nuisance(self) -> Nuisance | None: ...
    @property
    def params(self) -> Array: ...
    @property
    def coef(self) -> Array: ...
    @property
    def sse(self) -> Array: ...
    @property
    def rank(self) -> Array: ...
    @property
    def df_resid(self) -> Array: ...
    @property
    def status(self) -> Array: ...
    @property
    def compute_dtype(self) -> np.dtype: ...
