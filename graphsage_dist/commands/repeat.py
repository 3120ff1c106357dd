"""The `repeat` command, which checks that a run is reproducible."""

from dataclasses import replace
from typing import Any

from graphsage_dist.commands.snapshot import load_snapshot
from graphsage_dist.commands.train import train_on_snapshot
from graphsage_dist.config import Config, TrainConfig, from_json
from graphsage_dist.utils.locks import DirectoryLease
from graphsage_dist.utils.logging import log
from graphsage_dist.utils.packages import get_package_versions
from graphsage_dist.workspace.layout import Workspace
from graphsage_dist.workspace.run import Run

RECORDED_CLUSTER_KEYS = ("trainers", "partitions", "threads", "device")


def repeat(config: Config) -> dict[str, Any]:
    """Train again with the settings, seed and snapshot of `config.run`.

    Return the summary of `train`, and under `identical` whether the weights equal the original run's.
    """
    workspace = Workspace.from_config(config)
    original_run = workspace.get_trained_run(config.run)
    with DirectoryLease(original_run.directory):
        original_metrics = original_run.read_metrics()
        _warn_about_package_versions(original_run.name, original_metrics["versions"])
        run_config = _apply_run_settings(config, original_run)
        summary = train_on_snapshot(run_config, workspace, load_snapshot(workspace, original_metrics["snapshot"]))
        new_metrics = Run(workspace.runs / summary["run"]).read_metrics()
    return summary | {"identical": new_metrics["weight_digests"] == original_metrics["weight_digests"]}


def _warn_about_package_versions(run_name: str, recorded_versions: dict[str, str]) -> None:
    for package, version in get_package_versions().items():
        if recorded_versions.get(package, version) != version:
            log.warning("Run %s had %s %s, and this is %s.", run_name, package, recorded_versions[package], version)


def _apply_run_settings(config: Config, run: Run) -> Config:
    """Return `config` with every setting that determined the weights of `run`. "auto" gets its resolved value."""
    record = run.read_config()
    metrics = run.read_metrics()
    model_config = run.read_model_config()
    model_config.check_convolution_is_trusted(config.model)
    cluster_values = {key: metrics[key] for key in RECORDED_CLUSTER_KEYS if key in metrics}
    return replace(
        config,
        seed=record["seed"],
        features=run.read_features_config(),
        model=model_config,
        train=from_json(TrainConfig, record["train"] | {"precision": metrics["dtype"]}),
        cluster=replace(config.cluster, **cluster_values),
        given_keys=frozenset(record.get("given_keys", ())),
    )
