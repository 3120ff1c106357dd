"""Data-quality checks that detect a broken data feed, by comparing a period with earlier ones of the same length.

The earlier periods are the baseline. A gap is a period that has almost no transactions because the feed missed it.
Most checks return a list of problems, each a phrase for the user, which is empty if the check passes. Timestamps and
lengths are in milliseconds.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import median

import numpy as np

from graphsage_dist.graph.schema import EdgeType
from graphsage_dist.graph.snapshot import NO_TIME
from graphsage_dist.graph.time_range import DAY_MILLISECONDS
from graphsage_dist.graph.writer import GraphData
from graphsage_dist.refresh.period_metrics import (
    MAX_NOISE_COUNT,
    TRANSACTION_COUNT_METRIC,
    Metric,
    NodeTypeIndex,
    is_anomalous_count,
    iter_period_metrics,
)
from graphsage_dist.refresh.window import count_node_transactions, find_data_period
from graphsage_dist.utils.time import Period

HOURS_PER_DAY = 24
HOUR = DAY_MILLISECONDS // HOURS_PER_DAY
WEEK = 7 * DAY_MILLISECONDS

MAX_BASELINE_PERIODS = 12
MAX_GAP_VOLUME_RATIO = 0.1  # a period with less than this fraction of the usual transactions is a gap
MIN_PRECEDENT_COUNT = 2  # an anomalous value, such as a payday's, passes if this many baseline values are close to it
MAX_PRECEDENT_DEVIATION = 0.4  # the limit for close, in `Metric.measure_deviation` units, where over 1 is anomalous
MIN_COSINE_GAP_RATIO = 0.5  # the lowest accepted ratio to the median cosine gap of the earlier versions
MIN_COMPARABLE_COSINE_GAP = 0.05  # a smaller median is too noisy to compare with


@dataclass(frozen=True)
class CheckResult:
    """The result of comparing one period with its baseline."""

    metrics: dict[str, float]  # the value of each metric, by name
    problems: list[str]
    is_gap: bool
    baseline_period_count: int


class DataQualityMonitor:
    """Runs the data-quality checks on periods of one graph, and caches each period's metrics."""

    def __init__(self, graph: GraphData) -> None:
        self.graph = graph
        self.data_period = find_data_period(graph)
        self.gaps: list[Period] = []  # the caller adds the known gaps, which are then excluded from every baseline
        self._node_types = NodeTypeIndex(graph.nodes)
        self._first_seen_times = np.full(len(graph.nodes), self.data_period.end)
        self._active_hours = np.empty(0, np.int64)  # the sorted hours since 1970 that have a transaction
        for _, chunk in graph.transaction_chunks():
            self._active_hours = np.union1d(self._active_hours, chunk.time[chunk.time != NO_TIME] // HOUR)
            np.minimum.at(self._first_seen_times, chunk.source, chunk.time)
            np.minimum.at(self._first_seen_times, chunk.target, chunk.time)
        self._metrics_by_period: dict[Period, dict[str, Metric]] = {}

    def count_transactions(self, period: Period) -> float:
        """Return the number of transactions in `period`."""
        return self._get_metrics(period)[TRANSACTION_COUNT_METRIC].value

    def check_period(self, period: Period) -> CheckResult:
        """Compare each metric of `period` with its median over the baseline, and report those that are anomalous."""
        compared_period = self._shorten_to_history(period)
        baseline_periods = islice(self._iter_baseline_periods(compared_period, period.start), MAX_BASELINE_PERIODS)
        baseline = [self._get_metrics(baseline_period) for baseline_period in baseline_periods]

        problems = []
        is_gap = False
        for name, metric in _add_missing_counts(self._get_metrics(compared_period), baseline).items():
            baseline_values = _list_baseline_values(name, metric, baseline)
            if not baseline_values:
                continue
            expected = median(baseline_values)
            if metric.measure_deviation(expected) <= 1:
                continue
            if name == TRANSACTION_COUNT_METRIC and metric.value < MAX_GAP_VOLUME_RATIO * expected:
                problems = [f"a gap in the feed: {metric.value:,.0f} transactions, usually {expected:,.0f}"]
                is_gap = True
                break
            precedents = [
                value for value in baseline_values if metric.measure_deviation(value) < MAX_PRECEDENT_DEVIATION
            ]
            if len(precedents) < MIN_PRECEDENT_COUNT:
                problems.append(f"{name}: {metric.format_value(metric.value)}, usually {metric.format_value(expected)}")

        metric_values = {name: round(metric.value, 4) for name, metric in self._get_metrics(period).items()}
        return CheckResult(metric_values, problems, is_gap, len(baseline))

    def check_idle_intervals(self, period: Period) -> list[str]:
        """Report the longest interval between two transactions in `period`, if it is anomalously long."""
        interval_ends = self._active_hours[1:] * HOUR
        # The hours between consecutive active hours, counting only those after the start of `period`.
        hour_counts = np.minimum(np.diff(self._active_hours), (interval_ends - period.start) // HOUR)
        hour_counts[~period.contains(interval_ends)] = 0
        max_hour_count = int(hour_counts.max(initial=0))
        transaction_rate = self.count_transactions(period) / period.length
        if not self._is_anomalous_idle_interval(max_hour_count, period, transaction_rate):
            return []
        end = int(interval_ends[hour_counts.argmax()])
        start = end - (max_hour_count - 1) * HOUR  # the interval's first hour has a transaction
        return [f"no transaction from {Period(start, end)}"]

    def find_gaps(self, period: Period, latest_end: int, min_inner_length: int) -> list[Period]:
        """Return the anomalously long ranges of days in `period` with almost no transactions, clipped to `latest_end`.

        A range that starts after `period.start` counts only if its length is at least `min_inner_length`.
        """
        history = Period(max(period.start - MAX_BASELINE_PERIODS * WEEK, self.data_period.start), period.start)
        if latest_end <= period.start or history.length <= 0:
            return []
        history_count = 0
        daily_counts = np.zeros(_round_up(period.length, DAY_MILLISECONDS) // DAY_MILLISECONDS, np.int64)
        for _, chunk in self.graph.transaction_chunks():
            history_count += int(np.count_nonzero(history.contains(chunk.time)))
            day_indices = (chunk.time[period.contains(chunk.time)] - period.start) // DAY_MILLISECONDS
            daily_counts += np.bincount(day_indices, minlength=len(daily_counts))
        transaction_rate = history_count / history.length

        # With the padding, the changes of this mask alternate between the start and the end of a range.
        is_idle_day = np.r_[False, daily_counts <= MAX_GAP_VOLUME_RATIO * transaction_rate * DAY_MILLISECONDS, False]
        bounds = np.minimum(period.start + np.flatnonzero(np.diff(is_idle_day)) * DAY_MILLISECONDS, latest_end)
        gaps = []
        for start, end in bounds.reshape(-1, 2).tolist():
            gap = Period(start, end)
            is_long_enough = gap.start == period.start or gap.length >= min_inner_length
            if is_long_enough and self._is_anomalous_idle_interval(gap.length // HOUR, period, transaction_rate):
                gaps.append(gap)
        return gaps

    def check_missing_columns(self, period: Period, column_names: Sequence[str]) -> list[str]:
        """Report the columns that an edge type's transactions have far less often in `period` than in its baseline."""
        if not column_names:
            return []
        baseline_span = _get_baseline_span(period)
        # Row 0 is the baseline and row 1 the period. Column 0 counts all transactions, and the others non-null values.
        counts = defaultdict[EdgeType, np.ndarray](lambda: np.zeros((2, 1 + len(column_names)), np.int64))
        for (relationship, chunk), table in zip(self.graph.transaction_chunks(), self.graph.columns(), strict=True):
            is_present = np.zeros((len(chunk.time), 1 + len(column_names)), bool)
            is_present[:, 0] = True
            for index, name in enumerate(column_names, 1):
                if name in table.schema.names:
                    is_present[:, index] = table[name].is_valid().to_numpy()
            for edge_type, mask in self._node_types.iter_edge_types(relationship, chunk):
                counts[edge_type][0] += is_present[mask & baseline_span.contains(chunk.time)].sum(0)
                counts[edge_type][1] += is_present[mask & period.contains(chunk.time)].sum(0)

        problems = []
        for edge_type in sorted(counts):
            (baseline_total, *baseline_counts), (period_total, *period_counts) = counts[edge_type]
            for name, baseline_count, count in zip(column_names, baseline_counts, period_counts, strict=True):
                expected = baseline_count * period_total / max(baseline_total, 1)
                if count < expected and is_anomalous_count(count, expected):
                    problems.append(
                        f"{edge_type} transactions with the feature {name!r}: {count:,}, usually {expected:,.0f}"
                    )
        return problems

    def check_window_node_counts(self, window: Period, new_data_start: int) -> list[str]:
        """Report the node types that have far fewer active nodes in `window` than in the previous window.

        The previous window has the same length, and ends at the last transaction before `new_data_start`. This check
        detects data that is dated so far in the future that the window moves past the real transactions.
        """
        last_time = max(
            int(chunk.time.max(where=chunk.time < new_data_start, initial=NO_TIME))
            for _, chunk in self.graph.transaction_chunks()
        )
        previous_window = Period(max(last_time - window.length, NO_TIME) + 1, last_time + 1)
        counts = self._count_active_nodes(window)
        previous_counts = self._count_active_nodes(previous_window)
        return [
            f"{node_type} nodes in the window from {window}: {count:,}, before {previous_count:,}"
            for node_type, count, previous_count in zip(self._node_types.names, counts, previous_counts, strict=True)
            if count < previous_count and is_anomalous_count(count, previous_count)
        ]

    def _get_metrics(self, period: Period) -> dict[str, Metric]:
        if period not in self._metrics_by_period:
            metrics = iter_period_metrics(self.graph, period, self._node_types, self._first_seen_times)
            self._metrics_by_period[period] = dict(metrics)
        return self._metrics_by_period[period]

    def _count_active_nodes(self, period: Period) -> list[int]:
        return self._node_types.count_by_type(count_node_transactions(self.graph, period) > 0)

    def _shorten_to_history(self, period: Period) -> Period:
        """Return `period`, or only its last weeks if the data before it is too short for a baseline of its length."""
        history_length = period.start - self.data_period.start
        if not WEEK <= history_length < _round_up(period.length, WEEK):
            return period
        week_count = max(history_length // 2 // WEEK, 1)
        return Period(period.end - week_count * WEEK, period.end)

    def _iter_baseline_periods(self, period: Period, history_end: int) -> Iterator[Period]:
        """Yield copies of `period` that end by `history_end`, newest first, except those that overlap a gap by a day.

        They are shifted by whole weeks, so that they have the same weekdays.
        """
        stride = _round_up(period.length, WEEK)
        shift = _round_up(period.start - history_end, WEEK) + stride
        while period.start - shift > self.data_period.start - DAY_MILLISECONDS:
            candidate = Period(period.start - shift, period.end - shift)
            if all(candidate.measure_overlap(gap) < DAY_MILLISECONDS for gap in self.gaps):
                yield candidate
            shift += stride

    def _is_anomalous_idle_interval(self, hour_count: int, period: Period, transaction_rate: float) -> bool:
        """Return whether `hour_count` idle hours exceed the baseline's longest idle interval by more than a day.

        The excess must also be too long to be chance, at `transaction_rate` transactions per millisecond.
        """
        interval_starts = self._active_hours[:-1] * HOUR
        interval_ends = self._active_hours[1:] * HOUR
        is_baseline = _get_baseline_span(period).contains(interval_ends) & (interval_ends > self.data_period.start)
        for gap in self.gaps:
            is_baseline &= (interval_ends <= gap.start) | (interval_starts >= gap.end)
        if period.start - self.data_period.start < WEEK or not is_baseline.any():
            return False
        excess_hours = hour_count - np.diff(self._active_hours)[is_baseline].max()
        return bool(excess_hours > HOURS_PER_DAY and excess_hours * HOUR * transaction_rate > MAX_NOISE_COUNT)


def check_backdated_count(added_count: int, period_count: float) -> list[str]:
    """Report a feed that adds far more transactions than the checked period has, so that most escape the checks."""
    if added_count > period_count and is_anomalous_count(added_count, period_count):
        backdated_count = added_count - period_count
        return [f"{backdated_count:,.0f} of the {added_count:,} new transactions are dated before the period"]
    return []


def check_cosine_gap(cosine_gap: float | None, earlier_cosine_gaps: Sequence[float | None]) -> list[str]:
    """Report a version whose embeddings no longer separate connected nodes from unconnected ones.

    The cosine gap is the difference in mean cosine similarity between those two kinds of pairs, or None if it was
    not measured. `earlier_cosine_gaps` has that of each earlier version, oldest first.
    """
    baseline_values = [value for value in earlier_cosine_gaps[-MAX_BASELINE_PERIODS:] if value is not None]
    if cosine_gap is None or not baseline_values:
        return []
    expected = median(baseline_values)
    if cosine_gap >= MIN_COSINE_GAP_RATIO * expected or expected < MIN_COMPARABLE_COSINE_GAP:
        return []
    return [f"the cosine gap between connected and unconnected nodes: {cosine_gap:.3f}, usually {expected:.3f}"]


def _add_missing_counts(metrics: dict[str, Metric], baseline: list[dict[str, Metric]]) -> dict[str, Metric]:
    """Return `metrics` with a zero for each count that only `baseline` has, such as that of a missing edge type."""
    zero_counts = {}
    for baseline_metrics in baseline:
        for name, metric in baseline_metrics.items():
            if metric.kind == "count":
                zero_counts[name] = Metric("count", 0)
    return zero_counts | metrics


def _list_baseline_values(name: str, metric: Metric, baseline: list[dict[str, Metric]]) -> list[float]:
    """Return the values of the metric `name` in the `baseline` periods, newest first. A missing count is zero."""
    if metric.kind != "count":
        return [metrics[name].value for metrics in baseline if name in metrics]
    values = [metrics[name].value if name in metrics else 0 for metrics in baseline]
    while any(values) and values[-1] == 0:  # drop the periods from before the node or edge type first appeared
        values.pop()
    return values


def _get_baseline_span(period: Period) -> Period:
    """Return the time before `period` that a full set of baseline periods covers."""
    return Period(period.start - MAX_BASELINE_PERIODS * _round_up(period.length, WEEK), period.start)


def _round_up(length: int, unit: int) -> int:
    return (length + unit - 1) // unit * unit
