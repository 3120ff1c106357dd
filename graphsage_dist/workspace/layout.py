"""Locate the snapshots, runs, sweeps and studies of a workspace, on the local disk and in its shared storage.

A snapshot is a copy of the graph as arrays, a run is one trained model with its embeddings, and a study is the result
of `fraud` or `drift`. Each is one directory.
"""

import secrets
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from graphsage_dist.config import Config
from graphsage_dist.errors import InputError
from graphsage_dist.utils.files import build_directory_once, update_symlink
from graphsage_dist.utils.locks import hold_file_lock
from graphsage_dist.utils.object_store import StorageDirectory
from graphsage_dist.utils.system import find_existing_ancestor
from graphsage_dist.workspace.erasure_guard import ErasureGuard
from graphsage_dist.workspace.known_columns import add_known_columns, read_known_columns
from graphsage_dist.workspace.permissions import DATA_DIRECTORIES, create_private_directory
from graphsage_dist.workspace.record_files import MANIFEST_FILE
from graphsage_dist.workspace.run import Run, RunStage

UPLOAD_LOCK_FILE = ".keeping"
KNOWN_COLUMNS_LOCK_FILE = ".known_columns"
MAX_LISTED_RUNS = 10  # in an error message


class Workspace:
    """The directories and symbolic links of a workspace.

    If `storage` is set, it holds the authoritative data, and the local directories are copies of it. S3 has no
    symbolic links, so the storage has a file NAME.json for each link.
    """

    def __init__(self, path: str, storage: str | None = None) -> None:
        self.root = Path(path).expanduser().resolve()
        if not find_existing_ancestor(self.root).is_dir():
            raise InputError(f"workspace={path} is not a directory. Set workspace=DIR to a new or existing directory.")
        self.storage: StorageDirectory | None = None
        if storage and StorageDirectory.from_address(storage) != StorageDirectory.from_address(self.root):
            self.storage = StorageDirectory.from_address(storage)

        self.neo4j = self.root / "neo4j"  # the data of the local Neo4j server
        self.read_cache_directory = self.root / "mirror"  # the cache of rows that were read from Neo4j
        # These contain one subdirectory for each item, and a link `latest` to the newest one.
        self.snapshots = self.root / "snapshots"
        self.runs = self.root / "runs"
        self.sweeps = self.root / "sweeps"
        self.fraud = self.root / "fraud"
        self.drift = self.root / "drift"

        self.live_link = self.root / "live"  # links to the run whose embeddings are published in Neo4j
        self.version_link = self.root / "version"  # links to the newest run that `refresh` or `backfill` created
        self.publishing_link = self.root / "publishing"  # links to a run while it is being published
        self.erasure_guard = ErasureGuard(self)

    @classmethod
    def from_config(cls, config: Config) -> Self:
        """Return the workspace that `config.workspace` and `config.storage` name."""
        return cls(config.workspace, config.storage)

    def __str__(self) -> str:
        return self.storage.address if self.storage else str(self.root)

    def create(self) -> None:
        """Create the root directory if it is missing, and deny other users access, since it holds payments."""
        create_private_directory(self.root, (*DATA_DIRECTORIES, self.read_cache_directory.name))

    def create_storage(self) -> None:
        """Create the storage's root directory without access for other users, if the storage is on a file system."""
        if self.storage and self.storage.is_local:
            create_private_directory(self.storage.path, DATA_DIRECTORIES)

    def check_storage(self) -> None:
        """Raise `Failure` if the storage is not writable or an erasure is in progress. Call this before long work."""
        self.create_storage()
        if self.storage:
            self.storage.write_json("storage.json", {})
        self.erasure_guard.synchronize()

    def get_storage_directory(self, directory: Path) -> StorageDirectory:
        """Return the storage's counterpart of a local `directory`, or `directory` itself if there is no storage."""
        if self.storage:
            return self.storage / directory.relative_to(self.root)
        return StorageDirectory.from_address(directory)

    def upload_directory(self, directory: Path) -> StorageDirectory:
        """Copy the files of a local `directory` to the storage, if there is one, and return the storage's directory.

        Subdirectories are included only for a run or a fraud study. Those of a snapshot are caches, which are uploaded
        separately when another machine needs them.
        """
        if self.root.exists():
            self.create()  # this also restricts the mode of an existing directory
        self.erasure_guard.check_no_concurrent_erasure(directory)
        storage_directory = self.get_storage_directory(directory)
        if self.storage:
            self.create_storage()
            self.erasure_guard.record_storage(self.storage.address)
            self.erasure_guard.check_uploadable(directory)
            with hold_file_lock(directory / UPLOAD_LOCK_FILE):
                StorageDirectory.from_address(directory).copy_to(
                    storage_directory, recursive=directory.parent in (self.runs, self.fraud)
                )
            self.erasure_guard.check_no_concurrent_erasure(directory)
        return storage_directory

    def download_directory(self, directory: Path) -> Path:
        """Copy the storage's files, if there is a storage, into the local `directory`, and return `directory`."""
        self.erasure_guard.synchronize()
        if self.storage:
            self.create()
            self.get_storage_directory(directory).copy_to(StorageDirectory.from_address(directory))
        return directory

    def update_link(self, link: Path, directory: Path) -> None:
        """Upload `directory`, and then point `link` to it, both locally and in the storage."""
        self.upload_directory(directory)
        if self.storage:
            self.get_storage_directory(link.parent).write_json(f"{link.name}.json", {"name": directory.name})
        update_symlink(link, directory)

    def resolve_link(self, link: Path, target_parent: Path) -> Path:
        """Return the directory in `target_parent` that `link` points to, or `link` itself if it is not a link.

        The storage's record of the link takes precedence over the local one. Nothing is downloaded.
        """
        if self.storage:
            storage_parent = self.get_storage_directory(link.parent)
            record_name = f"{link.name}.json"
            if storage_parent.has_file(record_name):
                return target_parent / Path(storage_parent.read_json(record_name)["name"]).name
        return link.resolve()

    def get_snapshot_directory(self, name: str) -> Path:
        """Return the local directory of the snapshot `name`, a fingerprint or "latest", and download it if needed."""
        self.erasure_guard.synchronize()
        directory = self.resolve_link(self.snapshots / name, self.snapshots)
        if directory.exists():
            return directory
        storage_directory = self.get_storage_directory(directory)
        if not storage_directory.has_file(MANIFEST_FILE):
            raise SnapshotNotFoundError(f"{self} has no snapshot {name!r}. Run `snapshot` first, or set workspace=DIR.")
        self.create()
        return build_directory_once(
            directory, lambda path: storage_directory.copy_to(StorageDirectory.from_address(path), recursive=False)
        )

    def update_known_columns(self, new_name: str | None = None) -> None:
        """Record that `new_name` was given as `fraud.known`, and merge the local record and the storage's."""
        directories = [StorageDirectory.from_address(self.snapshots), self.get_storage_directory(self.snapshots)]
        names = ({new_name} if new_name else set()).union(*map(read_known_columns, directories))
        for directory in directories:
            if names and not names <= read_known_columns(directory):
                self.create()
                self.create_storage()
                self.snapshots.mkdir(exist_ok=True)
                with hold_file_lock(self.snapshots / KNOWN_COLUMNS_LOCK_FILE):
                    add_known_columns(directory, names)

    def get_run(self, name: str) -> Run:
        """Return the run `name`, which may be "latest", with its files downloaded. Raise InputError if it is absent."""
        is_valid_name = bool(name) and Path(name).name == name and not name.startswith(".")
        if is_valid_name:
            directory = self.download_directory(self.resolve_link(self.runs / name, self.runs))
            if directory.is_dir():
                return Run(directory)
        run_names = sorted(
            {path.partition("/")[0] for path in self.get_storage_directory(self.runs).list_files() if "/" in path}
        )
        advice = f"Its runs are {', '.join(run_names[-MAX_LISTED_RUNS:])}." if run_names else "Run `train` first."
        raise InputError(f"{self} has no run {name!r}. {advice}")

    def get_trained_run(self, name: str) -> Run:
        """Return the run `name`. Raise InputError if it has not finished training."""
        run = self.get_run(name)
        if not run.has_completed(RunStage.TRAINED):
            raise InputError(f"Run {run.name} has not finished training. Repeat the command that began it to resume.")
        return run

    def get_queried_run(self, name: str) -> Run:
        """Return the run `name`, or the published (not the newest) run if `name` is the default, "latest"."""
        if name != "latest":
            return self.get_run(name)
        live_run = self.get_linked_run(self.live_link)
        if live_run is None:
            raise InputError(f"{self} has published nothing. Run `publish`, or name another workspace=DIR.")
        return live_run

    def get_linked_run(self, link: Path) -> Run | None:
        """Return the run that `link` points to, with its files downloaded, or None if the link does not exist."""
        directory = self.resolve_link(link, self.runs)
        return None if directory == link else Run(self.download_directory(directory))

    def find_latest_study(self, parent: Path) -> Path | None:
        """Return the newest study in `parent`, the fraud or drift directory, or None. Nothing is downloaded."""
        link = parent / "latest"
        directory = self.resolve_link(link, parent)
        return None if directory == link else directory


class SnapshotNotFoundError(InputError):
    """The requested snapshot is neither in the workspace nor in its storage."""


def generate_job_name() -> str:
    """Return a unique directory name for a run or a sweep. Such names sort by creation time."""
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
