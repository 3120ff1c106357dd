"""Parse dates and times in the notations of bank exports, with one format for the whole column."""

import re
from datetime import datetime
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .cells import CellParseError, is_text, raise_for_invalid_cells, try_cast

UTC_TIMESTAMP = pa.timestamp("us", "UTC")
NAIVE_TIMESTAMP = pa.timestamp("us")
DATETIME_PATTERN = (
    r"^(?P<date>.*?)(?:(?:T|,? +)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?"
    r" ?(?P<meridiem>(?i:[ap]m)?) ?(?:Z|UTC|GMT)?(?P<offset>(?:[+-]\d\d(?::?\d\d)?)?))?$"
)
COMPACT_DATE_PATTERN = r"((?:19|20)\d\d)([01]\d)([0-3]\d)(?:(\d\d)(\d\d)(\d\d)?)?"  # 20240131 or 202401311200
SHORT_YEAR_FIRST_PATTERN = r"\d\d-(0\d|1[0-2])-([0-2]\d|3[01])"  # 24-01-31
NUMBER_PATTERN = r"^\d+(\.\d+)?$"

# Formats for strptime, which apply after a date's separators have been replaced with spaces.
UNAMBIGUOUS_FORMATS = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%d %b %y", "%b %d %Y", "%B %d %Y", "%d%b%Y")
DAY_FIRST_FORMATS = ("%d %m %Y", "%d %m %y")
MONTH_FIRST_FORMATS = ("%m %d %Y", "%m %d %y")

# A Unix time has the unit that puts it in this range, which is from 1973 to 2286.
MIN_EPOCH_MICROSECONDS = 1e14
MAX_EPOCH_MICROSECONDS = 1e16
MICROSECONDS_PER_UNIT = {"seconds": 1e6, "milliseconds": 1e3, "microseconds": 1, "nanoseconds": 1e-3}
NANOSECONDS_PER_MICROSECOND = 1000
MICROSECONDS_PER_SECOND = 1_000_000
FRACTION_DIGITS = 6
OFFSET_DIGITS = 4  # HHMM

MIN_YEAR = 1900
MAX_YEAR = 2300
MAX_INVALID_DATES = 1000  # distinct values; each one is slow, because every format is tried
SAMPLE_SIZE = 1000
MEDIAN_SAMPLE_SIZE = 1001


