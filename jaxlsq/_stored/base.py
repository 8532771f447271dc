"""What a result inherits in order to be pickled and copied."""

import copy
from typing import Any, Self


class Stored:
    """A pickle holds the plain form. A copy does not go through it, so it keeps tracers, devices and every column."""

    # The modules behind these two methods import the results' classes, so they load on first use.

    def __reduce__(self) -> tuple[Any, ...]:
        from jaxlsq._stored.pickles import reduce

        return reduce(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        from jaxlsq._stored.migrations import from_attributes

        vars(self).update(vars(from_attributes(state)))

    def __copy__(self) -> Self:
        return self._with_attributes(vars(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self._with_attributes(copy.deepcopy(vars(self), memo))

    def _with_attributes(self, attributes: dict[str, Any]) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(attributes)
        return twin
