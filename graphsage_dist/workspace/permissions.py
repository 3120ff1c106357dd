"""Keep the payments in a workspace or storage directory private from other users of the machine."""

import os
import stat
from contextlib import suppress
from pathlib import Path

from graphsage_dist.utils.logging import log

DATA_DIRECTORIES = ("snapshots", "runs", "sweeps", "fraud", "drift", "history")

# The entries that this package creates at the top level of a workspace or a storage, without dots and suffixes.
TOP_LEVEL_NAMES = {
    *DATA_DIRECTORIES,
    "neo4j",
    "mirror",
    "live",
    "version",
    "publishing",
    "storage",
    "storages",
    "erasures",
    "unjudged",
    "graph",
    "refresh",
}


def create_private_directory(root: Path, data_directory_names: tuple[str, ...]) -> None:
    """Create `root` with mode 700, or remove world access from the data in an existing one.

    Group access stays if it is deliberate: `root` denies world access, is group-writable or setgid, or has an ACL.
    If `root` also serves another purpose or belongs to another user, its mode stays, and the subdirectories
    `data_directory_names` are restricted instead.
    """
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = root.stat()
    if not status.st_mode & stat.S_IRWXO:
        return
    is_shared = status.st_mode & (stat.S_IWGRP | stat.S_ISGID) or _has_access_control_list(root)
    denied_bits = stat.S_IRWXO if is_shared else stat.S_IRWXO | stat.S_IRWXG
    private_mode = stat.S_IMODE(status.st_mode) & ~denied_bits
    subdirectories = [root / name for name in data_directory_names]
    directories = [root] if _is_dedicated_directory(root, status) else subdirectories
    for directory in directories:
        try:
            directory.mkdir(mode=private_mode, exist_ok=True)
            if directory.stat().st_mode & stat.S_IRWXO:
                directory.chmod(private_mode)
        except OSError as error:  # another owner, a read-only mount, or a file system without modes
            log.warning("Cannot remove world access from %s: %s.", directory, error.strerror)


def _is_dedicated_directory(root: Path, status: os.stat_result) -> bool:
    """Return whether `root` belongs to this user and serves only this package."""
    entry_names = {path.name.lstrip(".").partition(".")[0] for path in root.iterdir()}
    if not entry_names <= TOP_LEVEL_NAMES or root == Path.cwd():
        return False
    is_sticky = status.st_mode & stat.S_ISVTX  # as /tmp is
    return not is_sticky and status.st_uid == os.geteuid()


def _has_access_control_list(directory: Path) -> bool:
    with suppress(OSError):
        return "system.posix_acl_access" in os.listxattr(directory)
    return False
