"""Read the stored payments that may duplicate rows being ingested: by transaction id, or by endpoints and time."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from graphsage_dist.database.connection import Database, QueryFunction, quote_identifier
from graphsage_dist.graph.arrow_tables import iter_groups
from graphsage_dist.graph.columns import EDGE_TYPE_COLUMNS, TRANSACTION_ID_COLUMN
from graphsage_dist.graph.snapshot import NO_TIME
from graphsage_dist.ingest.hashing import get_epoch_microseconds
from graphsage_dist.source import INTEGER_PATTERN

KEYS_PER_QUERY = 50_000
MICROSECONDS_EXPRESSION = "r.timestamp.epochSeconds * 1000000 + r.timestamp.microsecond"
TIME_EXPRESSION = (
    f"CASE WHEN r.timestamp IS :: ZONED DATETIME NOT NULL THEN {MICROSECONDS_EXPRESSION} ELSE {NO_TIME} END"
)
OWNERS_EXPRESSION = "[r._load] + coalesce(r._also, [])"  # the ids of the loads (ingested files) that contain `r`
IS_IN_LOAD = "(r._load = $load OR $load IN r._also)"
# collect() drops nulls, which would misalign the lists, so each nullable value has a placeholder.
COLUMNS = {
    "internal_id": ("id(r)", pa.int64()),
    "owners": (OWNERS_EXPRESSION, pa.list_(pa.int64())),
    TRANSACTION_ID_COLUMN: ("coalesce(toString(r.transaction_id), '')", pa.string()),
    "has_history": ("r._previous IS NOT NULL", pa.bool_()),
    "source": ("s.id", pa.string()),
    "source_type": ("s.type", pa.string()),
    "target": ("t.id", pa.string()),
    "target_type": ("t.type", pa.string()),
    "relationship": ("type(r)", pa.string()),
    "amount": ("coalesce(toFloatOrNull(r.amount), NaN)", pa.float64()),
    "timestamp": (TIME_EXPRESSION, pa.int64()),  # microseconds, or NO_TIME
}
STORED_PAYMENTS = pa.schema({name: data_type for name, (_, data_type) in COLUMNS.items()})


class PaymentLookup(NamedTuple):
    """Cypher that matches relationships `r` from `s` to `t`, and its parameters."""

    match: str
    parameters: dict[str, Any]


def read_payments(query: QueryFunction, lookup: PaymentLookup) -> pa.Table:
    """Return the payments that `lookup` matches and that belong to a load, with the schema STORED_PAYMENTS."""
    collected = ", ".join(f"collect({expression})" for expression, _ in COLUMNS.values())
    [values] = query(
        f"{lookup.match} WITH s, r, t WHERE r._load IS NOT NULL AND s:Entity AND t:Entity RETURN {collected}",
        **lookup.parameters,
    )
    columns = {
        field.name: pa.array(column, field.type, from_pandas=True)
        for field, column in zip(STORED_PAYMENTS, values, strict=True)
    }
    columns[TRANSACTION_ID_COLUMN] = pc.if_else(
        pc.equal(columns[TRANSACTION_ID_COLUMN], ""), None, columns[TRANSACTION_ID_COLUMN]
    )
    return pa.table(columns)


def read_all_payments(query: QueryFunction, lookups: Iterable[PaymentLookup]) -> pa.Table:
    """Return the payments of all `lookups` as one table, with the schema STORED_PAYMENTS."""
    return pa.concat_tables([STORED_PAYMENTS.empty_table(), *(read_payments(query, lookup) for lookup in lookups)])


def index_transaction_ids(database: Database, relationships: Iterable[str]) -> list[str]:
    """Create an index on `transaction_id` for each non-empty type in `relationships`, and return those types."""
    indexed = []
    for name in relationships:
        pattern = f"()-[r:{quote_identifier(name)}]->()"
        if database.query(f"MATCH {pattern} RETURN count(r)")[0][0]:
            database.query(f"CREATE INDEX IF NOT EXISTS FOR {pattern} ON r.transaction_id")
            indexed.append(name)
    database.query("CALL db.awaitIndexes(86400)")
    return indexed


def build_id_lookups(relationship: str, transaction_ids: pa.ChunkedArray) -> Iterator[PaymentLookup]:
    """Yield the lookups for the payments of an indexed `relationship` type that have one of the `transaction_ids`."""
    name = quote_identifier(relationship)
    match = f"UNWIND $ids AS id MATCH (s)-[r:{name} {{transaction_id: id}}]->(t) USING INDEX r:{name}(transaction_id)"
    texts = pc.unique(transaction_ids.cast(pa.string())).drop_null()
    integers = texts.filter(pc.match_substring_regex(texts, INTEGER_PATTERN)).cast(pa.int64())
    for ids in (texts.sort(), integers.sort()):  # a file whose ids are all integers stored them as integers
        for start in range(0, len(ids), KEYS_PER_QUERY):
            yield PaymentLookup(match, {"ids": ids[start : start + KEYS_PER_QUERY].to_pylist()})


def build_endpoint_lookups(rows: pa.Table, tolerance: int) -> Iterator[PaymentLookup]:
    """Yield the lookups for the payments between each pair of endpoints in `rows`, within that pair's time range.

    The range is widened by `tolerance` microseconds. Each pair is expanded once, however many rows it has.
    """
    rows = rows.select([*EDGE_TYPE_COLUMNS, "source", "target"]).append_column("time", [get_epoch_microseconds(rows)])
    for edge_type, typed_rows in iter_groups(rows, EDGE_TYPE_COLUMNS):
        source_label, relationship, target_label = map(quote_identifier, edge_type.values())
        match = f"""UNWIND range(0, size($source) - 1) AS i
            MATCH (s:{source_label} {{id: $source[i]}}) MATCH (t:{target_label} {{id: $target[i]}}) WITH i, s, t
            MATCH (s)-[r:{relationship}]->(t) WITH i, s, r, t, {TIME_EXPRESSION} AS time
            WHERE $time_min[i] - $tolerance <= time <= $time_max[i] + $tolerance"""
        pairs = typed_rows.group_by(["source", "target"]).aggregate([("time", "min"), ("time", "max")])
        for batch in pairs.sort_by("source").to_batches(KEYS_PER_QUERY):
            yield PaymentLookup(match, batch.to_pydict() | {"tolerance": tolerance})


def has_any_payment(database: Database, load_id: int, rows: pa.Table) -> bool:
    """Return whether any payment belongs to `load_id`. The senders in `rows` are searched first, to avoid a scan."""
    condition = f"WHERE {IS_IN_LOAD} RETURN 1 LIMIT 1"
    sender_ids = pc.unique(rows["source"]).to_pylist()
    if database.query(
        f"UNWIND $ids AS id MATCH (:Entity {{id: id}})-[r]->() {condition}", ids=sender_ids, load=load_id
    ):
        return True
    return bool(database.query(f"MATCH (:Entity)-[r]->() {condition}", load=load_id))
