"""Locks between processes, on files and on directories."""

import errno
import fcntl
import os
import resource
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO, Any, Self

from graphsage_dist.errors import InputError
from graphsage_dist.utils.logging import log


@contextmanager
def hold_file_lock(path: Path, holder_description: str | None = None) -> Iterator[None]:
    """Hold an exclusive lock on the file `path`, which is deleted on release. The lock ends if the process dies.

    If the lock is taken, block until it is free, and log that the command waits for `holder_description`.
    """
    with try_file_lock(path) as is_locked:
        if is_locked:
            yield
            return
    if holder_description:
        log.info("  waiting for %s", holder_description)
    with _acquire_file_lock(path, blocking=True):
        yield


def try_file_lock(path: Path) -> AbstractContextManager[bool]:
    """Like `hold_file_lock`, but yield False at once if another holder has the lock, and True otherwise."""
    return _acquire_file_lock(path, blocking=False)


@contextmanager
def _acquire_file_lock(path: Path, blocking: bool) -> Iterator[bool]:
    """Yield whether the lock was acquired. If so, hold it for the block, and then delete the file."""
    while True:
        with path.open("a") as handle:
            if blocking:
                fcntl.flock(handle, fcntl.LOCK_EX)
            elif not try_lock_handle(handle):
                yield False
                return
            # The previous holder may have unlinked this inode, and a lock on it would exclude no later process.
            if _is_same_file(handle.fileno(), path):
                try:
                    yield True
                finally:
                    if _is_same_file(handle.fileno(), path):
                        path.unlink(missing_ok=True)
                return


def _is_same_file(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):
            raise
        return False


class DirectoryLease:
    """A shared lock on a directory, which stops `prune` from removing it.

    It lasts until the end of a `with` block, or else until the object is garbage-collected or the process ends.
    With `exclusive`, the constructor raises BlockingIOError if any other lease exists.
    """

    def __init__(self, directory: Path, exclusive: bool = False) -> None:
        descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
        self.release = weakref.finalize(self, os.close, descriptor)
        _raise_descriptor_limit(descriptor)
        operation = (fcntl.LOCK_EX | fcntl.LOCK_NB) if exclusive else fcntl.LOCK_SH
        try:
            fcntl.flock(descriptor, operation)
            if not _is_same_file(descriptor, directory):
                raise InputError(f"{directory} was removed while this command waited for it. Run the command again.")
        except BaseException:
            self.release()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


def _raise_descriptor_limit(descriptor: int) -> None:
    """Double the soft limit on open files once half is used. A backfill leases up to a thousand snapshots."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft_limit < min(2 * descriptor, hard_limit):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(2 * soft_limit, hard_limit), hard_limit))


def try_lock_handle(handle: IO[Any]) -> bool:
    """Try to lock an open file exclusively, without blocking, and return whether that succeeded."""
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
