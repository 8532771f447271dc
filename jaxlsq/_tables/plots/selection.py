"""The part of a regression that one figure shows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxlsq._input.numeric import python_values
from jaxlsq._input.text import shown
from jaxlsq._tables.frames import take
from jaxlsq._tables.subset import with_responses
lazy from jaxlsq._tables.result import Regression

# Long enough for the level at the end of a factor's term.
MAX_TERM_CHARACTERS = 100


class Selection(NamedTuple):
    """Its fits are the pairs of a group and a response, numbered by group and then by response."""

    result: Regression
    group: int | None  # None for all
    responses: Sequence[int]  # all, or one
    terms: Sequence[int]
    level: float

    @property
    def has_groups(self) -> bool:
        return self.group is None and bool(self.result._keys)

    @property
    def size(self) -> int:
        return (len(self.result._keys[0]) if self.has_groups else 1) * len(self.responses)

    @property
    def noun(self) -> str:
        """What its fits are to the reader."""
        return "groups" if len(self.responses) == 1 else "fits" if self.has_groups else "responses"

    @property
    def interval_notes(self) -> list[str]:
        return [f"{self.level * 100:g}% intervals"] if self.result.fit._ridge is None else []

    def pairs(self, fits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The group and the response of each of these fits."""
        groups, responses = np.divmod(fits, len(self.responses))
        return groups + (self.group or 0), np.asarray(self.responses)[responses]

    def fit_names(self, fits: np.ndarray) -> list[str]:
        groups, responses = self.pairs(fits)
        parts = [key_names(self.result, groups)] if self.has_groups else []
        if len(self.responses) > 1:
            parts.append([self.response_name(response) for response in responses])
        return [": ".join(names) for names in zip(*parts)]

    def response_name(self, response: int) -> str:
        return shown(self.result._variables.responses[response])

    def term_names(self) -> list[str]:
        names = self.result.terms
        return [shown(names[term], MAX_TERM_CHARACTERS) for term in self.terms]

    def limits(self, members: Any) -> np.ndarray:
        """(terms, 3, members, responses): the estimate and its lower and upper limit, for these groups or windows."""
        known = self.result._variables.responses
        # The other responses are skipped, as there may be thousands.
        result = (
            with_responses(self.result, list(self.responses), True) if len(self.responses) < len(known) else self.result
        )
        values = result._estimates(self.level, members)
        chosen = [values[name][..., self.terms] for name in ("estimate", "conf_low", "conf_high")]
        return np.moveaxis(np.stack(chosen), -1, 0)


def key_names(result: Regression, groups: Any) -> list[str]:
    columns = [python_values(take(key, np.asarray(groups))) for key in result._keys]
    return [", ".join(map(shown, key)) for key in zip(*columns)]


def evenly_spaced(count: int, limit: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, limit)).round().astype(int)
