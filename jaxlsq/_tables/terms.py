"""From a formula's text to its terms.

formulaic gives the syntax tree. The algebra of terms is here, so that it can refuse an operation that would have no
effect, such as `x**2`, and stop a product as soon as it is too large.
"""

import itertools
import keyword
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.algos.tokenize import tokenize
from formulaic.parser.types import ASTNode, Token

from jaxlsq._input.problem import MAX_COLUMNS
from jaxlsq._tables import expressions
from jaxlsq._tables.design import INTERCEPT
from jaxlsq._tables.frames import Name, suggestion

# Room to spell out every gene as a response.
MAX_CHARACTERS = 1 << 20
# Parentheses within parentheses, or factors in a row of products.
MAX_NESTING = 64
# Products of two terms in one formula: a fraction of a second, and more than any formula that fits needs.
MAX_PRODUCTS = 64 * MAX_COLUMNS


class TermFactor(NamedTuple):
    """One of the things that a term multiplies."""

    label: str
    method: str  # "lookup" for a column, "python" for an expression, "literal" for a number

    @property
    def tree(self) -> Any:
        return expressions.parse(f"Q({self.label!r})" if self.method == "lookup" else self.label)


Term = tuple[TermFactor, ...]
# Terms in order, each under a key that ignores the order of its factors. The intercept has no factors.
TermSet = dict[frozenset[TermFactor], Term]
ONE: Term = (TermFactor("1", "literal"),)


def term_text(term: Term) -> str:
    return ":".join(factor.label for factor in term) or "1"


def factors_of(terms: Iterable[Term]) -> list[TermFactor]:
    return list(dict.fromkeys(factor for term in terms for factor in term if factor.method != "literal"))


def columns_of(terms: Iterable[Term]) -> list[str]:
    return [
        name
        for factor in factors_of(terms)
        for name in ([factor.label] if factor.method == "lookup" else expressions.columns_read(factor.tree))
    ]


def parse(
    text: str, available: Sequence[Name], reserved: Sequence[Name], intercept: bool, responses: Sequence[Name] = ()
) -> tuple[list[Term], list[Term]]:
    """The terms left and right of the tilde. A dot stands for the `available` columns that are not responses."""
    sides, quoted = _sides(text)
    if (sides[0] is None) != bool(responses):
        raise ValueError(
            "name the responses once: left of the formula's ~, or in y= with a formula that starts with ~, as in "
            'regress(data, "~ a + b", y=names)'
        )
    left: list[Term] = [(TermFactor(name, "lookup"),) for name in responses]
    left = left or list(_Algebra(quoted, available, reserved).sum(sides[0], {}, 1, any_number=True).values())
    taken = dict.fromkeys(columns_of(left))
    algebra = _Algebra(quoted, [name for name in available if name not in taken], [*reserved, *taken])
    right = sorted(algebra.sum(sides[1], _term_set([()] * intercept), depth=0).values(), key=len)
    if not left or not right or any(len(term) != 1 for term in left):
        raise _malformed(text)
    labels = [factor.label for factor in factors_of(right)]
    if INTERCEPT in labels:
        raise ValueError(f"the term {INTERCEPT!r} is the intercept's; rename the column, or leave it out")
    check_distinct(labels)
    return left, [term or ONE for term in right]


def absorbed(text: str) -> list[Term]:
    """The terms after the bar."""
    if "|" not in text:
        return []
    sides, quoted = _sides(text)
    return [term for side in sides[2:] for term in list(_Algebra(quoted, (), ()).terms(side).values()) or [()]]


def _sides(text: str) -> tuple[list[Any], dict[str, str]]:
    """The trees left of the tilde, or None, right of it, and after a bar if there is one."""
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"the formula has {len(text):,} characters, over the limit of {MAX_CHARACTERS:,}; use x=")
    tree, quoted = _syntax_tree(text)
    if _symbol(tree) != "~":
        raise _malformed(text)
    left, right = tree.args[0] if len(tree.args) == 2 else None, tree.args[-1]
    sides = [left, *(right.args if _symbol(right) == "|" else [right])]
    if len(sides) > 3 or any(_symbol(side) in ("|", "~") for side in sides):
        raise _malformed(text)
    return sides, quoted


