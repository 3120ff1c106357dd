"""Parse node ids and transaction ids without losing digits."""

import pyarrow as pa
import pyarrow.compute as pc

from .cells import cast_to_text, is_text, raise_for_invalid_cells
from .properties import replace_missing_with_null

ROUNDED_ID_PATTERN = r"^-?\d[.,]\d+E\+\d\d$"  # how a spreadsheet displays a long number, such as 9.0072E+15
FLOAT64_SIGNIFICAND_BITS = 53
FLOAT32_SIGNIFICAND_BITS = 24


def parse_ids(column: pa.Array) -> pa.Array:
    """Return `column` as strings. Raise `CellParseError` for an id that may have been rounded."""
    if is_text(column):
        # The substring search is much faster than the regex, and usually finds nothing.
        if pc.any(pc.match_substring(column, "E+")).as_py():
            is_rounded = pc.match_substring_regex(column, ROUNDED_ID_PATTERN)
            raise_for_invalid_cells(
                is_rounded, column, "is an id that a spreadsheet has rounded. Export the column as text"
            )
    elif pa.types.is_floating(column.type):
        significand_bits = FLOAT64_SIGNIFICAND_BITS if column.type == pa.float64() else FLOAT32_SIGNIFICAND_BITS
        is_integer = pc.equal(column, pc.floor(column))
        is_exact = pc.and_(is_integer, pc.less(pc.abs(column), 2.0**significand_bits))
        problem = "is a floating-point number, not an exact id. Export the column as text"
        raise_for_invalid_cells(pc.invert(is_exact), column, problem)
        column = column.cast(pa.int64())
    return cast_to_text(column)


def normalize_transaction_ids(ids: pa.Array) -> pa.Array:
    """Return the string `ids` with 123 for 123.0, and null for a marker such as NA.

    A data frame writes an integer column as floats if it has a missing value.
    """
    if pc.any(pc.ends_with(ids, ".0")).as_py():
        ids = pc.replace_substring_regex(ids, r"^(\d+)\.0$", r"\1")
    return replace_missing_with_null(ids)
