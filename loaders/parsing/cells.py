"""The error that every parser raises, and the Arrow helpers that the parsers share."""

import pyarrow as pa
import pyarrow.compute as pc

MAX_QUOTED_VALUE_LENGTH = 60  # characters of a cell in an error message
CAST_SAMPLE_SIZE = 100


class CellParseError(Exception):
    """Cells of one column could not be parsed.

    `problem` completes a sentence about a cell's value, such as "is not an amount". `invalid_mask` marks the invalid
    ones among `cells`; without it, the problem concerns the column. If `is_fatal`, the column as a whole is at fault,
    so the load stops even if `data.rejects` is set.
    """

    def __init__(
        self, problem: str, invalid_mask: pa.Array | None = None, cells: pa.Array = None, is_fatal: bool = False
    ) -> None:
        self.problem = problem
        self.invalid_mask = invalid_mask
        self.cells = cells
        self.is_fatal = is_fatal or invalid_mask is None
        self.column_name = ""  # set by the reader, because parsers do not know it

    def describe_cell(self, index: int) -> str:
        """Return the problem, preceded by the value of the cell at `index` unless that is null."""
        value = self.cells[index].as_py()
        if value is None:
            return self.problem
        return f"{str(value)[:MAX_QUOTED_VALUE_LENGTH]!r} {self.problem}"


def raise_for_invalid_cells(invalid_mask: pa.Array, cells: pa.Array, problem: str, is_fatal: bool = False) -> None:
    """Raise `CellParseError` if `invalid_mask` is true for any of the `cells`. Null counts as false."""
    if pc.any(invalid_mask).as_py():
        raise CellParseError(problem, invalid_mask.fill_null(False), cells, is_fatal)


def is_text(column: pa.Array) -> bool:
    """Return whether `column` has one of Arrow's string types."""
    return column.type in (pa.string(), pa.large_string(), pa.string_view())


def find_first_true(mask: pa.Array) -> int | None:
    """Return the index of the first true value in `mask`, or None."""
    index = pc.index(mask, True).as_py()
    return index if index >= 0 else None


def cast_to_text(column: pa.Array) -> pa.Array:
    """Return `column` as strings, or raise `CellParseError` for a type that cannot be cast, such as a list."""
    try:
        return column.cast(pa.string())
    except pa.ArrowException:
        raise CellParseError(f"its type, {column.type}, cannot be stored. Convert it, or list it in `drop`") from None


def try_cast(column: pa.Array, data_type: pa.DataType) -> pa.Array | None:
    """Return `column` cast to `data_type`, or None if any value cannot be cast."""
    try:
        # Arrow continues after an invalid value, which is slow, so a sample is tried first.
        column[:CAST_SAMPLE_SIZE].cast(data_type)
        return column.cast(data_type)
    except pa.ArrowInvalid:
        return None
