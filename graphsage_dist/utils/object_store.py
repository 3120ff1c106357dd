"""One interface to a directory on a file system or in S3, which is accessed through pyarrow."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple, Self

from graphsage_dist.errors import StorageError
from graphsage_dist.utils.files import atomic_write, open_temporary_directory, remove_directory
from graphsage_dist.utils.versioned_json import parse_versioned_json, write_json

S3_SCHEME = "s3://"
MAX_S3_ATTEMPTS = 5
DOWNLOAD_BUFFER_BYTES = 1 << 26
IMMUTABLE_SUFFIXES = (".npy", ".parquet")
# Each of these files marks a stage as complete. They are copied last, in this order, and removed first, in reverse.
COMPLETION_MARKERS = (
    "manifest.json",
    "training.json",
    "scorer.json",
    "metrics.json",
    "embeddings.parquet",
    "version.json",
    "fraud.json",
    "drift.json",
    "trials.csv",
    "report.html",
)


class FileInfo(NamedTuple):
    size_bytes: int
    modified_at: float  # seconds since 1970


@dataclass(frozen=True)
class StorageDirectory:
    """A directory on a file system, or a key prefix in S3. A file's `name` is its path relative to the directory.

    The object holds no credentials, so it can be sent to another machine, which uses its own.
    """

    address: str  # an absolute path, or s3://BUCKET/PREFIX

    @classmethod
    def from_address(cls, address: str | Path) -> Self:
        """Return the directory at an S3 URL or a local path, with the address normalized so that it can be compared."""
        if str(address).startswith(S3_SCHEME):
            return cls(str(address).rstrip("/"))
        return cls(str(Path(address).expanduser().resolve()))

    def __truediv__(self, name: str | Path) -> "StorageDirectory":
        return StorageDirectory(f"{self.address}/{name}".removesuffix("/."))

    @property
    def is_local(self) -> bool:
        """Whether the directory is on a file system, and not in S3."""
        return not self.address.startswith(S3_SCHEME)

    @property
    def path(self) -> Path:
        """The local path, or BUCKET/PREFIX for a directory in S3."""
        return Path(self.address.removeprefix(S3_SCHEME))

    def list_files(self, recursive: bool = True) -> list[str]:
        """Return the sorted names of the files that are not hidden. A directory that does not exist has none."""
        return sorted(self.list_file_info(recursive))

    def has_file(self, name: str) -> bool:
        """Return whether the file `name` exists directly in this directory, and is not hidden."""
        return name in self.list_file_info(recursive=False)

    def list_file_info(self, recursive: bool = True) -> dict[str, FileInfo]:
        """Return the size and modification time of each file that is not hidden, by name."""
        entries = self._iter_local_files(recursive) if self.is_local else self._iter_s3_files(recursive)
        info_by_name = {str(path.relative_to(self.path)): info for path, info in entries}
        return {name: info for name, info in info_by_name.items() if not _is_hidden(name)}

    def _iter_local_files(self, recursive: bool) -> Iterator[tuple[Path, FileInfo]]:
        # Unlike glob, os.walk tolerates a directory that is removed meanwhile.
        for parent, _, names in islice(os.walk(self.path), None if recursive else 1):
            for name in names:
                path = Path(parent, name)
                try:
                    status = path.stat()
                except FileNotFoundError:
                    continue
                yield path, FileInfo(status.st_size, status.st_mtime)

    def _iter_s3_files(self, recursive: bool) -> Iterator[tuple[Path, FileInfo]]:
        from pyarrow.fs import FileSelector

        with self._connect_s3() as s3:
            entries = s3.get_file_info(FileSelector(str(self.path), allow_not_found=True, recursive=recursive))
        for entry in entries:
            if entry.is_file:
                yield Path(entry.path), FileInfo(entry.size, entry.mtime_ns / 1e9)

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        """Open the file `name` for binary reading, with random access."""
        if self.is_local:
            with (self.path / name).open("rb") as file:
                yield file
        else:
            with self._connect_s3() as s3, s3.open_input_file(str(self.path / name)) as file:
                yield file

    def read_json(self, name: str) -> dict[str, Any]:
        """Return the content of the versioned JSON file `name`."""
        with self.open(name) as file:
            return parse_versioned_json(f"{self.address}/{name}", file.read())

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        """Atomically write `content` as the versioned JSON file `name`."""
        with tempfile.TemporaryDirectory() as temporary_directory:
            local_path = Path(temporary_directory, name)
            write_json(local_path, content)
            self.upload_file(local_path, name)

    def upload_file(self, local_path: Path, name: str) -> None:
        """Copy `local_path` to the relative path `name`, atomically replacing any existing file."""
        if self.is_local:
            with atomic_write(self.path / name) as temporary_path:
                shutil.copyfile(local_path, temporary_path)
        else:
            from pyarrow.fs import LocalFileSystem, copy_files

            with self._connect_s3() as s3:
                copy_files(
                    str(local_path.absolute()),
                    str(self.path / name),
                    source_filesystem=LocalFileSystem(),
                    destination_filesystem=s3,
                )

    def remove_file(self, name: str) -> None:
        """Delete the file at the relative path `name`. A missing file is not an error."""
        if self.is_local:
            (self.path / name).unlink(missing_ok=True)
        else:
            with self._connect_s3() as s3, suppress(FileNotFoundError):
                s3.delete_file(str(self.path / name))

    def copy_to(self, target: "StorageDirectory", recursive: bool = True) -> None:
        """Copy the files to `target`, each atomically. At least one of the two directories must be local.

        Arrays and Parquet files never change, so those that `target` already has are skipped.
        """
        if target == self:
            return
        skipped_names = {name for name in target.list_files(recursive) if name.endswith(IMMUTABLE_SUFFIXES)}
        for name in sorted(set(self.list_files(recursive)) - skipped_names, key=_get_copy_order):
            if self.is_local:
                target.upload_file(self.path / name, name)
            else:
                self._download_file(name, target.path / name)

    def _download_file(self, name: str, local_path: Path) -> None:
        with atomic_write(local_path) as temporary_path, self.open(name) as source, temporary_path.open("wb") as target:
            shutil.copyfileobj(source, target, DOWNLOAD_BUFFER_BYTES)

    @contextmanager
    def open_local_copy(self) -> Iterator[Path]:
        """Yield a local path with the directory's files: its own path, or a temporary download if it is in S3."""
        if self.is_local:
            self.path.mkdir(parents=True, exist_ok=True)
            yield self.path
            return
        with open_temporary_directory() as local_directory:
            self.copy_to(StorageDirectory.from_address(local_directory))
            yield local_directory

    def remove(self) -> None:
        """Delete the directory so that an interrupted deletion never leaves one that appears complete."""
        if self.is_local:
            remove_directory(self.path)
        else:
            for name in sorted(self.list_files(), key=_get_copy_order, reverse=True):
                self.remove_file(name)
            with self._connect_s3() as s3, suppress(FileNotFoundError):
                s3.delete_dir(str(self.path))  # pyarrow writes an empty object for each directory that it empties

    @contextmanager
    def _connect_s3(self) -> Iterator[Any]:
        """Yield pyarrow's S3 file system, and convert an AWS error in the block to StorageError."""
        try:
            yield _get_s3_file_system()
        except OSError as error:
            if "AWS" not in str(error):
                raise
            raise StorageError(
                f"Cannot use {self.address}: {str(error).rstrip('.')}. Check that the bucket exists, and check "
                "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION and AWS_ENDPOINT_URL."
            ) from None


def _is_hidden(name: str) -> bool:
    """Return whether any component of the relative path `name` starts with a dot."""
    return "/." in f"/{name}"


def _get_copy_order(name: str) -> int:
    """Return a sort key that puts ordinary files first, and then the COMPLETION_MARKERS in their order."""
    base_name = PurePosixPath(name).name
    return COMPLETION_MARKERS.index(base_name) if base_name in COMPLETION_MARKERS else -1


@cache
def _get_s3_file_system() -> Any:
    """Return this process's S3 client, which is configured by the AWS environment variables."""
    os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")  # the SDK would query a cloud metadata address
    from pyarrow.fs import AwsStandardS3RetryStrategy, S3FileSystem

    return S3FileSystem(
        endpoint_override=os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"),
        connect_timeout=5,
        request_timeout=60,
        retry_strategy=AwsStandardS3RetryStrategy(MAX_S3_ATTEMPTS),
    )
