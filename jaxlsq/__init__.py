"""Least squares for thousands to millions of independent regressions, in pure JAX."""

from jaxlsq._api.fit import fit, fit_groups
from jaxlsq._api.moments import Moments, moments
from jaxlsq._api.result import Fit
from jaxlsq._api.ridge_cv import ridge_cv
from jaxlsq._api.rolling import fit_rolling
from jaxlsq._api.textbook import design_matrix, normal_equations, solve_normal_equations, sse, sse_grad, verify
from jaxlsq._inference.covariance import HAC, Cluster
from jaxlsq._solve.solution import Status
from jaxlsq._stored import export as _export
from jaxlsq._stored import migrations as _migrations
from jaxlsq._stored.pickles import restore

# Tables load on first use, so that fitting arrays imports only JAX and NumPy.
lazy from jaxlsq._tables.regress import regress
lazy from jaxlsq._tables.result import Regression

__all__ = [
    "HAC",
    "Cluster",
    "Fit",
    "Moments",
    "Regression",
    "Status",
    "design_matrix",
    "fit",
    "fit_groups",
    "fit_rolling",
    "moments",
    "normal_equations",
    "regress",
    "restore",
    "ridge_cv",
    "solve_normal_equations",
    "sse",
    "sse_grad",
    "verify",
]

_export.register()
_migrations.supply_old_names()
