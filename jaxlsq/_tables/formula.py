"""Formulas. formulaic codes factors and interactions, from values that are evaluated here."""

import ast
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

try:
    import formulaic.parser.types as formulaic_types
    import pandas as pd
    from formulaic import SimpleFormula
    from formulaic.transforms import C
    from formulaic.utils.cast import as_columns
except ImportError as error:
    raise ImportError("formulas need formulaic: pip install 'jaxlsq[formula]', or name the columns in x=") from error

from jaxlsq._input.numeric import as_floats, is_missing, python_values
from jaxlsq._tables import expressions, terms
from jaxlsq._tables.design import Numbers, Predictors, Variables, is_factor
from jaxlsq._tables.evaluation import Categories, Evaluation, missing_in
from jaxlsq._tables.frames import Frame, Name, Series, column, select
from jaxlsq._tables.keys import Instant, KeyIndex, code_keys, comparable, distinct_keys
from jaxlsq._tables.table_rows import absent_rows
from jaxlsq._tables.terms import TermFactor, factors_of, term_text
from jaxlsq._tables.transforms import Transform, check_size

# Factors with levels in one term. formulaic's time to code them grows fourfold with each.
MAX_CROSSED = 8
# Rows that counts may stand for, if a transform has to see them all.
MAX_REPEATED = 50_000_000


