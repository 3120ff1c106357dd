"""The `snapshot` command, and the selection of the snapshot that other commands read."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from graphsage_dist.commands.capacity import check_capacity
from graphsage_dist.config import Config
from graphsage_dist.errors import InputError
from graphsage_dist.source import Source, has_input
from graphsage_dist.utils.logging import log_stage
from graphsage_dist.utils.system import release_memory
from graphsage_dist.workspace.graph_changes import clear_graph_changes, read_graph_changes
from graphsage_dist.workspace.layout import Workspace
from graphsage_dist.workspace.snapshot_selection import (
    is_new_snapshot_required,
    warn_about_latest_snapshot,
    write_selection,
)

if TYPE_CHECKING:
    from graphsage_dist.graph.snapshot import Snapshot

INGEST_AND_SNAPSHOT_STAGES = ("ingest", "read", "snapshot")


class SelectedSnapshot(NamedTuple):
    snapshot: Snapshot
    ingest_summary: dict[str, Any]  # empty if no source was ingested


def snapshot(config: Config, source: Source | None = None) -> dict[str, Any]:
    """Ingest `source` if given, read a window of the graph into arrays, and return the fingerprint and the counts."""
    ingest_summary, snapshot_summary = _ingest_and_take_snapshot(config, Workspace.from_config(config), source)
    return ingest_summary | snapshot_summary


def open_snapshot(config: Config, name: str = "latest") -> Snapshot:
    """Return the stored snapshot whose fingerprint is `name`, or the latest one."""
    return load_snapshot(Workspace.from_config(config), name)


def load_snapshot(workspace: Workspace, name: str = "latest") -> Snapshot:
    """Return a snapshot of `workspace`, which is downloaded from the storage if necessary."""
    from graphsage_dist.graph.snapshot import Snapshot

    directory = workspace.get_snapshot_directory(name)
    workspace.update_known_columns()
    return Snapshot(directory)


def select_snapshot(
    config: Config, workspace: Workspace, name: str = "latest", source: Source | None = None
) -> SelectedSnapshot:
    """Return the snapshot that a command should read, after ingesting `source` if it is given.

    A new one is taken if `source` is given, or if the latest one lacks the window or columns of `config.snapshot`.
    """
    if name != "latest":
        if has_input(source):
            raise InputError(f"Snapshot {name} is immutable, so it cannot include data.path. Remove one of the two.")
        return SelectedSnapshot(load_snapshot(workspace, name), {})
    if has_input(source) or is_new_snapshot_required(workspace, config.snapshot):
        ingest_summary, snapshot_summary = _ingest_and_take_snapshot(config, workspace, source)
        return SelectedSnapshot(load_snapshot(workspace, snapshot_summary["snapshot"]), ingest_summary)
    latest_snapshot = load_snapshot(workspace)
    workspace.update_known_columns(config.fraud.known)
    warn_about_latest_snapshot(workspace, latest_snapshot.fingerprint, config.snapshot)
    return SelectedSnapshot(latest_snapshot, {})


def take_snapshot(config: Config, workspace: Workspace) -> dict[str, Any]:
    """Write a snapshot of the graph with its features, make it the latest, and return its fingerprint and counts."""
    from graphsage_dist.commands.graph_access import lock_graph, read_configured_graph
    from graphsage_dist.database.mapping import build_graph_mapping
    from graphsage_dist.graph.writer import write_snapshot

    workspace.check_storage()
    with log_stage("snapshot"):
        with lock_graph(config.neo4j, workspace) as (database, read_cache):
            check_capacity(config, build_graph_mapping(config.graph).read_size(database), ["read", "snapshot"])
            included_changes = read_graph_changes(workspace)
            new_snapshot = write_snapshot(workspace.snapshots, read_configured_graph(config, database, read_cache))
        _build_features(config, new_snapshot)
        write_selection(new_snapshot.directory, config.snapshot)
        workspace.update_link(workspace.snapshots / "latest", new_snapshot.directory)
        clear_graph_changes(workspace, included_changes)  # last: a crash must leave the old `latest` marked stale
    manifest = new_snapshot.manifest
    return {
        "snapshot": new_snapshot.fingerprint,
        "nodes": sum(manifest["node_counts"]),
        "transactions": sum(manifest["transaction_counts"]),
        "first": manifest["first"],
        "last": manifest["last"],
    }


def _build_features(config: Config, new_snapshot: Snapshot) -> None:
    """Validate `config.features` against the snapshot, and cache the features if the model uses any."""
    from graphsage_dist.features.node_features import build_raw_features
    from graphsage_dist.graph.view import SnapshotView
    from graphsage_dist.utils.device import select_local_device

    release_memory()
    new_snapshot.select_feature_columns(config.features)
    if config.model.method == "sage":
        build_raw_features(SnapshotView(new_snapshot), config.features, select_local_device(config.cluster))


def _ingest_and_take_snapshot(
    config: Config, workspace: Workspace, source: Source | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Ingest `source` if given and take a snapshot, starting Neo4j only once. Return the summary of each step."""
    if not has_input(source):
        return {}, take_snapshot(config, workspace)
    from graphsage_dist.commands.graph_access import ingest_source

    workspace.check_storage()
    with ingest_source(config, workspace, source, INGEST_AND_SNAPSHOT_STAGES) as ingest_summary:
        return ingest_summary, take_snapshot(config, workspace)
