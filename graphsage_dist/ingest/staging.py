"""Read a source completely into temporary files and validate it, before anything is written to the graph."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphsage_dist.graph.columns import TRANSACTION_ID_COLUMN
from graphsage_dist.graph.snapshot import get_time_bounds
from graphsage_dist.ingest.hashing import hash_columns, hash_payments
from graphsage_dist.ingest.loads import (
    ID_HASH_MODULUS,
    NODE_INDEX_BYTES_PER_ROW,
    Load,
    SpoolFiles,
    SpoolOffsets,
    StagedSource,
    UpdateTable,
)
from graphsage_dist.ingest.records import TIME_RESOLUTIONS, Coverage
from graphsage_dist.ingest.statistics import SourceStatistics
from graphsage_dist.ingest.validation import check_id_lengths, check_names, check_nodes, check_types
from graphsage_dist.source import TRANSACTIONS, Batches, Source, read_source
from graphsage_dist.utils.hashing import hash_splitmix64, hash_text_rows
from graphsage_dist.utils.logging import create_progress_bar, log
from graphsage_dist.utils.threads import map_with_prefetch


@contextmanager
def stage_source(source: Source) -> Iterator[StagedSource]:
    """Yield the staged `source`: a `Load` for each file with rows, except a copy of a file that adds nothing.

    The rows are spooled to anonymous temporary files, which the operating system deletes however the process ends.
    """
    reading = read_source(source)
    loads = []
    names_by_content_hash: dict[int, str] = {}
    with tempfile.TemporaryFile() as row_file, tempfile.TemporaryFile() as node_index_file:
        spool_files = SpoolFiles(row_file, node_index_file)
        statistics = SourceStatistics(lambda node_indices: node_index_file.write(node_indices.data))
        for name, batches in reading.files:
            load = _stage_file(name, batches, statistics, spool_files)
            if load is None:
                continue
            if load.content_hash in names_by_content_hash and not (reading.separates_files or load.extra_columns):
                log.info(
                    "  %s has the same rows as %s, and adds nothing", name, names_by_content_hash[load.content_hash]
                )
            else:
                names_by_content_hash[load.content_hash] = name
                loads.append(load)
        if reading.lists_nodes and reading.attributes is not None:
            statistics.add_nodes(reading.attributes["type"], reading.attributes["id"])
        update_tables = [_stage_update_table(name, table) for name, table in reading.update_tables if len(table)]
        check_nodes(statistics.get_nodes(), reading.attributes)
        yield StagedSource(reading, statistics, loads, update_tables)


class _FileSummary:
    """Accumulates the hashes and the `Coverage` (time range, and missing ids or times) of one file's batches."""

    def __init__(self, schema: pa.Schema) -> None:
        self.extra_columns = pa.schema(list(schema)[len(TRANSACTIONS) :])
        self.coverage = Coverage(time_resolution=TIME_RESOLUTIONS[-1])
        self.relationships = set[str]()
        self.has_amounts = False
        self.row_count = 0
        self._hash_sums = np.zeros(4, np.uint64)  # of the payments, their order, their transaction ids and all columns

    def add_batch(self, batch: pa.Table) -> None:
        payment_hashes = hash_payments(batch)
        row_indices = np.arange(self.row_count, self.row_count + len(batch), dtype=np.uint64)
        has_ids = TRANSACTION_ID_COLUMN in self.extra_columns.names
        batch_sums = [
            payment_hashes.sum(),
            hash_splitmix64(payment_hashes + row_indices).sum(),
            hash_text_rows(batch[TRANSACTION_ID_COLUMN]).sum() if has_ids else np.uint64(0),
            hash_columns(payment_hashes, batch.select(self.extra_columns.names)).sum(),
        ]
        self._hash_sums += np.array(batch_sums, np.uint64)
        self.coverage = _extend_coverage(self.coverage, batch)
        self.relationships.update(pc.unique(batch["relationship"]).to_pylist())
        self.has_amounts |= batch["amount"].null_count < len(batch)
        self.row_count += len(batch)

    def build_load(self, name: str, files: SpoolFiles, offsets: SpoolOffsets) -> Load:
        """Return the load whose rows and node indices start at these byte `offsets` in `files`."""
        payments_hash, order_hash, id_hash, content_hash = map(int, self._hash_sums >> 1)  # to fit a signed int64
        identified_hash = payments_hash ^ (id_hash % ID_HASH_MODULUS)  # transaction ids affect only the low bits
        return Load(
            name=name,
            id=identified_hash,
            payments_hash=payments_hash,
            identified_hash=identified_hash,
            content_hash=content_hash,
            order_hash=order_hash,
            extra_columns=self.extra_columns,
            relationships=self.relationships,
            coverage=self.coverage,
            has_amounts=self.has_amounts,
            statuses=np.zeros(self.row_count, np.int8),
            _files=files,
            _offsets=offsets,
        )