class FormulaVariables(Variables):
    """The variables of a formula. The first frame read fixes its terms, factor levels and transforms."""

    def __init__(
        self,
        text: str,
        available: Sequence[Name],
        intercept: bool,
        whole_table: bool,
        reserved: Sequence[Name] = (),
        responses: Sequence[Name] = (),
    ) -> None:
        """`available` are the columns that a dot may stand for, and `reserved` the frame's others, such as keys.

        With `responses`, the text is a right side alone.
        """
        self._left, self._right = terms.parse(text, available, reserved, intercept, responses)
        responses = [term[0].label for term in self._left]
        super().__init__(responses, [], terms.ONE in self._right, len(responses) > 1, formula=text)
        self._whole_table, self._learnt = whole_table, False
        self._state: dict[str, dict[str, Any]] = {}  # what each call of a transform has learnt
        self._levels: dict[str, tuple[list[Any], list[Any]]] = {}  # each factor's levels: to show, and to match

    def as_plain(self) -> dict[str, Any]:
        """All that has been read and learnt, as built-in values and NumPy arrays."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        left, right = ([list(map(tuple, term)) for term in side] for side in (self._left, self._right))
        levels = {
            label: {"names": names, "keys": [key._asdict() if isinstance(key, Instant) else key for key in keys]}
            for label, (names, keys) in self._levels.items()
        }
        learnt = {"whole_table": self._whole_table, "state": self._state, "levels": levels}
        return fields | {"left": left, "right": right} | learnt

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> FormulaVariables:
        self = cls.__new__(cls)
        Variables.__init__(self, **{f.name: plain[f.name] for f in dataclasses.fields(cls) if f.name in plain})
        self._left, self._right = (
            [tuple(TermFactor(*factor) for factor in term) for term in plain[side]] for side in ("left", "right")
        )
        self._whole_table, self._state, self._learnt = plain["whole_table"], plain["state"], True
        self._levels = {
            label: (levels["names"], [Instant(**key) if isinstance(key, dict) else key for key in levels["keys"]])
            for label, levels in plain["levels"].items()
        }
        return self

    @property
    def columns(self) -> list[Name]:
        return terms.columns_of([*self._left, *self._right])

    def add_intercept(self) -> None:
        self._right = self._right if self.intercept else [terms.ONE, *self._right]
        super().add_intercept()

    def keep_responses(self, places: list[int], multi_target: bool) -> None:
        super().keep_responses(places, multi_target)
        self._left, self.formula = (
            [self._left[place] for place in places],
            self.formula and terms.right_side(self.formula),
        )

    def learn(self, frame: Frame, weights: Numbers, excluded: Numbers, counts: Numbers) -> None:
        """Take the levels and the transforms from the rows that will be fitted, as if no others existed."""
        if self._learnt:
            return
        names = {factor: _column_name(factor) for factor in factors_of(self._right)}
        categorical = [factor for factor, name in names.items() if name is not None and is_factor(column(frame, name))]
        computed = [factor for factor in factors_of([*self._left, *self._right]) if _column_name(factor) is None]
        transformed = [factor for factor in computed if expressions.calls(factor.tree) & set(expressions.STATEFUL)]
        learners = categorical + [factor for factor in computed if _may_have_levels(factor.tree)]
        if learners or transformed:
            absent = self._incomplete(frame, categorical)
            absent |= False if weights is None else weights == 0
            absent |= False if excluded is None else excluded
            # With every row in use, a transform can wait and learn when its columns are built.
            if counts is not None and transformed and not absent.all():
                frame, learners = select(frame, self.columns)[_repeated(counts, absent)], learners + transformed
            elif absent.any() and not absent.all():
                frame, learners = select(frame, self.columns)[np.flatnonzero(~absent)], learners + transformed
            for factor in dict.fromkeys(learners):
                if isinstance(value := self._evaluate(factor, frame), Categories):
                    self._learn_levels(factor.label, value)
        self._learnt = True

    def _incomplete(self, frame: Frame, categorical: list[TermFactor]) -> np.ndarray:
        """The rows that lack a predictor, or every response. Raises early for a design that would be too large."""
        found, widths = np.ones(len(frame), bool), {}
        for term in self._left:
            found &= is_missing(self._target(term[0], frame, outline=True))
            if not found.any():
                break
        for factor in factors_of(self._right):
            if factor not in categorical and (name := _column_name(factor)) is not None:
                found |= is_missing(self.numbers(frame, name))
            elif not isinstance(value := self._evaluate(factor, frame, outline=True), Categories):
                found |= missing_in(value)
                widths[factor.label] = _width(value)
            elif value.levels is not None:
                self._learn_levels(factor.label, value)
                found |= self._codes(factor.label, value) < 0
            elif not isinstance(value.data, nw.Series):
                found |= missing_in(value.data)
            elif (absent := absent_rows(value.data)) is not None:
                found |= absent
        self._check_size(widths, len(frame))
        return found

    def _learn_levels(self, label: str, factor: Categories) -> None:
        if factor.levels is not None:
            levels = _series(factor.levels)
        elif self._whole_table:
            series = factor.data
            series = series if isinstance(series, nw.Series) else _series(np.ma.asarray(series).compressed())
            levels = distinct_keys([series], code_keys([series]))[0].drop_nulls()
        else:
            raise _needs_own_pass(f"the set of levels of {label}", "list them: C(name, levels=[...])")
        check_size(f"the term {label}", len(levels), len(levels), len(factor.data))
        names, keys = python_values(levels), comparable(levels)
        if len(set(names)) < len(set(keys)):  # Python's times stop at microseconds
            names = [f"{name} +{key[-1] % 1000 if isinstance(key, tuple) else 0}ns" for name, key in zip(names, keys)]
        self._levels[label] = names, keys

    def targets(self, frame: Frame) -> list[np.ndarray]:
        return [self._target(term[0], frame) for term in self._left]

    def _target(self, factor: TermFactor, frame: Frame, outline: bool = False) -> np.ndarray:
        if (name := _column_name(factor)) is not None:
            return self.numbers(frame, name)
        values = self._evaluate(factor, frame, outline)
        if getattr(values, "shape", None) != (len(frame),):
            raise ValueError(f"the response {factor.label} must be one column of numbers")
        return values

    def predictors(self, frame: Frame) -> Predictors:
        factors, void = factors_of(self._right), np.zeros(len(frame), bool)
        exact = {
            factor.label: self.numbers(frame, name)
            for factor in factors
            if factor.label not in self._levels and (name := _column_name(factor)) is not None
        }
        columns = exact
        if len(exact) < len(factors) or any(len(term) > 1 for term in self._right):
            self._check_size({}, len(frame))
            values: dict[str, Any] = {}
            for factor in factors:
                label = factor.label
                value = as_floats(exact[label]) if label in exact else self._evaluate(factor, frame)
                if isinstance(value, Categories):
                    codes = self._codes(label, value)
                    void |= codes < 0  # formulaic would code these rows as the baseline
                    levels = pd.Index(self._levels[label][0], dtype=object)
                    values[label] = C(pd.Categorical.from_codes(codes, levels), value.contrasts)
                else:
                    void |= missing_in(value)
                    values[label] = value
            # A column that is a term by itself goes to the solver unrounded.
            columns = {name: exact.get(name, built) for name, built in self._expand(values, void).items()}
        self.terms = list(columns)
        return Predictors(list(columns.values()), void)

    def _evaluate(self, factor: TermFactor, frame: Frame, outline: bool = False) -> Any:
        """The value of a factor that is not a bare column of numbers."""
        if (name := _column_name(factor)) is not None:
            return Categories(column(frame, name))

        def transform(code: str, call: Transform) -> Any:
            if call.learns and not self._whole_table:
                raise _needs_own_pass(code, "add it as a column, or use poly(x, degree, raw=True)")
            return call.outline() if outline else call.apply(self._state.setdefault(code, {}))

        try:
            with np.errstate(all="ignore"):
                return Evaluation(frame, self.numbers, transform, outline).result(factor.tree)
        except (TypeError, ValueError, OverflowError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"in the formula's {factor.label}: {error}") from None

    def _codes(self, label: str, factor: Categories) -> np.ndarray:
        """Each row's level, or −1."""
        index = KeyIndex([label], [self._levels[label][1]])
        if isinstance(factor.data, nw.Series):
            return index.find([factor.data])
        return np.where(missing_in(factor.data), -1, index.find([_series(np.ma.getdata(factor.data))]))

    def _expand(self, values: dict[str, Any], void: np.ndarray) -> dict[str, np.ndarray]:
        """The columns of every term but the intercept."""
        self._check_size({label: _width(v) for label, v in values.items() if label not in self._levels}, len(void))

        def for_formulaic(factor: TermFactor) -> Any:
            if factor.method == "literal":  # in parentheses, to tell it from a column named 1
                return formulaic_types.Factor(f"({factor.label})", eval_method="literal")
            return formulaic_types.Factor(factor.label, eval_method="lookup")

        formula = SimpleFormula([formulaic_types.Term(map(for_formulaic, term)) for term in self._right])
        with np.errstate(all="ignore"):
            matrix = formula.get_model_matrix(pd.DataFrame(index=range(len(void))), context=values, na_action="ignore")
        parts = matrix.model_spec.structure
        names = [name for part in parts for name in part.columns]
        terms.check_distinct(names)
        self.factor_terms, self.factor_blocks = _factor_structure(parts, set(self._levels), self.intercept)
        self.term_sets = _term_sets(self._right, [list(part.columns) for part in parts])
        columns = {name: matrix[name].to_numpy() for name in names[self.intercept :]}
        for name in (name for part in parts if part.term.degree > 1 for name in part.columns):
            if (invalid := np.isnan(columns[name]) & ~void).any():  # 0·∞, which must not pass for a gap
                columns[name] = np.where(invalid, np.inf, columns[name])
        return columns

    def _check_size(self, widths: dict[str, int], rows: int) -> None:
        """`widths` are those of the factors without levels; 1 if left out."""
        widths = widths | {label: len(names) for label, (names, _) in self._levels.items()}
        sizes = {term: math.prod(widths.get(factor.label, 1) for factor in term) for term in self._right}
        widest = max(sizes, key=sizes.__getitem__)
        check_size(f"the term {term_text(widest)}", sizes[widest], sum(sizes.values()), rows)
        for term in self._right:
            if sum(factor.label in self._levels for factor in term) > MAX_CROSSED:
                raise ValueError(
                    f"the term {term_text(term)} crosses more than {MAX_CROSSED} factors; join them in one column"
                )


