"""Find the exclusive values of the erased node: the attribute and transaction column values that no other node has.

Models, plot legends and drift tables list such values without an id, so they must be erased too.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphsage_dist.erasure.artifacts import NODE_KEY_COLUMNS, Artifact, ArtifactKind
from graphsage_dist.erasure.node import ErasedNode
from graphsage_dist.erasure.snapshots import locate_node
from graphsage_dist.graph.snapshot import Snapshot
from graphsage_dist.workspace.record_files import MANIFEST_FILE
from graphsage_dist.workspace.run import RunFile


def add_exclusive_values(node: ErasedNode, artifacts: Sequence[Artifact], column_names: set[str]) -> ErasedNode:
    """Return `node` with its exclusive values of all attributes, and of the transaction columns `column_names`.

    A value is exclusive only if no other node has it in any of `artifacts`.
    """
    snapshot_artifacts = [artifact for artifact in artifacts if artifact.is_complete_snapshot]
    return replace(
        node,
        exclusive_attribute_values=_find_exclusive_attribute_values(node, artifacts),
        exclusive_column_values=_find_exclusive_column_values(node, snapshot_artifacts, column_names),
    )


def _find_exclusive_attribute_values(node: ErasedNode, artifacts: Sequence[Artifact]) -> dict[str, set[str]]:
    """Return the values that only `node` has, by attribute name.

    The first pass collects the node's values and the second drops the shared ones, so no set grows with the graph.
    """
    attribute_tables = list(_iter_attribute_tables(artifacts))
    candidate_values: dict[str, set[str]] = defaultdict(set)
    for artifact, file_name in attribute_tables:
        for batch in artifact.iter_batches(file_name):
            node_rows = batch.filter(node.match_rows(batch))
            for name in _get_attribute_names(batch):
                candidate_values[name] |= _collect_distinct_values(node_rows[name])

    for artifact, file_name in attribute_tables:
        candidate_names = [name for name, values in candidate_values.items() if values]
        if not candidate_names:
            break
        for batch in artifact.iter_batches(file_name, [*NODE_KEY_COLUMNS, *candidate_names]):
            other_node_rows = batch.filter(~node.match_rows(batch))
            for name in _get_attribute_names(batch):
                other_values = other_node_rows[name].cast(pa.string())
                is_shared = pc.is_in(other_values, pa.array(candidate_values[name], pa.string()))
                candidate_values[name] -= _collect_distinct_values(other_values.filter(is_shared))
    return dict(candidate_values)


def _iter_attribute_tables(artifacts: Sequence[Artifact]) -> Iterator[tuple[Artifact, str]]:
    """Yield the artifact and the file name of each table of node attributes, in snapshots and in runs."""
    for artifact in artifacts:
        for file_name in artifact.list_node_tables():
            if artifact.kind == ArtifactKind.SNAPSHOT or file_name == RunFile.ATTRIBUTES:
                yield artifact, file_name


def _get_attribute_names(node_table: pa.Table) -> list[str]:
    return node_table.schema.names[len(NODE_KEY_COLUMNS) :]


def _find_exclusive_column_values(
    node: ErasedNode, snapshot_artifacts: Sequence[Artifact], column_names: set[str]
) -> dict[str, set[str]]:
    """Return the values that only the transactions of `node` have, by column name.

    The columns are categorical, so all of their distinct values fit in memory.
    """
    node_values: dict[str, set[str]] = {name: set() for name in column_names}
    other_values: dict[str, set[str]] = {name: set() for name in column_names}
    for artifact in snapshot_artifacts:
        for table, node_mask in _iter_transaction_columns(artifact, node, column_names):
            for name in table.schema.names:
                node_values[name] |= _collect_distinct_values(table[name].filter(node_mask))
                other_values[name] |= _collect_distinct_values(table[name].filter(~node_mask))
    return {name: node_values[name] - other_values[name] for name in column_names}


def _iter_transaction_columns(
    artifact: Artifact, node: ErasedNode, column_names: set[str]
) -> Iterator[tuple[pa.Table, np.ndarray]]:
    """Yield chunks of a snapshot's `column_names`, each with a boolean mask of the transactions of `node`."""
    manifest = artifact.read_json(MANIFEST_FILE)
    available_names = sorted(column_names.intersection(manifest.get("columns", [])))
    if not available_names:
        return
    location = locate_node(artifact, node)
    with artifact.open_local_directory() as directory:
        snapshot = Snapshot(directory)
        for edge_type in snapshot.schema.edge_types:
            for transactions, table in snapshot.iter_transactions_with_columns(edge_type, available_names):
                if location:
                    yield table, location.match_transactions(edge_type, transactions)
                else:
                    yield table, np.zeros(len(table), bool)


def _collect_distinct_values(column: pa.ChunkedArray) -> set[str]:
    return set(pc.unique(column.cast(pa.string())).drop_null().to_pylist())
