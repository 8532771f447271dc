"""Pictures of a regression."""

from collections.abc import Sequence
from typing import Any

try:
    from matplotlib.figure import Figure
except ImportError as error:
    raise ImportError("plot needs matplotlib: pip install 'jaxlsq[plot]'") from error

from jaxlsq._input.text import shown
from jaxlsq._tables.frames import as_names, suggestion
from jaxlsq._tables.plots import estimates, layout, residuals, windows
from jaxlsq._tables.plots.selection import Selection, key_names
from jaxlsq._tables.subset import find_groups
from jaxlsq._tables.summary import key_text, model_text
lazy from jaxlsq._tables.result import Regression

# The terms that are drawn unless the caller names them.
MAX_PANELS = 12
MAX_FOREST_ROWS = 100


def plot(result: Regression, group: Any, terms: Any, response: Any, level: float) -> Figure:
    known = result._variables.responses
    responses = range(len(known)) if response is None else [_position(response, known, "response")]
    named = [_position(str(name), result.terms, "term") for name in as_names(terms, "terms")]
    code = None if group is ... else _find_group(result, group)
    chosen = Selection(result, code, responses, named, level)
    rolling = result.fit._kind.rolling
    if code is not None and not rolling and len(responses) <= layout.FEW_RESPONSES:
        return layout.finish(residuals.draw(chosen, code), _title(chosen), [])
    if not result.terms:
        raise ValueError(
            "the model has no terms, so there are no estimates to plot; add a predictor, or see effects() for what it "
            "absorbs"
        )
    is_one_fit = not (rolling or result._keys) and len(responses) == 1
    chosen = chosen._replace(terms=named or range(len(result.terms))[: MAX_FOREST_ROWS if is_one_fit else MAX_PANELS])
    figure, notes = (windows.draw if rolling else estimates.forest if is_one_fit else estimates.across_fits)(chosen)
    if not named and len(chosen.terms) < len(result.terms):
        notes.append(f"the first {len(chosen.terms)} of {len(result.terms):,} terms")
    return layout.finish(figure, _title(chosen), notes)


def _title(chosen: Selection) -> str:
    result, known = chosen.result, chosen.result._variables.responses
    title = model_text(result)
    if len(chosen.responses) < len(known):
        title += f", for {shown(known[chosen.responses[0]])}"
    if result._keys:
        title += f" by {key_text(result)}"
        title += "" if chosen.group is None else f": {key_names(result, [chosen.group])[0]}"
    return title


def _position(name: Any, known: Sequence[Any], what: str) -> int:
    if name not in known:
        raise ValueError(f"there is no {what} {name!r}; {suggestion(name, known) if known else 'the model has none'}")
    return known.index(name)


def _find_group(result: Regression, group: Any) -> int:
    try:
        return int(find_groups(result, [tuple(group) if isinstance(group, list) else group])[0])
    except KeyError as error:
        raise ValueError(error.args[0]) from None
