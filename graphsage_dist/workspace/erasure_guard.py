"""Prevent a node that the `erase` command deleted from returning through a stale copy.

Several workspaces may share one storage, and each has local copies of its artifacts (snapshots, runs and studies).
`erase` cannot reach another workspace's copies. It therefore increments a counter in the storage, and each workspace
discards its copies when it sees that the counter has changed.
"""

import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

from graphsage_dist.errors import Failure
from graphsage_dist.utils.files import remove_directory
from graphsage_dist.utils.locks import hold_file_lock
from graphsage_dist.utils.object_store import StorageDirectory
from graphsage_dist.utils.versioned_json import read_json, write_json
from graphsage_dist.workspace.record_files import FRAUD_RECORD_FILE, MANIFEST_FILE
from graphsage_dist.workspace.run import RunFile

if TYPE_CHECKING:
    from graphsage_dist.workspace.layout import Workspace

ERASURE_STATE_FILE = "erasures.json"
ERASURE_LOCK_FILE = ".erasures.running"  # held by `erase` and by `prune`
SYNCHRONIZATION_LOCK_FILE = ".erasures.lock"
USED_STORAGES_FILE = "storages.json"
UNVERIFIED_MARKER = ".predates-erasure"  # in a directory that may hold a node that was since erased from the storage


@dataclass(frozen=True)
class ErasureState:
    """The erasure counter of a workspace or of a storage. It never holds a node id."""

    erasure_count: int = 0  # the number of completed erasures
    pending_node_type: str | None = None  # the node type of an erasure that is in progress or was interrupted
    # In a workspace only: for each storage address, the `erasure_count` that the local copies reflect.
    storage_counts: dict[str, int] = field(default_factory=dict)
    synchronized_by: int | None = None  # the id of the process that last deleted stale copies

    @property
    def is_in_progress(self) -> bool:
        return self.pending_node_type is not None

    @classmethod
    def read(cls, root: StorageDirectory) -> Self:
        """Return the state of the workspace or storage at `root`, or the initial state if none is recorded."""
        if not root.has_file(ERASURE_STATE_FILE):
            return cls()
        return cls(**root.read_json(ERASURE_STATE_FILE))

    def write(self, root: StorageDirectory) -> None:
        """Record this state in the workspace or storage at `root`."""
        root.write_json(ERASURE_STATE_FILE, asdict(self))


class ErasureCounts(NamedTuple):
    """The numbers of completed erasures in a workspace and in its storage."""

    local_count: int
    storage_count: int


