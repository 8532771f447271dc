"""Results to store, and all that each can be asked.

To record a release, run this file with that release on the path: `python tests/stored/cases.py <new folder>`.
A folder that has been recorded is never written again.
"""

import datetime
import json
import pickle
import sys
from pathlib import Path

import jax.numpy as jnp
import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

from jaxlsq import HAC, Cluster, Status, fit, fit_groups, fit_rolling, moments, regress, ridge_cv

N = 24
ROW = np.arange(N)
# Irregular numbers that do not depend on a random generator's version.
X = np.round(np.sin(np.outer(ROW + 1, [1.3, 2.9]) ** 2), 3) + np.array([2, 0])
Y = np.round(X @ [[1, -2, 0.5], [0.3, 1, 0]] + np.cos(np.outer(ROW + 1, [0.7, 1.1, 1.9]) ** 2), 3)
y, WEIGHTS, CODES, CLUSTERS = Y[:, 0], 1.0 + ROW % 3, ROW % 2, ROW // 4
WIDE = np.round(np.sin(np.outer(ROW[:4] + 1, ROW + 1) ** 1.5), 3)
STACK = X.reshape(2, -1, 2), y.reshape(2, -1)
GAPS = np.where(ROW[:, None] == [3, 5, 8], np.nan, Y)


def single(*arrays):
    return [array.astype(np.float32) for array in arrays]


# For each, how to make it and the rows to ask it about: X, y and perhaps groups.
FITS = {
    "single": (lambda: fit(X, y, weights=WEIGHTS), (X, y)),
    "stack": (lambda: fit(*STACK), STACK),
    "no_intercept": (lambda: fit(*STACK, intercept=False), STACK),
    "float32": (lambda: fit(*single(*STACK)), STACK),
    "jax": (lambda: fit(*map(jnp.asarray, single(*STACK))), STACK),
    "aliased": (lambda: fit(X[:, [0, 0]], y), (X[:, [0, 0]], y)),
    "groups": (lambda: fit_groups(X, y, CODES, num_groups=3), (X, y, CODES)),
    "targets": (lambda: fit(X, Y), (X, Y)),
    "targets_with_gaps": (lambda: fit_groups(X, GAPS, CODES, missing="drop"), (X, GAPS, CODES)),
    "hc3": (lambda: fit(X, Y, cov="HC3"), (X, Y)),
    "cluster": (lambda: fit_groups(X, y, CODES, cov=Cluster(CLUSTERS)), (X, y, CODES)),
    "hac": (lambda: fit(X, y, cov=HAC(2)), (X, y)),
    "rolling": (lambda: fit_rolling(X, y, 8), (X, y)),
    "rolling_panel": (lambda: fit_rolling(X, y, 8, groups=CODES), (X, y, CODES)),
    "halflife": (lambda: fit_rolling(X, y, halflife=5, min_obs=6), (X, y)),
    "ridge": (lambda: fit(X, y, ridge=2.0), (X, y)),
    "dual_ridge": (lambda: fit(WIDE, y[:4], ridge=2.0), (WIDE, y[:4])),
    "ridge_cv": (lambda: ridge_cv(X, Y, [0.1, 30.0]), (X, Y)),
}
MOMENTS = {
    "moments": (lambda: moments(X, y, weights=WEIGHTS), (X, y)),
    "moments_groups": (lambda: moments(X, GAPS, CODES, missing="drop"), (X, GAPS, CODES)),
    "moments_jax": (lambda: moments(*map(jnp.asarray, single(X, Y))), (X, Y)),
}

