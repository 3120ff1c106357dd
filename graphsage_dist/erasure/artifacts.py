"""List and read the artifacts that can hold node data: the directories of snapshots, runs and studies."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from graphsage_dist.fraud.study_files import ALERTS_FILE, SCORES_DIRECTORY
from graphsage_dist.graph.columns import EDGE_TYPE_COLUMNS
from graphsage_dist.retention.artifacts import list_files_by_artifact
from graphsage_dist.utils.files import open_temporary_directory
from graphsage_dist.utils.object_store import StorageDirectory
from graphsage_dist.utils.versioned_json import check_format_version
from graphsage_dist.workspace.record_files import MANIFEST_FILE
from graphsage_dist.workspace.run import RunFile

BATCH_ROW_COUNT = 1 << 17
NODE_TABLE_PATTERNS = ("nodes*.parquet", RunFile.EMBEDDINGS, RunFile.ATTRIBUTES)


class ArtifactKind(StrEnum):
    """The kinds of artifact. Each value is the name of their parent directory."""

    SNAPSHOT = "snapshots"
    RUN = "runs"
    FRAUD_STUDY = "fraud"
    DRIFT_STUDY = "drift"


class KeyColumns(NamedTuple):
    """The names of two columns of a table that together identify a node."""

    id_column: str
    type_column: str


NODE_KEY_COLUMNS = KeyColumns("id", "type")
ENDPOINT_KEY_COLUMNS = (KeyColumns("source", "source_type"), KeyColumns("target", "target_type"))


@dataclass(frozen=True)
class Artifact:
    """One copy of a snapshot, run or study, on disk or in S3. It may be incomplete, if its command was interrupted."""

    root: StorageDirectory  # the workspace or the storage
    kind: ArtifactKind
    name: str
    file_names: frozenset[str]  # relative to `directory`

    @property
    def directory(self) -> StorageDirectory:
        return self.root / self.kind / self.name

    @property
    def is_complete_snapshot(self) -> bool:
        """Whether this is a snapshot with a manifest, which is the last file to be written or copied."""
        return self.kind == ArtifactKind.SNAPSHOT and MANIFEST_FILE in self.file_names

    def read_text(self, file_name: str) -> str:
        with self.directory.open(file_name) as file:
            return file.read().decode()

    def read_json(self, file_name: str) -> dict[str, Any]:
        """Return the JSON object with its `format_version`, so that a rewritten file keeps its format."""
        record: dict[str, Any] = json.loads(self.read_text(file_name))
        check_format_version(f"{self.directory.address}/{file_name}", record["format_version"])
        return record

    @contextmanager
    def open_parquet(self, file_name: str) -> Iterator[pq.ParquetFile]:
        with self.directory.open(file_name) as file:
            yield pq.ParquetFile(file)

    def iter_batches(self, file_name: str, column_names: list[str] | None = None) -> Iterator[pa.Table]:
        """Yield a Parquet file in batches of rows, with those of `column_names` that it has, or with all columns."""
        with self.open_parquet(file_name) as file:
            for batch in file.iter_batches(BATCH_ROW_COUNT, columns=column_names):
                yield pa.Table.from_batches([batch])

    def list_node_tables(self) -> list[str]:
        """Return the names of the Parquet files that have the columns `id` and `type`, and at most one row per node."""
        return sorted(file_name for file_name in self.file_names if _is_node_table(file_name))

    def list_score_tables(self) -> list[str]:
        """Return the names of a fraud study's Parquet files, each of which lists either nodes or transactions."""
        return sorted(
            name for name in self.file_names if name == ALERTS_FILE or name.startswith(f"{SCORES_DIRECTORY}/")
        )

    def list_score_key_columns(self, file_name: str) -> list[KeyColumns]:
        """Return the columns that identify nodes in one of `list_score_tables`."""
        with self.open_parquet(file_name) as file:
            is_transaction_list = set(EDGE_TYPE_COLUMNS) <= set(file.schema_arrow.names)
        return list(ENDPOINT_KEY_COLUMNS) if is_transaction_list else [NODE_KEY_COLUMNS]

    def iter_key_columns(self) -> Iterator[tuple[str, KeyColumns]]:
        """Yield the file name with each pair of columns that identifies nodes, for the node tables and the scores."""
        for file_name in self.list_node_tables():
            yield file_name, NODE_KEY_COLUMNS
        for file_name in self.list_score_tables():
            for key_columns in self.list_score_key_columns(file_name):
                yield file_name, key_columns

    @contextmanager
    def open_local_directory(self) -> Iterator[Path]:
        """Yield a directory on disk with the artifact's top-level files. From S3, it is a temporary copy."""
        if self.root.is_local:
            yield self.directory.path
        else:
            with open_temporary_directory() as temporary_directory:
                self.directory.copy_to(StorageDirectory.from_address(temporary_directory), recursive=False)
                yield temporary_directory


def list_artifacts(root: StorageDirectory, kinds: Iterable[ArtifactKind] = ArtifactKind) -> list[Artifact]:
    """Return the artifacts of `kinds` in the workspace or storage `root`, ordered by kind and then by name."""
    artifacts = []
    for kind in kinds:
        files_by_artifact = list_files_by_artifact(root / kind)
        for name in sorted(files_by_artifact):
            artifacts.append(Artifact(root, kind, name, frozenset(files_by_artifact[name])))
    return artifacts


def _is_node_table(file_name: str) -> bool:
    is_top_level = "/" not in file_name
    return is_top_level and any(Path(file_name).match(pattern) for pattern in NODE_TABLE_PATTERNS)
