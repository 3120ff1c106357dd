"""Erase a node from Neo4j, and maintain the erasure list, which prevents later loads from recreating the node.

Each entry is a Neo4j node with a keyed BLAKE2 digest of an erased node's type and id. All entries share one random key.
"""

import hashlib
import json
import secrets
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from graphsage_dist.database.connection import Database, QueryFunction
from graphsage_dist.database.ledger import read_records
from graphsage_dist.database.write.history import ENDPOINTS, StoredPayment, read_stored_payments, save_payments
from graphsage_dist.database.write.nodes import delete_isolated_nodes
from graphsage_dist.ingest.reserved_names import ERASURE_LABEL

RELATIONSHIPS_PER_TRANSACTION = 20_000
ROWS_PER_BATCH = 100_000


class ErasureList(NamedTuple):
    """The digests of the erased nodes, and their hash key."""

    key: str
    digests: frozenset[str]

    @classmethod
    def read(cls, query: QueryFunction) -> Self:
        """Read the list from the graph. An empty list gets a new key."""
        entries = [json.loads(text) for (text,) in query(f"MATCH (n:{ERASURE_LABEL}) RETURN n.details")]
        key = entries[0]["key"] if entries else secrets.token_hex(16)
        return cls(key, frozenset(entry["digest"] for entry in entries))

    def compute_digest(self, node_type: str, node_id: str) -> str:
        """Return a node's digest. The id 123.0, as a data frame may write it, has the digest of 123."""
        if node_id.endswith(".0") and node_id[:-2].isdecimal():
            node_id = node_id[:-2]
        return hashlib.blake2b(f"{node_type}\0{node_id}".encode(), key=self.key.encode(), digest_size=16).hexdigest()

    def contains(self, node_type: str, node_id: str) -> bool:
        return self.compute_digest(node_type, node_id) in self.digests

    def find_erased(self, nodes: pa.Table) -> np.ndarray:
        """Return a boolean mask of the erased rows of a table with `type` and `id`."""
        is_erased = np.zeros(len(nodes), bool)
        if self.digests:
            offset = 0
            for batch in nodes.to_batches(ROWS_PER_BATCH):
                pairs = zip(batch["type"].to_pylist(), batch["id"].to_pylist(), strict=True)
                is_erased[offset : offset + len(batch)] = [self.contains(*pair) for pair in pairs]
                offset += len(batch)
        return is_erased


def find_node_types(database: Database, node_id: str) -> list[str]:
    """Return the types under which `node_id` is a node, an erased node, or a payment's replaced counterparty."""
    erasures = ErasureList.read(database.query)
    types = [name for (name,) in database.query("CALL db.labels()") if erasures.contains(name, node_id)]
    types += [name for (name,) in database.query("MATCH (n:Entity {id: $id}) RETURN n.type", id=node_id)]
    for payment in _find_corrected_payments(database.query, node_id):
        for _, previous in payment.history:
            endpoints = [previous[name] for name in ENDPOINTS if name in previous]
            types += [node_type for node_type, endpoint_id in endpoints if endpoint_id == node_id]
    return types


def _find_corrected_payments(query: QueryFunction, node_id: str) -> list[StoredPayment]:
    """Return the payments whose history contains `node_id`. This scans all payments if a load allowed corrections."""
    if not any(record.allows_corrections for record in read_records(query).values()):
        return []
    [(internal_ids,)] = query(
        "MATCH (:Entity)-[r]->() WHERE any(text IN r._previous WHERE text CONTAINS $text) RETURN collect(id(r))",
        text=json.dumps(node_id),
    )
    return list(read_stored_payments(query, internal_ids, []).values())


def erase_from_graph(database: Database, node_type: str, node_id: str) -> dict[str, int]:
    """Add the node to the erasure list, delete it and its relationships, and return the deleted counts."""

    def record_erasure(query: QueryFunction) -> None:
        erasures = ErasureList.read(query)
        if not erasures.contains(node_type, node_id):
            details = {"key": erasures.key, "digest": erasures.compute_digest(node_type, node_id)}
            query(f"CREATE (:{ERASURE_LABEL} {{details: $details}})", details=json.dumps(details))

    def delete_relationships(query: QueryFunction) -> int:
        [(count, neighbor_ids)] = query(
            """MATCH (n:Entity {id: $id, type: $type})-[r]-(neighbor) WITH DISTINCT n, r, neighbor LIMIT $limit
            DELETE r RETURN count(*), collect(DISTINCT CASE WHEN neighbor <> n THEN id(neighbor) END)""",
            limit=RELATIONSHIPS_PER_TRANSACTION,
            **node,
        )
        delete_isolated_nodes(query, neighbor_ids)
        return count

    node = {"type": node_type, "id": node_id}
    payment_count = 0
    database.run_transaction(record_erasure)
    while deleted_count := database.run_transaction(delete_relationships):
        payment_count += deleted_count
    [(node_count,)] = database.query("MATCH (n:Entity {id: $id, type: $type}) DETACH DELETE n RETURN count(*)", **node)
    database.run_transaction(lambda query: _erase_from_histories(query, node_type, node_id))
    return {"nodes": node_count, "payments": payment_count}


def _erase_from_histories(query: QueryFunction, node_type: str, node_id: str) -> None:
    """Where a corrected payment's history names the node, substitute the counterparty that replaced it."""
    payments = _find_corrected_payments(query, node_id)
    for payment in payments:
        for name in ENDPOINTS:
            replacement = payment.values[name]
            for _, previous in reversed(payment.history):
                if name not in previous:
                    continue
                if previous[name] == [node_type, node_id]:
                    previous[name] = replacement
                replacement = previous[name]
    save_payments(query, payments)
