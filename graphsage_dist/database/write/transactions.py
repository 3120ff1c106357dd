"""Write one load (a staged and deduplicated input file) to Neo4j exactly once.

The first pass creates the new rows. The second adds the load's id to the stored payment of each duplicate row. Each
transaction advances `progress` in the load's ledger record, so an interrupted load resumes, and a retry has no effect.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from threading import Event
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tqdm import tqdm

from graphsage_dist.database.connection import Database, QueryFunction, quote_identifier
from graphsage_dist.database.ledger import ProgressMismatchError, advance_progress, read_record
from graphsage_dist.database.read.lookup import index_transaction_ids
from graphsage_dist.database.write.attach import DuplicateRowWriter
from graphsage_dist.database.write.nodes import ROW_OVERHEAD_CELLS, merge_nodes
from graphsage_dist.errors import Failure
from graphsage_dist.ingest.loads import ATTACHED_STATUSES, Load, RowStatus, StagedBatch
from graphsage_dist.ingest.records import LoadRecord, LoadState
from graphsage_dist.utils.logging import log
from graphsage_dist.utils.threads import map_with_prefetch

BATCH_CELLS = 120_000  # values in one database transaction


class PipelinedBatch(NamedTuple):
    """The rows of one database transaction. It starts when the previous one has run its queries and is committing."""

    batch: StagedBatch
    may_start: Event
    next_may_start: Event


def write_load(database: Database, attacher: DuplicateRowWriter, nodes: pa.Table, progress: tqdm) -> Counter[str]:
    """Write the unwritten rows of `attacher.load`, which has a ledger record. Its node indices refer to `nodes`.

    Return the counts of `added`, `updated` and `corrected` payments.
    """
    load = attacher.load
    record = _read_writable_record(database, load)
    counts = Counter(added=int((load.statuses[record.progress :] == RowStatus.NEW).sum()))
    if 0 < record.progress < load.row_count:
        log.info("  resuming after %s rows", f"{record.progress:,}")
    progress.update(min(record.progress, load.row_count))
    while record.state == LoadState.WRITING:
        with suppress(ProgressMismatchError):  # `record` is stale, so read it again and retry
            if record.progress < load.row_count:
                _create_new_rows(database, load, record, nodes, progress)
            _attach_duplicate_rows(database, attacher, record, nodes, counts)
            break
        record = _read_writable_record(database, load)
    return counts


def _read_writable_record(database: Database, load: Load) -> LoadRecord:
    record = read_record(database.query, load.id)
    if not record or record.state in (LoadState.REMOVING, LoadState.REMOVED) or record.plan_hash != load.plan_hash:
        raise Failure(f"Another command changed the load of {load.name} meanwhile. Run this command again.")
    return record


def _iter_batches(load: Load, first_row: int) -> Iterator[StagedBatch]:
    row_count = BATCH_CELLS // (ROW_OVERHEAD_CELLS + len(load.extra_columns))
    for batch in load.iter_batches():
        for start in range(max(first_row - batch.start, 0), len(batch.rows), row_count):
            yield batch.slice_rows(start, row_count)


def _create_new_rows(database: Database, load: Load, record: LoadRecord, nodes: pa.Table, progress: tqdm) -> None:
    def iter_pipelined_batches() -> Iterator[PipelinedBatch]:
        may_start = Event()
        may_start.set()
        for batch in _iter_batches(load, record.progress):
            item = PipelinedBatch(batch, may_start, Event())
            may_start = item.next_may_start
            yield item

    def write_batch(item: PipelinedBatch) -> int:
        item.may_start.wait()
        try:
            database.run_transaction(partial(_append_batch, load=load, record=record, nodes=nodes, item=item))
        finally:
            item.next_may_start.set()
        return len(item.batch.rows)

    for row_count in map_with_prefetch(write_batch, iter_pipelined_batches()):
        progress.update(row_count)


def _append_batch(query: QueryFunction, load: Load, record: LoadRecord, nodes: pa.Table, item: PipelinedBatch) -> None:
    _create_relationships(query, load, nodes, *item.batch.select_rows(RowStatus.NEW))
    advance_progress(query, record, item.batch.start, item.batch.start + len(item.batch.rows))
    item.next_may_start.set()


def _attach_duplicate_rows(
    database: Database, attacher: DuplicateRowWriter, record: LoadRecord, nodes: pa.Table, counts: Counter[str]
) -> None:
    """Run the second pass, during which `record.progress` is `load.row_count` plus the number of rows processed."""
    load = attacher.load
    if not np.isin(load.statuses, ATTACHED_STATUSES).any():
        return
    if np.isin(load.statuses, [RowStatus.ID_DUPLICATE, RowStatus.CORRECTED]).any():
        index_transaction_ids(database, load.relationships)
    offset = max(record.progress, load.row_count)

    def attach_batch(query: QueryFunction, batch: StagedBatch, start: int, stop: int) -> Counter[str]:
        advance_progress(query, record, start, stop)
        batch_counts, new_indices = attacher.attach_batch(query, batch)  # rows for which no stored payment was found
        _create_relationships(query, load, nodes, batch.rows.take(new_indices), batch.node_indices[:, new_indices])
        return batch_counts + Counter(added=len(new_indices))

    for batch in _iter_batches(load, offset - load.row_count):
        if np.isin(batch.statuses, ATTACHED_STATUSES).any():
            stop = load.row_count + batch.start + len(batch.rows)
            counts.update(database.run_transaction(partial(attach_batch, batch=batch, start=offset, stop=stop)))
            offset = stop


def _create_relationships(
    query: QueryFunction, load: Load, nodes: pa.Table, rows: pa.Table, endpoints: np.ndarray
) -> None:
    """Create a relationship for each row. `endpoints`, of shape (2, row count), has indices of `nodes`."""
    node_indices, inverse_indices = np.unique(endpoints, return_inverse=True)
    sources, targets = merge_nodes(query, nodes.take(node_indices))[inverse_indices].reshape(2, -1)
    extra_properties = "".join(
        f", {quote_identifier(name)}: $extra[{index}][i]" for index, name in enumerate(load.extra_columns.names)
    )
    for name in pc.unique(rows["relationship"]).to_pylist():
        indices = np.flatnonzero(pc.equal(rows["relationship"], name).to_numpy())
        indices = indices[sources[indices].argsort(kind="stable")]
        selected = rows.take(indices)
        seconds, microseconds = divmod(selected["timestamp"].cast(pa.int64()).fill_null(0).to_numpy(), 1_000_000)
        query(
            f"""UNWIND range(0, size($sources) - 1) AS i
            MATCH (s) WHERE id(s) = $sources[i] MATCH (t) WHERE id(t) = $targets[i]
            CREATE (s)-[:{quote_identifier(name)} {{amount: $amounts[i], _load: $load{extra_properties},
                timestamp: CASE WHEN $seconds[i] IS NOT NULL
                THEN datetime.fromepoch($seconds[i], $nanoseconds[i]) END}}]->(t)""",
            sources=sources[indices].tolist(),
            targets=targets[indices].tolist(),
            amounts=_to_nullable_list(selected["amount"].to_numpy(), selected["amount"]),
            seconds=_to_nullable_list(seconds, selected["timestamp"]),
            nanoseconds=(microseconds * 1000).tolist(),
            extra=[selected[column].to_pylist() for column in load.extra_columns.names],
            load=load.id,
        )


def _to_nullable_list(values: np.ndarray, column: pa.ChunkedArray) -> list[float | None]:
    """Return the `values`, with None where the `column` has a null."""
    return (np.where(column.is_null().to_numpy(), np.array(None), values) if column.null_count else values).tolist()
