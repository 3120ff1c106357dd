"""Parse the KEY=VALUE overrides of a command line."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from graphsage_dist.config.interpolation import escape_interpolations
from graphsage_dist.config.preset_loading import list_presets
from graphsage_dist.errors import InputError

# Lists in which every item is a string, even one that looks like a number.
STRING_LIST_KEYS = ("names", "pairs")
# Ids, query parameters, and names of files and columns. On the command line, "${" in these is not an interpolation.
LITERAL_KEY_PATTERNS = ("id", "type", "among", "brand", *STRING_LIST_KEYS, "params.*", "data.*", "neo4j.password_file")


class Assignment(NamedTuple):
    """An override that sets the dotted `key`. `text` is the value as it was typed."""

    key: str
    text: str


def split_overrides(overrides: Sequence[str]) -> tuple[list[str], list[Assignment]]:
    """Return the overrides that choose a preset, as GROUP=NAME, and the overrides that assign a value."""
    preset_groups = list_presets()
    preset_choices, assignments = [], []
    for override in overrides:
        key, separator, text = override.lstrip("+").partition("=")
        if not separator:
            raise InputError(
                f"The argument {override!r} must have the form KEY=VALUE. Give a file as data.path=FILE, "
                "in quotes if it has spaces, and give a query on standard input."
            )
        if key not in preset_groups:
            assignments.append(Assignment(key, text))
            continue
        _parse_with_hydra(key, text)  # rejects a sweep such as model=sage,gat
        preset_choices.append(f"{key}={text}")
    return preset_choices, assignments


def list_command_line_keys(overrides: Sequence[str]) -> list[str]:
    """Return the keys that `overrides` assign a value to. A choice of preset, such as model=gat, is not one."""
    _, assignments = split_overrides(overrides)
    return [assignment.key for assignment in assignments]


def parse_value(key: str, text: str, annotation: Any) -> Any:
    """Return the value of the override `key`=`text`, for a setting with the type `annotation`.

    An unquoted string is taken as typed. Hydra would read `00123` as a number, and reject `zürich (1).csv`.
    """
    if _is_quoted(text):
        return _parse_with_hydra(key, text)
    if key in STRING_LIST_KEYS:
        value = _parse_string_list(key, text)
    elif _is_string(key, text, annotation):
        value = text
    else:
        return _parse_with_hydra(key, text)
    if any(fnmatchcase(key, pattern) for pattern in LITERAL_KEY_PATTERNS):
        return escape_interpolations(value)
    return value


def assign_value(values: dict[str, Any], key: str, value: Any) -> None:
    """Set the dotted `key` in the nested dict `values`. A dict is merged into the dict that is already there."""
    *parent_names, name = key.split(".")
    section = values
    for parent_name in parent_names:
        section[parent_name] = section.get(parent_name) or {}
        section = section[parent_name]
        if not isinstance(section, dict):
            raise InputError(f"{key} cannot be set, because {parent_name} is a single value. Set only one of them.")
    section[name] = _merge_values(section.get(name), value)


def _merge_values(old_value: Any, new_value: Any) -> Any:
    if not (isinstance(old_value, dict) and isinstance(new_value, dict)):
        return new_value
    return old_value | {name: _merge_values(old_value.get(name), value) for name, value in new_value.items()}


def _is_quoted(text: str) -> bool:
    return len(text) > 1 and text[0] in "'\"" and text[-1] == text[0]


def _is_string(key: str, text: str, annotation: Any) -> bool:
    if annotation == str | None:
        return text != "null" or key == "id"  # a node may have the id "null"
    return annotation is str or key.startswith("params.")


def _parse_string_list(key: str, text: str) -> Any:
    import yaml

    try:
        return yaml.load(text, yaml.BaseLoader)  # BaseLoader reads every scalar as a string
    except yaml.YAMLError:
        raise InputError(f"Cannot parse {key}={text}. Write a list as [a,b] or ['a, b'].") from None


def _parse_with_hydra(key: str, text: str) -> Any:
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    try:
        [override] = OverridesParser.create().parse_overrides([f"{key}={text}"])
    except HydraException:
        raise InputError(f"Cannot parse {key}={text}. Write a list as [a,b], and quote text as in ['a b'].") from None
    if override.is_sweep_override():
        raise InputError(
            f"{key}={text} has several values. Write a list as [a,b]. "
            "To sweep the seed, features, model, train or experiment, use `train -m`."
        )
    return override.value()
