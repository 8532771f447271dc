"""The values of a formula's expressions on one frame.

A missing value is NaN among floats and masked among booleans, integers and text. It passes through every operation,
except those that test for it or replace it, such as `np.isnan` and the other branch of `np.where`.
"""

import ast
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxlsq._input.numeric import as_floats
from jaxlsq._tables.expressions import CONSTANTS, CONTRASTS, FUNCTIONS, OPERATORS, STATEFUL, calls, column_name
from jaxlsq._tables.frames import Frame, column
from jaxlsq._tables.keys import comparable
from jaxlsq._tables.transforms import Transform

# These have an answer for a missing value.
TAKE_MISSING = (np.isnan, np.isfinite, np.fmax, np.fmin, np.nan_to_num)
# These take booleans as they are. To all others True is 1.0, so that True + True is 2.
TAKE_BOOLEANS = (np.logical_xor, np.logical_not, np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert)
# The value of one side that settles the result, even if the other side is missing.
SETTLED_BY = {np.logical_and: False, np.logical_or: True}


class Categories(NamedTuple):
    """The value of `C(...)`."""

    data: Any
    contrasts: Any = None
    levels: Any = None


def missing_in(value: Any) -> Any:
    """Flags per row, or one flag for a constant."""
    if isinstance(value, dict):
        value = next(iter(value.values()))
    if isinstance(value, np.ma.MaskedArray):
        return np.ma.getmaskarray(value)
    if isinstance(value, list) or (values := np.asarray(value)).dtype.kind != "f":
        return np.False_
    return np.isnan(values[:, 0] if values.ndim == 2 else values)


