"""Aggregate features: statistics of the transactions that each node sent, and of those that it received."""

from collections.abc import Iterator
from pathlib import Path

import numba
import numpy as np

from graphsage_dist.features.cache import build_node_tables
from graphsage_dist.graph.relations import SOURCE_SIDE, TARGET_SIDE, get_relation_index
from graphsage_dist.graph.schema import AGGREGATE_FEATURE_COUNT
from graphsage_dist.graph.snapshot import NO_TIME, Transactions
from graphsage_dist.graph.time_range import DAY_MILLISECONDS, find_snapshot_range
from graphsage_dist.graph.view import SnapshotView
from graphsage_dist.utils.arrays import allocate_scratch_array, write_array
from graphsage_dist.utils.threads import map_with_prefetch

SIDE_NAMES = ("sent", "received")  # for SOURCE_SIDE and TARGET_SIDE

# A measure is a number derived from one transaction (see `_compute_measures`). Each node accumulates the sums of the
# first SUM_COUNT measures and the maxima of the others. The sum of measure 0 is the node's transaction count.
SUM_COUNT = 12
MEASURE_COUNT = 16
AMOUNT_SUMS = slice(1, 7)
TIME_SUMS = slice(7, 12)
AMOUNT_MAXIMA = slice(12, 14)
TIME_MAXIMA = slice(14, 16)

EPOCH_WEEKDAY = 3  # 1970-01-01 was a Thursday, and Monday is 0
SATURDAY = 5


def compute_signed_log(values: np.ndarray) -> np.ndarray:
    """Return sign(x) * log(1 + |x|) for each of the `values`."""
    return np.sign(values) * np.log1p(np.abs(values))


def build_aggregates(view: SnapshotView) -> list[np.ndarray]:
    """Return the unscaled aggregate features as one memory-mapped (nodes, features) array per node type, cached."""

    def write_aggregates(directory: Path) -> None:
        first_time, last_time = find_snapshot_range(view.snapshot, view.cutoff) or (0, 0)
        for index in range(len(view.schema.node_types)):
            chunks = iter_aggregates(view, index, first_time, last_time)
            write_array(directory / f"{index}.npy", chunks, np.float32, AGGREGATE_FEATURE_COUNT)

    return build_node_tables(view, "totals", write_aggregates)


def iter_aggregates(view: SnapshotView, node_type_index: int, first_time: int, last_time: int) -> Iterator[np.ndarray]:
    """Yield the unscaled aggregate features of a node type, in (nodes, features) float32 chunks.

    A transaction's age runs from 0 at `last_time` to 1 at `first_time` (milliseconds since 1970), whatever the
    window's length. A timestamp outside that range is clipped to it.
    """
    topology = view.topology
    sides = (SOURCE_SIDE, TARGET_SIDE)
    edge_types_by_side = [list_incident_edge_types(view, node_type_index, side) for side in sides]

    def accumulate_side(side: int) -> np.ndarray:
        table = allocate_scratch_array(view.directory, np.float64, topology.node_counts[node_type_index], MEASURE_COUNT)
        table[:] = [0] * SUM_COUNT + [-np.inf] * (MEASURE_COUNT - SUM_COUNT)
        for edge_type_index in edge_types_by_side[side]:
            for chunk in view.iter_transaction_chunks(edge_type_index):
                nodes = chunk.source if side == SOURCE_SIDE else chunk.target
                _accumulate_measures(table, nodes.astype(np.int64), _compute_measures(chunk, first_time, last_time))
        return table

    tables = list(map_with_prefetch(accumulate_side, sides))
    for rows in topology.iter_node_chunks(node_type_index):
        columns: list[np.ndarray] = []
        for side, table in zip(sides, tables, strict=True):
            degrees = np.zeros(len(table[rows]), np.int64)
            for edge_type_index in edge_types_by_side[side]:
                degrees += (
                    topology.get_adjacency(get_relation_index(edge_type_index, side)).slice_nodes(rows).degrees.numpy()
                )
            columns += _compute_side_features(table[rows].T.copy(), degrees).values()
        yield np.stack(columns, dtype=np.float32).T


def get_aggregate_names() -> list[str]:
    """Return the names of the aggregate features in column order, such as "sent count"."""
    names = _compute_side_features(np.zeros((MEASURE_COUNT, 0)), np.zeros(0))
    return [f"{side} {name}" for side in SIDE_NAMES for name in names]


