"""Read a snapshot: a time window of the graph, stored in a directory as immutable, memory-mapped arrays.

A transaction is a payment, or a link such as "owns", which may lack an amount and a timestamp.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from graphsage_dist.config import FeaturesConfig
from graphsage_dist.graph.columns import BUILTIN_COLUMNS, FeatureColumns, is_label, resolve_feature_columns
from graphsage_dist.graph.report_times import has_report_times
from graphsage_dist.graph.schema import EdgeType, Schema, Size
from graphsage_dist.utils.arrays import iter_chunk_slices, map_array, pack_pair_keys
from graphsage_dist.utils.locks import DirectoryLease
from graphsage_dist.utils.logging import log
from graphsage_dist.utils.object_store import StorageDirectory
from graphsage_dist.utils.versioned_json import read_json
from graphsage_dist.workspace.known_columns import read_known_columns
from graphsage_dist.workspace.record_files import MANIFEST_FILE

MAX_CHUNK_CELLS = 1 << 21  # rows times columns that are read at a time
MIN_BUDGETED_COLUMNS = 8  # the smallest column count by which a cell limit is divided, to bound the rows
NO_TIME = -(2**62)  # the time of a link without a timestamp, which therefore precedes every cutoff

# The stored names of the fields of `Transactions`, in order: in a snapshot's file names and the read cache's columns.
TRANSACTION_ARRAY_NAMES = ("source", "target", "amount", "time")


class Transactions(NamedTuple):
    """Parallel arrays with one element for each transaction."""

    source: np.ndarray  # the sender's node index
    target: np.ndarray  # the receiver's node index
    amount: np.ndarray  # float64, or NaN for a link without an amount
    time: np.ndarray  # int64 milliseconds since 1970, UTC, or NO_TIME

    def take(self, rows: np.ndarray | slice) -> "Transactions":
        """Return the transactions that `rows` selects, as indices, a boolean mask or a slice."""
        return Transactions(*(column[rows] for column in self))


NO_TRANSACTIONS = Transactions(*(np.empty(0, dtype) for dtype in (np.int32, np.int32, np.float64, np.int64)))


def get_time_bounds(times: np.ndarray) -> list[int]:
    """Return [earliest, latest] of `times`, ignoring NO_TIME. Return an empty list if there is no other value."""
    last = times.max(initial=NO_TIME)
    if last == NO_TIME:
        return []
    first = times.min()
    if first == NO_TIME:
        first = times[times != NO_TIME].min()
    return [first, last]


class Snapshot:
    """An open snapshot directory.

    Nodes are indexed within their type. Each edge type's transactions are sorted by source, target and time.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._lease = DirectoryLease(directory)  # stops `prune` from deleting the snapshot or its caches
        self.manifest = read_json(directory / MANIFEST_FILE)
        self.fingerprint: str = self.manifest["fingerprint"]
        # Part of every cache key, so that a cache built from data that predates an `erase` is not read after it.
        self.erased_node_count: int = self.manifest.get("erased_node_count", 0)
        self.schema = Schema.from_json(self.manifest)
        self.attributes: list[str] = self.manifest["attributes"]  # the names of the user's node columns
        self.columns: list[str] = self.manifest.get("columns", [])  # the names of the user's transaction columns
        declared_labels = self.manifest.get("labels", [])
        self.labels = [name for name in self.columns + self.attributes if is_label(name, declared_labels)]
        self._skip_reasons: dict[tuple[str, bool], str | None] = {}  # caches `_find_skip_reason`

    @property
    def size(self) -> Size:
        """The node count, the transaction count and the mean number of relations per node."""
        node_counts = self.manifest["node_counts"]
        total_relation_count = sum(node_counts[relation.center_type] for relation in self.schema.relations)
        mean_relation_count = total_relation_count / sum(node_counts)
        return Size(sum(node_counts), sum(self.manifest["transaction_counts"]), mean_relation_count)

    def select_feature_columns(self, config: FeaturesConfig) -> FeatureColumns:
        """Return the columns that `config` selects. Raise `InputError` if it names a label or a missing column.

        Patterns skip the columns that hold when a label became known, and those that were read only for alerts.
        """
        attribute_names, column_names = resolve_feature_columns(config, self.attributes, self.columns, self.labels)
        return FeatureColumns(
            [name for name in attribute_names if name in config.attributes or not self._is_skipped(name, False)],
            [name for name in column_names if name in config.transactions or not self._is_skipped(name, True)],
        )

    def iter_tables(self, names: list[str], of_transactions: bool) -> Iterator[pa.Table]:
        """Yield the columns `names` of all transactions or of all nodes, in chunks, ordered by type and index."""
        if of_transactions:
            for edge_type in self.schema.edge_types:
                yield from (table for _, table in self.iter_transactions_with_columns(edge_type, names))
        else:
            yield from (self.read_nodes(node_type, names) for node_type in self.schema.node_types)

    def read_nodes(self, node_type: str, columns: list[str] | None = None) -> pa.Table:
        """Return `columns` (by default `id`, `type` and all attributes) of the nodes of a type, in index order.

        The table is empty if the snapshot has no such type.
        """
        if node_type not in self.schema.node_types:
            return self.read_nodes(self.schema.node_types[0], columns).slice(0, 0)
        with pq.ParquetFile(self.directory / f"nodes-{self.schema.node_types.index(node_type)}.parquet") as file:
            return file.read(columns)

    def get_transactions(self, edge_type: EdgeType) -> Transactions:
        """Return the memory-mapped transactions of `edge_type`, which are empty if the snapshot has no such type."""
        if edge_type not in self.schema.edge_types:
            return NO_TRANSACTIONS
        edge_type_index = self.schema.edge_types.index(edge_type)
        paths = [self.directory / f"{name}-{edge_type_index}.npy" for name in TRANSACTION_ARRAY_NAMES]
        return Transactions(*map(map_array, paths))

    def iter_transaction_chunks(self, edge_type: EdgeType) -> Iterator[Transactions]:
        """Return an iterator over the transactions of `edge_type`, in chunks of bounded size."""
        transactions = self.get_transactions(edge_type)
        return (transactions.take(rows) for rows in iter_chunk_slices(len(transactions.time)))

    def iter_transactions_with_columns(
        self, edge_type: EdgeType, names: Sequence[str]
    ) -> Iterator[tuple[Transactions, pa.Table]]:
        """Yield chunks of the transactions of `edge_type`, each with a table of its columns `names`.

        Besides the user's columns, `names` may include `amount` and `timestamp`, whose missing values are null.
        """
        transactions = self.get_transactions(edge_type)
        stored_names = [name for name in names if name not in BUILTIN_COLUMNS]
        start = 0
        for row_count, columns in self._iter_stored_columns(edge_type, stored_names, len(transactions.time)):
            chunk = transactions.take(slice(start, start + row_count))
            start += row_count
            columns["amount"] = pa.array(chunk.amount, mask=np.isnan(chunk.amount))
            columns["timestamp"] = pa.array(chunk.time, pa.timestamp("ms", "UTC"), mask=chunk.time == NO_TIME)
            yield chunk, pa.table(columns).select(list(names))

    def iter_first_transactions(self, edge_type: EdgeType) -> Iterator[Transactions]:
        """Yield the earliest transaction of each (source, target) pair of `edge_type`, in chunks."""
        previous_key = -1
        for chunk in self.iter_transaction_chunks(edge_type):
            keys = pack_pair_keys(chunk.source, chunk.target)
            yield chunk.take(np.flatnonzero(np.diff(keys, prepend=previous_key)))
            previous_key = keys[-1]

    def _is_skipped(self, name: str, of_transactions: bool) -> bool:
        """Return whether patterns skip the column `name`. Log the reason the first time."""
        key = (name, of_transactions)
        if key not in self._skip_reasons:
            reason = self._skip_reasons[key] = self._find_skip_reason(name, of_transactions)
            if reason:
                setting = "features.transactions" if of_transactions else "features.attributes"
                log.info("  %s skips %r, which %s. To use it, list its exact name.", setting, name, reason)
        return self._skip_reasons[key] is not None

    def _find_skip_reason(self, name: str, of_transactions: bool) -> str | None:
        if name in read_known_columns(StorageDirectory.from_address(self.directory.parent)):
            return "was given as fraud.known"
        if of_transactions and name in self.manifest.get("alert_columns", ()):
            return "the snapshot has only for fraud.alert_columns"
        labels = [label for label in (self.columns if of_transactions else self.attributes) if label in self.labels]
        if has_report_times(self.iter_tables([name, *labels], of_transactions), name, labels):
            return "has a date only where a label is 1"
        return None

    def _iter_stored_columns(
        self, edge_type: EdgeType, names: list[str], transaction_count: int
    ) -> Iterator[tuple[int, dict[str, pa.Array]]]:
        """Yield the row count and the user's columns `names` of each successive chunk of transactions."""
        if not transaction_count or not names:
            for rows in iter_chunk_slices(transaction_count):
                yield rows.stop - rows.start, {}
            return
        file = pq.ParquetFile(self.directory / f"columns-{self.schema.edge_types.index(edge_type)}.parquet")
        for batch in file.iter_batches(MAX_CHUNK_CELLS // max(len(names), MIN_BUDGETED_COLUMNS), columns=names):
            yield len(batch), dict(zip(batch.schema.names, batch.columns, strict=True))
