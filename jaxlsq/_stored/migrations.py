"""Reading earlier formats: the one module that knows them. Each is turned into today's plain form, and restored.

Format 1 pickled objects as they lay in memory, under the paths of private modules, and Python imports those paths to
load them. `supply_old_names` provides whichever are gone, so no other module has to keep a name or a class for them.
"""

import ast
import functools
import importlib.machinery
import importlib.util
import sys
from typing import Any, Self

import jaxlsq
from jaxlsq._api.stored import Stored
from jaxlsq._stored.pickles import TUPLES, restore


class _Object:
    """Stands in for a class of format 1, and only receives its attributes."""


class _Tuple(tuple[Any, ...]):
    """Stands in for a named tuple of format 1."""

    def __new__(cls, *values: Any) -> Self:
        return super().__new__(cls, values)


def _moments(number: int, stored: dict[str, Any], form: dict[str, Any]) -> Any:
    return restore(2, "Moments", stored | {"form": form})


_TUPLES = {record.__name__: record for record in TUPLES}
# What each name of format 1 resolves to. `None` is the public class of that name.
OLD_NAMES: dict[str, dict[str, Any]] = {
    "jaxlsq._inference.covariance": {"Cluster": None, "HAC": None, "Sandwich": _Tuple},
    "jaxlsq._inference.hypotheses": {"Contrast": _TUPLES["Contrast"], "FTest": _TUPLES["FTest"]},
    "jaxlsq._inference.pointwise": {"Influence": _TUPLES["Influence"]},
    "jaxlsq._merge.moments": {"_restore": _moments},
    "jaxlsq._result.fit": {"Fit": None, "Kind": _Object},
    "jaxlsq._solve.solution": {"Solution": _Tuple, "Status": None},
    "jaxlsq._tables.design": {"Variables": _Object},
    "jaxlsq._tables.formula": {"FormulaVariables": _Object},
    "jaxlsq._tables.keys": {"Instant": _Tuple, "KeyIndex": _Object},
    "jaxlsq._tables.result": {"Regression": None},
    "jaxlsq._tables.sample": {"Sample": _Tuple},
}
# The fields of its named tuples.
SOLUTION = ("params", "level", "y_centre", "sse", "r2", "status", "centre", "factor", "nobs", "rank", "df_resid")
SANDWICH = ("meat", "df")
SAMPLE = ("frame", "weights", "keys", "codes", "order_by", "order", "excluded")


def supply_old_names() -> None:
    """Make every path of `OLD_NAMES` importable, without importing the modules for tables.

    Where today's code has a class at an old path, that class receives the old data in place of the stand-in. If it
    cannot, as with a named tuple whose fields were reordered, give the class's module another name.
    """
    Stored.__setstate__ = _set_state  # type: ignore[attr-defined]
    for path in OLD_NAMES:
        for name in (path.rpartition(".")[0], path):
            if name not in sys.modules and importlib.util.find_spec(name) is None:
                spec = importlib.machinery.ModuleSpec(name, None, is_package=name != path)
                sys.modules[name] = importlib.util.module_from_spec(spec)
        if path in sys.modules:
            vars(sys.modules[path])["__getattr__"] = functools.partial(_old_name, path)


def _old_name(path: str, name: str) -> Any:
    if name not in OLD_NAMES[path]:
        raise AttributeError(f"module {path!r} has no attribute {name!r}")
    return OLD_NAMES[path][name] or getattr(jaxlsq, name)


def _set_state(result: Stored, state: dict[str, Any]) -> None:
    """Make `result` the `Fit` or `Regression` that had these attributes in format 1."""
    found = restore(2, "Fit", _fit(state)) if "_solution" in state else restore(2, "Regression", _regression(state))
    vars(result).update(vars(found))


def _fit(state: dict[str, Any]) -> dict[str, Any]:
    sandwich = state["_sandwich"]
    fields = {
        "solution": dict(zip(SOLUTION, state["_solution"])),
        "ridge": state["_ridge"],
        "kind": vars(state["_kind"]),
        "sandwich": None if sandwich is None else dict(zip(SANDWICH, sandwich)),
    }
    return {"fields": fields, "jax": False}  # JAX has placed its own arrays


def _regression(state: dict[str, Any]) -> dict[str, Any]:
    """narwhals has rebuilt its own wrappers, and only their public methods are called."""
    rows = state["_rows"]
    if isinstance(rows, tuple):
        rows = {name: value for name, value in zip(SAMPLE, rows) if name != "keys"}
        rows["frame"] = rows["frame"].to_native()
    return {
        "fit": state["fit"],
        "variables": _variables(vars(state["_variables"])),
        "keys": [(key.name, key.to_native()) for key in state["_keys"]],
        "library": str(state["_backend"]),
        "rows": rows,
        "window": state["_window"],
    }


def _variables(old: dict[str, Any]) -> dict[str, Any]:
    plain = {name: value for name, value in old.items() if not name.startswith("_")}
    if "_right" not in old:
        return plain
    # Which term a column came from was not kept, so all of them count as one block.
    plain["factor_blocks"] = [list(range(old["intercept"] + len(old["terms"])))] if old["factor_terms"] else []
    for side in ("left", "right"):
        plain[side] = [[(factor.expr, factor.eval_method.value) for factor in term.factors] for term in old[f"_{side}"]]
    state = {ast.unparse(_undump(ast.parse(dump, mode="eval").body)): learnt for dump, learnt in old["_state"].items()}
    levels = {
        label: {"names": names, "keys": [_level_key(key) for key in index._keys[0]]}
        for label, (names, index) in old["_levels"].items()
    }
    return plain | {"whole_table": old["_whole_table"], "state": state, "levels": levels}


def _level_key(key: Any) -> Any:
    is_instant = isinstance(key, _Tuple) or type(key).__name__ == "Instant"
    return {"nanoseconds": key[0]} if is_instant else key


def _undump(dump: Any) -> Any:
    """The syntax tree that `ast.dump` described, which is what a learnt transform was filed under."""
    if isinstance(dump, ast.List):
        return [_undump(item) for item in dump.elts]
    if not isinstance(dump, ast.Call):
        return ast.literal_eval(dump)
    node = getattr(ast, ast.unparse(dump.func))
    # Python 3.13 leaves empty lists out.
    empty: dict[str, Any] = {
        name: [] for name in ("args", "keywords", "elts", "keys", "values") if name in node._fields
    }
    return node(**empty | {str(field.arg): _undump(field.value) for field in dump.keywords})
