"""Print the correct digits of jaxlsq and its peers, and put the table between the markers in docs/accuracy.md.

JAXLSQ_REFERENCE_DATA names the folder that holds nist/nist.json. Every library runs with its default arguments.
"""

import argparse
import json
import os
import re
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from sklearn.linear_model import LinearRegression
from statsmodels.api import OLS

import jaxlsq
from benchmarks.peers.arrays import design
from benchmarks.results import markdown
from tests.oracle import exact_fit

PAGE = Path(__file__).parents[1] / "docs" / "accuracy.md"
MARKED = re.compile(r"(<!-- table -->\n).*?(<!-- /?table -->)", re.DOTALL)
# NIST certifies 15 digits, and float32 holds a little over 7.
MOST_DIGITS = {"float64": 15, "float32": 7.2}


def _scikit_learn(X, y, intercept):
    model = LinearRegression(fit_intercept=intercept).fit(X, y)
    return np.r_[model.intercept_, model.coef_] if intercept else model.coef_


def _on_design(solve):
    return lambda X, y, intercept: solve(design(np, X) if intercept else X, y)


def _householder(A, y):
    projected, R = scipy.linalg.qr_multiply(A, y)
    return scipy.linalg.solve_triangular(R, projected)


@jax.jit
def _cholesky(A, y):
    return jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(A.T @ A), A.T @ y)


SOLVERS = {
    "jaxlsq": lambda X, y, intercept: jaxlsq.fit(X, y, intercept=intercept).params,
    "QR": _on_design(_householder),
    "NumPy `lstsq`": _on_design(lambda A, y: np.linalg.lstsq(A, y)[0]),
    "statsmodels": _on_design(lambda A, y: OLS(y, A).fit().params),
    "scikit-learn": _scikit_learn,
    "JAX `lstsq`": _on_design(lambda A, y: jnp.linalg.lstsq(A, y)[0]),
    "JAX Cholesky by hand": _on_design(_cholesky),
}


def nist_problems(folder):
    """(name, X, y, intercept, certified params). The powers of x are rounded to float64, which limits Filip to 7.6."""
    for name, problem in json.loads((Path(folder) / "nist" / "nist.json").read_text()).items():
        X = np.array(problem["x"], float).T
        X = X ** np.arange(1, problem["degree"] + 1) if problem["degree"] else X
        yield f"NIST {name}", X, np.array(problem["y"], float), problem["intercept"], np.array(problem["coef"], float)


def calendar_problems():
    """Offsets as real data has them, against the exact solution of the rounded numbers."""
    rng = np.random.default_rng(0)
    phase, other, noise = np.linspace(0, 1, 36), rng.standard_normal(36), rng.standard_normal(36)
    years = np.arange(1990.0, 2026)
    y = 50 + 8 * phase + 5 * phase**2 + 2 * other + noise
    designs = {
        "Years": [years, other],
        "Years and their squares": [years, years**2, other],
        "Unix seconds over a month": [1.7e9 + 30 * 86400 * phase, other],
    }
    for dtype in MOST_DIGITS:
        for name, columns in designs.items():
            X, target = np.column_stack(columns).astype(dtype), y.astype(dtype)
            yield f"{name}, {dtype}", X, target, True, exact_fit(X, target).params


def scores(name, X, y, intercept, expected):
    """The digits of each library's worst parameter."""
    row = {"problem": name}
    for library, solve in SOLVERS.items():
        with jax.enable_x64(X.dtype == np.float64), warnings.catch_warnings(action="ignore"):
            error = np.max(np.abs(np.asarray(solve(X, y, intercept), float) / expected - 1))
        row[library] = f"{abs(np.log10(np.clip(error, 10.0 ** -MOST_DIGITS[X.dtype.name], 1))):.1f}".replace(
            "nan", "NaN"
        )
    return row


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("--page", type=Path, default=PAGE, help="the Markdown file to update")
    page = parser.parse_args().page
    if not (folder := os.environ.get("JAXLSQ_REFERENCE_DATA")):
        parser.error("JAXLSQ_REFERENCE_DATA is not set; point it at the folder that holds nist/nist.json")
    table = markdown([scores(*problem) for problem in (*nist_problems(folder), *calendar_problems())])
    print(table)
    text, found = MARKED.subn(lambda match: f"{match[1]}{table}\n{match[2]}", page.read_text("utf-8"), count=1)
    if not found:
        parser.error(f"{page} has no pair of <!-- table --> lines to put the table between")
    page.write_text(text, "utf-8")


if __name__ == "__main__":
    main()
