"""From text such as "value - capital = 0, 2 * age = 1" to a matrix. It is parsed, and never evaluated."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxlsq._tables.frames import suggestion

# Room to name every column that a fit may have.
MAX_CHARACTERS = 1 << 18
MAX_NESTING = 64
NUMBER = re.compile(r"([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
SYMBOLS = "+-*/()=,−"


class Restrictions(NamedTuple):
    """R·params = value."""

    R: np.ndarray
    value: np.ndarray
    labels: list[str]
    of_factor: np.ndarray  # whether each is one of the terms that a factor's name stood for


class _Token(NamedTuple):
    kind: str  # "number", "name", "end" or a symbol
    value: Any
    start: int


def parse(text: Any, terms: Sequence[str], factors: Mapping[str, Sequence[str]]) -> Restrictions:
    """`factors` are the names that stand for several terms, each of which is then zero."""
    texts = [text] if isinstance(text, str) else list(text) if isinstance(text, list | tuple) else []
    if not texts or not all(isinstance(part, str) for part in texts):
        raise TypeError('a hypothesis is text, such as "a - b" or "a = 0, b = 1"; for numbers use result.fit')
    if sum(map(len, texts)) > MAX_CHARACTERS:
        raise ValueError(f"the hypothesis has over {MAX_CHARACTERS:,} characters; pass a matrix to result.fit")
    rows = [row for part in texts for row in _Parser(part, terms, factors).restrictions()]
    vectors, labels, of_factor = zip(*rows)
    matrix = np.array(vectors)
    return Restrictions(matrix[:, :-1], -matrix[:, -1], list(labels), np.array(of_factor))


def _essence(name: str) -> list[str]:
    return sorted("".join(name.split()).replace('"', "'").split(":"))


class _Parser:
    """A sum is a vector with the weight of each term, and last a constant."""

    def __init__(self, text: str, terms: Sequence[str], factors: Mapping[str, Sequence[str]]) -> None:
        self._text, self._places = text, {term: place for place, term in enumerate(terms)}
        self._factors = {name: own for name, own in factors.items() if name not in self._places}
        self._names = dict.fromkeys([*self._places, *self._factors])
        self._lengths = sorted(set(map(len, self._names)) - {0}, reverse=True)
        self._tokens, self._at = self._split(), 0

    def _split(self) -> list[_Token]:
        tokens, at, text = [], 0, self._text
        while at < len(text):
            if text[at].isspace():
                at += 1
                continue
            number = NUMBER.match(text, at)
            name = next((text[at : at + size] for size in self._lengths if self._is_name(at, at + size)), None)
            if text[at] == "`" and (stop := text.find("`", at + 1) + 1) and not name:
                token = _Token("name", self._known(text[at + 1 : stop - 1]), at)
            elif name and not (number and number.end() >= at + len(name)):
                token, stop = _Token("name", name, at), at + len(name)
            elif number and self._ends_word(number.end()):
                token, stop = _Token("number", float(number[0]), at), number.end()
            elif text[at] in SYMBOLS:
                stop = at + 1 + text.startswith("==", at)
                token = _Token(text[at].replace("−", "-"), None, at)
            else:
                word = self._word(at)
                token, stop = _Token("name", self._known(word), at), at + len(word)
            tokens.append(token)
            at = stop
        return [*tokens, _Token("end", None, len(text))]

    def _is_name(self, start: int, stop: int) -> bool:
        return stop <= len(self._text) and self._text[start:stop] in self._names and self._ends_word(stop)

    def _ends_word(self, stop: int) -> bool:
        following = self._text[stop : stop + 1]
        return following.isspace() or (following in SYMBOLS and following != "(")

    def _word(self, start: int) -> str:
        """What was probably meant as a name: up to a symbol that is outside brackets."""
        depth = 0
        for stop, character in enumerate(self._text[start:], start):
            if not depth and character in SYMBOLS and character != "(":
                return self._text[start:stop].strip()
            depth += (character in "([") - (character in ")]")
        return self._text[start:].strip()

    def _known(self, name: str) -> str:
        """A formula respaces its terms, and the order of an interaction's factors does not matter."""
        found = [name] if name in self._names else [own for own in self._names if _essence(own) == _essence(name)]
        if len(found) != 1:
            raise self._unknown(name)
        return found[0]

    def _unknown(self, name: str) -> ValueError:
        return ValueError(f"there is no term {name!r:.100}; {suggestion(name[:100], list(self._names))}")

    def _error(self, reason: str) -> ValueError:
        return ValueError(f"cannot read the hypothesis {self._text!r:.200}: {reason}")

    def _takes(self, *kinds: str) -> str | None:
        if (kind := self._tokens[self._at].kind) not in kinds:
            return None
        self._at += 1
        return kind

    def restrictions(self) -> list[tuple[np.ndarray, str, bool]]:
        found = []
        while True:
            start, rows = self._tokens[self._at].start, self._factor()
            if rows is None:
                with np.errstate(all="ignore"):
                    sides = [self._sum(0)]
                    while self._takes("="):
                        sides.append(self._sum(0))
                    vectors = [a - b for a, b in zip(sides, sides[1:])] or sides  # noqa: RUF007
                if (following := self._tokens[self._at]).kind not in (",", "end"):
                    raise self._error(f"expected + - * / = or a comma at {self._text[following.start :]!r:.40}")
                label = self._text[start : self._tokens[self._at].start].strip()
                if not all(np.isfinite(vector).all() and vector[:-1].any() for vector in vectors):
                    raise self._error(f"{label!r:.100} must weigh some term, by finite numbers")
                rows = [(vector, label, False) for vector in vectors]
            found += rows
            if self._takes(",", "end") == "end":
                return found

    def _factor(self) -> list[tuple[np.ndarray, str, bool]] | None:
        """A factor's name by itself, or set to zero."""
        (kind, name, _), *rest = self._tokens[self._at : self._at + 4]
        zero = [token[:2] for token in rest[:2]] == [("=", None), ("number", 0)]
        if kind != "name" or name not in self._factors or rest[2 * zero].kind not in (",", "end"):
            return None
        self._at += 1 + 2 * zero
        return [(self._unit(self._places[term]), term, True) for term in self._factors[name]]

    def _unit(self, place: int) -> np.ndarray:
        return (np.arange(len(self._places) + 1) == place).astype(float)

    def _sum(self, depth: int) -> np.ndarray:
        if depth > MAX_NESTING:
            raise self._error(f"it nests more than {MAX_NESTING} parentheses")
        total = self._product(depth)
        while sign := self._takes("+", "-"):
            total = total + self._product(depth) * (1 if sign == "+" else -1)
        return total

    def _product(self, depth: int) -> np.ndarray:
        left = self._signed(depth)
        while symbol := self._takes("*", "/"):
            right = self._signed(depth)
            if right[:-1].any() and (symbol == "/" or left[:-1].any()):
                raise self._error("it must be linear, so terms are multiplied and divided only by numbers")
            left = left / right[-1] if symbol == "/" else right * left[-1] if right[:-1].any() else left * right[-1]
        return left

    def _signed(self, depth: int) -> np.ndarray:
        factor = 1
        while sign := self._takes("+", "-"):
            factor *= 1 if sign == "+" else -1
        kind, value, start = self._tokens[self._at]
        if not self._takes("number", "name", "("):
            raise self._error(f"expected a term or a number at {self._text[start:] or 'its end'!r:.40}")
        if kind == "name" and value in self._factors:
            raise self._error(f"{value!r} has several terms, such as {self._factors[value][0]!r}; name them one by one")
        if kind != "(":
            return factor * (
                self._unit(self._places[value]) if kind == "name" else value * self._unit(len(self._places))
            )
        inner = self._sum(depth + 1)
        if not self._takes(")"):
            raise self._error("a parenthesis is not closed")
        return factor * inner
