"""Select the training settings of a version (a run that `refresh` or `backfill` creates), and its training mode."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from graphsage_dist.config import Config, TrainConfig, from_json
from graphsage_dist.config.given_keys import get_given_keys
from graphsage_dist.errors import InputError
from graphsage_dist.graph.snapshot import Snapshot
from graphsage_dist.inference.registry import read_model
from graphsage_dist.utils.logging import log
from graphsage_dist.workspace.layout import Workspace
from graphsage_dist.workspace.run import Run, RunFile, RunStage

WARM_OVERRIDES = ("lr", "max_steps", "validation_share")  # the `train` keys that a warm start replaces
WARM_SETTINGS = ("previous", "warm", *WARM_OVERRIDES)
SCRATCH_SETTINGS_KEY = "scratch_train"  # in a version's config.json: the values that WARM_OVERRIDES replace
# A warm start keeps the feature scaler, which would clip the aggregates of a window that has grown by more than this.
MAX_WARM_GROWTH_FACTOR = 3


class TrainingPlan(NamedTuple):
    config: Config
    previous_run: Run | None  # the run whose embedding space the version shares, or None for a new space
    mode: Literal["frozen", "warm", "scratch"]  # reuse the previous model, continue its training, or train a new one


def inherit_config(config: Config, workspace: Workspace, previous_run: Run | None) -> Config:
    """Return `config` with the previous run's value for each key that the user did not set.

    A given `features` or `model` key that differs from the previous run's needs refresh.model=scratch.
    """
    if not previous_run:
        return config
    record = previous_run.read_config()
    given_keys = get_given_keys(config)
    stored_sections = {
        "features": previous_run.read_features_config(),
        "model": previous_run.read_model_config(),
        "train": _read_scratch_settings(workspace, record),
    }
    sections: dict[str, Any] = {}
    for section_name, stored_section in stored_sections.items():
        changes = _get_changed_values(config, section_name, stored_section, given_keys)
        if changes and section_name != "train" and config.refresh.model != "scratch":
            name = min(changes)
            raise InputError(
                f"Run {previous_run.name} has other {section_name} settings: its {section_name}.{name} is "
                f"{getattr(stored_section, name)}, not {changes[name]}. Add refresh.model=scratch."
            )
        sections[section_name] = replace(stored_section, **changes)
    sections["model"].check_convolution_is_trusted(config.model)
    stored_durations = record.get("refresh", {})
    durations = {name: getattr(config.refresh, name) or duration for name, duration in stored_durations.items()}
    return replace(config, refresh=replace(config.refresh, **durations), **sections)


def get_inheritable_settings(config: Config) -> dict[str, Any]:
    """Return the entries that a version adds to its config.json, so that the next version can inherit them."""
    return {
        "refresh": config.refresh.durations,
        "given_keys": sorted(config.given_keys),
        SCRATCH_SETTINGS_KEY: {name: getattr(config.train, name) for name in WARM_OVERRIDES},
    }


def plan_training(
    config: Config, snapshot: Snapshot, previous_run: Run | None, fitted_transaction_count: int
) -> TrainingPlan:
    """Return a plan with the mode `refresh.model`, or with "scratch" if the previous model cannot be reused.

    `fitted_transaction_count` is the number of transactions on which the model was last trained from scratch.
    """
    if not previous_run:
        return TrainingPlan(config, None, "scratch")
    model = read_model(previous_run.directory)
    if model.config.method != config.model.method or model.config.dimensions != config.model.dimensions:
        log.warning(
            "  the model is of another method or size than that of %s, so a new series begins", previous_run.name
        )
        return TrainingPlan(config, None, "scratch")

    mode = config.refresh.model
    new_edge_types = set(snapshot.schema.edge_types) - set(model.schema.edge_types)
    if mode != "scratch" and new_edge_types:
        log.warning("  the model never saw the edge type %s, so it is trained from scratch", min(new_edge_types))
        mode = "scratch"
    if mode == "warm" and snapshot.size.transactions > MAX_WARM_GROWTH_FACTOR * fitted_transaction_count:
        log.warning(
            "  the window has over %d times the model's first transactions, so it is trained from scratch",
            MAX_WARM_GROWTH_FACTOR,
        )
        mode = "scratch"

    train = replace(config.train, previous=previous_run.name, warm=mode == "warm")
    if train.warm:
        # Validation would hold out the newest period, which is the one that a warm start has to learn.
        train = replace(train, lr=config.refresh.lr, max_steps=config.refresh.steps, validation_share=0)
    return TrainingPlan(replace(config, train=train), previous_run, mode)


def _get_changed_values(
    config: Config, section_name: str, stored_section: Any, given_keys: frozenset[str]
) -> dict[str, Any]:
    """Return the given fields of one section whose values differ from those of `stored_section`."""
    given_names = {key.split(".")[1] for key in given_keys if key.startswith(f"{section_name}.")}
    given_values = {name: getattr(getattr(config, section_name), name) for name in given_names}
    return {name: value for name, value in given_values.items() if value != getattr(stored_section, name)}


def _read_scratch_settings(workspace: Workspace, record: dict[str, Any]) -> TrainConfig:
    """Return the `train` settings of the run with the config.json `record`, without the overrides of a warm start.

    If a warm run's record lacks SCRATCH_SETTINGS_KEY, follow `train.previous`. If that run is gone, use the defaults.
    """
    settings = {name: value for name, value in record["train"].items() if name not in WARM_SETTINGS}
    while record["train"].get("warm") and SCRATCH_SETTINGS_KEY not in record:
        parent_directory = workspace.get_storage_directory(workspace.runs / Path(record["train"]["previous"]).name)
        if not RunStage.STARTED.is_recorded_in(parent_directory.list_files(recursive=False)):
            return from_json(TrainConfig, settings)
        record = parent_directory.read_json(RunFile.CONFIG)
    scratch_settings = record.get(SCRATCH_SETTINGS_KEY, record["train"])
    settings |= {name: scratch_settings[name] for name in WARM_OVERRIDES}
    return from_json(TrainConfig, settings)
