"""The `drift` command, which measures how embeddings change across versions, for all nodes or for one."""

from pathlib import Path
from typing import Any

import pyarrow.compute as pc
import pyarrow.parquet as pq

from graphsage_dist.commands.graph_access import lock_graph
from graphsage_dist.config import Config
from graphsage_dist.database.write.scores import check_properties_available, write_scores
from graphsage_dist.drift.study import STUDY_REVISION, write_drift_study
from graphsage_dist.drift.version_series import VersionSeries, select_versions
from graphsage_dist.utils.cache_keys import compute_cache_key
from graphsage_dist.utils.files import atomic_write, build_directory_once
from graphsage_dist.utils.logging import log, log_stage
from graphsage_dist.utils.versioned_json import read_json
from graphsage_dist.workspace.layout import Workspace
from graphsage_dist.workspace.record_files import DRIFT_RECORD_FILE

PRINTED_PERIOD_KEYS = ("transactions", "nodes", "shift", "expected", "departure", "largest_shifts", "problems")
PRINTED_MOVER_KEYS = ("type", "id", "score", "moved", "moved_at", "transactions_before", "transactions_after")
PRINTED_MOVER_COUNT = 10


def drift(config: Config) -> dict[str, Any]:
    """Measure embedding changes across versions, write a study and its scores, and return its periods and movers."""
    from graphsage_dist.reporting.page import render_drift_page  # imports jinja2

    workspace = Workspace.from_config(config)
    versions = select_versions(workspace, config.run, config.drift.versions)
    study_key = compute_cache_key(versions, config.drift.category, config.drift.bad, STUDY_REVISION)
    study_directory = workspace.drift / study_key
    with log_stage("drift"):
        build_directory_once(
            study_directory,
            lambda directory: write_drift_study(VersionSeries(workspace, versions), config.drift, directory),
        )
        summary = read_json(study_directory / DRIFT_RECORD_FILE)
        with atomic_write(study_directory / "report.html") as temporary_path:
            temporary_path.write_text(render_drift_page(summary), "utf-8")
        workspace.update_link(workspace.drift / "latest", study_directory)
        scored_count = _publish_scores(config, workspace, study_directory, summary["run"])
    periods = {period["end"]: {key: period[key] for key in PRINTED_PERIOD_KEYS} for period in summary["periods"]}
    movers = sorted(summary["movers"], key=lambda mover: -mover["score"])[:PRINTED_MOVER_COUNT]
    return {
        "run": summary["run"],
        "scored": scored_count,
        "folder": workspace.get_storage_directory(study_directory).address,
        "periods": periods,
        "movers": {str(rank): {key: mover[key] for key in PRINTED_MOVER_KEYS} for rank, mover in enumerate(movers, 1)},
    }


def node_drift(config: Config, node_id: str, node_type: str | None = None, top: int = 10) -> dict[str, Any]:
    """Compare a node's `top` nearest neighbors at two dates, write an HTML page, and return both lists."""
    from graphsage_dist.drift.neighborhood import compare_neighborhoods  # imports networkx
    from graphsage_dist.reporting.page import render_node_drift_page  # imports jinja2

    workspace = Workspace.from_config(config)
    versions = select_versions(workspace, config.run, config.drift.versions)
    comparison = compare_neighborhoods(workspace, versions, config.drift.between, node_id, node_type, top)
    page_path = workspace.drift / "nodes" / f"{compute_cache_key(comparison)}.html"
    with atomic_write(page_path) as temporary_path:
        temporary_path.write_text(render_node_drift_page(comparison), "utf-8")
    before, after = comparison["sides"]
    return {
        "id": comparison["id"],
        "type": comparison["type"],
        "overlap": comparison["overlap"],
        "between": [before["end"], after["end"]],
        "transactions": [before["transactions"], after["transactions"]],
        "before": [neighbor_id for neighbor_id, _ in before["nearest"]],
        "after": [neighbor_id for neighbor_id, _ in after["nearest"]],
        "page": (workspace.upload_directory(page_path.parent) / page_path.name).address,
    }


def _publish_scores(config: Config, workspace: Workspace, study_directory: Path, run_name: str) -> int:
    """Write the scores to Neo4j if `run_name` is the published run or no run is. Return the scored node count."""
    if config.graph.nodes:
        log.info("  only embeddings are written to a graph of your own, so the scores are in nodes.parquet alone")
        return 0
    if workspace.resolve_link(workspace.live_link, workspace.runs).name not in (run_name, workspace.live_link.name):
        log.info("  these versions do not end with the live one, so the scores are in nodes.parquet alone")
        return 0
    if not config.drift.property:
        return 0
    column_by_property = {f"{config.drift.property}_{column}": column for column in ("score", "shift")}
    nodes = pq.read_table(study_directory / "nodes.parquet", columns=["id", "type", "score", "shift"])
    scored_nodes = nodes.filter(pc.field("score").is_valid())
    with lock_graph(config.neo4j, workspace) as (database, _):
        check_properties_available(database, column_by_property, "drift.property")
        return write_scores(database, scored_nodes, column_by_property, run_name)
