"""The data stage of `refresh`: audit the feed (the new files), write it as pending loads, and take a snapshot.

A load is one ingested file. A pending load is in Neo4j, but can be rolled back until the refresh commits it.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from graphsage_dist.commands.graph_access import lock_graph, prepare_source, read_configured_graph
from graphsage_dist.config import Config
from graphsage_dist.database.connection import Database, open_database
from graphsage_dist.database.ledger import read_records, set_load_states
from graphsage_dist.database.read.cache import ReadCache
from graphsage_dist.database.write.ingestion import Ingestion
from graphsage_dist.database.write.nodes import AttributeUpdate
from graphsage_dist.database.write.unload import remove_loads
from graphsage_dist.errors import DataQualityError
from graphsage_dist.graph.writer import GraphData
from graphsage_dist.ingest.loads import Load
from graphsage_dist.ingest.records import LoadState
from graphsage_dist.refresh.audit import Auditor, AuditResult
from graphsage_dist.refresh.feed import FeedTimes, overlay_loads
from graphsage_dist.refresh.version_inputs import VersionInputs
from graphsage_dist.source import Source
from graphsage_dist.utils.logging import log, log_stage
from graphsage_dist.utils.time import Period, format_iso_timestamp
from graphsage_dist.workspace.graph_changes import (
    GraphChange,
    clear_graph_changes,
    read_graph_changes,
    record_graph_change,
)
from graphsage_dist.workspace.layout import Workspace

UNFINISHED_REFRESH = "an unfinished refresh"  # the description of a pending feed in the log of graph changes


@dataclass
class PendingFeed:
    """The loads that a refresh has written as pending, and the node attributes that it writes once all checks pass."""

    load_ids: list[int] = field(default_factory=list)
    attributes: AttributeUpdate | None = None
    summary: dict[str, Any] = field(default_factory=dict)

    def commit(self, database: Database, read_cache: ReadCache) -> None:
        """Mark the loads as committed, and write the attributes."""
        set_load_states(database, self.load_ids, [LoadState.PENDING], LoadState.COMMITTED)
        if self.attributes:
            self.attributes.write(database, read_cache)

    def roll_back(self, workspace: Workspace, database: Database, read_cache: ReadCache) -> None:
        """Remove the loads, except any that an `ingest` has committed meanwhile."""
        records = [record for record in read_records(database.query).values() if record.load in self.load_ids]
        if pending_ids := [record.load for record in records if record.state == LoadState.PENDING]:
            remove_loads(database, read_cache, pending_ids, was_refused=True)
        changes = [change for change in read_graph_changes(workspace) if change.description == UNFINISHED_REFRESH]
        clear_graph_changes(workspace, changes[-1:])


@dataclass
class AuditedGraph:
    """A graph that has passed the data checks, with the inputs of its version (the run that `refresh` creates)."""

    feed: PendingFeed
    audit: AuditResult
    version_inputs: VersionInputs
    included_changes: list[GraphChange]  # the logged graph changes that the version's snapshot contains


def audit_stored_graph(config: Config, workspace: Workspace, auditor: Auditor, server_scope: ExitStack) -> AuditedGraph:
    """Audit the graph as it is, for a refresh without a feed. Neo4j then runs until `server_scope` closes."""
    server_scope.enter_context(open_database(config.neo4j, workspace))
    with log_stage("snapshot"), lock_graph(config.neo4j, workspace) as (database, read_cache):
        graph = read_configured_graph(config, database, read_cache)
        audit = auditor.audit_graph(graph, FeedTimes())
        if _is_refused(config, audit):
            raise build_data_quality_error(audit.checked_period, audit.check_result.problems, has_feed=False)
        return _accept_graph(config, workspace, graph, audit, PendingFeed())


def load_feed(
    config: Config, workspace: Workspace, auditor: Auditor, source: Source, server_scope: ExitStack
) -> AuditedGraph:
    """Audit `source` and write it to the graph as pending. Neo4j then runs until `server_scope` closes.

    Without a previous run there is no baseline for the checks, so the feed is committed at once.
    """
    is_provisional = auditor.previous_run is not None
    staging_context = prepare_source(
        config,
        workspace,
        source,
        ["ingest", "read"],
        server_scope,
        reuse_settings=True,
        allow_import=not is_provisional,
    )
    with (
        log_stage("ingest and snapshot"),
        staging_context as staging,
        lock_graph(config.neo4j, workspace) as (database, read_cache),
    ):
        ingestion = Ingestion(database, read_cache, staging, is_provisional)
        loads = ingestion.loads
        audit = None
        if is_provisional and ingestion.has_committed_payments():
            graph = read_configured_graph(config, database, read_cache)
            loads, audit = _audit_staged_loads(config, auditor, ingestion, graph)
            del graph  # so that its node table is freed before the second read
            if _is_refused(config, audit):
                ingestion.record_refusal(ingestion.loads)
                raise build_data_quality_error(audit.checked_period, audit.check_result.problems, has_feed=bool(loads))
        else:
            ingestion.plan(loads)

        record_graph_change(workspace, UNFINISHED_REFRESH)
        ingestion.write(loads)
        feed = PendingFeed([load.id for load in ingestion.written], ingestion.attributes, ingestion.summarize())
        attributes = feed.attributes.table if feed.attributes else None
        graph = read_configured_graph(config, database, read_cache, feed.load_ids, attributes)
        feed_times = FeedTimes.from_loads(loads)
        if audit is None or len(feed_times.corrected):  # a correction is visible only once it is written
            audit = auditor.audit_graph(graph, feed_times)
            if _is_refused(config, audit):
                feed.roll_back(workspace, database, read_cache)
                raise build_data_quality_error(audit.checked_period, audit.check_result.problems, has_feed=True)
        return _accept_graph(config, workspace, graph, audit, feed)


def build_data_quality_error(period: Period, problems: Sequence[str], has_feed: bool) -> DataQualityError:
    """Return the error that lists the `problems` of `period`, and says what the user can do."""
    outcome = "The previous version stays live."
    if has_feed:
        outcome = "The previous version stays live, and the feed is not in the graph."
    advice = "If the data is right, add refresh.force=true. For a shorter period than usual, set refresh.every."
    lines = [
        f"The data up to {format_iso_timestamp(period.end)} is unlike the earlier periods:",
        *(f"  {problem}" for problem in problems),
        f"{outcome} {advice}",
    ]
    return DataQualityError("\n".join(lines))


def _audit_staged_loads(
    config: Config, auditor: Auditor, ingestion: Ingestion, graph: GraphData
) -> tuple[list[Load], AuditResult]:
    """Return the loads to write and their audit. `ingestion.plan` has then been called with exactly those loads.

    The input directory may still hold a previously refused file. If there are newer files, that file is also audited
    separately, and omitted if it fails, so that it does not block the newer files.
    """
    refused_ids = _find_refused_load_ids(ingestion)

    def audit_without(omitted_ids: set[int]) -> tuple[list[Load], AuditResult]:
        loads = [load for load in ingestion.loads if load.id not in omitted_ids]
        ingestion.plan(loads)
        refused_times = [FeedTimes.from_loads([load]).added for load in loads if load.id in refused_ids]
        overlay = overlay_loads(graph, loads, ingestion.staging.statistics.get_nodes())
        return loads, auditor.audit_graph(overlay, FeedTimes.from_loads(loads), refused_times)

    loads, audit = audit_without(set())
    if not refused_ids or not _is_refused(config, audit):
        return loads, audit

    refused_loads = [load for load in ingestion.loads if load.id in refused_ids]
    omitted_ids = set(refused_ids)
    if len(refused_ids) > 1:
        for load in refused_loads:
            _, audit = audit_without(omitted_ids - {load.id})
            if not audit.check_result.problems:
                omitted_ids.remove(load.id)
    for load in refused_loads:
        if load.id in omitted_ids:
            log.warning(
                "  leaving out %s, which an earlier refresh refused. Correct it, or load it with `ingest`.", load.name
            )
    return audit_without(omitted_ids)


def _find_refused_load_ids(ingestion: Ingestion) -> set[int]:
    """Return the ids of the loads that were refused before, if the feed also has a new file or one ingested since."""
    refusals = {load.id: record for load in ingestion.loads if (record := ingestion.find_refusal(load))}
    newest_sequence = max((record.sequence for record in ingestion.known_records), default=0)
    has_new_file = len(refusals) < len(ingestion.loads)
    return {load_id for load_id, record in refusals.items() if has_new_file or record.sequence < newest_sequence}


def _accept_graph(
    config: Config, workspace: Workspace, graph: GraphData, audit: AuditResult, feed: PendingFeed
) -> AuditedGraph:
    """Log the audit's warnings and any problems that `refresh.force` overrode, and write the version's snapshot."""
    for warning in audit.warnings:
        log.warning("  %s", warning)
    for gap in audit.gaps:
        log.warning("  the feed has a gap from %s", gap)
    for problem in audit.check_result.problems:
        log.warning("  overridden: %s", problem)
    version_inputs = VersionInputs.build(
        graph, audit.new_period, audit.check_result, config.refresh, config.snapshot, workspace.snapshots
    )
    return AuditedGraph(feed, audit, version_inputs, read_graph_changes(workspace))


def _is_refused(config: Config, audit: AuditResult) -> bool:
    return bool(audit.check_result.problems) and not config.refresh.force
