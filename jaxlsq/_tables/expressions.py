"""The Python inside a formula, such as `log(x + 1)`.

It is interpreted, never passed to `eval`, so it reaches only the frame's columns and the functions listed here.
"""

import ast
import dataclasses
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from formulaic.transforms import TRANSFORMS

from jaxlsq._tables.frames import Frame, column, suggestion
from jaxlsq._tables.keys import comparable
from jaxlsq._tables.numeric import as_floats, is_missing


class Categories(NamedTuple):
    """The value of `C(...)`."""

    data: Any
    contrasts: Any = None
    levels: Any = None


# These learn something, such as a mean or knots, from the whole table.
STATEFUL = ("center", "scale", "standardize", "poly", "bs", "cr", "cs", "cc")
CONTRASTS: dict[str, Any] = {
    **{name: TRANSFORMS[name] for name in ("Treatment", "Sum", "Helmert", "Diff", "Poly")},
    **{f"contr.{name}": value for name, value in vars(TRANSFORMS["contr"]).items() if not name.startswith("_")},
}
FUNCTIONS: dict[str, Any] = {
    **{name: TRANSFORMS[name] for name in ("I", "log", "log2", "log10", "exp", "exp2", *STATEFUL)},
    **{f"np.{name}": f for name, f in vars(np).items() if isinstance(f, np.ufunc) and f.nout == 1 and not f.signature},
    **{f"np.{name}": getattr(np, name) for name in ("where", "clip", "round")},
    **CONTRASTS,
    "C": Categories,
}
CONSTANTS = {"np.pi": np.pi, "np.e": np.e, "np.nan": np.nan}
OPERATORS: dict[type, Any] = {
    ast.Add: np.add, ast.Sub: np.subtract, ast.Mult: np.multiply, ast.Div: np.divide, ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod, ast.Pow: np.float_power, ast.USub: operator.neg, ast.UAdd: operator.pos,
    ast.BitAnd: np.logical_and, ast.BitOr: np.logical_or, ast.Invert: np.logical_not,
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt,
    ast.GtE: operator.ge, ast.In: np.isin,
}  # fmt: skip
ADVICE = {
    "lag": "it would reach from one group into the next; add the lagged column to the frame",
    "np.mean": "use center(x) or scale(x), which remember the mean for predict",
}


def parse(code: str) -> ast.expr:
    """The syntax tree, in which a name in backticks is `Q("name")`."""
    try:
        tree = ast.parse(replace_quoted(code, lambda name: f"Q({name!r})").strip(), mode="eval")
    except SyntaxError as error:
        raise ValueError(f"cannot read {code!r} in the formula: {error.msg}") from None
    for node in ast.walk(tree):  # in C(s, Sum) the name is a contrast's; anywhere else it is a column's
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "C":
            node.args[1:] = map(_called, node.args[1:])
            for keyword in node.keywords:
                keyword.value = _called(keyword.value)
    return tree.body


def _called(node: ast.expr) -> ast.expr:
    return ast.Call(node, [], []) if ast.unparse(node) in CONTRASTS else node


def replace_quoted(code: str, replacement: Callable[[str], str]) -> str:
    """Replace each name in backticks, except inside a string."""
    return re.sub(r"""('[^']*'|"[^"]*")|`([^`]*)`""", lambda match: match[1] or replacement(match[2]), code)


def column_name(node: ast.expr) -> str | None:
    match node:
        case ast.Name(id=name):
            return name
        case ast.Call(func=ast.Name(id="Q"), args=[ast.Constant(value=str(name))], keywords=[]):
            return name
    return None


