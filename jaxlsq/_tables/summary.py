"""How a regression prints, in a terminal and in a notebook."""

import html
import unicodedata
from typing import Any

import numpy as np

from jaxlsq._input.numeric import python_values
from jaxlsq._solve.solution import Status
lazy from jaxlsq._tables.result import Regression

# What fits on a screen.
MAX_LINES = 20
MAX_CHARACTERS = 40


def shown(value: Any, limit: int = MAX_CHARACTERS) -> str:
    """One line of text, in which a control character is spelt out."""
    text = "null" if value is None else str(value)
    text = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text[: limit + 1])
    return text if len(text) <= limit else text[: limit - 1] + "…"


def model_text(result: Regression) -> str:
    variables = result._variables
    right = [*map(str, variables.terms), *([] if variables.intercept else ["0"])] or ["1"]
    text = shown(" + ".join(map(str, variables.responses))) + " ~ " + shown(" + ".join(right), 2 * MAX_CHARACTERS)
    factors = [":".join(map(str, factor)) for factor in result._extras.absorb] if result._extras else []
    return f"{text} | {shown(' + '.join(factors))}" if factors else text


def key_text(result: Regression) -> str:
    return ", ".join(shown(key.name) for key in result._keys)


def _parts(result: Regression) -> tuple[list[str], list[list[str]], list[str]]:
    """The heading's lines, the table's columns with their names first, and the closing lines."""
    fit, per_fit = result.fit, len(result.terms) * len(result._variables.responses)
    by = f" by {key_text(result)}" if result._keys else ""
    counts = np.bincount(fit.status.ravel(), minlength=len(Status))
    statuses = ", ".join(f"{count:,} {Status(code).name}" for code, count in enumerate(counts) if count)
    noun = ("window" if fit._kind.rolling else "fit") + "s" * (fit.status.size != 1)
    facts = [f"{fit.status.size:,} {noun}" + f": {statuses}" * bool(statuses)]
    if not fit._kind.rolling:
        used = int(fit.nobs.sum(dtype=np.int64))
        facts.append(
            f"{used:,} rows used, {result._row_counts().sum() * len(result._variables.responses) - used:,} dropped"
        )
    facts.append(f"{fit.cov_type} errors" if fit._ridge is None else "ridge, so no errors")

    count = max(1, MAX_LINES // max(per_fit, 1))
    # The first windows of a series are still warming up.
    table = result._tidy(0.95, slice(-count, None) if fit._kind.rolling else slice(count)).head(MAX_LINES)
    labels = len(table.columns) - 6
    columns = [
        [shown(series.name), *(shown(value) if index < labels else _number(value) for value in python_values(series))]
        for index, series in enumerate(map(table.get_column, table.columns))
    ]
    left = fit.params.size - len(table)
    return (
        [f"Regression: {model_text(result)}{by}", "; ".join(facts)],
        columns,
        [f"… {left:,} more in tidy()"] * (left > 0),
    )


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.4g}"


def _width(text: str) -> int:
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def as_text(result: Regression) -> str:
    heading, columns, closing = _parts(result)
    widths = [max(map(_width, cells)) for cells in columns]
    lines = ["  ".join(" " * (w - _width(cell)) + cell for cell, w in zip(row, widths)) for row in zip(*columns)]
    return "\n".join([*heading, *(line.rstrip() for line in lines), *closing])


def as_html(result: Regression) -> str:
    heading, columns, closing = _parts(result)

    def tagged(tag: str, texts: Any) -> str:
        return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

    names, *rows = zip(*columns)
    body = "".join(f"<tr>{tagged('td', row)}</tr>" for row in rows)
    table = f"<table><thead><tr>{tagged('th', names)}</tr></thead><tbody>{body}</tbody></table>"
    # These classes keep MathJax from reading dollar signs in the caller's text as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{tagged("p", heading)}{table}{tagged("p", closing)}</div>'
