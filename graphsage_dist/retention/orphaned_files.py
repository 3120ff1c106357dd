"""Remove orphaned files: the hidden temporary directories and lock files of commands that were killed."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from graphsage_dist.utils.files import LOCK_SUFFIX, REMOVED_SUFFIX, SCRATCH_LOCK_SUFFIX, SCRATCH_SUFFIX
from graphsage_dist.utils.locks import try_file_lock
from graphsage_dist.workspace.permissions import DATA_DIRECTORIES

# A workspace may be a directory that also has the user's own files, so only these entries of its root are examined.
SCANNED_SUBDIRECTORIES = (*DATA_DIRECTORIES, "mirror")
SCANNED_ROOT_FILES = ("live", "version", "publishing", "storage")

UPLOAD_LOCK_SUFFIX = ".keeping"  # of the lock that `Workspace.upload_directory` holds
LOCK_FILE_SUFFIXES = (LOCK_SUFFIX, SCRATCH_LOCK_SUFFIX, UPLOAD_LOCK_SUFFIX)


def remove_orphaned_files(root: Path) -> dict[Path, int]:
    """Clean the workspace or storage directory `root`, and return the size in bytes of each removed directory.

    A temporary directory or a lock file whose lock is held belongs to a running command, and is not removed.
    """
    removed_bytes = {}
    for path in list(_iter_hidden_paths(root)):
        with suppress(FileNotFoundError):  # its command may have finished since the listing
            if path.name.endswith(REMOVED_SUFFIX):  # an interrupted removal
                removed_bytes[path] = _remove_tree(path)
            elif path.name.endswith(SCRATCH_SUFFIX):  # an atomic write, which may be in progress
                with try_file_lock(path.with_suffix(SCRATCH_LOCK_SUFFIX)) as is_acquired:
                    if is_acquired and path.exists():
                        removed_bytes[path] = _remove_tree(path)
            elif path.name.endswith(LOCK_FILE_SUFFIXES) and path.is_file():
                with try_file_lock(path):
                    pass  # releasing a lock deletes its file
    return removed_bytes


def _iter_hidden_paths(root: Path) -> Iterator[Path]:
    """Yield the paths whose names start with a dot, without descending into hidden directories."""
    for file_name in SCANNED_ROOT_FILES:
        yield from root.glob(f".{file_name}.*")
    yield from root.glob("neo4j/.*")
    for subdirectory in SCANNED_SUBDIRECTORIES:
        for parent, directory_names, file_names in os.walk(root / subdirectory):
            for name in directory_names + file_names:
                if name.startswith("."):
                    yield Path(parent, name)
            directory_names[:] = [name for name in directory_names if not name.startswith(".")]


def _remove_tree(directory: Path) -> int:
    """Delete `directory`, and return its size in bytes."""
    size_bytes = 0
    for parent, _, file_names in os.walk(directory):
        size_bytes += sum(Path(parent, file_name).lstat().st_size for file_name in file_names)
    shutil.rmtree(directory)
    return size_bytes
