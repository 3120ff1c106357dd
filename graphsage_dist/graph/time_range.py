"""The regular range of a set of transactions: their time range without outlying dates, such as a mistyped year."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from graphsage_dist.graph.snapshot import NO_TIME, Snapshot

DAY_MILLISECONDS = 86_400_000

# A gap is the distance between two consecutive days that have transactions. It is long in any of three cases:
MIN_GAP_DAYS = 3  # 1. it is at least this many days,
MIN_GAP_RATIO = 4  # and at least this multiple of the median gap
MAX_EXPECTED_ROWS_IN_GAP = 16  # 2. at the median rate, it would contain more rows than this
MAX_GAP_TO_SPAN_RATIO = 10  # 3. it exceeds this multiple of the time span before it
# The rows after a long gap are outliers if their count is at most:
MAX_OUTLIER_COUNT = 3  # this,
MAX_FRACTION_OF_GAP = 0.01  # or this fraction of the rows that the gap would contain at the median rate,
MAX_FRACTION_OF_ROWS = 0.05  # and in either case at most this fraction of all rows


class TimeRange(NamedTuple):
    """Inclusive bounds, in milliseconds since 1970."""

    first: int
    last: int

    def contains(self, times: np.ndarray) -> np.ndarray:
        """Return a boolean mask of the `times` within the bounds. It is false for NO_TIME."""
        return (times >= self.first) & (times <= self.last)


def find_regular_range(iter_times: Callable[[], Iterable[np.ndarray]]) -> TimeRange | None:
    """Return the first and last timestamp that is not an outlier, or None if no transaction has a timestamp.

    Outliers are the few transactions that an unusual gap of at least one whole day separates from all the others.
    `iter_times` is called twice, and yields int64 arrays of milliseconds since 1970, which may contain NO_TIME.
    """
    count_by_day = Counter[int]()
    for times in iter_times():
        days = times[times != NO_TIME] // DAY_MILLISECONDS
        if len(days):
            counts = np.bincount(days - days.min())
            offsets = np.flatnonzero(counts)
            count_by_day.update(dict(zip((offsets + days.min()).tolist(), counts[offsets].tolist(), strict=True)))
    if not count_by_day:
        return None
    days, counts = np.array(sorted(count_by_day.items())).T
    # The first regular day is the last one of the time-reversed series.
    start = -_find_last_regular_day(-days[::-1], counts[::-1]) * DAY_MILLISECONDS
    stop = (_find_last_regular_day(days, counts) + 1) * DAY_MILLISECONDS
    first = stop
    last = start
    for times in iter_times():
        is_regular = (times >= start) & (times < stop)
        first = int(times.min(where=is_regular, initial=first))
        last = int(times.max(where=is_regular, initial=last))
    return TimeRange(first, last)


def find_snapshot_range(snapshot: Snapshot, cutoff: int | None = None) -> TimeRange | None:
    """Return the regular range of a snapshot's transactions, or of those before `cutoff` (milliseconds since 1970)."""

    def iter_times() -> Iterable[np.ndarray]:
        for edge_type in snapshot.schema.edge_types:
            for chunk in snapshot.iter_transaction_chunks(edge_type):
                yield chunk.time if cutoff is None else chunk.time[chunk.time < cutoff]

    return find_regular_range(iter_times)


def _find_last_regular_day(days: np.ndarray, counts: np.ndarray) -> int:
    """Return the last of the ascending `days` before any outliers. `counts` has each day's transaction count."""
    if len(days) == 1:
        return int(days[0])
    gaps = np.diff(days)
    # The medians are weighted by transactions, so that scattered outliers cannot move them.
    median_count = np.quantile(counts, 0.5, weights=counts, method="inverted_cdf")
    median_gap = np.quantile(gaps, 0.5, weights=np.minimum(counts[1:], counts[:-1]), method="inverted_cdf")
    later_counts = counts.sum() - counts.cumsum()[:-1]
    max_counts = np.maximum(MAX_OUTLIER_COUNT, MAX_FRACTION_OF_GAP * median_count * gaps / median_gap)
    is_long = (gaps >= MIN_GAP_DAYS) & (gaps >= MIN_GAP_RATIO * median_gap)
    is_long |= median_count * (gaps / median_gap - 1) > MAX_EXPECTED_ROWS_IN_GAP
    is_long |= gaps > MAX_GAP_TO_SPAN_RATIO * (days[:-1] - days[0] + MIN_GAP_DAYS)  # the span itself may be 0 days
    precedes_outliers = is_long & (later_counts <= max_counts) & (later_counts <= MAX_FRACTION_OF_ROWS * counts.sum())
    return int(days[precedes_outliers.argmax()] if precedes_outliers.any() else days[-1])
