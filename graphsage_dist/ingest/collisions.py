"""Find the rows whose endpoints and amount occur in more than one load. Only those can be duplicates by value.

A load is one input file, either staged (not yet written) or stored. A table of colliding rows has these int64 columns:
- KEY, TIME, HAS_ID: the hash of the endpoints and amount, the time, and whether the row has a transaction id
- LOAD: the id of the load
- PAYMENT: the internal id of a stored payment, or a unique negative number for a staged row
- ROW: the index of a staged row within its load
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from graphsage_dist.ingest.buckets import iter_buckets, stack_columns
from graphsage_dist.ingest.hashing import get_epoch_microseconds
from graphsage_dist.ingest.loads import Load, RowStatus
from graphsage_dist.ingest.matching import MatchKeys
from graphsage_dist.ingest.shared_ranges import Comparison, SharedRange, is_in_any_range
from graphsage_dist.ingest.stored_graph import StoredGraph
from graphsage_dist.utils.arrays import find_group_starts
from graphsage_dist.utils.logging import create_progress_bar

KEY, TIME, HAS_ID, LOAD, PAYMENT, ROW = range(6)


def find_colliding_rows(
    loads: Sequence[Load],
    comparisons: dict[int, list[Comparison]],
    graph: StoredGraph | None,
    stored_ids: Sequence[int],
) -> dict[int, np.ndarray]:
    """Return a table of colliding rows by load id, for the staged `loads` and the stored loads `stored_ids`.

    `comparisons` lists each staged load's earlier loads and their shared time ranges. Only those ranges are searched.
    """
    ranges_by_load = defaultdict(set)
    stored_ranges_by_load = defaultdict(set)
    for load_id, load_comparisons in comparisons.items():
        for earlier, shared_range in load_comparisons:
            ranges_by_load[load_id].add(shared_range)
            ranges_by_load[earlier.id].add(shared_range)
            if earlier.id in stored_ids:
                stored_ranges_by_load[load_id].add(shared_range)
    compared_loads = [load for load in loads if ranges_by_load[load.id]]
    row_count = sum(load.row_count for load in compared_loads)

    def iter_chunks() -> Iterator[np.ndarray]:
        first_payment_id = -1
        with create_progress_bar("overlap", row_count, "rows") as progress:
            for load in compared_loads:
                stored_ranges = stored_ranges_by_load[load.id]
                for start, rows, _, statuses in load.iter_batches():
                    times = get_epoch_microseconds(rows)
                    is_new = statuses == RowStatus.NEW
                    indices = np.flatnonzero(is_new & is_in_any_range(times, ranges_by_load[load.id]))
                    keys = MatchKeys.from_rows(rows.take(indices))
                    yield stack_columns(*keys, load.id, first_payment_id - start - indices, start + indices)
                    if graph is not None and stored_ranges:
                        lookup_rows = rows.filter(is_new & is_in_any_range(times, stored_ranges))
                        for chunk in _iter_stored_chunks(graph, lookup_rows, stored_ranges):
                            yield chunk[np.isin(chunk[:, LOAD], stored_ids) & np.isin(chunk[:, KEY], keys.key)]
                    progress.update(len(rows))
                first_payment_id -= load.row_count

    colliding = [_select_colliding_rows(bucket) for bucket in iter_buckets(iter_chunks(), row_count)]
    return _split_by_load(np.concatenate(colliding))


def get_match_keys(table: np.ndarray) -> MatchKeys:
    """Return the `MatchKeys` of a table of colliding rows."""
    return MatchKeys(table[:, KEY].copy(), table[:, TIME], table[:, HAS_ID] > 0)


def _iter_stored_chunks(graph: StoredGraph, rows: pa.Table, ranges: set[SharedRange]) -> Iterator[np.ndarray]:
    """Yield the stored payments near `rows` in time and with their endpoints, once per load that contains them."""
    tolerance = max(shared_range.resolution for shared_range in ranges) - 1
    for payments in graph.iter_payments_by_endpoints(rows, tolerance):
        owners = payments["owners"].combine_chunks()
        payments = payments.take(owners.value_parent_indices())
        keys = MatchKeys.from_rows(payments)
        yield stack_columns(*keys, owners.flatten().to_numpy(), payments["internal_id"].to_numpy(), 0)


def _select_colliding_rows(table: np.ndarray) -> np.ndarray:
    table = table[table[:, KEY].argsort(kind="stable")]
    is_collision = (table[1:, KEY] == table[:-1, KEY]) & (table[1:, LOAD] != table[:-1, LOAD])
    return table[np.isin(table[:, KEY], table[1:, KEY][is_collision])]


def _split_by_load(table: np.ndarray) -> dict[int, np.ndarray]:
    table = table[np.lexsort((-table[:, PAYMENT], table[:, LOAD]))]
    table = table[np.diff(table[:, [LOAD, PAYMENT]], axis=0, prepend=-1).any(axis=1)]  # lookups may repeat a payment
    starts = find_group_starts(table[:, LOAD])
    return dict(zip(table[starts, LOAD].tolist(), np.split(table, starts[1:]), strict=False))
