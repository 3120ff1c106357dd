"""Read the sheets of an Excel or OpenDocument workbook, with each cell as the text that a CSV export would have."""

import io
import re
import zipfile
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

import fastexcel
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphsage_dist.errors import InputError
from graphsage_dist.utils.logging import log

from .header import MAX_HEADER_SEARCH_ROWS, find_header, make_unique_names
from .rows import RowBatch, TableFile, replace_empty_with_null

MAX_UNCOMPRESSED_BYTES = 1 << 31
MAX_CELLS = 100_000_000  # in a sheet's bounding rectangle, all of which fastexcel allocates
MIN_MATCHING_COLUMNS = 2  # a sheet with fewer expected columns is omitted if another sheet has more
DIMENSION_SEARCH_BYTES = 4096  # a sheet's XML declares its bounding rectangle near the start
DIMENSION_PATTERN = rb'<dimension ref="\w+:(?P<last_column>[A-Z]+)(?P<last_row>\d+)"'
THREE_DECIMALS_PATTERN = r"^-?\d+\.\d{3}$"
LONG_INTEGER_PATTERN = r"^-?\d{16,}$"
# fastexcel prefixes a time of day with Excel's day zero, and appends midnight to a date.
DATETIME_PADDING_PATTERN = r"^1899-12-31 |^(\d{4}-\d\d-\d\d) 00:00:00$"


class _Sheet(NamedTuple):
    """A non-empty sheet, and the count of expected column names in its header."""

    table_file: TableFile
    match_count: int


def open_sheets(
    location: str,
    workbook_bytes: bytes,
    sheet_pattern: str | None,
    expected_names: Sequence[str],
    has_header: bool | None,
    config_key: str,
) -> list[TableFile]:
    """Return a table for each sheet that matches `sheet_pattern` and has the `expected_names` as columns.

    `sheet_pattern` is a name or a glob pattern. If it is None, only one sheet may have the columns. `location` and
    `config_key` are for messages.
    """
    _check_size(location, workbook_bytes)
    sheets = {}
    try:
        workbook = fastexcel.read_excel(workbook_bytes)
        for name in _select_sheet_names(workbook.sheet_names, sheet_pattern):
            sheet = _read_sheet(workbook, location, name, expected_names, has_header)
            if sheet is not None:
                sheets[name] = sheet
    except fastexcel.FastExcelError as error:
        reason = str(error).splitlines()[0]
        raise InputError(f"Cannot read {location}: {reason}. If it has a password, save a copy without one.") from None

    if not sheets and sheet_pattern:
        available_names = ", ".join(workbook.sheet_names)
        raise InputError(f"{location} has no rows in {config_key}.sheet={sheet_pattern}; it has {available_names}.")
    if not sheets:
        raise InputError(f"{location} is empty.")

    best_match_count = max(sheet.match_count for sheet in sheets.values())
    required_match_count = min(best_match_count, MIN_MATCHING_COLUMNS)
    selected_names = [name for name, sheet in sheets.items() if sheet.match_count >= required_match_count]
    if len(selected_names) > 1 and not sheet_pattern:
        raise InputError(
            f"{location} has tables in {', '.join(selected_names)}. "
            f"Set {config_key}.sheet=NAME, or '{config_key}.sheet=*' for all."
        )
    omitted_names = [repr(name) for name in sheets if name not in selected_names]
    if omitted_names:
        log.warning("  leaving out the sheet(s) %s of %s, which lack the columns", ", ".join(omitted_names), location)
    return [sheets[name].table_file for name in selected_names]


def _select_sheet_names(sheet_names: list[str], sheet_pattern: str | None) -> list[str]:
    """Return the names that match. An exact name takes precedence, because it may contain wildcard characters."""
    if sheet_pattern is not None and sheet_pattern in sheet_names:
        return [sheet_pattern]
    return [name for name in sheet_names if fnmatchcase(name, sheet_pattern or "*")]


