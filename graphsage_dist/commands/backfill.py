"""The `backfill` command."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count, pairwise, takewhile
from typing import Any

from graphsage_dist.commands.graph_access import ingest_source, lock_graph, read_configured_graph
from graphsage_dist.commands.version_builder import add_period_retrieval, build_version, remove_snapshot_caches
from graphsage_dist.config import Config, RefreshConfig
from graphsage_dist.config.given_keys import get_given_keys
from graphsage_dist.database.connection import open_database
from graphsage_dist.errors import InputError
from graphsage_dist.graph.time_range import DAY_MILLISECONDS
from graphsage_dist.refresh.monitor import CheckResult, DataQualityMonitor, check_cosine_gap
from graphsage_dist.refresh.period_metrics import TRANSACTION_COUNT_METRIC
from graphsage_dist.refresh.version import PERIOD_RETRIEVAL_COLUMNS, Version, get_period_retrieval_columns
from graphsage_dist.refresh.version_inputs import VersionInputs
from graphsage_dist.source import Source, has_input
from graphsage_dist.training.train_model import check_training_settings
from graphsage_dist.utils.logging import log, log_stage
from graphsage_dist.utils.time import Period, add_duration, format_iso_timestamp, parse_iso_timestamp
from graphsage_dist.workspace.layout import Workspace
from graphsage_dist.workspace.run import Run

MAX_VERSIONS = 1000
COLUMNS = [
    "start",
    "end",
    "run",
    "model",
    "transactions",
    "nodes",
    "median_cosine",
    *PERIOD_RETRIEVAL_COLUMNS,
    "problems",
]


def backfill(config: Config, source: Source | None = None) -> tuple[list[str], list[list[Any]]]:
    """Build a version (a run) for each period from `refresh.start`. Return the column names and a row per period.

    Each version sees only the transactions before its own end, and none is published. A period that is empty or is a
    feed gap (far fewer transactions than usual) gets no version. Other data-quality problems are only recorded.
    """
    if not config.refresh.start:
        raise InputError("backfill needs refresh.start=DATE, at which its first period begins.")
    start = parse_iso_timestamp(config.refresh.start)
    config = replace(config, given_keys=get_given_keys(config))  # `replace` loses which keys were passed explicitly
    workspace = Workspace.from_config(config)
    check_training_settings(config.model, config.cluster)
    workspace.check_storage()
    with _ingest_if_given(config, workspace, source), log_stage("snapshots"):
        check_results, inputs_by_period = _build_period_inputs(config, workspace, start)

    versions: dict[Period, Version] = {}
    previous_run: Run | None = None
    for number, (period, inputs) in enumerate(inputs_by_period.items(), 1):
        log.info("version %d of %d: %s", number, len(inputs_by_period), period)
        version = build_version(config, workspace, inputs, previous_run)
        if previous_run:
            version = add_period_retrieval(version, inputs, previous_run, inputs.new_period_start, versions.values())
        earlier_cosine_gaps = [earlier_version.cosine_gap for earlier_version in versions.values()]
        problems = inputs.check_result.problems + check_cosine_gap(version.cosine_gap, earlier_cosine_gaps)
        feed_gaps = [str(gap) for gap in check_results if inputs.new_period_start <= gap.start < period.start]
        versions[period] = replace(version, problems=problems, is_backfilled=True, feed_gaps=feed_gaps)
        previous_run = Run(workspace.runs / version.run)
        versions[period].write(previous_run.directory)
        workspace.update_link(workspace.version_link, previous_run.directory)
        remove_snapshot_caches(workspace, version.run)
    return COLUMNS, [_build_row(period, result, versions.get(period)) for period, result in check_results.items()]


@contextmanager
def _ingest_if_given(config: Config, workspace: Workspace, source: Source | None) -> Iterator[None]:
    """Ingest `source` if it names any input, and keep Neo4j running for the block."""
    if has_input(source):
        with ingest_source(config, workspace, source, ["ingest", "read"], reuse_settings=True):
            yield
    else:
        with open_database(config.neo4j, workspace):
            yield


def _build_period_inputs(
    config: Config, workspace: Workspace, start: int
) -> tuple[dict[Period, CheckResult], dict[Period, VersionInputs]]:
    """Return the check result of each period from `start`, and the inputs of each period that gets a version."""
    check_results = {}
    inputs_by_period = {}
    with lock_graph(config.neo4j, workspace) as (database, read_cache):
        graph = read_configured_graph(config, database, read_cache)
        monitor = DataQualityMonitor(graph)
        previous_end = None
        for period in _list_periods(config.refresh, start, monitor.data_period):
            check_result = monitor.check_period(period)
            check_results[period] = check_result
            if check_result.metrics[TRANSACTION_COUNT_METRIC] and not check_result.is_gap:
                new_period = Period(period.start if previous_end is None else previous_end, period.end)
                inputs_by_period[period] = VersionInputs.build(
                    graph, new_period, check_result, config.refresh, config.snapshot, workspace.snapshots
                )
                previous_end = period.end
    if not inputs_by_period:
        raise InputError(f"No period of that range has transactions. The graph's are from {monitor.data_period}.")
    return check_results, inputs_by_period


def _list_periods(refresh: RefreshConfig, start: int, data_range: Period) -> list[Period]:
    """Return the complete periods from `start` to `refresh.end`, or else to the end of the data's last day."""
    duration = refresh.every or "1m"
    end_of_last_day = (data_range.end + DAY_MILLISECONDS - 1) // DAY_MILLISECONDS * DAY_MILLISECONDS
    end = parse_iso_timestamp(refresh.end) if refresh.end else end_of_last_day
    all_bounds = (add_duration(start, duration, multiple) for multiple in count())
    periods = [Period(*bounds) for bounds in pairwise(takewhile(lambda bound: bound <= end, all_bounds))]
    if not 1 <= len(periods) <= MAX_VERSIONS:
        raise InputError(
            f"From {Period(start, end)} there are {len(periods):,} whole periods of {duration}, and a backfill "
            f"takes 1 to {MAX_VERSIONS:,}. Check refresh.start, refresh.end and refresh.every."
        )
    return periods


def _build_row(period: Period, check_result: CheckResult, version: Version | None) -> list[Any]:
    transaction_count = check_result.metrics[TRANSACTION_COUNT_METRIC]
    row: dict[str, Any] = {
        "start": format_iso_timestamp(period.start),
        "end": format_iso_timestamp(period.end),
        "transactions": transaction_count,
        "problems": "; ".join(version.problems if version else check_result.problems),
    }
    if version:
        row |= {"run": version.run, "model": version.model, "nodes": version.node_count}
        row["median_cosine"] = version.median_cosine
        row |= get_period_retrieval_columns(version.period_retrieval)
    elif not transaction_count and not check_result.problems:
        row["problems"] = "no transactions"
    return [row.get(column) for column in COLUMNS]
