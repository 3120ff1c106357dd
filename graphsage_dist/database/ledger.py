"""The load ledger: one node in Neo4j for each loaded file, and one for the state that all loads share.

A load is one ingested file. A relationship's `_load` is the id of the first load that contains it, and `_also` lists
the others. A load moves through these states:

    writing -> pending (only under `refresh`) -> committed -> removing -> removed

Snapshots see a relationship only if one of its loads is committed. Unfinished records also have the label PendingLoad.
"""

import json
from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from graphsage_dist.database.connection import Database, QueryFunction
from graphsage_dist.errors import Failure
from graphsage_dist.ingest.records import LoadRecord, LoadState
from graphsage_dist.ingest.reserved_names import LEDGER_LABEL, LOAD_LABEL, UNFINISHED_LABEL
from graphsage_dist.source import LoadHistory

# The no-op SET takes the node's write lock, so the rest of the query sees any concurrent writer's commit.
LOCK_RECORD = f"MATCH (record:{LOAD_LABEL} {{load: $load}}) SET record.load = record.load WITH record"


@dataclass(frozen=True)
class SharedState:
    """The columns and attributes that every later load must drop. The field names are the stored format."""

    dropped_columns: list[str] = field(default_factory=list)
    dropped_attributes: list[str] = field(default_factory=list)


class ProgressMismatchError(Exception):
    """A load's progress is not where a batch starts: a commit was repeated or failed, or another command is writing."""


def read_records(query: QueryFunction) -> dict[int, LoadRecord]:
    """Return every load's record by its id, oldest first."""
    rows = query(f"MATCH (record:{LOAD_LABEL}) RETURN properties(record)")
    records = sorted((LoadRecord.from_properties(row[0]) for row in rows), key=lambda record: record.sequence)
    return {record.load: record for record in records}


def read_record(query: QueryFunction, load_id: int) -> LoadRecord | None:
    """Return a load's record, or None if the ledger has none."""
    rows = query(f"MATCH (record:{LOAD_LABEL} {{load: $load}}) RETURN properties(record)", load=load_id)
    return LoadRecord.from_properties(rows[0][0]) if rows else None


def write_record(query: QueryFunction, record: LoadRecord) -> None:
    """Create or replace a load's record."""
    label_action = "SET" if record.state.is_unfinished else "REMOVE"
    query(
        f"""MERGE (record:{LOAD_LABEL} {{load: $load}}) SET record = $properties
        {label_action} record:{UNFINISHED_LABEL}""",
        load=record.load,
        properties=record.to_properties(),
    )


def set_load_states(
    database: Database, load_ids: Iterable[int], expected: Collection[LoadState], state: LoadState, **fields: Any
) -> None:
    """In one transaction, give loads that are in an `expected` state the new `state`, and new values of `fields`.

    A load that already has that state is left alone. Any other state raises Failure.
    """

    def update_records(query: QueryFunction) -> None:
        for load_id in load_ids:
            record = read_record(query, load_id)
            if record and record.state == state:
                continue
            locked_rows = query(f"{LOCK_RECORD} RETURN properties(record)", load=load_id)
            record = LoadRecord.from_properties(locked_rows[0][0]) if locked_rows else None
            if not record or record.state not in (*expected, state):
                raise Failure(f"Another command removed load {load_id} meanwhile. Run this command again.")
            write_record(query, replace(record, state=state, **fields))

    load_ids = list(load_ids)
    database.run_transaction(update_records)


def advance_progress(query: QueryFunction, record: LoadRecord, start: int, stop: int) -> None:
    """Move the load's `progress`, the row offset at which it would resume, from `start` to `stop`.

    Call this in the transaction that writes those rows. Raise ProgressMismatchError if the stored record differs.
    """
    updated_records = query(
        f"""{LOCK_RECORD} WHERE record.state = $state AND record.progress = $start AND record.details = $details
        SET record.progress = $stop RETURN 1""",
        load=record.load,
        state=str(LoadState.WRITING),
        details=record.to_properties()["details"],  # JSON, which differs if another command replaced the record
        start=start,
        stop=stop,
    )
    if not updated_records:
        raise ProgressMismatchError


def read_shared_state(query: QueryFunction) -> SharedState | None:
    """Return the state that all loads share, or None if the graph has no ledger."""
    rows = query(f"MATCH (ledger:{LEDGER_LABEL}) RETURN ledger.details")
    return SharedState(**json.loads(rows[0][0])) if rows else None


def write_shared_state(query: QueryFunction, state: SharedState) -> None:
    """Create or replace the state that all loads share."""
    query(f"MERGE (ledger:{LEDGER_LABEL}) SET ledger.details = $details", details=json.dumps(asdict(state)))


def read_history(database: Database) -> LoadHistory:
    """Return the settings of the committed loads, newest first, and the dropped columns and attributes."""
    state = read_shared_state(database.query) or SharedState()
    records = reversed(read_records(database.query).values())
    committed = [record for record in records if record.state == LoadState.COMMITTED and record.settings]
    file_settings = [(str(record.file), record.settings) for record in committed]
    return LoadHistory(file_settings, state.dropped_columns, state.dropped_attributes)
