"""Record the start and the completion of an erasure in erasures.json, which every other command checks.

A root is the workspace's directory or its shared storage. Each root has its own erasures.json.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from graphsage_dist.erasure.journal import recover_journal
from graphsage_dist.erasure.running_commands import check_no_training_in_progress
from graphsage_dist.retention.orphaned_files import remove_orphaned_files
from graphsage_dist.utils.locks import hold_file_lock
from graphsage_dist.utils.object_store import StorageDirectory
from graphsage_dist.workspace.erasure_guard import ERASURE_LOCK_FILE, ErasureState
from graphsage_dist.workspace.layout import Workspace


def list_roots(workspace: Workspace) -> list[StorageDirectory]:
    """Return the workspace's directory, followed by its storage if it has one."""
    roots = [StorageDirectory.from_address(workspace.root)]
    if workspace.storage:
        roots.append(workspace.storage)
    return roots


def list_pending_node_types(workspace: Workspace) -> set[str]:
    """Return the node type of each erasure that has started in a root and has not completed."""
    states = [ErasureState.read(root) for root in list_roots(workspace)]
    return {state.pending_node_type for state in states if state.pending_node_type is not None}


@contextmanager
def record_erasure(workspace: Workspace, node_type: str) -> Iterator[None]:
    """Mark an erasure of a `node_type` node as in progress in each root, and as complete if the block succeeds.

    Before the block, the journal of an interrupted erasure is recovered. After it, the temporary files of killed
    commands are removed, since they may contain the erased node's data.
    """
    check_no_training_in_progress(workspace)
    workspace.create()
    workspace.create_storage()
    roots = list_roots(workspace)
    disk_roots = [root for root in roots if root.is_local]
    with ExitStack() as stack:
        for root in disk_roots:
            stack.enter_context(hold_file_lock(root.path / ERASURE_LOCK_FILE, "another `erase` or `prune`"))
        for root in roots:
            replace(ErasureState.read(root), pending_node_type=node_type).write(root)
            recover_journal(root)
        if workspace.storage:
            workspace.erasure_guard.delete_stale_copies(ErasureState.read(workspace.storage).erasure_count)
        yield
        for root in disk_roots:
            remove_orphaned_files(root.path)
        _record_completion(workspace)


def _record_completion(workspace: Workspace) -> None:
    """Increment the erasure count and clear the pending node type, first in the storage and then in the workspace."""
    local_state = workspace.erasure_guard.read_local_state()
    if workspace.storage:
        storage_erasure_count = ErasureState.read(workspace.storage).erasure_count + 1
        ErasureState(storage_erasure_count).write(workspace.storage)
        local_state.storage_counts[str(workspace)] = storage_erasure_count
    completed_state = replace(local_state, erasure_count=local_state.erasure_count + 1, pending_node_type=None)
    completed_state.write(StorageDirectory.from_address(workspace.root))
