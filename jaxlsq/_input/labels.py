"""The labels of frames and series that are passed as arrays.

Rows and columns are paired by position. Where two arguments label the same axis differently, that would pair the
wrong ones, so it is an error.
"""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

FRAME_LIBRARIES = ("pandas", "polars", "pyarrow")


class Names(NamedTuple):
    """What the columns of X, of y and of the controls were called, if they came in frames."""

    columns: tuple[str, ...] | None = None
    targets: tuple[str, ...] | None = None
    controls: tuple[str, ...] | None = None


def library_of(values: Any) -> str | None:
    """The one of `FRAME_LIBRARIES` that a frame or a series belongs to."""
    packages = (kind.__module__.partition(".")[0] for kind in type(values).__mro__)
    return next((package for package in packages if package in FRAME_LIBRARIES), None)


def column_names(values: Any) -> tuple[str, ...] | None:
    """Those of a pandas, Polars or PyArrow frame."""
    if (library := library_of(values)) is None or not hasattr(type(values), "columns"):
        return None
    return tuple(map(str, values.column_names if library == "pyarrow" else values.columns))


def names_of(X: Any, y: Any, multi_target: bool, controls: Any = None) -> Names:
    return Names(column_names(X), column_names(y) if multi_target else None, column_names(controls))


def agreed_names(known: Names, given: Names, source: str = "the fit") -> Names:
    """The names that either has. Raises if both have some, and they differ."""
    for argument, before, now in zip(("X", "y", "controls"), known, given):
        if before is not None and now is not None and before != now:
            if sorted(before) == sorted(now):
                remedy = "select them in that order"
            else:
                remedy = f"rename them, or pass {argument}.to_numpy() to match them by position"
            raise ValueError(f"{argument} has the columns {_listed(now, before)}, but {source} has "
                             f"{_listed(before, now)}; {remedy}")  # fmt: skip
    return Names(*(before or now for before, now in zip(known, given)))


def _listed(names: Sequence[str], others: Sequence[str]) -> str:
    """A few of the names, which include the first that differs."""
    start = max(next((i for i, (a, b) in enumerate(zip(names, others)) if a != b), 0) - 5, 0)
    return f"[{'…, ' * (start > 0)}{', '.join(map(repr, names[start : start + 8]))}{', …' * (len(names) > start + 8)}]"


def pandas_axes(values: Any) -> list[Any]:
    """The index of a pandas series, or the index and the columns of a frame. Nothing else has any."""
    pandas = sys.modules.get("pandas")
    return values.axes if pandas and isinstance(values, pandas.Series | pandas.DataFrame) else []


def check_aligned(
    X: Any,
    y: Any = None,
    *,
    multi_target: bool,
    weights: Any = None,
    groups: Any = None,
    ridge: Any = None,
    others: Mapping[str, Sequence[Any]] | None = None,
    name: str = "X",
) -> None:
    """Raise if pandas arguments disagree on the labels of an axis. `others` are `pandas_axes`, by argument."""
    layout = ("rows", "targets") if multi_target else ("fits", "rows")
    first: dict[str, tuple[str, Any]] = {}
    for argument, axes, of_frame in [
        (name, pandas_axes(X), ("rows", "columns")),
        ("y", pandas_axes(y), layout),
        ("weights", pandas_axes(weights), layout if len(getattr(X, "shape", ())) < 3 else ("fits", "rows")),
        ("groups", pandas_axes(groups), ()),
        ("ridge", pandas_axes(ridge)[-1:], ("targets" if multi_target else "fits",)),
        *((argument, axes, ("fits", "rows")) for argument, axes in (others or {}).items()),
    ]:
        for axis, labels in zip(of_frame if len(axes) == 2 or argument == "ridge" else ("rows",), axes):
            other, expected = first.setdefault(axis, (argument, labels))
            # Unequal lengths either broadcast, or get the error about shapes.
            if len(labels) == len(expected) and not _same(labels, expected):
                at = _first_difference(labels, expected)
                raise ValueError(
                    f"the pandas labels of {argument} and {other} do not match: at position {at} of the {axis}, their "
                    f"index has {labels[at : at + 1].tolist()[0]!r} and {expected[at : at + 1].tolist()[0]!r}. Align "
                    "them with reindex, or pass .to_numpy() to pair them by position"
                )


def _same(a: Any, b: Any) -> bool:
    # `equals` also tells apart some types that hold equal labels, such as two time zones.
    return bool(a.equals(b) or a.astype(object).equals(b.astype(object)))


def _first_difference(a: Any, b: Any) -> int:
    low, high = 0, len(a)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if _same(a[low:middle], b[low:middle]) else (low, middle)
    return low