def right_side(text: str) -> str:
    """From the tilde on. Others may lie in names and in Python's expressions."""
    hidden = expressions.replace_quoted(text, lambda name: "_" * (len(name) + 2))
    return text[next(token.source_start for token in tokenize(hidden) if token.token.startswith("~")) :]


def _malformed(text: str) -> ValueError:
    return ValueError(
        f"the formula {text!r:.200} must have the form 'y ~ terms', 'y1 + y2 ~ terms' or 'y ~ terms | factors'"
    )


def check_distinct(names: Iterable[str]) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise ValueError(f"two terms of the formula would be named {name!r}; rename the column of that name")
        seen.add(name)


def _syntax_tree(text: str) -> tuple[Any, dict[str, str]]:
    """The tree, and the name behind each stand-in in it. formulaic garbles some names in backticks, such as `m²`."""
    stand_ins: dict[str, str] = {}

    def hide(name: str) -> str:
        plain = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
        return name if plain else stand_ins.setdefault(name, f"_quoted{len(stand_ins)}_")

    hidden = expressions.replace_quoted(text, hide)
    try:
        for token in tokenize(hidden):  # formulaic is shown no Python that has not been checked
            if token.kind is Token.Kind.PYTHON:
                list(expressions.columns_read(expressions.parse(token.token)))
        tree = DefaultFormulaParser(include_intercept=False).get_ast(hidden)
    except FormulaicError as error:
        raise ValueError(f"cannot read the formula {text!r:.200}: {str(error).splitlines()[0]}") from None
    return tree, {stand_in: name for name, stand_in in stand_ins.items()}


def _symbol(node: Any) -> str | None:
    return node.operator.symbol if isinstance(node, ASTNode) else None


def _term_set(terms: Iterable[Term]) -> TermSet:
    found: TermSet = {}
    for term in terms:
        found.setdefault(frozenset(term), term)
        _check_count(found)
    return found


def _check_count(terms: TermSet) -> None:
    if len(terms) > MAX_COLUMNS:
        raise ValueError(
            f"the formula has more than {MAX_COLUMNS:,} terms, the most columns that it may make; "
            "(a + b + c)**2 keeps to interactions of two"
        )


