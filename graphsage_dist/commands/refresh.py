"""The `refresh` command, which is the weekly job."""

from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from graphsage_dist.commands.graph_access import lock_graph
from graphsage_dist.commands.live_scores import update_live_scores
from graphsage_dist.commands.publish import publish_run
from graphsage_dist.commands.refresh_feed import AuditedGraph, audit_stored_graph, build_data_quality_error, load_feed
from graphsage_dist.commands.report import write_run_report
from graphsage_dist.commands.scoring_snapshot import add_scoring_columns
from graphsage_dist.commands.version_builder import add_period_retrieval, build_version, remove_snapshot_caches
from graphsage_dist.commands.version_settings import inherit_config
from graphsage_dist.config import Config
from graphsage_dist.config.given_keys import get_given_keys
from graphsage_dist.models.link_metrics import compute_cosine_gap
from graphsage_dist.refresh.audit import Auditor
from graphsage_dist.refresh.monitor import check_cosine_gap
from graphsage_dist.refresh.version import Version, read_version_history, read_version_series
from graphsage_dist.source import Source, has_input
from graphsage_dist.training.train_model import check_training_settings
from graphsage_dist.utils.files import remove_directory
from graphsage_dist.utils.locks import hold_file_lock
from graphsage_dist.utils.logging import log, log_stage
from graphsage_dist.utils.time import format_iso_timestamp
from graphsage_dist.workspace.graph_changes import clear_graph_changes
from graphsage_dist.workspace.layout import Workspace
from graphsage_dist.workspace.record_files import FRAUD_RECORD_FILE

UNPRINTED_FIELDS = ("figures", "labels", "backfilled", "fitted_to", "feed_start")  # of version.json


def refresh(config: Config, source: Source | None = None) -> dict[str, Any]:
    """Check and ingest the feed `source`, publish a version (a run on the latest time window), and return its summary.

    If a data-quality check fails, raise `Failure` with exit code 3. The feed is then not in the graph, and the previous
    version stays live. Otherwise the scores of the live fraud model, if there is one, are brought up to date.
    """
    config = replace(config, given_keys=get_given_keys(config))
    workspace = Workspace.from_config(config)
    check_training_settings(config.model, config.cluster)
    workspace.check_storage()
    workspace.create()
    with hold_file_lock(workspace.root / ".refresh", "another refresh"), ExitStack() as server_scope:
        previous_run = workspace.get_linked_run(workspace.live_link) or workspace.get_linked_run(workspace.version_link)
        previous_name = previous_run.name if previous_run else None
        config = inherit_config(config, workspace, previous_run)
        if study_directory := workspace.find_latest_study(workspace.fraud):  # so that one read of Neo4j serves both
            with suppress(FileNotFoundError):  # `update_live_scores` reports a deleted study, after the publication
                record = workspace.get_storage_directory(study_directory).read_json(FRAUD_RECORD_FILE)
                config = add_scoring_columns(config, record)
        earlier_versions = read_version_history(workspace, previous_name)
        if not earlier_versions and workspace.get_linked_run(workspace.version_link):
            log.warning("The live run is not a version, so a new series begins with this one.")

        auditor = Auditor(config.refresh, config.features, workspace, previous_run, earlier_versions)
        if source and has_input(source):
            graph = load_feed(config, workspace, auditor, source, server_scope)
        else:
            graph = audit_stored_graph(config, workspace, auditor, server_scope)
        version = build_version(config, workspace, graph.version_inputs, previous_run)
        if previous_run and auditor.previous_end is not None:
            version = add_period_retrieval(
                version, graph.version_inputs, previous_run, auditor.previous_end, earlier_versions
            )
        version = _check_version(config, workspace, auditor, graph, version)

        with lock_graph(config.neo4j, workspace) as (database, read_cache):
            graph.feed.commit(database, read_cache)
        run = workspace.get_run(version.run)
        publish_summary = publish_run(config, workspace, run)
        workspace.update_link(workspace.version_link, run.directory)
        workspace.update_link(workspace.snapshots / "latest", graph.version_inputs.snapshot.directory)
        clear_graph_changes(workspace, graph.included_changes)

        # A server may still be reading the previous version's caches, so only those of the one before it are removed.
        stored_versions = read_version_series(workspace, previous_name)
        if len(stored_versions) >= 2:
            remove_snapshot_caches(workspace, stored_versions[-2].run)
        score_summary = update_live_scores(config, workspace) if study_directory else {}
    version_summary = {key: value for key, value in version.to_json().items() if key not in UNPRINTED_FIELDS}
    return graph.feed.summary | version_summary | publish_summary | score_summary | write_run_report(workspace, run)


def _check_version(
    config: Config, workspace: Workspace, auditor: Auditor, graph: AuditedGraph, version: Version
) -> Version:
    """Check that connected nodes still have more similar embeddings than others, and write all problems to `version`.

    Without refresh.force, a problem rolls back the feed, and deletes the run unless an earlier refresh accepted it.
    """
    run_directory = workspace.runs / version.run
    problems = []
    if version.previous_run_name and auditor.previous_run:
        earlier_gaps = [earlier_version.cosine_gap for earlier_version in auditor.versions]
        problems = check_cosine_gap(
            version.cosine_gap, earlier_gaps or [compute_cosine_gap(auditor.previous_run.read_metrics())]
        )
    if problems and not config.refresh.force:
        was_overridden_earlier = set(problems) <= set(version.problems)
        if not was_overridden_earlier:
            workspace.update_link(workspace.runs / "latest", workspace.runs / str(version.previous_run_name))
            workspace.get_storage_directory(run_directory).remove()
            remove_directory(run_directory)
        with log_stage("unload"), lock_graph(config.neo4j, workspace) as (database, read_cache):
            graph.feed.roll_back(workspace, database, read_cache)
        raise build_data_quality_error(graph.audit.checked_period, problems, has_feed=bool(graph.feed.load_ids))

    for problem in problems:
        log.warning("  overridden: %s", problem)
    feed_gaps = [str(gap) for gap in graph.audit.gaps]
    version = replace(version, problems=graph.audit.check_result.problems + problems, feed_gaps=feed_gaps)
    if graph.audit.feed_start is not None:
        version = replace(version, feed_start=format_iso_timestamp(graph.audit.feed_start))
    version.write(run_directory)
    workspace.upload_directory(run_directory)
    return version