class Evaluation:
    """Evaluates one checked expression. With `outline`, transforms learn nothing and give only stand-ins."""

    def __init__(
        self,
        frame: Frame,
        numbers: Callable[[Frame, str], np.ndarray],
        transform: Callable[[str, Transform], Any],
        outline: bool,
    ) -> None:
        self._frame, self._numbers, self._transform, self._outline = frame, numbers, transform, outline
        # The rows in which a NaN arose from an infinity, as in 0·∞, and those in which one arose in any other way.
        self._from_infinity, self._from_gap = np.zeros((2, len(frame)), bool)

    def result(self, node: ast.expr) -> Any:
        """Categories, or one or several columns of floats."""
        value = self._value(node)
        if isinstance(value, Categories):
            return value
        self._check_rows(value)
        if not isinstance(value, dict) and value.dtype.kind in "OU":
            return Categories(value)
        value = _floats(value)
        # A NaN gets its row dropped, whereas an infinity must make its fit invalid. Nor may a row be dropped for a NaN
        # that came only from an outline's stand-in values.
        if (invalid := missing_in(value) & ~self._from_gap & (self._from_infinity | self._outline)).any():
            for columns in value.values() if isinstance(value, dict) else [value]:
                columns[invalid] = np.inf
        return value

    def _value(self, node: ast.expr) -> Any:
        if (name := column_name(node)) is not None:
            # Floats, since integer arithmetic wraps around; a copy, since results are written to.
            values = as_floats(self._numbers(self._frame, name)).copy()
            self._from_gap |= np.isnan(values)
            return values
        match node:
            case ast.Constant(value=constant):
                return constant
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return list(map(self._constant, items))
            case ast.Dict(keys=keys, values=items):
                return {self._constant(key): self._constant(item) for key, item in zip(keys, items) if key}
            case ast.UnaryOp(op=op, operand=operand):
                return self._apply(node, OPERATORS[type(op)], [self._value(operand)])
            case ast.BinOp(left, op, right):
                return self._apply(node, OPERATORS[type(op)], [self._value(left), self._value(right)])
            case ast.Compare(left, [op], [right]):
                return self._compare(node, left, OPERATORS[type(op)], right)
            case ast.Call():
                return self._call(node)
        return CONSTANTS[ast.unparse(node)]

    def _constant(self, node: ast.expr) -> Any:
        if isinstance(value := self._value(node), np.ndarray | Categories):
            raise TypeError(f"a list holds constants, not {ast.unparse(node)}")
        return value

    def _compare(self, node: ast.expr, left: ast.expr, function: Any, right: ast.expr) -> Any:
        textual = any(
            isinstance(part, ast.Constant) and isinstance(part.value, str)
            for side in (left, right)
            for part in getattr(side, "elts", [side])
        )
        a, b = map(self._text if textual else self._value, (left, right))
        if function in (operator.eq, operator.ne) and ast.dump(left) == ast.dump(right):  # z != z tests for NaN
            return missing_in(a) == (function is operator.ne)
        if function is np.isin:
            if isinstance(b, np.ndarray):
                raise TypeError("`in` needs a list of constants on its right")
            return self._apply(node, lambda values: np.isin(values, b), [a])
        if any(np.ndim(side) == 0 and (side is None or missing_in(side)) for side in (a, b)):
            raise ValueError("nothing equals a missing value; test for one with np.isnan")
        return self._apply(node, function, [a, b])

    def _text(self, node: ast.expr) -> Any:
        if (name := column_name(node)) is None:
            return self._value(node)
        values = comparable(column(self._frame, name))
        if not all(isinstance(value, str | None) for value in values):
            raise TypeError(f"column {name!r} is compared with text but holds none; add the comparison as a column")
        missing = np.array([value is None for value in values], bool)
        self._from_gap |= missing
        return np.ma.array([value or "" for value in values], object, mask=missing)

    def _call(self, node: ast.Call) -> Any:
        name = ast.unparse(node.func)
        options = {str(keyword.arg): self._value(keyword.value) for keyword in node.keywords}
        if name == "C":
            return self._categories(node.args, options)
        arguments = list(map(self._value, node.args))
        if name == "I" or name in CONTRASTS:
            return FUNCTIONS[name](*arguments, **options)
        if name in STATEFUL:
            _check_plain(arguments[:1])
            return self._transform(ast.unparse(node), Transform(name, list(map(_floats, arguments)), options))
        return self._apply(node, FUNCTIONS[name], arguments, options)

    def _categories(self, arguments: list[ast.expr], options: dict[str, Any]) -> Categories:
        if (source := column_name(arguments[0])) is not None:
            data = column(self._frame, source)
        else:
            _check_plain([data := self._value(arguments[0])])
            self._check_rows(data)
        factor = Categories(data, *map(self._value, arguments[1:]), **options)
        if isinstance(factor.contrasts, np.ndarray | Categories):
            raise TypeError("C takes one column, and then a contrast such as Sum; cross factors with :")
        if factor.levels is not None and not (isinstance(factor.levels, list) and factor.levels):
            raise TypeError("levels must be a list of constants, such as ['a', 'b']")
        return factor

    def _check_rows(self, value: Any) -> None:
        for columns in value.values() if isinstance(value, dict) and value else [value]:
            if not isinstance(columns, np.ndarray) or columns.shape[:1] != (len(self._frame),):
                raise ValueError("it must have one value per row")

    def _apply(self, node: ast.expr, function: Any, arguments: list[Any], options: Any = None) -> Any:
        """A function of each row, with the rules for what is missing."""
        options = options or {}
        given = [*arguments, *options.values()]
        _check_plain(given)
        if function is np.where:
            return self._where(*arguments)
        if function in TAKE_MISSING:
            return _plain(function(*map(_floats, arguments), **options))
        if isinstance(function, np.ufunc) and all(type(value) is int for value in arguments):
            number = _plain(function(*map(float, arguments)))  # NumPy's integers wrap around
            return int(number) if isinstance(number, float) and number.is_integer() and abs(number) < 2**53 else number
        missing = functools.reduce(operator.or_, map(missing_in, given))
        if function in SETTLED_BY:
            for side in arguments:
                missing = missing & (missing_in(side) | ((_data(side) != 0) != SETTLED_BY[function]))
        elif function not in TAKE_BOOLEANS:
            arguments = list(map(_floats, arguments))
        result = function(*map(_data, arguments), **{key: _data(value) for key, value in options.items()})
        if (arisen := missing_in(result) & ~missing).any():
            infinite = functools.reduce(operator.or_, (np.isinf(_data(value)) for value in given if value is not None))
            self._from_infinity |= arisen & infinite
            if not (self._outline and calls(node) & set(STATEFUL)):
                self._from_gap |= arisen & ~infinite
        return _plain(_with_missing(result, missing))

    def _where(self, condition: Any, *branches: Any) -> Any:
        holds, a, b = _data(condition) != 0, *(np.nan if side is None else side for side in branches)
        missing = missing_in(condition) | np.where(holds, missing_in(a), missing_in(b))
        gaps = [np.ndim(side) == 0 and missing_in(side) for side in (a, b)]
        self._from_gap |= np.where(holds, *gaps)
        a, b = b if gaps[0] else a, a if gaps[1] else b  # a gap must not turn text or booleans into floats
        return _plain(_with_missing(np.where(holds, _data(a), _data(b)), missing))


def _check_plain(values: list[Any]) -> None:
    for value in values:
        if isinstance(value, Categories | dict | list) or np.ndim(value) > 1:
            raise TypeError("a factor, spline, polynomial or list is not one column of values; multiply terms with :")


def _data(value: Any) -> Any:
    return value.data if isinstance(value, np.ma.MaskedArray) else value


def _floats(value: Any) -> Any:
    """Columns of booleans and integers as floats."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biu":
        return np.ma.filled(value.astype(float), np.nan)
    return value


def _with_missing(values: Any, missing: Any) -> Any:
    if not missing.any():
        return values
    if np.ndim(values) == 0 or values.dtype.kind == "f":
        return np.where(missing, np.nan, values)
    return np.ma.array(values, mask=missing)


def _plain(value: Any) -> Any:
    """A constant as a Python value."""
    return value.item() if isinstance(value, np.ndarray | np.generic) and value.ndim == 0 else value