def _check_size(location: str, workbook_bytes: bytes) -> None:
    """Raise `InputError` if reading a ZIP-based workbook would exhaust memory."""
    if not workbook_bytes.startswith(b"PK"):
        return
    with zipfile.ZipFile(io.BytesIO(workbook_bytes)) as archive:
        uncompressed_bytes = sum(member.file_size for member in archive.infolist())
        cell_count = max((_count_declared_cells(archive, name) for name in archive.namelist()), default=0)
    if uncompressed_bytes > MAX_UNCOMPRESSED_BYTES or cell_count > MAX_CELLS:
        raise InputError(
            f"{location} unpacks to over {MAX_UNCOMPRESSED_BYTES >> 30} GiB, or has a sheet that spans over "
            f"{MAX_CELLS:,} cells. Save the table as CSV."
        )


def _count_declared_cells(archive: zipfile.ZipFile, member_name: str) -> int:
    """Return the cell count of the bounding rectangle that a member declares, or 0 if it declares none."""
    with archive.open(member_name) as member:
        match = re.search(DIMENSION_PATTERN, member.read(DIMENSION_SEARCH_BYTES))
    if match is None:
        return 0
    column_count = 0
    for letter in match["last_column"]:  # base 26, in which A is 1
        column_count = 26 * column_count + letter - ord("A") + 1
    return column_count * int(match["last_row"])


def _read_sheet(
    workbook: fastexcel.ExcelReader, location: str, name: str, expected_names: Sequence[str], has_header: bool | None
) -> _Sheet | None:
    """Return the sheet called `name` as a table with one batch, or None if it is empty."""
    columns = workbook.load_sheet(name, header_row=None, skip_rows=0, dtypes="string").to_arrow().columns
    if all(column.null_count == len(column) for column in columns):
        return None

    if any(map(_has_ambiguous_numbers, columns)):
        # As booleans, text cells are null, which distinguishes numbers from text that looks like a number.
        boolean_columns = workbook.load_sheet(name, header_row=None, skip_rows=0, dtypes="boolean").to_arrow().columns
        columns = [
            pc.if_else(booleans.is_valid(), _format_numbers(column), column)
            for column, booleans in zip(columns, boolean_columns, strict=True)
        ]
    columns = [pc.replace_substring_regex(column, DATETIME_PADDING_PATTERN, r"\1") for column in columns]

    leading_cells = [column[:MAX_HEADER_SEARCH_ROWS].fill_null("").to_pylist() for column in columns]
    header = find_header(zip(*leading_cells, strict=True), expected_names, has_header)
    data_columns = [pc.utf8_trim_whitespace(column[header.first_data_index :]) for column in columns]
    cells = pa.record_batch(list(map(replace_empty_with_null, data_columns)), make_unique_names(header.names))
    batch = RowBatch(cells, row_numbers=np.arange(len(cells)) + header.first_data_index + 1)
    table_file = TableFile(f"{location}, sheet {name!r}", header.names, read_batches=lambda: iter([batch]))
    return _Sheet(table_file, header.score.match_count)


def _has_ambiguous_numbers(column: pa.Array) -> bool:
    """Return whether `_format_numbers` would change any cell."""
    is_ambiguous = pc.match_substring_regex(column, f"{THREE_DECIMALS_PATTERN}|{LONG_INTEGER_PATTERN}")
    return bool(pc.any(is_ambiguous).as_py())


def _format_numbers(text: pa.Array) -> pa.Array:
    """Rewrite numeric cells so that the parsers cannot misread them.

    1.234 becomes 1.2340, in which the point cannot be a thousands separator. Excel stores only 15 digits, so a longer
    integer is written in scientific notation, which the id parser rejects as rounded.
    """
    text = pc.replace_substring_regex(text, THREE_DECIMALS_PATTERN, r"\00")  # the whole match, then a zero
    is_long = pc.match_substring_regex(text, LONG_INTEGER_PATTERN).fill_null(False)
    long_values = text.filter(is_long).cast(pa.float64()).to_numpy()
    scientific_text = np.char.mod("%.14E", long_values)
    return pc.replace_with_mask(text, is_long, pa.array(scientific_text.tolist(), pa.string()))
