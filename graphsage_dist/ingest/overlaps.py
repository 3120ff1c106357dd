"""Decide whether the equal rows of two loads are duplicates, distinct payments, or ambiguous.

A load is one input file. Rows are equal if they have the same endpoints, amount and time. `colliding` maps each load
id to its possibly equal rows, an int64 array whose columns (TIME, HAS_ID, ROW, ...) the module `collisions` defines.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from graphsage_dist.errors import InputError
from graphsage_dist.graph.snapshot import NO_TIME
from graphsage_dist.ingest.collisions import HAS_ID, ROW, TIME, get_match_keys
from graphsage_dist.ingest.loads import Load
from graphsage_dist.ingest.matching import UNMATCHED, match_rows
from graphsage_dist.ingest.shared_ranges import Comparison, EarlierLoad, SharedRange, is_in_any_range
from graphsage_dist.utils.logging import log
from graphsage_dist.utils.time import format_iso_timestamp

# Equal rows are the same payments if they are at least this fraction of the compared rows, and at least this many.
MIN_SAME_FRACTION = 0.9
MIN_SAME_COUNT = 10
MAX_DISTINCT_FRACTION = 0.05  # up to this fraction, rows may be equal by chance
# Midnight in any time zone is a multiple of this, so a timestamp that is not a multiple is more than a date.
QUARTER_HOUR_MICROSECONDS = 900_000_000

# (load id, time range, limit) -> the number of that load's rows in the range, up to the limit
type RowCounter = Callable[[int, SharedRange, int], int]


@dataclass
class Overlap:
    """The rows of a load that equal those of one earlier load, within a time range that both loads cover."""

    earlier: EarlierLoad
    shared_range: SharedRange
    rows: np.ndarray  # from the table of colliding rows
    compared_count: int = 0  # the smaller of the two loads' row counts in `shared_range`


def find_overlaps(colliding: dict[int, np.ndarray], load_id: int, comparisons: Sequence[Comparison]) -> list[Overlap]:
    """Return the equal rows of load `load_id` for each of its `comparisons` that has any."""
    overlaps = []
    for earlier, shared_range in comparisons:
        if earlier.id not in colliding:
            continue
        rows = _select_rows_in_range(colliding[load_id], shared_range)
        candidates = _select_rows_in_range(colliding[earlier.id], shared_range)
        matched_indices = match_rows(get_match_keys(rows), get_match_keys(candidates), [shared_range.resolution])
        is_matched = matched_indices != UNMATCHED
        if is_matched.any():
            overlaps.append(Overlap(earlier, shared_range, rows[is_matched]))
    return overlaps


def _select_rows_in_range(table: np.ndarray, shared_range: SharedRange) -> np.ndarray:
    return table[is_in_any_range(table[:, TIME], {shared_range})]


def check_renumbering(
    load: Load,
    colliding: dict[int, np.ndarray],
    comparisons: Sequence[Comparison],
    count_rows: RowCounter,
) -> None:
    """Raise InputError if `load` nearly fully repeats the payments of an earlier load under other transaction ids."""
    rows_with_id = {}
    for load_id in colliding.keys() & {load.id, *(earlier.id for earlier, _ in comparisons)}:
        table = colliding[load_id]
        has_time_of_day = (table[:, TIME] != NO_TIME) & (table[:, TIME] % QUARTER_HOUR_MICROSECONDS > 0)
        rows_with_id[load_id] = table[(table[:, HAS_ID] > 0) & has_time_of_day]
        rows_with_id[load_id][:, HAS_ID] = 0  # `match_rows` never pairs two rows that both have an id
    for overlap in find_overlaps(rows_with_id, load.id, comparisons):
        if len(overlap.rows) >= MIN_SAME_COUNT:
            _count_compared_rows(load, overlap, count_rows)
            if len(overlap.rows) >= MIN_SAME_FRACTION * overlap.compared_count:
                raise InputError(
                    f"{_describe_overlap(load, overlap)}, but with other transaction ids. If they are the same "
                    "payments, restore the ids or set data.columns.transaction_id=null. If not, set data.overlap=false."
                )


def select_same_payments(
    load: Load, overlaps: list[Overlap], overlap_setting: bool | None, count_rows: RowCounter
) -> list[Overlap]:
    """Return the `overlaps` that are duplicates. If data.overlap is unset, an unclear one raises InputError."""
    if overlap_setting is not None:  # data.overlap; if False, `overlaps` has only exact copies of the whole load
        return overlaps
    for overlap in overlaps:
        _count_compared_rows(load, overlap, count_rows)
    # One long file may repeat many short ones, so MIN_SAME_COUNT applies to the total over these overlaps.
    repeated = [overlap for overlap in overlaps if len(overlap.rows) >= MIN_SAME_FRACTION * overlap.compared_count]
    repeated_count = len(_list_row_indices(repeated))
    classified = [(overlap, _classify_overlap(load, overlap, repeated_count)) for overlap in overlaps]
    same = [overlap for overlap, category in classified if category == "same"]
    explained_rows = _list_row_indices(same)
    for overlap, category in classified:
        if category == "same":
            log.info("  %s. They are the same payments, and count once.", _describe_overlap(load, overlap))
            if overlap.earlier.name == load.name:
                _warn_of_deleted_rows(overlap, count_rows)
        elif np.isin(overlap.rows[:, ROW], explained_rows).all():  # these rows are duplicates of another load
            continue
        elif category == "distinct":
            log.info(
                "  %s. So few are equal by chance, and count as further payments.", _describe_overlap(load, overlap)
            )
        else:
            raise InputError(
                f"{_describe_overlap(load, overlap)}. "
                "Set data.overlap=true if they are the same payments, or data.overlap=false if they are further ones."
            )
    return same


def _warn_of_deleted_rows(overlap: Overlap, count_rows: RowCounter) -> None:
    """Warn if the earlier version of an edited file has rows in the shared range that the new version lacks."""
    matched_count = len(overlap.rows)
    if count_rows(overlap.earlier.id, overlap.shared_range, matched_count + 1) > matched_count:
        log.warning(
            "  The earlier version of this file has payments in that range that this one lacks, and they stay. "
            "If this version replaces it, run `unload load=%d`.",
            overlap.earlier.id,
        )


def _count_compared_rows(load: Load, overlap: Overlap, count_rows: RowCounter) -> None:
    """Set `overlap.compared_count`. The earlier load is counted only if under MIN_SAME_FRACTION of `load` matches."""
    overlap.compared_count = count_rows(load.id, overlap.shared_range, load.row_count)
    if len(overlap.rows) < MIN_SAME_FRACTION * overlap.compared_count:
        earlier_count = count_rows(overlap.earlier.id, overlap.shared_range, overlap.compared_count)
        overlap.compared_count = max(earlier_count, len(overlap.rows))


def _classify_overlap(load: Load, overlap: Overlap, repeated_count: int) -> Literal["same", "distinct", "unclear"]:
    """Classify by the fraction of equal rows. `repeated_count` totals the overlaps that reach MIN_SAME_FRACTION."""
    is_undated = overlap.shared_range.first == NO_TIME
    if load.payments_hash == overlap.earlier.payments_hash or (is_undated and not load.has_amounts):
        return "same"
    fraction = len(overlap.rows) / overlap.compared_count
    if fraction >= MIN_SAME_FRACTION and (repeated_count >= MIN_SAME_COUNT or is_undated):
        return "same"
    timed_count = 0 if is_undated else np.count_nonzero(overlap.rows[:, TIME] % QUARTER_HOUR_MICROSECONDS)
    if fraction <= MAX_DISTINCT_FRACTION and timed_count <= 1:
        return "distinct"
    return "unclear"


def _list_row_indices(overlaps: Sequence[Overlap]) -> np.ndarray:
    return np.unique(np.concatenate([np.empty(0, np.int64), *(overlap.rows[:, ROW] for overlap in overlaps)]))


def _describe_overlap(load: Load, overlap: Overlap) -> str:
    first, last, resolution = overlap.shared_range
    scope = (
        "without a time"
        if first == NO_TIME
        else f"from {format_iso_timestamp(first // 1000)} to {format_iso_timestamp(last // 1000)}"
    )
    precision = ", at the coarser of their time resolutions" if resolution > 1 else ""
    return (
        f"{load.name} and {overlap.earlier.name} have {len(overlap.rows):,} of {overlap.compared_count:,} row(s) "
        f"{scope} with equal endpoints, amount and time{precision}"
    )
