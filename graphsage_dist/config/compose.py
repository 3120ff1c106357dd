"""Build validated settings from the presets and a command line. No DictConfig leaves this package."""

from collections.abc import Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any, NamedTuple

from graphsage_dist.config.command_options import QueryOptions, SearchOptions
from graphsage_dist.config.fields import iter_leaf_fields
from graphsage_dist.config.given_keys import iter_leaf_values
from graphsage_dist.config.interpolation import build_interpolation_error, has_interpolation, resolve_interpolations
from graphsage_dist.config.overrides import assign_value, list_command_line_keys, parse_value, split_overrides
from graphsage_dist.config.preset_loading import compose_with_schema, list_presets, read_preset_values
from graphsage_dist.config.root import Config
from graphsage_dist.config.schema import LOADER_KEY, SettingsSchema
from graphsage_dist.errors import InputError

__all__ = [
    "QueryOptions",
    "SearchOptions",
    "Settings",
    "compose_settings",
    "iter_leaf_fields",
    "list_command_line_keys",
    "list_presets",
]

# A default preset is empty. Choosing it explicitly still counts as giving the keys that its group's other presets set.
DEFAULT_PRESET_KEYS = {
    "features=default": ("features.sketch_width", "model.behaviour_dimensions"),
    "model=sage": ("model.method", "model.conv"),
    "train=default": ("train.max_steps", "train.validate_every"),
}


class Settings(NamedTuple):
    """Everything that a command line specifies, apart from the command."""

    config: Config
    options: QueryOptions
    source: Any  # a `Source`: an instance of the loader class that `data._target_` names
    search: SearchOptions


def compose_settings(overrides: Sequence[str], config_dir: str | None = None, swept: Sequence[str] = ()) -> Settings:
    """Return the settings that result from the defaults, the presets and `overrides`, in rising precedence.

    Each override is KEY=VALUE or GROUP=PRESET. `config_dir` holds the user's own presets, laid out like conf/.
    The keys in `swept` get their values later, and are only checked to exist.
    """
    preset_choices, assignments = split_overrides(overrides)
    given_values = read_preset_values(preset_choices, config_dir)
    loader_class = _import_loader_class(dict(assignments).get(LOADER_KEY) or given_values["data"]["_target_"])
    schema = SettingsSchema(loader_class)
    try:
        composed_config = compose_with_schema(preset_choices, config_dir, schema)
    except InputError:
        _check_each_value(given_values, schema)  # Hydra's own message may omit the key, and show a secret value
        raise

    for key in swept:
        if key not in list_presets():
            schema.get_annotation(key)
    for key, text in assignments:
        value = parse_value(key, text, schema.get_annotation(key))
        assign_value(given_values, key, value)
        _merge_value(composed_config, key, value, schema)

    unresolved_values = dict(iter_leaf_values(given_values))
    values = resolve_interpolations(given_values, composed_config)
    value_keys = [key for key, _ in iter_leaf_values(values)]
    for key in value_keys:
        if key not in unresolved_values:  # an interpolation of a dict adds keys that Hydra has not checked
            schema.get_annotation(key)

    source = _build_section(loader_class, values["data"], "data.", unresolved_values)
    if hasattr(source, "mark_preset_values"):  # a custom loader need not implement it
        source = source.mark_preset_values([key for key, _ in assignments])
    search = _build_section(SearchOptions, values.get("search", {}), "search.", unresolved_values)
    config = _build_section(Config, values, "", unresolved_values)
    options = _build_section(QueryOptions, values, "", unresolved_values)
    config = replace(config, given_keys=_collect_given_keys(value_keys, preset_choices, schema))
    return Settings(config, options, source, search)


def _import_loader_class(target: str) -> type:
    """Return the dataclass with the import path `target`, which may be an interpolation."""
    from hydra.utils import get_class
    from omegaconf import OmegaConf
    from omegaconf.errors import GrammarParseError

    values = {LOADER_KEY: target}
    try:
        import_path = resolve_interpolations(values, OmegaConf.create(values))[LOADER_KEY]
    except GrammarParseError as error:
        raise build_interpolation_error(LOADER_KEY, error) from None
    try:
        loader_class = get_class(import_path)
    except (ImportError, ValueError):
        raise InputError(
            f"{LOADER_KEY}={import_path} names no class that can be imported. Give an installed class as MODULE.CLASS."
        ) from None
    if not is_dataclass(loader_class):
        raise InputError(f"{LOADER_KEY}={import_path} must be a dataclass, whose fields are its settings.")
    return loader_class


def _check_each_value(values: dict[str, Any], schema: SettingsSchema) -> None:
    """Raise an InputError that names the first key in the nested dict `values` that does not match `schema`."""
    from omegaconf import OmegaConf

    default_config = OmegaConf.structured(schema.build_structured_config())
    for key, value in iter_leaf_values(values):
        _merge_value(default_config, key, value, schema)


def _merge_value(composed_config: Any, key: str, value: Any, schema: SettingsSchema) -> None:
    """Set `key` in the DictConfig `composed_config`, whose schema rejects unknown keys at any depth."""
    from omegaconf.errors import ConfigKeyError, GrammarParseError, OmegaConfBaseException

    nested_value: dict[str, Any] = {}
    assign_value(nested_value, key, value)
    try:
        composed_config.merge_with(nested_value)
    except ConfigKeyError as error:
        raise schema.build_unknown_key_error(str(error.full_key)) from None
    except GrammarParseError as error:
        raise build_interpolation_error(key, error) from None
    except OmegaConfBaseException:
        raise InputError(
            f"{key} cannot take a value of type {type(value).__name__}. Run --help to see the settings and defaults."
        ) from None


def _build_section(section_class: type, values: dict[str, Any], prefix: str, unresolved_values: dict[str, Any]) -> Any:
    """Return an instance of `section_class`, with `values` converted to the annotated types of its fields.

    `prefix` starts the keys in error messages. `unresolved_values` has the given values by dotted key.
    """
    from pydantic import TypeAdapter, ValidationError

    try:
        return TypeAdapter(section_class).validate_python(values)
    except ValidationError as error:
        first_error = error.errors()[0]
    key = prefix + ".".join(name for name in first_error["loc"] if isinstance(name, str))
    if first_error["type"] == "missing":
        raise InputError(f"{key} has no default. Add {key}=VALUE.")
    value = first_error["input"]
    if has_interpolation(unresolved_values.get(key)):
        value = unresolved_values[key]  # the resolved value may be a secret from an environment variable
    requirement = first_error["msg"].replace("Input should", "It must").partition(", unable to")[0]
    if first_error["type"] == "tuple_type":
        requirement = "It must be a list such as [a,b]"
    raise InputError(f"{key} has the invalid value {value!r}. {requirement}.")


def _collect_given_keys(
    value_keys: Sequence[str], preset_choices: Sequence[str], schema: SettingsSchema
) -> frozenset[str]:
    """Return the given keys: the dotted keys of `Config` and of `data` that a preset or the command line sets."""
    root_names = {"data", *(config_field.name for config_field in fields(Config))}
    given_keys = {key for key in value_keys if key.partition(".")[0] in root_names}
    for preset_choice in preset_choices:
        given_keys.update(DEFAULT_PRESET_KEYS.get(preset_choice, ()))
    # An empty preset leaves an empty dict at its section's key.
    return frozenset(given_keys - schema.section_keys - {LOADER_KEY})
