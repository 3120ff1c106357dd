"""Erase a node from a run's embeddings, attributes and activity (its transaction counts)."""

from graphsage_dist.erasure.artifacts import Artifact
from graphsage_dist.erasure.journal import StagedChanges
from graphsage_dist.erasure.node import ErasedNode
from graphsage_dist.erasure.tables import compute_node_row_mask, delete_rows
from graphsage_dist.workspace.run import RunFile


def erase_from_run(changes: StagedChanges, run: Artifact, node: ErasedNode) -> None:
    """Add to `changes` a copy of each per-node table of `run`, without the row of `node`."""
    node_masks = {file_name: compute_node_row_mask(run, file_name, node) for file_name in run.list_node_tables()}
    if RunFile.ACTIVITY in run.file_names:
        if RunFile.ATTRIBUTES in node_masks:  # the activity table has the same rows, without ids
            node_masks[RunFile.ACTIVITY] = node_masks[RunFile.ATTRIBUTES]
        else:  # a write or a download was interrupted, so the node's row is unknown
            changes.delete_file(run, RunFile.ACTIVITY)
    for file_name, node_mask in node_masks.items():
        delete_rows(changes, run, file_name, node_mask)
