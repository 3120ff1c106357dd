"""Which keys each command accepts on the command line. A key from a preset is valid on every command."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import asdict
from fnmatch import fnmatchcase

from graphsage_dist.config import Config, FeaturesConfig, ModelConfig
from graphsage_dist.config.compose import Settings, list_command_line_keys
from graphsage_dist.config.given_keys import iter_leaf_values
from graphsage_dist.errors import InputError
from graphsage_dist.source import has_input
from graphsage_dist.utils.logging import log
from graphsage_dist.workspace.layout import Workspace
from graphsage_dist.workspace.run import Run

SNAPSHOT_READERS = ("train", "embed", "fraud", "export", "features")
VERSION_BUILDERS = ("refresh", "backfill")
BRAND_QUERIES = ("brands", "analogy", "direction")
FRAUD_COLUMN_KEYS = ("fraud.label", "fraud.known", "fraud.baseline", "fraud.alert_columns")
# With these arguments, `drift` and `inspect` accept different keys, so they are treated as separate commands.
NODE_DRIFT = "drift id=ID"
GRAPH_INSPECTION = "inspect neo4j.uri=URI"

# The keys that select data or results, each with the commands that use it. The first matching pattern applies.
# Any other key describes the environment or tunes a model, and is accepted by every command.
COMMANDS_BY_KEY: dict[str, tuple[str, ...]] = {
    "data.*": ("run", "ingest", "snapshot", *SNAPSHOT_READERS, *VERSION_BUILDERS, "score", "inspect", "unload"),
    "snapshot.columns": ("run", "snapshot", *SNAPSHOT_READERS, *VERSION_BUILDERS, GRAPH_INSPECTION),
    "snapshot.*": ("run", "snapshot", *SNAPSHOT_READERS, GRAPH_INSPECTION),
    "run": ("embed", "publish", "report", "repeat", "drift", NODE_DRIFT, "similar", *BRAND_QUERIES),
    **dict.fromkeys(("train.previous", "train.warm"), ("run", "train", "backfill", "fraud")),
    "search.*": ("run", "train"),
    "export.*": ("export",),
    **dict.fromkeys(FRAUD_COLUMN_KEYS, ("run", "snapshot", *VERSION_BUILDERS, "fraud")),
    **dict.fromkeys(("fraud.*_days", "fraud.train_from", "fraud.test_*"), ("fraud",)),
    **dict.fromkeys(("fraud.alert_share", "fraud.alert_known", "fraud.live"), ("fraud",)),
    **dict.fromkeys(("fraud.unlabelled", "fraud.trusted", "fraud.folds", "fraud.model"), ("fraud",)),
    "fraud.property": ("fraud", "promote"),
    **dict.fromkeys(("refresh.model", "refresh.window", "refresh.retire"), VERSION_BUILDERS),
    **dict.fromkeys(("refresh.every", "refresh.end"), VERSION_BUILDERS),
    "refresh.start": ("backfill",),
    "refresh.force": ("refresh",),
    "drift.versions": ("drift", NODE_DRIFT),
    "drift.between": (NODE_DRIFT,),
    "drift.*": ("drift",),
    "id": ("similar", "brands", NODE_DRIFT, "explain", "erase"),
    "type": ("similar", *BRAND_QUERIES, NODE_DRIFT, "explain", "erase"),
    "top": ("similar", "brands", "analogy", NODE_DRIFT),
    "among": ("similar",),
    "brand": BRAND_QUERIES,
    "names": ("analogy",),
    "pairs": ("direction",),
    "params*": ("cypher",),
    "load": ("unload",),
    "keep": ("prune",),
    "output": ("features", "score", "explain"),
    "study": ("promote",),
}
# These commands use a trained model, so its settings cannot be changed on their command line.
SELECTED_RUN_READERS = ("embed", "publish", "report", "repeat")
LIVE_RUN_READERS = ("similar", *BRAND_QUERIES, "serve")
VERSION_READERS = ("drift", NODE_DRIFT)
MODEL_KEYS = ("seed", "features.*", "model.*")


def is_graph_inspection(settings: Settings) -> bool:
    """Return whether `inspect` should describe the graph at `neo4j.uri`, because no file is given."""
    return bool(settings.config.neo4j.uri) and not has_input(settings.source)


def check_command_line(command: str, settings: Settings, overrides: list[str]) -> None:
    """Raise InputError for a key in `overrides` that would have no effect on `command`."""
    keys = list_command_line_keys(overrides)
    if command == "drift" and settings.options.id is not None:
        command = NODE_DRIFT
    elif command == "inspect" and is_graph_inspection(settings):
        command = GRAPH_INSPECTION
    check_command_keys(command, keys)
    if command == "features" and "features.attributes" in keys:
        raise InputError(
            "`features` does not use features.attributes. Remove it, and join your attributes on id and type."
        )
    data_keys = [key for key in keys if key.startswith("data.")]
    if data_keys and not has_input(settings.source):
        raise InputError(f"`{command}` cannot use {data_keys[0]} without a file. Add data.path=FILE, or remove it.")
    check_model_keys(command, keys, settings.config)


def get_accepting_commands(key: str) -> tuple[str, ...] | None:
    """Return the commands that accept `key`, or None if all do."""
    return next((commands for pattern, commands in COMMANDS_BY_KEY.items() if fnmatchcase(key, pattern)), None)


def check_command_keys(command: str, keys: Iterable[str]) -> None:
    """Raise InputError for a command-line key that `command` would ignore. The message never contains a value."""
    for key in keys:
        commands = get_accepting_commands(key)
        if commands is not None and command not in commands:
            is_window_key = command in VERSION_BUILDERS and key.startswith("snapshot.")
            advice = "Use refresh.end or refresh.window." if is_window_key else "Remove it."
            raise InputError(f"`{command}` does not use {key}, which applies to: {', '.join(commands)}. {advice}")


def check_model_keys(command: str, keys: Collection[str], config: Config) -> None:
    """Raise InputError if a command-line key contradicts the trained model that `command` reads."""
    if command == "repeat" and (training_keys := [key for key in keys if key.startswith("train.")]):
        log.warning("`repeat` uses the run's own settings, not %s.", ", ".join(training_keys))
    model_keys = [key for key in keys if any(fnmatchcase(key, pattern) for pattern in MODEL_KEYS)]
    run = _find_run(command, config) if model_keys else None
    if not run:
        return
    stored_values = _flatten_model_settings(
        run.read_config()["seed"], run.read_features_config(), run.read_model_config()
    )
    given_values = _flatten_model_settings(config.seed, config.features, config.model)
    for key in model_keys:
        for leaf_key, value in given_values.items():
            if f"{leaf_key}.".startswith(f"{key}.") and stored_values.get(leaf_key) != value:
                raise InputError(
                    f"`{command}` cannot change {key}: run {run.name} was trained with "
                    f"{leaf_key}={stored_values.get(leaf_key)}. Remove it, or give it to `train`."
                )


def _flatten_model_settings(seed: int, features: FeaturesConfig, model: ModelConfig) -> dict[str, object]:
    leaves = iter_leaf_values({"seed": seed, "features": asdict(features), "model": asdict(model)})
    return {key: list(value) if isinstance(value, tuple) else value for key, value in leaves}


def _find_run(command: str, config: Config) -> Run | None:
    """Return the run that `command` reads, or None if it reads none or the run is missing."""
    if command not in (*SELECTED_RUN_READERS, *LIVE_RUN_READERS, *VERSION_READERS):
        return None
    with suppress(InputError):
        workspace = Workspace.from_config(config)
        if command in SELECTED_RUN_READERS or (config.run != "latest" and command != "serve"):
            return workspace.get_run(config.run)
        return workspace.get_linked_run(workspace.version_link if command in VERSION_READERS else workspace.live_link)
    return None
