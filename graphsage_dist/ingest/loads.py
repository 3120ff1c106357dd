"""A staged source: its files of transactions, its update tables, and the status of each row.

Each file is one load: the unit that the ledger records, and that `unload` removes.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa

from graphsage_dist.graph.columns import EDGE_TYPE_COLUMNS, TRANSACTION_ID_COLUMN
from graphsage_dist.ingest.hashing import hash_bytes
from graphsage_dist.ingest.records import Coverage, LoadRecord, LoadState
from graphsage_dist.ingest.statistics import SourceStatistics
from graphsage_dist.source import Reading

ID_HASH_MODULUS = 1 << 24  # the hash of a load's transaction ids affects only the low 24 bits of its id
NODE_INDEX_BYTES_PER_ROW = 8  # two int32 indices


class RowStatus(IntEnum):
    """The result of deduplication for one staged row."""

    NEW = 0
    REPEATED = 1  # an earlier row of its own file has its transaction id and values
    ID_DUPLICATE = 2  # a payment of another load has its transaction id and values
    CORRECTED = 3  # a payment of another load has its transaction id, with other values
    CONTENT_DUPLICATE = 4  # a payment of another load has its endpoints, amount and time
    ERASED = 5  # one of its endpoints is on the erasure list


# A row with one of these statuses creates no payment. The stored payment only gains this load's id.
ATTACHED_STATUSES = [RowStatus.ID_DUPLICATE, RowStatus.CORRECTED, RowStatus.CONTENT_DUPLICATE]


class SpoolFiles(NamedTuple):
    """The temporary files to which all loads of a source are appended."""

    rows: IO[bytes]  # one Arrow stream for each load
    node_indices: IO[bytes]  # for each batch, the int32 indices of its source nodes and then of its target nodes


class SpoolOffsets(NamedTuple):
    """The byte offsets at which one load starts in the `SpoolFiles`."""

    rows: int
    node_indices: int


class StagedBatch(NamedTuple):
    """Consecutive rows of one load."""

    start: int  # the index of its first row within the load
    rows: pa.Table
    node_indices: np.ndarray  # (2, rows): the indices of the source and target nodes in `SourceStatistics.get_nodes`
    statuses: np.ndarray  # a view of the load's `statuses`

    def slice_rows(self, start: int, size: int) -> "StagedBatch":
        """Return up to `size` rows, from index `start` of this batch."""
        row_slice = slice(start, start + size)
        return StagedBatch(
            self.start + start, self.rows[row_slice], self.node_indices[:, row_slice], self.statuses[row_slice]
        )

    def select_rows(self, status: RowStatus) -> tuple[pa.Table, np.ndarray]:
        """Return the rows that have this `status`, and their node indices."""
        mask = self.statuses == status
        if mask.all():
            return self.rows, self.node_indices
        return self.rows.filter(mask), self.node_indices[:, mask]


@dataclass
class Load:
    """One file's transactions. Its hashes, except `order_hash`, do not depend on the order of the rows."""

    name: str
    id: int  # `identified_hash`, unless the ledger assigns a different id
    payments_hash: int  # of the endpoints, amounts and times
    identified_hash: int  # `payments_hash` XOR the low bits of the hash of the transaction ids
    content_hash: int  # of all columns
    order_hash: int  # of the payments and their row indices
    extra_columns: pa.Schema  # the columns beyond those that every source has
    relationships: set[str]
    coverage: Coverage
    has_amounts: bool
    statuses: np.ndarray  # a RowStatus for each row
    _files: SpoolFiles
    _offsets: SpoolOffsets
    repeated_load_ids: set[int] = field(default_factory=set)  # the loads that its CONTENT_DUPLICATE rows repeat
    match_resolutions: set[int] = field(default_factory=set)  # time resolutions of those matches, in microseconds

    @property
    def row_count(self) -> int:
        return len(self.statuses)

    @property
    def has_ids(self) -> bool:
        return TRANSACTION_ID_COLUMN in self.extra_columns.names

    @property
    def plan_hash(self) -> int:
        """A hash of the row order and of which rows are new. An interrupted load resumes only if it is unchanged."""
        return hash_bytes(self.order_hash.to_bytes(8) + np.packbits(self.statuses == RowStatus.NEW).tobytes())

    def iter_batches(self) -> Iterator[StagedBatch]:
        """Read the rows back from the spool files. All loads share those, so only one iteration may be active."""
        self._files.rows.seek(self._offsets.rows)
        self._files.node_indices.seek(self._offsets.node_indices)
        start = 0
        for batch in pa.ipc.open_stream(self._files.rows):
            stop = start + len(batch)
            index_bytes = self._files.node_indices.read(NODE_INDEX_BYTES_PER_ROW * len(batch))
            node_indices = np.frombuffer(index_bytes, np.int32).reshape(2, -1)
            yield StagedBatch(start, pa.table(batch), node_indices, self.statuses[start:stop])
            start = stop

    def get_row(self, index: int) -> dict[str, Any]:
        """Return the row at `index`, by column name. This reads the load from its start."""
        batch = next(batch for batch in self.iter_batches() if index < batch.start + len(batch.rows))
        return batch.rows.slice(index - batch.start, 1).to_pylist()[0]

    def count_rows(self, *statuses: RowStatus) -> int:
        """Return the number of rows that have one of the `statuses`."""
        return sum(int(np.count_nonzero(self.statuses == status)) for status in statuses)

    def build_record(self, reading: Reading, sequence: int, is_from_refresh: bool) -> LoadRecord:
        """Return the initial ledger record of this file. `sequence` is its position among all loads."""
        return LoadRecord(
            self.id,
            self.name,
            LoadState.WRITING,
            sequence=sequence,
            is_from_refresh=is_from_refresh,
            row_count=self.row_count,
            payment_count=self.count_rows(RowStatus.NEW, *ATTACHED_STATUSES),
            allows_corrections=reading.allows_corrections,
            content_hash=self.content_hash,
            payments_hash=self.payments_hash,
            plan_hash=self.plan_hash,
            coverage=self.coverage,
            settings=reading.settings.get(self.name, {}),
        )


