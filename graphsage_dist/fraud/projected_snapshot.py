"""Present a snapshot with the node types and edge types that a stored model was trained on."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from graphsage_dist.graph.schema import EdgeType, Schema
from graphsage_dist.graph.snapshot import Snapshot, Transactions
from graphsage_dist.utils.cache_keys import compute_cache_key
from graphsage_dist.utils.logging import log


class ProjectedSnapshot(Snapshot):
    """`snapshot` with the types of `schema`, matched by name. A type that it lacks is empty, and its others are hidden.

    A model's inputs depend on the indices of the types, which differ between snapshots that have different types.
    """

    def __init__(self, snapshot: Snapshot, schema: Schema) -> None:
        super().__init__(snapshot.directory)
        self._snapshot = snapshot
        self.schema = schema
        self.directory = snapshot.directory / "views" / f"schema-{compute_cache_key(schema)}"  # holds only caches
        node_counts = dict(zip(snapshot.schema.node_types, snapshot.manifest["node_counts"], strict=True))
        self.manifest |= schema.to_json() | {
            "node_counts": [node_counts.get(node_type, 0) for node_type in schema.node_types],
            "transaction_counts": [len(snapshot.get_transactions(edge_type).time) for edge_type in schema.edge_types],
        }

    def read_nodes(self, node_type: str, columns: list[str] | None = None) -> pa.Table:
        return self._snapshot.read_nodes(node_type, columns)

    def get_transactions(self, edge_type: EdgeType) -> Transactions:
        return self._snapshot.get_transactions(edge_type)

    def iter_transactions_with_columns(
        self, edge_type: EdgeType, names: Sequence[str]
    ) -> Iterator[tuple[Transactions, pa.Table]]:
        return self._snapshot.iter_transactions_with_columns(edge_type, names)


def project_snapshot(snapshot: Snapshot, schema: Schema) -> Snapshot:
    """Return `snapshot` with the types of a model's `schema`, and warn about the transactions that this hides."""
    if snapshot.schema == schema:
        return snapshot
    for edge_type, count in zip(snapshot.schema.edge_types, snapshot.manifest["transaction_counts"], strict=True):
        if edge_type not in schema.edge_types:
            log.warning(
                "  the fraud model never saw the edge type %s, so it ignores %s transactions. Run `fraud` to use them.",
                edge_type,
                f"{count:,}",
            )
    return ProjectedSnapshot(snapshot, schema)
