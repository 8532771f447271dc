"""All that the solver knows of a platform: how to run over fits, multiply small matrices, and eliminate.

The fourth kernel, the products of the rows, is a layout's: `cpu_products` or `array_products`.
"""

from collections.abc import Callable
from typing import Any, Literal

from jaxlsq._input.types import Array, Model
from jaxlsq._kernels import accelerator, cpu
from jaxlsq._kernels.lanes import Judge


def across_fits(
    function: Callable[..., Any], model: Model, p: int, k: int, *arguments: Any, axis: Literal[0, -1] = 0
) -> Any:
    """Apply a function of lanes to pytrees with the fits on `axis`, each with p columns and k targets."""
    return (cpu if model.serial else accelerator).across_fits(function, p, k, arguments, axis)


def inner(a: Array, b: Array, model: Model) -> Array:
    """aᵀb, for a (n, i, *lanes) and b (n, j, *lanes)."""
    return _for_matrix(a, model).inner(a, b)


def eliminate(matrix: Array, judge: Judge, model: Model) -> tuple[Array, Array]:
    """Eliminate the columns of a symmetric matrix (m, m or more, *lanes) in turn, and give the `judge`'s verdicts.

    Left of the diagonal, row j then holds the combination t_j of columns 0 … j that is orthogonal to the earlier ones
    that were kept. Columns beyond the first m undergo the same row operations.
    """
    return _for_matrix(matrix, model).eliminate(matrix, judge)


def _for_matrix(matrix: Array, model: Model) -> Any:
    """A matrix without lanes is under `vmap`, which only array operations suit."""
    return cpu if model.serial and matrix.ndim > 2 else accelerator
