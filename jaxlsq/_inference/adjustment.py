"""P-values that allow for many tests."""

from typing import Any

import numpy as np

METHODS = ("bh", "holm")


def adjusted(p: np.ndarray, method: Any) -> np.ndarray:
    """Each column of p (tests, families) is a family. A missing p-value is no test."""
    if not isinstance(method, str) or method not in METHODS:
        raise ValueError(f"adjust must be 'bh' (Benjamini-Hochberg), 'holm' or None, not {method!r}")
    order = np.argsort(p, 0)  # NaN comes last
    ascending, tests, rank = np.take_along_axis(p, order, 0), (~np.isnan(p)).sum(0), np.arange(1, len(p) + 1)[:, None]
    if method == "bh":
        ascending = np.fmin.accumulate((ascending * tests / rank)[::-1])[::-1]
    else:
        ascending = np.maximum.accumulate(ascending * (tests - rank + 1))
    result = np.empty_like(p)
    np.put_along_axis(result, order, np.minimum(ascending, 1), 0)
    return result
