"""Remove the artifacts (run, sweep, study and snapshot directories) that the retention policy does not keep."""

import gc
from collections import defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from graphsage_dist.fraud.study_files import SCORES_DIRECTORY
from graphsage_dist.refresh.version import get_history_directory
from graphsage_dist.retention.artifacts import NODE_PAGE_DIRECTORY
from graphsage_dist.retention.inventory import Inventory, RunRecord
from graphsage_dist.retention.orphaned_files import remove_orphaned_files
from graphsage_dist.retention.policy import RetentionPlan
from graphsage_dist.utils.files import LOCK_SUFFIX
from graphsage_dist.utils.locks import DirectoryLease, hold_file_lock, try_file_lock
from graphsage_dist.utils.object_store import StorageDirectory
from graphsage_dist.workspace.erasure_guard import ERASURE_LOCK_FILE
from graphsage_dist.workspace.layout import Workspace

WORKSPACE_BYTES_KEY = "workspace_bytes"
STORAGE_BYTES_KEY = "storage_bytes"


def prune_workspace(workspace: Workspace, keep: int) -> dict[str, Any]:
    """Remove old artifacts from `workspace` and from its storage.

    Keep the `keep` newest runs, sweeps and studies, artifacts that are symlinked or in use, and their dependencies.
    Return `freed_bytes`, the bytes of each `removed` path, and the reason for each `kept` directory.
    """
    workspace.create()
    gc.collect()  # an unreachable Snapshot of this process holds its lease until it is collected
    remover = _FileRemover(workspace)
    # `erase` holds the same lock. The erasure guard also rejects an interrupted `erase`, because replaying its journal
    # would write into a removed directory.
    with hold_file_lock(workspace.root / ERASURE_LOCK_FILE, "another `prune` or `erase`"), ExitStack() as stack:
        workspace.erasure_guard.synchronize()
        inventory = Inventory.from_workspace(workspace)

        # The plan reads the symlinks under these locks, so no command can link a directory that the plan removes.
        locks = {artifact.directory: stack.enter_context(ExitStack()) for artifact in inventory.artifacts}
        in_use_directories = []
        for directory, lock in locks.items():
            if not _try_lock_directory(directory, lock):
                in_use_directories.append(directory)
        plan = RetentionPlan(workspace, inventory, keep, in_use_directories)
        for directory, lock in locks.items():
            if plan.is_kept(directory) and directory not in plan.idle_snapshots:
                lock.close()

        # These removals write nothing, so they precede `_archive_version`, which would fail on a full disk.
        remover.remove_orphaned_files()
        for directory in plan.idle_snapshots:
            remover.remove_directory(directory / "views")  # the caches of a kept snapshot that is not in use
            locks[directory].close()
        remover.remove_old_files(f"drift/{NODE_PAGE_DIRECTORY}", keep)
        for study in inventory.fraud_studies:
            if plan.is_kept(study.directory):
                remover.remove_old_files(f"fraud/{study.name}/{SCORES_DIRECTORY}", keep)

        for run in inventory.runs:
            if run.version and not plan.is_kept(run.artifact.directory):
                _archive_version(workspace, run)
        for artifact in inventory.artifacts:
            if not plan.is_kept(artifact.directory):
                remover.remove_directory(artifact.directory)
    return {
        "freed_bytes": sum(sum(sizes.values()) for sizes in remover.removed_bytes.values()),
        "removed": dict(remover.removed_bytes),
        "kept": {
            str(artifact.directory.relative_to(workspace.root)): {"reason": plan.keep_reasons[artifact.directory]}
            for artifact in inventory.artifacts
            if plan.is_kept(artifact.directory)
        },
    }


def _try_lock_directory(directory: Path, stack: ExitStack) -> bool:
    """Lock `directory` exclusively until `stack` closes. Return False if another command is using it."""
    training_lock_path = directory / LOCK_SUFFIX  # exists while a run or a fraud study is being trained
    try:
        with suppress(FileNotFoundError):  # the artifact exists only in the storage
            stack.enter_context(DirectoryLease(directory, exclusive=True))
            if training_lock_path.exists():
                return stack.enter_context(try_file_lock(training_lock_path))
    except BlockingIOError:
        return False
    return True


def _archive_version(workspace: Workspace, run: RunRecord) -> None:
    """Copy the run's version.json to history/, where the checks of `refresh` read it after the run is removed."""
    get_history_directory(workspace).write_json(f"{run.artifact.name}.json", run.version)


class _FileRemover:
    """Removes files from both the workspace and its storage, and records their sizes.

    `removed_bytes` maps each path, relative to those two roots, to its `workspace_bytes` and `storage_bytes`.
    """

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._roots_by_size_key = {WORKSPACE_BYTES_KEY: StorageDirectory.from_address(workspace.root)}
        if workspace.storage:
            self._roots_by_size_key[STORAGE_BYTES_KEY] = workspace.storage
        self.removed_bytes = defaultdict[str, dict[str, int]](lambda: {WORKSPACE_BYTES_KEY: 0, STORAGE_BYTES_KEY: 0})

    def remove_orphaned_files(self) -> None:
        """Remove the temporary directories and lock files of killed commands. S3 has none."""
        for size_key, root in self._roots_by_size_key.items():
            if root.is_local:
                for path, size_bytes in remove_orphaned_files(root.path).items():
                    self.removed_bytes[str(path.relative_to(root.path))][size_key] += size_bytes

    def remove_directory(self, directory: Path) -> None:
        """Remove `directory`, which is a path in the workspace, and its copy in the storage."""
        relative_path = directory.relative_to(self._workspace.root)
        for size_key, root in self._roots_by_size_key.items():
            files = (root / relative_path).list_file_info()
            if files:
                (root / relative_path).remove()
                size_bytes = sum(file_info.size_bytes for file_info in files.values())
                self.removed_bytes[str(relative_path)][size_key] += size_bytes

    def remove_old_files(self, directory: str, keep_count: int) -> None:
        """Remove all but the `keep_count` newest files of `directory`, which is relative to the two roots."""
        for size_key, root in self._roots_by_size_key.items():
            files = (root / directory).list_file_info()
            names_newest_first = sorted(files, key=lambda name: files[name].modified_at, reverse=True)
            for file_name in names_newest_first[keep_count:]:
                relative_path = f"{directory}/{file_name}"
                root.remove_file(relative_path)
                self.removed_bytes[relative_path][size_key] += files[file_name].size_bytes
