"""The `train` command."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from graphsage_dist.commands.capacity import check_capacity
from graphsage_dist.commands.snapshot import select_snapshot
from graphsage_dist.config import Config
from graphsage_dist.config.given_keys import get_given_keys
from graphsage_dist.source import Source
from graphsage_dist.utils.logging import log, log_stage
from graphsage_dist.workspace.layout import Workspace
from graphsage_dist.workspace.run import RunSettings, RunStage
from graphsage_dist.workspace.run_lifecycle import open_or_resume_run

if TYPE_CHECKING:
    from graphsage_dist.graph.snapshot import Snapshot

SUMMARY_METRICS = (
    "steps",
    "auc",
    "auc_uniform",
    "recall_at_100",
    "recall_chance",
    "recall_pairs",
    "candidates",
    "score",
    "edge_types",
)


def train(config: Config, snapshot: str | Source = "latest", *, source: Source | None = None) -> dict[str, Any]:
    """Train a model, or resume an interrupted run, and return the run's name and its validation metrics.

    `snapshot` is a fingerprint or "latest". A `Source`, passed as either `source` or `snapshot`, is ingested first.
    """
    if not isinstance(snapshot, str):
        source = snapshot
        snapshot = "latest"
    workspace = Workspace.from_config(config)
    selection = select_snapshot(config, workspace, snapshot, source)
    return selection.ingest_summary | train_on_snapshot(config, workspace, selection.snapshot)


def train_on_snapshot(
    config: Config, workspace: Workspace, snapshot: Snapshot, part_of: str | None = None
) -> dict[str, Any]:
    """Train on `snapshot`, and return the run's name and metrics. `part_of` names the parent job, such as a sweep."""
    from graphsage_dist.training.train_model import check_training_settings, log_selected_features, train_model

    check_training_settings(config.model, config.cluster)
    _warn_about_unused_inputs(config)
    check_capacity(config, snapshot.size, ["train"])
    workspace.check_storage()
    workspace.upload_directory(snapshot.directory)
    settings = RunSettings.from_config(config)
    given_keys = get_given_keys(config)
    with log_stage("train"), open_or_resume_run(workspace, settings, snapshot.fingerprint, part_of, given_keys) as run:
        if not run.has_completed(RunStage.TRAINED):
            log_selected_features(snapshot, config.features, config.model)
            train_model(snapshot, settings, run, workspace)
    metrics = run.read_metrics()
    _warn_about_low_recall(metrics)
    # A resumed run may have been evaluated by a release that did not compute all of these metrics.
    return {"run": run.name} | {key: metrics.get(key) for key in SUMMARY_METRICS}


def _warn_about_low_recall(metrics: dict[str, Any]) -> None:
    from graphsage_dist.models.retrieval import describe_recall, is_recall_at_chance

    if is_recall_at_chance(metrics):
        log.warning(
            "%s, which is no better than chance: a node's nearest neighbours do not predict its new counterparties. "
            "Raise train.max_steps, or compare settings in a sweep.",
            describe_recall(metrics),
        )


def _warn_about_unused_inputs(config: Config) -> None:
    if config.model.method == "sage" and config.model.brand:
        log.warning("model.brand applies only to model=deeptrax, so GraphSAGE does not use it.")
    if config.model.method == "deeptrax" and (config.features.attributes or config.features.transactions):
        log.warning("model=deeptrax does not use features.attributes or features.transactions.")
