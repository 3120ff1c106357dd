"""Find and delete rows of the Parquet files of a snapshot, run or study, one batch at a time."""

import numpy as np

from graphsage_dist.erasure.artifacts import NODE_KEY_COLUMNS, Artifact, KeyColumns
from graphsage_dist.erasure.journal import StagedChanges
from graphsage_dist.erasure.node import ErasedNode


def compute_node_row_mask(
    artifact: Artifact, file_name: str, node: ErasedNode, key_columns: KeyColumns = NODE_KEY_COLUMNS
) -> np.ndarray:
    """Return a boolean mask of the file's rows whose `key_columns` hold the id and the type of `node`."""
    batch_masks = [node.match_rows(batch, key_columns) for batch in artifact.iter_batches(file_name, list(key_columns))]
    return np.concatenate(batch_masks) if batch_masks else np.zeros(0, bool)


def delete_rows(changes: StagedChanges, artifact: Artifact, file_name: str, deleted_mask: np.ndarray) -> None:
    """Add to `changes` a copy of the file without the rows where `deleted_mask` is true, if there are any."""
    if deleted_mask.any():
        changes.replace_parquet(artifact, file_name, lambda batch, row_slice: batch.filter(~deleted_mask[row_slice]))
