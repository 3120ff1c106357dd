"""The text of `--help`, which is also the reference in docs/configuration.md."""

import json
from dataclasses import MISSING, Field
from importlib import import_module
from typing import Any

from graphsage_dist.cli.accepted_keys import COMMANDS_BY_KEY
from graphsage_dist.cli.handlers import COMMANDS
from graphsage_dist.config import Config
from graphsage_dist.config.compose import QueryOptions, SearchOptions, iter_leaf_fields, list_presets

LOADER_CLASS_BY_PRESET = {"table": "Table", "nvidia": "NvidiaFolder", "synthetic": "SyntheticBank"}


def build_reference() -> str:
    """Return the list of commands, presets and settings, each setting with its default and its help."""
    lines = ["commands:"]
    lines += [f"  {name:10}{command.help}" for name, command in COMMANDS.items()]
    lines += ["", "presets:"]
    lines += [f"  {group}={'|'.join(names)}" for group, names in list_presets().items()]

    fields_by_title = {
        "settings": [
            *iter_leaf_fields(Config),
            *iter_leaf_fields(SearchOptions, "search."),
            *iter_leaf_fields(QueryOptions),
        ]
    }
    for preset, class_name in LOADER_CLASS_BY_PRESET.items():
        loader_class = getattr(import_module(f"graphsage_dist.loaders.{preset}"), class_name)
        fields_by_title[f"settings of data={preset}"] = list(iter_leaf_fields(loader_class, "data."))
    for title, fields in fields_by_title.items():
        lines += ["", f"{title}:"]
        lines += [_format_setting(key, field) for key, field in fields]

    lines += ["", "settings that only some commands accept (the first match applies):"]
    lines += [f"  {pattern:20}{', '.join(commands)}" for pattern, commands in COMMANDS_BY_KEY.items()]
    return "\n".join(lines)


def _format_setting(key: str, field: Field[Any]) -> str:
    default = {} if field.default is MISSING else field.default  # only dictionaries have a default factory
    default_text = json.dumps(default, separators=(",", ":")).strip('"')
    assignment = f"{key}={default_text}"
    return f"  {assignment:39} {field.metadata['help']}"
