"""Node features from the user's transaction columns: their means over each node's sent and received transactions."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import torch

from graphsage_dist.features.aggregates import SIDE_NAMES, list_incident_edge_types
from graphsage_dist.features.column_encoder import ColumnEncoder
from graphsage_dist.graph.relations import SOURCE_SIDE, TARGET_SIDE
from graphsage_dist.graph.snapshot import MIN_BUDGETED_COLUMNS
from graphsage_dist.graph.view import SnapshotView
from graphsage_dist.utils.arrays import allocate_scratch_array

MAX_SAMPLED_CELLS = 1 << 23  # rows times columns on which the encoders are fitted


def sample_columns(view: SnapshotView, edge_types: Sequence[int], names: Sequence[str]) -> pa.Table:
    """Return the columns `names` of every n-th transaction before the view's cutoff. `edge_types` holds indices.

    The stride n limits the sample to about MAX_SAMPLED_CELLS, and is independent of transactions after the cutoff.
    """
    transaction_count = sum(len(chunk.time) for index in edge_types for chunk in view.iter_transaction_chunks(index))
    stride = transaction_count * max(len(names), MIN_BUDGETED_COLUMNS) // MAX_SAMPLED_CELLS + 1
    samples = []
    preceding_row_count = 0
    for edge_type_index in edge_types:
        for _, table in view.iter_transactions_with_columns(edge_type_index, names):
            first_row = -preceding_row_count % stride  # continues the stride across chunks
            samples.append(table.take(np.arange(first_row, len(table), stride)))
            preceding_row_count += len(table)
    if not samples:
        return pa.schema(dict.fromkeys(names, pa.float64())).empty_table()
    return pa.concat_tables(samples)


def get_edge_column_mean_names(encoders: Sequence[ColumnEncoder]) -> list[str]:
    """Return the name of each column of `iter_edge_column_means`, such as "sent channel is web"."""
    return [f"{side} {name}" for side in SIDE_NAMES for encoder in encoders for name in encoder.output_names]


def iter_edge_column_means(
    view: SnapshotView, node_type_index: int, encoders: Sequence[ColumnEncoder]
) -> Iterator[np.ndarray]:
    """Yield the means of the `encoders`' outputs for a node type, in (nodes, means) chunks, with NaN for no data."""
    tables = [_sum_encoded_columns(view, node_type_index, side, encoders) for side in (SOURCE_SIDE, TARGET_SIDE)]
    for rows in view.topology.iter_node_chunks(node_type_index):
        means = []
        for table in tables:
            sums, counts = np.hsplit(table[rows], 2)
            means.append(sums / np.where(counts > 0, counts, np.nan))
        yield np.hstack(means)


def _sum_encoded_columns(
    view: SnapshotView, node_type_index: int, side: int, encoders: Sequence[ColumnEncoder]
) -> np.ndarray:
    """Return (nodes, 2 * outputs) for one side: each output's sum, followed by the number of terms in each sum."""
    output_count = sum(len(encoder.output_names) for encoder in encoders)
    node_count = view.topology.node_counts[node_type_index]
    table = allocate_scratch_array(view.directory, np.float64, node_count, 2 * output_count)
    table[:] = 0
    names = [encoder.name for encoder in encoders]
    for edge_type_index in list_incident_edge_types(view, node_type_index, side):
        for chunk, columns in view.iter_transactions_with_columns(edge_type_index, names):
            values = np.hstack([encoder.encode(columns[encoder.name]) for encoder in encoders])
            is_present = np.isfinite(values)
            terms = np.hstack([np.where(is_present, values, 0), is_present], dtype=np.float64)
            nodes = chunk.source if side == SOURCE_SIDE else chunk.target
            torch.from_numpy(table).index_add_(0, torch.tensor(nodes), torch.from_numpy(terms))
    return table
