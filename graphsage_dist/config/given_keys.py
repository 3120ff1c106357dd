"""Track which settings the user gave explicitly, as opposed to those that were omitted and have their default."""

from collections.abc import Iterator
from dataclasses import MISSING, Field, fields, is_dataclass
from typing import Any, ClassVar, Self

from graphsage_dist.config.fields import list_setting_fields


class Section:
    """Base class of a settings dataclass that records which arguments its constructor received.

    The record is not a field, so it affects neither repr, equality nor asdict.
    """

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]
    _argument_names: frozenset[str]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        section = super().__new__(cls)
        field_names = [field.name for field in fields(cls)]
        argument_names = frozenset([*field_names[: len(args)], *kwargs])
        # Assume that a call with every field comes from dataclasses.replace, and record none as set by the user.
        if argument_names == set(field_names):
            argument_names = frozenset()
        object.__setattr__(section, "_argument_names", argument_names)
        return section

    def to_key(self) -> str:
        """Return this section's text in cache keys: its repr, which is stable since the names in it are public API."""
        return repr(self)


def get_given_keys(config: Any) -> frozenset[str]:
    """Return the dotted keys in `config.given_keys`, those passed to a constructor, and those not at their default."""
    return config.given_keys | frozenset(_iter_explicit_keys(config, ""))


def _iter_explicit_keys(section: Any, prefix: str) -> Iterator[str]:
    """Yield the dotted keys in `section` that were passed to a constructor or that differ from their default."""
    argument_names = getattr(section, "_argument_names", ())
    for field in list_setting_fields(section):
        key = prefix + field.name
        value = getattr(section, field.name)
        default = field.default if field.default_factory is MISSING else field.default_factory()
        if is_dataclass(value):
            yield from _iter_explicit_keys(value, f"{key}.")
        elif field.name in argument_names or value != default:
            for leaf_key, _ in iter_leaf_values(value, key):
                yield leaf_key


def iter_leaf_values(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each leaf in nested dicts. A list or an empty dict is a leaf."""
    if isinstance(value, dict) and value:
        for name, child in value.items():
            child_key = f"{key}.{name}" if key else str(name)
            yield from iter_leaf_values(child, child_key)
    else:
        yield key, value
