"""A bad call names its cause."""

import numpy as np
import pytest

from jaxlsq import Cluster, fit, verify

X, CODES = np.sin(np.arange(24.0)).reshape(12, 2), np.arange(12) % 3
Y = np.cos(np.arange(12.0) ** 2)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"absorb": CODES / 1}, TypeError, "absorb must hold integer codes, not float64"),
        ({"absorb": list("abcabcabcabc")}, TypeError, "np.unique"),
        ({"absorb": (CODES, CODES[1:])}, ValueError, r"absorb has shape \(11,\) but X has 12 rows"),
        ({"absorb": np.column_stack([CODES, CODES])}, ValueError, "several factors as a tuple"),
        ({"absorb": CODES * 10**12}, ValueError, "above the limit of 2,147,483,647"),
        ({"absorb": (CODES,) * 9}, ValueError, "9 factors, above the limit of 8"),
        ({"controls": X.T}, ValueError, r"controls has shape \(2, 12\) but X has 12 rows"),
        ({"controls": np.zeros((12, 4095))}, ValueError, "4,097 columns"),
        ({"counts": CODES[1:]}, ValueError, r"counts has shape \(11,\)"),
        ({"counts": CODES.astype("m8[D]")}, TypeError, "how many times"),
        ({"cov": Cluster(CODES, CODES[1:])}, ValueError, "one label per row"),
        ({"cov": Cluster(CODES, [None, *CODES[1:]])}, ValueError, "ids are missing"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        fit(X, Y, **options)


def test_new_rows_need_what_the_fit_had():
    found = fit(X[:, 0], Y, absorb=CODES, controls=X[:, 1])
    with pytest.raises(ValueError, match="had 1 factors in absorb=, but these rows have 0"):
        found.predict(X[:, 0], controls=X[:, 1])
    with pytest.raises(ValueError, match="had 1 columns in controls=, but these rows have 2"):
        found.residuals(X[:, 0], Y, absorb=CODES, controls=X)
    with pytest.raises(ValueError, match="had 0 factors"):
        fit(X, Y).predict(X, absorb=CODES)
    with pytest.raises(ValueError, match="no factor number 1"):
        found.effects(CODES, factor=1)
    with pytest.raises(ValueError, match="has effects or controls"):
        verify(found, X[:, 0], Y)
    for method, arguments in [(found.leverage, ()), (found.predict_interval, ()), (found.influence, (Y,))]:
        with pytest.raises(ValueError, match="errors of the effects and controls"):
            method(X[:, 0], *arguments)


def test_leverage_of_too_many_levels_is_refused():
    rows = np.arange(20_000)
    with pytest.raises(ValueError, match="use HC1 or Cluster"):
        fit(np.sin(rows), np.cos(rows**2), absorb=(rows // 4, rows % 4001), cov="HC3")


def test_gaps_between_codes_are_no_levels(rng):
    (x, y), rows, industry = rng.normal(size=(2, 9000)), np.arange(9000), rng.integers(0, 4, 9000)
    sparse, dense = (fit(x, y, absorb=(rows % 2500, codes), cov="HC3") for codes in (1400 * industry, industry))
    np.testing.assert_allclose(sparse.stderr, dense.stderr, 1e-10)
