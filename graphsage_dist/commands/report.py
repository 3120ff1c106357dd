"""The `report` command."""

from pathlib import Path
from typing import Any

from graphsage_dist.commands.embed import ensure_embeddings
from graphsage_dist.commands.snapshot import load_snapshot
from graphsage_dist.config import Config
from graphsage_dist.utils.locks import DirectoryLease
from graphsage_dist.utils.logging import log_stage
from graphsage_dist.utils.versioned_json import read_json
from graphsage_dist.workspace.layout import Workspace
from graphsage_dist.workspace.run import Run


def report(config: Config) -> dict[str, Any]:
    """Write the report.html of `config.run`, and return its path."""
    workspace = Workspace.from_config(config)
    return write_run_report(workspace, ensure_embeddings(config, workspace))


def write_run_report(workspace: Workspace, run: Run) -> dict[str, Any]:
    """Write the report of `run`, with the latest fraud and drift studies if they describe it, and return its path."""
    snapshot = load_snapshot(workspace, run.read_snapshot_fingerprint())
    from graphsage_dist.reporting.report import write_report

    with log_stage("report"), DirectoryLease(run.directory):
        fraud_study = _read_latest_study(workspace, workspace.fraud)
        drift_study = _read_latest_study(workspace, workspace.drift)
        report_path = write_report(
            run,
            snapshot,
            fraud_study=fraud_study if fraud_study.get("snapshot") == snapshot.fingerprint else None,
            drift_summary=drift_study if drift_study.get("run") == run.name else None,
        )
        return {"report": (workspace.upload_directory(run.directory) / report_path.name).address}


def _read_latest_study(workspace: Workspace, parent: Path) -> dict[str, Any]:
    """Return the latest fraud.json or drift.json under `parent`, from the local disk or else the storage, or {}."""
    directory = workspace.find_latest_study(parent)
    if not directory:
        return {}
    path = directory / f"{parent.name}.json"
    return read_json(path) if path.exists() else workspace.get_storage_directory(directory).read_json(path.name)