def list_incident_edge_types(view: SnapshotView, node_type_index: int, side: int) -> list[int]:
    """Return the indices of the edge types that have the node type on `side`: `SOURCE_SIDE` or `TARGET_SIDE`."""
    return [index for index, node_types in enumerate(view.schema.endpoint_types) if node_types[side] == node_type_index]


def _compute_measures(chunk: Transactions, first_time: int, last_time: int) -> np.ndarray:
    """Return a (MEASURE_COUNT, transactions) array. A missing amount or time gives 0 in sums and -inf in maxima."""
    amount = chunk.amount
    has_amount = ~np.isnan(amount)
    log_amount = compute_signed_log(amount)
    is_integer = amount == np.floor(amount)

    has_time = chunk.time != NO_TIME
    age = (last_time - chunk.time.clip(first_time, last_time)) / max(last_time - first_time, 1)
    day = chunk.time // DAY_MILLISECONDS
    hour_angle = ((chunk.time - day * DAY_MILLISECONDS) * (2 * np.pi / DAY_MILLISECONDS)).astype(np.float32)
    days_since_monday = day + EPOCH_WEEKDAY
    is_weekend = days_since_monday - days_since_monday // 7 * 7 >= SATURDAY

    amount_terms = [has_amount, amount, log_amount, log_amount**2, is_integer, amount < 0]
    time_terms = [has_time, age, np.cos(hour_angle), np.sin(hour_angle), is_weekend]
    extremes = [log_amount, -log_amount, age, -age]  # the maximum of a negated value gives its minimum
    measures = np.stack([has_amount | has_time, *amount_terms, *time_terms, *extremes])
    for is_present, sums, maxima in ((has_amount, AMOUNT_SUMS, AMOUNT_MAXIMA), (has_time, TIME_SUMS, TIME_MAXIMA)):
        if not is_present.all():
            measures[sums, ~is_present] = 0
            measures[maxima, ~is_present] = -np.inf
    return measures


@numba.njit(cache=True, nogil=True)
def _accumulate_measures(table: np.ndarray, nodes: np.ndarray, measures: np.ndarray) -> None:
    """Update the sums and maxima in `table` (nodes, measures). `nodes` has the node of each column of `measures`."""
    for transaction_index, node in enumerate(nodes):
        for measure_index in range(SUM_COUNT):
            table[node, measure_index] += measures[measure_index, transaction_index]
        for measure_index in range(SUM_COUNT, MEASURE_COUNT):
            table[node, measure_index] = max(table[node, measure_index], measures[measure_index, transaction_index])


def _compute_side_features(accumulated: np.ndarray, degrees: np.ndarray) -> dict[str, np.ndarray]:
    """Return the features of either the sent or the received transactions, by their exported names.

    `accumulated` is (MEASURE_COUNT, nodes). `degrees` has each node's number of counterparties on that side.
    """
    count = accumulated[0]
    amount_sums = accumulated[AMOUNT_SUMS]
    amount_count, total_amount = amount_sums[:2]
    mean_log, mean_squared_log, integer_fraction, negative_fraction = amount_sums[2:] / np.maximum(amount_count, 1)
    time_sums = accumulated[TIME_SUMS]
    time_count = time_sums[0]
    mean_age, hour_cos, hour_sin, weekend_fraction = time_sums[1:] / np.maximum(time_count, 1)
    maxima = accumulated[SUM_COUNT:]
    max_log, min_log, max_age, min_age = np.where(maxima > -np.inf, maxima * [[1], [-1], [1], [-1]], 0)
    log_deviation = np.sqrt((mean_squared_log - mean_log**2).clip(min=0))
    return {
        "active": count > 0,
        "count": np.log1p(count),
        "parties": np.log1p(degrees),
        "repeats": np.log1p(count) - np.log1p(degrees),
        "total": compute_signed_log(total_amount),
        "typical": mean_log,
        "spread": log_deviation * (max_log > min_log),  # exactly 0 for equal amounts, despite rounding errors
        "high": max_log,
        "low": min_log,
        "whole": integer_fraction,
        "negative": negative_fraction,
        "oldest": max_age,
        "newest": min_age,
        "age": mean_age,
        "span": max_age - min_age,
        "hour_cos": hour_cos,
        "hour_sin": hour_sin,
        "weekend": weekend_fraction,
    }