class ErasureGuard:
    """Compares the erasure counters of a workspace and its storage before each download and upload."""

    def __init__(self, workspace: "Workspace") -> None:
        self._workspace = workspace
        self._initial_state = self.read_local_state()

    def read_local_state(self) -> ErasureState:
        """Return the state that is recorded in the workspace directory."""
        return ErasureState.read(StorageDirectory.from_address(self._workspace.root))

    def synchronize(self) -> ErasureCounts:
        """Delete the local copies if another workspace has since erased a node from the storage.

        Return the current counters. Raise `Failure` if an erasure is in progress.
        """
        workspace = self._workspace
        local_state = self.read_local_state()
        storage_state = ErasureState.read(workspace.storage) if workspace.storage else ErasureState()
        if local_state.is_in_progress or storage_state.is_in_progress:
            location = workspace.root if local_state.is_in_progress else workspace
            raise Failure(
                f"An `erase` in {location} is in progress or was interrupted. "
                "Wait for it, or run the same `erase` again."
            )
        self.delete_stale_copies(storage_state.erasure_count)
        return ErasureCounts(local_state.erasure_count, storage_state.erasure_count)

    def delete_stale_copies(self, storage_count: int) -> None:
        """Invalidate every local artifact, unless they already reflect `storage_count` erasures from the storage."""
        workspace = self._workspace
        if not workspace.storage or self._get_synchronized_count(self.read_local_state()) == storage_count:
            return
        workspace.create()
        with hold_file_lock(workspace.root / SYNCHRONIZATION_LOCK_FILE):
            state = self.read_local_state()
            if self._get_synchronized_count(state) == storage_count:  # another process has done it meanwhile
                return
            for parent in (workspace.snapshots, workspace.runs, workspace.fraud, workspace.drift):
                for directory in sorted(parent.glob("[!.]*")):
                    self._invalidate_artifact(directory)
            storage_counts = state.storage_counts | {workspace.storage.address: storage_count}
            state = replace(state, storage_counts=storage_counts, synchronized_by=os.getpid())
            state.write(StorageDirectory.from_address(workspace.root))

    def check_no_concurrent_erasure(self, directory: Path) -> None:
        """Raise `Failure` if an erasure ran after this guard was created, because `directory` may hold the node."""
        workspace = self._workspace
        if directory.parent == workspace.sweeps:  # a sweep holds no node data
            return
        state = self.read_local_state()
        counts = self.synchronize()
        is_stale = counts.local_count != self._initial_state.erasure_count
        if workspace.storage:
            # If this process deleted the stale copies itself, its inputs reflect the erasures up to that time.
            baseline_state = state if state.synchronized_by == os.getpid() else self._initial_state
            is_stale = is_stale or counts.storage_count != self._get_synchronized_count(baseline_state)
        if not is_stale:
            return
        if workspace.storage:
            self._invalidate_artifact(self._get_artifact_directory(directory))
        raise Failure(
            f"A node was erased while this command was running, so {directory} may hold it. "
            "Run the same `erase` again, and then this command."
        )

    def check_uploadable(self, directory: Path) -> None:
        """Raise `Failure` if uploading `directory` could return an erased node to the storage."""
        workspace = self._workspace
        artifact_directory = self._get_artifact_directory(directory)
        marker = artifact_directory / UNVERIFIED_MARKER
        if marker.exists():
            raise Failure(
                f"{artifact_directory} predates an `erase` in storage={workspace}, so it may hold the erased node and "
                f"is not uploaded. Delete it, or run each such `erase` in this workspace too and then delete {marker}."
            )
        storage_directory = workspace.get_storage_directory(directory)
        if directory.parent == workspace.snapshots and storage_directory.has_file(MANIFEST_FILE):
            local_manifest = read_json(directory / MANIFEST_FILE)
            stored_manifest = storage_directory.read_json(MANIFEST_FILE)
            if local_manifest["node_counts"] != stored_manifest["node_counts"]:
                raise Failure(
                    f"A node was erased from only one copy of snapshot {directory.name}. "
                    f"Run the same `erase` with workspace={workspace.root} and storage={workspace}."
                )

    def list_used_storages(self) -> list[str]:
        """Return the address of each storage that this workspace has uploaded to."""
        path = self._workspace.root / USED_STORAGES_FILE
        return read_json(path)["addresses"] if path.exists() else []

    def record_storage(self, address: str) -> None:
        """Record that this workspace uploads to `address`, so that `erase` knows where copies exist."""
        addresses = self.list_used_storages()
        if address not in addresses:
            write_json(self._workspace.root / USED_STORAGES_FILE, {"addresses": [*addresses, address]})

    def _get_synchronized_count(self, local_state: ErasureState) -> int:
        """Return how many of the storage's erasures the local copies reflect, according to `local_state`."""
        return local_state.storage_counts.get(str(self._workspace), 0)  # a workspace's str is its storage address

    def _invalidate_artifact(self, directory: Path) -> None:
        """Delete a local artifact. If the storage has no copy to restore it from, only block its upload."""
        if directory.is_symlink() or not directory.is_dir():
            return
        workspace = self._workspace
        record_name_by_parent = {
            workspace.snapshots: MANIFEST_FILE,
            workspace.runs: RunFile.CONFIG,
            workspace.fraud: FRAUD_RECORD_FILE,
        }
        record_name = record_name_by_parent.get(directory.parent)
        if (
            record_name
            and (directory / record_name).exists()
            and not workspace.get_storage_directory(directory).has_file(record_name)
        ):
            (directory / UNVERIFIED_MARKER).touch()
        else:
            remove_directory(directory)

    def _get_artifact_directory(self, directory: Path) -> Path:
        """Return the snapshot, run or study that is or contains `directory`."""
        root = self._workspace.root
        return root.joinpath(*directory.relative_to(root).parts[:2])