class _Algebra:
    """Expands one side of a formula."""

    def __init__(self, quoted: dict[str, str], dot: Sequence[Name], outside_dot: Sequence[Name]) -> None:
        self._quoted, self._dot, self._outside_dot = quoted, dot, outside_dot
        self._dot_used, self._products = False, 0

    def terms(self, node: Any, depth: int = 1) -> TermSet:
        if depth > MAX_NESTING:
            raise ValueError(f"the formula nests more than {MAX_NESTING} operations; add part of it as a column")
        symbol = _symbol(node)
        if symbol is None:
            return _term_set([self._term(node)])
        if symbol == ".":
            return self._every_column()
        if symbol in ("+", "-"):
            return self.sum(node, {}, depth)
        if symbol in ("**", "^"):
            return self._power(self.terms(node.args[0], depth + 1), node.args[1])
        left, right = (self.terms(side, depth + 1) for side in node.args)
        if len(left) == len(right) == 1 and (shared := next(iter(left)) & next(iter(right))):
            label = min(shared).label
            raise ValueError(f"in a formula {label} {symbol} {label} is just {label}; for a square write I({label}**2)")
        if symbol == ":":
            return self._product(left, right)
        if symbol == "*":
            return _term_set([*left.values(), *right.values(), *self._product(left, right).values()])
        outer, inner = (left, right) if symbol == "/" else (right, left)  # b %in% a is a / b
        common = _term_set([tuple(factors_of(outer.values()))])
        return _term_set([*outer.values(), *self._product(common, inner).values()])

    def sum(self, node: Any, total: TermSet, depth: int, any_number: bool = False) -> TermSet:
        """Add to `total` and take from it. Depth 0 is the right side itself, which alone decides on the intercept."""
        parts = []
        while _symbol(node) in ("+", "-"):
            parts.append((_symbol(node), node.args[-1]))
            node = node.args[0] if len(node.args) == 2 else None
        for sign, part in reversed(parts if node is None else [*parts, ("+", node)]):
            for key, term in self.terms(part, depth + 1).items():
                if sign == "+":
                    total.setdefault(key, term)
                elif total.pop(key, None) is None and (term or depth):
                    self._check_removal(term, total)
            if not any_number:
                _check_count(total)
        return total

    def _check_removal(self, term: Term, total: TermSet) -> None:
        """Raise for a term that is not there to be removed, unless the dot had left it out already."""
        text = term_text(term)
        if not term:
            raise ValueError("0 and - 1 remove the intercept, so they must stand outside parentheses and products")
        if self._dot_used and text in self._outside_dot:
            return
        advice = f"to subtract values write I(a - {text})"
        if self._dot_used:
            advice = suggestion(text, [term_text(other) for other in total.values()])
        raise ValueError(f"the formula removes {text!r}, which is not among the terms before it; {advice}")

    def _term(self, token: Token) -> Term:
        text = token.token
        if token.kind is Token.Kind.VALUE:
            if text != "1":
                raise ValueError(
                    f"{text} is not a term of a formula; write arithmetic inside I(), as in I(2 * a), and the name of "
                    "a column in backticks"
                )
            return ()
        if text in self._quoted or token.kind is not Token.Kind.PYTHON:
            return (TermFactor(self._quoted.get(text, text), "lookup"),)
        code = re.sub(r"_quoted\d+_", lambda m: f"`{self._quoted[m[0]]}`" if m[0] in self._quoted else m[0], text)
        return (TermFactor(code, "python"),)

    def _every_column(self) -> TermSet:
        if odd := [name for name in self._dot if not isinstance(name, str)]:
            raise ValueError(
                f"the dot stands for every other column, but the name {odd[0]!r} is not text; "
                "call rename(columns=str) first, or list the columns in x="
            )
        self._dot_used = True
        self._spend(len(self._dot))
        return _term_set((TermFactor(name, "lookup"),) for name in self._dot)

    def _product(self, left: TermSet, right: TermSet) -> TermSet:
        pairs = itertools.product(left.values(), right.values())
        found = _term_set(tuple(dict.fromkeys(a + b)) for a, b in itertools.islice(pairs, MAX_PRODUCTS))
        self._spend(len(left) * len(right))
        return found

    def _spend(self, products: int) -> None:
        self._products += products
        if self._products > MAX_PRODUCTS:
            raise ValueError(f"the formula multiplies out to over {MAX_PRODUCTS:,} terms, most of them repeats")

    def _power(self, base: TermSet, exponent: Any) -> TermSet:
        """The interactions of up to so many terms."""
        is_number = _symbol(exponent) is None and exponent.kind is Token.Kind.VALUE
        power = exponent.token if is_number else "2"
        text = " + ".join(map(term_text, base.values()))
        text = f"{text:.60}" if len(base) == 1 else f"({text:.60})"
        remedy = f"for a power of the values write I({text}**{power})"
        if not is_number or not re.fullmatch("[1-9][0-9]{0,8}", power):
            raise ValueError(f"in a formula ** makes interactions, and takes a whole number from 1; {remedy}")
        found = base
        for reached in range(1, int(power)):
            if len(higher := self._product(found, base)) == len(found):
                if reached > 1:  # every interaction there is
                    break
                raise ValueError(f"in a formula ** makes interactions, so {text}**{power} is just {text}; {remedy}")
            found = higher
        return found
