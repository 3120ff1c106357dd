"""Find the ledger's record of a staged (read, but not yet written) file, and give each new load an id.

A load is one ingested file. The ledger in Neo4j has a record of each load that was ever written.
"""

from collections.abc import Collection, Iterable
from itertools import count
from pathlib import PurePosixPath

from graphsage_dist.errors import InputError
from graphsage_dist.ingest.hashing import hash_bytes
from graphsage_dist.ingest.loads import ID_HASH_MODULUS, Load, StagedSource, UpdateTable
from graphsage_dist.ingest.records import LoadRecord, LoadState


def find_load_records(
    staged: Load | UpdateTable, staging: StagedSource, records: Iterable[LoadRecord]
) -> list[LoadRecord]:
    """Return the `records`, oldest first, that have the content hash of `staged` and are not removed.

    Records with the same path take precedence, and then those with the same file name.
    """
    matches = [record for record in records if record.state != LoadState.REMOVED and _has_same_content(record, staged)]
    if isinstance(staged, UpdateTable) or not (staging.reading.separates_files and staged.coverage.has_rows_without_id):
        at_same_path = [record for record in matches if record.file == staged.name]
        with_same_name = [record for record in matches if is_same_file_name(record.file, staged.name)]
        return at_same_path or with_same_name or matches
    # With data.overlap=false, equal rows without transaction ids in a file of another name are separate payments.
    at_same_path = [record for record in matches if record.file in (staged.name, None)]
    if at_same_path:
        return at_same_path
    staged_names = {load.name for load in staging.loads}
    for record in matches:
        if is_same_file_name(record.file, staged.name) and record.file not in staged_names:
            raise InputError(
                f"{staged.name} has the name and the rows of {record.file}, which is in the graph. If that file was "
                "moved, load it once without data.overlap=false. If this one holds further payments, rename it."
            )
    return []


def is_same_file_name(recorded_path: str | None, path: str) -> bool:
    """Return whether both paths end in the same file name. A load of an old graph format has no `recorded_path`."""
    return recorded_path is not None and PurePosixPath(recorded_path).name == PurePosixPath(path).name


def assign_load_id(staged: Load | UpdateTable, records: Collection[LoadRecord], assigned_ids: set[int]) -> None:
    """Rehash `staged.id` until it is unused, and add it to `assigned_ids`. An unloaded file may reuse its own id."""
    reusable = {
        record.load for record in records if record.state == LoadState.REMOVED and _has_same_content(record, staged)
    }
    unavailable = ({record.load for record in records} - reusable) | assigned_ids
    for attempt in count():
        if staged.id not in unavailable:
            break
        staged.id = hash_bytes(f"{staged.content_hash} {attempt}".encode())
    assigned_ids.add(staged.id)


def _has_same_content(record: LoadRecord, staged: Load | UpdateTable) -> bool:
    if record.content_hash is not None or isinstance(staged, UpdateTable):
        return record.content_hash == staged.content_hash
    # Graph formats 1 and 2 have only the load id: a hash of the payments, whose low bits include any transaction ids.
    if staged.identified_hash == staged.payments_hash:  # the staged file has no transaction ids
        return record.load // ID_HASH_MODULUS == staged.payments_hash // ID_HASH_MODULUS
    return record.load in (staged.identified_hash, staged.payments_hash)
