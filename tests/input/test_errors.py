"""A bad call raises at once, and names the cause and the remedy."""

import jax
import numpy as np
import pytest
import scipy.sparse

from jaxlsq import fit, fit_groups

X, y, codes = np.zeros((6, 2)), np.zeros(6), np.array([0, 0, 0, 1, 1, 1])


def zeros(*shape):
    """An array that takes no memory."""
    return np.broadcast_to(0.0, shape)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"y": zeros(5)}, ValueError, r"y has shape \(5,\) but X has 6 rows"),
        ({"y": zeros(3, 6)}, ValueError, r"y has shape \(3, 6\) but X has 6 rows.*y\.T"),
        ({"y": zeros(3, 6, 1)}, ValueError, r"y has shape \(3, 6, 1\).*needs \(6,\).*X\[None\]"),
        ({"y": X}, ValueError, r"both have shape \(6, 2\).*X\[\.\.\., None\].*multi_target=True"),
        ({"multi_target": True}, ValueError, r"multi_target=True.*y\[\.\.\., None\]"),
        ({"y": X, "multi_target": False}, ValueError, r"multi_target=False.*X\[\.\.\., None\]"),
        ({"X": zeros(3, 6, 2), "y": zeros(4, 6)}, ValueError, r"leading axes.*X \(3,\), y \(4,\).*size 1"),
        ({"X": 1.0}, ValueError, r"X is a scalar.*\(\.\.\., n, p\)"),
        ({"X": zeros(6, 0), "intercept": False}, ValueError, "no columns and intercept=False"),
        ({"X": [[1, 2], [3]]}, ValueError, "X is ragged.*fit_groups"),
        ({"X": X + 1j}, TypeError, "X is complex.*real and imaginary"),
        ({"y": list("123456")}, TypeError, r"y holds text.*astype\(float\)"),
        ({"y": np.array([1, 2, 3, 4, 5, "six"], object)}, TypeError, "y holds text, 'six'"),
        ({"y": np.zeros(6, "f8,f8")}, TypeError, "y holds values of type"),
        ({"X": scipy.sparse.csr_array(X)}, TypeError, r"sparse.*X\.toarray\(\)"),
        ({"X": zeros(6, 10**6)}, ValueError, r"1,000,000 columns, above the limit of [\d,]+.*X\.T"),
        ({"X": zeros(2**31, 1), "y": zeros(2**31)}, ValueError, "at most [\\d,]+ rows.*moments"),
        ({"weights": zeros(5)}, ValueError, r"weights has shape \(5,\) but X has 6 rows"),
        ({"weights": 2.0}, ValueError, r"weights has shape \(\).*\(\.\.\., 6\)"),
        ({"y": zeros(6, 3), "weights": zeros(6, 2)}, ValueError, r"weights has shape \(6, 2\).*6, 3\) to differ"),
        ({"weights": np.zeros(6, "m8[s]")}, TypeError, "weights are dates or durations.*unit"),
        ({"ridge": -1}, ValueError, "ridge must be finite and not negative, but holds -1"),
        ({"ridge": np.nan}, ValueError, "ridge must be finite and not negative, but holds nan"),
        ({"ridge": [1, 2]}, ValueError, r"ridge has shape \(2,\).*scalar or have the batch shape \(\)"),
        ({"missing": "skip"}, ValueError, "'propagate' or 'drop', not 'skip'"),
        ({"intercept": "yes"}, TypeError, "intercept must be True or False, not 'yes'"),
        ({"multi_target": 1}, TypeError, "multi_target must be True or False, not 1"),
        ({"compute_dtype": "float16"}, ValueError, "float32, float64 or None, not 'float16'"),
        ({"compute_dtype": "fast"}, ValueError, "float32, float64 or None, not 'fast'"),
        ({"alpha": 1.0}, TypeError, "alpha"),
    ],
)
def test_bad_calls_of_fit(arguments, error, message):
    with pytest.raises(error, match=message):
        fit(**{"X": X, "y": y} | arguments)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"groups": None}, TypeError, "groups is None.*call fit"),
        ({"groups": codes * 1.0}, TypeError, r"integer codes, not float64.*np\.unique"),
        ({"groups": list("aaabbb")}, TypeError, r"integer codes.*regress"),
        ({"groups": codes[:5]}, ValueError, r"groups has shape \(5,\) but X has 6 rows"),
        ({"num_groups": 1}, ValueError, "the code 1, but num_groups is 1"),
        ({"num_groups": 2.0}, TypeError, "num_groups must be a Python integer"),
        ({"num_groups": -1}, ValueError, "num_groups must be between 0 and"),
        ({"groups": codes * 10**9}, ValueError, r"code 1,000,000,000 in only 6 rows.*np\.unique.*num_groups"),
        ({"X": X[None], "y": y[None]}, ValueError, r"shape \(rows, p\) to be grouped.*jax\.vmap"),
        ({"ridge": [1, 2, 3]}, ValueError, r"batch shape \(2,\)"),
    ],
)
def test_bad_calls_of_fit_groups(arguments, error, message):
    with pytest.raises(error, match=message):
        fit_groups(**{"X": X, "y": y, "groups": codes} | arguments)


def test_what_must_be_static_under_jit_says_so():
    with pytest.raises(ValueError, match=r"num_groups is needed.*jit"):
        jax.jit(fit_groups)(X, y, codes)
    with pytest.raises(TypeError, match="static under jit"):
        jax.jit(fit_groups)(X, y, codes, num_groups=2)
    with pytest.raises(TypeError, match=r"intercept.*mark it static"):
        jax.jit(fit)(X, y, intercept=False)
