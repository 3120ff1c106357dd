"""Preview a feed, which is the new data of one refresh, so that it can be audited before it is written to Neo4j.

A feed consists of loads: input files whose rows are staged on disk. Each load here is planned, which means that
deduplication has given each of its rows a `RowStatus`.
"""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from graphsage_dist.embeddings.table import find_node_rows
from graphsage_dist.graph.arrow_tables import iter_groups
from graphsage_dist.graph.snapshot import NO_TIME, Transactions
from graphsage_dist.graph.writer import GraphData
from graphsage_dist.ingest.hashing import get_epoch_microseconds
from graphsage_dist.ingest.loads import Load, RowStatus
from graphsage_dist.utils.time import Period


class FeedTimes(NamedTuple):
    """The timestamps, in milliseconds, of a feed's dated rows."""

    added: np.ndarray = np.empty(0, np.int64)  # of the transactions that are not in the graph yet
    corrected: np.ndarray = np.empty(0, np.int64)  # of the rows that overwrite a stored transaction

    @classmethod
    def from_loads(cls, loads: Sequence[Load]) -> Self:
        """Collect the timestamps of the planned `loads`."""
        added_chunks = [np.empty(0, np.int64)]
        corrected_chunks = [np.empty(0, np.int64)]
        for load in loads:
            for batch in load.iter_batches():
                times = _get_timestamps(batch.rows)
                is_dated = times != NO_TIME
                added_chunks.append(times[is_dated & (batch.statuses == RowStatus.NEW)])
                corrected_chunks.append(times[is_dated & (batch.statuses == RowStatus.CORRECTED)])
        return cls(np.concatenate(added_chunks), np.concatenate(corrected_chunks))

    def has_time_in(self, period: Period) -> bool:
        """Return whether any added or corrected row is dated in `period`."""
        return bool(period.contains(self.added).any() or period.contains(self.corrected).any())

    def exclude_periods(self, periods: Sequence[Period]) -> "FeedTimes":
        """Return the timestamps that lie in none of `periods`."""
        added, corrected = self
        for period in periods:
            added = added[~period.contains(added)]
            corrected = corrected[~period.contains(corrected)]
        return FeedTimes(added, corrected)


def overlay_loads(graph: GraphData, loads: Sequence[Load], staged_nodes: pa.Table) -> GraphData:
    """Return a lazy view of `graph` with the new rows of the planned `loads`. Its nodes have only `id` and `type`.

    `staged_nodes` has the `id` and `type` of the loads' nodes, in the order by which the staged rows refer to them.
    """
    node_indices = find_node_rows(graph.nodes, staged_nodes).copy()  # each staged node's row in the result
    is_new = node_indices < 0
    node_indices[is_new] = len(graph.nodes) + np.arange(is_new.sum())
    stored_nodes = graph.nodes.select(["id", "type"])
    new_nodes = staged_nodes.filter(is_new).select(["id", "type"]).cast(stored_nodes.schema)

    def iter_new_rows() -> Iterator[tuple[str, Transactions, pa.Table]]:
        for batch in chain.from_iterable(load.iter_batches() for load in loads):
            rows, endpoints = batch.select_rows(RowStatus.NEW)
            indexed_rows = rows.select(["relationship"]).append_column("index", pa.arange(0, len(rows)))
            for group_key, group in iter_groups(indexed_rows, ["relationship"]):
                row_indices = group["index"].to_numpy()
                table = rows.take(row_indices)
                sources, targets = node_indices[endpoints[:, row_indices]]
                chunk = Transactions(sources, targets, table["amount"].to_numpy(), _get_timestamps(table))
                yield group_key["relationship"], chunk, table

    def iter_chunks() -> Iterator[tuple[str, Transactions]]:
        yield from graph.transaction_chunks()
        for relationship, chunk, _ in iter_new_rows():
            yield relationship, chunk

    def iter_columns() -> Iterator[pa.Table]:
        yield from graph.columns()
        for _, _, table in iter_new_rows():
            yield table

    nodes = pa.concat_tables([stored_nodes, new_nodes])
    return graph._replace(nodes=nodes, transaction_chunks=iter_chunks, columns=iter_columns, isolated_mask=False)


def _get_timestamps(rows: pa.Table) -> np.ndarray:
    """Return the time of each staged row in milliseconds since 1970, or NO_TIME if it is undated."""
    times = get_epoch_microseconds(rows)
    return np.where(times == NO_TIME, NO_TIME, times // 1000)
