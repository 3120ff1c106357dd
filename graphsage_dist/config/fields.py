"""Declare, list and load the fields of settings dataclasses."""

from collections.abc import Iterator
from dataclasses import MISSING, Field, field, fields, is_dataclass
from typing import Any, TypeGuard


def declare_setting(
    default: Any,
    help_text: str,
    *,
    at_least: float | None = None,
    below: float | None = None,
    if_not_stored: Any = MISSING,
) -> Any:
    """Return a dataclass field with the text that --help shows, and with the valid range [`at_least`, `below`).

    The range of a tuple applies to each item. A dict setting always defaults to an empty dict. `if_not_stored` is the
    value that describes a stored model whose files lack this setting, where that value is not `default`.
    """
    metadata = {"help": help_text, "at_least": at_least, "below": below, "if_not_stored": if_not_stored}
    if isinstance(default, dict):
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata)


def is_section_class(annotation: Any) -> TypeGuard[type]:
    """Return whether `annotation` is a section: a dataclass whose fields are nested settings."""
    return isinstance(annotation, type) and is_dataclass(annotation)


def list_setting_fields(section_class: Any) -> list[Field[Any]]:
    """Return the fields of `section_class` that a user can set, including its nested sections."""
    return [setting_field for setting_field in fields(section_class) if setting_field.name != "given_keys"]


def iter_leaf_fields(section_class: Any, prefix: str = "") -> Iterator[tuple[str, Field[Any]]]:
    """Yield the dotted key, which starts with `prefix`, and the field of each setting at any depth of a dataclass."""
    for setting_field in list_setting_fields(section_class):
        key = prefix + setting_field.name
        if is_section_class(setting_field.type):
            yield from iter_leaf_fields(setting_field.type, f"{key}.")
        else:
            yield key, setting_field


def from_json[T](section_class: type[T], json_object: dict[str, Any]) -> T:
    """Rebuild a `section_class` instance from its stored `asdict`. JSON lists become tuples again.

    A setting that `json_object` lacks gets its `if_not_stored` value if it declares one, and otherwise its default.
    """
    arguments = {name: tuple(value) if isinstance(value, list) else value for name, value in json_object.items()}
    for setting_field in list_setting_fields(section_class):
        implied_value = setting_field.metadata.get("if_not_stored", MISSING)
        if implied_value is not MISSING:
            arguments.setdefault(setting_field.name, implied_value)
    return section_class(**arguments)
