"""Type and range checks for settings dataclasses. They use only the standard library."""

import math
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from functools import cache
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from graphsage_dist.config.fields import is_section_class
from graphsage_dist.errors import InputError

TYPE_DESCRIPTIONS = {bool: "true or false", int: "an integer", float: "a number", str: "a string", NoneType: "None"}


class _TypeMismatchError(Exception):
    """A value is not of the annotated type, and cannot be converted to it."""


def check_settings(section: Any, prefix: str) -> None:
    """Raise InputError unless each field of the dataclass `section`, at any depth, has its annotated type and range.

    Values with one obvious conversion are replaced in place: a list by a tuple, a path by a string, a dict by a
    dataclass, and 1e3 or a NumPy integer by an int. `prefix`, such as "train.", precedes keys in error messages.
    """
    section_class: type = type(section)
    annotations = _get_annotations(section_class)
    for field in fields(section):
        key = prefix + field.name
        value = getattr(section, field.name)
        annotation = annotations[field.name]
        try:
            converted_value = _convert_value(value, annotation, key)
        except _TypeMismatchError:
            raise InputError(f"{key} must be {_describe_type(annotation)}, not {_describe_value(value)}.") from None
        _check_range(key, converted_value, field.metadata.get("at_least"), field.metadata.get("below"))
        object.__setattr__(section, field.name, converted_value)  # the dataclass is frozen


def _check_range(key: str, value: Any, minimum: float | None, upper_bound: float | None) -> None:
    """Raise InputError unless `value`, or each item of a tuple, is None or in [`minimum`, `upper_bound`)."""
    if minimum is None or value is None:
        return
    requirement = f"at least {minimum}"
    if upper_bound is None:
        upper_bound = math.inf
    else:
        requirement += f" and below {upper_bound}"
    numbers = value if isinstance(value, tuple) else (value,)
    for number in numbers:
        if not minimum <= number < upper_bound:  # NaN fails this comparison too
            raise InputError(f"{key} must be {requirement}, not {number}.")


@cache
def _get_annotations(section_class: type) -> dict[str, Any]:
    return get_type_hints(section_class)


def _convert_value(value: Any, annotation: Any, key: str) -> Any:
    """Return `value` as the type `annotation`. A value whose annotation is not handled here is returned unchecked."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        for alternative in arguments:
            with suppress(_TypeMismatchError):
                return _convert_value(value, alternative, key)
        raise _TypeMismatchError
    if origin is Literal:
        if not isinstance(value, str | int) or value not in arguments:
            raise _TypeMismatchError
        return value
    if origin in (tuple, frozenset):
        is_valid_set = origin is frozenset and isinstance(value, set | frozenset)
        if not (is_valid_set or isinstance(value, list | tuple)):
            raise _TypeMismatchError
        item_type, *_ = arguments
        return origin(_convert_value(item, item_type, key) for item in value)
    if origin is dict:
        if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
            raise _TypeMismatchError
        _, entry_type = arguments
        return {name: _convert_value(item, entry_type, f"{key}.{name}") for name, item in value.items()}
    if is_section_class(annotation):
        return _convert_section(value, annotation, key)
    if annotation in TYPE_DESCRIPTIONS:
        return _convert_scalar(value, annotation)
    return value


def _convert_section(value: Any, section_class: type, key: str) -> Any:
    if isinstance(value, Mapping):
        field_names = [field.name for field in fields(section_class)]
        for name in value:
            if name not in field_names:
                raise InputError(f"There is no setting {key}.{name}. Choose from {', '.join(field_names)}.")
        value = section_class(**value)
    if not isinstance(value, section_class):
        raise _TypeMismatchError
    check_settings(value, f"{key}.")
    return value


def _convert_scalar(value: Any, scalar_type: type) -> Any:
    if scalar_type is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    if scalar_type in (int, float):
        if isinstance(value, bool) or not isinstance(value, Real):
            raise _TypeMismatchError
        # An int stays an int in a float field, because 1 and 1.0 give different cache keys.
        if isinstance(value, Integral):
            return int(value)
        if scalar_type is float:
            return float(value)
        if float(value).is_integer():
            return int(float(value))
    if not isinstance(value, scalar_type):
        raise _TypeMismatchError
    return value


def _describe_type(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        return " or ".join(map(_describe_type, arguments))
    if origin is Literal:
        return " or ".join(map(repr, arguments))
    if origin in (tuple, frozenset):
        item_type, *_ = arguments
        return f"a list in which each item is {_describe_type(item_type)}"
    if origin is dict:
        _, entry_type = arguments
        if entry_type is Any:
            return "a dict with string keys"
        return f"a dict with string keys, in which each value is {_describe_type(entry_type)}"
    return TYPE_DESCRIPTIONS.get(annotation) or f"an instance of {annotation.__name__}"


def _describe_value(value: Any) -> str:
    """Return the repr of a scalar, or else the type's name: a container such as (user, password) may hold a secret."""
    if isinstance(value, str | Real | None):
        return repr(value)
    return f"this {type(value).__name__}"
