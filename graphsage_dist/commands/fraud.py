"""The `fraud` command: run the fraud experiment on a snapshot, and make its model live."""

from typing import Any

from graphsage_dist.commands.live_scores import make_study_live, resolve_score_property
from graphsage_dist.commands.snapshot import select_snapshot
from graphsage_dist.config import Config
from graphsage_dist.errors import InputError
from graphsage_dist.fraud.study_files import REPORT_FILE
from graphsage_dist.reporting.page import render_fraud_page
from graphsage_dist.source import Source
from graphsage_dist.utils.files import atomic_write
from graphsage_dist.utils.locks import hold_file_lock
from graphsage_dist.utils.logging import log, log_stage
from graphsage_dist.utils.packages import require_extra
from graphsage_dist.workspace.layout import Workspace
from graphsage_dist.workspace.run import RunSettings

KEYS_OMITTED_FROM_SUMMARY = (
    "calibration",
    "calibration_report",
    "explanations",
    "gains",
    "node_types",
    "seed",
    "settings",
    "validation",
)


def fraud(config: Config, source: Source | None = None) -> dict[str, Any]:
    """Measure what the graph adds to finding frauds, and write alerts and scores. A `source` is ingested first.

    Return a summary of fraud.json, with the number of scores written to Neo4j and the study's directory.
    """
    require_extra("fraud", "lightgbm")
    if config.model.method != "sage":
        raise InputError(
            f"fraud needs GraphSAGE, because model.method={config.model.method} cannot embed nodes that appear after "
            "training. Remove that setting."
        )
    workspace = Workspace.from_config(config)
    snapshot, ingest_summary = select_snapshot(config, workspace, source=source)
    from graphsage_dist.fraud.experiment import FraudExperiment
    from graphsage_dist.training.train_model import check_training_settings, log_selected_features

    check_training_settings(config.model, config.cluster)
    with log_stage("fraud"):
        experiment = FraudExperiment(snapshot, config.fraud, RunSettings.from_config(config))
        log_selected_features(snapshot, experiment.run_settings.features, config.model)
        score_property = resolve_score_property(config, workspace, config.fraud.property if config.fraud.live else None)
        study_directory = workspace.fraud / experiment.name
        study_directory.mkdir(parents=True, exist_ok=True)
        with hold_file_lock(study_directory / ".lock", "another command that is working on this study"):
            result = experiment.run(study_directory, workspace, config.graph)
            with atomic_write(study_directory / REPORT_FILE) as temporary_path:
                temporary_path.write_text(render_fraud_page(result), "utf-8")
            scored_count = 0
            if config.fraud.live:
                scored_count = make_study_live(config, workspace, study_directory, score_property)
            else:
                workspace.upload_directory(study_directory)
                log.info("  to make this study's model live, run `promote study=%s`", experiment.name)
    output_summary = {"scored": scored_count, "folder": workspace.get_storage_directory(study_directory).address}
    if reviewed := result["reviewed"]:
        result |= {"reviewed": reviewed["models"], "reviewed_cases": reviewed["cases"]}
    return ingest_summary | _summarize_result(result) | output_summary


def _summarize_result(result: dict[str, Any]) -> dict[str, Any]:
    """Return the content of fraud.json without its long entries, such as the explanations and confidence intervals."""
    return {
        key: _summarize_result(value) if isinstance(value, dict) else value
        for key, value in result.items()
        if key not in KEYS_OMITTED_FROM_SUMMARY
    }
