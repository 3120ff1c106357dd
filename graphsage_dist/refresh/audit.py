"""Choose the periods that a refresh must check, and collect the data-quality problems that the monitor finds in them.

A refresh adds a feed (a batch of new transactions) to the graph, and builds a version (a set of embeddings) from it.
A gap is a period that the feeds missed. The usual length is the time that one refresh normally covers. Timestamps and
lengths are in milliseconds.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import median_low
from typing import Literal, NamedTuple

import numpy as np

from graphsage_dist.config import FeaturesConfig, RefreshConfig
from graphsage_dist.graph.columns import BUILTIN_COLUMNS, is_label, match_names
from graphsage_dist.graph.report_times import has_report_times
from graphsage_dist.graph.snapshot import Snapshot
from graphsage_dist.graph.time_range import (
    DAY_MILLISECONDS,
    MAX_FRACTION_OF_ROWS,
    MAX_OUTLIER_COUNT,
    find_regular_range,
    find_snapshot_range,
)
from graphsage_dist.graph.writer import GraphData
from graphsage_dist.refresh.feed import FeedTimes
from graphsage_dist.refresh.monitor import MAX_BASELINE_PERIODS, CheckResult, DataQualityMonitor, check_backdated_count
from graphsage_dist.refresh.period_metrics import MAX_NOISE_COUNT
from graphsage_dist.refresh.version import Version
from graphsage_dist.utils.time import Period, add_duration, format_iso_timestamp, get_next_second, parse_iso_timestamp
from graphsage_dist.workspace.known_columns import read_known_columns
from graphsage_dist.workspace.layout import Workspace
from graphsage_dist.workspace.run import Run

DEFAULT_REFRESH_INTERVAL = "1w"
MIN_BACKDATED_FRACTION = 0.25  # an earlier period is checked again if the feed adds or corrects this much of it


@dataclass(frozen=True)
class AuditResult:
    """The result of all checks that precede the training of a version."""

    new_period: Period  # from the previous version's end to the end of the data
    checked_period: Period  # the most recent period that was compared with its baseline
    check_result: CheckResult  # with the problems of all periods, and the metrics of `new_period`
    gaps: list[Period]  # within `new_period`
    warnings: list[str]
    feed_start: int | None  # the feed's first timestamp, if that is well after the start of `checked_period`


class _NewPeriodSplit(NamedTuple):
    """The time since the previous version, split at its gaps into segments that have data."""

    period: Period
    last_usual_period: Period  # has the usual length, and ends with `period`
    gaps: list[Period]
    earlier_segments: list[Period]  # one before each gap, which may be empty
    last_segment: Period


@dataclass(frozen=True)
class Auditor:
    """Checks the data added to a graph since `previous_run`. Without one, it reports metrics but no problems."""

    refresh: RefreshConfig
    features: FeaturesConfig
    workspace: Workspace
    previous_run: Run | None
    versions: Sequence[Version]  # the series up to the previous run, oldest first

    def audit_graph(self, graph: GraphData, feed: FeedTimes, suspect_times: Sequence[np.ndarray] = ()) -> AuditResult:
        """Check the latest period of `graph`, the segments before its new gaps, and other periods that `feed` changes.

        `graph` includes `feed`. `suspect_times` has an array of timestamps for each file that an earlier refresh
        refused, whose period is checked separately.
        """
        monitor = DataQualityMonitor(graph)
        monitor.gaps += [Period.parse(text) for version in self.versions for text in version.feed_gaps]
        end = parse_iso_timestamp(self.refresh.end) if self.refresh.end else monitor.data_period.end
        split = self._split_new_period(monitor, end)
        monitor.gaps += split.gaps

        warnings = [] if self.refresh.end else _describe_outliers(graph, end)
        has_later_data = bool(self._previous_ends) and end > self._previous_ends[-1]
        if self._previous_ends and not has_later_data:
            warnings.append("no transaction is later than those of the previous version")
        # A truncated feed has a normal daily row count, so only a period of the usual length reveals the missing rows.
        period = self._extend_to_usual_length(split.last_segment) if has_later_data else split.last_usual_period

        problems = []
        if self.previous_run:
            if has_later_data or feed.has_time_in(period):
                period = self._prefer_resent_period(monitor, period, end)
                problems += self._check_metrics_and_columns(monitor, period)
                problems += monitor.check_idle_intervals(period)
                if not monitor.check_period(period).baseline_period_count:
                    warnings.append(
                        "the graph has no earlier period of that length, so the monitor has none to compare with"
                    )
            if not self.refresh.end:
                unchecked_feed = feed.exclude_periods(split.earlier_segments) if has_later_data else feed
                problems += _check_future_dates(unchecked_feed, period)
                problems += self._check_other_periods(monitor, period, unchecked_feed, suspect_times)
            if has_later_data:
                problems += self._check_earlier_segments(monitor, split)
            window = Period(add_duration(end, self.refresh.durations["window"], -1), end)
            problems += monitor.check_window_node_counts(window, period.start)

        unique_problems = list(dict.fromkeys(problems))
        new_period_metrics = monitor.check_period(split.period).metrics
        check_result = replace(monitor.check_period(period), problems=unique_problems, metrics=new_period_metrics)
        return AuditResult(
            split.period, period, check_result, split.gaps, warnings, self._find_feed_start(period, feed)
        )

    def _split_new_period(self, monitor: DataQualityMonitor, end: int) -> _NewPeriodSplit:
        """Split the period from the previous version to `end` at its gaps. A first period has the usual length."""
        last_usual_period = Period(end - self._get_usual_length(end, direction=-1), end)
        start = max((time for time in self._previous_ends if time < end), default=last_usual_period.start)
        new_period = Period(start, end)
        gaps = []
        if self._previous_ends:
            # A gap between two segments must have the usual length, less a partial day at each end.
            min_gap_length = last_usual_period.length - 2 * DAY_MILLISECONDS
            gaps = monitor.find_gaps(new_period, last_usual_period.start, min_gap_length)
        earlier_segments = []
        segment_start = start
        for gap in gaps:
            earlier_segments.append(Period(segment_start, gap.start))
            segment_start = gap.end
        return _NewPeriodSplit(new_period, last_usual_period, gaps, earlier_segments, Period(segment_start, end))

    def _prefer_resent_period(self, monitor: DataQualityMonitor, period: Period, end: int) -> Period:
        """Return the result of `_find_resent_period` if it passes the checks and `period` fails them, else `period`.

        When a truncated feed is sent again in full, only its remainder is new, which alone has too few transactions.
        """
        resent_period = self._find_resent_period(end)
        if resent_period and monitor.check_period(period).problems and not monitor.check_period(resent_period).problems:
            return resent_period
        return period

    def _find_resent_period(self, end: int) -> Period | None:
        """Return the previous version's period extended to `end`, if that gives it the usual length (± 1 day)."""
        if not self.versions or self.versions[-1].is_backfilled:
            return None
        previous_version = self.versions[-1]
        period = Period(_get_checked_start(previous_version), end)
        previous_auditor = replace(self, versions=self.versions[:-1])
        usual_length = previous_auditor._get_usual_length(period.start, direction=1)
        if parse_iso_timestamp(previous_version.end) < end and abs(period.length - usual_length) <= DAY_MILLISECONDS:
            return period
        return None

    def _check_metrics_and_columns(self, monitor: DataQualityMonitor, period: Period) -> list[str]:
        """Return the anomalous metrics of `period`, and the feature columns that its transactions lack."""
        graph = monitor.graph
        selected_names = match_names(self.features.transactions, graph.schema.names)
        labels = [name for name in graph.schema.names if is_label(name, graph.labels)]
        known_names = read_known_columns(self.workspace.get_storage_directory(self.workspace.snapshots))
        column_names = [
            name
            for name in selected_names
            if name not in (*BUILTIN_COLUMNS, *labels)
            and (
                name in self.features.transactions
                or not (name in known_names or has_report_times(graph.columns(), name, labels))
            )
        ]
        problems = monitor.check_period(period).problems + monitor.check_missing_columns(period, column_names)
        return [f"from {period}, {problem}" for problem in problems]

    def _check_earlier_segments(self, monitor: DataQualityMonitor, split: _NewPeriodSplit) -> list[str]:
        """Return the problems of the data before each new gap, and report a gap that is implausibly long."""
        problems = []
        for segment, gap in zip(split.earlier_segments, split.gaps, strict=True):
            if segment.length > DAY_MILLISECONDS:
                problems += self._check_metrics_and_columns(monitor, segment)
                problems += monitor.check_idle_intervals(segment)
            if gap.length > MAX_BASELINE_PERIODS * split.last_usual_period.length:
                problems.append(f"no transaction from {gap}, which is over {MAX_BASELINE_PERIODS} usual periods")
        return problems

    def _check_other_periods(
        self, monitor: DataQualityMonitor, period: Period, feed: FeedTimes, suspect_times: Sequence[np.ndarray]
    ) -> list[str]:
        """Check the periods of refused files, of gaps that `feed` fills, of `feed` alone, and of its backdated rows."""
        other_periods = [self._find_covering_period(times) for times in suspect_times if len(times)]

        # Transactions that fill a known gap are checked separately, and do not count as backdated (before `period`).
        added_times = feed.added[feed.added < period.end]
        for gap in monitor.gaps:
            is_in_gap = gap.contains(added_times)
            if is_in_gap.any():
                filled_period = _shift_period_into_bounds(self._find_covering_period(added_times[is_in_gap]), gap)
                if not monitor.check_period(filled_period).is_gap:
                    other_periods.append(filled_period)
                    added_times = added_times[~is_in_gap]
        problems = check_backdated_count(len(added_times), monitor.count_transactions(period))

        feed_start = self._find_feed_start(period, feed)
        if feed_start is not None:
            feed_period = self._extend_to_usual_length(Period(feed_start, period.end))
            other_periods.append(_shift_period_into_bounds(feed_period, period))

        changed_times = np.concatenate([added_times, feed.corrected])
        backdated_times = changed_times[changed_times < period.start]
        if len(backdated_times) > MAX_NOISE_COUNT:
            backdated_period = self._find_covering_period(backdated_times)
            if len(backdated_times) >= MIN_BACKDATED_FRACTION * monitor.count_transactions(backdated_period):
                other_periods.append(backdated_period)

        for other_period in other_periods:
            problems += self._check_metrics_and_columns(monitor, other_period)
        return problems

    def _find_feed_start(self, period: Period, feed: FeedTimes) -> int | None:
        """Return the feed's first timestamp if `period` starts well before it, and else None.

        That happens after a rollback to an older version: `period` then includes weeks that are already in the graph.
        Those weeks must neither mask an anomaly in the feed's metrics, nor count toward the usual length.
        """
        times = feed.added[period.contains(feed.added)]
        if len(times) <= MAX_NOISE_COUNT:
            return None
        feed_period = self._find_covering_period(times)
        return feed_period.start if feed_period.start - period.start >= feed_period.length / 2 else None

    def _find_covering_period(self, times: np.ndarray) -> Period:
        """Return a period of at least the usual length that covers `times`, except for outlying dates."""
        first, last = find_regular_range(lambda: [times]) or (0, 0)
        return self._extend_to_usual_length(Period(first, get_next_second(last)))

    def _extend_to_usual_length(self, period: Period) -> Period:
        """Return `period` with a later end, if it is shorter than the usual length."""
        usual_end = period.start + self._get_usual_length(period.start, direction=1)
        return Period(period.start, max(period.end, usual_end))

    def _get_usual_length(self, time: int, direction: Literal[1, -1]) -> int:
        """Return the length of `refresh.every`, or if that is unset, the median length of the recent refreshes.

        Months differ in length, so the interval is measured forward (`direction` 1) or backward (-1) from `time`.
        """
        interval_length = abs(add_duration(time, self.refresh.every or DEFAULT_REFRESH_INTERVAL, direction) - time)
        if self.refresh.every:
            return interval_length
        lengths = [
            parse_iso_timestamp(version.end) - _get_checked_start(version)
            for version in self.versions[-MAX_BASELINE_PERIODS:]
            if version.previous_run_name and not version.is_backfilled
        ]
        if len(lengths) < 2:
            lengths.append(interval_length)
        return median_low(lengths)

    @property
    def previous_end(self) -> int | None:
        """The time at which the previous run's data ends, or None if there is no previous run."""
        return self._previous_ends[-1] if self._previous_ends else None

    @cached_property
    def _previous_ends(self) -> list[int]:
        """The end of the data of each earlier version, or of the previous run if that is not a version."""
        if self.versions or not self.previous_run:
            return [parse_iso_timestamp(version.end) for version in self.versions]
        snapshot = Snapshot(self.workspace.get_snapshot_directory(self.previous_run.read_snapshot_fingerprint()))
        time_range = find_snapshot_range(snapshot)
        return [get_next_second(time_range.last if time_range else 0)]


