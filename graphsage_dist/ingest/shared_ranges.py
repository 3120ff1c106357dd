"""Choose the pairs of loads whose rows are compared by content, and the time range that each pair shares.

A load is one input file. Its `Coverage` gives its first and last time, and the resolution of its timestamps.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from graphsage_dist.graph.snapshot import NO_TIME
from graphsage_dist.ingest.loads import Load
from graphsage_dist.ingest.matching import MAX_ROUNDED_RESOLUTION
from graphsage_dist.ingest.records import TIME_RESOLUTIONS, Coverage, LoadRecord
from graphsage_dist.source import Reading


class SharedRange(NamedTuple):
    """An inclusive time range in microseconds that two loads share. Both bounds are NO_TIME for undated rows."""

    first: int
    last: int
    resolution: int  # the precision at which two times count as equal


class EarlierLoad(NamedTuple):
    """A stored load, or a staged one that is written before the load that is being deduplicated."""

    id: int
    name: str
    coverage: Coverage
    payments_hash: int | None


class Comparison(NamedTuple):
    earlier: EarlierLoad
    shared_range: SharedRange


def list_comparisons(
    loads: Sequence[Load], records: Sequence[LoadRecord], reading: Reading
) -> dict[int, list[Comparison]]:
    """Return, by the id of each of `loads`, its comparisons with the stored `records` and the `loads` before it."""
    all_loads = [
        EarlierLoad(record.load, record.file or str(record), record.coverage, record.payments_hash)
        for record in records
    ]
    all_loads += [EarlierLoad(load.id, load.name, load.coverage, load.payments_hash) for load in loads]
    first_times = np.array([other.coverage.first_time or 0 for other in all_loads])
    last_times = np.array([other.coverage.last_time or 0 for other in all_loads])
    has_undated_rows = np.array([other.coverage.has_undated_rows for other in all_loads], bool)
    comparisons: dict[int, list[Comparison]] = {load.id: [] for load in loads}
    for index, load in enumerate(loads, len(records)):
        # This filter is vectorized, since a source may have thousands of files.
        gaps = np.maximum(first_times, first_times[index]) - np.minimum(last_times, last_times[index])
        is_near = (gaps <= TIME_RESOLUTIONS[-1]) | (has_undated_rows & has_undated_rows[index])
        for earlier_index in np.flatnonzero(is_near[:index]).tolist():
            earlier = all_loads[earlier_index]
            if _needs_comparison(load, earlier, reading, is_earlier_staged=earlier.id in comparisons):
                ranges = _iter_shared_ranges(load.coverage, earlier.coverage)
                comparisons[load.id] += [Comparison(earlier, shared_range) for shared_range in ranges]
    return comparisons


def _needs_comparison(load: Load, earlier: EarlierLoad, reading: Reading, is_earlier_staged: bool) -> bool:
    """Return whether to compare the two loads by content. With `data.overlap=false`, only an exact copy is compared."""
    has_all_ids = not (load.coverage.has_rows_without_id or earlier.coverage.has_rows_without_id)
    if has_all_ids and is_earlier_staged:  # ids match these rows; only a stored load is checked for renumbered ids
        return False
    if reading.overlap is not False:
        return True
    is_separate = reading.separates_files and earlier.name != load.name
    return not is_separate and earlier.payments_hash == load.payments_hash


def _iter_shared_ranges(later: Coverage, earlier: Coverage) -> Iterator[SharedRange]:
    """Yield a range for the undated rows if both loads have some, and their common time range if there is one."""
    if later.has_undated_rows and earlier.has_undated_rows:
        yield SharedRange(NO_TIME, NO_TIME, 1)
    if later.first_time is None or later.last_time is None or earlier.first_time is None or earlier.last_time is None:
        return
    resolution = 1
    if later.time_resolution != earlier.time_resolution:
        resolution = max(later.time_resolution, earlier.time_resolution)
    rounding = resolution // 2 if resolution <= MAX_ROUNDED_RESOLUTION else 0  # coarser times are only truncated
    first = max(later.first_time, earlier.first_time) // resolution * resolution - rounding
    last = ((min(later.last_time, earlier.last_time) + rounding) // resolution + 1) * resolution - 1
    if first <= last:
        yield SharedRange(first, last, resolution)


def is_in_any_range(times: np.ndarray, ranges: set[SharedRange]) -> np.ndarray:
    """Return a mask of the `times` that lie in at least one of the `ranges`."""
    first_times = np.sort([shared_range.first for shared_range in ranges])
    last_times = np.sort([shared_range.last for shared_range in ranges])
    # A time is covered if more ranges have started at it than have ended before it.
    return first_times.searchsorted(times, "right") > last_times.searchsorted(times)
