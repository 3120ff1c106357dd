"""List the artifacts of a workspace. An artifact is the directory of one run, snapshot, study or sweep."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphsage_dist.utils.object_store import FileInfo, StorageDirectory
from graphsage_dist.workspace.layout import Workspace

NODE_PAGE_DIRECTORY = "nodes"  # in drift/; it is not a study, but holds the pages that `drift id=ID` writes


@dataclass(frozen=True)
class ArtifactInfo:
    """The files of one artifact, such as runs/NAME, in the workspace and in the workspace's shared storage.

    `local_files` and `stored_files` are keyed by the path relative to the artifact's directory.
    """

    directory: Path  # the path in the workspace; it may not exist if only `storage` has the artifact
    stored_directory: StorageDirectory  # the copy in `storage`, or `directory` if there is no `storage`
    local_files: dict[str, FileInfo]
    stored_files: dict[str, FileInfo]  # empty if the workspace has no `storage`

    @property
    def name(self) -> str:
        return self.directory.name

    @property
    def file_names(self) -> set[str]:
        """The relative paths of the files that exist in at least one of the two copies."""
        return {*self.local_files, *self.stored_files}

    @property
    def modified_at(self) -> float:
        """The Unix time of the newest file. The storage's time is preferred, since a download resets the local one."""
        files = self.stored_files or self.local_files
        return max(file_info.modified_at for file_info in files.values())

    @property
    def size_bytes(self) -> int:
        """The total size of the files. A file that exists in both copies is counted once."""
        files = self.local_files | self.stored_files
        return sum(file_info.size_bytes for file_info in files.values())

    def read_record(self, file_name: str) -> dict[str, Any]:
        """Return the content of the JSON file `file_name`, or an empty dict if it is missing or truncated."""
        directory = (
            self.stored_directory if file_name in self.stored_files else StorageDirectory.from_address(self.directory)
        )
        with suppress(FileNotFoundError, ValueError):
            return directory.read_json(file_name)
        return {}


def list_artifact_info(workspace: Workspace, parent_directory: Path) -> list[ArtifactInfo]:
    """Return the artifacts in `parent_directory` that have a file in the workspace or its storage, sorted by name."""
    local_files = list_files_by_artifact(StorageDirectory.from_address(parent_directory))
    stored_files = (
        list_files_by_artifact(workspace.get_storage_directory(parent_directory)) if workspace.storage else {}
    )
    return [
        ArtifactInfo(
            directory=parent_directory / name,
            stored_directory=workspace.get_storage_directory(parent_directory / name),
            local_files=local_files.get(name, {}),
            stored_files=stored_files.get(name, {}),
        )
        for name in sorted({*local_files, *stored_files})
    ]


def list_files_by_artifact(parent_directory: StorageDirectory) -> dict[str, dict[str, FileInfo]]:
    """Return the files below each subdirectory of `parent_directory`, by its name and then by relative path."""
    files_by_artifact = defaultdict[str, dict[str, FileInfo]](dict)
    for path, file_info in parent_directory.list_file_info().items():
        artifact_name, _, file_name = path.partition("/")
        if file_name:
            files_by_artifact[artifact_name][file_name] = file_info
    return files_by_artifact
