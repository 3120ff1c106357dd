"""List the loads in the ledger, and remove loads from the graph."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from graphsage_dist.database.connection import Database, QueryFunction
from graphsage_dist.database.ledger import read_record, read_records, set_load_states, write_record
from graphsage_dist.database.migration import ensure_ledger
from graphsage_dist.database.read.cache import ReadCache
from graphsage_dist.database.read.lookup import OWNERS_EXPRESSION
from graphsage_dist.database.read.scan import IdChunk, scan_chunks
from graphsage_dist.database.user_query import QueryResult, run_cypher
from graphsage_dist.database.write.history import read_stored_payments, save_payments
from graphsage_dist.database.write.nodes import delete_isolated_nodes
from graphsage_dist.ingest.records import LoadState
from graphsage_dist.utils.arrays import iter_chunk_slices
from graphsage_dist.utils.logging import create_progress_bar, log

BATCH_ROWS = 20_000
LOAD_LIST_COLUMNS = ["load", "transactions", "first", "last", "relationships", "whole", "senders", "file", "state"]
SUMMARIZE_LOADS = f"""MATCH (s:Entity)-[r]->() WHERE r._load IS NOT NULL
WITH s, r, {OWNERS_EXPRESSION} AS owners
UNWIND owners + [load IN coalesce(r._updated_by, []) WHERE NOT load IN owners] AS load
RETURN load, count(r), min(r.timestamp), max(r.timestamp), collect(DISTINCT type(r)), collect(DISTINCT s.type)"""
IS_EXCLUSIVE = f"all(load IN {OWNERS_EXPRESSION} WHERE load IN $loads)"  # no load outside $loads contains `r`
IS_AFFECTED = f"any(load IN {OWNERS_EXPRESSION} + coalesce(r._updated_by, []) WHERE load IN $loads)"


def list_loads(database: Database) -> QueryResult:
    """Return a row for each load in the ledger, oldest first, with the payments that it has in the graph now."""
    ensure_ledger(database)
    summaries = {load_id: summary for load_id, *summary in run_cypher(database, SUMMARIZE_LOADS, {}).rows}
    rows = []
    for record in read_records(database.query).values():
        *summary, senders = summaries.get(record.load, [0, None, None, [], []])
        state = "refused" if record.state == LoadState.REMOVED and record.was_refused else str(record.state)
        rows.append([str(record.load), *summary, record.state == LoadState.COMMITTED, senders, record.file, state])
    return QueryResult(LOAD_LIST_COLUMNS, rows)


def remove_loads(database: Database, read_cache: ReadCache, load_ids: Sequence[int], **fields: Any) -> dict[str, int]:
    """Delete the payments that only `load_ids` contain, and restore the values that those loads replaced.

    The loads' state is `removing` meanwhile, so no snapshot sees a partial load. `fields` update their `LoadRecord`s.
    """

    def find_payments(chunk: IdChunk) -> tuple[tuple[np.ndarray, int], int]:
        [(relationship_count, internal_ids, exclusive_count)] = chunk.run_query(
            database,
            f"""{chunk.relationship_match} RETURN count(*), collect(CASE WHEN {IS_AFFECTED} THEN id(r) END),
            count(CASE WHEN {IS_EXCLUSIVE} THEN 1 END)""",
            loads=load_ids,
        )
        return (np.array(internal_ids, np.int64), exclusive_count), relationship_count

    read_cache.invalidate_all()
    set_load_states(database, load_ids, list(LoadState), LoadState.REMOVING, **fields)
    chunks = scan_chunks(database, "transactions", find_payments)
    internal_ids = np.concatenate([np.empty(0, np.int64), *(ids for ids, _ in chunks)])
    if removed_count := sum(exclusive_count for _, exclusive_count in chunks):
        log.info("  removing %s payment(s) that no other load has", f"{removed_count:,}")
    totals = Counter[str]()
    with create_progress_bar("unload", len(internal_ids), "rows") as progress:
        for row_slice in iter_chunk_slices(len(internal_ids), BATCH_ROWS):
            totals += database.run_transaction(
                partial(_remove_batch, ids=internal_ids[row_slice].tolist(), load_ids=load_ids)
            )
            progress.update(row_slice.stop - row_slice.start)
    set_load_states(database, load_ids, [LoadState.REMOVING], LoadState.REMOVED)
    return {name: totals[name] for name in ("removed", "kept_for_other_loads", "removed_nodes", "restored")}


def _remove_batch(query: QueryFunction, ids: Sequence[int], load_ids: Sequence[int]) -> Counter[str]:
    """Delete the relationships `ids` that only `load_ids` contain, and undo those loads' changes to the others.

    Neo4j may have reused an internal id since the scan, so each query tests the relationship's loads again.
    """
    match = "UNWIND $ids AS i MATCH (s)-[r]->(t) WHERE id(r) = i"
    updates = query(
        f"{match} AND {IS_EXCLUSIVE} UNWIND r._updated_by AS load RETURN load, count(*)", ids=ids, loads=load_ids
    )
    for load_id, payment_count in updates:
        _record_lost_updates(query, load_id, payment_count)
    [(removed_count, node_ids)] = query(
        f"{match} AND {IS_EXCLUSIVE} DELETE r RETURN count(*), collect(DISTINCT id(s)) + collect(DISTINCT id(t))",
        ids=ids,
        loads=load_ids,
    )
    [(shared_ids,)] = query(f"{match} AND {IS_AFFECTED} RETURN collect(i)", ids=ids, loads=load_ids)
    counts = Counter(removed=removed_count)
    payments = read_stored_payments(query, shared_ids, []).values()
    for payment in payments:
        other_owners = [load_id for load_id in payment.owners if load_id not in load_ids]
        if len(other_owners) < len(payment.owners):
            counts["kept_for_other_loads"] += 1
        payment.owners = other_owners
        payment.revert(load_ids)
        if payment.changes:
            counts["restored"] += 1
    save_payments(query, payments)
    counts["removed_nodes"] = delete_isolated_nodes(query, node_ids)
    return counts


def _record_lost_updates(query: QueryFunction, load_id: int, payment_count: int) -> None:
    """Count deleted payments as unmatched rows of the update table `load_id`, which makes `ingest` apply it again."""
    record = read_record(query, load_id)
    if record and record.kind == "updates" and record.state == LoadState.COMMITTED:
        write_record(query, replace(record, unmatched_count=record.unmatched_count + payment_count))
        log.warning("  %s had updated %d of these payments. Load it again if they return.", record.file, payment_count)
