"""Read delimited text (CSV, TSV and similar) with Arrow, and detect its delimiter and header."""

import codecs
import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from graphsage_dist.errors import InputError
from graphsage_dist.source import Reject

from ..parsing.cells import find_first_true
from .header import Header, find_header, make_unique_names
from .rows import MAX_REJECTS, TOTAL_ROW_PATTERN, RowBatch, TableFile, replace_empty_with_null

DELIMITERS = ",;\t|"
MAX_HEADER_BYTES = 1 << 17  # the header must end within this prefix of the file
BLOCK_BYTES = 1 << 24  # the size of a batch, and therefore also the maximum size of a row
MAX_CONSECUTIVE_INVALID_ROWS = 10 * MAX_REJECTS  # bounds the memory that is used between two batches
MAX_SUBTOTAL_CELLS = 2  # a short row such as "Total,12.50" is a subtotal, not a malformed row
MAX_REGEX_REPETITIONS = 999  # RE2 rejects counts above 1000
UNCLOSED_QUOTE_MESSAGE = "a quote opens here and takes in the rows that follow. Close or remove it."
StreamOpener = Callable[[], AbstractContextManager[pa.NativeFile]]


def open_delimited(
    location: str, open_stream: StreamOpener, encoding: str, expected_names: Sequence[str], has_header: bool | None
) -> TableFile:
    """Return the table in a text file, with every column as strings.

    `open_stream` opens the decompressed bytes, and `location` names the file in messages. The delimiter is the one
    whose header best matches `expected_names`. A wrong `encoding` raises `UnicodeError` or `LookupError`.
    """
    "".encode(encoding)  # raises LookupError for a codec that is not a text encoding, such as base64
    decoder = codecs.getincrementaldecoder(encoding)()
    with open_stream() as stream:
        prefix = decoder.decode(stream.read(MAX_HEADER_BYTES)).lstrip("\ufeff")
    if "\0" in prefix[:4]:  # UTF-16 or UTF-32 that was decoded with a single-byte encoding
        raise UnicodeError

    headers = {}
    for candidate in DELIMITERS:
        rows = csv.reader(io.StringIO(prefix, newline=""), delimiter=candidate, skipinitialspace=True)
        headers[candidate] = find_header(rows, expected_names, has_header)
    if not prefix.strip():
        raise InputError(f"{location} is empty.")
    delimiter = max(headers, key=lambda candidate: headers[candidate].score)
    header = headers[delimiter]
    return TableFile(location, header.names, partial(_read_batches, location, open_stream, encoding, delimiter, header))


def _read_batches(
    location: str, open_stream: StreamOpener, encoding: str, delimiter: str, header: Header
) -> Iterator[RowBatch]:
    column_names = make_unique_names(header.names)
    handler = _InvalidRowHandler(location, delimiter, first_row_number=header.first_data_index + 1)
    read_options = pyarrow.csv.ReadOptions(
        use_threads=False,  # with threads, Arrow does not report the numbers of invalid rows
        block_size=BLOCK_BYTES,
        skip_rows_after_names=header.first_data_index,
        column_names=column_names,
        encoding=encoding,
    )
    parse_options = pyarrow.csv.ParseOptions(
        delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=handler
    )
    convert_options = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(column_names, pa.string()))

    with open_stream() as stream:
        try:
            for raw_batch in pyarrow.csv.open_csv(stream, read_options, parse_options, convert_options):
                trimmed_columns = [_trim_cells(column) for column in raw_batch.columns]
                batch = handler.build_batch(pa.record_batch(trimmed_columns, column_names))
                for name, column in zip(column_names, raw_batch.columns, strict=True):
                    row_index = _find_unclosed_quote(column, delimiter, len(column_names))
                    if row_index is not None:
                        row_number = batch.row_numbers[row_index]
                        raise InputError(f"{location}, row {row_number}, column {name!r}: {UNCLOSED_QUOTE_MESSAGE}")
                yield batch
        except pa.ArrowInvalid as error:
            if "straddl" in str(error):  # Arrow's word for a row that is larger than a block
                raise InputError(
                    f"{location} has a row of over {BLOCK_BYTES >> 20} MiB, or a quote that never closes."
                ) from None
            if handler.fatal_message:
                raise InputError(handler.fatal_message) from None
            raise

    # An empty batch reports the invalid rows that follow the last valid one.
    empty_columns = [pa.nulls(0, pa.string())] * len(column_names)
    yield handler.build_batch(pa.record_batch(empty_columns, column_names))


