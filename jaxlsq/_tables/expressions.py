"""The Python inside a formula, such as `log(x + 1)`.

It is interpreted, never passed to `eval`, so it reaches only the frame's columns and the functions listed here.
"""

import ast
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from formulaic.transforms import TRANSFORMS

from jaxlsq._tables.frames import suggestion

# Operations within operations. Each level takes three of Python's 1,000 frames, here and in formulaic.
MAX_DEPTH = 200
# These learn something, such as a mean or knots, from the whole table.
STATEFUL = ("center", "scale", "standardize", "poly", "bs", "cr", "cs", "cc")
CONTRASTS: dict[str, Any] = {
    **{name: TRANSFORMS[name] for name in ("Treatment", "Sum", "Helmert", "Diff", "Poly")},
    **{f"contr.{name}": value for name, value in vars(TRANSFORMS["contr"]).items() if not name.startswith("_")},
}
FUNCTIONS: dict[str, Any] = {
    **{name: TRANSFORMS[name] for name in ("I", "log", "log2", "log10", "exp", "exp2", "C", *STATEFUL)},
    **{f"np.{name}": f for name, f in vars(np).items() if isinstance(f, np.ufunc) and f.nout == 1 and not f.signature},
    **{f"np.{name}": getattr(np, name) for name in ("where", "clip", "round", "nan_to_num")},
    **CONTRASTS,
}
# Of C, and the NumPy functions that are not ufuncs: the least and most arguments by position, and those by name.
ARGUMENTS: dict[str, tuple[int, int, Any]] = {
    "C": (1, 3, ("contrasts", "levels")),
    "np.where": (3, 3, ()),
    "np.clip": (1, 3, ("a_min", "a_max", "min", "max")),
    "np.round": (1, 2, ("decimals",)),
    "np.nan_to_num": (1, 1, ("nan", "posinf", "neginf")),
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
    too_deep = ValueError(
        f"the formula's {code:.40}… nests more than {MAX_DEPTH} operations; add its value to the frame as a column"
    )
    try:
        tree = ast.parse(replace_quoted(code, lambda name: f"Q({name!r})").strip(), mode="eval")
    except SyntaxError as error:
        raise ValueError(f"cannot read {code!r:.200} in the formula: {error.msg}") from None
    except RecursionError, MemoryError:  # how Python's parser reports depth
        raise too_deep from None
    level: list[ast.AST] = [tree.body]
    for _ in range(MAX_DEPTH + 2):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
        if not level:
            break
    else:
        raise too_deep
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
        case ast.Constant(value=value) if not isinstance(value, complex):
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
            _check_arguments(name, len(args), keywords)
            children = [*args, *(keyword.value for keyword in keywords)]
        case _:
            raise ValueError(
                f"a formula cannot hold {ast.unparse(node)!r}, only columns, constants, arithmetic and the standard "
                "transforms. Write a power as x**2 and an unusual name in backticks; add anything else as a column"
            )
    for child in children:
        yield from columns_read(child)


def _check_arguments(name: str, positional: int, keywords: list[ast.keyword]) -> None:
    """NumPy would take one more argument as the place for the result, and ignore its values."""
    function = FUNCTIONS.get(name)
    if isinstance(function, np.ufunc):
        least, most, named = function.nin, function.nin, ()
    elif name in ARGUMENTS:
        least, most, named = ARGUMENTS[name]
    else:
        return
    if not least <= positional <= most:
        raise ValueError(f"{name} takes {most} argument{'s' * (most > 1)} in a formula, but was given {positional}")
    if odd := [keyword.arg for keyword in keywords if keyword.arg not in named]:
        raise ValueError(f"{name} does not take {odd[0]}= in a formula; leave it out")


def calls(node: ast.expr) -> set[str]:
    """The functions that an expression calls."""
    return {ast.unparse(part.func) for part in ast.walk(node) if isinstance(part, ast.Call)}