def columns_read(node: ast.expr) -> Iterator[str]:
    """The columns in an expression. Raises for anything that a formula may not hold."""
    if (name := column_name(node)) is not None:
        yield name
        return
    children: list[Any]
    match node:
        case ast.Constant():
            children = []
        case ast.Attribute() if ast.unparse(node) in CONSTANTS:
            children = []
        case ast.List(elts=children) | ast.Tuple(elts=children):
            pass
        case ast.Dict(keys=keys, values=values) if all(keys):
            children = [*keys, *values]
        case ast.UnaryOp(op=op, operand=operand) if type(op) in OPERATORS:
            children = [operand]
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in OPERATORS:
            children = [left, right]
        case ast.Call(func, args, keywords) if all(k.arg and not k.arg.startswith("_") for k in keywords):
            if (name := ast.unparse(func)) not in FUNCTIONS:
                near = f"np.{name}" if f"np.{name}" in FUNCTIONS else name
                advice = ADVICE.get(name) or suggestion(near, list(FUNCTIONS))
                raise ValueError(f"a formula cannot call {name}; {advice}")
            children = [*args, *(keyword.value for keyword in keywords)]
        case _:
            raise ValueError(
                f"a formula cannot hold {ast.unparse(node)!r}, only columns, constants, arithmetic and the standard "
                "transforms. Write a power as x**2 and an unusual name in backticks; add anything else as a column"
            )
    for child in children:
        yield from columns_read(child)


def needs_own_pass(what: str, remedy: str) -> ValueError:
    return ValueError(f"{what} depends on the whole table, which a stream or a Dask frame reads only once; {remedy}")


@dataclasses.dataclass
class Evaluation:
    """Evaluates checked expressions on one frame, and notes the rows in which they met a missing value."""

    frame: Frame
    numbers: Callable[[Frame, str], np.ndarray]
    state: dict[str, dict[str, Any]]  # what each stateful call has learnt
    whole_table: bool
    void: np.ndarray

    def value(self, node: ast.expr) -> Any:
        if (name := column_name(node)) is not None:
            # Floats, since integer arithmetic wraps around; a copy, since a ufunc can be told to write to it.
            values = as_floats(self.numbers(self.frame, name)).copy()
            self.void |= is_missing(values)
            return values
        match node:
            case ast.Constant(value=constant):
                return constant
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return [self.value(item) for item in items]
            case ast.Dict(keys=keys, values=items):
                return {self.value(key): self.value(item) for key, item in zip(keys, items) if key}
            case ast.UnaryOp(op=op, operand=operand):
                return OPERATORS[type(op)](self.value(operand))
            case ast.BinOp(left, op, right):
                return OPERATORS[type(op)](*(_counted(self.value(side)) for side in (left, right)))
            case ast.Compare(left, [op], [right]):
                textual = any(
                    isinstance(part, ast.Constant) and isinstance(part.value, str)
                    for side in (left, right)
                    if column_name(side) is None
                    for part in getattr(side, "elts", [side])
                )
                return OPERATORS[type(op)](*map(self._text if textual else self.value, (left, right)))
            case ast.Call():
                return self._call(node)
        return CONSTANTS[ast.unparse(node)]

    def _text(self, node: ast.expr) -> Any:
        if (name := column_name(node)) is None:
            return self.value(node)
        values = comparable(column(self.frame, name))
        if not all(isinstance(value, str | None) for value in values):
            raise TypeError(f"column {name!r} is compared with text but holds none; add the comparison as a column")
        self.void |= np.array([value is None for value in values], bool)
        return np.array([value or "" for value in values], object)

    def _call(self, node: ast.Call) -> Any:
        name, function = ast.unparse(node.func), FUNCTIONS[ast.unparse(node.func)]
        options = {str(keyword.arg): self.value(keyword.value) for keyword in node.keywords}
        if name == "C" and node.args and (source := column_name(node.args[0])) is not None:
            return Categories(column(self.frame, source), *map(self.value, node.args[1:]), **options)
        arguments = [self.value(argument) for argument in node.args]
        if name not in STATEFUL or options.get("raw"):
            return function(*arguments, **options)
        if not self.whole_table:
            raise needs_own_pass(ast.unparse(node), "add it as a column, or use poly(x, degree, raw=True)")
        values, *rest = arguments
        finite = values[np.isfinite(values)]
        if not len(finite):
            finite = np.arange(2.0)  # every row is void, but the term still needs its columns
        if (key := ast.unparse(node)) not in self.state:  # one NaN would spoil what is learnt
            function(finite, *rest, **options, _state=self.state.setdefault(key, {}))
        self.void |= np.isnan(values)
        return function(np.where(np.isnan(values), finite[0], values), *rest, **options, _state=self.state[key])


def _counted(value: Any) -> Any:
    """True + True is 2, where NumPy would say True."""
    return value.astype(float) if getattr(value, "dtype", None) == np.dtype(bool) else value
