"""Measure each node's shift, 1 − cosine, between successive versions, and compare it with the shift due to chance.

A period lies between two successive versions. Its turnover is the fraction of their windows' transactions that are in
only one window. A stratum groups nodes of one type with similar transaction counts, which share an expected shift.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from graphsage_dist.drift.baseline import (
    EPSILON,
    ShiftBaseline,
    ShiftScores,
    assign_strata,
    compute_cosine_distances,
)
from graphsage_dist.drift.version_series import TIMESTAMP_TYPE, VersionSeries, take_or_null, update_moving_average
from graphsage_dist.refresh.version import Version
from graphsage_dist.utils.arrays import allocate_scratch_array

MIN_LOG_TURNOVER_DIFFERENCE = 0.1  # two periods with more similar turnovers give too noisy a slope
MIN_SLOPE_COUNT = 3  # with fewer slopes, the expected shifts are not scaled by turnover


class PeriodShifts(NamedTuple):
    """The shifts in one period. Each array has an entry for each node that is active in both versions."""

    node_indices: np.ndarray
    transaction_counts: np.ndarray  # in the later version's window
    strata: np.ndarray  # from `assign_strata`
    shifts: np.ndarray
    departures: np.ndarray  # the cosine distance from the moving average of the node's earlier vectors
    turnover: float


class ShiftSummary(NamedTuple):
    """The shifts, aggregated by period, by period and category, and by node."""

    periods: pa.Table
    categories: pa.Table
    node_columns: dict[str, Any]  # for nodes.parquet, by node index


def write_shifts(
    version_series: VersionSeries, node_categories: pa.ChunkedArray, output_directory: Path
) -> ShiftSummary:
    """Write shifts.parquet, with a row for each node and period, and return its aggregates."""
    periods = list(_iter_period_shifts(version_series, output_directory))
    versions = version_series.versions[1:]  # the version that ends each period
    end_times = version_series.end_times[1:]
    node_count = len(version_series.nodes)
    node_type_count = len(version_series.type_names)
    # A model that is trained from scratch moves every node, so its period is left out, unless no other remains.
    is_comparable = np.array([version.model != "scratch" for version in versions])
    if not is_comparable.any():
        is_comparable.fill(True)
    turnover_factors = _fit_turnover_factors(periods, is_comparable, node_type_count)

    largest_shifts = np.zeros(node_count, np.float32)
    largest_shift_periods = np.full(node_count, -1)
    period_means, category_means = [], []
    writer = None
    for period_index, scores in enumerate(_score_periods(periods, is_comparable, node_type_count, turnover_factors)):
        period = periods[period_index]
        table = _build_shift_table(version_series.nodes, period, end_times[period_index], scores)
        if writer is None:
            writer = pq.ParquetWriter(output_directory / "shifts.parquet", table.schema)
        writer.write_table(table)
        period_means.append(_compute_group_means(table, []))
        table = table.append_column("category", node_categories.take(period.node_indices))
        category_means.append(_compute_group_means(table, ["end", "type", "category"]))
        if is_comparable[period_index]:
            is_larger = period.shifts > largest_shifts[period.node_indices]
            largest_shifts[period.node_indices[is_larger]] = period.shifts[is_larger]
            largest_shift_periods[period.node_indices[is_larger]] = period_index
    assert writer
    writer.close()

    last_shifts, last_z_scores = np.full((2, node_count), np.nan, np.float32)
    last_shifts[period.node_indices] = period.shifts
    last_z_scores[period.node_indices] = scores.z_scores
    node_columns = {
        "shift": last_shifts,
        "shift_score": last_z_scores,
        "largest_shift_at": take_or_null(end_times, largest_shift_periods),
    }
    period_columns = {
        "since": pa.array([version.new_period_start for version in versions]).cast(TIMESTAMP_TYPE),
        "end": end_times,
        "run": [version.run for version in versions],
        "model": [version.model for version in versions],
        "transactions": [version.metrics["transactions"] for version in versions],
        **pa.concat_tables(period_means).to_pydict(),
        "largest_shifts": np.bincount(largest_shift_periods[largest_shift_periods >= 0], minlength=len(periods)),
        "problems": [_describe_problems(version) for version in versions],
    }
    return ShiftSummary(pa.table(period_columns), pa.concat_tables(category_means), node_columns)


def _iter_period_shifts(version_series: VersionSeries, scratch_directory: Path) -> Iterator[PeriodShifts]:
    """Yield the shifts of each period, with only two versions' vectors in memory at a time."""
    node_count = len(version_series.nodes)
    previous_row_by_node = np.empty(node_count, int)  # -1 if the node is not active in the previous version
    previous_vectors = version_series.read_vectors(0)
    previous_counts = version_series.read_activity(0).window_counts
    moving_averages = allocate_scratch_array(scratch_directory, np.float32, node_count, previous_vectors.shape[1])
    moving_averages.fill(0)
    for version_index, active_indices in enumerate(version_series.node_indices[1:], 1):
        previous_indices = version_series.node_indices[version_index - 1]
        previous_row_by_node.fill(-1)
        previous_row_by_node[previous_indices] = np.arange(len(previous_indices))
        moving_averages[previous_indices] = update_moving_average(moving_averages[previous_indices], previous_vectors)
        vectors = version_series.read_vectors(version_index)
        counts, new_counts = version_series.read_activity(version_index)

        # The nodes that are active in both versions, and their rows in each.
        rows = np.flatnonzero(previous_row_by_node[active_indices] >= 0)
        node_indices = active_indices[rows]
        previous_rows = previous_row_by_node[node_indices]
        # The variance of a mean is proportional to 1 / count, so the two windows' counts combine harmonically.
        harmonic_mean_counts = 2 / (1 / previous_counts[previous_rows] + 1 / counts[rows])
        expired_counts = previous_counts[previous_rows] + new_counts[rows] - counts[rows]  # these left the window
        strata = assign_strata(
            version_series.node_type_indices[node_indices], harmonic_mean_counts, new_counts[rows], expired_counts
        )

        # The caller holds all periods at once, so these arrays are backed by files if free memory is low.
        integer_columns = allocate_scratch_array(scratch_directory, np.int32, 3, len(rows))
        integer_columns[:] = node_indices, counts[rows], strata
        shifts, departures = allocate_scratch_array(scratch_directory, np.float32, 2, len(rows))
        shifts[:] = compute_cosine_distances(vectors[rows], previous_vectors[previous_rows])
        departures[:] = compute_cosine_distances(vectors[rows], moving_averages[node_indices])
        expired_total = previous_counts.sum() + new_counts.sum() - counts.sum()
        turnover = (new_counts.sum() + expired_total) / (previous_counts.sum() + counts.sum())
        yield PeriodShifts._make([*integer_columns, shifts, departures, turnover])
        previous_vectors, previous_counts = vectors, counts


