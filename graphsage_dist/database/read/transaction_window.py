"""Stream the transactions that lie in a snapshot's time window, from the cache of what was read from Neo4j."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from graphsage_dist.database.mapping import READABLE, UNREADABLE
from graphsage_dist.database.read.cache import open_chunk_file
from graphsage_dist.database.read.chunk_reader import select_user_columns
from graphsage_dist.graph.arrow_tables import cast_to_schema, unify_schemas
from graphsage_dist.graph.snapshot import NO_TIME, TRANSACTION_ARRAY_NAMES, Transactions
from graphsage_dist.utils.time import to_epoch_milliseconds


class WindowTotals(NamedTuple):
    included_count: int
    excluded_count: int
    unreadable_counts: Counter[str]  # of transactions with invalid values, by relationship type
    is_isolated: np.ndarray  # for each node: whether it has no transaction at all, in the window or outside it


class TransactionWindow:
    """The transactions in the cache `files` from `start` to before `end`, and those without a time.

    `row_by_internal_id` maps Neo4j's node ids to rows of the node table, or to -1 for a node outside the graph. Its
    last element stands for all larger ids. Each iteration reads the files again, so memory stays bounded.
    """

    def __init__(
        self, files: Sequence[Path], row_by_internal_id: np.ndarray, start: datetime | None, end: datetime | None
    ) -> None:
        self._files = files
        self._row_by_internal_id = row_by_internal_id
        self._is_bounded = bool(start or end)
        self._start_milliseconds = to_epoch_milliseconds(start) if start else -np.inf
        self._end_milliseconds = to_epoch_milliseconds(end) if end else np.inf

    @cached_property
    def schema(self) -> pa.Schema:
        """The schema of the tables of `iter_properties`, sorted by name."""
        fields = unify_schemas([select_user_columns(open_chunk_file(path)).schema for path in self._files])
        return pa.schema(sorted(fields, key=lambda field: field.name))

    def iter_transactions(self) -> Iterator[tuple[str, Transactions]]:
        """Yield a relationship type and some of its transactions, whose endpoints are rows of the node table."""
        for batch, transactions, is_included in self._iter_batches():
            if is_included.any():
                yield batch["name"][0].as_py(), transactions if is_included.all() else transactions.take(is_included)

    def iter_properties(self) -> Iterator[pa.Table]:
        """Yield one table of transaction properties for each chunk of `iter_transactions`, with the same rows."""
        for batch, _, is_included in self._iter_batches():
            if is_included.any():
                yield cast_to_schema(select_user_columns(pa.table(batch)), self.schema).filter(is_included)

    def compute_totals(self, node_count: int) -> WindowTotals:
        is_isolated = np.ones(node_count + 1, bool)  # the extra element absorbs writes to index -1
        included_count = excluded_count = 0
        unreadable_counts = Counter[str]()
        for batch, transactions, is_included in self._iter_batches():
            is_isolated[transactions.source] = is_isolated[transactions.target] = False
            included_count += int(is_included.sum())
            excluded_count += int((~is_included).sum())
            if batch["state"][0].as_py() == UNREADABLE:
                has_both_nodes = (transactions.source >= 0) & (transactions.target >= 0)
                unreadable_counts[batch["name"][0].as_py()] += int(has_both_nodes.sum())
        return WindowTotals(included_count, excluded_count, +unreadable_counts, is_isolated[:-1])

    def _iter_batches(self) -> Iterator[tuple[pa.RecordBatch, Transactions, np.ndarray]]:
        """Yield each cached batch, which has one relationship type and one state, with its mask of included rows."""
        for path in self._files:
            for batch in open_chunk_file(path).to_batches():
                if not len(batch):
                    continue
                source, target, amount, time = (batch[name].to_numpy() for name in TRANSACTION_ARRAY_NAMES)
                source = self._row_by_internal_id.take(source, mode="clip")
                target = self._row_by_internal_id.take(target, mode="clip")
                is_included = (
                    (source >= 0) & (target >= 0) & ~np.isinf(amount) & (batch["state"][0].as_py() == READABLE)
                )
                if self._is_bounded:
                    is_in_window = (time >= self._start_milliseconds) & (time < self._end_milliseconds)
                    is_included &= is_in_window | (time == NO_TIME)
                yield batch, Transactions(source, target, amount, time), is_included