def absorbed_in(text: str) -> list[tuple[Name, ...]]:
    """The factors after a formula's bar, each as the columns that it crosses."""
    found = [tuple(map(_column_name, term)) for term in terms.absorbed(text)]
    if any(not names or None in names for names in found):
        raise ValueError("after | a formula names columns whose levels get effects, as in 'y ~ x | firm + state:year'")
    return found


def _repeated(counts: np.ndarray, absent: np.ndarray) -> np.ndarray:
    """Each row that is present, as often as its count. A count that makes its fit invalid is taken as 1."""
    counts = np.where(absent, 0, np.where(np.isfinite(counts) & (counts >= 1), counts, 1))
    if (rows := counts.sum(dtype=float)) > MAX_REPEATED:
        raise ValueError(
            f"the formula's transforms would learn from the {rows:,.0f} rows that the counts stand for, above the "
            f"limit of {MAX_REPEATED:,}; add the transformed values as columns"
        )
    return np.arange(len(counts)).repeat(counts.astype(np.intp))


def _term_sets(right: list[terms.Term], columns: list[list[str]]) -> dict[str, list[str]]:
    """By each term's own text, and by that with `C(s, ...)` as plain `s`."""

    def plain(factor: TermFactor) -> str:
        tree = factor.tree
        is_coded = isinstance(tree, ast.Call) and ast.unparse(tree.func) == "C" and bool(tree.args)
        return (expressions.column_name(tree.args[0]) if is_coded else None) or factor.label

    named = [(term, own) for term, own in zip(right, columns) if own and term != terms.ONE and own != [term_text(term)]]
    return {":".join(map(plain, term)): own for term, own in named} | {term_text(term): own for term, own in named}


