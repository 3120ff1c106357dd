"""The `embed` command."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from graphsage_dist.commands.snapshot import load_snapshot, select_snapshot
from graphsage_dist.config import Config
from graphsage_dist.errors import InputError
from graphsage_dist.source import Source
from graphsage_dist.utils.locks import DirectoryLease
from graphsage_dist.utils.logging import log_stage
from graphsage_dist.workspace.layout import Workspace
from graphsage_dist.workspace.run import Run, RunFile, RunStage, is_part_of_refresh, is_part_of_sweep
from graphsage_dist.workspace.run_lifecycle import open_embedding_output

if TYPE_CHECKING:
    from graphsage_dist.graph.snapshot import Snapshot


def embed(config: Config, snapshot: str | Source = "latest", *, source: Source | None = None) -> dict[str, Any]:
    """Embed every node of a snapshot with the model of `config.run`, and return the run, node count and file path.

    `snapshot` is a snapshot's fingerprint. A source, given as `source` or as `snapshot`, is ingested first.
    """
    if not isinstance(snapshot, str):
        source = snapshot
        snapshot = "latest"
    workspace = Workspace.from_config(config)
    trained_run = workspace.get_trained_run(config.run)
    # A new snapshot must have the columns that the model reads.
    snapshot_config = replace(
        config,
        features=trained_run.read_features_config(),
        model=trained_run.read_model_config(),
        cluster=replace(config.cluster, trainers=None, partitions=1),
    )
    selection = select_snapshot(snapshot_config, workspace, snapshot, source)
    run = write_embeddings(config, workspace, trained_run, selection.snapshot)
    return selection.ingest_summary | {
        "run": run.name,
        "nodes": sum(selection.snapshot.manifest["node_counts"]),
        "embeddings": (workspace.get_storage_directory(run.directory) / RunFile.EMBEDDINGS).address,
    }


def write_embeddings(config: Config, workspace: Workspace, trained_run: Run, snapshot: Snapshot) -> Run:
    """Embed `snapshot` with the model of `trained_run`, and return the run that holds the embeddings."""
    run = trained_run
    # Existing embeddings may be published, so they are never written again.
    if run.read_snapshot_fingerprint() != snapshot.fingerprint or not run.has_completed(RunStage.EMBEDDED):
        from graphsage_dist.inference.registry import embed_snapshot, read_model

        with log_stage("embed"), DirectoryLease(trained_run.directory):
            embeddings = embed_snapshot(read_model(trained_run.directory), snapshot, config.model, config.cluster)
            embeddings.validate()
            with open_embedding_output(workspace, trained_run, snapshot.fingerprint) as (run, staged_run):
                embeddings.write(staged_run.get_path(RunFile.EMBEDDINGS))
    workspace.upload_directory(run.directory)
    return run


def ensure_embeddings(config: Config, workspace: Workspace) -> Run:
    """Return the run `config.run`, after embedding its snapshot if it has no embeddings (a sweep's trial has none)."""
    run = workspace.get_run(config.run)
    if run.has_completed(RunStage.EMBEDDED):
        return run
    part_of = run.read_config().get("part_of")  # identifies the refresh or sweep that created the run, if any
    if is_part_of_refresh(part_of):
        raise InputError(f"Run {run.name} is unfinished. The `refresh` or `backfill` that began it resumes it.")
    if config.run == "latest" and is_part_of_sweep(part_of):
        raise InputError(f"The latest run is a trial. Choose run=NAME from sweeps/{part_of}/trials.csv.")
    run = workspace.get_trained_run(run.name)
    return write_embeddings(config, workspace, run, load_snapshot(workspace, run.read_snapshot_fingerprint()))
