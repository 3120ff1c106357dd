"""Escape and resolve OmegaConf's ${...} interpolations, and keep them from reading secrets."""

import re
from typing import Any

from graphsage_dist.config.given_keys import iter_leaf_values
from graphsage_dist.errors import InputError

SECRET_VARIABLES = (
    "NEO4J_PASSWORD",
    "GRAPHSAGE_TOKEN",
    "RAY_AUTH_TOKEN",
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
)
ENVIRONMENT_REFERENCE = re.compile(r"""\$\{\s*oc\.env\s*:\s*['"]?([\w.-]+)""")
COMPUTED_ENVIRONMENT_REFERENCE = re.compile(r"""\$\{\s*oc\.env\s*:\s*['"]?[\w.-]*\$\{""")
INTERPOLATION_START = re.compile(r"(?P<backslashes>\\*)\$\{")


def has_interpolation(value: Any) -> bool:
    """Return whether any string in `value`, at any depth, contains "${"."""
    return "${" in repr(value)


def escape_interpolations(value: Any) -> Any:
    """Return `value` with each "${" in its strings escaped, so that resolving it gives `value` again."""
    if isinstance(value, list | tuple):
        return [escape_interpolations(item) for item in value]
    if isinstance(value, str):
        # OmegaConf reads two backslashes before "${" as one.
        return INTERPOLATION_START.sub(r"\g<backslashes>\g<backslashes>\\${", value)
    return value


def resolve_interpolations(values: dict[str, Any], composed_config: Any) -> dict[str, Any]:
    """Return the nested dict `values` with its interpolations resolved.

    `composed_config` is a DictConfig that contains `values`, and the defaults to which they may refer.
    """
    if not has_interpolation(values):
        return values
    password_variable = None
    if "neo4j" in composed_config:
        password_variable = _resolve_value(composed_config.neo4j, "password_env", "neo4j.password_env")
    _check_no_secrets(values, {*SECRET_VARIABLES, str(password_variable)})
    return _resolve_section(values, composed_config, "")


def build_interpolation_error(key: str, error: Exception) -> InputError:
    """Return the InputError for OmegaConf's `error` about the interpolation in the setting `key`."""
    cause = str(error).splitlines()[0].rstrip(".")
    return InputError(
        f"Cannot resolve the interpolation in {key}: {cause}. Correct it, or write \\${{ for a literal ${{."
    )


def _check_no_secrets(values: dict[str, Any], secret_variables: set[str]) -> None:
    for key, value in iter_leaf_values(values):
        if COMPUTED_ENVIRONMENT_REFERENCE.search(str(value)):
            raise InputError(
                f"{key} reads a variable whose name is itself an interpolation, so it could read a secret. "
                "Write the variable's name literally, as in ${oc.env:HOME}."
            )
        referenced_secrets = secret_variables.intersection(ENVIRONMENT_REFERENCE.findall(str(value)))
        if referenced_secrets:
            raise InputError(
                f"{key} reads the variable {min(referenced_secrets)}, which holds a secret. Settings are logged and "
                "saved, so remove that interpolation. The variable is read directly where it is needed."
            )


def _resolve_section(values: dict[str, Any], node: Any, prefix: str) -> dict[str, Any]:
    resolved_values = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        if not has_interpolation(value):
            # Reading it from `node` would turn the text "???" into OmegaConf's missing value.
            resolved_values[name] = value
        elif isinstance(value, dict):
            resolved_values[name] = _resolve_section(value, node[name], f"{key}.")
        else:
            resolved_values[name] = _resolve_value(node, name, key)
    return resolved_values


def _resolve_value(node: Any, name: str, key: str) -> Any:
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        value = node[name]
        if OmegaConf.is_config(value):
            return OmegaConf.to_container(value, resolve=True)
    except OmegaConfBaseException as error:
        raise build_interpolation_error(key, error) from None
    return value