@dataclass
class UpdateTable:
    """One file's new values for stored payments."""

    name: str
    id: int
    content_hash: int  # of all columns and the file name, so a new file can set an earlier file's values again
    rows: pa.Table  # transaction_id, any of the columns of EDGE_TYPE_COLUMNS, and the properties

    @property
    def column_names(self) -> list[str]:
        return [name for name in self.rows.schema.names if name not in (TRANSACTION_ID_COLUMN, *EDGE_TYPE_COLUMNS)]

    def build_record(self, reading: Reading, sequence: int, is_from_refresh: bool) -> LoadRecord:
        """Return the initial ledger record of this file. `sequence` is its position among all loads."""
        return LoadRecord(
            self.id,
            self.name,
            LoadState.WRITING,
            kind="updates",
            sequence=sequence,
            is_from_refresh=is_from_refresh,
            row_count=len(self.rows),
            content_hash=self.content_hash,
            settings=reading.settings.get(self.name, {}),
        )


@dataclass
class StagedSource:
    """A source that has been read completely and validated, and is ready to be written."""

    reading: Reading
    statistics: SourceStatistics
    loads: list[Load]  # without those that are copies of an earlier one
    update_tables: list[UpdateTable]
    is_imported: bool = False  # whether the bulk importer has created the loads' new rows
    has_imported_attributes: bool = False

    @property
    def attribute_names(self) -> list[str]:
        return [] if self.reading.attributes is None else self.reading.attributes.schema.names

    @property
    def column_names(self) -> list[str]:
        names = [name for load in self.loads for name in load.extra_columns.names]
        return list(dict.fromkeys(names + [name for table in self.update_tables for name in table.column_names]))
