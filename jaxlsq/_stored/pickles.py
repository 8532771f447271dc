"""Pickles. Each is a call of `jaxlsq.restore` on plain data, so it names nothing that is free to move."""

import copyreg
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxlsq._api.stored import Stored
from jaxlsq._inference.covariance import HAC, Cluster
from jaxlsq._inference.hypotheses import Contrast, FTest
from jaxlsq._inference.pointwise import Influence
from jaxlsq._solve.solution import Status
from jaxlsq._stored import plain
from jaxlsq._stored.plain import FORMAT, as_fields, check_format, from_fields
lazy from jaxlsq._stored import tables  # imports narwhals

# The named tuples that a fit's methods return.
TUPLES = (Contrast, FTest, Influence)


class Codec(NamedTuple):
    store: Callable[[Any], Any]
    restore: Callable[[Any], Any]


def _restore_cluster(attributes: dict[str, Any]) -> Cluster:
    cluster = object.__new__(Cluster)  # the ids are coded already
    vars(cluster).update(attributes)
    return cluster


CODECS = {
    "Fit": Codec(plain.store_fit, plain.restore_fit),
    "Moments": Codec(plain.store_moments, plain.restore_moments),
    "Cluster": Codec(vars, _restore_cluster),
    "Status": Codec(int, Status),
    **{record.__name__: Codec(as_fields, functools.partial(from_fields, record)) for record in (HAC, *TUPLES)},
}


def _codec(name: str) -> Codec:
    if name == "Regression":
        return Codec(tables.store_regression, tables.restore_regression)
    if name not in CODECS:
        raise ValueError(f"this jaxlsq cannot restore a {name!r}; if a newer one stored it, upgrade jaxlsq")
    return CODECS[name]


def restore(format: int, name: str, data: Any) -> Any:
    """Rebuild a stored result from its format number, its class's name and its plain data. `pickle.load` calls this."""
    check_format(format, name)
    return _codec(name).restore(data)


# A pickle finds a function by this attribute.
restore.__module__ = "jaxlsq"


def reduce(value: Any) -> tuple[Any, ...]:
    name = next(base.__name__ for base in type(value).__mro__ if base.__name__ in (*CODECS, "Regression"))
    return restore, (FORMAT, name, _codec(name).store(value))


Stored.__reduce__ = reduce  # type: ignore[method-assign,assignment]
for _small in (Cluster, HAC, Status, *TUPLES):
    copyreg.pickle(_small, reduce)
