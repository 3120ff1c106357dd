"""A log of the changes to the graph that the latest snapshot does not contain. Reading it needs no Neo4j server."""

import secrets
from collections.abc import Collection
from typing import NamedTuple

from graphsage_dist.utils.locks import hold_file_lock
from graphsage_dist.utils.object_store import StorageDirectory
from graphsage_dist.workspace.layout import Workspace

CHANGES_FILE = "graph_changes.json"
LOCK_FILE = ".graph_changes"


class GraphChange(NamedTuple):
    token: str  # distinguishes changes with equal descriptions
    description: str


def record_graph_change(workspace: Workspace, description: str) -> None:
    """Mark the latest snapshot as stale. `description`, such as "ingest of week.csv", must not contain a node id."""
    workspace.create()
    workspace.check_storage()
    directory = workspace.get_storage_directory(workspace.root)
    with hold_file_lock(workspace.root / LOCK_FILE):
        _write_changes(directory, [*_read_changes(directory), GraphChange(secrets.token_hex(8), description)])


def read_graph_changes(workspace: Workspace) -> list[GraphChange]:
    """Return the changes that were recorded since the latest snapshot, oldest first."""
    return [change for directory in _list_log_directories(workspace) for change in _read_changes(directory)]


def clear_graph_changes(workspace: Workspace, changes: Collection[GraphChange] | None = None) -> None:
    """Remove `changes` from the log, or all entries if it is None.

    A caller that releases the graph lock before it updates snapshots/latest passes the entries that it read under the
    lock, so that a change by a concurrent command stays in the log.
    """
    workspace.create()
    with hold_file_lock(workspace.root / LOCK_FILE):
        for directory in _list_log_directories(workspace):
            recorded_changes = _read_changes(directory)
            removed_changes = recorded_changes if changes is None else changes
            remaining_changes = [change for change in recorded_changes if change not in removed_changes]
            if remaining_changes != recorded_changes:
                _write_changes(directory, remaining_changes)


def _list_log_directories(workspace: Workspace) -> list[StorageDirectory]:
    """Return the directories that may hold a log. A command that ran without `storage` wrote to the local one."""
    local_directory = StorageDirectory.from_address(workspace.root)
    return [local_directory, workspace.storage] if workspace.storage else [local_directory]


def _read_changes(directory: StorageDirectory) -> list[GraphChange]:
    if not directory.has_file(CHANGES_FILE):
        return []
    return [GraphChange(**entry) for entry in directory.read_json(CHANGES_FILE)["changes"]]


def _write_changes(directory: StorageDirectory, changes: list[GraphChange]) -> None:
    directory.write_json(CHANGES_FILE, {"changes": [change._asdict() for change in changes]})
