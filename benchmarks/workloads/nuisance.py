"""Fits with absorbed effects, and scans with shared controls."""

import numpy as np

import jaxlsq
from benchmarks.data import digits
from benchmarks.race import Contender, Field, jitted

NAMES = ["x0", "x1", "x2"]
# Variants per step of NumPy's scans. Their floats then stay in the cache.
SCAN_STEP = 128


def _columns(rng, effect):
    """Three predictors and a response that all depend on the effects."""
    X = rng.normal(size=(3, len(effect))) + effect
    return dict(zip(NAMES, X)) | {"y": np.array([1, -2, 0.5]) @ X + 2 * effect + rng.normal(size=len(effect))}


def _demeaned(values, codes):
    return values - (np.bincount(codes, values) / np.maximum(np.bincount(codes), 1))[codes]


def panel_columns(rows, firms, years=20):
    """Firms in order, each with rows in random years."""
    rng = np.random.default_rng(0)
    firm, year = np.sort(rng.integers(0, firms, rows)), rng.integers(0, years, rows)
    return {"firm": firm, "year": 2000 + year} | _columns(rng, rng.normal(size=firms)[firm] + np.sin(year))


def fit_panel(table):
    return jaxlsq.regress(table, "y ~ x0 + x1 + x2 | firm + year", cov=jaxlsq.Cluster("firm")).tidy()


def panel(rows, firms):
    """Estimates and clustered errors with two factors."""
    import pandas as pd

    columns = panel_columns(rows, firms)
    table, firm, year = pd.DataFrame(columns), columns["firm"], columns["year"]
    within = [columns[name] for name in (*NAMES, "y")]
    for _ in range(12):  # alternating projections, which on this panel gain two digits a round
        within = [_demeaned(_demeaned(values, firm), year) for values in within]
    X, y = np.column_stack(within[:3]), within[3]
    params = np.linalg.solve(X.T @ X, X.T @ y)
    totals = np.linalg.solve(X.T @ X, [np.bincount(firm, x * (y - X @ params)) for x in within[:3]])
    clusters = len(np.unique(firm))
    stderr = np.sqrt((totals**2).sum(1) * clusters / (clusters - 1) * (rows - 1) / (rows - 3 - 20))

    def check(found):
        return digits([np.ravel(found)], [np.concatenate([params, stderr])])

    def pyfixest():
        import pyfixest

        def call():
            options = {"vcov": {"CRV1": "firm"}, "fixef_rm": "none", "copy_data": False, "store_data": False}
            found = pyfixest.feols("y ~ x0 + x1 + x2 | firm + year", table, **options, lean=True)
            return [found.coef().to_numpy(), found.se().to_numpy()]

        return Contender(call, check)

    def on_arrays(X, y, firm, year):
        found = jaxlsq.fit(X, y, absorb=(firm, year), cov=jaxlsq.Cluster(firm))
        return [found.params, found.stderr]

    arrays = np.column_stack([columns[name] for name in NAMES]), columns["y"], firm, year
    ours = {
        "pandas": lambda: Contender(lambda: fit_panel(table)[["estimate", "std_error"]].to_numpy().T, check),
        "NumPy input": lambda: Contender(lambda: on_arrays(*arrays), check),
        "jit": lambda: jitted(on_arrays, *arrays, digits=check),
    }
    return Field(ours, {"pyfixest": pyfixest}, arrays)


def industries(dates, stocks, count=50):
    """A cross-section per date, with an effect per industry."""
    import polars as pl

    rng = np.random.default_rng(0)
    date, industry = np.arange(dates).repeat(stocks), np.tile(rng.integers(0, count, stocks), dates)
    columns = _columns(rng, rng.normal(size=(dates, count))[date, industry])
    table = pl.DataFrame({"date": date, "industry": industry} | columns)
    last = [_demeaned(columns[name][-stocks:], industry[:stocks]) for name in (*NAMES, "y")]
    expected = np.linalg.lstsq(np.column_stack(last[:3]), last[3])[0]

    def check(params):
        return digits([np.asarray(params)[-1]], [expected])

    def demeaning(*keys):
        def call():
            values = pl.col(*NAMES, "y")
            within = table.with_columns(cell=pl.col("date") * count + pl.col("industry")) if len(keys) == 1 else table
            within = within.with_columns(values - values.mean().over(*keys))
            return jaxlsq.regress(within, y="y", x=NAMES, by="date", intercept=False).fit.params

        return Contender(call, check)

    def on_arrays(X, y, industry):
        return jaxlsq.fit(X, y, absorb=industry).params

    def on_frame():
        return jaxlsq.regress(table, y="y", x=NAMES, by="date", absorb="industry").fit.params

    X = np.column_stack([columns[name] for name in NAMES]).reshape(dates, stocks, 3)
    arrays = X, columns["y"].reshape(dates, stocks), industry[:stocks]
    ours = {
        "Polars frame": lambda: Contender(on_frame, check),
        "NumPy input": lambda: Contender(lambda: on_arrays(*arrays), check),
        "jit": lambda: jitted(on_arrays, *arrays, digits=check),
    }
    peers = {"Polars demeaning, two keys": lambda: demeaning("date", "industry")}
    return Field(ours, peers | {"Polars demeaning, one key": lambda: demeaning("cell")}, arrays)


def scan_arrays(variants, rows, dtype, controls=10):
    rng = np.random.default_rng(0)
    G = np.concatenate([rng.integers(0, 3, (len(part), rows), np.int8) for part in np.array_split(range(variants), 16)])
    Z = rng.normal(size=(rows, controls)) + 40
    return G.astype(dtype, copy=False), Z @ rng.normal(size=controls) + G[0] + rng.normal(size=rows), Z


def fit_scan(G, y, Z):
    return jaxlsq.fit(G[..., None], y[None], controls=Z).pvalues[:, 0]


def scan(variants, rows, dtype):
    """The p-value of each predictor beside ten controls."""
    from scipy.special import stdtr

    G, y, Z = arrays = scan_arrays(variants, rows, dtype)
    A, df = np.column_stack([np.ones(rows), Z]), rows - Z.shape[1] - 2

    def p_values(xx, xy, yy):
        return 2 * stdtr(df, -abs(xy) / np.sqrt((yy * xx - xy * xy) / df))

    x, r = (values - A @ np.linalg.lstsq(A, values)[0] for values in (G[-4:].T.astype(float), y))
    expected = p_values((x * x).sum(0), r @ x, r @ r)

    def by_numpy(projecting):
        def call():
            Q = np.linalg.qr(A)[0]
            r, sums = y - Q @ (y @ Q), np.empty((2, variants))
            both = np.column_stack([Q, r])
            for start in range(0, variants, SCAN_STEP):
                X = G[start : start + SCAN_STEP].astype(float, copy=False)
                loadings = (products := X @ both)[:, :-1]
                X = X - loadings @ Q.T if projecting else X
                squares = np.vecdot(X, X) - (0 if projecting else np.vecdot(loadings, loadings))
                sums[:, start : start + SCAN_STEP] = squares, products[:, -1]
            return p_values(*sums, r @ r)

        return Contender(call, check)

    def check(found):
        return digits([np.asarray(found)[-4:]], [expected])

    ours = {
        "NumPy input": lambda: Contender(lambda: fit_scan(*arrays), check),
        "jit": lambda: jitted(fit_scan, *arrays, digits=check),
    }
    return Field(ours, {"NumPy projection": lambda: by_numpy(True), "NumPy sums": lambda: by_numpy(False)}, arrays)
