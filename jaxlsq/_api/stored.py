"""What a result inherits in order to be pickled and copied."""

import copy
from typing import Any, Self


class Stored:
    """A pickle holds the plain form, and `jaxlsq._stored` adds the methods that write and read it.

    A copy does not go through that form, so it keeps tracers, devices and every column.
    """

    def __copy__(self) -> Self:
        return self._with_attributes(vars(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self._with_attributes(copy.deepcopy(vars(self), memo))

    def _with_attributes(self, attributes: dict[str, Any]) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(attributes)
        return twin
