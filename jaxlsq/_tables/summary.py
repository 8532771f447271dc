"""How a regression prints, in a terminal and in a notebook."""

import html
from typing import Any

import numpy as np

from jaxlsq._api import display
from jaxlsq._input.numeric import python_values
from jaxlsq._input.text import MAX_CHARACTERS, MAX_LINES, number, shown, table_lines
from jaxlsq._solve.solution import Status
from jaxlsq._tables.table_rows import TableRows
lazy from jaxlsq._tables.result import Regression


def model_text(result: Regression) -> str:
    """The caller's formula, or one that stands for the columns that were named."""
    variables, extras = result._variables, result._extras
    right = [*map(str, variables.terms), *([] if variables.intercept else ["0"])] or ["1"]
    text = " ".join((variables.formula or "~ " + " + ".join(right)).split())
    if text.startswith("~"):
        names = variables.responses
        text = f"{len(names):,} responses {text}" if len(names) > 3 else f"{shown(' + '.join(map(str, names)))} {text}"
    text = shown(text, 5 * MAX_CHARACTERS)
    factors = [":".join(map(str, factor)) for factor in extras.absorb] if extras else []
    return f"{text} | {shown(' + '.join(factors))}" if factors and "|" not in (variables.formula or "") else text


def key_text(result: Regression) -> str:
    return ", ".join(shown(key.name) for key in result._keys)


def _errors_text(result: Regression) -> str:
    fit, rows = result.fit, result._rows
    if fit._ridge is not None:
        return "ridge, so no errors"
    if fit.cov_type != "Cluster" or fit._sandwich is None or not isinstance(rows, TableRows):
        return f"{fit.cov_type} errors"
    counts = fit._sandwich.df[..., None] + 1 if fit._sandwich.clusters is None else fit._sandwich.clusters
    counts = np.broadcast_to(counts, (*fit.status.shape, counts.shape[-1]))[fit.status <= Status.ILL_CONDITIONED.value]
    ways = []
    for name, own in zip((rows.clusters, rows.second_clusters), counts.T.astype(np.int64)):
        sizes = " to ".join(f"{size:,}" for size in dict.fromkeys([own.min(), own.max()])) if len(own) else "no"
        ways.append(f"{'the given ids' if name is None else shown(name)} ({sizes} clusters)")
    return f"errors clustered by {' and '.join(ways)}"


def _heading(result: Regression) -> list[str]:
    fit, extras = result.fit, result._extras
    title = f"Regression: {model_text(result)}" + f" by {key_text(result)}" * bool(result._keys)
    if extras and extras.controls:
        title += f", controlling for {shown(', '.join(map(str, extras.controls)), 2 * MAX_CHARACTERS)}"
    noun, statuses = (
        ("window" if fit._kind.rolling else "fit") + "s" * (fit.status.size != 1),
        display.statuses(fit.status),
    )
    facts = [f"{fit.status.size:,} {noun}" + f": {statuses}" * bool(statuses)]
    if not fit._kind.rolling:
        used = int(fit.nobs.sum(dtype=np.int64))
        facts.append(
            f"{used:,} rows used, {result._row_counts().sum() * len(result._variables.responses) - used:,} dropped"
        )
    return [title, "; ".join([*facts, _errors_text(result)])]


def _parts(result: Regression) -> tuple[list[str], list[list[str]], list[str]]:
    """The heading's lines, the table's columns with their names first, and the closing lines."""
    fit, per_fit = result.fit, len(result.terms) * len(result._variables.responses)
    count = max(1, MAX_LINES // max(per_fit, 1))
    # The first windows of a series are still warming up.
    table = result._tidy(0.95, slice(-count, None) if fit._kind.rolling else slice(count)).head(MAX_LINES)
    labels = len(table.columns) - 6
    columns = [
        [shown(series.name), *map(shown if index < labels else number, python_values(series))]
        for index, series in enumerate(map(table.get_column, table.columns))
    ]
    left = fit.params.size - len(table)
    closing = [f"… {left:,} more in tidy()"] * (left > 0) + display.aliased(fit, result.terms)
    if fit.status.size == 1:
        closing += display.goodness(fit[(0,) * fit.status.ndim])
    return _heading(result), columns, closing


def as_text(result: Regression) -> str:
    heading, columns, closing = _parts(result)
    return "\n".join([*heading, *table_lines(columns), *closing])


def as_html(result: Regression) -> str:
    heading, columns, closing = _parts(result)

    def tagged(tag: str, texts: Any) -> str:
        return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

    names, *rows = zip(*columns)
    body = "".join(f"<tr>{tagged('td', row)}</tr>" for row in rows)
    table = f"<table><thead><tr>{tagged('th', names)}</tr></thead><tbody>{body}</tbody></table>"
    # These classes keep MathJax from reading dollar signs in the caller's text as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{tagged("p", heading)}{table}{tagged("p", closing)}</div>'
