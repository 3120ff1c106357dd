"""Replace and delete several files of a workspace or a storage atomically, through a redo journal.

New files are staged in the journal directory. Writing the plan, which lists the replacements and deletions, commits
them, and `recover_journal` applies a committed plan after a crash. The journal never holds data of the erased node.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from graphsage_dist.erasure.artifacts import Artifact, ArtifactKind
from graphsage_dist.utils.files import atomic_write
from graphsage_dist.utils.object_store import StorageDirectory
from graphsage_dist.utils.versioned_json import write_json

JOURNAL_DIRECTORY = "snapshots/.erasure"
PLAN_FILE = "plan.json"


class ArtifactKey(NamedTuple):
    """Identifies a snapshot, run or study. Its copies in the workspace and in the storage have the same key."""

    kind: ArtifactKind
    name: str


class StagedChanges:
    """The replacements and deletions of one journal transaction, none of which is applied before the commit.

    The recorded paths are relative to the workspace or the storage, and each `file_name` to its `artifact`.
    """

    def __init__(self, staging_directory: Path) -> None:
        self.staging_directory = staging_directory
        self.replaced_paths: list[str] = []
        self.deleted_paths: list[str] = []
        self.deleted_directories: list[str] = []
        self.changed_artifacts: set[ArtifactKey] = set()

    def delete_file(self, artifact: Artifact, file_name: str) -> None:
        self.deleted_paths.append(self._register_change(artifact, file_name))

    def delete_directory(self, artifact: Artifact, directory_name: str = ".") -> None:
        """Stage the deletion of a subdirectory of `artifact`, or by default of the whole artifact."""
        self.deleted_directories.append(self._register_change(artifact, directory_name))

    def replace_file(self, artifact: Artifact, file_name: str) -> AbstractContextManager[Path]:
        """Return a context manager that yields the path to write the new content to."""
        return atomic_write(self._register_replacement(artifact, file_name))

    def replace_text(self, artifact: Artifact, file_name: str, text: str) -> None:
        with self.replace_file(artifact, file_name) as path:
            path.write_text(text, "utf-8")

    def replace_json(self, artifact: Artifact, file_name: str, content: dict[str, Any]) -> None:
        write_json(self._register_replacement(artifact, file_name), content)

    def replace_parquet(
        self, artifact: Artifact, file_name: str, transform_batch: Callable[[pa.Table, slice], pa.Table]
    ) -> None:
        """Stage a Parquet file with the same schema, and with the rows that `transform_batch` returns.

        `transform_batch` receives each batch of the original file, and the slice of the file's rows that it covers.
        """
        with artifact.open_parquet(file_name) as file:
            schema = file.schema_arrow
        flat_columns = [column.name for column in schema if not pa.types.is_nested(column.type)]
        with (
            self.replace_file(artifact, file_name) as path,
            pq.ParquetWriter(path, schema, use_dictionary=flat_columns, write_statistics=flat_columns) as writer,
        ):
            row_offset = 0
            for batch in artifact.iter_batches(file_name):
                new_batch = transform_batch(batch, slice(row_offset, row_offset + len(batch)))
                if len(new_batch) > 0:
                    writer.write_table(new_batch)
                row_offset += len(batch)

    def _register_replacement(self, artifact: Artifact, file_name: str) -> Path:
        """Record that the file is replaced, and return the staging path for its new content."""
        relative_path = self._register_change(artifact, file_name)
        self.replaced_paths.append(relative_path)
        return self.staging_directory / relative_path

    def _register_change(self, artifact: Artifact, file_name: str) -> str:
        """Record that `artifact` changes, and return the file's path relative to the workspace or the storage."""
        self.changed_artifacts.add(ArtifactKey(artifact.kind, artifact.name))
        return f"{artifact.kind}/{artifact.name}/{file_name}"


@contextmanager
def open_journal_transaction(root: StorageDirectory) -> Iterator[StagedChanges]:
    """Yield an empty `StagedChanges`, and apply it to the workspace or storage `root` if the block succeeds."""
    journal_directory = root / JOURNAL_DIRECTORY
    with journal_directory.open_local_copy() as staging_directory:
        changes = StagedChanges(staging_directory)
        yield changes
        if changes.changed_artifacts:
            # This uploads the staged files if `root` is in S3.
            StorageDirectory.from_address(staging_directory).copy_to(journal_directory)
            plan = {
                "replaced_paths": changes.replaced_paths,
                "deleted_paths": changes.deleted_paths,
                "deleted_directories": changes.deleted_directories,
            }
            journal_directory.write_json(PLAN_FILE, plan)
            _apply_plan(root, staging_directory)
    journal_directory.remove()


def recover_journal(root: StorageDirectory) -> None:
    """Complete the journal transaction that a killed process committed in `root`, or discard an uncommitted one."""
    journal_directory = root / JOURNAL_DIRECTORY
    if PLAN_FILE in journal_directory.list_files(recursive=False):
        with journal_directory.open_local_copy() as staging_directory:
            _apply_plan(root, staging_directory)
    journal_directory.remove()


def _apply_plan(root: StorageDirectory, staging_directory: Path) -> None:
    """Apply the committed plan to `root`, and then delete the plan. Every step is idempotent."""
    journal_directory = root / JOURNAL_DIRECTORY
    plan = journal_directory.read_json(PLAN_FILE)
    for relative_path in plan["deleted_directories"]:
        (root / relative_path).remove()
    for relative_path in plan["deleted_paths"]:
        root.remove_file(relative_path)
    for relative_path in plan["replaced_paths"]:
        root.upload_file(staging_directory / relative_path, relative_path)
    journal_directory.remove_file(PLAN_FILE)
