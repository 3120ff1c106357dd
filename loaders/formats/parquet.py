"""Read a Parquet file in batches, keeping its column types."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..discovery import InputFile
from ..parsing.cells import is_text
from .header import make_unique_names
from .rows import RowBatch, TableFile, replace_empty_with_null

CELLS_PER_BATCH = 1 << 22
MAX_BATCH_ROWS = 1 << 19
PANDAS_INDEX_PREFIX = "__index_level_"


def open_parquet(input_file: InputFile, stream: pa.NativeFile) -> TableFile:
    """Return the table in `input_file`, without any pandas index. The schema is read from the open `stream`."""
    stored_names = pq.read_schema(stream).names
    column_indices = [index for index, name in enumerate(stored_names) if not name.startswith(PANDAS_INDEX_PREFIX)]
    header = [stored_names[index] for index in column_indices]
    batch_rows = min(CELLS_PER_BATCH // max(len(header), 1), MAX_BATCH_ROWS)

    def read_batches() -> Iterator[RowBatch]:
        next_row_number = 1
        with input_file.open() as batch_stream:
            for batch in pq.ParquetFile(batch_stream).iter_batches(batch_rows):
                columns = [_normalize_column(column) for column in batch.select(column_indices).columns]
                row_numbers = np.arange(next_row_number, next_row_number + len(batch))
                next_row_number += len(batch)
                yield RowBatch(pa.record_batch(columns, make_unique_names(header)), row_numbers)

    return TableFile(str(input_file), header, read_batches, has_schema=True)


def _normalize_column(column: pa.Array) -> pa.Array:
    """Decode a dictionary column, and convert text to `pa.string()` with null for an empty cell."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if is_text(column):
        return replace_empty_with_null(column.cast(pa.string()))
    return column
