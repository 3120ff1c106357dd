"""Mark the rows that duplicate a payment of another file, if they cannot be matched by transaction id.

Two rows are equal if they have the same endpoints, amount and time. Two files are compared over the time range that
they share, at the coarser of their time resolutions. The steps are:

1. `shared_ranges` chooses the pairs of loads to compare.
2. `collisions` finds the colliding rows: those whose endpoints and amount occur in more than one load.
3. `overlaps` decides for each pair of loads whether the equal rows are duplicates or coincidences.
4. This module sets the status of the duplicates to CONTENT_DUPLICATE.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np

from graphsage_dist.ingest.collisions import PAYMENT, ROW, TIME, find_colliding_rows, get_match_keys
from graphsage_dist.ingest.hashing import get_epoch_microseconds
from graphsage_dist.ingest.loads import Load, RowStatus
from graphsage_dist.ingest.matching import UNMATCHED, match_rows
from graphsage_dist.ingest.overlaps import Overlap, RowCounter, check_renumbering, find_overlaps, select_same_payments
from graphsage_dist.ingest.records import LoadRecord
from graphsage_dist.ingest.shared_ranges import SharedRange, is_in_any_range, list_comparisons
from graphsage_dist.ingest.stored_graph import StoredGraph
from graphsage_dist.source import Reading


def mark_content_duplicates(
    loads: Sequence[Load], reading: Reading, graph: StoredGraph | None, records: Sequence[LoadRecord]
) -> None:
    """Mark the NEW rows that repeat a payment of a stored load in `records`, or of an earlier one of `loads`."""
    comparisons = list_comparisons(loads, records, reading)
    if not any(comparisons.values()):
        return
    colliding_rows = find_colliding_rows(loads, comparisons, graph, [record.load for record in records])
    count_rows = _build_row_counter(loads, graph)
    for load in loads:
        if load.id not in colliding_rows:
            continue
        if load.has_ids and reading.overlap is not False:
            check_renumbering(load, colliding_rows, comparisons[load.id], count_rows)
        overlaps = find_overlaps(colliding_rows, load.id, comparisons[load.id])
        _mark_rows(load, colliding_rows, select_same_payments(load, overlaps, reading.overlap, count_rows))


def _build_row_counter(loads: Sequence[Load], graph: StoredGraph | None) -> RowCounter:
    """Return a function that counts a load's rows in a time range. It queries `graph` for a load not in `loads`."""
    staged_by_id = {load.id: load for load in loads}

    @cache
    def get_sorted_times(load_id: int) -> np.ndarray:
        times = [
            get_epoch_microseconds(batch.rows)[np.isin(batch.statuses, [RowStatus.NEW, RowStatus.CONTENT_DUPLICATE])]
            for batch in staged_by_id[load_id].iter_batches()
        ]
        return np.sort(np.concatenate(times))

    def count_rows(load_id: int, shared_range: SharedRange, limit: int) -> int:
        if graph is not None and load_id not in staged_by_id:
            return graph.count_payments_in_range(load_id, shared_range.first, shared_range.last, limit)
        start, stop = get_sorted_times(load_id).searchsorted([shared_range.first, shared_range.last + 1])
        return min(int(stop - start), limit)

    return count_rows


def _mark_rows(load: Load, colliding_rows: dict[int, np.ndarray], overlaps: Sequence[Overlap]) -> None:
    """Pair the rows of `load` one to one with the payments in `overlaps`, and mark them as CONTENT_DUPLICATE."""
    if not overlaps:
        return
    load.repeated_load_ids = {overlap.earlier.id for overlap in overlaps}
    load.match_resolutions = {overlap.shared_range.resolution for overlap in overlaps}
    candidates = np.concatenate([colliding_rows[load_id] for load_id in sorted(load.repeated_load_ids)])
    _, first_indices = np.unique(candidates[:, PAYMENT], return_index=True)  # a payment may be in several loads
    candidates = candidates[first_indices]
    rows = colliding_rows[load.id]
    indices = np.flatnonzero(is_in_any_range(rows[:, TIME], {overlap.shared_range for overlap in overlaps}))
    candidate_indices = match_rows(get_match_keys(rows[indices]), get_match_keys(candidates), load.match_resolutions)
    is_matched = candidate_indices != UNMATCHED
    indices, candidate_indices = indices[is_matched], candidate_indices[is_matched]
    rows[indices, PAYMENT] = candidates[candidate_indices, PAYMENT]  # so later loads see one payment, not two
    load.statuses[rows[indices, ROW]] = RowStatus.CONTENT_DUPLICATE
