"""Cypher queries that look up stored nodes and payments for deduplication. They create indexes, but change no data."""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
import pyarrow as pa

from graphsage_dist.database.connection import Database, quote_identifier
from graphsage_dist.database.read.lookup import (
    IS_IN_LOAD,
    KEYS_PER_QUERY,
    STORED_PAYMENTS,
    TIME_EXPRESSION,
    build_endpoint_lookups,
    build_id_lookups,
    index_transaction_ids,
    read_payments,
)
from graphsage_dist.database.write.history import ENDPOINTS, read_stored_payments
from graphsage_dist.graph.arrow_tables import iter_groups
from graphsage_dist.utils.arrays import iter_chunk_slices
from graphsage_dist.utils.threads import map_with_prefetch


class GraphLookup:
    """Implements `ingest.stored_graph.StoredGraph`, which documents each method, for Neo4j."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def has_node(self, node_type: str, node_id: str) -> bool:
        return bool(self._database.query(f"MATCH (:{quote_identifier(node_type)} {{id: $id}}) RETURN 1", id=node_id))

    def has_node_id_suffix(self, suffix: str) -> bool:
        return bool(self._database.query("MATCH (n:Entity) WHERE n.id ENDS WITH $end RETURN 1 LIMIT 1", end=suffix))

    def find_spelling_conflict(self, spellings: pa.Table) -> tuple[str, str] | None:
        for group, rows in iter_groups(spellings, ["type"]):
            label = quote_identifier(group["type"])
            for row_slice in iter_chunk_slices(len(rows), KEYS_PER_QUERY):
                conflicts = self._database.query(
                    f"""UNWIND range(0, size($id) - 1) AS i MATCH (:{label} {{id: $other[i]}})
                    WHERE NOT EXISTS {{ (:{label} {{id: $id[i]}}) }} RETURN $id[i], $other[i] LIMIT 1""",
                    **rows[row_slice].select(["id", "other"]).to_pydict(),
                )
                if conflicts:
                    node_id, other_id = conflicts[0]
                    return node_id, other_id
        return None

    def index_transaction_ids(self, relationships: Iterable[str]) -> list[str]:
        return index_transaction_ids(self._database, relationships)

    def read_payments_by_id(self, relationship: str, transaction_ids: pa.ChunkedArray) -> pa.Table:
        lookups = build_id_lookups(relationship, transaction_ids)
        tables = map_with_prefetch(partial(read_payments, self._database.query), lookups)
        return pa.concat_tables([STORED_PAYMENTS.empty_table(), *tables])

    def read_replaced_versions(self, payments: pa.Table) -> tuple[pa.Table, np.ndarray]:
        internal_ids = payments["internal_id"].to_pylist()
        payments_by_id = read_stored_payments(self._database.query, internal_ids, [])
        rows = []
        payment_indices = []
        for index, internal_id in enumerate(internal_ids):
            payment = payments_by_id[internal_id]
            for version in payment.list_replaced_versions():
                row = version | {"relationship": payment.relationship}
                for endpoint in ENDPOINTS:
                    row[f"{endpoint}_type"], row[endpoint] = version[endpoint]
                rows.append(row)
                payment_indices.append(index)
        return pa.Table.from_pylist(rows, STORED_PAYMENTS), np.array(payment_indices, np.int64)

    def iter_payments_by_endpoints(self, rows: pa.Table, tolerance: int) -> Iterator[pa.Table]:
        return map_with_prefetch(partial(read_payments, self._database.query), build_endpoint_lookups(rows, tolerance))

    def count_payments_in_range(self, load_id: int, first_time: int, last_time: int, limit: int) -> int:
        [(count,)] = self._database.query(
            f"""MATCH (:Entity)-[r]->() WHERE {IS_IN_LOAD} AND $first <= {TIME_EXPRESSION} <= $last
            WITH r LIMIT $limit RETURN count(r)""",
            load=load_id,
            first=first_time,
            last=last_time,
            limit=limit,
        )
        return count