def _stage_file(name: str, batches: Batches, statistics: SourceStatistics, files: SpoolFiles) -> Load | None:
    """Append one file's rows to the temporary `files`. Return None if it has no rows."""
    # `statistics` may not have written all earlier node indices yet, so `tell()` would give the wrong offset for them.
    offsets = SpoolOffsets(files.rows.tell(), NODE_INDEX_BYTES_PER_ROW * statistics.row_count)

    def add_to_statistics(item: tuple[pa.Table, int]) -> pa.Table:
        batch, skipped_count = item
        statistics.add_batch(batch, skipped_count)
        check_types(statistics)
        return batch

    summary = None
    with create_progress_bar("read", None, "rows", statistics.row_count) as progress:
        for batch in map_with_prefetch(add_to_statistics, _iter_contiguous_batches(batches), thread_count=1):
            if not len(batch):
                continue
            if summary is None:
                summary = _FileSummary(batch.schema)
                check_names("column", summary.extra_columns.names, ())
                writer = pa.ipc.new_stream(files.rows, batch.schema, options=pa.ipc.IpcWriteOptions(compression="lz4"))
            if TRANSACTION_ID_COLUMN in summary.extra_columns.names:
                check_id_lengths(batch[TRANSACTION_ID_COLUMN])
            summary.add_batch(batch)
            writer.write(batch)
            progress.update(len(batch))
    if summary is None:
        return None
    writer.close()
    return summary.build_load(name, files, offsets)


def _stage_update_table(name: str, rows: pa.Table) -> UpdateTable:
    check_names("column", rows.schema.names, ())
    name_hash = hash_text_rows(pa.array([PurePosixPath(name).name]))
    content_hash = int(hash_columns(name_hash.repeat(len(rows)), rows).sum() >> 1)
    return UpdateTable(name, content_hash, content_hash, rows)


def _extend_coverage(coverage: Coverage, batch: pa.Table) -> Coverage:
    """Return the coverage of the rows that `coverage` describes, together with those of `batch`."""
    times = batch["timestamp"].drop_null().cast(pa.int64()).to_numpy()
    bounds = [
        int(time) for time in (coverage.first_time, coverage.last_time, *get_time_bounds(times)) if time is not None
    ]
    has_all_ids = TRANSACTION_ID_COLUMN in batch.schema.names and not batch[TRANSACTION_ID_COLUMN].null_count
    return Coverage(
        first_time=min(bounds, default=None),
        last_time=max(bounds, default=None),
        time_resolution=_find_time_resolution(times, coverage.time_resolution),
        has_undated_rows=coverage.has_undated_rows or len(times) < len(batch),
        has_rows_without_id=coverage.has_rows_without_id or not has_all_ids,
    )


def _find_time_resolution(times: np.ndarray, max_resolution: int) -> int:
    """Return the coarsest of TIME_RESOLUTIONS, up to `max_resolution`, that divides all `times`."""
    for resolution in reversed(TIME_RESOLUTIONS):
        if 1 < resolution <= max_resolution and not (times % resolution).any():
            return resolution
    return 1


def _iter_contiguous_batches(batches: Batches) -> Batches:
    """Yield single-chunk tables, because the spool file returns one batch per chunk, and node indices are per batch."""
    for table, skipped_count in batches:
        yield table[:0], skipped_count  # an empty table reports the skipped rows once
        for batch in table.combine_chunks().to_batches():
            yield pa.table(batch), 0
