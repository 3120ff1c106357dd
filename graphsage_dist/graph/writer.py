"""Write a snapshot from transactions in any order, with all nodes but only a chunk of the transactions in memory.

A snapshot's directory is named by its fingerprint, a hash of its content, so equal data gives the same snapshot.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import islice, repeat
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from graphsage_dist.graph.schema import EdgeType, Schema
from graphsage_dist.graph.snapshot import (
    NO_TRANSACTIONS,
    TRANSACTION_ARRAY_NAMES,
    Snapshot,
    Transactions,
    get_time_bounds,
)
from graphsage_dist.utils.arrays import (
    argsort_buckets,
    compute_bucket_count,
    map_array,
    open_array_writer,
    pack_pair_keys,
    partition_on_disk,
)
from graphsage_dist.utils.cache_keys import serialize_key
from graphsage_dist.utils.files import build_directory_once, open_scratch_directory
from graphsage_dist.utils.hashing import hash_table_rows, hash_text_rows
from graphsage_dist.utils.threads import map_with_prefetch
from graphsage_dist.utils.time import format_iso_timestamp
from graphsage_dist.utils.versioned_json import read_json, write_json
from graphsage_dist.workspace.erasure_guard import UNVERIFIED_MARKER
from graphsage_dist.workspace.record_files import MANIFEST_FILE

FINGERPRINT_LENGTH = 16  # hexadecimal digits

# Yields chunks of transactions, each with its relationship's name. Every call must yield the same chunks.
TransactionChunkReader = Callable[[], Iterable[tuple[str, Transactions]]]


class GraphData(NamedTuple):
    """A graph whose nodes are in memory, and whose transactions are read in chunks."""

    nodes: pa.Table  # `id`, `type` and then the attributes
    transaction_chunks: TransactionChunkReader  # `source` and `target` are row indices of `nodes`
    isolated_mask: np.ndarray | bool = False  # a mask of the nodes to keep even if they have no transaction
    schema: pa.Schema = pa.schema([])  # of the user's transaction columns
    columns: Callable[[], Iterable[pa.Table]] = list  # yields a table of those columns for each chunk
    labels: Sequence[str] = ()  # the names of the columns and attributes that are labels
    skipped_count: int = 0  # the number of transactions that could not be read
    alert_columns: Sequence[str] = ()  # the transaction columns that were read only for fraud.alert_columns


class _SortedBucket(NamedTuple):
    """The transactions of one edge type and one range of source nodes, in the snapshot's order."""

    transactions: Transactions
    columns: pa.Table | None  # the user's columns, if there are any
    column_hashes: np.ndarray  # one for each row of `columns`


def write_snapshot(parent: Path, graph: GraphData) -> Snapshot:
    """Write `graph` to a subdirectory of `parent`, unless that snapshot exists already, and return the snapshot.

    Nodes are ordered by a hash of (type, id). The order therefore depends only on the data, and any range of nodes is
    an unbiased sample and a balanced partition.
    """
    with open_scratch_directory(parent / ".draft") as temporary_directory:
        writer = _SnapshotWriter(temporary_directory, graph)
        writer.write_nodes()
        writer.write_transactions()
        fingerprint = _resolve_fingerprint_collision(parent, writer.digest.hexdigest()[:FINGERPRINT_LENGTH])
        manifest = {
            "fingerprint": fingerprint,
            **writer.schema.to_json(),
            "node_counts": writer.node_counts,
            "transaction_counts": [writer.transaction_counts[edge_type] for edge_type in writer.schema.edge_types],
            "attributes": graph.nodes.schema.names[2:],
            "columns": graph.schema.names,
            "labels": list(graph.labels),
            "first": format_iso_timestamp(min(writer.time_bounds)) if writer.time_bounds else None,
            "last": format_iso_timestamp(max(writer.time_bounds)) if writer.time_bounds else None,
        }
        if graph.alert_columns:
            manifest["alert_columns"] = list(graph.alert_columns)
        write_json(temporary_directory / MANIFEST_FILE, manifest)

        def move_files(destination: Path) -> None:
            for path in temporary_directory.glob("[!.]*"):
                path.rename(destination / path.name)

        directory = build_directory_once(parent / fingerprint, move_files)
        # The marker means that a snapshot may hold an erased node. This one equals the current data, so it holds none.
        (directory / UNVERIFIED_MARKER).unlink(missing_ok=True)
        return Snapshot(directory)


def _resolve_fingerprint_collision(parent: Path, fingerprint: str) -> str:
    """Return `fingerprint`, rehashed while it names a snapshot in `parent` that `erase` has modified in place."""
    while True:
        manifest_path = parent / fingerprint / MANIFEST_FILE
        if not manifest_path.exists() or not read_json(manifest_path).get("erased_node_count"):
            return fingerprint
        fingerprint = hashlib.sha256(fingerprint.encode()).hexdigest()[:FINGERPRINT_LENGTH]


