"""The plain form of the results that hold arrays: dictionaries of built-in values and NumPy arrays.

Fields are stored by name, and one that is absent takes its default. Any other change to a field needs a new `FORMAT`,
and a step in `migrations`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxlsq._api.moments import Moments, Signature
from jaxlsq._api.result import Fit
from jaxlsq._engine.moment_rules import Encoded, from_bits, to_bits
from jaxlsq._inference.covariance import Sandwich
from jaxlsq._inference.kind import Kind
from jaxlsq._inference.nuisance import Effects, LevelTable, Nuisance
from jaxlsq._input.arrays import is_jax
from jaxlsq._input.labels import Names
from jaxlsq._solve.solution import Solution

FORMAT = 2
# The fields that are records themselves, or plain tuples of them.
RECORDS = {
    "solution": Solution,
    "sandwich": Sandwich,
    "kind": Kind,
    "names": Names,
    "form": Signature,
    "state": Encoded,
    "nuisance": Nuisance,
    "effects": Effects,
    "table": LevelTable,
}


def check_format(number: int, what: str) -> None:
    if number > FORMAT:
        raise ValueError(
            f"this {what} was stored in format {number} by a newer jaxlsq, and this one reads formats up to {FORMAT}; "
            "upgrade jaxlsq"
        )


def as_fields(record: Any) -> dict[str, Any]:
    """A dataclass or a named tuple as a dictionary."""
    values = {name: getattr(record, attribute) for name, attribute in _attributes(type(record)).items()}
    return {name: _each(as_fields, v) if name in RECORDS else v for name, v in values.items()}


def _each(convert: Callable[[Any], Any], value: Any) -> Any:
    return None if value is None else tuple(map(convert, value)) if type(value) is tuple else convert(value)


def from_fields(record: Any, fields: dict[str, Any]) -> Any:
    attributes = _attributes(record)
    if unknown := fields.keys() - attributes.keys():
        raise ValueError(f"this result was stored by a newer jaxlsq, with the field {min(unknown)!r}; upgrade jaxlsq")
    values = {
        name: _each(functools.partial(from_fields, RECORDS[name]), v) if name in RECORDS else v
        for name, v in fields.items()
    }
    return record(**{attributes[name]: value for name, value in values.items()})


def _attributes(record: Any) -> dict[str, str]:
    """The attribute behind each stored name."""
    names = getattr(record, "_fields", None) or [field.name for field in dataclasses.fields(record)]
    return {name.lstrip("_"): name for name in names}


def store_fit(fit: Fit) -> dict[str, Any]:
    return {"fields": as_fields(jax.device_get(fit)), "jax": is_jax(fit)}


def restore_fit(plain: dict[str, Any]) -> Fit:
    fit = from_fields(Fit, plain["fields"])
    if not plain["jax"]:
        return fit
    # With x64 off JAX would round float64, and a rounded centre shifts every prediction. Such a fit stays in NumPy.
    dtypes = {leaf.dtype for leaf in jax.tree.leaves(fit) if isinstance(leaf, np.ndarray)}
    if any(jax.dtypes.canonicalize_dtype(dtype) != dtype for dtype in dtypes):
        return fit
    return jax.tree.map(lambda leaf: jax.device_put(leaf) if isinstance(leaf, np.ndarray) else leaf, fit)


def store_moments(moments: Moments) -> dict[str, Any]:
    """`bits` has the slots of `Packing`. The nudge carries only derivatives, so its type is all that is kept of it."""
    words, nudge = moments._state
    if not isinstance(words, np.ndarray | jax.Array) or words.dtype != np.uint32:  # placeholders, or a gradient
        return {"fields": as_fields(moments)}
    bits = to_bits(Encoded(jax.device_get(words), None))
    return {"bits": bits, "dtype": nudge.dtype.name, "jax": is_jax(moments), "form": as_fields(moments._form)}


def restore_moments(plain: dict[str, Any]) -> Moments:
    if "fields" in plain:
        return from_fields(Moments, plain["fields"])
    state = from_bits(plain["bits"], np.dtype(plain["dtype"]))
    return Moments(jax.device_put(state) if plain["jax"] else state, from_fields(Signature, plain["form"]))