class TimestampParser:
    """Infers one day/month order or Unix time unit for a whole column, and then converts the column to UTC timestamps.

    Call `observe_batch` on every batch before `parse_batch` on any. `candidates` lists the values of `day_first` that
    all valid cells allow. `str()` describes the format.
    """

    def __init__(self, day_first: bool | None, config_key: str) -> None:
        """`day_first` is None to infer the order. `config_key` is that setting's prefix, for error messages."""
        self.candidates = [True, False] if day_first is None else [day_first]
        self._is_configured = day_first is not None
        self._setting_name = f"{config_key}.day_first"
        self._ambiguous_example: str | None = None  # a date whose value depends on the order
        self._is_year_first_possible = day_first is None  # true while every date looks like 24-01-31
        self._last_valid_date = ""
        self._invalid_date_count = 0
        self._epoch_unit: str | None = None  # a key of MICROSECONDS_PER_UNIT

    def __str__(self) -> str:
        if self._epoch_unit:
            return f"{self._epoch_unit} since 1970"
        if len(self.candidates) == 1:
            return f"time, {self._leading_field} first"
        return "time"

    @property
    def is_unambiguous(self) -> bool:
        """Whether every observed date is valid and has only one interpretation."""
        return not self._invalid_date_count and not self._is_order_ambiguous

    @property
    def _is_order_ambiguous(self) -> bool:
        return len(self.candidates) > 1 and bool(self._ambiguous_example)

    @property
    def _leading_field(self) -> str:
        return "day" if self.candidates[0] else "month"

    def observe_batch(self, column: pa.Array) -> None:
        """Narrow `candidates`. Raise `CellParseError` if `column` mixes the orders or has too many invalid dates."""
        if not is_text(column) or _try_parse_iso(column) is not None or _is_mostly_numeric(column):
            return
        dates = _extract_components(column).field("date")
        for text in pc.unique(dates.filter(column.is_valid())).to_pylist():
            valid_orders = [day_first for day_first in self.candidates if _parse_date(text, day_first)]
            if valid_orders:
                self._observe_valid_date(text, valid_orders)
            elif not self._is_configured and _parse_date(text, not self.candidates[0]):
                problem = (
                    f"is not a date with the {self._leading_field} first, as the others are. "
                    f"Correct it, or set {self._setting_name}"
                )
                raise_for_invalid_cells(pc.equal(dates, text), column, problem, is_fatal=True)
            else:
                self._invalid_date_count += 1
                if self._invalid_date_count > MAX_INVALID_DATES:
                    raise_for_invalid_cells(
                        pc.equal(dates, text), column, "is not a date, nor are many others", is_fatal=True
                    )

    def parse_batch(self, column: pa.Array) -> pa.Array:
        """Return `column` as UTC timestamps. Raise `CellParseError` for an invalid cell or an ambiguous order."""
        timestamps = self._convert_column(column)
        years = pc.year(timestamps.cast(NAIVE_TIMESTAMP))
        is_out_of_range = pc.or_(pc.less(years, MIN_YEAR), pc.greater(years, MAX_YEAR))
        raise_for_invalid_cells(is_out_of_range, column, f"is not between {MIN_YEAR} and {MAX_YEAR}")
        return timestamps

    def _observe_valid_date(self, text: str, valid_orders: list[bool]) -> None:
        interpretations = {_parse_date(text, day_first) for day_first in valid_orders}
        if len(interpretations) > 1 and not self._ambiguous_example:
            self._ambiguous_example = text
        self.candidates = valid_orders
        if not re.fullmatch(SHORT_YEAR_FIRST_PATTERN, text):
            self._is_year_first_possible = False
        self._last_valid_date = text

    def _convert_column(self, column: pa.Array) -> pa.Array:
        """Dispatch on the notation of `column`: native timestamps, numbers, ISO 8601 or other text."""
        if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
            return column.cast(UTC_TIMESTAMP, safe=False)
        numbers = _try_parse_numbers(column)
        if numbers is not None:
            return self._convert_numbers(numbers)
        if not is_text(column):
            raise CellParseError(f"it holds {column.type}, not times. Map another column")
        timestamps = _try_parse_iso(column)
        if timestamps is not None:
            return timestamps
        if _is_mostly_numeric(column):
            is_number = pc.match_substring_regex(column, NUMBER_PATTERN)
            raise_for_invalid_cells(pc.invert(is_number), column, "is not a number, as the others are")
        return self._convert_text(column)

    def _convert_numbers(self, numbers: pa.Array) -> pa.Array:
        """Convert compact dates such as 20240131, or Unix times. The median of the first batch decides the unit."""
        finite_numbers = numbers.filter(pc.is_finite(numbers))
        if not len(finite_numbers):
            raise_for_invalid_cells(numbers.is_valid(), numbers, "is not a time")
            return pa.nulls(len(numbers), UTC_TIMESTAMP)
        sample = finite_numbers[:MEDIAN_SAMPLE_SIZE].sort()
        median = sample[len(sample) // 2].as_py()

        if self._epoch_unit is None:
            if pa.types.is_integer(numbers.type) and re.fullmatch(COMPACT_DATE_PATTERN, str(median)):
                digits = numbers.cast(pa.string())
                text = pc.replace_substring_regex(digits, f"^{COMPACT_DATE_PATTERN}$", r"\1-\2-\3 \4:\5:\6")
                return self._convert_text(pc.utf8_rtrim(text, " :"))
            self._epoch_unit = _infer_epoch_unit(median)
        return _convert_unix_times(numbers, self._epoch_unit)

    def _convert_text(self, column: pa.Array) -> pa.Array:
        """Convert cells that have a date, and optionally a time of day and a UTC offset."""
        if self._is_order_ambiguous:
            raise CellParseError(
                f"{self._ambiguous_example!r} may have the day or the month first. "
                f"Set {self._setting_name}=true or false"
            )
        if self._is_year_first_possible and self._last_valid_date:
            raise CellParseError(
                f"{self._last_valid_date!r} may have the year first. Write it in full, or set {self._setting_name}"
            )
        components = _extract_components(column)

        # strptime is slow, so each distinct date is parsed only once.
        encoded_dates = components.field("date").dictionary_encode()
        distinct_dates = [_parse_date(text, self.candidates[0]) for text in encoded_dates.dictionary.to_pylist()]
        dates = pa.array(distinct_dates, NAIVE_TIMESTAMP).take(encoded_dates.indices)

        hour = _parse_digits(components.field("hour"))
        minute = _parse_digits(components.field("minute"))
        second = _parse_digits(components.field("second"))
        meridiem = pc.utf8_lower(components.field("meridiem"))
        is_am = pc.equal(meridiem, "am").to_numpy(zero_copy_only=False)
        is_pm = pc.equal(meridiem, "pm").to_numpy(zero_copy_only=False)
        is_invalid_time = (hour > 23) | (minute > 59) | (second > 60) | (is_am & (hour > 12))  # 60 is a leap second
        is_invalid = pc.or_(pa.array(is_invalid_time), dates.is_null())
        raise_for_invalid_cells(pc.and_(column.is_valid(), is_invalid), column, "is not a time")

        hour = np.where(is_pm & (hour < 12), hour + 12, hour)
        hour = np.where(is_am & (hour == 12), 0, hour)
        utc_minutes = hour * 60 + minute - _parse_offset_minutes(components.field("offset"))
        utc_seconds = utc_minutes * 60 + second
        fraction = pc.utf8_slice_codeunits(components.field("fraction"), 0, FRACTION_DIGITS)
        microseconds = _parse_digits(pc.utf8_rpad(fraction, FRACTION_DIGITS, "0"))
        time_of_day = utc_seconds * MICROSECONDS_PER_SECOND + microseconds
        return pc.add(dates.cast(pa.int64()), time_of_day).cast(UTC_TIMESTAMP)


def _infer_epoch_unit(unix_time: float) -> str:
    """Return the coarsest unit in which `unix_time` is before the year 2286."""
    for unit, microseconds_per_unit in MICROSECONDS_PER_UNIT.items():
        if unix_time * microseconds_per_unit < MAX_EPOCH_MICROSECONDS:
            return unit
    return "nanoseconds"


def _convert_unix_times(numbers: pa.Array, unit: str) -> pa.Array:
    microseconds_per_unit = MICROSECONDS_PER_UNIT[unit]
    microseconds = pc.multiply(numbers.cast(pa.float64(), safe=False), microseconds_per_unit)
    is_plausible = pc.and_(
        pc.greater_equal(microseconds, MIN_EPOCH_MICROSECONDS), pc.less(microseconds, MAX_EPOCH_MICROSECONDS)
    )
    problem = f"is neither a date nor a likely number of {unit} since 1970. Write it as a date"
    raise_for_invalid_cells(pc.invert(is_plausible), numbers, problem)

    if pa.types.is_integer(numbers.type):  # integer arithmetic avoids rounding errors
        if unit == "nanoseconds":
            microseconds = pc.divide(numbers, NANOSECONDS_PER_MICROSECOND)
        else:
            microseconds = pc.multiply(numbers, int(microseconds_per_unit))
    return pc.round(microseconds).cast(pa.int64(), safe=False).cast(UTC_TIMESTAMP)


def _parse_digits(text: pa.Array) -> np.ndarray:
    """Return strings of digits as int64, with 0 for an empty string."""
    return pc.utf8_lpad(text, 1, "0").cast(pa.int64()).to_numpy()


def _parse_offset_minutes(offsets: pa.Array) -> np.ndarray:
    """Return UTC offsets such as +02, -0330 or +05:30 as minutes east of UTC, with 0 for an empty string."""
    is_negative = pc.starts_with(offsets, "-").to_numpy(zero_copy_only=False)
    digits = pc.utf8_rpad(pc.replace_substring_regex(offsets, "[-+:]", ""), OFFSET_DIGITS, "0")
    hours, minutes = divmod(_parse_digits(digits), 100)
    total_minutes = hours * 60 + minutes
    return np.where(is_negative, -total_minutes, total_minutes)


def _try_parse_iso(column: pa.Array) -> pa.Array | None:
    """Return UTC timestamps if all cells are ISO 8601, either all with an offset or all without, and otherwise None."""
    for data_type in (NAIVE_TIMESTAMP, UTC_TIMESTAMP):
        timestamps = try_cast(column, data_type)
        if timestamps is not None:
            return timestamps.cast(UTC_TIMESTAMP)
    return None


def _try_parse_numbers(column: pa.Array) -> pa.Array | None:
    """Return `column` as int64 if possible, or else as float64, or else None."""
    if not (is_text(column) or pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
        return None
    integers = try_cast(column, pa.int64())
    if integers is not None:
        return integers
    return try_cast(column, pa.float64())


def _is_mostly_numeric(column: pa.Array) -> bool:
    is_number = pc.match_substring_regex(column[:SAMPLE_SIZE], NUMBER_PATTERN)
    return is_number.true_count > is_number.false_count


def _extract_components(column: pa.Array) -> pa.StructArray:
    """Split each cell into the groups of `DATETIME_PATTERN`. An absent group is an empty string."""
    text = pc.replace_substring_regex(column.fill_null(""), r"[\s\p{Zs}]+", " ")
    return pc.extract_regex(text, DATETIME_PATTERN)


@cache
def _parse_date(text: str, day_first: bool) -> datetime | None:
    """Return midnight of the date in `text`, or None if it matches no format."""
    normalized_text = " ".join(re.sub(r"[-/.,]", " ", text).split())
    ordered_formats = DAY_FIRST_FORMATS if day_first else MONTH_FIRST_FORMATS
    for date_format in (*UNAMBIGUOUS_FORMATS, *ordered_formats):
        try:
            return datetime.strptime(normalized_text, date_format)
        except ValueError:
            continue
    return None
