"""List the presets in conf/, and compose them with Hydra."""

import threading
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from graphsage_dist.config.schema import SettingsSchema
from graphsage_dist.errors import InputError

PRESET_PACKAGE = "graphsage_dist.conf"
# conf/config.yaml reserves the first entry of its defaults list for this ConfigStore group.
SCHEMA_GROUP = "graphsage_dist_schema"
# Hydra and its ConfigStore have one global state for all threads.
_hydra_lock = threading.RLock()


def list_presets() -> dict[str, list[str]]:
    """Return the names of the built-in presets by group, both in alphabetical order."""
    names_by_group = {}
    for directory in files(PRESET_PACKAGE).iterdir():
        if directory.is_dir() and not directory.name.startswith("_"):
            names_by_group[directory.name] = sorted(Path(file.name).stem for file in directory.iterdir())
    return dict(sorted(names_by_group.items()))


def read_preset_values(preset_choices: Sequence[str], config_dir: str | None) -> dict[str, Any]:
    """Return only the values that the presets set, as a nested dict with unresolved interpolations.

    `preset_choices` are GROUP=NAME. The values are not validated, because the schema depends on the loader they name.
    """
    from omegaconf import OmegaConf

    values: Any = OmegaConf.to_container(_run_hydra(preset_choices, config_dir))
    return values


def compose_with_schema(preset_choices: Sequence[str], config_dir: str | None, schema: SettingsSchema) -> Any:
    """Return a DictConfig of the presets over the defaults. Raise InputError for a key that `schema` does not have."""
    from hydra.core.config_store import ConfigStore
    from omegaconf import OmegaConf

    with _hydra_lock:
        ConfigStore.instance().store("settings", schema.build_structured_config(), SCHEMA_GROUP, package="_global_")
        composed_config = _run_hydra([f"{SCHEMA_GROUP}=settings", *preset_choices], config_dir)
    # Hydra's struct flag would forbid new entries in dict settings. Without it, the schema still rejects unknown keys.
    OmegaConf.set_struct(composed_config, None)
    return composed_config


def _run_hydra(overrides: Sequence[str], config_dir: str | None) -> Any:
    """Return the DictConfig that Hydra composes, and translate its exceptions to InputError."""
    import hydra
    from hydra.errors import HydraException, MissingConfigException, OverrideParseException
    from omegaconf.errors import OmegaConfBaseException
    from yaml import YAMLError

    if config_dir:
        if not Path(config_dir).is_dir():
            raise InputError(f"--config-dir {config_dir} is not a directory. Name the directory of your presets.")
        overrides = [f"hydra.searchpath=['file://{Path(config_dir).resolve()}']", *overrides]
    try:
        with _hydra_lock, hydra.initialize_config_module(PRESET_PACKAGE, version_base="1.3"):
            return hydra.compose("config", list(overrides))
    except MissingConfigException as error:
        advice = f"Choose from {error.options}"
        if not config_dir:
            advice += ", or add --config-dir for your own presets"
        raise InputError(f"There is no preset {error.missing_cfg_file}. {advice}.") from None
    except OverrideParseException as error:
        raise InputError(f"Cannot parse {error.override}. Choose a preset as GROUP=NAME.") from None
    except (HydraException, OmegaConfBaseException, YAMLError, ValueError) as error:
        raise InputError(f"Hydra cannot compose the presets. Correct this error: {error}") from None
