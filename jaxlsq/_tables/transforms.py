"""The transforms that learn a mean, a scale or knots. formulaic computes them, but is shown only values it can take."""

import inspect
from typing import Any

import numpy as np
from formulaic.transforms import TRANSFORMS

from jaxlsq._input.problem import MAX_COLUMNS

# A formula's design is dense, and this many cells take 8 GB.
MAX_CELLS = 2**30
# A spline's cost grows with the square of its degree, and no use needs one near this.
MAX_SPLINE_DEGREE = 32


def check_size(what: str, width: int, total: int, rows: int) -> None:
    """`what` makes `width` of `total` columns."""
    if total > MAX_COLUMNS or total * rows > MAX_CELLS:
        raise ValueError(
            f"{what} makes {width:,} columns of {rows:,} rows, but a formula may make {MAX_COLUMNS:,} columns and "
            f"{MAX_CELLS:,} cells in all; make fewer, or for a fit per level put the column in by="
        )


class Transform:
    """One call of a transform, with its arguments checked."""

    def __init__(self, name: str, arguments: list[Any], keywords: dict[str, Any]) -> None:
        self._name, self._function = name, TRANSFORMS[name]
        bound = inspect.signature(self._function).bind(*arguments, **keywords)
        bound.apply_defaults()
        (_, self._values), *options = bound.arguments.items()
        self._options = {key: value for key, value in options if key != "_state"}
        if np.ndim(self._values) != 1 or np.asarray(self._values).dtype.kind != "f":
            raise TypeError(f"{name} needs a column of numbers")
        if any(isinstance(value, np.ndarray) for value in self._options.values()):
            raise TypeError(f"{name} takes one column, and constants for its other arguments")
        self._width = self._count_columns()
        check_size(name, self._width, self._width, len(self._values))

    @property
    def learns(self) -> bool:
        return not self._options.get("raw")

    def _count_columns(self) -> int:
        """Exactly for a polynomial, and to within two for a spline."""
        degree, df, knots = (self._options.get(key) for key in ("degree", "df", "knots"))
        for key, value, least in (("degree", degree, int(self._name == "poly")), ("df", df, 1)):
            if value is not None and not (isinstance(value, int) and value >= least):
                raise ValueError(f"{key} must be a whole number from {least}, not {value!r}")
        if self._name == "bs" and (degree or 0) > MAX_SPLINE_DEGREE:
            raise ValueError(f"a spline's degree may be {MAX_SPLINE_DEGREE} at most; for more columns raise df")
        return df or max(1, len(knots or []) + (degree or 0))

    def outline(self) -> Any:
        """A stand-in that takes no learning: as wide as the result, and missing where the input is."""
        column = np.where(np.isnan(self._values), np.nan, 1.0)
        return dict.fromkeys(range(self._width), column) if {"degree", "df"} & self._options.keys() else column

    def apply(self, state: dict[str, Any]) -> Any:
        """The columns, after learning into `state` if it is empty. NaN stays NaN and an infinity stays one."""
        values, extrapolation = self._values, self._options.get("extrapolation")
        if not self.learns:
            return self._function(values, **self._options)
        if not state:
            self._learn(values[np.isfinite(values)], state)
        low, high = (state["knots"][0], state["knots"][-1]) if "knots" in state else (0.0, 0.0)
        if extrapolation == "clip":
            values = np.clip(values, low, high)
        missing, infinite = np.isnan(values), np.isinf(values)
        if extrapolation in ("raise", "na"):
            missing |= ~infinite & ((values < low) | (values > high))
        result = self._function(np.where(missing | infinite, low, values), **self._options, _state=state)
        for columns in result.values() if isinstance(result, dict) else [result]:
            columns[missing], columns[infinite] = np.nan, np.inf
        return result

    def _learn(self, values: np.ndarray, state: dict[str, Any]) -> None:
        if not len(values):  # no row is fitted, but the term still needs its columns
            given = [self._options.get("lower_bound"), self._options.get("upper_bound")]
            knots = self._options.get("knots") or [0.0]
            values = np.array(
                [a if a is not None else b for a, b in zip(given, [min(knots) - 1, max(knots) + 1])], float
            )
        self._function(values, **self._options, _state=state)
        # A column that cannot vary must be aliased. As 0 / 0 it would have every row dropped.
        if self._options.get("scale", self._options.get("rescale")) is True and not state["scale"] > 0:
            state["scale"] = 1.0
        if self._name == "poly":
            for degree in range(len(np.unique(values)), self._width + 1):
                state["alpha"][degree], state["norms2"][degree] = 0.0, 1.0
            if not all(0 < norm < np.inf for norm in state["norms2"].values()):
                raise ValueError("the powers pass the range of floats; lower the degree, or use a spline: bs(x, df=)")
        if "knots" in state and (np.diff(state["knots"]) < 0).any():
            raise ValueError("the knots must rise, and lie within the range of the rows fitted or the bounds given")
