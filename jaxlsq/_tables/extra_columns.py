"""The columns that `absorb`, `controls` and `counts` name, as the arrays that those arguments take."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from jaxlsq._input.arrays import Columns
from jaxlsq._input.numeric import has_missing, is_missing
from jaxlsq._input.problem import MAX_COLUMNS
from jaxlsq._kernels.workers import in_parallel
from jaxlsq._tables.design import Variables, is_factor
from jaxlsq._tables.frames import Frame, Name, Series, column
from jaxlsq._tables.keys import KeyIndex, code_keys, comparable, distinct_keys
from jaxlsq._tables.table_rows import absent_rows

# The values in the dummies of one control.
MAX_DUMMY_VALUES = 1 << 31


@dataclasses.dataclass
class ExtraColumns:
    """A factor is one column, or several that are crossed."""

    absorb: list[tuple[Name, ...]]
    controls: list[Name]
    counts: Name | None
    # The distinct values of each absorbed factor, and of each control that holds text. `learn` finds them.
    levels: dict[tuple[Name, ...], list[Series]] = dataclasses.field(default_factory=dict)

    @property
    def columns(self) -> list[Name]:
        counts = [] if self.counts is None else [self.counts]
        return [*(name for factor in self.absorb for name in factor), *self.controls, *counts]

    @property
    def partials_out(self) -> bool:
        return bool(self.absorb or self.controls)

    def check_apart(self, variables: Variables) -> None:
        for name in self.controls:
            if name in variables.responses or name in variables.terms or (name,) in self.absorb:
                raise ValueError(f"{name!r} is in controls and also elsewhere in the model; name it once")

    def learn(self, frame: Frame, variables: Variables) -> dict[str, Any]:
        """Find the levels, and give this frame's arrays."""
        variables.partialled = self.partials_out
        if self.absorb:  # which span an intercept, so a formula's factors need a baseline
            variables.add_intercept()
        factors = self.absorb + [(name,) for name in self.controls if _has_levels(column(frame, name))]
        columns = [[column(frame, name) for name in factor] for factor in factors]
        coded = in_parallel(code_keys, columns)
        self.levels = dict(zip(factors, map(distinct_keys, columns, coded)))
        return self._arrays(frame, variables, {factor: found.codes for factor, found in zip(factors, coded)})

    def arrays(self, frame: Frame, variables: Variables) -> dict[str, Any]:
        """`absorb` and `controls` for any rows. An unseen level is missing."""
        codes = {
            factor: index.find([column(frame, name) for name in factor]) for factor, index in self._indices.items()
        }
        return self._arrays(frame, variables, codes)

    @functools.cached_property
    def _indices(self) -> dict[tuple[Name, ...], KeyIndex]:
        return {factor: KeyIndex(factor, list(map(comparable, keys))) for factor, keys in self.levels.items()}

    def _arrays(self, frame: Frame, variables: Variables, codes: dict[tuple[Name, ...], np.ndarray]) -> dict[str, Any]:
        for factor, keys in self.levels.items():
            if (null := any_of([absent_rows(key) for key in keys])) is not None:
                codes[factor] = np.where(np.append(null, True)[codes[factor]], np.int32(-1), codes[factor])
        controls = list[np.ndarray]()
        for name in self.controls:
            if (name,) in self.levels:
                baseline = int(variables.intercept)
                controls += _dummies(name, codes[name,], baseline, self.levels[name,][0])
            else:
                controls.append(variables.numbers(frame, name))
        return {"absorb": tuple(codes[factor] for factor in self.absorb), "controls": Columns(controls) or None}


def _has_levels(control: Series) -> bool:
    if not (found := is_factor(control)) and control.dtype == nw.String:
        raise TypeError(
            f"the control {control.name!r} holds text that is mostly numbers, which is ambiguous; cast it to numbers, "
            "or for a dummy per level to a categorical type"
        )
    return found


def _dummies(name: Name, codes: np.ndarray, first: int, keys: Series) -> list[np.ndarray]:
    """For the levels from the `first` on. There is always one, to show which rows have no level."""
    levels = len(keys) - keys.null_count()
    if levels > MAX_COLUMNS // 2 or levels * len(codes) > MAX_DUMMY_VALUES:
        raise ValueError(f"the control {name!r} has {levels:,} levels, too many for dummies; pass it in absorb")
    mask = codes < 0
    return [
        np.ma.array(codes == level, mask=mask) if mask.any() else codes == level
        for level in range(first, max(levels, first + 1))
    ]


def any_of(flags: Sequence[np.ndarray | None]) -> np.ndarray | None:
    """None stands for no flag set."""
    given = [own for own in flags if own is not None]
    return functools.reduce(operator.or_, given) if given else None


def incomplete_rows(arrays: dict[str, Any]) -> np.ndarray | None:
    """Flags for the rows that lack a level or a control."""
    flags = [codes < 0 for codes in arrays["absorb"] if codes.min(initial=0) < 0]
    return any_of(flags + [is_missing(values) for values in arrays["controls"] or () if has_missing(values)])


def in_rows(arrays: dict[str, Any], rows: Any) -> dict[str, Any]:
    return {name: value and type(value)(values[rows] for values in value) for name, value in arrays.items()}
