"""Read tables of numbers whose rows are identified by position, as in the files that `data=nvidia` loads."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphsage_dist.errors import InputError

from ..discovery import InputFile
from ..parsing.cells import cast_to_text, find_first_true, try_cast
from ..parsing.properties import MISSING_MARKERS
from .files import FileOptions, open_table_files
from .rows import TableFile

NUMBER_PATTERN = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"


def open_with_defaults(input_file: InputFile) -> TableFile:
    """Return the table in a UTF-8 CSV or Parquet file whose header is its first row."""
    return open_table_files(input_file, FileOptions(), "data", expected_names=())[0]


def read_raw_batches(input_file: InputFile) -> Iterator[pa.Table]:
    """Yield the file's cells, without unnamed columns such as a pandas index, and without trailing blank rows.

    Any other blank row is a missing value if the table has one column. With more columns it raises `InputError`,
    because it could be either a node or a stray line, and a wrong guess would shift all later rows.
    """
    table_file = open_with_defaults(input_file)
    named_indices = [index for index, name in enumerate(table_file.header) if name]
    pending_blank_rows: list[pa.Table] = []  # withheld until a non-blank row follows
    for batch in table_file.read_batches():
        if batch.malformed_rows:
            raise InputError(str(batch.malformed_rows[0]))
        table = pa.table(batch.cells).select(named_indices)
        is_data_row = np.any([column.is_valid() for column in table.columns], axis=0)
        is_data_row |= table_file.has_schema  # in Parquet, a row of nulls is intentional
        data_end = int(np.flatnonzero(is_data_row).max(initial=-1)) + 1

        if data_end:
            has_inner_blank_row = any(map(len, pending_blank_rows)) or not is_data_row[:data_end].all()
            if has_inner_blank_row and table.num_columns > 1:
                row_number = batch.row_numbers[data_end - 1]
                raise InputError(f"{input_file} has a blank row before row {row_number}. Remove it, or write NaN.")
            yield pa.concat_tables([*pending_blank_rows, table[:data_end]])
            pending_blank_rows = []
        pending_blank_rows.append(table[data_end:])


def read_numeric_batches(input_file: InputFile, is_label_file: bool) -> Iterator[pa.Table]:
    """Yield the file's columns as float64, or as int64 if `is_label_file`. Missing and non-finite values are null."""
    first_row_number = 2  # the header is row 1
    for table in read_raw_batches(input_file):
        columns = {}
        for name, column in zip(table.schema.names, table.columns, strict=True):
            values = try_cast(column, pa.float64())
            if values is None:
                text = _normalize_number_text(column)
                row_index = find_first_true(pc.invert(pc.match_substring_regex(text, NUMBER_PATTERN)))
                if row_index is not None:
                    location = f"{input_file}, row {first_row_number + row_index}, column {name!r}"
                    raise InputError(f"{location}: {text[row_index]} is not a number.")
                values = text.cast(pa.float64())
            values = pc.if_else(pc.is_finite(values), values, None)
            if is_label_file:
                values = try_cast(values, pa.int64())
                if values is None:
                    raise InputError(f"{input_file}, column {name!r}: a label must be a whole number.")
            columns[name] = values
        first_row_number += len(table)
        yield pa.table(columns)


def _normalize_number_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return `column` as strings, with 1 for true, 0 for false, and null for a missing marker."""
    text = pc.replace_substring_regex(cast_to_text(column), "(?i)^true$", "1")
    text = pc.replace_substring_regex(text, "(?i)^false$", "0")
    return pc.if_else(pc.is_in(text, MISSING_MARKERS), None, text)
