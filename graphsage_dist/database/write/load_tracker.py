"""Update the ledger, which has one record per load (ingested file), while a command writes its files to the graph."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from graphsage_dist.database.connection import Database, QueryFunction
from graphsage_dist.database.ledger import read_record, read_records, set_load_states, write_record
from graphsage_dist.database.read.cache import ReadCache
from graphsage_dist.database.write.unload import remove_loads
from graphsage_dist.errors import InputError
from graphsage_dist.ingest.loads import Load, UpdateTable
from graphsage_dist.ingest.records import LoadRecord, LoadState
from graphsage_dist.source import Reading
from graphsage_dist.utils.logging import log


class LoadTracker:
    """Changes the ledger's records, and keeps a copy of them in `records`, by load id and oldest first.

    With `is_provisional`, a written load stays pending (invisible to snapshots) until the checks of `refresh` pass.
    """

    def __init__(self, database: Database, read_cache: ReadCache, reading: Reading, is_provisional: bool) -> None:
        self._database = database
        self._read_cache = read_cache
        self._reading = reading
        self._is_provisional = is_provisional
        self.records = read_records(database.query)

    def is_in_graph(self, load_id: int) -> bool:
        return load_id in self.records and self.records[load_id].state != LoadState.REMOVED

    def list_later_records(self, record: LoadRecord) -> list[LoadRecord]:
        """Return the records of the loads that began after that of `record`."""
        return [other for other in self.records.values() if other.sequence > record.sequence]

    def build_record(self, staged: Load | UpdateTable) -> LoadRecord:
        """Return the record that the file would get as the next load. Nothing is stored."""
        sequence = max((record.sequence for record in self.records.values()), default=0) + 1
        return staged.build_record(self._reading, sequence, self._is_provisional)

    def save_record(self, record: LoadRecord) -> None:
        if self.records.get(record.load) != record:
            write_record(self._database.query, record)
            self.records[record.load] = record

    def remove_loads(self, load_ids: Sequence[int]) -> None:
        if load_ids:
            remove_loads(self._database, self._read_cache, load_ids)
            self.records = read_records(self._database.query)

    def remove_unfinished_refresh(self) -> None:
        """Remove the loads of an interrupted refresh, so that a rerun checks its files against the same graph."""
        unfinished = [
            record for record in self.records.values() if record.is_from_refresh and record.state.is_unfinished
        ]
        for record in unfinished:
            log.warning("  removing %s, which an earlier refresh left unfinished", record)
        self.remove_loads([record.load for record in unfinished])

    @contextmanager
    def track_write(self, staged: Load | UpdateTable) -> Iterator[Counter[str]]:
        """Mark the file's load as `writing` during the block, and then store the row counts that the block adds.

        An InputError removes a partly written load. After any other error it stays, so that it can be resumed.
        """
        self._begin_write(staged)
        record = self.records[staged.id]
        counts = Counter[str]()
        try:
            yield counts
        except InputError:
            if record.state == LoadState.WRITING:
                self.remove_loads([staged.id])
            raise
        self._finish_write(record, counts)

    def _begin_write(self, staged: Load | UpdateTable) -> None:
        """Create the file's record, or resume the stored one if the row order and the set of new rows are unchanged."""
        record = self.build_record(staged)
        if self.is_in_graph(staged.id) and self.records[staged.id].plan_hash != record.plan_hash:
            log.info(
                "  writing %s anew, since its rows or the graph have changed since it was interrupted", staged.name
            )
            self.remove_loads([staged.id])
        self.records[staged.id] = self._database.run_transaction(partial(self._create_or_resume_record, record=record))

    def _create_or_resume_record(self, query: QueryFunction, record: LoadRecord) -> LoadRecord:
        stored = read_record(query, record.load)
        if stored is None or stored.state == LoadState.REMOVED:
            write_record(query, record)
            return record
        if stored.is_from_refresh and stored.state.is_unfinished and not self._is_provisional:
            stored = replace(stored, is_from_refresh=False)  # so that no refresh removes it
            write_record(query, stored)
        return stored

    def _finish_write(self, record: LoadRecord, counts: Counter[str]) -> None:
        fields: dict[str, Any] = {
            "changed_count": record.changed_count + counts["updated"] + counts["corrected"],
            "unmatched_count": counts["unmatched"],
        }
        if record.state == LoadState.COMMITTED:  # an `UpdateTable` (such as late labels) that was applied again
            self.save_record(replace(record, **fields))
            return
        state = LoadState.PENDING if self._is_provisional and record.is_from_refresh else LoadState.COMMITTED
        set_load_states(self._database, [record.load], [LoadState.WRITING, LoadState.PENDING], state, **fields)
        self.records[record.load] = replace(record, state=state)