def _factor_structure(
    parts: Sequence[Any], categorical: set[str], intercept: bool
) -> tuple[list[int], list[list[int]]]:
    """The terms that involve levels, and for each such term the parameters that together span its cells.

    Those of `s:a` are the columns of `s:a` and `a`; those of `s` are its own and the intercept.
    """
    ends = np.cumsum([0, *(len(part.columns) for part in parts)]).tolist()
    labels = [{factor.expr for factor in part.term.factors} if part.term.degree else set() for part in parts]
    by_numbers: dict[frozenset[str], list[int]] = {}
    for index, own in enumerate(labels):
        by_numbers.setdefault(frozenset(own - categorical), []).append(index)

    def within(index: int, own: set[str]) -> bool:
        # A factor that is coded with a column for every level also spans the term without it.
        scopes = parts[index].scoped_terms
        return any({f.factor.expr for f in scope.factors if f.reduced} & categorical <= own for scope in scopes)

    coded, blocks = list[int](), []
    for index, own in enumerate(labels):
        if own & categorical:
            coded += range(ends[index] - intercept, ends[index + 1] - intercept)
            members = [other for other in by_numbers[frozenset(own - categorical)] if within(other, own)]
            blocks.append([position for other in members for position in range(ends[other], ends[other + 1])])
    return coded, blocks


def _column_name(factor: TermFactor) -> str | None:
    return factor.label if factor.method == "lookup" else expressions.column_name(factor.tree)


def _may_have_levels(tree: ast.expr) -> bool:
    has_text = any(isinstance(node, ast.Constant) and isinstance(node.value, str) for node in ast.walk(tree))
    return has_text or "C" in expressions.calls(tree)


def _width(value: Any) -> int:
    return len(parts) if isinstance(parts := as_columns(value), dict) else 1


def _needs_own_pass(what: str, remedy: str) -> ValueError:
    return ValueError(f"{what} depends on the whole table, which a stream or a Dask frame reads only once; {remedy}")


def _series(values: Any) -> Series:
    return nw.from_native(pd.Series(values, name=""), series_only=True)