def _score_periods(
    periods: list[PeriodShifts], is_comparable: np.ndarray, node_type_count: int, turnover_factors: np.ndarray
) -> Iterator[ShiftScores]:
    """Yield each period's scores against a baseline of the other periods for which `is_comparable` is true.

    Leaving the period out of its own baseline makes an event that moves all nodes stand out too. Shifts are divided by
    their period's turnover factor before they are compared, and the expected shifts are multiplied by it afterwards.
    """

    def compute_baseline_sums(period_index: int) -> np.ndarray:
        period = periods[period_index]
        scaled_shifts = period.shifts / turnover_factors[period_index]
        sums = ShiftBaseline.from_shifts(period.strata, scaled_shifts, node_type_count).sums
        return sums if is_comparable[period_index] else np.zeros_like(sums)

    total_sums = np.add.reduce([compute_baseline_sums(period_index) for period_index in range(len(periods))])
    for period_index, (period, factor) in enumerate(zip(periods, turnover_factors, strict=True)):
        baseline = ShiftBaseline((total_sums - compute_baseline_sums(period_index)).clip(min=0))
        if baseline.is_empty:  # this is the only comparable period
            baseline = ShiftBaseline(total_sums)
        expected_shifts, z_scores = baseline.score_shifts(period.strata, period.shifts / factor)
        yield ShiftScores(expected_shifts * np.float32(factor), z_scores)


def _fit_turnover_factors(periods: list[PeriodShifts], is_comparable: np.ndarray, node_type_count: int) -> np.ndarray:
    """Return the factor by which each period's turnover scales its expected shifts: (turnover / median) ** exponent.

    An embedding also shifts when the node's neighbors transact, which its stratum ignores. The exponent, in [0, 1], is
    the Theil–Sen slope of log(observed shifts / expected shifts) on log(turnover): the median slope over all pairs of
    periods, which is robust to one unusual period.
    """
    unscaled_scores = _score_periods(periods, is_comparable, node_type_count, np.ones(len(periods)))
    shift_ratios = [
        (period.shifts.sum() + EPSILON) / (scores.expected_shifts.sum() + EPSILON)
        for period, scores in zip(periods, unscaled_scores, strict=True)
    ]
    turnovers = [period.turnover for period in periods]
    log_turnovers, log_ratios = np.log(np.maximum([turnovers, shift_ratios], EPSILON))
    turnover_differences = np.subtract.outer(log_turnovers[is_comparable], log_turnovers[is_comparable])
    ratio_differences = np.subtract.outer(log_ratios[is_comparable], log_ratios[is_comparable])
    is_usable_pair = turnover_differences > MIN_LOG_TURNOVER_DIFFERENCE
    slopes = ratio_differences[is_usable_pair] / turnover_differences[is_usable_pair]
    exponent = np.median(slopes).clip(0, 1) if len(slopes) >= MIN_SLOPE_COUNT else 0
    return np.exp(exponent * (log_turnovers - np.median(log_turnovers)))


def _build_shift_table(nodes: pa.Table, period: PeriodShifts, end_time: pa.Scalar, scores: ShiftScores) -> pa.Table:
    columns = {
        "end": pa.repeat(end_time, len(period.node_indices)),
        "transactions": period.transaction_counts,
        "shift": period.shifts,
        "departure": period.departures,
        "expected": scores.expected_shifts,
        "score": scores.z_scores,
    }
    table = nodes.take(period.node_indices)
    for name, column in columns.items():
        table = table.append_column(name, pa.array(column))
    return table


def _compute_group_means(shift_table: pa.Table, group_keys: list[str]) -> pa.Table:
    """Return the node count and the mean of each statistic, for each combination of `group_keys`."""
    statistic_names = ["shift", "departure", "expected", "score"]
    aggregations = [("id", "count"), *((name, "mean") for name in statistic_names)]
    means = shift_table.group_by(group_keys, use_threads=False).aggregate(aggregations)
    return means.rename_columns([*group_keys, "nodes", *statistic_names])


def _describe_problems(version: Version) -> str:
    """Return what may distort the shifts of the period that ends with `version`, or an empty string."""
    problems = ["a new model, which moves every node"] if version.model == "scratch" else []
    problems += [f"feed gap from {gap}" for gap in version.feed_gaps]
    return "; ".join([*problems, *version.problems])
