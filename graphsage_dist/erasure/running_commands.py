"""Detect running commands that would conflict with an erasure."""

from contextlib import suppress

from graphsage_dist.errors import Failure
from graphsage_dist.utils.files import LOCK_SUFFIX
from graphsage_dist.utils.locks import try_lock_handle
from graphsage_dist.workspace.layout import Workspace


def check_no_training_in_progress(workspace: Workspace) -> None:
    """Raise `Failure` if a command holds the lock of a run or a fraud study.

    Waiting could deadlock: `fraud` requests the graph lock, which `erase` holds, while it holds its study's lock.
    """
    lock_pattern = f"*/{LOCK_SUFFIX}"
    for lock_path in [*workspace.runs.glob(lock_pattern), *workspace.fraud.glob(lock_pattern)]:
        with suppress(FileNotFoundError), lock_path.open() as lock_file:
            if not try_lock_handle(lock_file):
                raise Failure(
                    f"Another command is working on {lock_path.parent.resolve()}. "
                    "Wait for it or stop it, and then run `erase` again."
                )
