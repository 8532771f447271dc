"""Values and tables as text for a terminal."""

import datetime
import unicodedata
from collections.abc import Sequence
from typing import Any

# What fits on a screen.
MAX_LINES = 20
MAX_CHARACTERS = 40


def shown(value: Any, limit: int = MAX_CHARACTERS) -> str:
    """One line of text, in which a control character is spelt out. A midnight is its date."""
    if isinstance(value, datetime.datetime) and value.time() == datetime.time() and not getattr(value, "nanosecond", 0):
        value = value.date()
    text = "null" if value is None else str(value)
    text = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text[: limit + 1])
    return text if len(text) <= limit else text[: limit - 1] + "…"


def number(value: float | None) -> str:
    """Blank if it is missing."""
    return "" if value is None or value != value else f"{value:.4g}"


def count(value: float) -> str:
    """Degrees of freedom, which are mostly whole."""
    return f"{value:,.0f}" if float(value).is_integer() else number(value)


def _width(text: str) -> int:
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def table_lines(columns: Sequence[Sequence[str]]) -> list[str]:
    """From columns whose first cell is their name."""
    widths = [max(map(_width, cells)) for cells in columns]
    return [
        "  ".join(" " * (w - _width(cell)) + cell for cell, w in zip(row, widths)).rstrip() for row in zip(*columns)
    ]
