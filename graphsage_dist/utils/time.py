"""Parse, format and shift dates, durations and periods.

A timestamp is an integer number of milliseconds since 1970 in UTC. A duration is text such as 30d, 4w or 12m.
"""

import re
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, NamedTuple

from graphsage_dist.errors import InputError
from graphsage_dist.utils.cache_keys import format_key_record

# `config` imports this module and must load quickly, so only the standard library is imported at the top level.
if TYPE_CHECKING:
    import numpy as np

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MILLISECONDS_PER_SECOND = 1000
DAYS_PER_UNIT = {"d": 1, "w": 7}


class Duration(NamedTuple):
    months: int  # calendar months
    days: int


class Period(NamedTuple):
    """A half-open range of timestamps: it includes `start` and excludes `end`."""

    start: int
    end: int

    @property
    def length(self) -> int:
        """The length in milliseconds."""
        return self.end - self.start

    @classmethod
    def parse(cls, text: str) -> "Period":
        """Parse the result of `str(period)`, such as "2024-01-01 to 2024-02-01"."""
        start, end = text.split(" to ")
        return cls(parse_iso_timestamp(start), parse_iso_timestamp(end))

    def contains(self, times: "np.ndarray") -> "np.ndarray":
        """Return a boolean mask of the timestamps `times` that lie in this period."""
        return (times >= self.start) & (times < self.end)

    def measure_overlap(self, other: "Period") -> int:
        """Return the length of the intersection with `other`, in milliseconds."""
        return max(min(self.end, other.end) - max(self.start, other.start), 0)

    def to_key(self) -> str:
        """Return the text that represents this period in cache keys."""
        return format_key_record("Period", {"start": self.start, "end": self.end})

    def __str__(self) -> str:
        return " to ".join(format_iso_timestamp(bound).removesuffix("T00:00:00Z") for bound in self)


def parse_datetime(key: str, text: str | None) -> datetime | None:
    """Parse an ISO 8601 date or time, which is UTC unless it has an offset. Return None if `text` is None or empty.

    `key` names the setting in the InputError that invalid text raises.
    """
    if not text:
        return None
    try:
        parsed = datetime.fromisoformat(text)
    except ValueError:
        raise InputError(f"{key} must be an ISO date such as 2024-01-31, not {text!r}.") from None
    return parsed.replace(tzinfo=parsed.tzinfo or UTC)


def parse_iso_timestamp(text: str) -> int:
    """Parse an ISO 8601 date or time into a timestamp. Empty text gives 0."""
    return to_epoch_milliseconds(parse_datetime("A date", text) or EPOCH)


def parse_duration(key: str, text: str) -> Duration:
    """Parse a duration of 1 to 9999 days, weeks or calendar months, such as 30d, 4w or 12m.

    `key` names the setting in the InputError that invalid text raises.
    """
    match = re.fullmatch(r"(?P<count>[1-9]\d{0,3})(?P<unit>[dwm])", text)
    if not match:
        raise InputError(f"{key} must be a number of days, weeks or months, such as 30d, 4w or 12m, not {text!r}.")
    count = int(match["count"])
    if match["unit"] == "m":
        return Duration(months=count, days=0)
    return Duration(months=0, days=count * DAYS_PER_UNIT[match["unit"]])


def to_epoch_milliseconds(time: datetime) -> int:
    """Return `time` in milliseconds, rounded up, so that `timestamp < result` exactly if `timestamp` precedes it."""
    return -((EPOCH - time) // timedelta(milliseconds=1))


def format_iso_timestamp(timestamp: int) -> str:
    """Return `timestamp` in ISO 8601 format, truncated to seconds, such as 2024-01-31T12:00:00Z."""
    time = EPOCH + timedelta(milliseconds=int(timestamp))
    return time.isoformat(timespec="seconds").replace("+00:00", "Z")


def add_duration(timestamp: int, duration: str, multiple: int = 1) -> int:
    """Return `timestamp` plus `multiple` times `duration`. A negative `multiple` subtracts."""
    from dateutil.relativedelta import relativedelta

    months, days = parse_duration("A duration", duration)
    return to_epoch_milliseconds(
        EPOCH + timedelta(milliseconds=timestamp) + relativedelta(months=months, days=days) * multiple
    )


def get_next_second(timestamp: int) -> int:
    """Return the first whole second after `timestamp`: an exclusive end that `format_iso_timestamp` keeps exact."""
    return (timestamp // MILLISECONDS_PER_SECOND + 1) * MILLISECONDS_PER_SECOND
