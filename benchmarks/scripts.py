"""Whole scripts, each in a fresh process, so that importing and compiling count."""

import functools
import os
import statistics
import subprocess
import sys
import time

RUNS = 3

SMALL_TABLE = """
import numpy as np, pandas as pd
rng = np.random.default_rng(0)
table = pd.DataFrame({name: rng.normal(size=300) for name in "yabcd"})
table = table.assign(g=rng.integers(4, size=300), firm=rng.integers(30, size=300), age=rng.integers(20, 60, 300))
formulas = ["y ~ a", "y ~ a + b + age", "y ~ a * b + c", "y ~ a + C(g)", "y ~ a * C(g) + b",
            "y ~ a + b + c + d + np.log(age) + C(g)"]
"""
SIX_MODELS = {
    "jaxlsq": """
import jaxlsq
for formula in formulas:
    jaxlsq.regress(table, formula, cov=jaxlsq.Cluster("firm")).tidy()
""",
    "statsmodels": """
from statsmodels.formula.api import ols
for formula in formulas:
    fit = ols(formula, table).fit(cov_type="cluster", cov_kwds={"groups": table.firm}, use_t=True)
    fit.params, fit.bse, fit.pvalues, fit.conf_int()
""",
}

PANEL = """
import numpy as np, polars as pl
rng = np.random.default_rng(0)
table = pl.DataFrame({{name: rng.normal(size={rows}) for name in "yabc"}} | {{"key": np.arange({rows}) // 2200}})
"""
WINDOWS = {
    "jaxlsq": """
import jaxlsq
jaxlsq.regress(table, y="y", x=list("abc"), by="key", window=252).fit.params
""",
    "polars-ds": """
import polars_ds
table.select(polars_ds.rolling_lin_reg(*"abc", target="y", window_size=252, add_bias=True).over("key"))
""",
}
# The peak of this program alone. What `getrusage` gives counts the parent from before the fork too.
PRINT_PEAK = "\nprint(next(line.split()[1] for line in open('/proc/self/status') if line.startswith('VmHWM')))"


def six_models(_route):
    ours, theirs = _race(*(SMALL_TABLE + script for script in SIX_MODELS.values()))
    return ours[0], "s", "statsmodels", theirs[0]


def rolling(rows, route):
    import polars_ds  # noqa: F401  so that the line is skipped without it

    ours, theirs = _race(*(PANEL.format(rows=rows) + script + PRINT_PEAK for script in WINDOWS.values()))
    if route == "time":
        return ours[0], "s", "polars-ds", theirs[0]
    return 1024 * int(ours[1]), "B", "polars-ds", 1024 * int(theirs[1])


@functools.cache
def _race(*scripts):
    """The median seconds of each, and what it printed. The first run, which writes the bytecode, does not count."""
    unwanted = ("JAX_COMPILATION_CACHE_DIR", "PYTHONDONTWRITEBYTECODE")
    environment = {name: value for name, value in os.environ.items() if name not in unwanted}

    def run(script):
        start = time.perf_counter()
        printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
        return time.perf_counter() - start, printed

    rounds = [list(map(run, scripts)) for _ in range(1 + RUNS)][1:]
    return [(statistics.median(seconds for seconds, _ in runs), runs[-1][1]) for runs in zip(*rounds)]