class _InvalidRowHandler:
    """Arrow's callback for rows whose cell count differs from the header's.

    It makes Arrow skip those rows, and records them so that the valid rows keep their row numbers. An exception cannot
    pass through Arrow, so a fatal problem is stored in `fatal_message`.
    """

    def __init__(self, location: str, delimiter: str, first_row_number: int) -> None:
        self.fatal_message = ""
        self._location = location
        self._delimiter = delimiter
        self._first_row_number = first_row_number
        self._valid_row_count = 0
        self._invalid_row_numbers: list[int] = []
        # These two cover the rows since the last batch.
        self._malformed_rows: list[Reject] = []
        self._skipped_count = 0

    def __call__(self, row: pyarrow.csv.InvalidRow) -> str:
        if row.number < self._first_row_number:
            return "skip"
        self._invalid_row_numbers.append(row.number)
        if _is_blank_or_subtotal(row):
            self._skipped_count += 1
        else:
            self._malformed_rows.append(self._build_reject(row))
            if re.search(r"[\r\n]", row.text):
                self.fatal_message = f"{self._location}, row {row.number}: {UNCLOSED_QUOTE_MESSAGE}"

        if self._skipped_count + len(self._malformed_rows) > MAX_CONSECUTIVE_INVALID_ROWS:
            if self._malformed_rows:
                self.fatal_message = str(self._malformed_rows[0])
            else:
                self.fatal_message = f"{self._location} is mostly blank rows. Remove them."
        return "error" if self.fatal_message else "skip"

    def build_batch(self, cells: pa.RecordBatch) -> RowBatch:
        """Return the next valid rows, `cells`, with their row numbers and the invalid rows since the last call."""
        start = self._first_row_number + self._valid_row_count
        row_numbers = np.arange(start, start + len(cells))
        self._valid_row_count += len(cells)
        if self._invalid_row_numbers:
            # So far the numbers count only valid rows. Add the count of invalid rows that precede each one.
            invalid_numbers = np.array(self._invalid_row_numbers, int)
            insertion_points = invalid_numbers - np.arange(len(invalid_numbers))
            row_numbers += insertion_points.searchsorted(row_numbers, "right")

        batch = RowBatch(cells, row_numbers, self._skipped_count, self._malformed_rows)
        self._malformed_rows = []
        self._skipped_count = 0
        return batch

    def _build_reject(self, row: pyarrow.csv.InvalidRow) -> Reject:
        if row.actual_columns > row.expected_columns:
            advice = f"Quote any cell that holds {self._delimiter!r}"
        else:
            advice = "Check that the file was not cut short"
        cause = f"it has {row.actual_columns} cells, and the header {row.expected_columns}"
        return Reject(self._location, row.number, None, f"{cause}. {advice}, or remove the row", row.text)


def _is_blank_or_subtotal(row: pyarrow.csv.InvalidRow) -> bool:
    text = row.text.strip(' \xa0"' + DELIMITERS)
    if not text:
        return True
    is_short = row.actual_columns < row.expected_columns and row.actual_columns <= MAX_SUBTOTAL_CELLS
    return is_short and re.match(TOTAL_ROW_PATTERN, text) is not None


def _has_byte_in_range(column: pa.Array, lowest: str, highest: str) -> bool:
    """Return whether any cell has a byte in the inclusive range. This scan is much faster than a regex on each cell."""
    _validity, _offsets, data = column.buffers()
    byte_values = np.frombuffer(data or b"", np.uint8)
    # Unsigned subtraction wraps around, so one comparison checks both bounds.
    return bool((byte_values - np.uint8(ord(lowest)) <= ord(highest) - ord(lowest)).any())


def _find_unclosed_quote(column: pa.Array, delimiter: str, column_count: int) -> int | None:
    """Return the index of the first cell that contains a line with as many delimiters as a full row, or None."""
    if not _has_byte_in_range(column, "\n", "\r"):
        return None
    delimiter_count = min(column_count - 1, MAX_REGEX_REPETITIONS)
    embedded_row_pattern = rf"[\r\n]([^\r\n]*[{delimiter}]){{{delimiter_count}}}"
    return find_first_true(pc.match_substring_regex(column, embedded_row_pattern))


def _trim_cells(column: pa.Array) -> pa.Array:
    """Remove outer whitespace and leftover quotes from each cell, and replace empty cells with null."""
    if _has_byte_in_range(column, '"', '"'):
        # Arrow keeps the quotes of a cell that starts with a space.
        is_quoted = pc.match_substring_regex(column, r'^ +".*" *$')
        unquoted = pc.utf8_slice_codeunits(pc.utf8_trim(column, " "), 1, -1)
        unescaped = pc.replace_substring(unquoted, '""', '"')
        column = pc.if_else(is_quoted, unescaped, column)
    # Whitespace is either an ASCII character up to the space, or a multi-byte character.
    if _has_byte_in_range(column, "\0", " ") or _has_byte_in_range(column, "\x80", "\xff"):
        column = pc.utf8_trim_whitespace(column)
    return replace_empty_with_null(column)
