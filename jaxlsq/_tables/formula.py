"""Formulas. formulaic parses them, and codes factors and interactions from values that are evaluated here."""

import ast
import dataclasses
import keyword
import math
from collections.abc import Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

try:
    import pandas as pd
    from formulaic import Formula, SimpleFormula
    from formulaic.errors import FormulaicError
    from formulaic.parser import DefaultFormulaParser
    from formulaic.parser.algos.tokenize import tokenize
    from formulaic.parser.types import Factor, Term, Token
    from formulaic.transforms import C
    from formulaic.utils.cast import as_columns
except ImportError as error:
    raise ImportError("formulas need formulaic: pip install 'jaxlsq[formula]', or name the columns in x=") from error

from jaxlsq._rows.problem import MAX_COLUMNS
from jaxlsq._tables import expressions
from jaxlsq._tables.design import INTERCEPT, Predictors, Variables
from jaxlsq._tables.expressions import Categories, Evaluation
from jaxlsq._tables.frames import Frame, Name, Series, column
from jaxlsq._tables.keys import Instant, KeyIndex, code_keys, comparable, distinct_keys
from jaxlsq._tables.numeric import as_floats, python_values

# A formula's design is dense, and this many cells take 8 GB.
MAX_CELLS = 2**30


class FormulaVariables(Variables):
    """The variables of a formula. The first frame read fixes its terms, factor levels and transforms."""

    def __init__(
        self, text: str, available: Sequence[Name], intercept: bool, whole_table: bool, reserved: Sequence[Name] = ()
    ) -> None:
        self._left, self._right = _parse(text, available, intercept)
        responses = [str(term.factors[0].expr) for term in self._left]
        super().__init__(responses, [], any(term.degree == 0 for term in self._right), len(responses) > 1)
        self._whole_table, self._learnt = whole_table, False
        self._state: dict[str, dict[str, Any]] = {}
        self._levels: dict[str, tuple[list[Any], KeyIndex]] = {}

    def as_plain(self) -> dict[str, Any]:
        """All that has been read and learnt, as built-in values and NumPy arrays."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        left, right = (
            [[(factor.expr, factor.eval_method.value) for factor in term.factors] for term in side]
            for side in (self._left, self._right)
        )
        levels = {
            label: {"names": names, "keys": [k._asdict() if isinstance(k, Instant) else k for k in index._keys[0]]}
            for label, (names, index) in self._levels.items()
        }
        learnt = {"whole_table": self._whole_table, "state": self._state, "levels": levels}
        return fields | {"left": left, "right": right} | learnt

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "FormulaVariables":
        self = cls.__new__(cls)
        Variables.__init__(self, **{field.name: plain[field.name] for field in dataclasses.fields(cls)})
        self._left, self._right = (
            [Term(Factor(label, eval_method=method) for label, method in term) for term in plain[side]]
            for side in ("left", "right")
        )
        self._whole_table, self._state, self._learnt, self._levels = plain["whole_table"], plain["state"], True, {}
        for label, levels in plain["levels"].items():
            keys = [Instant(**key) if isinstance(key, dict) else key for key in levels["keys"]]
            self._levels[label] = levels["names"], KeyIndex([label], [keys])
        return self

    @property
    def columns(self) -> list[Name]:
        factors = _factors([*self._left, *self._right])
        return [name for factor in factors for name in expressions.columns_read(_tree(factor))]

    def targets(self, frame: Frame) -> list[np.ndarray]:
        return [self._target(term.factors[0], frame) for term in self._left]

    def _target(self, factor: Factor, frame: Frame) -> np.ndarray:
        if (name := expressions.column_name(_tree(factor))) is not None:
            return self.numbers(frame, name)
        evaluation = self._evaluation(frame)
        values = _evaluate(factor, evaluation)
        if getattr(values, "shape", None) != (len(frame),):
            raise ValueError(f"the response {factor.expr} must be one column of numbers")
        return np.where(evaluation.void, np.nan, values)

    def predictors(self, frame: Frame) -> Predictors:
        evaluation, exact, values = self._evaluation(frame), {}, {}
        for factor in _factors(self._right):
            if (name := expressions.column_name(_tree(factor))) is None:
                values[factor.expr] = _evaluate(factor, evaluation)
            elif factor.expr in self._levels or (not self._learnt and _is_factor(column(frame, name))):
                values[factor.expr] = Categories(column(frame, name))
            else:
                exact[factor.expr] = self.numbers(frame, name)
        columns, factor_terms = exact, list[int]()
        if values or any(len(term.factors) > 1 for term in self._right):
            for label, value in values.items():
                if isinstance(value, Categories):
                    values[label] = self._code_levels(label, value, evaluation)
            columns, factor_terms = self._expand(values | {k: as_floats(v) for k, v in exact.items()}, len(frame))
            # A column that is a term by itself goes to the solver unrounded.
            columns = {name: exact.get(name, built) for name, built in columns.items()}
        self.terms, self.factor_terms, self._learnt = list(columns), factor_terms, True
        return Predictors(list(columns.values()), evaluation.void)

    def _evaluation(self, frame: Frame) -> Evaluation:
        return Evaluation(frame, self.numbers, self._state, self._whole_table, np.zeros(len(frame), bool))

    def _code_levels(self, label: str, factor: Categories, evaluation: Evaluation) -> Any:
        series = factor.data if isinstance(factor.data, nw.Series) else _series(factor.data)
        if label not in self._levels:
            if factor.levels is not None:
                levels = _series(factor.levels)
            elif self._whole_table:
                source = series.filter(~evaluation.void) if series is not factor.data else series
                levels = distinct_keys([source], code_keys([source]))[0].drop_nulls()
            else:
                raise expressions.needs_own_pass(f"the set of levels of {label}", "list them: C(name, levels=[...])")
            self._levels[label] = python_values(levels), KeyIndex([label], [comparable(levels)])
        names, index = self._levels[label]
        codes = index.find([series])
        evaluation.void |= codes < 0  # formulaic would code these rows as the baseline
        return C(pd.Categorical.from_codes(codes, pd.Index(names, dtype=object)), factor.contrasts)

    def _expand(self, values: dict[str, Any], rows: int) -> tuple[dict[str, np.ndarray], list[int]]:
        """The columns of every term but the intercept, and the positions of those that involve a factor."""
        self._check_size(values, rows)

        def looked_up(factor: Factor) -> Factor:
            return Factor(factor.expr, eval_method="lookup") if factor.expr in values else factor

        formula = SimpleFormula([Term(map(looked_up, term.factors)) for term in self._right])
        matrix = formula.get_model_matrix(pd.DataFrame(index=range(rows)), context=values, na_action="ignore")
        coded = {
            name: any(factor.expr in self._levels for factor in part.term.factors)
            for part in matrix.model_spec.structure
            for name in part.columns
            if part.term.degree
        }
        return {name: matrix[name].to_numpy() for name in coded}, np.flatnonzero(list(coded.values())).tolist()

    def _check_size(self, values: dict[str, Any], rows: int) -> None:
        def width(label: str) -> int:
            if label in self._levels:
                return len(self._levels[label][0])
            parts = as_columns(values[label]) if label in values else None
            return len(parts) if isinstance(parts, dict) else 1

        widths = {str(term): math.prod(width(factor.expr) for factor in term.factors) for term in self._right}
        if (total := sum(widths.values())) > MAX_COLUMNS or total * rows > MAX_CELLS:
            widest = max(widths, key=widths.__getitem__)
            raise ValueError(
                f"the term {widest} makes {widths[widest]:,} columns of {rows:,} rows, but a formula may make "
                f"{MAX_COLUMNS:,} columns and {MAX_CELLS:,} cells; for a fit per level, put the column in by="
            )


def _parse(text: str, available: Sequence[Name], intercept: bool) -> tuple[list[Term], list[Term]]:
    """The terms left and right of the tilde."""
    # formulaic garbles some names in backticks, such as `m²`, so it is shown plain stand-ins.
    stand_ins: dict[str, str] = {}

    def hide(name: str) -> str:
        plain = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
        return name if plain else stand_ins.setdefault(name, f"_quoted{len(stand_ins)}_")

    def restore(factor: Factor) -> Factor:
        code = factor.expr
        for name, stand_in in stand_ins.items():
            code = name if code == stand_in else code.replace(stand_in, f"`{name}`")
        return Factor(code, eval_method=factor.eval_method)

    hidden = expressions.replace_quoted(text, hide)
    try:
        # The parser evaluates parts of the left side, so the check has to come before it.
        for token in tokenize(hidden):
            if token.kind is Token.Kind.PYTHON:
                list(expressions.columns_read(expressions.parse(token.token)))
        names = [stand_ins.get(name, name) for name in available if isinstance(name, str)]
        context = {"__formulaic_variables_available__": names}
        formula = Formula(hidden, _parser=DefaultFormulaParser(include_intercept=intercept), _context=context)
    except FormulaicError as error:
        raise ValueError(f"cannot read the formula {text!r}: {str(error).splitlines()[0]}") from None
    sides = getattr(formula, "lhs", None), getattr(formula, "rhs", None)
    left, right = (
        [Term(map(restore, term.factors)) for term in side] if isinstance(side, SimpleFormula) else [] for side in sides
    )
    if not left or not right or any(term.degree != 1 or len(term.factors) != 1 for term in left):
        raise ValueError(f"the formula {text!r} must have the form 'y ~ terms', or 'y1 + y2 ~ terms'")
    if any(factor.expr == INTERCEPT for factor in _factors(right)):
        raise ValueError(f"the term {INTERCEPT!r} is the intercept's; rename the column, or leave it out")
    return left, right


def _factors(terms: Sequence[Term]) -> list[Factor]:
    found = (factor for term in terms for factor in term.factors)
    return list(dict.fromkeys(factor for factor in found if factor.eval_method is not Factor.EvalMethod.LITERAL))


def _tree(factor: Factor) -> ast.expr:
    return expressions.parse(f"Q({factor.expr!r})" if factor.eval_method is Factor.EvalMethod.LOOKUP else factor.expr)


def _evaluate(factor: Factor, evaluation: Evaluation) -> Any:
    try:
        with np.errstate(all="ignore"):
            value = evaluation.value(_tree(factor))
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"in the formula's {factor.expr}: {error}") from None
    if isinstance(value, Categories | dict):
        return value
    if np.shape(value)[:1] != evaluation.void.shape:
        raise ValueError(f"the formula's {factor.expr} must have one value per row")
    if value.dtype.kind in "OU":
        return Categories(value)
    return value if value.dtype.kind == "f" else value.astype(float)


def _series(values: Any) -> Series:
    return nw.from_native(pd.Series(values, name=""), series_only=True)


def _is_factor(series: Series) -> bool:
    """Whether a bare column is a factor. Text that is mostly numbers was more likely meant as numbers."""
    if series.dtype != nw.String:
        return series.dtype in (nw.Categorical, nw.Enum)
    sample = series.drop_nulls().unique(maintain_order=True).head(1000).to_list()
    cleaned = pd.Series(sample, dtype=str).str.replace("[,'()%$€£¥₹−\u00a0\u202f ]", "", regex=True)
    return 2 * pd.to_numeric(cleaned, errors="coerce").notna().sum() <= len(sample)