DAYS = [datetime.datetime(2020, 1, 1) + datetime.timedelta(int(day)) for day in ROW]
TABLE = {
    "a": X[:, 0],
    "b c": X[:, 1],
    "y": GAPS[:, 0],
    "y2": Y[:, 1],
    "w": WEIGHTS,
    "firm": [("north", "south")[code] for code in CODES],
    "size": [("s", "m", "l")[row // 2 % 3] for row in ROW],
    "month": [datetime.date(2020, 1 + int(row >= 12), 1) for row in ROW],
    "day": DAYS[::-1],
    "plant": [None if row == 7 else int(row // 4) for row in ROW],
    "unused": [f"secret {row}" for row in ROW],
}
LIBRARIES = {"pandas": lambda table: pd.DataFrame(table, index=ROW + 100), "polars": pl.DataFrame, "arrow": pa.table}
COLUMNS = {"y": "y", "x": ["a", "b c"]}
MODELS = {
    "columns": {**COLUMNS, "by": "firm", "weights": "w"},
    "factors": {"formula": "y ~ a * size + C(month)"},
    "dated_keys": {"formula": "y + y2 ~ center(a) + I(`b c` ** 2)", "by": ["month", "firm"]},
    "windows": {**COLUMNS, "by": "firm", "order_by": "day", "window": 8, "min_obs": 6},
    "clusters": {**COLUMNS, "cov": Cluster("plant")},
    "stream": {"formula": "y ~ log(a) + C(size, levels=['s', 'm', 'l'])", "by": "firm"},
    "transforms": {"formula": "y2 ~ bs(a, df=4) + poly(`b c`, 2) + scale(w) + C(firm, Sum)"},
    "splines": {"formula": "y2 ~ 0 + cr(a, df=3) + standardize(w):center(log(a))"},
    "ridge": {"y": ["y", "y2"], "x": "a", "ridge": 2.0},
    "decay": {**COLUMNS, "halflife": 5, "min_obs": 6},
}
# What depends on the frame's library is stored from each, and the rest from one.
REGRESSIONS = [f"{library}_{model}" for library in LIBRARIES for model in list(MODELS)[:6]]
REGRESSIONS += ["pandas_transforms", "polars_splines", "arrow_ridge", "pandas_decay"]
NAMES = [*FITS, *MOMENTS, *REGRESSIONS]


def small_values():
    line = fit(X, y)
    tuples = line.contrast([1, 2, 0]), line.f_test(), line.influence(X, y)
    return [Cluster("firm"), Cluster(["b", "a", "b"]), HAC(3, correction=True), Status.TOO_FEW_ROWS, *tuples]


def table_for(name):
    return LIBRARIES[name.split("_")[0]](TABLE)


def heading(name):
    """Where the answers are recorded. Those of a regression are the same in every library."""
    return "regression_" + name.split("_", 1)[1] if name in REGRESSIONS else name


def make(name):
    if name not in REGRESSIONS:
        return (FITS | MOMENTS)[name][0]()
    table, model = table_for(name), name.split("_", 1)[1]
    return regress(iter([table[:10], table[10:]]) if model == "stream" else table, **MODELS[model])


def answers(name, result):
    """What `result` says, as arrays and lists. Errors under decay are left out, since format 1 had them wrong."""
    if name in REGRESSIONS:
        return _table_answers(name, result)
    if name in MOMENTS:
        result = (result + result).solve()
    X, y, *groups = (FITS | MOMENTS)[name][1]
    fields = ["params", "intercept", "ridge", "sse", "r2", "nobs", "rank", "status", "cov_type"]
    found = {"predict": result.predict(X, *groups), "residuals": result.residuals(X, y, *groups)}
    found |= {"type": [isinstance(result.params, np.ndarray), result.params.dtype.name, result.compute_dtype.name]}
    if name != "halflife":
        fields += ["df_resid", "adj_r2"]
    if name != "halflife" and "ridge" not in name:
        fields += ["stderr", "pvalues", "cov"]
        found |= {"conf_int": result.conf_int(0.9), "f_test": result.f_test().statistic}
        found |= {"interval": result.predict_interval(X, *groups, kind="prediction")}
        found |= {"leverage": result.leverage(X, *groups)}
    if "rolling" in name:
        found["forecast"] = result.predict(X, *groups, lag=1)
    return found | {field: getattr(result, field) for field in fields}


def _table_answers(name, result):
    table, certain = table_for(name), not name.endswith(("ridge", "decay"))
    frames = {"tidy": result.tidy(), "glance": result.glance()}
    # Only some rows, so that a transform which learnt afresh would give other values.
    new = table[2:11]
    if name.endswith("windows"):  # rows without a time get the last window, as all did in format 1
        new = nw.from_native(new).drop("day").to_native()
    frames["predict"] = result.predict(new, interval="prediction" if certain else None)
    if not name.endswith("stream"):
        frames["augment"] = result.augment()
    assert type(frames["tidy"]) is type(table)
    found = {"terms": result.terms}
    for method, frame in frames.items():
        frame = pd.DataFrame(frame).reset_index(drop=True) if isinstance(table, pd.DataFrame) else frame
        for label, values in zip((columns := pa.table(frame)).column_names, columns.columns):
            numeric = pa.types.is_floating(values.type) or pa.types.is_integer(values.type)
            if method != "augment" or label not in TABLE:
                found[f"{method} {label}"] = values.to_numpy() if numeric else list(map(str, values.to_pylist()))
    doubtful = ("std_error", "statistic", "p_value", "conf_low", "conf_high", "df_resid", "adj_r2")
    return {key: value for key, value in found.items() if not (name.endswith("decay") and key.endswith(doubtful))}


def record(folder):
    folder.mkdir(exist_ok=True)
    lines = {}
    for name in NAMES:
        result = make(name)
        before = pickle.dumps(result)
        found = answers(name, result)
        lines[heading(name)] = f'"{heading(name)}": ' + json.dumps(found, default=_rounded, separators=(",", ":"))
        # A regression that has been used holds its caches too.
        (folder / f"{name}.pickle").write_bytes(before if name.endswith("columns") else pickle.dumps(result))
    (folder / "answers.json").write_text("{\n" + ",\n".join(lines.values()) + "\n}\n")
    (folder / "small_values.pickle").write_bytes(pickle.dumps(small_values()))
    for protocol in (0, 2, 5):
        (folder / f"protocol{protocol}.pickle").write_bytes(pickle.dumps([make("hc3"), make("moments")], protocol))


def _rounded(array):
    array = np.asarray(array)
    return (np.vectorize(lambda v: float(f"{v:.10g}"))(array) if array.dtype.kind == "f" else array).tolist()


if __name__ == "__main__":
    record(Path(sys.argv[1]))
