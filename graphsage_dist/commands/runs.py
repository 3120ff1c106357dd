"""The `runs` command. It reads only JSON files, and needs neither Neo4j nor torch.

A version is a run that `refresh` or `backfill` completed. `prune` archives a version's record when it removes the run.
"""

from collections.abc import Iterator
from typing import Any

from graphsage_dist.config import Config
from graphsage_dist.refresh.version import PERIOD_RETRIEVAL_COLUMNS, get_history_directory, get_period_retrieval_columns
from graphsage_dist.retention.artifacts import list_artifact_info
from graphsage_dist.retention.inventory import (
    READER_THREAD_COUNT,
    RunRecord,
    get_start_time,
    list_newest_first,
    list_run_links,
    read_runs,
)
from graphsage_dist.utils.threads import map_with_prefetch
from graphsage_dist.workspace.layout import Workspace
from graphsage_dist.workspace.record_files import FRAUD_RECORD_FILE, MANIFEST_FILE

COLUMNS = [
    "run",
    "state",
    "live",
    "links",
    "method",
    "model",
    "start",
    "end",
    "nodes",
    "steps",
    "auc",
    "auc_uniform",
    "recall_at_100",
    "candidates",
    *PERIOD_RETRIEVAL_COLUMNS,
    "median_cosine",
    "bytes",
    "snapshot",
    "previous",
    "sweep",
    "problems",
    "pr_auc",
]
METRIC_COLUMNS = ("steps", "auc", "auc_uniform", "recall_at_100", "candidates")  # copied from metrics.json
VERSION_COLUMNS = ("model", "start", "end", "nodes", "median_cosine", "previous")  # copied from version.json


def runs(config: Config) -> tuple[list[str], list[list[Any]]]:
    """Return the column names, and a row for each run and pruned version and then each fraud study, newest first."""
    workspace = Workspace.from_config(config)
    rows_by_run = _describe_existing_runs(workspace)
    history_directory = get_history_directory(workspace)
    for version in map_with_prefetch(history_directory.read_json, history_directory.list_files(), READER_THREAD_COUNT):
        rows_by_run.setdefault(version["run"], {"state": "pruned", "bytes": 0, **_describe_version(version)})

    runs_by_link = {link.name: workspace.resolve_link(link, workspace.runs).name for link in list_run_links(workspace)}
    rows = []
    for run_name in sorted(rows_by_run, key=get_start_time, reverse=True):
        row = {"run": run_name, **rows_by_run[run_name], **_describe_links(run_name, runs_by_link)}
        rows.append([row.get(column) for column in COLUMNS])
    rows += [[row.get(column) for column in COLUMNS] for row in _describe_fraud_studies(workspace)]
    return COLUMNS, rows


def _describe_fraud_studies(workspace: Workspace) -> Iterator[dict[str, Any]]:
    """Yield the column values of each finished study. `model` is the one that it scores with."""
    live_directory = workspace.find_latest_study(workspace.fraud)
    for study in list_newest_first(workspace, workspace.fraud):
        record = study.read_record(FRAUD_RECORD_FILE)
        if models := record.get("models"):
            model_name = record.get("model", list(models)[-1])  # an earlier release always used the last one
            yield {
                "run": study.name,
                "state": "fraud study",
                "live": study.directory == live_directory,
                "links": "",
                "model": model_name,
                "bytes": study.size_bytes,
                "snapshot": record["snapshot"],
                "pr_auc": record.get("selected", models[model_name])["pr_auc"],
            }


def _describe_existing_runs(workspace: Workspace) -> dict[str, dict[str, Any]]:
    snapshots = list_artifact_info(workspace, workspace.snapshots)
    manifests = {snapshot.name: snapshot.read_record(MANIFEST_FILE) for snapshot in snapshots}
    rows_by_run = {}
    for run in read_runs(workspace):
        fingerprint = run.config.get("snapshot", "")
        rows_by_run[run.artifact.name] = _describe_run(run, manifests.get(fingerprint, {}))
    return rows_by_run


def _describe_run(run: RunRecord, manifest: dict[str, Any]) -> dict[str, Any]:
    """Return the column values of `run`. `manifest` is that of its snapshot, or empty if the snapshot is missing."""
    row = {
        "state": run.state,
        "method": run.config["model"].get("method", "sage") if "model" in run.config else None,
        "start": manifest.get("first"),
        "end": manifest.get("last"),
        "nodes": sum(manifest["node_counts"]) if manifest else None,
        "bytes": run.artifact.size_bytes,
        "snapshot": run.config.get("snapshot"),
        "previous": run.config.get("model_from") or run.previous_run_name,
        "sweep": run.sweep_name,
        **{column: run.metrics.get(column) for column in METRIC_COLUMNS},
    }
    if run.version:
        row |= _describe_version(run.version)
    return row


def _describe_version(version: dict[str, Any]) -> dict[str, Any]:
    row = {column: version[column] for column in VERSION_COLUMNS}
    row |= get_period_retrieval_columns(version.get("period_retrieval"))
    return row | {"problems": "; ".join(version["problems"])}


def _describe_links(run_name: str, runs_by_link: dict[str, str]) -> dict[str, Any]:
    """Return whether the link `live` points to the run, and the names of the other links that do."""
    link_names = [link_name for link_name, target_name in runs_by_link.items() if target_name == run_name]
    other_link_names = [link_name for link_name in link_names if link_name != "live"]
    return {"live": "live" in link_names, "links": " ".join(other_link_names)}
