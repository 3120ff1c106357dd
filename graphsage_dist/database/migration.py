"""Create the ledger (one record per ingested file) of a format 1 or 2 graph, from the load ids on its relationships."""

from graphsage_dist.database.connection import Database, QueryFunction
from graphsage_dist.database.ledger import (
    SharedState,
    read_records,
    read_shared_state,
    write_record,
    write_shared_state,
)
from graphsage_dist.database.metadata import GraphMetadata, record_format
from graphsage_dist.database.read.lookup import MICROSECONDS_EXPRESSION, OWNERS_EXPRESSION
from graphsage_dist.ingest.records import TIME_RESOLUTIONS, Coverage, LoadRecord, LoadState
from graphsage_dist.ingest.reserved_names import LOAD_LABEL, UNFINISHED_LABEL
from graphsage_dist.utils.logging import log

REMOVING_ROW_COUNT = -1  # in format 2, the `rows` of a PendingLoad node whose load is being removed
LOAD_SUMMARY_QUERY = f"""MATCH (:Entity)-[r]->() WHERE r._load IS NOT NULL
WITH r, {MICROSECONDS_EXPRESSION} AS time UNWIND {OWNERS_EXPRESSION} AS load
RETURN load, count(r), min(time) AS first, max(time) AS last,
    min([resolution IN $resolutions WHERE time % resolution = 0][-1]), count(time), count(r.transaction_id),
    count(CASE WHEN r.transaction_id ENDS WITH '.0' THEN 1 END) ORDER BY last, load"""
# The loader reads the transaction id 123.0 as 123, so the stored ids must have that spelling too.
ID_NORMALIZATION_QUERY = """MATCH (:Entity)-[r]->() WHERE r._load IS NOT NULL AND r.transaction_id =~ '[0-9]+[.]0'
CALL (r) { SET r.transaction_id = left(r.transaction_id, size(r.transaction_id) - 2) } IN TRANSACTIONS"""


def ensure_ledger(database: Database) -> None:
    """Create the ledger unless the graph has one. All records appear in one transaction."""
    GraphMetadata.read(database)  # raises InputError for a newer format
    if read_shared_state(database.query):
        return
    summaries = database.query(LOAD_SUMMARY_QUERY, resolutions=list(TIME_RESOLUTIONS))
    if summaries:
        log.info("  recording the graph's %d earlier load(s) in its ledger", len(summaries))
    record_format(database)
    if any(float_id_count for *_, float_id_count in summaries):
        with database.open_session() as session:
            session.run(ID_NORMALIZATION_QUERY).consume()

    def create_records(query: QueryFunction) -> None:
        existing = read_records(query)
        unfinished = query(
            f"""MATCH (node:{UNFINISHED_LABEL}) WHERE NOT node:{LOAD_LABEL}
            WITH node, node.load AS load, node.rows AS rows DELETE node RETURN load, rows"""
        )
        states = {
            load: LoadState.REMOVING if rows == REMOVING_ROW_COUNT else LoadState.WRITING for load, rows in unfinished
        }
        for load, count, first, last, resolution, dated_count, identified_count, _ in summaries:
            if load not in existing:
                existing[load] = LoadRecord(
                    load,
                    None,
                    states.get(load, LoadState.COMMITTED),
                    sequence=len(existing),
                    row_count=count,
                    payment_count=count,
                    coverage=Coverage(first, last, resolution or 1, dated_count < count, identified_count < count),
                )
                write_record(query, existing[load])
        write_shared_state(query, SharedState())

    database.run_transaction(create_records)
