"""Python's own numbers, which may have more digits than any float, as an array."""

import math
import numbers
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np

from jaxlsq._input.types import FLOAT64

# From here on float64 no longer holds every integer.
LONG_INTEGER = 2**53
# Values within this many times their range of zero keep 11 digits of their differences in float64.
MAX_OFFSET = 2**16
# The share of their range by which rounding may move values before they are refused: a fit promises 9 digits.
MAX_BLUR = 1e-9


def real_numbers(values: np.ndarray, name: str) -> np.ndarray:
    """An array of objects as float64, or as long doubles where that would blur them. None and masked become NaN."""
    values = np.where(np.ma.getmaskarray(values), None, np.ma.getdata(values))  # type: ignore[call-overload]
    for value in {type(value): value for value in values.flat}.values():
        if value is not None and not isinstance(value, numbers.Real | Decimal | np.bool_):
            what = "text" if isinstance(value, str | bytes) else f"a {type(value).__name__}"
            raise TypeError(
                f"{name} holds {what}, {value!r}, where a real number or None is expected; convert it first"
            )
    rounded = values.astype(FLOAT64)
    finite = rounded[np.isfinite(rounded)]
    if not finite.size or is_sharp(finite.min(), finite.max()):
        return rounded
    rest = np.reshape(list(map(_rest, values.flat, rounded.ravel().tolist())), values.shape)
    if not rest.any():
        return rounded
    wide = rounded.astype(np.longdouble) + rest
    with np.errstate(invalid="ignore"):
        lost, spread = (rounded - wide + rest), (rounded - finite[0] + rest)[np.isfinite(rounded)]
    if np.ptp(lost[np.isfinite(rounded)]) > MAX_BLUR * np.ptp(spread):
        raise ValueError(
            f"{name} holds numbers near {finite[0]:.3g} that differ only in digits that no float has; subtract a "
            "typical value from them first"
        )
    return wide


def is_sharp(low: float, high: float) -> bool:
    """Whether float64 holds exact numbers of this range well enough: integers exactly, and differences to 11 digits."""
    return bool(max(-low, high) < min(LONG_INTEGER, MAX_OFFSET * (high - low)))


def _rest(value: Any, rounded: float) -> float:
    if isinstance(value, float) or not math.isfinite(rounded):
        return 0.0
    exact = Fraction(*value.as_integer_ratio()) if hasattr(value, "as_integer_ratio") else int(value)
    return float(exact - Fraction(rounded))
