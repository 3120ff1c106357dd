"""Atomic and durable writes and removals, and temporary directories."""

import errno
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from graphsage_dist.utils.locks import hold_file_lock, try_lock_handle

# Suffixes of the hidden files and directories that exist during a write or a removal.
SCRATCH_SUFFIX = ".partial"
SCRATCH_LOCK_SUFFIX = ".writing"
LOCK_SUFFIX = ".lock"
REMOVED_SUFFIX = ".removed"

TEMPORARY_DIRECTORY_PREFIX = "gsage-"
IN_USE_LOCK_FILE = ".in-use"  # locked by the process that owns a temporary directory


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file, directory or link, which is renamed to `path` if the block succeeds.

    The content is flushed to disk before the rename, so `path` is complete even after a power loss.
    """
    with open_scratch_directory(path.with_name(f".{path.name}")) as scratch_directory:
        temporary_path = scratch_directory / path.name
        yield temporary_path
        _sync_tree(temporary_path)
        temporary_path.replace(path)
    _sync_path(path.parent)


@contextmanager
def open_scratch_directory(stem: Path) -> Iterator[Path]:
    """Yield an empty directory, whose path is `stem` plus a suffix, and delete it after the block.

    Another process with the same `stem` blocks until the directory is deleted.
    """
    create_directory(stem.parent)
    directory = stem.with_name(stem.name + SCRATCH_SUFFIX)
    with hold_file_lock(stem.with_name(stem.name + SCRATCH_LOCK_SUFFIX)):
        shutil.rmtree(directory, ignore_errors=True)  # a killed process may have left it
        directory.mkdir()
        try:
            yield directory
        finally:
            shutil.rmtree(directory)


def create_directory(directory: Path) -> None:
    """Create `directory` and its missing ancestors, and flush each new directory entry to disk."""
    if not directory.is_dir():
        create_directory(directory.parent)
        directory.mkdir(exist_ok=True)
        _sync_path(directory.parent)


def remove_directory(directory: Path) -> None:
    """Delete `directory` if it exists. It is renamed first, so an interruption never leaves it partly deleted."""
    hidden_path = directory.with_name(f".{directory.name}.{secrets.token_hex(4)}{REMOVED_SUFFIX}")
    try:
        directory.rename(hidden_path)
    except FileNotFoundError:
        return
    _sync_path(directory.parent)
    shutil.rmtree(hidden_path, ignore_errors=True)


def _sync_tree(path: Path) -> None:
    """Flush a file, or a directory with all its contents. A symbolic link is flushed with its parent directory."""
    if path.is_symlink():
        return
    if path.is_dir():
        for child in path.iterdir():
            _sync_tree(child)
    _sync_path(path)


def _sync_path(path: Path) -> None:
    """Flush one file, or the entries of one directory, to disk."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except PermissionError:  # a directory may be writable without being readable
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems cannot flush a directory
            raise
    finally:
        os.close(descriptor)


@contextmanager
def open_temporary_directory(parent: str | None = None) -> Iterator[Path]:
    """Yield a new directory in `parent`, by default $TMPDIR, and delete it after the block.

    The directories that killed processes left in `parent` are deleted first.
    """
    for directory in Path(parent or tempfile.gettempdir()).glob(f"{TEMPORARY_DIRECTORY_PREFIX}*"):
        with suppress(OSError), (directory / IN_USE_LOCK_FILE).open() as handle:
            if try_lock_handle(handle):
                shutil.rmtree(directory)
    with tempfile.TemporaryDirectory(prefix=TEMPORARY_DIRECTORY_PREFIX, dir=parent, ignore_cleanup_errors=True) as name:
        directory = Path(name)
        # Lock before renaming: another process that found IN_USE_LOCK_FILE unlocked would delete the directory.
        with hold_file_lock(directory / ".new"):
            (directory / ".new").rename(directory / IN_USE_LOCK_FILE)
            yield directory


def build_directory_once(directory: Path, build: Callable[[Path], None]) -> Path:
    """Create `directory` unless it exists, and return it. `build` receives an empty temporary directory to fill.

    Of several concurrent processes, only one calls `build`. A directory that exists is always complete.
    """
    if directory.exists():
        return directory
    create_directory(directory.parent)
    with hold_file_lock(directory.with_name(f".{directory.name}{LOCK_SUFFIX}")):
        if not directory.exists():
            with atomic_write(directory) as temporary_path:
                temporary_path.mkdir()
                build(temporary_path)
    return directory


def update_symlink(link: Path, target: Path) -> None:
    """Atomically make `link` a symbolic link to `target`. It is relative, so that a workspace can be moved."""
    with atomic_write(link) as temporary_path:
        temporary_path.symlink_to(target.relative_to(link.parent))