class _SnapshotWriter:
    """Writes a snapshot's node and transaction files, and accumulates the hash of their content in `digest`.

    The constructor reads the transactions once to find the schema. Call `write_nodes` before `write_transactions`.
    """

    def __init__(self, directory: Path, graph: GraphData) -> None:
        self._directory = directory
        self._graph = graph
        # A node's type code is an index into `_type_names`, whose order is not yet that of the schema.
        self._type_names: list[str] = pc.unique(graph.nodes["type"]).to_pylist()
        self._type_codes = pc.index_in(graph.nodes["type"], pa.array(self._type_names)).to_numpy()
        self._has_transactions = np.zeros(len(graph.nodes), bool)
        self._node_indices = np.empty(len(graph.nodes), np.int32)  # in the snapshot, for each row of `graph.nodes`
        self.node_counts: list[int] = []
        self.transaction_counts: Counter[EdgeType] = Counter()
        self.time_bounds: list[int] = []  # the first and the last timestamp of every chunk
        for relationship, chunk in graph.transaction_chunks():
            self._count_chunk_transactions(relationship, chunk)
        edge_types = sorted(self.transaction_counts)
        node_types = {name for edge_type in edge_types for name in (edge_type.source, edge_type.target)}
        self.schema = Schema(tuple(sorted(node_types)), tuple(edge_types))
        self.digest = hashlib.sha256(serialize_key((self.schema, graph.nodes.schema.names)).encode())
        self.digest.update("\0".join([*graph.schema.names, *graph.labels]).encode())
        self.digest.update("".join(f"\1{name}" for name in graph.alert_columns).encode())

    def write_nodes(self) -> None:
        """Assign each node its index within its type, and write one Parquet file for each type."""
        nodes = self._graph.nodes
        is_included = self._has_transactions | self._graph.isolated_mask
        for node_type_index, node_type in enumerate(self.schema.node_types):
            rows = np.flatnonzero(is_included & (self._type_codes == self._type_names.index(node_type)))
            ids = nodes["id"].take(rows)
            sort_keys = pa.table({"hash": hash_text_rows(pa.repeat(node_type, len(rows)), ids), "id": ids})
            rows = rows[pc.sort_indices(sort_keys, [("hash", "ascending"), ("id", "ascending")]).to_numpy()]
            self._node_indices[rows] = np.arange(len(rows))
            self.node_counts.append(len(rows))
            table = nodes.take(rows)
            self.digest.update(hash_text_rows(*table.columns).data)
            pq.write_table(table, self._directory / f"nodes-{node_type_index}.parquet")

    def write_transactions(self) -> None:
        """Partition the transactions on disk by edge type and range of source nodes, and sort and write each bucket."""
        bucket_counts = [
            compute_bucket_count(self.transaction_counts[edge_type]) for edge_type in self.schema.edge_types
        ]
        total_bucket_count = sum(bucket_counts)
        column_buckets: Iterator[pa.Table | None] = repeat(None)
        if self._graph.schema:
            bucket_indices = (indices for _, indices in self._assign_buckets(bucket_counts))
            column_chunks = zip(self._graph.columns(), bucket_indices, strict=True)
            column_buckets = _partition_tables(column_chunks, self._graph.schema, total_bucket_count, self._directory)
        row_buckets = partition_on_disk(self._assign_buckets(bucket_counts), total_bucket_count, self._directory)
        buckets = zip(row_buckets, column_buckets, strict=False)
        sorted_buckets = map_with_prefetch(lambda bucket: _sort_bucket(*bucket), buckets)
        for edge_type_index, count in enumerate(bucket_counts):
            self._write_edge_type(edge_type_index, islice(sorted_buckets, count))

    def _count_chunk_transactions(self, relationship: str, chunk: Transactions) -> None:
        self._has_transactions[chunk.source] = True
        self._has_transactions[chunk.target] = True
        self.time_bounds += get_time_bounds(chunk.time)
        counts = np.bincount(self._encode_type_pairs(chunk))
        for type_pair in np.flatnonzero(counts):
            self.transaction_counts[self._decode_edge_type(relationship, type_pair)] += int(counts[type_pair])

    def _write_edge_type(self, edge_type_index: int, buckets: Iterable[_SortedBucket]) -> None:
        """Write an edge type's four arrays, and its Parquet file if the user has transaction columns."""
        array_paths = [self._directory / f"{name}-{edge_type_index}.npy" for name in TRANSACTION_ARRAY_NAMES]
        with ExitStack() as stack:
            append_functions = [
                stack.enter_context(open_array_writer(path, empty_array.dtype))
                for path, empty_array in zip(array_paths, NO_TRANSACTIONS, strict=True)
            ]
            column_writer = None
            if self._graph.schema:
                columns_path = self._directory / f"columns-{edge_type_index}.parquet"
                column_writer = stack.enter_context(pq.ParquetWriter(columns_path, self._graph.schema))
            for bucket in buckets:
                if column_writer is not None:
                    column_writer.write_table(bucket.columns)
                    self.digest.update(bucket.column_hashes.data)
                for append_values, values in zip(append_functions, bucket.transactions, strict=True):
                    append_values(values)
        for path in array_paths:
            self.digest.update(map_array(path).data)

    def _assign_buckets(self, bucket_counts: list[int]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield each chunk as (rows, 3) int64 packed rows, with the bucket index of each row.

        A packed row has the source and target indices as one key, the time, and the bits of the amount.
        `bucket_counts` has the number of buckets of each edge type.
        """
        index_by_edge_type = {edge_type: index for index, edge_type in enumerate(self.schema.edge_types)}
        counts = np.array(bucket_counts)
        first_buckets = np.cumsum([0, *bucket_counts])
        source_counts = np.array([self.node_counts[source_type] for source_type, _ in self.schema.endpoint_types])

        def pack_chunk(named_chunk: tuple[str, Transactions]) -> tuple[np.ndarray, np.ndarray]:
            relationship, chunk = named_chunk
            type_pairs = self._encode_type_pairs(chunk)
            index_by_type_pair = np.zeros(len(self._type_names) ** 2, np.int64)
            for type_pair in np.flatnonzero(np.bincount(type_pairs)):
                index_by_type_pair[type_pair] = index_by_edge_type[self._decode_edge_type(relationship, type_pair)]
            edge_type_indices = index_by_type_pair[type_pairs]
            sources = self._node_indices[chunk.source]
            keys = pack_pair_keys(sources, self._node_indices[chunk.target])
            bucket_indices = sources * counts[edge_type_indices] // source_counts[edge_type_indices]
            bucket_indices += first_buckets[edge_type_indices]
            return np.stack([keys, chunk.time, chunk.amount.view(np.int64)], axis=1), bucket_indices

        return map_with_prefetch(pack_chunk, self._graph.transaction_chunks())

    def _encode_type_pairs(self, chunk: Transactions) -> np.ndarray:
        """Return one integer for each transaction, which combines the type codes of its source and its target."""
        return self._type_codes[chunk.source] * len(self._type_names) + self._type_codes[chunk.target]

    def _decode_edge_type(self, relationship: str, type_pair: int | np.integer) -> EdgeType:
        source_code, target_code = divmod(int(type_pair), len(self._type_names))
        return EdgeType(self._type_names[source_code], relationship, self._type_names[target_code])


def _partition_tables(
    chunks: Iterable[tuple[pa.Table, np.ndarray]], schema: pa.Schema, total_bucket_count: int, directory: Path
) -> Iterator[pa.Table]:
    """Yield the rows of each bucket in turn, from `chunks` of (table, bucket index of each row).

    The rows are spooled to a file in `directory`. They keep their order within a bucket, as the packed rows do.
    """
    spool_path = directory / ".columns"
    chunk_offsets = []  # for each chunk, the row at which each bucket starts
    with pa.ipc.new_file(spool_path, schema) as writer:
        for table, bucket_indices in chunks:
            writer.write_table(table.take(argsort_buckets(bucket_indices, total_bucket_count)).combine_chunks())
            chunk_offsets.append(np.r_[0, np.bincount(bucket_indices, minlength=total_bucket_count).cumsum()])
    batches = pa.ipc.open_file(pa.memory_map(str(spool_path))).read_all().to_batches()
    for bucket_index in range(total_bucket_count):
        slices = (
            batch[offsets[bucket_index] : offsets[bucket_index + 1]]
            for batch, offsets in zip(batches, chunk_offsets, strict=True)
        )
        yield pa.Table.from_batches(slices, schema).combine_chunks()


def _sort_bucket(packed_rows: np.ndarray, columns: pa.Table | None) -> _SortedBucket:
    """Sort a bucket by source, target, time, amount and a hash of the user's `columns`.

    Only the rows whose (source, target) pair repeats need the slow sort by all of these keys.
    """
    order = packed_rows[:, 0].argsort()
    keys, times, amount_bits = packed_rows.take(order, axis=0).T.copy()
    amounts = amount_bits.view(np.float64)
    hashes = np.zeros(len(keys), np.uint64) if columns is None else hash_table_rows(columns)

    equals_next = keys[1:] == keys[:-1]
    tied = np.flatnonzero(np.r_[False, equals_next] | np.r_[equals_next, False])
    tie_order = tied[np.lexsort((hashes[order[tied]], amounts[tied], times[tied], keys[tied]))]
    times[tied] = times[tie_order]
    amounts[tied] = amounts[tie_order]
    order[tied] = order[tie_order]

    transactions = Transactions(keys >> 32, keys.astype(np.int32), amounts, times)
    if columns is None:
        return _SortedBucket(transactions, None, hashes)
    return _SortedBucket(transactions, columns.take(order), hashes[order])
