"""A format-independent view of a table in a file: its header, and batches of rows in which an empty cell is null."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphsage_dist.errors import InputError
from graphsage_dist.source import Reject

from .header import POSITION_PATTERN, make_unique_names, normalize_header_name

MAX_COLUMNS = 4096
MAX_REJECTS = 100_000  # for each file
MAX_COLUMN_LIST_LENGTH = 500  # characters in an error message
TOTAL_ROW_PATTERN = r"(?i)^(sub[ -]?|grand )?totals?\b"


class RowBatch(NamedTuple):
    """Consecutive rows of a file, and what the reader omitted since the previous batch."""

    cells: pa.RecordBatch
    row_numbers: np.ndarray  # one for each row, counted from 1 as in a spreadsheet
    skipped_count: int = 0  # blank rows, subtotals and repeated headers
    malformed_rows: Sequence[Reject] = ()  # rows whose cell count differs from the header's

    def drop_rows(self, mask: np.ndarray) -> "RowBatch":
        """Return the batch without the rows at which the boolean `mask` is true."""
        if not mask.any():
            return self
        return self._replace(cells=self.cells.filter(~mask), row_numbers=self.row_numbers[~mask])


@dataclass
class TableFile:
    """One table: a delimited text file, a Parquet file or a sheet of a workbook.

    `header` has the names as written. `column_names` makes them unique and non-empty, and names the batches' columns.
    """

    location: str  # the file's address, and the sheet's name if it is a workbook
    header: list[str]
    read_batches: Callable[[], Iterator[RowBatch]]  # each call starts again at the first row
    has_schema: bool = False  # true for Parquet, whose column names and types are stored apart from the rows

    def __post_init__(self) -> None:
        if len(self.header) > MAX_COLUMNS:
            raise InputError(
                f"{self.location} has {len(self.header):,} columns, and the limit is {MAX_COLUMNS:,}. "
                "Remove the columns that you do not need."
            )
        self.column_names = make_unique_names(self.header)

    def find_column_indices(self, name: str) -> list[int]:
        """Return the indices of the columns that `name` refers to, which may be none or several.

        The first rule that matches applies: the exact header name, the header name without case and outer spaces, the
        unique column name, and a position such as `#1` for the first column.
        """
        indices = [index for index, header_name in enumerate(self.header) if header_name == name]
        if indices:
            return indices
        normalized_name = normalize_header_name(name)
        for index, header_name in enumerate(self.header):
            if normalize_header_name(header_name) == normalized_name:
                indices.append(index)
        if indices:
            return indices
        if name in self.column_names:
            return [self.column_names.index(name)]
        if re.fullmatch(POSITION_PATTERN, name):
            position = int(name.removeprefix("#"))
            if position <= len(self.column_names):
                return [position - 1]
        return []

    def has_column(self, name: str) -> bool:
        """Return whether `name` refers to at least one column."""
        return bool(self.find_column_indices(name))

    def resolve_column(self, name: str, advice: str) -> str:
        """Return the unique name of the column that `name` refers to.

        Raise `InputError` if there are several, or if there is none, in which case the message ends with `advice`.
        """
        indices = self.find_column_indices(name)
        if not indices:
            available_names = ", ".join(self.column_names)[:MAX_COLUMN_LIST_LENGTH]
            raise InputError(f"{self.location} has no column {name!r}; it has {available_names}. {advice}")
        if len(indices) > 1:
            raise InputError(
                f"{self.location} has {len(indices)} columns named {name!r}. "
                f"Rename all but one, or map one by its position, such as '#{indices[0] + 1}'."
            )
        return self.column_names[indices[0]]


def replace_empty_with_null(column: pa.Array) -> pa.Array:
    """Return the string `column` with null in place of each empty string."""
    is_empty = pc.equal(column, "")
    if not pc.any(is_empty).as_py():
        return column
    return pc.if_else(is_empty, None, column)
