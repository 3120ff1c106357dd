"""The record of the columns that any command was given as `fraud.known`, which feature patterns never select.

It is a file beside the snapshots, not in them, because it also applies to those that were taken earlier.
"""

from collections.abc import Collection

from graphsage_dist.utils.object_store import StorageDirectory

KNOWN_COLUMNS_FILE = "known_columns.json"


def read_known_columns(snapshots_directory: StorageDirectory) -> set[str]:
    """Return the recorded names. `Workspace.update_known_columns` keeps the local record equal to the storage's."""
    if not snapshots_directory.has_file(KNOWN_COLUMNS_FILE):
        return set()
    return set(snapshots_directory.read_json(KNOWN_COLUMNS_FILE)["names"])


def add_known_columns(snapshots_directory: StorageDirectory, names: Collection[str]) -> None:
    snapshots_directory.write_json(
        KNOWN_COLUMNS_FILE, {"names": sorted({*names, *read_known_columns(snapshots_directory)})}
    )
