"""The schema of the settings: which keys exist, and the structured config that declares them to Hydra."""

import difflib
from dataclasses import Field, field, make_dataclass
from typing import Any, get_args, get_origin

from graphsage_dist.config.command_options import QueryOptions, SearchOptions
from graphsage_dist.config.fields import is_section_class, iter_leaf_fields, list_setting_fields
from graphsage_dist.config.interpolation import escape_interpolations
from graphsage_dist.config.root import Config
from graphsage_dist.errors import InputError

LOADER_KEY = "data._target_"


class SettingsSchema:
    """The settings of `Config`, `QueryOptions` and `SearchOptions`, and those of one loader class under `data`."""

    def __init__(self, loader_class: type) -> None:
        self._loader_class = loader_class
        settings = [
            *iter_leaf_fields(Config),
            *iter_leaf_fields(QueryOptions),
            *iter_leaf_fields(SearchOptions, "search."),
            *iter_leaf_fields(loader_class, "data."),
        ]
        self._annotations: dict[str, Any] = {key: setting_field.type for key, setting_field in settings}
        self._annotations[LOADER_KEY] = str
        self.section_keys = {key.rpartition(".")[0] for key in self._annotations if "." in key}

    def build_structured_config(self) -> type:
        """Return a dataclass with every key and its default, for Hydra's ConfigStore."""
        data_class = _build_node_class(self._loader_class, ("_target_", Any, field(default=None)))
        return _build_node_class(
            Config,
            *map(_declare_field, list_setting_fields(QueryOptions)),
            ("search", *_declare_section(_build_node_class(SearchOptions))),
            ("data", *_declare_section(data_class)),
        )

    def get_annotation(self, key: str) -> Any:
        """Return the type annotation of the setting with the dotted `key`. Raise InputError if there is none."""
        annotations = self._annotations | self._get_entry_annotations(key)
        if key not in annotations:
            raise self.build_unknown_key_error(key)
        return annotations[key]

    def build_unknown_key_error(self, key: str) -> InputError:
        """Return an error that suggests the keys closest to `key`. It omits the value, which may be a password."""
        setting_keys = list(self._annotations | self._get_entry_annotations(key))
        section_key, _, name = key.rpartition(".")
        initials = "".join(word[:1] for word in name.split("_"))
        abbreviated_key = f"{section_key}.{initials}"  # train.learning_rate becomes train.lr
        if abbreviated_key in setting_keys:
            suggestions = [abbreviated_key]
        else:
            candidates = [*setting_keys, *sorted(self.section_keys - {key}), "experiment"]
            suggestions = difflib.get_close_matches(key, candidates, n=2)
        suggestions += [setting_key for setting_key in setting_keys if setting_key.endswith(f".{key}")]
        if not suggestions:
            return InputError(f"There is no setting {key}. Run --help to list the settings.")
        return InputError(f"There is no setting {key}. Did you mean {' or '.join(dict.fromkeys(suggestions))}?")

    def _get_entry_annotations(self, key: str) -> dict[str, Any]:
        """Return the annotations in the dict entry that contains `key`, such as the entry data.tables.cards."""
        for dict_key, annotation in self._annotations.items():
            if get_origin(annotation) is not dict or not key.startswith(f"{dict_key}."):
                continue
            _, entry_type = get_args(annotation)
            if entry_type is Any:
                return {key: Any}
            entry_name = key.removeprefix(f"{dict_key}.").partition(".")[0]
            entry_key = f"{dict_key}.{entry_name}"
            annotations = {entry_key: entry_type}
            if is_section_class(entry_type):
                for nested_key, setting_field in iter_leaf_fields(entry_type, f"{entry_key}."):
                    annotations[nested_key] = setting_field.type
            return annotations
        return {}


def _build_node_class(section_class: type, *extra_fields: Any) -> type:
    """Return a mutable dataclass with the keys and defaults of `section_class`.

    OmegaConf cannot use `section_class` itself: it makes a frozen dataclass read-only, and rejects Literal, frozenset
    and nested tuples.
    """
    declarations = [_declare_field(setting_field) for setting_field in list_setting_fields(section_class)]
    return make_dataclass(section_class.__name__, [*declarations, *extra_fields], repr=False, eq=False)


def _declare_section(node_class: type) -> tuple[type, Any]:
    return node_class, field(default_factory=node_class)


def _declare_field(setting_field: Field[Any]) -> tuple[str, Any, Any]:
    """Return the name, annotation and field that represent a setting in the structured config.

    Single values are annotated as Any and validated afterwards. OmegaConf's own conversions would reject 1e3 as an
    integer, and accept 7 as true.
    """
    name, annotation = setting_field.name, setting_field.type
    if is_section_class(annotation):
        return name, *_declare_section(_build_node_class(annotation))
    if get_origin(annotation) is dict:
        _, entry_type = get_args(annotation)
        if is_section_class(entry_type):
            entry_class = _build_node_class(entry_type)
            return name, dict[str, entry_class], field(default_factory=dict)  # type: ignore[valid-type]
        return name, Any, field(default_factory=dict)
    default = setting_field.default
    if not isinstance(default, str | int | float | tuple):
        default = None
    return name, Any, field(default_factory=lambda: escape_interpolations(default))
