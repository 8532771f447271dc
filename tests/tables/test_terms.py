"""A formula fits the model that it spells, or raises."""

import time

import numpy as np
import pandas as pd
import pytest
from formulaic import Formula

from jaxlsq import regress
from jaxlsq._tables import terms
from tests.tables.helpers import close

NAMES = [f"x{i}" for i in range(40)]


@pytest.fixture
def table(rng):
    return pd.DataFrame(rng.normal(size=(12, 45)), columns=["y", "x", "a", "b", "c", *NAMES])


@pytest.mark.parametrize(
    "right",
    [
        "(a + b)**2",
        "(a + b)**3",
        "(a + b + c + x)^3 - a:b",
        "a**1",
        "c:b + a * b * c - b:a",
        "(a + b) * (a + c)",
        "a * (a + b)",
        "(a + b) / c",
        "a / (b + c)",
        "b %in% a",
        "0 + a",
        "-1 + a",
        "a - 1",
        "a + 0 + 1",
        "a +- 1 + b",
        "(a + b - a):c",
        "log(a):{b+c} + [x]",
    ],
)
def test_the_algebra_is_formulaics(right):
    found = terms.parse(f"y ~ {right}", [], [], intercept=True)[1]
    expected = Formula(f"y ~ {right}").rhs
    assert [[factor.label for factor in term] for term in found] == [[f.expr for f in t.factors] for t in expected]


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x + x**2", r"I\(x\*\*2\)"),
        ("y ~ x + x^2", r"I\(x\*\*2\)"),
        ("y ~ log(x)**3", r"I\(log\(x\)\*\*3\)"),
        ("y**2 ~ x", r"I\(y\*\*2\)"),
        ("y ~ x**0.5", r"I\(x\*\*0.5\)"),
        ("y ~ x**(-1)", "whole number"),
        ("y ~ (a + b)**(2 + 3)", "whole number"),
        ("y ~ x + x:x", r"I\(x\*\*2\)"),
        ("y ~ x * x", r"I\(x\*\*2\)"),
        ("y ~ a:x:a", r"I\(a\*\*2\)"),
        ("y ~ 2:a", r"I\(2 \* a\)"),
        ("y ~ a:b:0.5", "not a term"),
        ("y ~ x / 2", "not a term"),
        ("y ~ x - 2", "not a term"),
        ("y ~ . - typo", "removes 'typo'"),
        ("y ~ . - x_12", "did you mean 'x12'"),
        ("y ~ a - b", r"I\(a - b\)"),
        ("y - b ~ a", "removes 'b'"),
        ("y ~ a + (-b)", "removes 'b'"),
        ("y ~ a + b - a:b", "removes 'a:b'"),
        ("y ~ a + (b - 1)", "outside parentheses"),
        ("y ~ (0 + a):b", "outside parentheses"),
        ("y ~ np.log(a, b)", "takes 1 argument"),
        ("y ~ np.maximum(a, b, c)", "takes 2 arguments"),
        ("y ~ np.clip(a, 0, 1, b)", "takes 3 arguments"),
        ("y ~ np.sqrt(a, where=a > 0)", "does not take where="),
        ("y ~ I(a == np.nan)", "np.isnan"),
        ("y ~ I(a in b)", "list of constants"),
        ("y ~ scale(a, center=b)", "constants for its other arguments"),
        ("y ~ C(a, b)", "cross factors with :"),
        ("y ~ C(a, levels='pq')", "list of constants"),
        ("y ~ I(a * 1j)", "cannot hold"),
        ("y ~ a + poly(b, 0)", "whole number from 1"),
        ("y ~ scale(poly(a, 2))", "not one column"),
        ("y ~ I(C(a) * 2)", "not one column"),
        ("y ~ bs(a, knots=[0.1, -0.1])", "knots must rise"),
        ("y ~ bs(a, knots=[100])", "knots must rise"),
        ("y ~ `log(a)` + log(a)", "two terms"),
        ("y ~ `a:b` + a:b", "two terms"),
    ],
)
def test_no_piece_is_ignored(table, formula, message):
    with pytest.raises((ValueError, TypeError), match=message):
        regress(table.assign(**{"a:b": table["c"]}), formula)


def test_the_dot(table):
    table = table[["y", "a", "b"]].assign(g=0, w=1.0)
    assert regress(table, "y ~ . - b - g - w - y", by="g", weights="w").terms == ["Intercept", "a"]
    assert regress(table, "exp(y) ~ . - g - w", intercept=False).terms == ["a", "b"]
    numbered = table.rename(columns={"a": 0, "b": 1})[["y", 0, 1]]
    with pytest.raises(ValueError, match=r"0 is not text.*rename\(columns=str\)"):
        regress(numbered, "y ~ .")
    result = regress(numbered.rename(columns=str), "y ~ .**2")
    assert result.terms == ["Intercept", "0", "1", "0:1"]
    design = np.column_stack([np.ones(12), table["a"], table["b"], table["a"] * table["b"]])
    close(result.tidy(), "estimate", np.linalg.lstsq(design, table["y"])[0])


HUGE = {
    "products": ("*".join(NAMES[:17]), "4,096 terms"),
    "a power": (f"({'+'.join(NAMES)})**20", "4,096 terms"),
    "a power of the dot": (".**999999999", "4,096 terms"),
    "repeated products": ("+".join([f"({'+'.join(NAMES)})**2"] * 400), "multiplies out"),
    "raw powers": ("poly(x, 5000, raw=True)", "5,000 columns"),
    "several wide terms": ("+".join(f"poly({name}, 4000, raw=True)" for name in NAMES), "4,000 columns"),
    "a polynomial": ("poly(x, 10**9)", "1,000,000,000 columns"),
    "a spline": ("bs(x, df=100000)", "100,000 columns"),
    "a natural spline": ("cr(x, df=100000)", "100,000 columns"),
    "a spline's degree": ("bs(x, degree=3000)", "32 at most"),
    "crossed splines": ("bs(a, df=3000):cr(b, df=3000)", "9,000,000 columns"),
    "crossed factors": (":".join(f"C({name} > 0)" for name in NAMES[:11]), "crosses more than"),
    "a sum": (f"I({'+'.join(['x'] * 400)})", "nests more than"),
    "a longer sum": (f"I({'+'.join(['x'] * 20000)})", "nests more than"),
    "signs": (f"I({'-' * 20000}x)", "nests more than"),
    "calls": ("log(" * 1000 + "x" + ")" * 1000, "nested"),
    "parentheses": ("(a+" * 2000 + "x" + ")" * 2000, "nests more than"),
    "text": ("x + " * 10**6 + "x", "characters"),
}


@pytest.mark.parametrize(("right", "message"), HUGE.values(), ids=HUGE)
def test_a_huge_formula_is_refused_quickly(table, right, message):
    start = time.process_time()
    with pytest.raises(ValueError, match=message):
        regress(table, f"y ~ {right}")
    assert time.process_time() - start < 2


@pytest.mark.parametrize("code", ["+".join(["x"] * 200), "np.positive(" * 190 + "200 * x" + ")" * 190], ids=len)
def test_an_expression_within_the_limit_is_fitted(table, code):
    close(regress(table.assign(y=1 + 400 * table["x"]), f"y ~ I({code})").tidy(), "estimate", [1, 2])
