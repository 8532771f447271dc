"""The types in public signatures."""

from typing import Literal

import jax
import numpy as np
import numpy.typing as npt

# A JAX or NumPy array, a number or nested lists of them, or a pandas, Polars or PyArrow series or frame.
type ArrayLike = jax.typing.ArrayLike | npt.ArrayLike
# JAX's if any input was, and else NumPy's.
type ResultArray = jax.Array | np.ndarray
# Integer codes of one factor, or a tuple of them.
type Codes = ArrayLike | tuple[ArrayLike, ...]
type DTypeLike = jax.typing.DTypeLike
type Missing = Literal["propagate", "drop"]
