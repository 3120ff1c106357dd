"""Infer the type of an unmapped column, which becomes a property in Neo4j.

Text is converted only if every cell can be, without losing a digit or a leading zero.
"""

from enum import StrEnum

import pyarrow as pa
import pyarrow.compute as pc

from graphsage_dist.source import INTEGER_PATTERN

from .amounts import SEPARATORS
from .cells import CellParseError, cast_to_text, is_text, try_cast
from .timestamps import TimestampParser


class PropertyFormat(StrEnum):
    """The formats that a property column can have. `inspect` prints the values."""

    INTEGER = "whole number"
    DECIMAL_POINT = "number"
    DECIMAL_COMMA = "number, decimal comma"
    BOOLEAN = "boolean"
    DATE = "date"
    TEXT = "text"


FORMATS_BY_DECIMAL_MARK = {"point": PropertyFormat.DECIMAL_POINT, "comma": PropertyFormat.DECIMAL_COMMA}
SPREADSHEET_ERRORS = ["#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "inf", "-inf"]
# These mean null, except in a text column, where NA may be a country code.
MISSING_MARKERS = pa.array(["NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "None", "-", *SPREADSHEET_ERRORS])
SAMPLE_SIZE = 100

INTEGER_PART_PATTERN = r"^[-−]?(0|[1-9]\d{0,14})"  # float64 represents 15 digits exactly
FIRST_GROUP_PATTERN = r"^[-−]?[1-9]\d{0,2}"  # the digits before the first thousands separator
GROUP_SPACE_PATTERN = r"[\p{Zs}'’]"  # a space or an apostrophe as the thousands separator
PATTERNS_BY_FORMAT = {
    PropertyFormat.INTEGER: INTEGER_PATTERN,
    PropertyFormat.DECIMAL_POINT: (
        rf"{INTEGER_PART_PATTERN}(\.\d+([eE][+-]?\d\d?)?|[eE]-\d\d)?$"
        rf"|{FIRST_GROUP_PATTERN}((,\d{{3}})+(\.\d+)?|({GROUP_SPACE_PATTERN}\d{{3}})+\.\d+)$"
    ),
    PropertyFormat.DECIMAL_COMMA: (
        rf"{INTEGER_PART_PATTERN}(,\d+)?$"
        rf"|{FIRST_GROUP_PATTERN}((\.\d{{3}})+(,\d+)?|({GROUP_SPACE_PATTERN}\d{{3}})+,\d+)$"
    ),
    PropertyFormat.BOOLEAN: r"^(?i:true|false)$",
    PropertyFormat.DATE: (
        r"^(\d\d?([-/.]\d\d?[-/.]|[- ][A-Za-z]{3,9}[- ])(19|20)\d\d|(19|20)\d\d/\d\d?/\d\d?)"
        r"( ([01]?\d|2[0-3]):[0-5]\d(:[0-5]\d)?)?$"
    ),
}


class PropertyParser:
    """Infers one `PropertyFormat` for a whole column, and then converts the column.

    Call `observe_batch` on every batch before `parse_batch` on any.
    """

    def __init__(self, day_first: bool | None) -> None:
        self.has_cells = False  # whether any cell is non-null
        self.decimal_marks = list(SEPARATORS)  # the caller narrows these to the marks that the amount column allows
        self.timestamp_parser = TimestampParser(day_first, config_key="")
        self._candidates = list(PATTERNS_BY_FORMAT)  # the formats that all cells so far match
        self._has_values = False  # whether any cell is neither null nor a missing marker
        self._has_commas = False
        self._has_time_of_day = False
        self._native_type: pa.DataType | None = None  # set if the file stores the column as floats or booleans

    def observe_batch(self, column: pa.Array) -> None:
        """Eliminate the formats that `column` does not match."""
        self.has_cells |= column.null_count < len(column)
        if pa.types.is_floating(column.type):
            self._native_type = pa.float64()
        elif pa.types.is_boolean(column.type):
            self._native_type = pa.bool_()
        elif self._candidates or not is_text(column):  # the cast also checks that a non-text type can be stored
            distinct_values = pc.unique(cast_to_text(column))
            self._observe_values(replace_missing_with_null(distinct_values).drop_null())

    @property
    def format(self) -> PropertyFormat:
        """The most specific format that all observed cells match. An ambiguous number or date stays text."""
        if self._native_type == pa.float64():
            return PropertyFormat.DECIMAL_POINT
        if self._native_type == pa.bool_():
            return PropertyFormat.BOOLEAN
        if not self._has_values:
            return PropertyFormat.TEXT
        if PropertyFormat.INTEGER in self._candidates:
            return PropertyFormat.INTEGER

        marks = [mark for mark in self.decimal_marks if FORMATS_BY_DECIMAL_MARK[mark] in self._candidates]
        if len(marks) > 1 and self._has_commas:
            return PropertyFormat.TEXT
        if marks:
            return FORMATS_BY_DECIMAL_MARK[marks[0]]
        if PropertyFormat.DATE in self._candidates:
            return PropertyFormat.DATE if self.timestamp_parser.is_unambiguous else PropertyFormat.TEXT
        # A decimal point is accepted even if the amounts have a decimal comma, but not the reverse.
        for candidate in (PropertyFormat.DECIMAL_POINT, PropertyFormat.BOOLEAN):
            if candidate in self._candidates:
                return candidate
        return PropertyFormat.TEXT

    def parse_batch(self, column: pa.Array) -> pa.Array:
        """Return `column` as int64, float64, bool or string. Dates become ISO 8601 strings."""
        if self._native_type == pa.float64():
            numbers = column.cast(pa.float64())
            return pc.if_else(pc.is_finite(numbers), numbers, None)
        if self._native_type == pa.bool_():
            return column.cast(pa.bool_())

        column_format = self.format
        if column_format is PropertyFormat.TEXT:
            return cast_to_text(column)
        if column_format is PropertyFormat.INTEGER and pa.types.is_integer(column.type):
            return column.cast(pa.int64())

        text = replace_missing_with_null(cast_to_text(column))
        match column_format:
            case PropertyFormat.DATE:
                return self._convert_dates(text)
            case PropertyFormat.DECIMAL_POINT:
                return _parse_decimals(text, "point")
            case PropertyFormat.DECIMAL_COMMA:
                return _parse_decimals(text, "comma")
            case PropertyFormat.INTEGER:
                return text.cast(pa.int64())
            case _:
                return text.cast(pa.bool_())

    def _observe_values(self, values: pa.Array) -> None:
        """Update the state from a batch's distinct, non-missing strings."""
        self._has_values |= len(values) > 0
        for cells in (values[:SAMPLE_SIZE], values):  # the sample eliminates most formats cheaply
            self._candidates = [candidate for candidate in self._candidates if _is_all_in_format(cells, candidate)]
        if self._candidates:
            self._has_commas |= _has_substring(values, ",")
            self._has_time_of_day |= _has_substring(values, ":")
        if PropertyFormat.DATE in self._candidates:
            try:
                self.timestamp_parser.observe_batch(values)
            except CellParseError:
                self._candidates.remove(PropertyFormat.DATE)

    def _convert_dates(self, text: pa.Array) -> pa.Array:
        """Return ISO 8601 strings, which have a time of day only if some cell of the column has one."""
        timestamps = self.timestamp_parser.parse_batch(text)
        naive_timestamps = timestamps.cast(pa.timestamp("us")).cast(pa.timestamp("s"))
        if self._has_time_of_day:
            return naive_timestamps.cast(pa.string())
        return naive_timestamps.cast(pa.date32()).cast(pa.string())


def replace_missing_with_null(text: pa.Array) -> pa.Array:
    """Return `text` with null in place of each of the `MISSING_MARKERS`."""
    is_missing = pc.is_in(text, MISSING_MARKERS)
    if not pc.any(is_missing).as_py():
        return text
    return pc.if_else(is_missing, None, text)


def _parse_decimals(text: pa.Array, mark: str) -> pa.Array:
    """Return `text` as float64. `mark` is a key of `SEPARATORS`."""
    if mark == "point":
        plain_numbers = try_cast(text, pa.float64())
        if plain_numbers is not None:
            return plain_numbers
    separators = SEPARATORS[mark]
    text = pc.replace_substring_regex(text, f"[{separators.thousands}]|{GROUP_SPACE_PATTERN}", "")
    text = pc.replace_substring(text, "−", "-")
    return pc.replace_substring(text, separators.decimal, ".").cast(pa.float64())


def _is_all_in_format(text: pa.Array, property_format: PropertyFormat) -> bool:
    is_match = pc.match_substring_regex(text, PATTERNS_BY_FORMAT[property_format])
    return pc.all(is_match, min_count=0).as_py()


def _has_substring(text: pa.Array, substring: str) -> bool:
    return bool(pc.any(pc.match_substring(text, substring)).as_py())
