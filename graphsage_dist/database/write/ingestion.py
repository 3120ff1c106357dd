"""Ingest one command's staged (read and validated) files: select the new ones, deduplicate rows, and write them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from graphsage_dist.database.connection import Database
from graphsage_dist.database.ledger import SharedState, read_shared_state, write_shared_state
from graphsage_dist.database.migration import ensure_ledger
from graphsage_dist.database.read.cache import ReadCache
from graphsage_dist.database.write.attach import DuplicateRowWriter
from graphsage_dist.database.write.erasures import ErasureList
from graphsage_dist.database.write.file_selection import FileSelector
from graphsage_dist.database.write.graph_lookup import GraphLookup
from graphsage_dist.database.write.load_tracker import LoadTracker
from graphsage_dist.database.write.nodes import AttributeUpdate, check_attribute_ids
from graphsage_dist.database.write.schema import check_node_labels, prepare_schema
from graphsage_dist.database.write.transactions import write_load
from graphsage_dist.database.write.update_tables import apply_update_table
from graphsage_dist.errors import InputError
from graphsage_dist.ingest.loads import Load, RowStatus, StagedSource, UpdateTable
from graphsage_dist.ingest.plan import plan_loads
from graphsage_dist.ingest.records import LoadRecord, LoadState
from graphsage_dist.utils.logging import create_progress_bar, log


class Ingestion:
    """One ingest. Holding `lock_graph`, call `plan` and `write`, write the `attributes`, and call `summarize`.

    The constructor selects files by the ledger (Neo4j's record of each file) and writes no payment. `refresh` sets
    `is_provisional`: written loads then stay uncommitted, and those of an interrupted refresh are removed first.

    Attributes:
        loads: The staged files of transactions that the graph lacks.
        update_tables: The staged files of new values for stored payments that are not yet applied.
        attributes: The node attributes that the caller is to write, if any.
        known_records: The records of the staged files that are already committed.
        written: The files that `write` has finished.
    """

    def __init__(
        self, database: Database, read_cache: ReadCache, staging: StagedSource, is_provisional: bool = False
    ) -> None:
        self.staging = staging
        self._database = database
        self._read_cache = read_cache
        if not staging.is_imported:  # after a bulk import, the database has only these rows and their ledger
            check_node_labels(database, staging)
            ensure_ledger(database)
        _record_dropped_columns(database, staging)

        self._tracker = LoadTracker(database, read_cache, staging.reading, is_provisional)
        if is_provisional:
            self._tracker.remove_unfinished_refresh()

        selector = FileSelector(database, self._tracker, staging)
        self.loads = selector.select_files(staging.loads)
        self.update_tables = selector.select_files(staging.update_tables)
        self.known_records = selector.known_records

        self._erasures = ErasureList.read(database.query)
        self.attributes = self._select_attributes()
        self.written: list[Load | UpdateTable] = []
        self._counts = Counter[str]()  # keys: added, updated and corrected payments, and unmatched rows

    def plan(self, loads: Sequence[Load]) -> None:
        """Set each row's `RowStatus` in `loads`, a subset of `self.loads`. Raise InputError if a row is ambiguous."""
        if self.staging.is_imported:  # the statuses were set before the bulk import
            return
        graph = GraphLookup(self._database)
        plan_loads(self.staging, loads, graph, self._tracker.records.values(), self._is_erased_node)

    def write(self, loads: Sequence[Load]) -> None:
        """Write `loads`, which must be the argument of the latest `plan` call, and then the update tables."""
        prepare_schema(self._database, self.staging)
        table_ids = {record.load for record in self._tracker.records.values() if record.kind == "updates"}
        with create_progress_bar("ingest", sum(load.row_count for load in loads), "rows") as progress:
            for load in loads:
                attacher = DuplicateRowWriter(
                    load, self.staging.reading.allows_corrections, table_ids, self._read_cache.invalidate_all
                )
                with self._tracker.track_write(load) as counts:
                    counts += write_load(self._database, attacher, self.staging.statistics.get_nodes(), progress)
                self._counts += counts
                self.written.append(load)
        for table in self.update_tables:
            with self._tracker.track_write(table) as counts:
                counts += self._apply_update_table(table)
            self._counts += counts
            self.written.append(table)

    def summarize(self) -> dict[str, Any]:
        """Log and return the counts that `ingest` prints."""
        statistics, reading = self.staging.statistics, self.staging.reading
        written_loads = [staged for staged in self.written if isinstance(staged, Load)]
        counts = self._counts.copy()
        if self.staging.is_imported:
            counts["added"] = sum(load.count_rows(RowStatus.NEW) for load in written_loads)
        counts["erased"] = sum(load.count_rows(RowStatus.ERASED) for load in written_loads)
        omitted_count = sum(load.row_count for load in self.loads) - sum(load.row_count for load in written_loads)
        _log_counts(counts, known_count=statistics.row_count - counts["added"] - counts["erased"] - omitted_count)

        summary = {
            "transactions": statistics.row_count,
            "added": counts["added"],
            "skipped": statistics.skipped_count,
            "updated": counts["updated"],
            "corrected": counts["corrected"],
        }
        for name in ("unmatched", "erased"):
            if counts[name]:
                summary[name] = counts[name]
        if reading.rejects:
            summary["rejected"] = len(reading.rejected)
        return summary

    def has_committed_payments(self) -> bool:
        records = self._tracker.records.values()
        if not any(record.state == LoadState.COMMITTED and record.payment_count for record in records):
            return False
        [(payment_count,)] = self._database.query("MATCH (:Entity)-[r]->() RETURN count(r)")
        return payment_count > 0

    def record_refusal(self, loads: Sequence[Load]) -> None:
        """Record in the ledger that a refresh refused `loads` before writing them."""
        for load in loads:
            if not self._tracker.is_in_graph(load.id):
                record = self._tracker.build_record(load)
                self._tracker.save_record(replace(record, state=LoadState.REMOVED, was_refused=True))

    def find_refusal(self, load: Load) -> LoadRecord | None:
        """Return the oldest record of a refused load with the same content, if there is one."""
        for record in self._tracker.records.values():
            if record.content_hash == load.content_hash and record.state == LoadState.REMOVED and record.was_refused:
                return record
        return None

    @cached_property
    def _is_erased_node(self) -> np.ndarray:
        return self._erasures.find_erased(self.staging.statistics.get_nodes())

    def _select_attributes(self) -> AttributeUpdate | None:
        table = self.staging.reading.attributes
        if table is None or self.staging.has_imported_attributes:
            return None
        check_attribute_ids(self._database, table)
        creates_nodes = self.staging.reading.lists_nodes
        if creates_nodes:
            table = table.filter(~self._erasures.find_erased(table))
        example_ids = self.staging.statistics.get_nodes()["id"][:3].to_pylist()  # a slice would keep all ids in memory
        return AttributeUpdate(table, creates_nodes, pa.chunked_array([example_ids], pa.string()))

    def _apply_update_table(self, table: UpdateTable) -> Counter[str]:
        record = self._tracker.records[table.id]
        later_ids = [later.load for later in self._tracker.list_later_records(record)]
        counts = apply_update_table(self._database, table, later_ids, self._read_cache.invalidate_all)
        if counts["unmatched"] == len(table.rows) and record.state == LoadState.WRITING and not self.staging.loads:
            raise InputError(
                f"{table.name} has no source or target column, so it updates payments by transaction id, but the graph "
                "has none of its ids. If it holds payments, name those columns with data.columns.source and "
                "data.columns.target."
            )
        if counts["unmatched"]:
            log.warning(
                "  %s row(s) of %s have a transaction id that the graph lacks. Load it again once they are there.",
                f"{counts['unmatched']:,}",
                table.name,
            )
        return counts


def _record_dropped_columns(database: Database, staging: StagedSource) -> None:
    """Update the stored list of columns that later loads drop: add those `staging` drops, remove those it keeps."""
    state = read_shared_state(database.query) or SharedState()
    columns = {*state.dropped_columns, *staging.reading.dropped_columns} - set(staging.column_names)
    attributes = {*state.dropped_attributes, *staging.reading.dropped_attributes} - set(staging.attribute_names)
    new_state = SharedState(sorted(columns), sorted(attributes))
    if new_state != state:
        write_shared_state(database.query, new_state)


def _log_counts(counts: Counter[str], known_count: int) -> None:
    if known_count > 0:
        log.info("  %s transactions are in the graph already, or are repeated in the data", f"{known_count:,}")
    if counts["updated"] or counts["corrected"]:
        log.info("  updated %s payment(s), and corrected %s", f"{counts['updated']:,}", f"{counts['corrected']:,}")
    if counts["erased"]:
        log.info("  left out %s row(s) of erased nodes", f"{counts['erased']:,}")
