"""Erase a node and its transactions from a snapshot.

The snapshot keeps its name, which runs and studies refer to, and its schema, even if a type becomes empty. All other
nodes keep their order, even without a remaining transaction, so that a run's embedding rows still match the nodes.
`erased_node_count` in the manifest records that the name is no longer a hash of the snapshot's data.
"""

from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from graphsage_dist.erasure.artifacts import Artifact
from graphsage_dist.erasure.journal import StagedChanges
from graphsage_dist.erasure.node import ErasedNode
from graphsage_dist.erasure.tables import compute_node_row_mask, delete_rows
from graphsage_dist.graph.schema import EdgeType
from graphsage_dist.graph.snapshot import (
    NO_TRANSACTIONS,
    TRANSACTION_ARRAY_NAMES,
    Snapshot,
    Transactions,
    get_time_bounds,
)
from graphsage_dist.utils.arrays import open_array_writer
from graphsage_dist.utils.time import format_iso_timestamp
from graphsage_dist.workspace.record_files import MANIFEST_FILE


class NodeLocation(NamedTuple):
    """The row of the erased node in one snapshot."""

    node_type: str
    node_index: int  # among the snapshot's nodes of that type
    global_index: int  # among all of the snapshot's nodes

    def match_transactions(self, edge_type: EdgeType, transactions: Transactions) -> np.ndarray:
        """Return a boolean mask of the `transactions`, of type `edge_type`, that the node sent or received."""
        is_sent = (transactions.source == self.node_index) & (edge_type.source == self.node_type)
        is_received = (transactions.target == self.node_index) & (edge_type.target == self.node_type)
        return is_sent | is_received

    def renumber_endpoints(self, edge_type: EdgeType, transactions: Transactions) -> Transactions:
        """Return `transactions` with its node indices adjusted for the deletion of the erased node's row."""
        return transactions._replace(
            source=self._renumber_indices(edge_type.source, transactions.source),
            target=self._renumber_indices(edge_type.target, transactions.target),
        )

    def _renumber_indices(self, node_type: str, node_indices: np.ndarray) -> np.ndarray:
        if node_type != self.node_type:
            return node_indices
        return np.where(node_indices > self.node_index, node_indices - 1, node_indices)


def locate_node(artifact: Artifact, node: ErasedNode) -> NodeLocation | None:
    """Return the location of `node` in the complete snapshot `artifact`, or None if the snapshot does not have it."""
    manifest = artifact.read_json(MANIFEST_FILE)
    if node.type not in manifest["node_types"]:
        return None
    node_type_index = manifest["node_types"].index(node.type)
    node_mask = compute_node_row_mask(artifact, f"nodes-{node_type_index}.parquet", node)
    if not node_mask.any():
        return None
    node_index = int(node_mask.argmax())
    node_type_offset = sum(manifest["node_counts"][:node_type_index])
    return NodeLocation(node.type, node_index, node_type_offset + node_index)


def erase_from_snapshot(changes: StagedChanges, artifact: Artifact, location: NodeLocation) -> None:
    """Stage the snapshot `artifact` without the node at `location`, its transactions, and the caches in views/."""
    manifest = artifact.read_json(MANIFEST_FILE)
    node_type_index = manifest["node_types"].index(location.node_type)
    node_mask = np.arange(manifest["node_counts"][node_type_index]) == location.node_index
    delete_rows(changes, artifact, f"nodes-{node_type_index}.parquet", node_mask)
    manifest["node_counts"][node_type_index] -= 1

    time_bounds = []  # the first and last time of the remaining transactions of each chunk
    with artifact.open_local_directory() as directory:
        snapshot = Snapshot(directory)
        for edge_type_index, edge_type in enumerate(snapshot.schema.edge_types):
            remaining_count = 0
            for chunk in snapshot.iter_transaction_chunks(edge_type):
                remaining_times = chunk.time[~location.match_transactions(edge_type, chunk)]
                remaining_count += len(remaining_times)
                time_bounds += get_time_bounds(remaining_times)
            if location.node_type in (edge_type.source, edge_type.target):
                _rewrite_transaction_arrays(changes, artifact, snapshot, edge_type_index, location)
            if snapshot.columns and remaining_count < manifest["transaction_counts"][edge_type_index]:
                _rewrite_transaction_columns(changes, artifact, snapshot, edge_type_index, location)
            manifest["transaction_counts"][edge_type_index] = remaining_count

    manifest["first"] = format_iso_timestamp(min(time_bounds)) if time_bounds else None
    manifest["last"] = format_iso_timestamp(max(time_bounds)) if time_bounds else None
    manifest["erased_node_count"] = manifest.get("erased_node_count", 0) + 1
    changes.replace_json(artifact, MANIFEST_FILE, manifest)
    changes.delete_directory(artifact, "views")


def _rewrite_transaction_arrays(
    changes: StagedChanges, artifact: Artifact, snapshot: Snapshot, edge_type_index: int, location: NodeLocation
) -> None:
    """Stage one edge type's source, target, amount and time arrays without the node's transactions, and renumbered."""
    edge_type = snapshot.schema.edge_types[edge_type_index]
    with ExitStack() as stack:
        append_functions = []
        for array_name, empty_array in zip(TRANSACTION_ARRAY_NAMES, NO_TRANSACTIONS, strict=True):
            path = stack.enter_context(changes.replace_file(artifact, f"{array_name}-{edge_type_index}.npy"))
            append_functions.append(stack.enter_context(open_array_writer(path, empty_array.dtype)))
        for chunk in snapshot.iter_transaction_chunks(edge_type):
            remaining_transactions = chunk.take(~location.match_transactions(edge_type, chunk))
            remaining_transactions = location.renumber_endpoints(edge_type, remaining_transactions)
            for append_array, array in zip(append_functions, remaining_transactions, strict=True):
                append_array(array)


def _rewrite_transaction_columns(
    changes: StagedChanges, artifact: Artifact, snapshot: Snapshot, edge_type_index: int, location: NodeLocation
) -> None:
    """Stage one edge type's table of transaction properties without the rows of the node's transactions."""
    edge_type = snapshot.schema.edge_types[edge_type_index]
    transactions = snapshot.get_transactions(edge_type)

    def filter_batch(batch: pa.Table, row_slice: slice) -> pa.Table:
        return batch.filter(~location.match_transactions(edge_type, transactions.take(row_slice)))

    changes.replace_parquet(artifact, f"columns-{edge_type_index}.parquet", filter_batch)
