"""Apply an update table (transaction ids with new property values, such as late labels) to the stored payments."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial

import pyarrow as pa

from graphsage_dist.database.connection import Database, QueryFunction
from graphsage_dist.database.read.lookup import build_id_lookups, index_transaction_ids, read_all_payments
from graphsage_dist.database.write.history import CORE_VALUES, read_stored_payments, save_payments
from graphsage_dist.errors import InputError
from graphsage_dist.graph.columns import EDGE_TYPE_COLUMNS, TRANSACTION_ID_COLUMN, normalize_name
from graphsage_dist.graph.schema import EdgeType
from graphsage_dist.ingest.loads import UpdateTable
from graphsage_dist.source import LEDGER_PROPERTIES
from graphsage_dist.utils.arrays import iter_chunk_slices
from graphsage_dist.utils.logging import create_progress_bar

ROWS_PER_TRANSACTION = 20_000


def apply_update_table(
    database: Database, table: UpdateTable, later_load_ids: Collection[int], invalidate_caches: Callable[[], None]
) -> Counter[str]:
    """Write the non-null values of `table` to the matching payments. Count `updated` payments and `unmatched` rows.

    A payment that `table` or one of `later_load_ids` has already updated is skipped, so this call is idempotent.
    """
    relationships = [
        name
        for (name,) in database.query("CALL db.relationshipTypes()")
        if database.query("MATCH (:Entity)-[r:$($name)]->() RETURN 1 LIMIT 1", name=name)
    ]
    relationships = index_transaction_ids(database, relationships)
    skipped_load_ids = {table.id, *later_load_ids}

    def apply_rows(query: QueryFunction, rows: pa.Table) -> Counter[str]:
        matches = _match_rows(query, table.name, rows, relationships)
        all_ids = [internal_id for internal_ids in matches for internal_id in internal_ids]
        names = _match_property_names(query, all_ids, table.column_names)
        payments = read_stored_payments(query, all_ids, names)
        value_rows = rows.select(table.column_names).rename_columns(names).to_pylist()
        payments_to_save = []
        for row, internal_ids in zip(value_rows, matches, strict=True):
            for internal_id in internal_ids:
                payment = payments[internal_id]
                if skipped_load_ids.isdisjoint(load_id for load_id, _ in payment.history):
                    entry_count = len(payment.history)
                    payment.update(table.id, {name: value for name, value in row.items() if value is not None})
                    if len(payment.history) > entry_count:  # `update` recorded values for `unload` to restore
                        payments_to_save.append(payment)
        updated_count = sum(1 for payment in payments_to_save if payment.changes)
        if updated_count:
            invalidate_caches()
        save_payments(query, payments_to_save)
        return Counter(updated=updated_count, unmatched=matches.count([]))

    counts = Counter[str]()
    with create_progress_bar("update", len(table.rows), "rows") as progress:
        for row_slice in iter_chunk_slices(len(table.rows), ROWS_PER_TRANSACTION):
            counts += database.run_transaction(partial(apply_rows, rows=table.rows[row_slice]))
            progress.update(row_slice.stop - row_slice.start)
    return counts


def _match_property_names(query: QueryFunction, internal_ids: Sequence[int], names: Sequence[str]) -> list[str]:
    """Map the column `names` to the property names of the payments `internal_ids`, so `Is Fraud` updates is_fraud."""
    [(keys,)] = query(
        "UNWIND $ids AS i MATCH ()-[r]->() WHERE id(r) = i UNWIND keys(r) AS key RETURN collect(DISTINCT key)",
        ids=internal_ids,
    )
    unmatched_keys = sorted(set(keys) - {*names, *CORE_VALUES, *LEDGER_PROPERTIES, TRANSACTION_ID_COLUMN})
    keys_by_normalized_name = {normalize_name(key): key for key in unmatched_keys}
    return [name if name in keys else keys_by_normalized_name.pop(normalize_name(name), name) for name in names]


def _match_rows(query: QueryFunction, file_name: str, rows: pa.Table, relationships: Sequence[str]) -> list[list[int]]:
    """Return the internal ids of each row's payments. The table's type columns, if any, select the edge type."""
    lookups = (lookup for name in relationships for lookup in build_id_lookups(name, rows[TRANSACTION_ID_COLUMN]))
    payments_by_id = defaultdict(list)
    stored_payments = read_all_payments(query, lookups)
    for payment in stored_payments.select(["internal_id", TRANSACTION_ID_COLUMN, *EDGE_TYPE_COLUMNS]).to_pylist():
        payments_by_id[payment[TRANSACTION_ID_COLUMN]].append(payment)
    type_columns = [name for name in EDGE_TYPE_COLUMNS if name in rows.schema.names]
    matches = []
    for row in rows.select([TRANSACTION_ID_COLUMN, *type_columns]).to_pylist():
        candidates = payments_by_id[str(row[TRANSACTION_ID_COLUMN])]
        payments = [payment for payment in candidates if all(payment[name] == row[name] for name in type_columns)]
        edge_types = sorted({str(EdgeType(*(payment[name] for name in EDGE_TYPE_COLUMNS))) for payment in payments})
        if len(edge_types) > 1:
            raise InputError(
                f"{file_name} has the transaction id {row[TRANSACTION_ID_COLUMN]!r}, which payments of the edge types "
                f"{' and '.join(edge_types)} have. Add a column relationship, source_type or target_type to choose."
            )
        matches.append([payment["internal_id"] for payment in payments])
    return matches