def _check_future_dates(feed: FeedTimes, period: Period) -> list[str]:
    """Report a feed that has more than a few transactions after the checked `period`, or only such transactions."""
    outlier_count = np.count_nonzero(feed.added >= period.end)
    has_many_outliers = outlier_count > max(MAX_OUTLIER_COUNT, MAX_FRACTION_OF_ROWS * len(feed.added))
    has_only_outliers = 0 < outlier_count == len(feed.added)
    if not has_many_outliers and not has_only_outliers:
        return []
    return [
        f"{outlier_count:,} of the {len(feed.added):,} new transactions are dated long after the period, "
        f"up to {format_iso_timestamp(feed.added.max())}"
    ]


def _describe_outliers(graph: GraphData, end: int) -> list[str]:
    """Return a warning, with one example, if `graph` has transactions at or after `end`."""
    outlier_count = 0
    example = ""
    for _, chunk in graph.transaction_chunks():
        outlier_indices = np.flatnonzero(chunk.time >= end)
        outlier_count += len(outlier_indices)
        if len(outlier_indices):
            index = outlier_indices[0]
            source_id = graph.nodes["id"][int(chunk.source[index])].as_py()
            target_id = graph.nodes["id"][int(chunk.target[index])].as_py()
            example = f"from {source_id!r} to {target_id!r} at {format_iso_timestamp(chunk.time[index])}"
    if not outlier_count:
        return []
    return [
        f"{outlier_count:,} transaction(s) are dated well after all others, and so are outside the window, "
        f"such as {example}"
    ]


def _shift_period_into_bounds(period: Period, bounds: Period) -> Period:
    """Shift `period` earlier until it ends within `bounds`, and clip its start to `bounds.start`."""
    shift = max(period.end - bounds.end, 0)
    return Period(max(period.start - shift, bounds.start), period.end - shift)


def _get_checked_start(version: Version) -> int:
    """Return the start of `version`'s new data: `feed_start` or else `new_period_start`, but after its last gap."""
    gap_ends = [Period.parse(text).end for text in version.feed_gaps]
    return max([parse_iso_timestamp(version.feed_start or version.new_period_start), *gap_ends])
