"""Select the staged (read, but not yet written) files that the ledger, Neo4j's record of ingested files, lacks."""

import posixpath
from dataclasses import replace

from graphsage_dist.database.connection import Database
from graphsage_dist.database.read.lookup import has_any_payment
from graphsage_dist.database.write.attach import find_changed_columns
from graphsage_dist.database.write.load_tracker import LoadTracker
from graphsage_dist.errors import InputError
from graphsage_dist.ingest.identity import assign_load_id, find_load_records, is_same_file_name
from graphsage_dist.ingest.loads import Load, StagedSource, UpdateTable
from graphsage_dist.ingest.records import LoadRecord, LoadState
from graphsage_dist.utils.logging import log

LOOKUP_ROW_COUNT = 100  # the senders of this many rows are searched first for a load's payments
MAPPING_KEYS = ("columns", "source_type", "target_type", "relationship")


class FileSelector:
    """Gives each staged file its load id, and updates the records of the files that are already committed."""

    def __init__(self, database: Database, tracker: LoadTracker, staging: StagedSource) -> None:
        self._database = database
        self._tracker = tracker
        self._staging = staging
        self._assigned_ids = set[int]()
        self.known_records: list[LoadRecord] = []  # of the staged files that are already committed

    def select_files[T: (Load, UpdateTable)](self, files: list[T]) -> list[T]:
        """Return the `files` that the graph lacks wholly or in part, each with its `id` set."""
        return [staged for staged in files if self._select_file(staged)]

    def _select_file(self, staged: Load | UpdateTable) -> bool:
        """Return whether `staged` must be written. If so, set its `id`, which an incomplete load keeps."""
        if record := self._find_latest_record(staged):
            if record.state == LoadState.REMOVING or self._was_deleted(staged, record):
                self._tracker.remove_loads([record.load])
            elif record.state.is_unfinished or record.unmatched_count:  # an update table retries its unmatched ids
                staged.id = record.load
                self._assigned_ids.add(staged.id)
                return True
            elif self._is_up_to_date(staged, record):
                self._update_known_record(staged, record)
                return False
        self._warn_if_mapping_changed(staged)
        assign_load_id(staged, self._tracker.records.values(), self._assigned_ids)
        return True

    def _find_latest_record(self, staged: Load | UpdateTable) -> LoadRecord | None:
        """Return the newest record with this file's content that no other staged file has claimed."""
        records = find_load_records(staged, self._staging, self._tracker.records.values())
        return next((record for record in reversed(records) if record.load not in self._assigned_ids), None)

    def _is_up_to_date(self, staged: Load | UpdateTable, record: LoadRecord) -> bool:
        """Return whether `staged` can be skipped, given the committed `record` of a file with the same content.

        It cannot if it has extra columns and another file name, or if a later load from its path changed values.
        """
        if isinstance(staged, Load) and record.content_hash is None:
            return not self._has_changed_since_migration(staged, record)
        if isinstance(staged, Load) and staged.extra_columns and not is_same_file_name(record.file, staged.name):
            return False
        return not any(
            later.file == staged.name and later.state == LoadState.COMMITTED and later.changed_count
            for later in self._tracker.list_later_records(record)
        )

    def _was_deleted(self, staged: Load | UpdateTable, record: LoadRecord) -> bool:
        """Whether all of a committed load's payments have been deleted, as when the user empties the graph."""
        if record.state != LoadState.COMMITTED or isinstance(staged, UpdateTable) or not record.payment_count:
            return False
        return not has_any_payment(self._database, record.load, next(staged.iter_batches()).rows[:LOOKUP_ROW_COUNT])

    def _has_changed_since_migration(self, load: Load, record: LoadRecord) -> bool:
        """Return whether `load` differs from its stored payments. A `record` of graph format 1 or 2 cannot tell."""
        columns = find_changed_columns(self._database, load, record.load)
        for name, is_stored in columns.items():
            if not is_stored and name not in self._staging.reading.kept_columns:
                raise InputError(
                    f"An earlier release stored the payments of {load.name} without the column {name!r}. "
                    f"List that column in data.drop to leave it out, or in data.keep to add it."
                )
        return bool(columns)

    def _update_known_record(self, staged: Load | UpdateTable, record: LoadRecord) -> None:
        self.known_records.append(record)
        if record.content_hash is None:  # migrated from graph format 1 or 2, which did not store these fields
            current = self._tracker.build_record(staged)
            fields = {name: getattr(current, name) for name in ("file", "content_hash", "payments_hash", "settings")}
            self._tracker.save_record(replace(record, **fields))
        elif record.file != staged.name and is_same_file_name(record.file, staged.name):
            self._record_move(record, staged.name)
        elif record.file != staged.name:
            log.info("  %s has the same rows as %s, and adds nothing", staged.name, record.file)

    def _record_move(self, record: LoadRecord, new_file: str) -> None:
        """Set the directory of `new_file` in `record`, and in all records with the same directory and content hash."""
        old_directory, new_directory = posixpath.dirname(str(record.file)), posixpath.dirname(new_file)
        for other in list(self._tracker.records.values()):
            directory, name = posixpath.split(other.file or "")
            if other.content_hash == record.content_hash and directory == old_directory:
                self._tracker.save_record(replace(other, file=posixpath.join(new_directory, name)))

    def _warn_if_mapping_changed(self, staged: Load | UpdateTable) -> None:
        """Warn if the file was committed with other types or columns, since its rows then count as new payments."""
        current = self._tracker.build_record(staged)
        for record in self._tracker.records.values():
            is_same_file = (
                record.file == current.file
                and record.row_count == current.row_count
                and record.coverage.last_time == current.coverage.last_time
            )
            if not is_same_file or record.state != LoadState.COMMITTED:
                continue
            changed_keys = [key for key in MAPPING_KEYS if record.settings.get(key) != current.settings.get(key)]
            if changed_keys:
                log.warning(
                    "  %s was loaded before with another data.%s, so its payments may now be stored twice. "
                    "`unload load=%d` removes the earlier load.",
                    staged.name,
                    changed_keys[0],
                    record.load,
                )
