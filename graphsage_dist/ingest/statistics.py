"""Compute the totals of a source, and assign an index to each of its nodes."""

from collections.abc import Callable
from datetime import datetime
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphsage_dist.embeddings.table import find_node_rows
from graphsage_dist.errors import InputError
from graphsage_dist.graph.columns import EDGE_TYPE_COLUMNS
from graphsage_dist.graph.schema import EdgeType
from graphsage_dist.source import NODE_KEY_COLUMNS

# Node keys are indexed once the pending ones exceed both this count and this multiple of the distinct ones.
MIN_PENDING_KEY_COUNT = 1 << 22
MIN_PENDING_KEY_RATIO = 4
MAX_KEY_BYTES = 2**31  # the capacity of an Arrow string array
KEY_OFFSET_BYTES = 8  # the overhead of each element of a large_string array
KEY_SEPARATOR = "\0"  # a node type has no control character


class SourceStatistics:
    """The totals of a source, accumulated batch by batch in memory that grows only with the number of nodes.

    Nodes get indices in order of first appearance. `on_nodes_indexed` receives the int32 indices of each batch's
    source nodes and then of its target nodes. It is called with a delay, but at the latest by `get_nodes`.
    """

    def __init__(self, on_nodes_indexed: Callable[[np.ndarray], Any] = lambda _: None) -> None:
        self.row_count = 0
        self.skipped_count = 0
        self.total_amount = 0.0
        self.edge_type_counts: dict[tuple[str, str, str], int] = {}  # by (source type, relationship, target type)
        self._time_bounds: list[datetime] = []  # the first and last timestamp of each batch
        self._on_nodes_indexed = on_nodes_indexed
        self._distinct_keys = pa.array([], pa.large_string())  # a key is a node's type and id in one string
        self._pending_keys: list[pa.Array] = []
        self._nodes: pa.Table | None = None

    def add_batch(self, batch: pa.Table, skipped_count: int) -> None:
        """Add a `batch` of transactions, and the number of rows that the loader skipped while reading it."""
        self.row_count += len(batch)
        self.skipped_count += skipped_count
        if not len(batch):
            return
        self.total_amount += pc.sum(batch["amount"], min_count=0).as_py()
        self._time_bounds += [time for time in pc.min_max(batch["timestamp"]).as_py().values() if time is not None]
        groups = batch.group_by(EDGE_TYPE_COLUMNS).aggregate([([], "count_all")])
        for source_type, relationship, target_type, count in zip(*groups.to_pydict().values(), strict=True):
            edge_type = source_type, relationship, target_type
            self.edge_type_counts[edge_type] = self.edge_type_counts.get(edge_type, 0) + count
        for endpoint in ("source", "target"):
            self.add_nodes(batch[f"{endpoint}_type"], batch[endpoint])

    def add_nodes(self, types: pa.ChunkedArray, ids: pa.ChunkedArray) -> None:
        """Add the nodes with these `types` and `ids`, which may repeat."""
        self._pending_keys += pc.binary_join_element_wise(types, ids, KEY_SEPARATOR).cast(pa.large_string()).chunks
        self._nodes = None
        pending_count = sum(map(len, self._pending_keys))
        if pending_count > max(MIN_PENDING_KEY_RATIO * len(self._distinct_keys), MIN_PENDING_KEY_COUNT):
            self._index_pending_keys()

    def get_nodes(self) -> pa.Table:
        """Return the type and id of each distinct node, in index order."""
        if self._nodes is None:
            self._index_pending_keys()
            key_parts = pc.split_pattern(self._distinct_keys, KEY_SEPARATOR, max_splits=1)
            self._nodes = pa.table(
                {
                    name: pc.list_element(key_parts, index).cast(pa.string())
                    for index, name in enumerate(NODE_KEY_COLUMNS)
                }
            )
        return self._nodes

    def _index_pending_keys(self) -> None:
        # Arrow cannot keep its hash table between calls, so each call hashes all distinct keys again. That is why
        # pending keys accumulate first.
        encoded_keys = pa.chunked_array([self._distinct_keys, *self._pending_keys]).dictionary_encode()
        self._pending_keys = []
        for chunk in encoded_keys[len(self._distinct_keys) :].chunks:
            self._on_nodes_indexed(chunk.indices.to_numpy())
            self._distinct_keys = chunk.dictionary
        if self._distinct_keys.nbytes - KEY_OFFSET_BYTES * len(self._distinct_keys) >= MAX_KEY_BYTES:
            raise InputError("The distinct ids and their types total over 2 GiB, which is the limit. Use shorter ids.")

    def build_summary(self) -> dict[str, Any]:
        """Return the totals in the form that `inspect` prints."""
        type_counts = pc.value_counts(self.get_nodes()["type"]).to_pylist()
        edge_type_counts = sorted(self.edge_type_counts.items())
        return {
            "transactions": self.row_count,
            "nodes": len(self.get_nodes()),
            "total_amount": round(self.total_amount, 6),
            "first": _format_time(min(self._time_bounds, default=None)),
            "last": _format_time(max(self._time_bounds, default=None)),
            "skipped": self.skipped_count,
            "node_types": dict(sorted((item["values"], item["counts"]) for item in type_counts)),
            "edge_types": {str(EdgeType(*edge_type)): count for edge_type, count in edge_type_counts},
        }


def _format_time(time: datetime | None) -> str | None:
    return None if time is None else time.isoformat().replace("+00:00", "Z")


def match_attribute_rows(nodes: pa.Table, attributes: pa.Table) -> pa.ChunkedArray:
    """Return each node's row index in the `attributes`, or null. Without a `type` column, the id alone decides."""
    if "type" not in attributes.schema.names:
        return pc.index_in(nodes["id"], attributes["id"])
    row_indices = find_node_rows(attributes, nodes)
    return pa.chunked_array([pa.array(row_indices, mask=row_indices < 0)])
