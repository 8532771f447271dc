"""The types in public signatures."""

from typing import Literal, TypeAlias

import jax
import numpy as np
import numpy.typing as npt

# A JAX or NumPy array, a number or nested lists of them, or a pandas, Polars or PyArrow series or frame.
ArrayLike: TypeAlias = jax.typing.ArrayLike | npt.ArrayLike
# JAX's if any input was, and else NumPy's.
ResultArray: TypeAlias = jax.Array | np.ndarray
DTypeLike: TypeAlias = jax.typing.DTypeLike
Missing: TypeAlias = Literal["propagate", "drop"]
