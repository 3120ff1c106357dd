"""Cache keys: short hashes of the settings that determine a cached result."""

import hashlib
from enum import Enum
from numbers import Number
from typing import Any, Protocol, runtime_checkable

# Library types whose repr is their form in a cache key. They are matched by name, since importing them takes seconds.
LIBRARY_KEY_TYPES = ("numpy.bool", "torch.dtype", "hydra.core.override_parser.types.IntervalSweep")


@runtime_checkable
class KeySerializable(Protocol):
    """An object that can be part of a cache key."""

    def to_key(self) -> str:
        """Return the text that represents this object in cache keys. It is part of the stored format."""


def compute_cache_key(*settings: Any) -> str:
    """Return a 12-digit hexadecimal cache key for `settings`, each of which `serialize_key` must support."""
    return hashlib.sha256(serialize_key(settings).encode()).hexdigest()[:12]


def serialize_key(value: Any) -> str:
    """Return the text that is hashed for `value`: its repr, but with `to_key()` for each object of this package.

    Raises TypeError for a type with no declared form, whose repr could change when a class or field is renamed.
    """
    value_type = type(value)
    type_name = f"{value_type.__module__}.{value_type.__qualname__}"
    is_scalar = isinstance(value, str | bytes | Number) and not isinstance(value, Enum)
    if value is None or is_scalar or type_name in LIBRARY_KEY_TYPES:
        return repr(value)
    if value_type is dict:
        return "{" + ", ".join(f"{serialize_key(key)}: {serialize_key(item)}" for key, item in value.items()) + "}"
    if value_type is list:
        return f"[{', '.join(map(serialize_key, value))}]"
    if value_type is tuple:
        trailing_comma = "," if len(value) == 1 else ""
        return f"({', '.join(map(serialize_key, value))}{trailing_comma})"
    if isinstance(value, KeySerializable):
        return value.to_key()
    raise TypeError(f"A cache key cannot contain a {type_name}, because that type has no to_key() method.")


def format_key_record(stored_type_name: str, stored_fields: dict[str, Any]) -> str:
    """Return `Name(field=value, ...)` for a `to_key` method. Changing a type or field name invalidates keys."""
    arguments = ", ".join(f"{name}={serialize_key(value)}" for name, value in stored_fields.items())
    return f"{stored_type_name}({arguments})"
