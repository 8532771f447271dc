"""From a frame to the arrays of a regression."""

import dataclasses
import re
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

from jaxlsq._input.arrays import Columns
from jaxlsq._input.numeric import as_numbers, has_missing, is_missing
from jaxlsq._kernels.workers import in_parallel
from jaxlsq._tables.frames import Frame, Name, Series, column

INTERCEPT = "Intercept"
# A value per row, or None if the call has none.
type Numbers = np.ndarray | None
# What decorates a number that was read as text.
DECORATION = re.compile("[,'()%$€£¥₹−\u00a0\u202f ]")
NUMBER = re.compile(r"\s*[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf(inity)?)\s*", re.IGNORECASE | re.ASCII)


class Predictors(NamedTuple):
    columns: list[np.ndarray]
    void: np.ndarray  # (rows,): the row is missing, though its columns may not show it

    def matrix(self, rows: Any = slice(None)) -> Any:
        if not self.columns:
            return np.empty((len(self.void[rows]), 0))
        return Columns(values[rows] for values in self.columns)


@dataclasses.dataclass
class Variables:
    """What is regressed on what, as named columns."""

    responses: list[Name]
    terms: list[Name]  # without the intercept
    intercept: bool
    multi_target: bool
    factor_terms: list[int] = dataclasses.field(default_factory=list)  # those that code a factor's levels
    kinds: dict[Name, str] = dataclasses.field(default_factory=dict)  # what each column held when first read
    # Sets of parameters that together code a factor's levels.
    factor_blocks: list[list[int]] = dataclasses.field(default_factory=list)
    partialled: bool = False  # effects or controls are removed, and any intercept with them
    formula: str | None = None  # as the caller wrote it
    # The terms that each name of a factor, a spline or an interaction stands for.
    term_sets: dict[str, list[str]] = dataclasses.field(default_factory=dict)

    @property
    def columns(self) -> list[Name]:
        """The columns that are read."""
        return [*self.responses, *self.terms]

    @property
    def parameters(self) -> list[str]:
        return [INTERCEPT] * (self.intercept and not self.partialled) + [str(term) for term in self.terms]

    def add_intercept(self) -> None:
        self.intercept = True

    def keep_responses(self, places: list[int], multi_target: bool) -> None:
        self.responses, self.multi_target = [self.responses[place] for place in places], multi_target

    def numbers(self, frame: Frame, name: Name) -> np.ndarray:
        """A column's values. Dates count in days, so they must not stand in for years or other numbers."""
        values = as_numbers(column(frame, name))
        kind = {"M": "dates", "m": "durations"}.get(values.dtype.kind, "numbers")
        if self.kinds.get(name) == kind or (is_missing(values[:1]).all() and is_missing(values).all()):
            return values
        if self.kinds.setdefault(name, kind) != kind:
            raise TypeError(f"column {name!r} holds {kind} here but {self.kinds[name]} elsewhere; cast it to one type")
        return values

    def learn(self, frame: Frame, weights: Numbers, excluded: Numbers, counts: Numbers) -> None:
        """Settle what the terms take from the whole table. `excluded` flags rows that will not be fitted."""

    def predictors(self, frame: Frame) -> Predictors:
        return Predictors([self.numbers(frame, name) for name in self.terms], np.zeros(len(frame), bool))

    def targets(self, frame: Frame) -> list[np.ndarray]:
        return [self.numbers(frame, name) for name in self.responses]


class Observations(NamedTuple):
    """The rows of one frame."""

    X: Predictors
    y: list[np.ndarray]
    weights: np.ndarray | None
    multi_target: bool

    def arguments(self, rows: Any = slice(None)) -> dict[str, Any]:
        """`X`, `y`, `weights` and `missing` as the array interface takes them."""
        void, y = self.X.void[rows], [values[rows] for values in self.y]
        if void.any():
            y = [np.ma.array(values, mask=void) for values in y]
        return {
            "X": self.X.matrix(rows),
            "y": Columns(y) if self.multi_target else y[0],
            "weights": None if self.weights is None else self.weights[rows],
            # Scanning the columns for a missing value takes less time than "drop" would add to the fit.
            "missing": "drop" if any(in_parallel(has_missing, [*y, *self.X.columns])) else "propagate",
        }

    def without(self, rows: np.ndarray | None) -> Observations:
        return self if rows is None else self._replace(X=self.X._replace(void=self.X.void | rows))


def read_observations(
    frame: Frame, variables: Variables, weights: Name | None, excluded: Numbers = None, counts: Numbers = None
) -> Observations:
    w = read_weights(frame, weights)
    variables.learn(frame, w, excluded, counts)
    y = variables.targets(frame)
    return Observations(variables.predictors(frame), y, w, variables.multi_target)


def read_weights(frame: Frame, name: Name | None) -> Numbers:
    """Weights or counts. To the solver a NaN is invalid, and a row of zero is absent."""
    w = None if name is None else as_numbers(column(frame, name))
    return np.where(is_missing(w), w.dtype.type(0), np.ma.getdata(w)) if w is not None and has_missing(w) else w


def is_factor(series: Series) -> bool:
    """Whether a bare column is a factor. Text that is mostly numbers was more likely meant as numbers."""
    if series.dtype != nw.String:
        return series.dtype in (nw.Categorical, nw.Enum)
    sample = series.drop_nulls().unique(maintain_order=True).head(1000).to_list()
    return 2 * sum(NUMBER.fullmatch(DECORATION.sub("", text)) is not None for text in map(str, sample)) <= len(sample)
