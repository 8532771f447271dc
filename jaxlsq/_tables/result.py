"""The result of `regress`."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, Literal

import jax
import numpy as np
from narwhals.stable.v2.typing import IntoFrame
lazy from matplotlib.figure import Figure

from jaxlsq._api.result import Fit
from jaxlsq._api.stored import Stored
from jaxlsq._inference.adjustment import adjusted
from jaxlsq._inference.estimates import report
from jaxlsq._inference.hypotheses import contrast_report, f_test
from jaxlsq._inference.uncertainty import outside
from jaxlsq._input.types import Array
from jaxlsq._solve.solution import Status
from jaxlsq._tables import absorbed, levels, predictions, restrictions, subset, summary
from jaxlsq._tables.design import Variables
from jaxlsq._tables.extra_columns import ExtraColumns
from jaxlsq._tables.frames import (
    Backend,
    Frame,
    NativeFrame,
    NativeSeries,
    Series,
    labels,
    new_frame,
    own_columns,
    take,
)
from jaxlsq._tables.keys import KeyIndex, comparable
from jaxlsq._tables.table_rows import TableRows
lazy from jaxlsq._tables import plots  # needs an extra

STATISTICS = ("estimate", "std_error", "statistic", "p_value", "conf_low", "conf_high")
type Adjustment = Literal["bh", "holm"] | None
type Hypothesis = str | Sequence[str]


class Regression(Stored):
    """The regressions of a table: one per group, or per row if they are windows.

    Tables come back in the library of the data, sorted by key. If one of their columns would have the name of one of
    the caller's, it gains an underscore.

    Attributes:
        fit: the `Fit`, whose batch axes are the rows of `glance()`: groups or windows, and then responses.
    """

    def __init__(
        self,
        fit: Fit,
        variables: Variables,
        keys: list[Series],
        backend: Backend,
        rows: TableRows | np.ndarray,
        window: int | None = None,
        extras: ExtraColumns | None = None,
    ) -> None:
        """`rows` are the table's, or only their count per group if they were not kept."""
        self.fit, self._extras = levels.without_rebased(fit, variables), extras
        self._variables, self._keys, self._backend, self._rows, self._window = variables, keys, backend, rows, window

    @property
    def terms(self) -> list[str]:
        """The name of each of `fit.params`."""
        return self._variables.parameters

    # Python would otherwise iterate through `__getitem__`.
    __iter__ = None

    def __getitem__(self, key: Any) -> Regression:
        """The fits of a group's key, of a list of keys, or else of a response or a list of them.

        With several key columns, a key is a tuple.
        """
        return subset.select(self, key)

    def tidy(self, level: float = 0.95, *, adjust: Adjustment = None) -> NativeFrame:
        """A row per fit and term: the estimate, its error and test, and its confidence limits at `level`.

        Args:
            adjust: "bh" or "holm" adds `p_adjusted`, which for each term allows for its tests in all the fits.
        """
        return self._tidy(level, adjust=adjust).to_native()

    def coefficients(self) -> NativeFrame:
        """A row per fit, and a column with the estimate of each term."""
        if not (self.terms or self._keys):
            raise ValueError("this regression has no terms; effects() has its estimates")
        params = np.array(self.fit.params).reshape(self.fit.status.size, len(self.terms))
        return self._table(dict(zip(self.terms, params.T)), 1, len(params)).to_native()

    def contrast(self, hypothesis: Hypothesis, *, level: float = 0.95, adjust: Adjustment = None) -> NativeFrame:
        """A row per fit with the estimate of a sum of terms, such as "value - 2 * capital", and its t test against 0.

        "a = b" stands for a − b. Several, in a list or between commas, add a column `contrast`.
        """
        C, value, texts, _ = restrictions.parse(hypothesis, self.terms, self._variables.term_sets)
        found = contrast_report(self._grouped, C, value, outside(level))
        label = {"contrast": texts} if len(texts) > 1 or not isinstance(hypothesis, str) else {}
        return self._tests(dict(zip(STATISTICS, found)), label, adjust).to_native()

    def f_test(self, hypothesis: Hypothesis | None = None, *, adjust: Adjustment = None) -> NativeFrame:
        """A row per fit with the joint test of restrictions such as "value = 0, capital = 0.1"; by default all slopes.

        A factor's name tests all of its terms that the fit has.
        """
        R, value, of_factor = None, 0, None
        if hypothesis is not None:
            R, value, _, of_factor = restrictions.parse(hypothesis, self.terms, self._variables.term_sets)  # type: ignore[assignment]
        found = f_test(self._grouped, R, value, of_factor)
        columns = {
            "statistic": found.statistic,
            "df_num": found.df_num,
            "df_denom": found.df_denom,
            "p_value": found.pvalue,
        }
        return self._tests({name: values[..., None] for name, values in columns.items()}, {}, adjust).to_native()

    def glance(self) -> NativeFrame:
        """A row per fit: counts, goodness of fit, status, and the number of rows dropped."""
        within = ["within_r2"] if self._extras and self._extras.absorb else []
        names = ("nobs", "rank", "df_resid", "sse", "r2", "adj_r2", *within)
        values: dict[str, Any] = {name: np.array(getattr(self.fit, name)).ravel() for name in names}
        values["nobs"], values["rank"] = values["nobs"].astype(np.int64), values["rank"].astype(np.int64)
        values["status"] = labels([status.name for status in Status], np.ravel(self.fit.status), self._backend)
        values["dropped"] = np.repeat(self._row_counts(), len(self._variables.responses)) - values["nobs"]
        return self._table(values, 1, self.fit.status.size).to_native()

    def effects(self, factor: str | None = None) -> NativeFrame:
        """A row per fit and level of an absorbed factor, with its `effect`. With one factor, the name may be left out.

        The first factor holds the intercept. In each other, the first of the levels that are connected has 0.
        """
        return absorbed.effects_table(self, factor).to_native()

    def augment(self) -> NativeFrame:
        """The rows of the data in their order, with `fitted`, `residual`, `leverage` and `cooks_d`.

        Windows have in place of the last two a `forecast`, from the window before the row's own. A regression with
        `absorb` or `controls` has only the first two.
        """
        return predictions.augment(self).to_native()

    def predict(
        self, data: IntoFrame, *, interval: Literal["confidence", "prediction"] | None = None, level: float = 0.95
    ) -> NativeSeries | NativeFrame:
        """The prediction of each row's group, or of its latest window that ended before the row's `order_by`.

        Rows that come without that column get the last window.
        It is missing for an unseen key or level, and for a row outside the span of the rows fitted.
        Returns a series, or a frame if there are several responses or an `interval`, which adds `lower` and `upper`.
        """
        return predictions.predict(self, data, interval, level).to_native()

    def plot(
        self,
        group: Hashable = ...,
        *,
        terms: str | Sequence[str] | None = None,
        response: str | None = None,
        level: float = 0.95,
    ) -> Figure:
        """Draw the estimates and their intervals across fits; or, given a key, that group's fit and residuals.

        Args:
            group: a key, or a tuple for several key columns. Without `by`, `()` is the one group.
            terms: the terms to draw; by default the first twelve, or 100 of a single fit.
            response: which response to draw, if there are several; by default all.
        """
        return plots.plot(self, group, terms, response, level)

    def __repr__(self) -> str:
        return summary.as_text(self)

    def _repr_html_(self) -> str:
        return summary.as_html(self)

    @functools.cached_property
    def _index(self) -> KeyIndex:
        return KeyIndex([key.name for key in self._keys], [comparable(key) for key in self._keys])

    @functools.cached_property
    def _probe(self) -> absorbed.Probe | None:
        return absorbed.Probe.of(self)

    @functools.cached_property
    def _grouped(self) -> Fit:
        """The fit with one leading axis of groups. A window is the group of its last row."""
        kind = self.fit._kind
        fit = self.fit if kind.grouped or kind.rolling else jax.tree.map(lambda leaf: leaf[None], self.fit)
        return dataclasses.replace(fit, _kind=dataclasses.replace(kind, grouped=True, rolling=False))

    def _grid(self, values: Array) -> np.ndarray:
        """Values per fit or per row, with an axis of responses in second place."""
        return values if self._variables.multi_target else values[:, None]

    def _kept_rows(self, purpose: str) -> TableRows:
        if not isinstance(self._rows, TableRows):
            raise ValueError(
                f"{purpose} needs the rows, but a stream or a Dask frame keeps only sums; call predict on each batch"
            )
        return self._rows

    def _row_counts(self) -> np.ndarray:
        """The rows within reach of each fit, usable or not."""
        if not isinstance(self._rows, TableRows):
            return self._rows
        if self._rows.totals is not None:
            return self._rows.totals
        if not self.fit._kind.rolling:
            return self._rows.counts()
        starts = self._rows.window_starts()
        so_far = np.arange(1, starts[-1] + 1) - np.repeat(starts[:-1], np.diff(starts))
        return so_far if self._window is None else np.minimum(so_far, self._window)

    def _labels(self, fits: slice = slice(None)) -> list[Series]:
        if self.fit._kind.rolling:
            return self._kept_rows("a window").window_labels(fits)
        return [key[fits] for key in self._keys]

    def _estimates(self, level: float, fits: Any = slice(None)) -> dict[str, np.ndarray]:
        """Each of `STATISTICS` as (fits, responses, terms)."""
        tail, fit = outside(level), self._grouped
        fit = jax.tree.map(lambda leaf: leaf[fits], dataclasses.replace(fit, _nuisance=None))
        errors = report(fit, tail) if fit._ridge is None else [np.full_like(fit.params, np.nan) for _ in STATISTICS[1:]]
        return dict(zip(STATISTICS, map(self._grid, (fit.params, *errors))))

    def _tidy(self, level: float, fits: slice = slice(None), adjust: Adjustment = None) -> Frame:
        return self._tests(self._estimates(level, fits), {"term": self.terms}, adjust, fits)

    def _tests(
        self, values: dict[str, Array], label: dict[str, list[str]], adjust: Adjustment, fits: slice = slice(None)
    ) -> Frame:
        """From values (fits, ..., tests), whose tests `label` may name."""
        *shape, tests = values["p_value"].shape
        count = math.prod(shape)
        if adjust is not None:
            values["p_adjusted"] = adjusted(values["p_value"].reshape(count, tests), adjust)
        named = {name: labels(texts, np.tile(np.arange(tests), count), self._backend) for name, texts in label.items()}
        return self._table(named | {name: np.array(own).ravel() for name, own in values.items()}, tests, count, fits)

    def _table(self, values: dict[str, Any], repeats: int, count: int, fits: slice = slice(None)) -> Frame:
        """`values`, which have `repeats` rows for each of `count` fits, after the columns that say which fit."""
        responses = self._variables.responses
        count //= len(responses)
        keys = [take(key, np.arange(count).repeat(repeats * len(responses))) for key in self._labels(fits)]
        if self._variables.multi_target:
            response = np.tile(np.arange(len(responses)).repeat(repeats), count)
            keys += own_columns(
                {"response": labels(responses, response, self._backend)}, [key.name for key in keys], self._backend
            )
        return new_frame(keys, values, self._backend)
