"""Restrict a graph to the sliding time window that one embedding version is built from.

A link (such as a shared device) is an edge whose time is NO_TIME. Times are milliseconds since 1970.
"""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from graphsage_dist.errors import InputError
from graphsage_dist.graph.snapshot import NO_TIME, Transactions
from graphsage_dist.graph.time_range import find_regular_range
from graphsage_dist.graph.writer import GraphData
from graphsage_dist.utils.time import Period, get_next_second

ALL_TIME = Period(NO_TIME + 1, -NO_TIME)  # contains every transaction, but no undated link


def find_data_period(graph: GraphData) -> Period:
    """Return the period from the first transaction to just after the last, ignoring outlying dates."""
    time_range = find_regular_range(lambda: (chunk.time for _, chunk in graph.transaction_chunks()))
    if not time_range:
        raise InputError("No transaction has a timestamp, so no time window can be selected. Use `run` instead.")
    return Period(time_range.first, get_next_second(time_range.last))


def count_node_transactions(graph: GraphData, period: Period) -> np.ndarray:
    """Return, for each of `graph.nodes`, the int32 number of transactions that it sent or received in `period`."""
    counts = np.zeros(len(graph.nodes), np.int64)
    for _, chunk in graph.transaction_chunks():
        is_in_period = period.contains(chunk.time)
        np.add.at(counts, chunk.source[is_in_period], 1)
        np.add.at(counts, chunk.target[is_in_period], 1)
    return counts.astype(np.int32)


class Window(NamedTuple):
    """The time range of a version's transactions, and the nodes that it retires (excludes as inactive)."""

    period: Period
    is_retired: np.ndarray  # one boolean for each node of the graph

    @classmethod
    def from_graph(cls, graph: GraphData, period: Period, idle_since: int) -> Self:
        """Return the window that retires each node that has transactions, but none from `idle_since` to `period.end`.

        A node whose first transaction is after `period` is retired too. A node with only links is never retired.
        """
        has_transactions = count_node_transactions(graph, ALL_TIME) > 0
        is_inactive = count_node_transactions(graph, Period(idle_since, period.end)) == 0
        return cls(period, has_transactions & is_inactive)

    def filter_graph(self, graph: GraphData) -> GraphData:
        """Return a lazy view of `graph` with the period's transactions and all undated links of the unretired nodes."""

        def iter_masks() -> Iterator[tuple[str, Transactions, np.ndarray]]:
            for relationship, chunk in graph.transaction_chunks():
                is_in_window = self.period.contains(chunk.time) | (chunk.time == NO_TIME)
                has_retired_endpoint = self.is_retired[chunk.source] | self.is_retired[chunk.target]
                yield relationship, chunk, is_in_window & ~has_retired_endpoint

        def iter_chunks() -> Iterator[tuple[str, Transactions]]:
            for relationship, chunk, mask in iter_masks():
                if mask.any():
                    yield relationship, chunk.take(mask)

        def iter_columns() -> Iterator[pa.Table]:
            for table, (_, _, mask) in zip(graph.columns(), iter_masks(), strict=True):
                if mask.any():
                    yield table.filter(mask)

        return graph._replace(transaction_chunks=iter_chunks, columns=iter_columns, isolated_mask=False)
