"""Lets `jax.export` serialise a function that takes or returns any of the public pytrees."""

import json
from collections.abc import Callable
from typing import Any

from jax import export

from jaxlsq._api.moments import Moments
from jaxlsq._api.result import Fit
from jaxlsq._inference.covariance import HAC, Cluster
from jaxlsq._stored.pickles import TUPLES
from jaxlsq._stored.plain import FORMAT, RECORDS, as_fields, check_format, from_fields


def register() -> None:
    # What is static about a dataclass is the tuple of its static fields.
    _register(Fit, lambda static: as_fields(*static), lambda kind: (from_fields(RECORDS["kind"], kind),))
    _register(Moments, lambda static: as_fields(*static), lambda form: (from_fields(RECORDS["form"], form),))
    _register(HAC, as_fields, lambda fields: from_fields(HAC, fields))
    _register(Cluster, list, tuple)
    for name in ("solution", "sandwich", "state", "nuisance", "effects", "table"):
        export.register_namedtuple_serialization(RECORDS[name], serialized_name=f"jaxlsq.{name}")
    for record in TUPLES:
        export.register_namedtuple_serialization(record, serialized_name=f"jaxlsq.{record.__name__}")


def _register(node: type, store: Callable[[Any], Any], restore: Callable[[Any], Any]) -> None:
    """`store` turns the node's static data into plain data, and `restore` turns that back."""

    def serialise(static: Any) -> bytes:
        return json.dumps([FORMAT, store(static)], default=lambda scalar: scalar.item()).encode()

    def deserialise(text: bytes) -> Any:
        number, data = json.loads(text, object_hook=_hashable)
        check_format(number, node.__name__)
        return restore(data)

    export.register_pytree_node_serialization(
        node, serialized_name=f"jaxlsq.{node.__name__}", serialize_auxdata=serialise, deserialize_auxdata=deserialise
    )


def _hashable(fields: dict[str, Any]) -> dict[str, Any]:
    """JSON has no tuples."""
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}
