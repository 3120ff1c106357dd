"""The window and columns that a snapshot was read with, and whether the latest snapshot suits a command.

A selection is the `snapshot` config section: a time window, and the transaction columns to read from Neo4j.
"""

from dataclasses import asdict
from pathlib import Path

from graphsage_dist.config import SnapshotConfig, from_json
from graphsage_dist.utils.logging import log
from graphsage_dist.utils.versioned_json import write_json
from graphsage_dist.workspace.graph_changes import read_graph_changes
from graphsage_dist.workspace.layout import Workspace

SELECTION_FILE = "selection.json"
MAX_LISTED_CHANGES = 3


def write_selection(snapshot_directory: Path, selection: SnapshotConfig) -> None:
    """Write selection.json. It is not part of the manifest, since different selections can give the same snapshot."""
    write_json(snapshot_directory / SELECTION_FILE, asdict(selection))


def read_selection(workspace: Workspace, name: str = "latest") -> SnapshotConfig | None:
    """Return the settings that a snapshot was last read with, or None if it does not exist or has no record."""
    snapshot_directory = workspace.resolve_link(workspace.snapshots / name, workspace.snapshots)
    stored_directory = workspace.get_storage_directory(snapshot_directory)
    if not stored_directory.has_file(SELECTION_FILE):
        return None
    return from_json(SnapshotConfig, stored_directory.read_json(SELECTION_FILE))


def is_new_snapshot_required(workspace: Workspace, requested: SnapshotConfig) -> bool:
    """Return whether `requested` names columns or a window that the latest snapshot lacks, or a stale window."""
    if requested == SnapshotConfig():
        return False
    recorded = read_selection(workspace)
    if recorded is None:
        return True
    if "*" not in recorded.columns and not set(requested.columns) <= set(recorded.columns):
        return True
    if not any(requested.window):
        return False
    return requested.window != recorded.window or bool(read_graph_changes(workspace))


def warn_about_latest_snapshot(workspace: Workspace, fingerprint: str, requested: SnapshotConfig) -> None:
    """Log a warning if the latest snapshot is stale, and one if it has a window that was not `requested`."""
    descriptions = list(dict.fromkeys(change.description for change in read_graph_changes(workspace)))
    if descriptions:
        change_summary = ", ".join(descriptions[-MAX_LISTED_CHANGES:])
        if len(descriptions) > MAX_LISTED_CHANGES:
            change_summary += f", and {len(descriptions) - MAX_LISTED_CHANGES} earlier"
        log.warning(
            "Snapshot %s is stale: the graph has changed since it was taken (%s). Run `snapshot` to update it.",
            fingerprint,
            change_summary,
        )
    recorded = read_selection(workspace, fingerprint)
    if recorded and any(recorded.window) and not any(requested.window):
        bounds = [f"{word} {time}" for word, time in (("from", recorded.start), ("before", recorded.end)) if time]
        log.warning(
            "Snapshot %s is a window: it has only the transactions %s. Run `snapshot` to read the whole graph.",
            fingerprint,
            " and ".join(bounds),
        )
